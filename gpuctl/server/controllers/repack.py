"""Working off moves, one at a time: those that the Lease orders, or else `consolidate`'s own."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from msgspec.structs import replace

from gpuctl.config.serve import ServeSettings
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.kube.watch import Watch, by_name
from gpuctl.objects import names, repack_lease
from gpuctl.objects.meta import Loose
from gpuctl.objects.repack_lease import Order, OrderedMove, Progress
from gpuctl.scheduling.actions.move import MOVE_S, Consolidator
from gpuctl.scheduling.decisions import Migrate
from gpuctl.scheduling.reservations import Owner
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.controllers.migration import POLL_S, Migration, Stopped
from gpuctl.server.controllers.node_marks import NodeMarks
from gpuctl.server.executor import Executor

log = logging.getLogger(__name__)

_TICK_S = 4.0
_TAINT_S = 20.0


class Repacker:
    """`client` is for its `watch` of the Lease, which must be run beside it."""

    def __init__(
        self,
        settings: ServeSettings,
        executor: Executor,
        client: Client,
        state: ClusterState,
        marks: NodeMarks,
        consolidator: Consolidator,
    ) -> None:
        self._executor, self._state, self._marks = executor, state, marks
        self._consolidator, self._namespace = consolidator, settings.namespace
        consolidator.node_mark = marks.mark_of
        self._path = paths.leases(settings.namespace, repack_lease.NAME)
        self._migration = Migration(executor, state)
        self._lease: Loose | None = None
        self._renewed_s = -math.inf
        self._closed: tuple[str, set[str]] = "", set()  # a run, and the nodes that it has emptied
        self._progress: Progress | None = None
        self._is_working = False
        self._work: asyncio.Queue[Callable[[], Coroutine[Any, Any, None]]] = asyncio.Queue()
        self._ticks = executor.queue("repack", self._tick, always=True)
        self._reports = executor.queue("repack-report", self._report, last_retry_s=2)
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
        while True:
            await (await self._work.get())()
            self._is_working = not self._work.empty()
            self._ticks.add("all", POLL_S)

    def consolidate(self, decision: Migrate) -> None:
        self._begin(lambda: self._consolidate(decision))

    def _begin(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._is_working = self._consolidator.is_busy = True
        self._work.put_nowait(work)

    def set_lease(self, lease: Loose | None) -> None:
        renewed = lease and lease.spec.get("renewTime")
        if renewed != (self._lease and self._lease.spec.get("renewTime")):
            # By our own clock, and only if it is seen to change: a stale one orders nothing.
            self._renewed_s = self._state.now_s() if self._lease is not None else -math.inf
        self._lease, consolidator = lease, self._consolidator
        stored = repack_lease.read(lease, repack_lease.EVICTIONS, list[float]) or []
        if max(stored, default=0) > max(consolidator.moved_s, default=-1) + 1:
            consolidator.moved_s = stored
        consolidator.failed.update(repack_lease.read(lease, repack_lease.FAILED, list[Owner]) or ())
        self._ticks.add("all")

    def _order(self) -> Order | None:
        """What the command asks for, while it lives."""
        alive = self._state.now_s() - self._renewed_s < repack_lease.LAPSE_S
        return repack_lease.read(self._lease, repack_lease.ORDER, Order) if alive else None

    async def _tick(self, _: str) -> float | None:
        order, is_leader = self._order(), not self._executor.problem()
        if not self._is_working:
            if order is None or order.run != self._closed[0] or not is_leader:
                self._closed = order.run if order else "", set()
                self._marks.close(set())
            if order is None and self._consolidator.is_busy:
                self._consolidator.finished(None, whole=True)
            elif order and is_leader and not (self._progress and _is_about(self._progress, order)):
                self._begin(lambda: self._obey(order))
        return _TICK_S if order else None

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
            if problem := self._executor.problem():
                raise Stopped(f"gpuctl is not ready: {problem}")
            check()

        try:
            if order.node:
                await self._close(order.node, check_all)
            for moved, move in enumerate(order.moves):
                progress = Progress(order.run, order.node, moved)

                def say(doing: str, progress: Progress = progress) -> None:
                    tell(replace(progress, doing=doing))

                timeout_s = order.timeout_seconds
                await self._migration.move(move, timeout_s, check_all, say, surge=order.surge)
                tell(replace(progress, moved=moved + 1))
        except Stopped as stopped:
            return str(stopped)
        except Exception as error:  # a bug that one pod provokes must not end the service
            log.exception("a move failed")
            return f"{type(error).__name__}: {error}"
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
        await self._executor.patch(self._path, {"metadata": {"annotations": annotations}})

    async def _consolidate(self, decision: Migrate) -> None:
        moves = tuple(
            OrderedMove(move.before.uid, move.after.node, tuple(g.uuid for g in move.after.grants))
            for move in decision.moves
        )

        def check() -> None:
            if self._migration.harmed is not None:  # its replacement is seen through
                return
            if self._order() is not None:
                raise Stopped("gpuctl repack has been run")
            if decision.reservation and not decision.reservation.bookings:
                raise Stopped("the pods that it was for no longer wait")
            there = self._state.on(decision.node) if decision.node else ()
            if any(pod.reservation and not pod.reservation.heir for pod in there):
                raise Stopped("other pods need the room")

        log.info("consolidating node=%s moves=%d", decision.node, len(moves))
        self._migration.harmed = None
        if not (problem := await self._note()):
            order = Order("", decision.node, moves, MOVE_S)
            problem = await self._carry_out(order, check, lambda _: None)
        if problem:
            log.warning("consolidation stopped node=%s reason=%s", decision.node, problem)
        if problem and (harmed := self._migration.harmed) and harmed.owner:
            self._consolidator.failed.add(harmed.owner)
            await self._note()
        self._consolidator.finished(decision, whole=not problem)

    async def _note(self) -> str:
        """In the Lease, so that no restart resets the hour's count or tries an owner again."""
        consolidator = self._consolidator
        annotations = {
            repack_lease.EVICTIONS: repack_lease.encode(list(map(round, consolidator.moved_s))),
            repack_lease.FAILED: repack_lease.encode(sorted(consolidator.failed)),
        }
        try:
            if self._lease is None:
                metadata = {"name": repack_lease.NAME, "annotations": annotations}
                with tolerate(404, 409):
                    await self._executor.post(paths.leases(self._namespace), {"metadata": metadata})
                    return ""
            with tolerate(404):  # a lone `serve` may have no namespace, and then counts in memory
                await self._annotate(annotations)
        except ApiError as error:
            return f"cannot note the evictions in its Lease: {error}"
        return ""


def _is_about(progress: Progress, order: Order) -> bool:
    return (progress.run, progress.node) == (order.run, order.node)
