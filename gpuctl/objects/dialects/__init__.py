"""Other GPU systems' requests, nodes and bookings, each read with that system's meaning."""

from gpuctl.core.model.inventory import Node
from gpuctl.objects.dialects.base import Context, Dialect, Held, Meaning
from gpuctl.objects.dialects.gpu_manager import GpuManager
from gpuctl.objects.dialects.gpu_scheduler import GpuScheduler
from gpuctl.objects.dialects.gpushare import Gpushare
from gpuctl.objects.dialects.hami import Hami
from gpuctl.objects.dialects.instaslice import InstaSlice
from gpuctl.objects.dialects.nvidia import Nvidia
from gpuctl.objects.dialects.open_gpu_share import OpenGpuShare
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod

__all__ = ["Context", "Held", "Meaning", "foreign_booking", "foreign_meaning", "foreign_node"]

# NVIDIA's comes last, because the others reuse its names and labels.
_DIALECTS: tuple[Dialect, ...] = (
    Hami(),
    Gpushare(),
    OpenGpuShare(),
    GpuManager(),
    InstaSlice(),
    GpuScheduler(),
    Nvidia(),
)


def foreign_meaning(pod: Pod, context: Context) -> Meaning | None:
    return next(filter(None, (each.meaning(pod, context) for each in _DIALECTS)), None)


def foreign_node(host: Node, raw: NodeObject, context: Context) -> Node | None:
    return next(filter(None, (each.node(host, raw, context) for each in _DIALECTS)), None)


def foreign_booking(pod: Pod, node: Node | None, context: Context) -> Held | None:
    return next(filter(None, (each.held(pod, node, context) for each in _DIALECTS)), None)
