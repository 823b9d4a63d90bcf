"""Settings that several commands share.

A field `heartbeat_seconds` is the flag `--heartbeat-seconds`, the variable
`GPUCTL_HEARTBEAT_SECONDS` and the key `heartbeatSeconds`. Its type and `Meta` make its part of the
JSON Schema. Names are unique across all groups, because one file holds them all.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuctl.objects import names

ADDRESS = r"^(\[[0-9a-fA-F:]+\]|[A-Za-z0-9.-]*):[0-9]{1,5}$"
OPTIONAL_ADDRESS = f"^$|{ADDRESS}"


class Settings(Struct, frozen=True, kw_only=True, rename="camel"):
    """A group of settings. `__post_init__` may raise `InputError` about a combination."""


class AccessSettings(Settings, frozen=True, kw_only=True):
    kubeconfig: Annotated[
        str, Meta(description="Kubeconfig file; else KUBECONFIG, ~/.kube/config, in-cluster.")
    ] = ""
    context: Annotated[str, Meta(description="Kubeconfig context; else the current one.")] = ""


class ClusterSettings(AccessSettings, frozen=True, kw_only=True):
    namespace: Annotated[
        str,
        Meta(
            pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$",
            description="Namespace of gpuctl's own objects.",
        ),
    ] = names.NAMESPACE


class ServiceSettings(ClusterSettings, frozen=True, kw_only=True):
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="Least level to log.")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], Meta(description="Log lines of text, or one JSON object a line.")
    ] = "text"
    metrics_listen: Annotated[
        str,
        Meta(pattern=OPTIONAL_ADDRESS, description="HOST:PORT for probes and metrics; else none."),
    ] = ""
    metrics_auth: Annotated[
        Literal["auto", "token", "none"],
        Meta(
            description="token serves the series that name a tenant only to one who may get "
            "/metrics. auto is token in an installation, and none for a plain process."
        ),
    ] = "auto"


class HandOffSettings(ServiceSettings, frozen=True, kw_only=True):
    hand_off: Annotated[
        Literal["device-plugin", "dra"],
        Meta(description="How the kubelet reaches the agent. A node's label can override dra."),
    ] = "device-plugin"


class HeartbeatSettings(HandOffSettings, frozen=True, kw_only=True):
    heartbeat_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="How often an agent renews its Lease.")
    ] = 10.0
