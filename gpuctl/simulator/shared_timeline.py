"""A replay with groups and queues. It carries out the plans that `serve` would."""

import math
from collections.abc import Hashable, Iterable, Iterator

from gpuctl.inputs.dry_run import DryRun
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.plan import Plan, Workload
from gpuctl.scheduling.pods import Assumed, PodState, Problem, Stage
from gpuctl.scheduling.reclaim import STARVING_S, is_entitled, keep_for, reclaim
from gpuctl.scheduling.shortfall import never_fits
from gpuctl.simulator.timeline import Timeline

GRACE_S = 30
"""How long an evicted pod takes to stop: Kubernetes' default."""
_KEEP_AGAIN_S = 600


class SharedTimeline(Timeline):
    """Any change may let any pod start, so all that wait are looked at, a kind at a time."""

    def __init__(self, dry_run: DryRun, arrivals: Iterable[PodState]) -> None:
        super().__init__(dry_run)
        self.entitled: set[str] = set()
        """The UIDs of the pods that a guarantee covered when they arrived, after earlier ones."""
        self._waiting: dict[str, int] = {}  # by UID, since when
        self._claims: dict[str, float] = {}  # by UID, when its victims may be evicted
        self._kept_s = 0
        self._unborn = {pod.uid: pod.group for pod in arrivals if pod.group}
        for uid in self._unborn:  # a member counts only once it exists
            self.state.pods[uid].group = None
            self.state.set_binding(uid, None)

    def waiting(self) -> Iterable[PodState]:
        return map(self.state.pods.__getitem__, self._waiting)

    def enter(self, pod: PodState) -> None:
        state, outcome, since_s = self.state, self.outcomes[pod.uid], self.now_s
        if pod.uid in self._unborn:
            pod.group = self._unborn.pop(pod.uid)
            state.set_binding(pod.uid, None)
        state.observe(pod)
        self._waiting[pod.uid] = since_s
        workload = state.workload_of(pod)
        if outcome.waited_s is None and workload and is_entitled(state, workload, self._ahead(pod)):
            self.entitled.update(request.uid for request in workload.requests)
        if outcome.max_wait_s is not None:
            self.at(since_s + outcome.max_wait_s, lambda: self._give_up(pod, since_s))
        if pod.group is not None:
            self.at(since_s + int(STARVING_S), self._settle)
        self._settle([pod])

    def gained(self, node: str) -> None:
        self._settle()

    def ended(self, pod: PodState) -> None:
        if group := self.state.groups.of(pod.uid):
            group.finished += 1
        pod.group = None
        super().ended(pod)

    def close(self) -> None:
        super().close()
        for uid in list(self.state.nominations):
            self.state.forget(uid)

    def _ahead(self, pod: PodState) -> Iterator[Workload]:
        """What else waits in its queue, oldest first, and is not yet counted in the queue's use."""
        state, queue = self.state, self.state.queues.of(pod.namespace)
        seen: set[Hashable] = {state.groups.gathering(pod.uid) or pod.uid}
        for other in self.waiting():
            unit = state.groups.gathering(other.uid) or other.uid
            if unit not in seen and not other.assumed and state.queues.of(other.namespace) is queue:
                seen.add(unit)
                yield from filter(None, [state.workload_of(other)])

    def _count_waiting(self) -> int:
        return len(self._waiting)

    def _settle(self, pods: list[PodState] | None = None) -> None:
        """Guarantees first. A start can put a queue over its own, so claims come again after."""
        queued = [p for p in self.waiting() if self.state.queues.of(p.namespace)]
        self._offer(queued, claims=True)
        if self._offer(pods or list(self.waiting()), claims=False):
            self._offer(queued, claims=True)
        if self.state.groups:
            self._keep()

    def _offer(self, pods: list[PodState], *, claims: bool) -> bool:
        """Returns whether any has started."""
        state, failed, before = self.state, set[Hashable](), len(self._waiting)
        for pod in pods:
            group = state.groups.gathering(pod.uid)
            if pod.uid not in self._waiting or pod.request is None:
                continue
            own = pod.uid if pod.assumed else (state.queues.of(pod.namespace), pod.request.shape)
            if (kind := group or own) in failed:
                continue
            if not ((workload := state.workload_of(pod)) and self._serve(workload, claims=claims)):
                failed.add(kind)
        return len(self._waiting) < before

    def _serve(self, workload: Workload, *, claims: bool) -> bool:
        state, nodes = self.state, self.dry_run.candidates
        uids = [request.uid for request in workload.requests]
        with state.as_seen_by(*workload.requests):
            entitled = claims and is_entitled(state, workload)
            plan = admit(state, workload, nodes) if entitled or not claims else None
        due_s = min((self._claims[uid] for uid in uids if uid in self._claims), default=0)
        if plan is None and (not entitled or due_s > self.now_s):
            if claims and not entitled and due_s:
                self._withdraw(uids)
            return False
        if plan is not None:
            self._withdraw(uids)
            self.dry_run.apply(plan)
            for booking in plan.bookings:
                state.set_binding(booking.uid, booking)
                del self._waiting[booking.uid]
                self.started(state.pods[booking.uid])
            return True
        self._withdraw(uids if due_s else [])
        with state.as_seen_by(*workload.requests):
            found = reclaim(state, workload, nodes)
        if isinstance(found, Plan):
            self._claim(found)
        return isinstance(found, Plan)

    def _claim(self, plan: Plan) -> None:
        state, victims = self.state, frozenset(each.uid for each in plan.evictions)
        due_s = self.now_s + (math.ceil(plan.wait_s) or GRACE_S + 1)
        for booking in plan.bookings:
            state.assume(Assumed(Stage.NOMINATED, booking, victims=victims, firm=True))
            self._claims[booking.uid] = due_s
        self.at(due_s, self._settle)
        for victim in () if plan.wait_s else plan.evictions:
            self._evict(state.pods[victim.uid])

    def _evict(self, pod: PodState) -> None:
        """It holds its cards while it stops, and then starts again from nothing."""
        booking, is_replayed = self.stop(pod, done=False), pod.uid in self.outcomes
        self.evictions += 1
        pod.terminating = True
        self.state.set_binding(pod.uid, booking)

        def stopped() -> None:
            pod.terminating = False
            self.state.set_binding(pod.uid, None)
            self._settle()
            if is_replayed and self.outcomes[pod.uid].created_s is not None:
                self.enter(pod)

        self.at(self.now_s + GRACE_S, stopped)

    def _withdraw(self, uids: Iterable[str]) -> None:
        for uid in uids:
            self._claims.pop(uid, None)
            self.state.forget(uid)

    def _give_up(self, pod: PodState, since_s: int) -> None:
        if self._waiting.get(pod.uid) == since_s:
            del self._waiting[pod.uid]
            self.gave_up += 1
            pod.problem = Problem("gave-up", f"it left after waiting {self.now_s - since_s:,} s")
            pod.request = pod.group = None
            had_cards = pod.assumed is not None
            self._withdraw([pod.uid])
            self.state.set_binding(pod.uid, None)
            if had_cards:
                self._settle()

    def _keep(self) -> None:
        """The group that has waited longest, and long enough, keeps the cards that fall free."""
        state, seen = self.state, set[Group]()
        kept = [uid for uid, each in state.nominations.items() if each.stage is Stage.KEPT]
        if kept and self.now_s < self._kept_s + _KEEP_AGAIN_S:
            return
        self._kept_s = self.now_s
        for uid in kept:
            state.forget(uid)
        for uid, since_s in self._waiting.items():
            if self.now_s - since_s < STARVING_S:
                return
            group = state.groups.gathering(uid)
            if group is None or group in seen or uid in self._claims or not group.lacking:
                continue
            seen.add(group)
            workload = group.workload()
            if workload and not never_fits(state, workload) and (plan := keep_for(state, workload)):
                for booking in plan.bookings:
                    state.assume(Assumed(Stage.KEPT, booking))
                return
