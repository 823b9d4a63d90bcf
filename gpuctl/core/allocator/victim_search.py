"""The fewest pods to evict from one node, by branch and bound.

Each step finds one thing that the pod still lacks, and tries each remedy for it. The first plan is
the greedy one, and the search then looks for a better one for a limited number of steps.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

from gpuctl.core.allocator import bounds, shortages
from gpuctl.core.allocator.assignment import Assigner, needs_search
from gpuctl.core.allocator.shortages import INCURABLE, Pool, Shortage, Victims, harm
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Shape

Permitted = Callable[[Victims], bool]
"""Whether these pods may all be evicted. If some may not, nor may those together with others."""
Excluded = Callable[[], Exclusions | None]
"""What the rules outside the ledger say of the pod, with the ledger as it is at that moment."""

_STEPS_FOR_FEWER = 1000  # once there is a plan
_STEPS_FOR_LOWER = 150  # and then for as many victims, of lower priorities
_RULE_STEPS = 8  # what one call of `Excluded` takes
_RELEASE_STEPS = 2  # and a release in a trial, with its undoing


class _StopError(Exception):
    """Ends a search that has no steps left."""


class VictimSearch:
    """One pod on one node. It counts on a copy of the node, and asks the rules in trials."""

    def __init__(
        self,
        ledger: Ledger,
        name: str,
        shape: Shape,
        leaving: Victims,
        permitted: Permitted,
        excluded: Excluded | None,
        budget: WorkBudget,
    ) -> None:
        self._ledger, self._shape, self._leaving = ledger, shape, leaving
        self._permitted, self._excluded, self._budget = permitted, excluded, budget
        self._row, self._state = ledger.table().rows[name], ledger.books(name).copy()
        assert self._state.node is not None
        self._asks = shape.asks_on(self._state.node.system)
        searched = needs_search(self._asks) or (self._asks and shape.cards.nvlink)
        self._assigner = Assigner(self._asks, shape.cards) if searched else None
        self._absent: Pool = {}
        for pod in leaving:
            self._state.remove(pod)
        self._best: Victims | None = None
        self._stop_at = 0

    def fewest(self, pool: Iterable[Booking], fewer_than: float = math.inf) -> Victims | None:
        """The best plan that it finds among these pods with fewer than that many victims."""
        by_uid = {pod.uid: pod for pod in pool}
        self._to_beat: tuple[float, float] = (fewer_than, -math.inf)
        self._lowest = min((pod.priority for pod in by_uid.values()), default=0)
        self._weighs_priorities = False
        if fewer_than < math.inf:
            self._limit(_STEPS_FOR_FEWER // 4)
        self._run(by_uid)
        best = self._best
        if best and len(best) > 1 and any(pod.priority > self._lowest for pod in best):
            self._weighs_priorities, self._to_beat = True, harm(best)[1:3]
            self._limit(_STEPS_FOR_LOWER)
            self._run(by_uid)
        return self._best

    def _run(self, pool: Pool) -> None:
        self._seen: set[frozenset[str]] = set()
        with suppress(_StopError):
            self._extend((), dict(pool))

    def _extend(self, victims: Victims, pool: dict[str, Booking]) -> None:
        """Try every plan that has these victims, and more from the pool."""
        shortage, counted = self._shortage(victims, pool)
        if shortage is None:
            self._accept(victims)
            return
        for remedy in shortage.remedies:
            if not self._could_be_better(victims, shortage.fewest):
                return
            more = (*victims, *remedy)
            uids = frozenset(pod.uid for pod in more)
            if uids in self._seen or not all(pod.uid in pool for pod in remedy):
                continue
            self._seen.add(uids)
            self._spend(1 + len(more) // 4)
            if self._could_be_better(more, 0) and self._permitted(more):
                self._extend(more, {uid: pod for uid, pod in pool.items() if uid not in uids})
            if len(remedy) == 1:
                del pool[remedy[0].uid]  # every plan that has it has now been tried
                if not counted and not self._could_be_enough((*victims, *pool.values())):
                    return

    def _could_be_better(self, victims: Victims, more: float) -> bool:
        priorities = sum(pod.priority for pod in victims) + more * self._lowest
        return (len(victims) + more, priorities) < self._to_beat

    def _accept(self, victims: Victims) -> None:
        """Keep a plan, less any victim that a later one has made needless."""
        if not self._could_be_better(victims, 0):
            return
        first = self._best is None
        self._keep(victims)
        for pod in sorted(victims[:-1], key=lambda each: harm((each,)), reverse=True):
            fewer = tuple(each for each in victims if each is not pod)
            if self._shortage(fewer, {})[0] is None and self._permitted(fewer):
                self._keep(victims := fewer)
        if first:
            self._limit(_STEPS_FOR_FEWER)

    def _keep(self, victims: Victims) -> None:
        self._best = victims
        self._to_beat = harm(victims)[1:3] if self._weighs_priorities else (len(victims), -math.inf)

    def _shortage(self, victims: Victims, pool: Pool) -> tuple[Shortage | None, bool]:
        """What the pod lacks without these victims, and whether it is an amount that was counted.

        Of the other kind, nothing tells which pods are to blame but trying.
        """
        if counted := self._counted(victims, pool):
            return max(counted, key=lambda shortage: shortage.fewest), True
        if not self._cards_fit():
            if not pool or not self._could_be_enough((*victims, *pool.values())):
                return INCURABLE, False
            tenants = sorted((p for p in pool.values() if p.grants), key=_most_memory_first)
            return Shortage(1, [(pod,) for pod in tenants]), False
        if not (codes := self._barring(victims)):
            return None, False
        if not pool or not all(code.eviction_could_help for code in codes):
            return INCURABLE, False
        culprits = self._culprits(victims, pool)
        others = [(pod,) for pod in (*culprits, *pool.values())]
        return Shortage(1, [culprits, *others]) if culprits else INCURABLE, False

    def _counted(self, victims: Victims, pool: Pool) -> list[Shortage]:
        """Take the victims off the copy, and list the amounts that are still short."""
        state, absent = self._state, {pod.uid: pod for pod in victims}
        assert state.node is not None
        asks = bounds.largest_asks(self._asks)
        changes = len(absent.keys() ^ self._absent.keys())
        self._spend(1 + changes // 2 + len(asks) * (len(state.node.cards) + len(pool)) // 2)
        for uid in self._absent.keys() - absent.keys():
            state.add(self._absent[uid])
        for uid in absent.keys() - self._absent.keys():
            state.remove(absent[uid])
        self._absent = absent
        on_cards = (shortages.on_cards(state, ask, self._shape.cards, pool) for ask in asks)
        return [*filter(None, on_cards), *shortages.on_host(state, self._shape.host, pool)]

    def _cards_fit(self) -> bool:
        """Whether the copy's cards hold all of the pod's containers together."""
        if self._assigner is None:
            return True
        part = self._budget.part(self._budget.steps_left - self._stop_at)
        grants = self._assigner.assign(self._state, part)
        if grants is None and part.ran_out:
            raise _StopError
        return grants is not None

    def _could_be_enough(self, victims: Victims) -> bool:
        """False if no plan among these pods makes room."""
        if self._counted(victims, {}) or not self._cards_fit():
            return False
        return not any(code.eviction_could_help for code in self._barring(victims))

    def _barring(self, victims: Victims) -> list[Code]:
        """The rules that bar the node once these pods have gone."""
        if self._excluded is None:
            return []
        with self._ledger.trial():
            self._release((*self._leaving, *victims))
            return self._barring_now()

    def _culprits(self, victims: Victims, pool: Pool) -> Victims:
        """Pods whose leaving satisfies the rules, none of them needless; or none, if none would."""

        def barred() -> bool:
            return any(code.eviction_could_help for code in self._barring_now())

        culprits = []
        with self._ledger.trial():
            self._release((*self._leaving, *victims, *pool.values()))
            if barred():
                return ()
            for pod in sorted(pool.values(), key=lambda each: harm((each,)), reverse=True):
                self._ledger.book(pod)
                if barred():
                    self._release((pod,))
                    culprits.append(pod)
        return tuple(culprits)

    def _release(self, pods: Victims) -> None:
        self._spend(_RELEASE_STEPS * len(pods))
        for pod in pods:
            self._ledger.release(pod.uid)

    def _barring_now(self) -> list[Code]:
        self._spend(_RULE_STEPS)
        exclusions = self._excluded() if self._excluded else None
        by_code = exclusions.by_code if exclusions else {}
        return [code for code, rows in by_code.items() if rows[self._row]]

    def _limit(self, steps: int) -> None:
        """Stop after that many more steps: there is a plan, and a better one is a luxury."""
        self._stop_at = max(self._budget.steps_left - steps, 0)

    def _spend(self, steps: int) -> None:
        if 0 < self._stop_at > self._budget.steps_left - steps or not self._budget.spend(steps):
            raise _StopError


def _most_memory_first(pod: Booking) -> tuple[int, int]:
    return -sum(grant.memory_mib for grant in pod.grants), pod.priority
