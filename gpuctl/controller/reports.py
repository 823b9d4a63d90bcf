"""Reading what the agents report in GpuPods, and believing it only of their own nodes' pods.

An admission policy holds a GpuPod's `nodeName` to its agent's node, but cannot look at the pod.
"""

import logging
from collections.abc import Sequence
from typing import Protocol

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.gpupods import GpuPod, parse_gpupod
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod

log = logging.getLogger(__name__)


class Follower(Protocol):
    """A loop that acts on reports. `uid` is the GpuPod's."""

    def set_report(self, uid: str, report: GpuPod) -> None: ...

    def remove_report(self, uid: str) -> None: ...


async def pod_of(client: Client, report: GpuPod) -> Pod | None:
    """The pod that a report is about. None if it is gone, or is not on the reporting node."""
    pod = await client.find(paths.pods(report.namespace, report.name), Pod)
    if pod is None or (pod.uid, pod.spec.node_name) != (report.pod_uid, report.node):
        return None
    return pod


class Reports:
    """Passes each GpuPod on, and deletes one that takes the name of another node's pod."""

    def __init__(self, client: Client, followers: Sequence[Follower]) -> None:
        self._client, self._followers = client, followers
        self._seen: set[str] = set()
        self._unchecked: dict[str, GpuPod] = {}
        self.queue = WorkQueue[str]("check-gpupod", self._check, workers=2)

    def set_gpupod(self, raw: Loose) -> None:
        uid = raw.metadata.uid
        try:
            report = parse_gpupod(raw)
        except InputError as error:
            log.warning("skipping a GpuPod error=%s", error)
            for follower in self._followers:
                follower.remove_report(uid)
            return
        if uid not in self._seen:  # its spec never changes
            self._seen.add(uid)
            self._unchecked[uid] = report
            self.queue.add(uid)
        for follower in self._followers:
            follower.set_report(uid, report)

    def remove_gpupod(self, uid: str) -> None:
        self._seen.discard(uid)
        self._unchecked.pop(uid, None)
        self.queue.forget(uid)
        for follower in self._followers:
            follower.remove_report(uid)

    async def _check(self, uid: str) -> None:
        if (report := self._unchecked.get(uid)) and not await pod_of(self._client, report):
            await self._client.delete(paths.gpupods(report.namespace, report.name), uid=uid)
        self._unchecked.pop(uid, None)
