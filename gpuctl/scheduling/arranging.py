"""Placing a group part by part: each role or segment in the tightest domain that holds it."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, islice

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.scheduling.domains import Domains, largest_first
from gpuctl.scheduling.selection import Branch, Scope, Selection
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload


class Arranging(Selection):
    """One attempt for a workload with a quorum. The ledger is left as it was.

    `put` finds one member's place, and `undo` is told of each that is given up again. If `put`
    can make room, `crowded` gives the domains to try for a part that no free room holds.
    """

    def __init__(
        self,
        state: ClusterState,
        workload: Workload,
        put: Callable[[Request, Scope], Booking | None],
        undo: Callable[[str], object] = lambda uid: None,
        crowded: Callable[[Workload, Scope], Iterable[Scope]] = lambda part, scope: (),
    ) -> None:
        assert workload.quorum is not None
        super().__init__(workload.quorum, workload.requests)
        self._state, self._workload = state, workload
        self._put, self._undo, self._crowded = put, undo, crowded
        self._bookings: dict[str, Booking] = {}

    def fill(self, scope: Scope, *, more: bool = True) -> list[Booking]:
        """Places for enough members or for none, and with `more` for as many others as fit."""
        workload = self._workload
        with self._state.ledger.trial():
            if not self.start(scope, everyone=workload.least == len(workload.requests)):
                return []
            if more:
                self.extend(self.root, scope, lambda: False)
        return list(workload.startable(list(self._bookings.values())))

    def most(self, scope: Scope) -> list[Booking]:
        """Places for as many members as fit, even if they leave a part short."""
        with self._state.ledger.trial():
            self._fill_in_part(self.root, scope)
        return list(self._bookings.values())

    def place(self, request: Request, scope: Scope) -> bool:
        if booking := self._put(request, scope):
            self._state.ledger.book(booking)
            self._bookings[request.uid] = booking
        return booking is not None

    def scopes(self, branch: Branch, scope: Scope, members: int) -> Iterable[Scope]:
        """A domain that leaves a role room to grow comes before one that only holds its minimum."""
        if not (branch.part.within or branch.part.near):
            return (scope,)
        part = self._as_workload(branch, members)
        domains = Domains(self._state, part, scope)
        free = map(domains.that_may_hold, sorted({len(part.requests), members}, reverse=True))
        return chain(chain.from_iterable(free), self._later(part, scope))

    def kind(self, request: Request) -> Hashable:
        rules = self._state.rules.signature(request.uid, locality=False)
        return request.shape, request.constraints, rules, self._workload.offered.get(request.uid)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Callable[[], object]]:
        with self._state.ledger.trial() as trial, super().attempt() as keep:

            def keep_both() -> None:
                trial.keep()
                keep()

            yield keep_both

    def take_back(self, uid: str) -> None:
        super().take_back(uid)
        del self._bookings[uid]
        self._undo(uid)

    def _later(self, part: Workload, scope: Scope) -> Iterator[Scope]:
        """They are dear to rank, and most often not needed."""
        yield from self._crowded(part, scope)

    def _as_workload(self, branch: Branch, members: int) -> Workload:
        part, beside = branch.part, frozenset(self.quorum.beside.get(branch.part, ()))
        requests = tuple(sorted(branch.requests, key=largest_first))
        return Workload(requests, members, part.within, part.near, beside)

    def _fill_in_part(self, branch: Branch, scope: Scope) -> None:
        short = [
            each for each in self.hardest_first(branch.items) if not self.add(each, scope, True)
        ]
        for item in short:
            if isinstance(item, Branch):
                domains = Domains(self._state, self._as_workload(item, 0), scope)
                for inner in islice(domains.roomiest_first(), 1):
                    self._fill_in_part(item, inner)
