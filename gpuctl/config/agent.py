"""Settings of `gpuctl agent`."""

from typing import Annotated, Literal

from msgspec import Meta

from gpuctl.config.common import HeartbeatSettings
from gpuctl.core.model.inventory import DEFAULT_SLOTS

# With 256 cards, which is the most that a GpuNode holds, the list of slots just fits in the
# 4 MiB that a kubelet accepts.
MOST_SLOTS_PER_CARD = 512

_Xid = Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern=r"^[0-9]{1,4}$")]


class AgentSettings(HeartbeatSettings, frozen=True, kw_only=True):
    node_name: Annotated[
        str,
        Meta(
            pattern=r"^$|^[a-z0-9]([-.a-z0-9]{0,246}[a-z0-9])?$",
            description="Name of the Node that the agent runs on; the agent requires it.",
        ),
    ] = ""
    emulate: Annotated[
        str, Meta(description="A preset, such as 4xt4, or a machine file; else the real cards.")
    ] = ""
    slots_per_card: Annotated[
        int,
        Meta(
            ge=1,
            le=MOST_SLOTS_PER_CARD,
            description="How many containers may share a card. The limit keeps the device list "
            "within the 4 MiB that a kubelet accepts.",
        ),
    ] = DEFAULT_SLOTS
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
    state_dir: Annotated[
        str,
        Meta(min_length=1, description="Host folder that outlasts the agent but not a reboot."),
    ] = "/run/gpuctl"
    cgroup_root: Annotated[
        str, Meta(min_length=1, description="Where the host's cgroups are mounted.")
    ] = "/sys/fs/cgroup"
    sample_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="How often each card is checked and measured.")
    ] = 2.0
    driver_timeout_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="How long a driver call may take before it is hung.")
    ] = 30.0
    recheck_seconds: Annotated[
        float,
        Meta(gt=0, le=86400, description="How long a card must behave after a recoverable fault."),
    ] = 60.0
    ignored_xids: Annotated[
        tuple[_Xid, ...], Meta(description="Xids to ignore, beside those that applications cause.")
    ] = ()
    usage_report_seconds: Annotated[
        float,
        Meta(gt=0, le=86400, description="Least time between two updates of a GpuPod's usage."),
    ] = 30.0
    overuse: Annotated[
        Literal["evict", "warn"],
        Meta(
            description="What sustained overuse leads to, unless a pod's namespace says otherwise."
        ),
    ] = "evict"
    overuse_seconds: Annotated[
        float,
        Meta(gt=0, le=86400, description="How long a container may exceed its GPU memory."),
    ] = 30.0
