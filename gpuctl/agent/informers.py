"""The API objects that concern one node."""

from collections.abc import Callable

from gpuctl.agent.tenants import Owner, with_gpus
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.watch import Mirror, by_name
from gpuctl.objects.meta import Loose, Metadata, Object
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import ResourceClaim


class Informers:
    """Watches the Node, its GpuNode, its pods and their GpuPods. `changed` gets each key."""

    def __init__(self, client: Client, node: str, changed: Callable[[str], object]) -> None:
        self._client, self._name = client, node
        own = {"fieldSelector": f"metadata.name={node}"}
        self._here = here = {"fieldSelector": f"spec.nodeName={node}"}
        self._nodes = Mirror(client, paths.nodes(), Loose, touched=changed, key=by_name, params=own)
        self._gpunodes = Mirror(
            client, paths.gpunodes(), Loose, touched=changed, key=by_name, params=own
        )
        self.pods = Mirror(client, paths.pods(), Pod, touched=changed, params=here)
        self.gpupods = Mirror(
            client,
            paths.gpupods(),
            Loose,
            key=lambda each: f"{each.metadata.namespace}/{each.metadata.name}",
            params=here,
        )
        self.watches = (self._nodes, self._gpunodes, self.pods, self.gpupods)

    def node(self) -> Loose | None:
        return self._nodes.items.get(self._name)

    def gpunode(self) -> Loose | None:
        return self._gpunodes.items.get(self._name)

    async def synced(self) -> None:
        for watch in self.watches:
            await watch.synced.wait()

    async def reread(self, pod: Pod) -> Pod | None:
        """The pod, straight from the API server. None if it is gone or terminal."""
        return await self.live(Owner.of(pod))

    async def is_live(self, owner: Owner) -> bool:
        """Whether the API server still has that very pod, and it has not ended."""
        return await self.live(owner) is not None

    async def claim(self, namespace: str, name: str) -> ResourceClaim | None:
        """Straight from the API server."""
        path = paths.resource_claims(namespace, name)
        return await self._client.find(path, ResourceClaim, timeout_s=2)

    async def namespace(self, name: str) -> Metadata:
        """The same for a Namespace's labels."""
        return (await self._client.get(paths.namespaces(name), Object, timeout_s=2)).metadata

    async def has_gpu_pods(self) -> bool:
        """The same for whether any live pod of the node asks for a card."""
        pods = await self._client.items(paths.pods(), Pod, self._here)
        return bool(with_gpus({pod.uid: pod for pod in pods}))

    async def live(self, owner: Owner) -> Pod | None:
        """The same for that very pod. None if it is gone or terminal."""
        pod = await self._client.find(paths.pods(owner.namespace, owner.name), Pod, timeout_s=2)
        return pod if pod and pod.uid == owner.uid and not pod.terminal else None
