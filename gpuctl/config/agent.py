"""Settings of `gpuctl agent`."""

from pathlib import PurePosixPath
from typing import Annotated, Literal

from msgspec import Meta

from gpuctl.config.driver import DriverSettings
from gpuctl.objects import names

_OPTIONAL_PATH = r"^$|^/"


class AgentSettings(DriverSettings, frozen=True, kw_only=True):
    """How the agent reaches its node: the kubelet, the container runtime and the driver's files."""

    node_name: Annotated[
        str,
        Meta(
            pattern=r"^$|^[a-z0-9]([-.a-z0-9]{0,246}[a-z0-9])?$",
            description="Name of the Node that the agent runs on; the agent requires it.",
        ),
    ] = ""
    delivery: Annotated[
        Literal["auto", "variable", "volume-mounts", "cdi", "driver-folder"],
        Meta(description="How a container gets its devices; auto takes what works on the node."),
    ] = "auto"
    cdi_dirs: Annotated[
        tuple[str, ...],
        Meta(min_length=1, description="The runtime's CDI folders. Specs are written to the last."),
    ] = ("/etc/cdi", "/var/run/cdi")
    driver_root: Annotated[
        str,
        Meta(
            pattern=_OPTIONAL_PATH,
            description="Host folder of the driver; else GKE's, the GPU Operator's, or /.",
        ),
    ] = ""
    runtime_socket: Annotated[
        str,
        Meta(
            pattern=_OPTIONAL_PATH,
            description="Host path of the container runtime's socket; else the usual ones.",
        ),
    ] = ""
    host_root: Annotated[
        str, Meta(pattern="^/", description="Where the agent sees the host's root folder.")
    ] = "/"
    framework_hints: Annotated[
        bool, Meta(description="Keep JAX and TensorFlow from taking a whole shared card at start.")
    ] = True
    kubelet_dir: Annotated[
        str, Meta(min_length=1, description="Folder with device-plugins/ and pod-resources/.")
    ] = "/var/lib/kubelet"
    pod_resources_dir: Annotated[
        str,
        Meta(
            pattern=_OPTIONAL_PATH,
            description="The kubelet's pod-resources folder, if its --root-dir is not kubeletDir.",
        ),
    ] = ""
    kubelet_url: Annotated[
        str,
        Meta(
            pattern=r"^$|^https://[^/]+/?$", description="https://HOST:PORT; else as the Node says."
        ),
    ] = ""
    kubelet_tls: Annotated[
        Literal["auto", "verify"],
        Meta(
            description="auto accepts a kubelet's certificate unchecked, with a warning, if it is "
            "neither the cluster's nor in the kubelet's folder; verify does not."
        ),
    ] = "auto"
    kubelet_ca_file: Annotated[
        str, Meta(description="CA that the kubelet's certificate must have; else the cluster's.")
    ] = ""
    usage_report_seconds: Annotated[
        float,
        Meta(gt=0, le=86400, description="Least time between two updates of a GpuPod's usage."),
    ] = 30.0

    @property
    def pod_resources_folder(self) -> str:
        """Unlike device-plugins/, it moves with the kubelet's `--root-dir`.

        See https://github.com/kubernetes/kubernetes/issues/120626.
        """
        return self.pod_resources_dir or f"{self.kubelet_dir}/pod-resources"

    @property
    def plugin_registry_folder(self) -> str:
        """Where the kubelet looks for DRA plugins. It is beside pod-resources/."""
        return str(PurePosixPath(self.pod_resources_folder).parent / "plugins_registry")

    @property
    def dra_plugin_folder(self) -> str:
        return str(PurePosixPath(self.pod_resources_folder).parent / "plugins" / names.GROUP)
