"""Telling the API server which CA to trust when it calls the webhook and the usage API."""

import base64
import logging
from datetime import UTC, datetime

from gpuctl.config.tls import TlsSettings
from gpuctl.kube.client import JSON_PATCH, Client
from gpuctl.objects import installation
from gpuctl.objects.meta import Json
from gpuctl.runtime.tls.certificates import as_pem, read_certificates

log = logging.getLogger(__name__)

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"

_KEPT_CAS = 2


def holders(settings: TlsSettings) -> dict[str, str]:
    """By collection, the object that holds CA bundles. With no usage API there is no APIService."""
    usage = {API_SERVICES: installation.USAGE_API_SERVICE} if settings.usage_listen else {}
    return {WEBHOOKS: installation.WEBHOOKS, **usage}


async def publish_ca(
    client: Client, settings: TlsSettings, ca: bytes, *, keep_others: bool
) -> None:
    """Write the CA into each of the `holders` that exists.

    `keep_others` is for supplied files, which reach the replicas up to a minute apart.
    """
    for collection, name in holders(settings).items():
        path = f"{collection}/{name}"
        if (holder := await client.find(path, Json)) is None:
            continue
        patch = []
        for pointer, config in _configs(holder).items():
            present = base64.b64decode(config.get("caBundle", ""))
            wanted = _merged(ca, present) if keep_others else ca
            if wanted != present:
                value = base64.b64encode(wanted).decode()
                patch.append({"op": "add", "path": f"{pointer}/caBundle", "value": value})
        if patch:
            version = holder["metadata"]["resourceVersion"]
            patch.append({"op": "replace", "path": "/metadata/resourceVersion", "value": version})
            await client.patch(path, patch, JSON_PATCH)
            log.info("CA bundle updated kind=%s name=%s", holder["kind"], name)


def _configs(holder: Json) -> dict[str, Json]:
    """By JSON pointer, each object that has a `caBundle`."""
    if "spec" in holder:
        return {"/spec": holder["spec"]}
    hooks = enumerate(holder.get("webhooks") or ())
    return {f"/webhooks/{i}/clientConfig": hook["clientConfig"] for i, hook in hooks}


def _merged(ca: bytes, present: bytes) -> bytes:
    own, there = read_certificates(ca), read_certificates(present)
    if all(each in there for each in own):
        return present
    now = datetime.now(UTC)
    others = [each for each in there if each not in own and each.not_valid_after_utc > now]
    return b"".join(as_pem(each) for each in own + others[:_KEPT_CAS])
