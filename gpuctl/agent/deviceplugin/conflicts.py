"""Cards that another device plugin or DRA driver offers or has handed out. No I/O."""

from collections.abc import Collection, Container, Iterator, Sequence

from gpuctl.agent.deviceplugin.podresources_pb2 import Allocatable, PodList
from gpuctl.objects import names

_DRA_DRIVER = "gpu.nvidia.com"


def contested(
    uuids: Collection[str], offered: Allocatable, held: PodList, live_pods: Container[str]
) -> dict[str, str]:
    """The reason, by card. IDs that name no card could mean any, so they contest all."""
    reasons: dict[str, str] = {}
    for ids, reason in _claims(offered, held, live_pods):
        named = {uuid for uuid in uuids if any(uuid in each for each in ids)}
        vague = not ids or any(not each.startswith("GPU-") for each in ids)
        for uuid in uuids if vague or not named else named:
            reasons.setdefault(uuid, reason)
    return reasons


def _claims(
    offered: Allocatable, held: PodList, live_pods: Container[str]
) -> Iterator[tuple[Sequence[str], str]]:
    for devices in offered.devices:
        if names.is_foreign_gpu(devices.resource_name):
            yield devices.ids, f"another device plugin advertises it as {devices.resource_name}"
    for pod in held.pods:
        key = f"{pod.namespace}/{pod.name}"
        for container in pod.containers if key in live_pods else ():
            for devices in container.devices:
                if names.is_foreign_gpu(devices.resource_name):
                    yield devices.ids, f"pod {key} holds it as {devices.resource_name}"
            if any(d.driver_name == _DRA_DRIVER for c in container.claims for d in c.devices):
                yield (), f"pod {key} holds a card through DRA"
