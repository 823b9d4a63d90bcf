"""Other GPU systems' requests, nodes and bookings, each read with that system's meaning."""

from msgspec.structs import replace

from gpuctl.core.model.inventory import Node
from gpuctl.core.model.request import Ask
from gpuctl.objects.dialects.base import Context, Dialect, Held, Meaning
from gpuctl.objects.dialects.dra import objects as dra
from gpuctl.objects.dialects.dra.cluster import DOMAIN_GROUP
from gpuctl.objects.dialects.dra.dialect import Dra
from gpuctl.objects.dialects.gpu_manager import GpuManager
from gpuctl.objects.dialects.gpu_scheduler import GpuScheduler
from gpuctl.objects.dialects.gpushare import Gpushare
from gpuctl.objects.dialects.hami import Hami
from gpuctl.objects.dialects.instaslice import InstaSlice
from gpuctl.objects.dialects.kai import Kai
from gpuctl.objects.dialects.koordinator import GROUP as KOORDINATOR_GROUP
from gpuctl.objects.dialects.koordinator import Koordinator
from gpuctl.objects.dialects.nvidia import Nvidia
from gpuctl.objects.dialects.open_gpu_share import OpenGpuShare
from gpuctl.objects.dialects.volcano import VolcanoShare, VolcanoVgpu
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod

__all__ = [
    "KINDS",
    "Context",
    "Held",
    "Meaning",
    "foreign_booking",
    "foreign_meaning",
    "foreign_node",
    "prepare",
    "translatable_meaning",
    "unused_claims",
]

KINDS = {
    (dra.GROUP, "ResourceSlice"): False,
    (dra.GROUP, "DeviceClass"): False,
    (dra.GROUP, "DeviceTaintRule"): False,
    (dra.GROUP, "ResourceClaim"): True,
    (dra.GROUP, "ResourceClaimTemplate"): True,
    (DOMAIN_GROUP, "ComputeDomain"): True,
    (KOORDINATOR_GROUP, "Device"): False,
}
"""Objects that a `Context` needs, by API group and kind, and whether each is namespaced."""

_DRA, _NVIDIA = Dra(), Nvidia()
_TRANSLATED = (Hami(), Gpushare(), OpenGpuShare(), GpuManager(), InstaSlice(), GpuScheduler())
# NVIDIA's plugin comes last, because the others reuse its names and labels.
_DIALECTS: tuple[Dialect, ...] = (
    *_TRANSLATED,
    *(_DRA, VolcanoVgpu(), VolcanoShare(), Koordinator(), Kai(), _NVIDIA),
)


def prepare(context: Context) -> None:
    """Read every system's own objects. Raises `InputError` for a mistake in a manifest."""
    for each in _DIALECTS:
        each.prepare(context)


def foreign_meaning(pod: Pod, context: Context) -> Meaning | None:
    """What the pod asks of another system.

    Read the nodes first, since they say which names and settings the cluster uses.
    """
    meaning = next(filter(None, (each.meaning(pod, context) for each in _DIALECTS)), None)
    meaning = meaning and _DRA.without_tainted_cards(meaning, context)
    if meaning is None or pod.spec.resource_claims:
        meaning = _DRA.with_claims(meaning, pod, context)
    if meaning is None or not context.variants:
        return meaning
    foreign: dict[str, tuple[Ask, ...]] = dict(meaning.foreign)
    for base, asks in meaning.foreign:
        for system, adjust in context.variants.get(base, {}).items():
            adjusted = tuple(filter(None, map(adjust, asks)))
            if len(adjusted) == len(asks):
                foreign.setdefault(system, adjusted)
    return replace(meaning, foreign=tuple(foreign.items()))


def translatable_meaning(pod: Pod, context: Context) -> Meaning | None:
    """What the pod asks of a system whose requests the webhook rewrites."""
    meanings = (each.meaning(pod, context) for each in (*_TRANSLATED, _NVIDIA))
    return next(filter(None, meanings), None)


def foreign_node(host: Node, raw: NodeObject, context: Context) -> Node | None:
    return next(filter(None, (each.node(host, raw, context) for each in _DIALECTS)), None)


def foreign_booking(pod: Pod, node: Node | None, context: Context) -> Held | None:
    return next(filter(None, (each.held(pod, node, context) for each in _DIALECTS)), None)


unused_claims = _DRA.unused
