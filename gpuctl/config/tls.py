"""Settings of the TLS side of `gpuctl serve`: the webhook and the usage API."""

from gpuctl.config.common import ServiceSettings


class TlsSettings(ServiceSettings, frozen=True, kw_only=True):
    pass
