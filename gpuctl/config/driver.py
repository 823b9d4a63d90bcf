"""The agent's settings for cards, their health, their use and their limits."""

from typing import Annotated, Literal

from msgspec import Meta, field

from gpuctl.config.common import HeartbeatSettings
from gpuctl.core.model.inventory import DEFAULT_SLOTS

# With 256 cards, which is the most that a GpuNode holds, the list of slots just fits in the
# 4 MiB that a kubelet accepts.
MOST_SLOTS_PER_CARD = 512

_Xid = Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern=r"^[0-9]{1,4}$")]


class DriverSettings(HeartbeatSettings, frozen=True, kw_only=True):
    """The part of `AgentSettings` that concerns the GPU driver."""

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
    overuse: Annotated[
        Literal["evict", "warn"],
        Meta(
            description="What sustained overuse leads to, unless a pod's namespace says otherwise."
        ),
    ] = "evict"
    overuse_seconds: Annotated[
        float,
        Meta(
            gt=0,
            le=86400,
            description="How long a container may exceed its GPU memory, in all, within a window "
            "four times as long.",
        ),
    ] = 30.0
    on_fatal_fault: Annotated[
        Literal["evict", "warn"],
        Meta(description="Whether a dead card's tenants are evicted, if they have an owner."),
    ] = "evict"
    unified_memory_mib: Annotated[
        int,
        Meta(
            ge=0,
            le=2**24,
            description="MiB to offer on a card that shares the host's memory and so reports no "
            "size, such as GB10. With 0 it is shared by compute only.",
        ),
    ] = field(default=0, name="unifiedMemoryMiB")
    ignored_memory_mib: Annotated[
        int,
        Meta(
            ge=0,
            le=2**24,
            description="Memory that belongs to no booking is ignored below this many MiB a card.",
        ),
    ] = field(default=64, name="ignoredMemoryMiB")
    limit_library_image: Annotated[
        str,
        Meta(
            pattern=r"^\S*$",
            description="HAMi's image, from which the installation copies HAMi-core to each node. "
            "Shares are then limited by that library.",
        ),
    ] = ""
    limit_library: Annotated[
        str,
        Meta(
            pattern="^$|^/",
            description="Host path of HAMi-core's libvgpu.so, to use instead of the image's.",
        ),
    ] = ""
    limit_library_dir: Annotated[
        str,
        Meta(
            pattern="^/[^/]",
            description="Host folder for that library's files. It must not be mounted noexec.",
        ),
    ] = "/var/lib/gpuctl/library"

    @property
    def limit_library_file(self) -> str:
        """Where the host has the library. Empty if shares are not to be limited by one."""
        from_image = f"{self.limit_library_copy_dir}/libvgpu.so"
        return self.limit_library or (from_image if self.limit_library_image else "")

    @property
    def limit_library_copy_dir(self) -> str:
        """The one host folder that a container of HAMi's image may write."""
        return f"{self.limit_library_dir}/image"
