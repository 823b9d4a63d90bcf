"""Reading a live cluster for a plan, which also needs its autoscalers and its workloads."""

import asyncio
import dataclasses

from msgspec import Raw

from gpuctl.inputs.clusters import NODE_POOL, LiveDump
from gpuctl.inputs.files.documents import Item
from gpuctl.inputs.live import read_cluster
from gpuctl.kube.client import ApiError, Client
from gpuctl.objects.meta import Loose

_NOTED = {
    "Node": "/api/v1/nodes",
    "HorizontalPodAutoscaler": "/apis/autoscaling/v2/horizontalpodautoscalers",
    NODE_POOL: "/apis/karpenter.sh/v1/nodepools",
}
_CONTROLLERS = {
    "Deployment": "/apis/apps/v1/deployments",
    "StatefulSet": "/apis/apps/v1/statefulsets",
}


async def read_for_planning(client: Client) -> LiveDump:
    listing = await read_cluster(client)
    dump = LiveDump(
        **{each.name: getattr(listing, each.name) for each in dataclasses.fields(listing)}
    )

    async def listed(kind: str, path: str) -> None:
        try:
            if kind in _CONTROLLERS:
                for each in await client.items(path, Loose):
                    dump.extras.controllers[each.metadata.namespace, kind, each.metadata.name] = (
                        each
                    )
            else:
                for raw in await client.items(path, Raw):
                    dump.extras.note(item := Item(path, "", kind, raw))
                    dump.identity.items += [item] if kind == "Node" else []
        except ApiError as error:
            if error.status != 404:
                dump.warnings.append(f"cannot list {kind}s, so the plan ignores them: {error}")

    await asyncio.gather(*(listed(kind, path) for kind, path in (_NOTED | _CONTROLLERS).items()))
    return dump
