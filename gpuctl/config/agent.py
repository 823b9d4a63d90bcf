"""Settings of `gpuctl agent`."""

from typing import Annotated, Literal

from msgspec import Meta

from gpuctl.config.driver import DriverSettings


class AgentSettings(DriverSettings, frozen=True, kw_only=True):
    node_name: Annotated[
        str,
        Meta(
            pattern=r"^$|^[a-z0-9]([-.a-z0-9]{0,246}[a-z0-9])?$",
            description="Name of the Node that the agent runs on; the agent requires it.",
        ),
    ] = ""
    delivery: Annotated[
        Literal["variable", "volume-mounts", "cdi"],
        Meta(description="How the container runtime is told a container's devices."),
    ] = "variable"
    cdi_dirs: Annotated[
        tuple[str, ...],
        Meta(min_length=1, description="The runtime's CDI folders. Specs are written to the last."),
    ] = ("/etc/cdi", "/var/run/cdi")
    framework_hints: Annotated[
        bool, Meta(description="Keep JAX and TensorFlow from taking a whole shared card at start.")
    ] = True
    kubelet_dir: Annotated[
        str, Meta(min_length=1, description="Folder with device-plugins/ and pod-resources/.")
    ] = "/var/lib/kubelet"
    kubelet_url: Annotated[
        str,
        Meta(
            pattern=r"^$|^https://[^/]+/?$", description="https://HOST:PORT; else as the Node says."
        ),
    ] = ""
    kubelet_tls: Annotated[
        Literal["auto", "verify"],
        Meta(
            description="auto also accepts a self-signed kubelet, with a warning; verify does not."
        ),
    ] = "auto"
    kubelet_ca_file: Annotated[
        str, Meta(description="CA that the kubelet's certificate must have; else the cluster's.")
    ] = ""
    usage_report_seconds: Annotated[
        float,
        Meta(gt=0, le=86400, description="Least time between two updates of a GpuPod's usage."),
    ] = 30.0
