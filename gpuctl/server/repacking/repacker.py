"""Working off moves, one at a time: those that the Lease orders, or else `consolidate`'s own."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from gpuctl.config.serve import ServeSettings
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.kube.events import Events
from gpuctl.kube.watch import Watch, by_name
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects import names, repack_lease
from gpuctl.objects.meta import Loose
from gpuctl.objects.repack_lease import Order, OrderedMove, Progress
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.consolidate import Chore
from gpuctl.scheduling.pods import Assumed, Stage
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.autoscaling.node_marks import NodeMarks
from gpuctl.server.executor import NOMINATION_S
from gpuctl.server.repacking.carrier import POLL_S, Carrier, Stopped

log = logging.getLogger(__name__)

_TICK_S = 4.0
_REST_S = 600.0  # after a chore that could not be finished
_MOVE_S = 600.0
_TAINT_S = 20.0
_HOUR_S = 3600.0


class Repacker:
    """`next_chore` is given how many pods may be moved now. It is None without `consolidate`."""

    def __init__(
        self,
        settings: ServeSettings,
        client: Client,
        state: ClusterState,
        marks: NodeMarks,
        next_chore: Callable[[int], Chore | None] | None,
        wake: Callable[[str], object],
        why_not: Probe,
    ) -> None:
        self._client, self._state, self._marks, self._why_not = client, state, marks, why_not
        self._next_chore, self._wake = next_chore, wake
        self._most_per_hour, self._namespace = settings.max_disruptions_per_hour, settings.namespace
        self._path = paths.leases(settings.namespace, repack_lease.NAME)
        self._carrier = Carrier(client, state, Events(client, "gpuctl-serve"))
        self._lease: Loose | None = None
        self._renewed_s = self._rest_until_s = -math.inf
        self._evicted_s: list[float] = []
        self._closed: tuple[str, set[str]] = "", set()  # a run, and the nodes that it has emptied
        self._progress: Progress | None = None
        self._work: asyncio.Task[None] | None = None
        self._ticks = WorkQueue[str]("repack", self._tick)
        self._reports = WorkQueue[str]("repack-report", self._report, last_retry_s=2)
        self.queues = (self._ticks, self._reports)
        self._tasks: asyncio.TaskGroup | None = None
        self.watch = Watch(
            client,
            paths.leases(settings.namespace),
            Loose,
            changed=self.set_lease,
            deleted=lambda _: self.set_lease(None),
            key=by_name,
            params={"fieldSelector": f"metadata.name={repack_lease.NAME}"},
            optional=True,
        )

    async def run(self) -> None:
        """A move takes minutes, which is too long for an item of a work queue."""
        async with asyncio.TaskGroup() as self._tasks:
            self._ticks.add("all")
            await asyncio.Event().wait()

    def set_lease(self, lease: Loose | None) -> None:
        renewed = lease and lease.spec.get("renewTime")
        if renewed != (self._lease and self._lease.spec.get("renewTime")):
            # By our own clock, and only if it is seen to change: a stale one orders nothing.
            self._renewed_s = self._state.now_s() if self._lease is not None else -math.inf
        self._lease = lease
        self._ticks.add("all")

    def _order(self) -> Order | None:
        """What the command asks for, while it lives."""
        alive = self._state.now_s() - self._renewed_s < repack_lease.LAPSE_S
        return repack_lease.read(self._lease, repack_lease.ORDER, Order) if alive else None

    async def _tick(self, _: str) -> float | None:
        order, idle = self._order(), self._work is None or self._work.done()
        if idle and (order is None or order.run != self._closed[0] or self._why_not()):
            self._closed = order.run if order else "", set()
            self._marks.close(set())
        if idle and self._tasks is not None and not self._why_not():
            if order is not None:
                if self._progress is None or not _is_about(self._progress, order):
                    self._work = self._tasks.create_task(self._obey(order))
            elif chore := self._chore():
                self._work = self._tasks.create_task(self._consolidate(chore))
        return _TICK_S if order or self._next_chore or not idle else None

    async def _obey(self, order: Order) -> None:
        def check() -> None:
            if (now := self._order()) is None or now.run != order.run:
                raise Stopped("the command has stopped")

        earlier = repack_lease.read(self._lease, repack_lease.PROGRESS, Progress)
        if earlier is not None and _is_about(earlier, order):
            stopped = replace(earlier, problem=earlier.problem or "the scheduler was restarted")
            self._tell(earlier if earlier.done else stopped)
            return
        self._tell(Progress(order.run, order.node, doing=f"{order.node} is being closed"))
        problem = await self._carry_out(order, check, self._tell)
        assert self._progress is not None
        self._tell(replace(self._progress, doing="", problem=problem, done=not problem))

    async def _carry_out(
        self, order: Order, check: Callable[[], object], tell: Callable[[Progress], object]
    ) -> str:
        """Returns why it has stopped early, if it has."""

        def check_all() -> None:
            if problem := self._why_not():
                raise Stopped(f"gpuctl is not ready: {problem}")
            check()

        try:
            if order.node:
                await self._close(order.node, check_all)
            for moved, move in enumerate(order.moves):
                progress = Progress(order.run, order.node, moved)

                def say(doing: str, progress: Progress = progress) -> None:
                    tell(replace(progress, doing=doing))

                await self._carrier.move(move, order.timeout_seconds, check_all, say)
                tell(replace(progress, moved=moved + 1))
        except Stopped as stopped:
            return str(stopped)
        except Exception as error:  # a bug that one pod provokes must not end the service
            log.exception("a move failed")
            return f"{type(error).__name__}: {error}"
        finally:
            self._ticks.add("all", POLL_S)
        return ""

    async def _close(self, name: str, check: Callable[[], object]) -> None:
        """Without this, the replacement of a pod that gpuctl does not place could come back."""
        state, until_s = self._state, self._state.now_s() + _TAINT_S
        self._closed[1].add(name)
        self._marks.close(self._closed[1])
        while (node := state.ledger.node(name)) and names.REPACK_TAINT not in {
            t.key for t in node.taints
        }:
            check()
            if state.now_s() > until_s:
                raise Stopped(f"cannot taint {name}; apply the manifests again, for the right to")
            await asyncio.sleep(POLL_S)

    def _tell(self, progress: Progress) -> None:
        if progress != self._progress:
            self._progress = progress
            self._reports.add("progress")

    async def _report(self, _: str) -> None:
        with tolerate(404):
            await self._annotate({repack_lease.PROGRESS: repack_lease.encode(self._progress)})

    async def _annotate(self, annotations: Mapping[str, str]) -> None:
        await self._client.patch(self._path, {"metadata": {"annotations": annotations}})

    # Consolidation.

    def _chore(self) -> Chore | None:
        state = self._state
        if self._next_chore is None or state.now_s() < self._rest_until_s:
            return None
        stored = repack_lease.read(self._lease, repack_lease.EVICTIONS, list[float]) or []
        recent = (
            [at for at in each if state.wall_s() - at < _HOUR_S]
            for each in (self._evicted_s, stored)
        )
        self._evicted_s = max(recent, key=len)
        left = self._most_per_hour - len(self._evicted_s)
        return self._next_chore(left) if left > 0 else None

    async def _consolidate(self, chore: Chore) -> None:
        state = self._state
        moves = tuple(
            OrderedMove(move.before.uid, move.after.node, tuple(g.uuid for g in move.after.grants))
            for move in chore.moves
        )

        def check() -> None:
            if self._order() is not None:
                raise Stopped("gpuctl repack has been run")
            if not all(b.uid in state.nominations for b in chore.bookings):
                raise Stopped("the pods that it was for no longer wait")
            if chore.node and state.nominations:
                raise Stopped("other pods need the room")

        log.info("consolidating node=%s moves=%d", chore.node, len(moves))
        with self._nominated(chore):
            try:
                await self._count(len(moves))
                problem = await self._carry_out(
                    Order("", chore.node, moves, _MOVE_S), check, lambda _: None
                )
            except ApiError as error:
                problem = f"cannot note the evictions in its Lease: {error}"
        if problem:
            log.warning("consolidation stopped node=%s reason=%s", chore.node, problem)
            self._rest_until_s = state.now_s() + _REST_S

    @contextlib.contextmanager
    def _nominated(self, chore: Chore) -> Iterator[None]:
        """Keep the room that is being made for the pods that it is made for."""
        state = self._state
        for booking in chore.bookings:
            if booking.uid in state.pods and state.pods[booking.uid].waiting:
                state.assume(Assumed(Stage.NOMINATED, booking, math.inf))
        try:
            yield
        finally:
            for uid in (each.uid for each in chore.bookings if each.uid in state.nominations):
                deadline_s = state.now_s() + NOMINATION_S
                state.assume(replace(state.nominations[uid], deadline_s=deadline_s))
                self._wake(uid)

    async def _count(self, evictions: int) -> None:
        """Before they are made, and in the Lease, so that no restart resets the hour's count."""
        self._evicted_s += [round(self._state.wall_s())] * evictions
        annotations = {repack_lease.EVICTIONS: repack_lease.encode(self._evicted_s)}
        if self._lease is None:
            metadata = {"name": repack_lease.NAME, "annotations": annotations}
            with tolerate(404, 409):
                await self._client.post(paths.leases(self._namespace), {"metadata": metadata})
                return
        with tolerate(404):  # a lone `serve` may have no namespace, and then counts in memory
            await self._annotate(annotations)


def _is_about(progress: Progress, order: Order) -> bool:
    return (progress.run, progress.node) == (order.run, order.node)
