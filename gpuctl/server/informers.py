"""The watches that keep a `ClusterView` current."""

import asyncio
import gc

from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.watch import Mirror, Watch, by_name
from gpuctl.objects.budgets import Budget
from gpuctl.objects.meta import Loose
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.server.view import ClusterView


class Feed:
    def __init__(self, client: Client, view: ClusterView) -> None:
        self._view = view
        self._nodes = Mirror(client, paths.nodes(), NodeObject, touched=self._node, key=by_name)
        self._gpunodes = Mirror(client, paths.gpunodes(), Loose, touched=self._node, key=by_name)
        self.budgets = Mirror(client, paths.budgets(), Budget)
        self.pods = Watch(
            client,
            paths.pods(),
            Pod,
            changed=view.set_pod,
            deleted=view.forget,
            params=paths.LIVE_PODS,
        )

    def _node(self, name: str) -> None:
        self._view.set_node(name, self._nodes.items.get(name), self._gpunodes.items.get(name))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            # Nodes come first, because a policy judges each pod that it learns from by the cards.
            for stage in ((self._nodes, self._gpunodes, self.budgets), (self.pods,)):
                for watch in stage:
                    group.create_task(watch.run())
                for watch in stage:
                    await watch.synced.wait()
            self._view.ledger.table()
            gc.freeze()  # else each full collection would stall a filter call to walk the books
            self._view.synced = True
