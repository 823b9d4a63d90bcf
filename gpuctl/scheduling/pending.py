"""The waiting workloads: the one order in which they are taken, and the one memory of what failed.

Workloads that every action treats alike stand in a *line*. When the first of a line is tried in
vain the whole line sleeps, until something happens that may help it. So a backlog costs nothing
while nothing changes, and little when something does.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import Unit, order_of, pods_of, unit_of, workload_of
from gpuctl.scheduling.reservations import Level
from gpuctl.scheduling.sleepers import Reach, Sleepers
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.turns import LAST, Order, Turns
from gpuctl.scheduling.workloads import Workload

_ANY_GAIN = Reach(Level.SPARE, 0, -math.inf)
_Entry = tuple[Order, int, Unit]
"""It is stale unless the number is the unit's latest."""


@dataclass(eq=False, slots=True)
class _Line:
    kind: Hashable
    entries: list[_Entry] = field(default_factory=list)
    size: int = 0
    wants_refusal: bool = False
    """Its pods could evict, if kube-scheduler had lately refused them."""


class Pending:
    """`takes` says which pods are the cycle's to try."""

    def __init__(self, state: ClusterState, takes: Callable[[PodState], bool]) -> None:
        self._state, self._takes = state, takes
        self.park_listeners: list[Callable[[Unit, Order], object]] = []
        """Told of each workload that has to wait."""
        self._units: dict[str, Unit] = {}  # by pod UID
        self._changed: dict[Unit, None] = {}
        self._forced: set[Unit] = set()
        self._awake = Turns[Unit](state.shares)
        self._numbers, self._latest = itertools.count(), dict[Unit, int]()
        self._lines: dict[Hashable, _Line] = {}
        self._line_of: dict[Unit, _Line] = {}
        self._offered: list[_Line] = []  # awake, with their first not yet in the heap
        self._sleepers = Sleepers[_Line](state)
        self._settled: dict[Unit, Workload] = {}  # awake pods that only `follow` can change
        self._next: tuple[_Entry, Workload] | None = None
        self.gain = self._sleepers.gain

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._latest or unit in self._changed

    def __len__(self) -> int:
        return len(self._latest.keys() | self._changed.keys())

    def is_due(self, unit: Unit) -> bool:
        """Whether it has yet to be tried as things are."""
        return unit in self and (unit in self._changed or unit not in self._line_of)

    def awaits_turn(self, unit: Unit) -> bool:
        """Whether it is in no line, so that it will either start or be told to `park_listeners`."""
        return unit in self and unit not in self._line_of

    def follow(self, pod: PodState) -> None:
        """Take note of a change to a pod."""
        state, old = self._state, self._units.pop(pod.uid, None)
        reserved = pod.reservation
        wants = pod.pending and pod.uid in state.pods and not (reserved and reserved.is_ready)
        if wants and self._takes(pod):
            self._units[pod.uid] = unit = unit_of(state, pod)
            self._changed[unit] = None
            if old is unit:
                return
        if old is pod:
            self._drop(pod)
        elif old is not None:
            self._changed[old] = None
        if pod.group and (group := state.groups.of(pod.uid)) and group.waiting:
            self._changed[group] = None

    def retry(self, unit: Unit) -> None:
        """Have it tried again, whatever became of others like it."""
        self._changed[unit] = None
        self._forced.add(unit)

    def wake_all(self, *, evicting: bool = False) -> None:
        for line in self._sleepers.all(evicting=evicting):
            self._wake(line)

    @property
    def has_sleepers(self) -> bool:
        return bool(self._sleepers)

    def heads(self) -> Iterator[Unit]:
        """The first of each sleeping line, in order."""
        turns = Turns[Unit](self._state.shares)
        for head in filter(None, map(self._head, self._sleepers.all())):
            turns.push(head)
        while turns:
            turns.pop(entry := turns.first())
            yield entry[2]

    def peek(self) -> Order | None:
        """The place of the next workload to try. `take` gives it, if nothing has changed since."""
        while True:
            while self._changed:
                self._enter_changed()
            while self._offered:
                self._offer_head(self._offered.pop())
            first = self._awake.first() if self._awake else None
            # One that is woken may have lost its guarantee, and then others are ahead of it.
            for line in self._sleepers.due(first[0] if first else LAST):
                self._wake(line)
            if self._changed or self._offered:
                continue
            if first is None:
                return None
            if self._is_next(first):
                return first[0]

    def take(self) -> tuple[Unit, Workload]:
        assert self._next is not None
        entry, workload = self._next
        self._awake.pop(entry)
        unit = entry[2]
        self._drop(unit)
        return unit, workload

    def sleep(
        self,
        unit: Unit,
        workload: Workload,
        reach: Reach | None,
        *,
        alone: bool = False,
        until_s: float = math.inf,
        wants_refusal: bool = False,
    ) -> None:
        """It was tried in vain. So would all like it be, unless the cause is its `alone`."""
        order = order_of(self._state, unit, workload)
        kind = self._kind(unit, workload)
        line = self._park(unit, order, (unit, kind) if alone else kind)
        line.wants_refusal = wants_refusal
        self._forced.discard(unit)
        head = self._head(line)
        self._sleepers.add(line, head[0] if head else order, workload, reach)
        if until_s < math.inf:
            self._state.timers.at(until_s, partial(self._wake, line))

    def _enter_changed(self) -> None:
        state, changed, self._changed = self._state, self._changed, {}
        for unit in changed:
            if isinstance(unit, Group) and not (unit.gathers and unit.waiting):
                self._drop(unit)
                self._regroup(unit)
            elif isinstance(unit, PodState) and self._units.get(unit.uid) is not unit:
                self._drop(unit)
            elif isinstance(unit, PodState) and unit.group and unit_of(state, unit) is not unit:
                self.follow(unit)
            elif isinstance(unit, Group) and not self._regroup(unit):
                self._drop(unit)
            else:
                self._enter(unit)

    def _regroup(self, group: Group) -> bool:
        """Its members are taken singly once it has its minimum. Returns whether any is taken."""
        is_taken = False
        for pod in group.waiting.values():
            if (old := self._units.get(pod.uid)) is not None:
                is_taken = True
                if old is not (new := unit_of(self._state, pod)):
                    self._units[pod.uid] = new
                    self._changed[new] = None
                    if old is pod:
                        self._drop(pod)
        return is_taken

    def _enter(self, unit: Unit) -> None:
        self._settled.pop(unit, None)
        workload, line = workload_of(self._state, unit), self._line_of.get(unit)
        if workload is None:
            self._wait_for_members(unit)
            return
        if line is not None and line in self._sleepers and unit not in self._forced:
            kind = self._kind(unit, workload)
            if line.kind in (kind, (unit, kind)) and not self._has_news(unit, line):
                return
        self._leave_line(unit)
        self._push(unit, order_of(self._state, unit, workload))
        if isinstance(unit, PodState) and not (unit.passed or self._state.queues.by_name):
            self._settled[unit] = workload

    def _wait_for_members(self, unit: Unit) -> None:
        """A node that comes may let a member count that none could take before."""
        self._forced.discard(unit)
        line = self._park(unit, LAST, unit)
        is_barred = isinstance(unit, Group) and bool(unit.barred)
        self._sleepers.add(line, LAST, None, _ANY_GAIN if is_barred else None)

    def _is_next(self, entry: _Entry) -> bool:
        """Whether the top of the heap is to be tried. If not, it is taken off."""
        state, (order, number, unit) = self._state, entry
        if self._latest.get(unit) != number:
            self._awake.pop(entry)
            return False
        if (line := self._line_of.get(unit)) is not None and line in self._sleepers:
            self._awake.pop(entry)  # its line has gone back to sleep
            return False
        workload, now = self._settled.pop(unit, None), order
        if workload is None or state.queues.by_name:
            if (workload := workload_of(state, unit)) is None:
                self._awake.pop(entry)
                self._wait_for_members(unit)
                return False
            now = order_of(state, unit, workload)
        if now > order or now.account != order.account:
            self._awake.pop(entry)
            self._leave_line(unit)
            self._push(unit, now)
            return False
        if self._sleepers and line is None and unit not in self._forced:
            alike = self._lines.get(self._kind(unit, workload))
            if alike is not None and alike in self._sleepers and not self._has_news(unit, alike):
                self._awake.pop(entry)
                for pod in pods_of(unit):
                    state.observe(pod)
                self._park(unit, now, alike.kind)
                self._sleepers.reorder(alike, (self._head(alike) or entry)[0])
                return False
        self._next = entry, workload
        return True

    def _has_news(self, unit: Unit, line: _Line) -> bool:
        return line.wants_refusal and any(pod.refusal for pod in pods_of(unit))

    def _kind(self, unit: Unit, workload: Workload) -> Hashable:
        state, pods = self._state, pods_of(unit)
        if isinstance(unit, Group):
            members = tuple((p.uid, p.reservation, p.obstacle, p.watched) for p in pods)
            passed, tried = tuple(workload.offered.items()), any(pod.tried for pod in pods)
            return unit, workload.least, workload.rank, unit.terms, tried, members, passed
        if unit.reservation is not None:
            return unit, unit.reservation
        flags = unit.tried, unit.gated, unit.watched, unit.preempts, unit.wasted, unit.obstacle
        lending = unit.guest, unit.deadline_s
        # Under a limit, a rollout's new pods may have room that others like them have not.
        owner = unit.owner_name if unit.service and state.queues.limits(unit.namespace) else ""
        return (
            state.account_of(unit),
            flags,
            unit.direct,
            lending,
            owner,
            unit.behind,
            workload.kind(state.rules),
        )

    def _push(self, unit: Unit, order: Order) -> None:
        number = self._latest[unit] = next(self._numbers)
        self._awake.push((order, number, unit))

    def _park(self, unit: Unit, order: Order, kind: Hashable) -> _Line:
        self._leave_line(unit)
        self._changed.pop(unit, None)
        line = self._lines.get(kind) or self._lines.setdefault(kind, _Line(kind))
        number = self._latest[unit] = next(self._numbers)
        heapq.heappush(line.entries, (order, number, unit))
        line.size += 1
        self._line_of[unit] = line
        for listener in self.park_listeners:
            listener(unit, order)
        return line

    def _wake(self, line: _Line) -> None:
        if line in self._sleepers:
            self._sleepers.remove(line)
            self._offered.append(line)

    def _offer_head(self, line: _Line) -> None:
        """Only a line's first is in the heap. Its place may have changed while it slept."""
        if line not in self._sleepers and (head := self._head(line)):
            order, number, unit = head
            if workload := workload_of(self._state, unit):
                order = order_of(self._state, unit, workload)
            self._awake.push((order, number, unit))

    def _head(self, line: _Line) -> _Entry | None:
        entries = line.entries
        while entries and (
            self._latest.get(entries[0][2]) != entries[0][1]
            or self._line_of.get(entries[0][2]) is not line
        ):
            heapq.heappop(entries)
        return entries[0] if entries else None

    def _leave_line(self, unit: Unit) -> None:
        if (line := self._line_of.pop(unit, None)) is None:
            return
        line.size -= 1
        if not line.size:
            del self._lines[line.kind]
            self._sleepers.remove(line)
        elif line not in self._sleepers:
            self._offered.append(line)

    def _drop(self, unit: Unit) -> None:
        self._latest.pop(unit, None)
        self._changed.pop(unit, None)
        self._settled.pop(unit, None)
        self._forced.discard(unit)
        self._leave_line(unit)
