"""The certificate in service, which can be replaced while ports stay open."""

import asyncio
import logging
import ssl
import tempfile
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from gpuctl.runtime.tls.certificates import Material, read_certificates

log = logging.getLogger(__name__)


class Identity:
    def __init__(self) -> None:
        self.material = Material()
        self.expires: datetime | None = None
        self.loaded = asyncio.Event()
        self._contexts: dict[str, ssl.SSLContext] = {}  # by the CAs that they accept clients from

    def use(self, material: Material) -> None:
        """Raises `ValueError`, and keeps the old one, unless certificate and key are a pair."""
        if material == self.material and self.loaded.is_set():
            return
        certificates = read_certificates(material.certificate)
        if not certificates:
            raise ValueError("the certificate is not in PEM")
        try:
            self._contexts = {"": _context(material, "")}
        except ssl.SSLError as error:
            raise ValueError("the key is not the certificate's, in unencrypted PEM") from error
        self.material, self.expires = material, certificates[0].not_valid_after_utc
        self.loaded.set()
        log.info("certificate in service expires=%s", self.expires.isoformat())

    def port(self, client_cas: Callable[[], str] | None = None) -> ssl.SSLContext:
        """A context to listen with. Given `client_cas`, in PEM, it asks for client certificates."""

        def switch(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            cas = client_cas() if client_cas else ""
            if cas not in self._contexts:
                self._contexts[cas] = _context(self.material, cas)
            connection.context = self._contexts[cas]

        outer = _Context(ssl.PROTOCOL_TLS_SERVER)
        # These are fixed when a connection opens; certificates come from the context switched to.
        outer.verify_mode = ssl.CERT_OPTIONAL if client_cas else ssl.CERT_NONE
        outer.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as Go: any listed CA is an anchor
        outer.options |= ssl.OP_NO_TICKET  # a resumed session would skip the check
        outer.num_tickets = 0
        outer.sni_callback = switch  # called in every handshake, with a server name or without
        return outer


class _Context(ssl.SSLContext):
    client_cas = ""


def client_cas_of(connection: ssl.SSLObject) -> str:
    """The CAs against which this connection's client was checked, when it connected."""
    context = connection.context
    return context.client_cas if isinstance(context, _Context) else ""


def _context(material: Material, client_cas: str) -> ssl.SSLContext:
    context = _Context(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryDirectory() as folder:  # the ssl module reads keys from files only
        certificate, key = Path(folder, "certificate"), Path(folder, "key")
        certificate.write_bytes(material.certificate)
        key.write_bytes(material.key)
        context.load_cert_chain(certificate, key, password=b"")  # never prompt for one
    if client_cas:
        context.load_verify_locations(cadata=client_cas)
        context.verify_mode = ssl.CERT_OPTIONAL  # else the ssl module hides the checked subject
        context.client_cas = client_cas
    return context
