"""Where the certificate comes from: files that someone supplies, or a Secret that gpuctl keeps."""

import base64
import logging
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.objects.meta import Json
from gpuctl.runtime.tls.certificates import Material, read_certificates, renewed
from gpuctl.runtime.tls.identity import Identity

log = logging.getLogger(__name__)

_SECRET_KEYS = ("tls.crt", "tls.key", "ca.crt", "ca.key")  # in the order of Material's fields
_OURS = {"app.kubernetes.io/managed-by": "gpuctl"}


class SuppliedFiles:
    def __init__(self, certificate: str, key: str, ca: str) -> None:
        self._files = (certificate, key, ca)
        self._complaint = ""

    def refresh(self, identity: Identity) -> None:
        """Bad files stop a start. Later they may be half swapped, so the old pair stays."""
        try:
            material = Material(*(Path(name).read_bytes() if name else b"" for name in self._files))
            if self._files[2] and not read_certificates(material.ca):
                raise ValueError("the CA is not in PEM")
            identity.use(material)
            self._complaint = ""
        except (OSError, ValueError) as error:
            complaint = f"cannot serve TLS from {', '.join(filter(None, self._files))}: {error}"
            if not identity.loaded.is_set():
                raise InputError(f"{complaint}; check the --tls-*-file settings") from error
            if complaint != self._complaint:
                log.warning("%s; the old certificate stays in service", complaint)
            self._complaint = complaint


class KeptSecret:
    """Any replica may renew it: writes are conditional, and the loser takes the winner's."""

    def __init__(
        self, client: Client, namespace: str, name: str, hosts: Sequence[str], lifetime: timedelta
    ) -> None:
        self.collection = paths.path("/api/v1", "secrets", namespace)
        self.name = name
        self._client, self._hosts, self._lifetime = client, hosts, lifetime

    async def refresh(self, identity: Identity) -> None:
        path = f"{self.collection}/{self.name}"
        secret = await self._client.find(path, Json)
        data = (secret or {}).get("data") or {}
        old = Material(*(base64.b64decode(data.get(key, "")) for key in _SECRET_KEYS))
        if old.certificate and not old.ca_key and not _is_ours(secret):
            raise InputError(
                f"Secret {self.name} holds a certificate that gpuctl did not make; "
                "mount it and pass --tls-cert-file, or give --tls-secret another name"
            )
        new = renewed(old, self._hosts, datetime.now(UTC), self._lifetime)
        if new != old:
            values = (base64.b64encode(each).decode() for each in msgspec.structs.astuple(new))
            data = data | dict(zip(_SECRET_KEYS, values, strict=True))
            if secret is None:
                metadata = {"name": self.name, "labels": _OURS}
                body = {"metadata": metadata, "type": "kubernetes.io/tls", "data": data}
                await self._client.post(self.collection, body)
            else:
                await self._client.put(path, secret | {"data": data})
            log.info("certificate issued secret=%s", self.name)
        identity.use(new)


def _is_ours(secret: Json | None) -> bool:
    return _OURS.items() <= ((secret or {}).get("metadata", {}).get("labels") or {}).items()
