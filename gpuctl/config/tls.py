"""Settings of the TLS side of `gpuctl serve`: the webhook and the usage API."""

from typing import Annotated

from msgspec import Meta

from gpuctl.config.common import ADDRESS, OPTIONAL_ADDRESS, HandOffSettings
from gpuctl.errors import InputError

_SUBDOMAIN = "[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
_TAINT_KEY = f"^({_SUBDOMAIN}/)?[A-Za-z0-9]([-_.A-Za-z0-9]{{0,61}}[A-Za-z0-9])?$"


class TlsSettings(HandOffSettings, frozen=True, kw_only=True):
    """Where the certificate comes from, the two ports, and what the webhook adds to a pod."""

    tls_secret: Annotated[
        str,
        Meta(
            pattern=f"^$|^{_SUBDOMAIN}$",
            description="Serve TLS with a certificate that gpuctl makes, keeps in this Secret "
            "and renews.",
        ),
    ] = ""
    tls_lifetime_seconds: Annotated[
        int,
        Meta(ge=10, le=825 * 86400, description="How long a certificate that gpuctl makes lasts."),
    ] = 90 * 86400
    tls_cert_file: Annotated[
        str, Meta(description="Serve TLS with this PEM certificate; reloaded when it changes.")
    ] = ""
    tls_key_file: Annotated[str, Meta(description="Its private key.")] = ""
    tls_ca_file: Annotated[
        str, Meta(description="Its CA, for gpuctl to put in the webhook and the APIService.")
    ] = ""
    webhook_listen: Annotated[
        str, Meta(pattern=ADDRESS, description="HOST:PORT of the admission webhook, with TLS.")
    ] = ":9443"
    usage_listen: Annotated[
        str, Meta(pattern=OPTIONAL_ADDRESS, description="HOST:PORT of the usage API, with TLS.")
    ] = ":9444"
    tolerate_taints: Annotated[
        tuple[Annotated[str, Meta(pattern=_TAINT_KEY)], ...],
        Meta(description="Keys of the NoSchedule taints that the webhook lets GPU pods tolerate."),
    ] = ("nvidia.com/gpu",)
    pod_runtime_class: Annotated[
        str,
        Meta(
            pattern=f"^$|^{_SUBDOMAIN}$",
            description="RuntimeClass that the webhook gives to GPU pods that name none.",
        ),
    ] = ""

    def __post_init__(self) -> None:
        if self.tls_secret and self.tls_cert_file:
            raise InputError("--tls-secret and --tls-cert-file exclude each other; give one")
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise InputError("--tls-cert-file and --tls-key-file go together; give both")
        if self.tls_ca_file and not self.tls_cert_file:
            raise InputError("--tls-ca-file needs --tls-cert-file; give it too")
