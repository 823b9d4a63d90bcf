"""Reading a cluster into a dump."""

import asyncio

from msgspec import Raw

from gpuctl.inputs.dump import Dump
from gpuctl.inputs.files.documents import Item
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.objects import gpus, names
from gpuctl.objects.dialects import instaslice

_INSTASLICE = f"{instaslice.GROUP}/v1alpha1"


async def read_cluster(client: Client, *, ledger: bool = False) -> Dump:
    """Only pods are required. Whatever else is missing or forbidden becomes a warning."""
    dump = Dump()

    async def optional(
        path: str, api_version: str, kind: str, *, quiet: bool = False
    ) -> list[Item]:
        try:
            return [Item(path, api_version, kind, raw) for raw in await client.items(path, Raw)]
        except ApiError as error:
            if error.status != 404 and not quiet:
                dump.warnings.append(f"cannot list {kind}s, so they are left out: {error}")
            return []

    pods = await client.items(paths.pods(), Raw, paths.LIVE_PODS)
    others = await asyncio.gather(
        optional(paths.nodes(), "v1", "Node"),
        optional(paths.gpunodes(), names.API_VERSION, "GpuNode"),
        optional(paths.gpupods(), names.API_VERSION, "GpuPod"),
        optional(f"/apis/{_INSTASLICE}/instaslices", _INSTASLICE, "Instaslice", quiet=True),
        *([optional(f"/apis/{gpus.API_VERSION}/gpus", gpus.API_VERSION, "Gpu")] if ledger else []),
    )
    for raw in pods:
        dump.add(Item(paths.pods(), "v1", "Pod", raw))
    for item in (item for items in others for item in items):
        dump.add(item)
    return dump
