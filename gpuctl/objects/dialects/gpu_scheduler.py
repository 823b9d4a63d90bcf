"""nvidia-gpu-scheduler: NVIDIA's plugin, a model annotation, and objects that name the cards."""

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.request import CardFilter
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.dialects.base import Context, Dialect, Held, Meaning, card_mib
from gpuctl.objects.dialects.labels import describe
from gpuctl.objects.meta import typed
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod

MODEL = "nvidia-gpu-scheduler/gpu.model"
GROUP = "resources.scheduler.caden2016.github.io"


class _Device(Struct):
    device_id: str
    device_model: str = ""
    device_busid: str = ""


class _NodeSpec(Struct):
    device_infos: dict[str, _Device] = {}


class _Container(Struct):
    container_name: str
    device_info: list[_Device] = []


class _PodSpec(Struct):
    node_name: str = ""
    containers_device: list[_Container] = []


class GpuScheduler(Dialect):
    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        model = pod.metadata.annotations.get(MODEL, "").strip()
        plain = nvidia.Nvidia().meaning(pod, context) if model else None
        return plain and replace(plain, cards=CardFilter(models=(model,), matching="exact"))

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        found = context.named(GROUP, "GpuNode").get(host.name)
        if found is None:
            return None
        infos = typed(found.spec, _NodeSpec, f"GpuNode.{GROUP} {host.name}").device_infos
        node = nvidia.plugin_node(host, raw, describe(host), context)
        if node is None or node.system != nvidia.WHOLE or len(infos) != len(node.cards):
            return node
        cards = []
        ordered = sorted(infos.items(), key=lambda pair: (pair[1].device_busid, pair[0]))
        for card, (uuid, device) in zip(node.cards, ordered, strict=True):
            (sized,) = describe(host, device.device_model).cards(host.name, 1, slots=1)
            health = {"healthy": card.healthy, "fault": card.fault}
            cards.append(replace(sized, uuid=uuid, index=card.index, **health))
        return replace(node, cards=tuple(cards))

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        found = context.named(GROUP, "GpuPod").get(f"{pod.namespace}-{pod.metadata.name}")
        if found is None or node is None:
            return None
        spec = typed(found.spec, _PodSpec, f"GpuPod.{GROUP} {found.metadata.name}")
        grants = tuple(
            Grant(each.container_name, d.device_id, card_mib(node, d.device_id), FULL_COMPUTE)
            for each in spec.containers_device
            for d in each.device_info
        )
        # It has no pod UID, and may list other plugins' devices.
        ours = tuple(g for g in grants if any(g.uuid == card.uuid for card in node.cards))
        return Held(node.name, ours) if ours and spec.node_name == node.name else None
