"""Evicting a plan's victims, with the live state checked again before each."""

import logging
from collections.abc import Callable

from gpuctl.core.model.booking import Booking
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.eviction import evict
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects import names
from gpuctl.objects.pods import Pod
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.groups import EVICTING
from gpuctl.scheduling.plan import Plan
from gpuctl.scheduling.pods import Stage
from gpuctl.scheduling.preempt import still_holds
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import units

log = logging.getLogger(__name__)

SPARED_S = 60.0


async def mark(client: Client, member: Booking, word: str) -> None:
    """Note on a bound member what a successor must know of its group."""
    metadata = {"uid": member.uid, "annotations": {names.GROUP_STATE: f"{word}:{member.uid}"}}
    with tolerate(404, 409):
        await client.patch(paths.pods(member.namespace, member.name), {"metadata": metadata})


class Evictor:
    """Goes through the Eviction API, and so within disruption budgets."""

    def __init__(
        self,
        client: Client,
        state: ClusterState,
        events: Events,
        why_not: Probe,
        count: Callable[[], object],
    ) -> None:
        self._client, self._state, self._events = client, state, events
        self._why_not, self._count = why_not, count
        self.queue = WorkQueue[str]("spare", self._stop_sparing)

    async def carry_out(self, plan: Plan) -> bool:
        """Returns False as soon as the plan no longer holds. A gang that is begun is finished."""
        state, left = self._state, list(plan.evictions)
        # Nobody is evicted in vain because a later victim turns out not to be evictable.
        for victim in left[1:]:
            if not await self._evict(victim, dry_run=True):
                return False
        for unit in units(state, plan.evictions):
            if len(unit) > 1 and await self._is_wanted(plan):
                await mark(self._client, unit[-1], EVICTING)
            nodes = {victim.node for victim in unit}
            if not (await self._is_wanted(plan) and still_holds(state, plan, left, nodes)):
                return False
            for victim in unit:
                if not await self.evict(victim, *self._reason(plan, victim)):
                    return False  # `GroupRepair` sees to what is left of a gang
                left.remove(victim)
        return True

    async def evict(self, victim: Booking, reason: str, message: str) -> bool:
        """Whether it is leaving. Its event has the reason and the message."""
        if not await self._evict(victim):
            return False
        self._count()
        log.info("evicted pod=%s reason=%s", victim.key, reason)
        about = pod_reference(victim.namespace, victim.name, victim.uid)
        await self._events.emit(about, reason, message, warning=False)
        return True

    def _reason(self, plan: Plan, victim: Booking) -> tuple[str, str]:
        first = plan.bookings[0]
        if plan.reclaims and (queue := self._state.queues.of(first.namespace)):
            return (
                "Reclaimed",
                f"Evicted from borrowed cards, which the GpuQueue {queue.name} needs.",
            )
        why = f"to free GPU room on {victim.node} for a pod of priority {first.priority}"
        return "Preempted", f"Evicted {why}."

    async def _is_wanted(self, plan: Plan) -> bool:
        """Whether its pods still wait for it. The API server vouches for the first."""
        first = plan.bookings[0]
        live = await self._client.find(paths.pods(first.namespace, first.name), Pod)
        if live is None or live.uid != first.uid:
            return False
        if live.spec.node_name or live.metadata.deletion_timestamp or live.terminal:
            return False
        pods = (self._state.pods.get(each.uid) for each in plan.bookings)
        return not self._why_not() and all(pod and pod.stage is Stage.NOMINATED for pod in pods)

    async def _evict(self, victim: Booking, *, dry_run: bool = False) -> bool:
        """Whether it is leaving, or would. One that is not is passed over by the next plans."""
        namespace, name, uid = victim.namespace, victim.name, victim.uid
        try:
            if await evict(self._client, namespace=namespace, name=name, uid=uid, dry_run=dry_run):
                return True
        except ApiError as error:
            log.warning("cannot evict pod=%s error=%s", victim.key, error)
            if error.transient and not dry_run and await self._may_be_leaving(victim):
                return True
        self._state.disruptions.spare(uid)
        self.queue.add(uid, SPARED_S)
        return False

    async def _may_be_leaving(self, victim: Booking) -> bool:
        """After an eviction with no clear answer. In doubt, a new plan must not evict another."""
        try:
            live = await self._client.find(paths.pods(victim.namespace, victim.name), Pod)
        except ApiError:
            return True
        return live is None or live.uid != victim.uid or bool(live.metadata.deletion_timestamp)

    async def _stop_sparing(self, uid: str) -> None:
        self._state.disruptions.stop_sparing(uid)
