"""Choosing how to fill each node: column generation, and then a dive to whole numbers of nodes."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.core.model.budget import WorkBudget
from gpuctl.planner.bound import BUYING, Counts, Relaxation, attainable, penalty
from gpuctl.planner.filling import Filled, Filler, Pattern
from gpuctl.planner.last_nodes import finish
from gpuctl.planner.market import Cap
from gpuctl.planner.model import Model
from gpuctl.planner.programme import Programme
from gpuctl.planner.stand_ins import Flows, StandIns

_FILLINGS, _HOSTS_A_ROUND, _MOST_ROUNDS, _ROUNDS_A_DIVE = 48, 24, 150, 10
_TRUST = (0.5, 0.15, 0.8, 0.0)
_CLOSE_ENOUGH, _STALLED, _INTACT = 1.002, 0.9993, 0.998
_WORTH_A_TRY, _VARIED_SHARE = 1.02, 6
_LAST_NODES, _VERY_LAST_NODES, _LAST_PATTERNS = 12, 4, 60


def pack(
    model: Model,
    caps: Mapping[Cap, float],
    budget: WorkBudget,
    tell: Callable[[str], None],
    to_beat: float = math.inf,
) -> list[Filled]:
    """Nodes that hold the model's pods, or as many as can be held. None if not worth the work."""
    guide = Relaxation(
        model, caps, budget.part(budget.steps_left // (20 if model.is_varied else 5))
    )
    if model.is_varied:
        # The coarse grid of its relaxation rounds shares down, and whole nodes round them up.
        if guide.hourly * _WORTH_A_TRY >= to_beat:
            return []
        budget = budget.part(budget.steps_left // _VARIED_SHARE)
    first = budget.part(budget.steps_left * 3 // 5)
    master = _Master(model, caps, first)
    master.seed(guide.worth)
    costs = [math.inf] * 8
    for _ in range(_MOST_ROUNDS):
        if not master.programme.solve(only_grown=True):
            return []
        costs.append(master.programme.cost)
        tell(f"{master.size:,} patterns, within {costs[-1] / max(guide.hourly, 1e-9) - 1:.1%}")
        if (
            costs[-1] <= guide.hourly * _CLOSE_ENOUGH
            or costs[-1] > costs[-9] * _STALLED
            or first.ran_out
        ):
            break
        # The programme's own prices swing wildly, and the relaxation's are nearly right.
        trust = _TRUST[len(costs) % len(_TRUST)]
        if not master.grow(trust * guide.worth + (1 - trust) * master.worth):
            master.grow(master.worth)
    if model.is_varied and costs[-1] >= to_beat:
        return []
    master.spend_from(budget)
    return master.dive(tell)


class _Master:
    """Rows: each class of pods is covered, and each class of nodes is paid for."""

    def __init__(self, model: Model, caps: Mapping[Cap, float], budget: WorkBudget) -> None:
        self._model, self._caps, self._budget = model, caps, budget
        self._left = model.demand
        self._fixed: list[Filled] = []
        self._stand_ins = StandIns(model)
        self._fillers = [Filler(host, model.rivals, self._left, budget) for host in model.hosts]
        self._useful = [n for n, host in enumerate(model.hosts) if host.most.any()]
        self._pool: dict[tuple[int, tuple[tuple[int, int], ...]], Pattern] = {}
        self._rebuild(budget)

    @property
    def size(self) -> int:
        return len(self._pool)

    @property
    def worth(self) -> Floats:
        return np.maximum(self.programme.duals[: len(self._left)], 0)

    def spend_from(self, budget: WorkBudget) -> None:
        self._budget = budget
        for filler in self._fillers:
            filler.budget = budget

    def _rebuild(self, budget: WorkBudget, patterns: list[Filled] | None = None) -> None:
        """A programme for the pods that are left, with these patterns cut down to those pods."""
        model, used = self._model, Counter(host for host, _ in self._fixed)
        programme = self.programme = Programme(budget)
        waiting = (model.demand - model.running).tolist()
        for number, may_wait in zip(self._left.tolist(), waiting, strict=True):
            row = programme.row(least=number)
            programme.column(penalty(model), {row: 1}, most=may_wait)
            programme.column(10 * penalty(model), {row: 1})
        self._first_flow = programme.columns
        for pod, other in self._stand_ins.nearest:
            programme.column(0, {pod: -1, other: 1})
        self._hosts = [programme.row(most=-used[n]) for n in range(len(model.hosts))]
        counts = Counts(programme, model.hosts, self._caps)
        for cap, row in counts.caps.items():
            owned = sum(len(h.nodes) * dict(h.price.caps).get(cap, 0) for h in model.hosts)
            programme.column(3 * penalty(model), {row: -1}, most=max(owned - self._caps[cap], 0))
        for row in self._hosts:
            counts.add({row: -1})
        self._counts, self._first, self._pool = counts, programme.columns, {}
        for host, pattern in patterns or ():
            self._add(host, self._stand_ins.fitted(pattern, self._left))

    def _add(self, host: int, pattern: Pattern) -> bool:
        pods = tuple(sorted(Counter(pod for pod, _ in pattern).items()))
        if not pods or (host, pods) in self._pool:
            return False
        self._pool[host, pods] = pattern
        self.programme.column(0, {**dict(pods), self._hosts[host]: 1})
        return True

    def _patterns(self) -> list[Filled]:
        return [(host, pattern) for (host, _), pattern in self._pool.items()]

    def seed(self, worth: Floats) -> None:
        least = 1e-3 * worth.max(initial=0) + 1e-6
        for host in self._next_hosts():
            for pattern in self._fillers[host].fill(worth + least, self._left, 2 * _FILLINGS):
                self._add(host, pattern)

    def _next_hosts(self) -> list[int]:
        """Where there are very many classes of nodes, they take turns."""
        used, hosts = Counter(host for host, _ in self._fixed), self._model.hosts
        self._useful = [
            n for n in self._useful if hosts[n].offering or used[n] < len(hosts[n].nodes)
        ]
        turn = self._useful[:_HOSTS_A_ROUND]
        self._useful = self._useful[_HOSTS_A_ROUND:] + turn
        return turn

    def grow(self, guess: Floats) -> bool:
        """Add the patterns that look good at these prices, and are at the programme's own."""
        worth, duals, grown = self.worth.tolist(), self.programme.duals, False
        for number in self._next_hosts():
            host, price = self._model.hosts[number], -duals[self._hosts[number]]
            fillings = _FILLINGS if host.offering else min(_FILLINGS, 4 + 2 * len(host.nodes))
            for pattern in self._fillers[number].fill(guess, self._left, fillings):
                if _worth(pattern, worth) > price * 1.0001 + 1e-9:
                    grown |= self._add(number, pattern)
        return grown

    def dive(self, tell: Callable[[str], None]) -> list[Filled]:
        """Settle the nodes that the programme is surest of, and solve again for the rest."""
        if not self.programme.solve(only_grown=True):
            return []
        first_worth, least = self.worth, self.programme.cost
        goal, ends = least * 1.0003, dict[bool, tuple[list[Filled], Ints, list[Filled]]]()
        while (amounts := self.programme.values[self._first :]).max(initial=0) > 1e-6:
            tell(f"{len(self._fixed):,} nodes settled, {amounts.sum():,.0f} to go")
            patterns, settled = self._patterns(), len(self._fixed)
            likely = self._likeliest(patterns, 4 * len(self._left) + 200)
            for cut, most in ((True, _LAST_NODES), (False, _VERY_LAST_NODES)):
                if amounts.sum() <= most and cut not in ends and not self._model.is_varied:
                    found = likely[: None if cut else _LAST_PATTERNS] + self._of_every_host()
                    ends[cut] = list(self._fixed), self._left.copy(), found
            passed_on = self.programme.values[self._first_flow :][: len(self._stand_ins.nearest)]
            flows = self._stand_ins.flows(passed_on)
            self._settle(patterns, amounts, flows)
            self._rebuild(self._budget, likely)
            for (host, pattern), amount in zip(patterns, amounts, strict=True):
                if amount > 1e-6 and any(pod in flows for pod, _ in pattern):
                    self._add(host, pattern)  # as it is, so that the last solution still holds
            if len(self._fixed) == settled or not self._recover(goal, first_worth):
                break
            goal = max(goal, self.programme.cost)
        best = self._fixed
        for cut, (fixed, left, found) in ends.items():
            if self._cost(best) > attainable(least / BUYING, self._model) * 1.001:
                used = Counter(host for host, _ in fixed)
                rest = finish(self._model, self._caps, used, left, found, self._budget, cut=cut)
                best = min(best, fixed + rest, key=self._cost)
        return best

    def _recover(self, goal: float, first_worth: Floats) -> bool:
        """Solve, and look for patterns until the cost is back at the goal. False if HiGHS fails."""
        for number in range(_ROUNDS_A_DIVE):
            if not self.programme.solve(only_grown=True):
                return False
            if self.programme.cost <= goal or self._budget.ran_out:
                return True
            trust = _TRUST[number % len(_TRUST)]
            if not (
                self.grow(trust * first_worth + (1 - trust) * self.worth) or self.grow(self.worth)
            ):
                return True
        return self.programme.solve(only_grown=True)

    def _of_every_host(self) -> list[Filled]:
        """A type that is dear for each card may still be the cheapest for the last few pods."""
        guess = self.worth + 1e-3 * self.worth.max() + 1e-6
        return [
            (n, p) for n in self._next_hosts() for p in self._fillers[n].fill(guess, self._left, 8)
        ]

    def _cost(self, filled: list[Filled]) -> float:
        model, used = self._model, Counter(host for host, _ in filled)
        left = model.demand
        np.subtract.at(left, [pod for _, pattern in filled for pod, _ in pattern], 1)
        hourly = sum(h.price.hourly * max(used[n], h.forced) for n, h in enumerate(model.hosts))
        return hourly + penalty(model) * int(left.clip(0).sum())

    def _likeliest(self, patterns: list[Filled], number: int) -> list[Filled]:
        worth, duals = self.worth.tolist(), self.programme.duals
        losses = np.array(
            [-duals[self._hosts[host]] - _worth(each, worth) for host, each in patterns]
        )
        losses[self.programme.values[self._first :] > 1e-6] = -math.inf
        return [patterns[n] for n in np.argsort(losses, kind="stable")[:number]]

    def _settle(self, patterns: list[Filled], amounts: Floats, flows: Flows) -> None:
        """All whole nodes, and then the largest fractions for which the pods are still there."""
        order = np.argsort(-amounts, kind="stable").tolist()
        wanted = [n for n in order for _ in range(int(amounts[n] + 1e-6))]
        share = 0.5 if self._budget.ran_out else 0.15
        if len(wanted) < share * amounts.sum():
            parts = amounts - np.floor(amounts + 1e-6)
            wanted += [n for n in np.argsort(-parts, kind="stable").tolist() if parts[n] > 0.2]
        before, whole = len(self._fixed), int(np.floor(amounts + 1e-6).sum())
        used, worth = Counter(host for host, _ in self._fixed), self.worth.tolist()
        paid = [math.floor(self.programme.values[c].sum() + 1e-6) for c in self._counts.columns]
        for n in wanted or order[:1]:
            host, pattern = patterns[n]
            settled = len(self._fixed) - before
            if settled >= max(whole, share * amounts.sum(), 1):
                break
            clipped = self._stand_ins.fitted(pattern, self._left, flows)
            is_whole = _worth(clipped, worth) >= _INTACT * _worth(pattern, worth)
            if clipped and (not settled or (is_whole and used[host] < paid[host])):
                self._fixed.append((host, clipped))
                np.subtract.at(self._left, [pod for pod, _ in clipped], 1)
                used[host] += 1


def _worth(pattern: Pattern, worth: list[float]) -> float:
    return sum(worth[pod] for pod, _ in pattern)
