"""Keeping one placeholder pod for each node that is needed. All that it knows is in those pods."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator

from gpuctl.config.serve import ServeSettings
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError
from gpuctl.objects import names
from gpuctl.objects.autoscalers import PLACEHOLDER_ZONE, placeholder
from gpuctl.objects.pods import Pod
from gpuctl.objects.pools import Pool
from gpuctl.scheduling.new_nodes import Order
from gpuctl.scheduling.node_template import is_up
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor


def order_of(pod: PodState) -> Order:
    return pod.labels[names.PLACEHOLDER], pod.labels.get(PLACEHOLDER_ZONE, "")


class Placeholders:
    """Their names are numbered, so one that the watch has yet to show is never made twice."""

    def __init__(self, executor: Executor, state: ClusterState, settings: ServeSettings) -> None:
        self._executor, self._state, self._settings = executor, state, settings
        self.pods: dict[str, PodState] = {}
        """By UID. Call `follow` to keep it."""
        self._deleted: set[str] = set()

    def is_own(self, namespace: str) -> bool:
        return namespace == self._settings.namespace

    def follow(self, pod: PodState) -> bool:
        """Returns whether the pod is a placeholder."""
        if names.PLACEHOLDER not in pod.labels or not self.is_own(pod.namespace):
            return False
        self.pods[pod.uid] = pod
        if pod.uid not in self._state.pods or pod.terminating or pod.uid in self._deleted:
            del self.pods[pod.uid]
        if pod.terminating:
            self._deleted.add(pod.uid)
        if pod.uid not in self._state.pods:
            self._deleted.discard(pod.uid)
        return True

    def awaited(self) -> list[PodState]:
        """Those whose node has not come, or has not finished starting. Furthest on first."""
        found = (pod for pod in self.pods.values() if not self._has_arrived(pod))
        return sorted(found, key=lambda pod: (pod.bound is None, pod.created or "", pod.name))

    def arrived(self) -> list[PodState]:
        return [pod for pod in self.pods.values() if self._has_arrived(pod)]

    async def settle(self, wanted: Counter[Order], pools: Collection[Pool]) -> None:
        """Make and delete placeholders until those that are awaited are the wanted ones."""
        left, free = wanted.copy(), self._free_names()
        for pod in self.awaited():
            left[order_of(pod)] -= 1
            if left[order_of(pod)] < 0:
                await self.delete(pod)
        for pool in pools:
            for name, zone in (order for order in (+left).elements() if order[0] == pool.name):
                await self._create(f"placeholder-{name}-{next(free[name])}", pool, zone)

    async def delete(self, pod: PodState) -> None:
        await self._executor.delete(paths.pods(pod.namespace, pod.name), uid=pod.uid)
        if self.pods.pop(pod.uid, None):
            self._deleted.add(pod.uid)

    def _has_arrived(self, pod: PodState) -> bool:
        node = self._state.ledger.node(pod.bound.node) if pod.bound else None
        return node is not None and is_up(node)

    def _free_names(self) -> dict[str, Iterator[int]]:
        leaving = filter(None, map(self._state.pods.get, self._deleted))
        taken = {pod.name for pod in (*self.pods.values(), *leaving)}

        def numbers(pool: str) -> Iterator[int]:
            return (n for n in itertools.count() if f"placeholder-{pool}-{n}" not in taken)

        return {each["name"]: numbers(each["name"]) for each in self._settings.pools}

    async def _create(self, name: str, pool: Pool, zone: str) -> None:
        settings = self._settings
        body = placeholder(name, pool, zone, settings.placeholder_image, settings.tolerate_taints)
        body["metadata"]["namespace"] = settings.namespace
        try:
            await self._executor.post(paths.pods(settings.namespace), body)
        except ApiError as error:
            if error.status != 409:
                raise

    async def clear_away(self, pod: Pod) -> None:
        """One that a kubelet has failed would keep its name for good."""
        await self._executor.delete(paths.pods(pod.namespace, pod.metadata.name), uid=pod.uid)
