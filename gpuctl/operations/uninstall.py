"""What must be done before gpuctl can be taken out of a cluster."""

from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.objects.pods import Pod
from gpuctl.operations.progress import Say
from gpuctl.operations.tenants import has_cards
from gpuctl.text import counted, listed


async def require_no_tenants(client: Client, say: Say) -> None:
    """Raises `RunError`, once it has named each node on which pods hold cards."""
    by_node: dict[str, list[str]] = {}
    for pod in await client.items(paths.pods(), Pod, paths.LIVE_PODS):
        if pod.spec.node_name and has_cards(pod):
            by_node.setdefault(pod.spec.node_name, []).append(pod.key)
    for node, pods in sorted(by_node.items()):
        say(f"{node} has {listed(sorted(pods), 5)}; run `gpuctl drain {node}`")
    if by_node:
        nodes = counted(len(by_node), "node")
        raise RunError(f"gpuctl cannot be uninstalled yet: there are GPU pods on {nodes}")
