"""Moving the tenants of a dead card, at a pace that no fault of many cards can turn into harm."""

import asyncio
import logging
from collections.abc import Callable

from gpuctl.controller.evictions import budget_allows
from gpuctl.controller.reports import pod_of
from gpuctl.errors import InputError
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.eviction import disrupt
from gpuctl.kube.groups import read_minimum, running_groups
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.gpunodes import read_gpunode
from gpuctl.objects.gpupods import CARD_FAULT, GpuPod
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod

log = logging.getLogger(__name__)

_RETRY_S = 10.0
_TURN_S, _NODES_PER_TURN = 60.0, 0.01
"""In each turn that part of the nodes, and at least one, may lose tenants."""


class Pace:
    """Whether a node's dead cards may lose their tenants now.

    A driver's fault can strike every card at once, and be gone after a reset. The pods would then
    have been evicted with nowhere to go.
    """

    def __init__(self) -> None:
        self._cards: dict[str, tuple[int, int]] = {}  # by node: unhealthy, and not cordoned
        self._turns_s: dict[str, float] = {}

    def set_gpunode(self, gpunode: Loose) -> None:
        cards = [card for card in read_gpunode(gpunode).cards if not card.disabled]
        self._cards[gpunode.metadata.name] = sum(not card.healthy for card in cards), len(cards)

    def remove_gpunode(self, name: str) -> None:
        self._cards.pop(name, None)

    def take_turn(self, node: str) -> str:
        """Empty if the node has the turn now, or else why it must wait."""
        now_s = asyncio.get_running_loop().time()
        unhealthy = sum(count for count, _ in self._cards.values())
        if unhealthy > max(1, sum(count for _, count in self._cards.values()) / 2):
            return "most of the cluster's cards are unhealthy, which suggests a common cause"
        self._turns_s = {
            name: at_s for name, at_s in self._turns_s.items() if now_s - at_s < _TURN_S
        }
        most = max(1, int(len(self._cards) * _NODES_PER_TURN))
        if node not in self._turns_s and len(self._turns_s) >= most:
            return "other nodes' cards have just failed too, and nodes are emptied in turn"
        self._turns_s.setdefault(node, now_s)
        return ""


class DeadCards:
    """Evicts the pods whose GpuPod says `CardFault`. Keyed by the GpuPod's UID."""

    def __init__(
        self, client: Client, events: Events, pace: Pace, count_eviction: Callable[[], object]
    ) -> None:
        self._client, self._events, self._pace = client, events, pace
        self._count_eviction = count_eviction
        self._requests: dict[str, tuple[GpuPod, str]] = {}  # with the fault
        # One worker, so that each member of a group is judged once the one before has gone.
        self.queue = WorkQueue[str]("dead-card", self._reconcile, workers=1, last_retry_s=_RETRY_S)

    def set_report(self, uid: str, report: GpuPod) -> None:
        if report.eviction is None or report.eviction.reason != CARD_FAULT:
            self.remove_report(uid)
        elif uid not in self._requests:
            self._requests[uid] = report, report.eviction.message
            self.queue.add(uid)

    def remove_report(self, uid: str) -> None:
        self._requests.pop(uid, None)
        self.queue.forget(uid)

    async def _reconcile(self, uid: str) -> float | None:
        if uid not in self._requests:
            return None
        report, fault = self._requests[uid]
        pod = await pod_of(self._client, report)
        if pod is None or pod.terminal or pod.metadata.deletion_timestamp:
            return None
        if not _would_be_replaced(pod):
            message = f"{fault}. Nothing would replace this pod, so it stays until you delete it."
            await self._tell(pod, "GpuFault", message)
            return None
        if await budget_allows(self._client, pod):
            delay = self._pace.take_turn(report.node)
        else:
            delay = "its disruption budget allows none"
        if delay:
            await self._tell(pod, "GpuFault", f"{fault}. Its eviction waits, as {delay}.")
            return _RETRY_S
        peers = await self._peers_that_must_go(pod)
        if not await self._evict(pod, fault):
            return _RETRY_S
        # They would crash without it, and a Job would count each crash.
        cause = f"Its group cannot run without {pod.metadata.name}, whose card has failed"
        await asyncio.gather(*(self._evict_peer(each, cause) for each in peers))
        return None

    async def _peers_that_must_go(self, pod: Pod) -> list[Pod]:
        """The other members of its group, if that has its minimum only with this pod."""
        try:
            group = (await running_groups(self._client, [pod])).get(pod.uid)
            if group is None or len(group.members) != await read_minimum(self._client, group):
                return []
        except (ApiError, InputError) as error:  # `serve` ends a group that stays broken
            log.warning("cannot read a group pod=%s error=%s", pod.key, error)
            return []
        return [each for each in group.members if each.uid != pod.uid and _would_be_replaced(each)]

    async def _evict_peer(self, pod: Pod, cause: str) -> None:
        """It gets one try: by a later one, it may be running beside a replacement."""
        try:
            await self._evict(pod, cause)
        except ApiError as error:
            log.warning("cannot evict a group's member pod=%s error=%s", pod.key, error)

    async def _evict(self, pod: Pod, cause: str) -> bool:
        name = pod.metadata.name
        if not await disrupt(self._client, namespace=pod.namespace, name=name, uid=pod.uid):
            return False
        log.warning("evicted for a dead card pod=%s", pod.key)
        self._count_eviction()
        message = f"{cause}, so it is evicted. A Job does not count that as a failure."
        await self._tell(pod, "GpuFaultEviction", message)
        return True

    async def _tell(self, pod: Pod, reason: str, message: str) -> None:
        about = pod_reference(pod.namespace, pod.metadata.name, pod.uid)
        await self._events.emit(about, reason, message)


def _would_be_replaced(pod: Pod) -> bool:
    """A static pod's owner is its Node, and evicting its mirror stops nothing."""
    return any(each.controller and each.kind != "Node" for each in pod.metadata.owner_references)
