"""The environment variables that give a container its cards, and keeping them out of its reach.

A pod's `envFrom` overrides what the device plugin sets, and only an `env` entry overrides
`envFrom`. The cards are not known at admission, so that entry reads a pod annotation: the webhook
writes a placeholder that means no GPU, and the Binding fills it in. For a slice it stays, and the
agent takes a route that does not need the variable.
"""

from collections.abc import Mapping, Sequence

from gpuctl.core.model.booking import Grant
from gpuctl.objects import names

DEVICES = "NVIDIA_VISIBLE_DEVICES"
MEMORY = "GPUCTL_MEMORY_MIB"
FRACTION = "GPUCTL_MEMORY_FRACTION"
NO_DEVICES = "void"

RESERVED = (DEVICES, MEMORY, FRACTION, "NVIDIA_GPU_MEMORY_LIMIT", "NVIDIA_GPU_MEMORY_REQUEST")
"""A GPU container may not set these itself."""

PINS = {DEVICES: f"devices.{names.PREFIX}", MEMORY: f"memory.{names.PREFIX}"}
"""By variable, the prefix of its annotation. The container's name follows."""
PLACEHOLDERS = {DEVICES: NO_DEVICES, MEMORY: "0"}


def filled_variables(annotations: Mapping[str, str], grants: Sequence[Grant]) -> dict[str, str]:
    """The annotations that a Binding must carry in place of the pod's placeholders."""
    filled = {}
    for container in {grant.container for grant in grants}:
        if PINS[DEVICES] + container not in annotations:
            continue
        own = [grant for grant in grants if grant.container == container]
        filled[PINS[MEMORY] + container] = str(min(grant.memory_mib for grant in own))
        # A slice has no UUID yet, and its card's would give away more than was booked.
        if not any(grant.mig for grant in own):
            filled[PINS[DEVICES] + container] = ",".join(grant.uuid for grant in own)
    return filled


def pinned_to_nothing(annotations: Mapping[str, str], container: str) -> bool:
    """Whether the container's variable will name no device, so that it needs another route."""
    return annotations.get(PINS[DEVICES] + container) == NO_DEVICES
