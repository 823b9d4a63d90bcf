"""Why each node refuses a pod, and which came nearest. Runs only once a pod fits nowhere."""

import numpy as np
from numpy.typing import NDArray

from gpuctl.core import feasibility
from gpuctl.core.allocator.card_diagnosis import PER_CARD, CardShortfalls
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Bools, Table
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model import constraints as fit
from gpuctl.core.model import mig
from gpuctl.core.model.inventory import Card, MigSlice
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.core.model.request import Ask, Request, Shape

_BY_NUMBER = list(Code)


class Shortfalls:
    """For one shape: each row's code, and how far it is from fitting (`gaps`, in that code's unit).

    It assumes that every row it is asked about has refused.
    """

    def __init__(self, table: Table, shape: Shape, rules: fit.Constraints | None) -> None:
        self._table, self._shape, self._rules = table, shape, rules
        self._version = -1
        self._summary: Refused | None = None

    @staticmethod
    def of(table: Table, request: Request) -> "Shortfalls":
        key = (request.shape, request.constraints)
        self = table.derived(key, lambda: Shortfalls(table, *key))
        if self._version != table.version:
            self._examine()
            self._version, self._summary = table.version, None
        return self

    def summary(self, allowed: Bools | None) -> Refused:
        if allowed is not None:
            return self._summarise(self.codes * allowed)
        if self._summary is None:
            self._summary = self._summarise(self.codes)
        return self._summary

    def _summarise(self, codes: NDArray[np.int8]) -> Refused:
        counts = enumerate(np.bincount(codes).tolist())
        node_counts = {_BY_NUMBER[code]: count for code, count in counts if code and count}
        if not node_counts:
            return Refused(Refusal(code=Code.NO_NODES), {})
        nearest = (codes == max(node_counts).value).nonzero()[0]
        return Refused(self.refusal(int(nearest[self._gaps[nearest].argmin()])), node_counts)

    def _examine(self) -> None:
        table, cards = self._table, CardShortfalls.of(self._table, self._shape)
        self.codes: NDArray[np.int8] = cards.codes.copy()
        self._gaps, self._culprits = cards.gaps.copy(), cards.culprits
        for limit, _, wanted, free in feasibility.host_limits(table, self._shape.host):
            worse = (free < wanted) & (self.codes > limit.value)
            self.codes[worse], self._gaps[worse] = limit.value, wanted - free[worse]
        if self._rules is not None:
            broken = feasibility.constraint_codes(table, self._rules)
            worse = broken < self.codes
            self.codes[worse], self._gaps[worse] = broken[worse], 0
        # Where the pod passed the screen, it was the search that failed.
        worse = self.codes == Code.FITS.value
        self.codes[worse], self._gaps[worse] = Code.CONTAINERS.value, 0
        self.codes[table.hosts[:, fields.FREE_PODS] < 0] = Code.NO_NODES.value

    def refusal(self, row: int) -> Refusal:
        """One row's reason in full."""
        code, books, shape = _BY_NUMBER[self.codes[row]], self._table.books[row], self._shape
        node = books.node
        if node is None:
            return Refusal(code=Code.NO_NODES)
        if self._rules is not None and (broken := fit.check(self._rules, node))[0] is code:
            return Refusal(code=code, node=node.name, subject=broken[1])
        if code.about_host:
            limits = feasibility.host_limits(self._table, shape.host)
            name, wanted, free = next(
                (name, wanted, int(free[row]))
                for limit, name, wanted, free in limits
                if limit is code and free[row] < wanted
            )
            return Refusal(code=code, node=node.name, wanted=wanted, free=free, subject=name)
        if code is Code.UNSETTLED:
            pod = min(books.bookings[uid].key for uid in books.unsettled)
            return Refusal(code=code, node=node.name, subject=pod)
        if code is Code.NODE_NOT_READY:
            return Refusal(code=code, node=node.name, subject="GPU agent")
        if code in (Code.NO_GPU, Code.CONTAINERS):
            return Refusal(code=code, node=node.name)
        number, position = self._culprits[row].tolist()
        ask = shape.asks_on(node.system)[number]
        if code is Code.TOO_FEW_CARDS:
            return Refusal(code=code, node=node.name, wanted=ask.count, free=len(node.cards))
        return self._card_refusal(code, books, node.name, node.cards[position], ask, row)

    def _card_refusal(
        self, code: Code, books: NodeState, name: str, card: Card, ask: Ask, row: int
    ) -> Refusal:
        use = books.use(card.uuid)
        wanted, free, subject = ask.count, 0, ""
        known: set[str] = set()
        blockers: tuple[MigSlice, ...] = ()
        match code:
            case Code.MODEL:
                subject = ", ".join(self._shape.cards.models)
                known = {kind.model for kind in self._kinds() if kind.model}
            case Code.MIG_PROFILE:
                wanted, free, subject = ask.memory_mib or 0, ask.compute, ask.mig or ""
                known = {p.name for kind in self._kinds() if kind.mig for p in kind.mig.profiles}
            case Code.TOO_LARGE:
                wanted, free = ask.memory_on(card.memory_mib), card.memory_mib
            case Code.GPU_MEMORY:
                wanted, free = ask.memory_on(card.memory_mib), use.free_memory_mib(card)
            case Code.GPU_COMPUTE:
                wanted, free = ask.compute, use.compute_room(card)
            case Code.NO_FREE_CARD if ask.exclusive:
                free = ask.count - int(self._gaps[row]) // PER_CARD
            case Code.NO_FREE_CARD:
                wanted = 0
            case Code.MIG_FULL | Code.MIG_FRAGMENTED if card.mig:
                if profile := mig.profile_for(card.mig, ask):
                    subject, blockers = profile.name, mig.blockers(profile, use.used_slices(card))
        return Refusal(
            code=code,
            node=name,
            card=card,
            wanted=wanted,
            free=free,
            subject=subject,
            known=tuple(sorted(known)),
            blockers=blockers,
        )

    def _kinds(self) -> list[fields.Kind]:
        present = np.bincount(self._table.cards[:, fields.KIND].ravel("K")).nonzero()[0]
        return [self._table.kinds.values[number] for number in present.tolist()]
