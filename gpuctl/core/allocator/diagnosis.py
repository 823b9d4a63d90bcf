"""Why each node refuses a pod, and which came nearest. Runs only once a pod fits nowhere."""

import numpy as np
from numpy.typing import NDArray

from gpuctl.core import feasibility
from gpuctl.core.allocator.card_diagnosis import PER_CARD, CardShortfalls
from gpuctl.core.allocator.node_search import Verdicts, is_searched
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Bools, Ints, Table
from gpuctl.core.ledger.card_fit import Kind
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model import constraints as fit
from gpuctl.core.model import mig
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.inventory import Card, MigSlice
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.core.model.request import Ask, Request, Shape


class Diagnosis:
    """Each row's reason for refusing one shape of pod, and how far it is from fitting.

    Reasons are held as the values of `Code`, and a gap is in its code's own unit.
    """

    def __init__(self, table: Table, shape: Shape, rules: fit.Constraints | None) -> None:
        self._table, self._shape, self._rules = table, shape, rules
        self._version = -1
        self._summary: Refused | None = None

    @staticmethod
    def of(table: Table, request: Request) -> "Diagnosis":
        key = (request.shape, request.constraints)
        self = table.derived(key, lambda: Diagnosis(table, *key))
        if self._version != table.version:
            self._examine()
            self._version, self._summary = table.version, None
        return self

    def codes(self, excluded: Exclusions | None) -> Ints:
        """Each row's `Code`, by number."""
        return self._reasons(excluded)[0].astype(np.int64)

    def summary(self, allowed: Bools | None, excluded: Exclusions | None) -> Refused:
        """The nearest miss among the allowed rows, and a count of them by reason."""
        reusable = allowed is None and excluded is None and not self._searched
        if reusable and self._summary is not None:
            return self._summary
        nearness, gaps = self._reasons(excluded)
        if allowed is not None:
            nearness = nearness * allowed
        counts = enumerate(np.bincount(nearness).tolist())
        node_counts = {Code(near): count for near, count in counts if near and count}
        if not node_counts:
            return Refused(Refusal(code=Code.NO_NODES), {})
        code = next(reversed(node_counts))
        nearest = (nearness == code.value).nonzero()[0]
        row = int(nearest[gaps[nearest].argmin()])
        if excluded is not None and code in excluded.by_code and excluded.by_code[code][row]:
            subject = excluded.subject(code, row)
            refusal = Refusal(code=code, node=self._table.names[row], subject=subject)
        else:
            refusal = self._refusal(code, row)
        summary = Refused(refusal, node_counts)
        if reusable:
            self._summary = summary
        return summary

    def _examine(self) -> None:
        """Find the reasons that follow from the arrays alone."""
        table, cards = self._table, CardShortfalls.of(self._table, self._shape)
        nearness, gaps = cards.nearness.copy(), cards.gaps.copy()
        for limit, _, wanted, free in feasibility.host_limits(table, self._shape.host):
            worse = (free < wanted) & (nearness > limit.value)
            nearness[worse], gaps[worse] = limit.value, wanted - free[worse]
        if self._rules is not None:
            broken = feasibility.constraint_codes(table, self._rules)
            worse = broken < nearness
            nearness[worse], gaps[worse] = broken[worse], 0
        nearness[table.hosts[:, fields.FREE_PODS] < 0] = Code.NO_NODES.value
        self._nearness, self._gaps, self._culprits = nearness, gaps, cards.culprits
        self._searched = is_searched(self._shape)

    def _reasons(self, excluded: Exclusions | None) -> tuple[NDArray[np.int8], Ints]:
        """Add what the searches so far have shown, and the exclusions."""
        nearness, gaps = self._nearness, self._gaps
        if self._searched:
            undecided = nearness == Code.FITS.value
            unfit = Verdicts.of(self._table, self._shape).unfit()
            nearness, gaps = nearness.copy(), np.where(undecided, 0, gaps)
            nearness[undecided] = Code.SEARCH_LIMIT.value
            nearness[undecided & unfit] = Code.CONTAINERS.value
        for code, rows in excluded.by_code.items() if excluded else ():
            worse = rows & (nearness > code.value)
            nearness, gaps = np.where(worse, code.value, nearness), np.where(worse, 0, gaps)
        return nearness, gaps

    def _refusal(self, code: Code, row: int) -> Refusal:
        """One row's reason, with its figures."""
        books, shape = self._table.books[row], self._shape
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
        if code is Code.CONTAINERS and any(ask.same_numa for ask in shape.asks_on(node.system)):
            return Refusal(code=code, node=node.name, subject="on one NUMA node")
        if code in (Code.NO_GPU, Code.CONTAINERS, Code.SEARCH_LIMIT):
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

    def _kinds(self) -> list[Kind]:
        present = np.bincount(self._table.cards[:, fields.KIND].ravel("K")).nonzero()[0]
        return [self._table.kinds.values[number] for number in present.tolist()]
