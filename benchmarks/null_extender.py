"""The baseline: an extender that picks the nodes in turn and binds. ``PORT KUBECONFIG``."""

import asyncio
import contextlib
import itertools
import sys

import msgspec
from aiohttp import web

from gpuctl.kube import paths
from gpuctl.kube.access import find_access
from gpuctl.kube.client import Client
from gpuctl.runtime.http import listening


async def main(port, kubeconfig):
    turns = itertools.count()

    async def ready(_):
        return web.Response()

    async def filter_nodes(request):
        names = msgspec.json.decode(await request.read())["NodeNames"]
        return web.json_response({"NodeNames": [names[next(turns) % len(names)]]})

    async def bind(request):
        asked = msgspec.json.decode(await request.read())
        binding = {
            "metadata": {"name": asked["PodName"]},
            "target": {"kind": "Node", "name": asked["Node"]},
        }
        await client.request(
            "POST", f"{paths.pods(asked['PodNamespace'], asked['PodName'])}/binding", binding
        )
        return web.json_response({})

    routes = [
        web.get("/readyz", ready),
        web.post("/scheduler/filter", filter_nodes),
        web.post("/scheduler/bind", bind),
    ]
    async with Client(find_access(kubeconfig)) as client, listening(f"127.0.0.1:{port}", routes):
        await asyncio.Event().wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
