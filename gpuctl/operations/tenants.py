"""The pods on a node, as the commands that must not overlook one see them."""

from msgspec import field

from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.decoding import Unreadable
from gpuctl.objects import names
from gpuctl.objects.installation import AGENT_LABELS
from gpuctl.objects.pods import Pod, PodSpec


class _Spec(PodSpec):
    restart_policy: str = "Always"


class NodePod(Pod):
    """A pod, with what says whether it will end by itself."""

    spec: _Spec = field(default_factory=_Spec)


async def live_pods(client: Client, node: str) -> list[NodePod]:
    """Those that have not finished, by name."""

    def refuse(pod: Unreadable) -> None:
        raise RunError(f"cannot tell whether {pod.name} holds a card of {node}: {pod.problem}")

    pods = await client.items(
        paths.pods(), NodePod, {"fieldSelector": f"spec.nodeName={node}"}, refuse
    )
    return sorted((pod for pod in pods if not pod.terminal), key=lambda pod: pod.key)


def resources_of(pod: Pod) -> list[str]:
    """The resources of which it has some."""
    limits = (container.resources.limits for _, container in pod.containers())
    return [name for each in limits for name, value in each.items() if str(value) != "0"]


def has_cards(pod: Pod) -> bool:
    """Whether it asks gpuctl for a card."""
    return names.GPU in resources_of(pod)


def is_agent(pod: Pod) -> bool:
    return AGENT_LABELS.items() <= pod.metadata.labels.items()
