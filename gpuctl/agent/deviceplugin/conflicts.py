"""Cards that another device plugin or DRA driver offers or has handed out. No I/O."""

from collections.abc import Collection, Container, Iterator, Sequence

from gpuctl.agent.deviceplugin.podresources_pb2 import Allocatable, PodList
from gpuctl.objects import names

_DRA_DRIVER = "gpu.nvidia.com"


def conflicts(
    uuids: Collection[str], offered: Allocatable, held: PodList, live_pods: Container[str]
) -> dict[str, str]:
    """By card, why it is not ours to offer. An ID that names no card could mean any."""
    reasons: dict[str, str] = {}
    for ids, reason in _other_uses(offered, held, live_pods):
        named = {uuid for uuid in uuids if any(uuid in each for each in ids)}
        vague = not ids or any(not each.startswith("GPU-") for each in ids)
        for uuid in uuids if vague or not named else named:
            reasons.setdefault(uuid, reason)
    return reasons


def _other_uses(
    offered: Allocatable, held: PodList, live_pods: Container[str]
) -> Iterator[tuple[Sequence[str], str]]:
    for devices in offered.devices:
        if names.is_foreign_gpu(devices.resource_name):
            yield devices.ids, f"another device plugin advertises it as {devices.resource_name}"
    # The pod is not named, since the reason reaches other tenants' events. `node adopt` names it.
    for pod in held.pods:
        key = f"{pod.namespace}/{pod.name}"
        for container in pod.containers if key in live_pods else ():
            for devices in container.devices:
                if names.is_foreign_gpu(devices.resource_name):
                    yield devices.ids, f"a pod holds it as {devices.resource_name}"
            if any(d.driver_name == _DRA_DRIVER for c in container.claims for d in c.devices):
                yield (), "a pod holds a card through NVIDIA's DRA driver"
