"""The plan with shares: which workloads are worth resizing, and which nodes to adopt for them.

A share runs only on a node that gpuctl serves, and `node adopt` takes only a node that the other
system's pods have left. So both kinds of pod may have to move, and each move counts.
"""

import dataclasses
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import GPUCTL, Node
from gpuctl.inputs.nodes import adopted
from gpuctl.inputs.usage import NO_SAVING, compute_weight
from gpuctl.objects.capacity import ZONE
from gpuctl.objects.ties import Tie
from gpuctl.planner.carry_out import applied
from gpuctl.planner.demand import Demand
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.greedy import emptied_commitments, move_displaced
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.search import Limits
from gpuctl.planner.simulation import Simulation
from gpuctl.planner.sizes import UNMEASURED_COMPUTE, Size, shrunk
from gpuctl.planner.solving import Solved, Tell, fleet_like, solve
from gpuctl.planner.waiting import place_waiting
from gpuctl.scheduling.choose import choose
from gpuctl.scheduling.gang import BINPACK
from gpuctl.scheduling.pinned import place_on

_ADOPTION_ROUNDS, _SWAP_ROUNDS, _SINGLE_TRIES = 8, 3, 4
_NO_NODE = Tie("no-node-to-adopt", "no node that suits it can be emptied for gpuctl to adopt")


@dataclass
class _Shared:
    solved: Solved
    sizes: list[Size]
    """Those that it resizes."""


def with_sharing(
    packed: Solved, sizes: list[Size], limits: Limits, max_busy_percent: int, tell: Tell
) -> Solved:
    """The cheaper of the two plans. Each size that it does not use is marked as held back."""
    planner = _Planner(packed, limits, max_busy_percent, tell)
    wanted = [size for size in sizes if not size.held_back]
    best = planner.plan(wanted, ()) if wanted else None
    if best and _score(best.solved) >= _score(packed):
        best = None
    if best and (needless := _needless(packed.fleet, best)):
        singly = [[each] for each in needless[:_SINGLE_TRIES]] if len(needless) > 1 else []
        for dropped in (needless, *singly):
            fewer = [size for size in best.sizes if size not in dropped]
            if fewer and len(fewer) < len(best.sizes):
                lighter = planner.plan(fewer, [best.solved])
                best = (
                    lighter if lighter and _score(lighter.solved) <= _score(best.solved) else best
                )
    for size in wanted:
        if not best or size not in best.sizes:
            size.held_back = _NO_NODE if size in planner.homeless else NO_SAVING
    return best.solved if best else packed


def _score(solved: Solved) -> tuple[object, ...]:
    """Less is better. To free a node that is paid for anyway counts after cash."""
    plan, fleet = solved.answer.plan, solved.fleet
    freed = emptied_commitments(applied(fleet, plan)) if fleet.committed else []
    return plan.missing, round(plan.hourly, 6), -sum(len(fleet.nodes[n].cards) for n in freed)


def _needless(today: Fleet, shared: _Shared) -> list[Size]:
    """Those for whose present sizes the planned fleet has room."""
    fleet = shared.solved.fleet
    sim, found = applied(fleet, shared.solved.answer.plan), []
    for size in sorted(shared.sizes, key=lambda each: each.from_mib - each.memory_mib):
        with sim.ledger.trial() as trial:
            for uid in [p.uid for p in size.pods if sim.ledger.release(p.uid)]:
                request, before = fleet.request(uid), today.request(uid).shape
                asks = before.asks or before.foreign[0][1]
                whole = replace(request, shape=replace(request.shape, asks=asks))
                excluded = sim.state.rules.judge(uid).excluded
                if (placement := choose(sim.state, whole, None, excluded, policy=BINPACK)) is None:
                    break
                sim.ledger.book(Booking.of(whole, placement))
            else:
                trial.keep()
                found.append(size)
    return found


class _Planner:
    def __init__(self, packed: Solved, limits: Limits, max_busy_percent: int, tell: Tell) -> None:
        self._packed, self._today, self._limits, self._tell = packed, packed.fleet, limits, tell
        self._max_busy_percent = max_busy_percent
        self.homeless: set[Size] = set()
        today, self._tenants = packed.fleet, dict[str, set[str]]()
        for name, node in today.nodes.items():
            bookings = today.snapshot.ledger.books(name).bookings.values()
            uids = {each.uid for each in bookings if each.grants or each.unsettled}
            stays = (u in today.fixed or today.snapshot.state.pods[u].belongs_to_node for u in uids)
            if (
                node.cards
                and node.system != GPUCTL
                and name in today.offering_of
                and not any(stays)
            ):
                self._tenants[name] = uids & today.homes.keys()

    def plan(self, sizes: list[Size], starts: Collection[Solved]) -> _Shared | None:
        """None if no plan was found that can be carried out."""
        barred, wanted = set[str](), set[str]()
        for _ in range(_SWAP_ROUNDS):
            if (found := self._adopting_enough(sizes, wanted, barred)) is None:
                return None
            fleet, sizes = found
            limits = dataclasses.replace(
                self._limits, steps=self._limits.steps // (3 if starts else 1)
            )
            if limits.max_moves is not None:  # a resized pod restarts anyway
                resized = {pod.uid for size in sizes for pod in size.pods} & fleet.demand.displaced
                limits = dataclasses.replace(limits, max_moves=limits.max_moves + len(resized))
            solved = solve(fleet, limits, self._tell, [*starts, self._packed])
            plan = solved.answer.plan
            if plan.stranded or (limits.max_moves is not None and plan.moves > limits.max_moves):
                self.homeless.update(sizes if not starts else ())
                return None
            bought = {_kind(o.node, o.price): o.node.system for o in plan.draft.bought.values()}
            swapped = {
                n
                for n in plan.draft.removed
                if n in fleet.offering_of and _kind(fleet.nodes[n], fleet.prices[n]) in bought
            }
            swapped = {
                n
                for n in swapped
                if bought[_kind(fleet.nodes[n], fleet.prices[n])] != fleet.nodes[n].system
            }
            if not swapped:
                return _Shared(solved, sizes)
            # It would replace a node only to change who serves it.
            for name in sorted(swapped)[: len(plan.draft.bought)]:
                (barred if name in fleet.demand.adopting else wanted).add(name)
        return None

    def _adopting_enough(
        self, sizes: list[Size], wanted: set[str], barred: set[str]
    ) -> tuple[Fleet, list[Size]] | None:
        """The fleet with the fewest pods in the way, and the sizes that it has a place for."""
        chosen, barred = set(wanted), set(barred)
        for _ in range(_ADOPTION_ROUNDS):
            size_of = {pod.uid: size for size in sizes for pod in size.pods}
            copies = self._today.demand.copies.items()
            size_of |= {uid: size_of[like] for uid, like in copies if like in size_of}
            chosen |= {n for n, uids in self._tenants.items() if uids and uids <= size_of.keys()}
            chosen = chosen.intersection(self._tenants) - barred
            if not sizes:
                return None
            fleet = fleet_like(self._today, self._demand(size_of, chosen))
            sim = Simulation(fleet)
            others = fleet.demand.displaced - size_of.keys()
            move_displaced(sim, None, Provisioner(sim), buys_for=others)
            place_waiting(sim, None)
            if stuck := others - sim.moved:
                barred |= {fleet.homes[uid].node for uid in stuck}
                continue
            left = [
                u
                for u in (*sorted(fleet.demand.displaced - sim.moved), *sim.unplaced())
                if u in size_of
            ]
            if more := self._nodes_for(fleet, left, size_of, barred):
                chosen |= more
            elif lost := {size_of[u] for u in left if u in fleet.homes or u in fleet.placeholders}:
                self.homeless |= lost
                sizes, chosen = [size for size in sizes if size not in lost], set(wanted)
            else:
                return fleet, sizes
        self.homeless.update(sizes)
        return None

    def _nodes_for(
        self, fleet: Fleet, uids: list[str], size_of: dict[str, Size], barred: set[str]
    ) -> set[str]:
        """Further nodes with about enough room for these pods, with the fewest others on them."""

        def rank(name: str) -> tuple[int, bool, float, str]:
            in_the_way = len(self._tenants[name] - size_of.keys())
            is_removed = name in self._packed.answer.plan.draft.removed
            return in_the_way, is_removed, fleet.prices[name].hourly, name

        free = sorted(self._tenants.keys() - fleet.demand.adopting - barred, key=rank)
        empty = {n: NodeState(adopted(fleet.snapshot.ledger, fleet.nodes[n])) for n in free}
        taken: dict[str, None] = {}
        for uid in fleet.largest_first(uids):
            request, home = fleet.request(uid), fleet.homes.get(uid)
            spread = fleet.rules.spreads.get(uid)
            # Its own node always keeps its service's spread.
            own = [home.node] if home and spread and home.node in empty else []
            names = (*own, *taken, *free) if spread and spread.nodes > 1 else (*taken, *free)
            for name in names:
                if placement := place_on(empty[name], request):
                    empty[name].add(Booking.of(request, placement))
                    taken[name] = None
                    break
        return set(taken)

    def _demand(self, size_of: dict[str, Size], adopting: set[str]) -> Demand:
        today = self._today.demand
        snapshot, real_compute, displaced = today.snapshot.fork(), dict(today.real_compute), set()
        state, ledger = snapshot.state, snapshot.ledger
        snapshot.warnings = today.snapshot.warnings
        knows_compute = any(size.busy_percent for size in size_of.values())
        for pod in list(state.pods.values()):
            request, home = pod.request, pod.bound and ledger.node(pod.bound.node)
            if request is None or not pod.uses_gpu:
                continue
            is_served = bool(home and (home.system == GPUCTL or home.name in adopting))
            if (size := size_of.get(pod.uid)) is None:
                if request.shape.foreign and not today.translates:
                    pod.request = replace(request, shape=replace(request.shape, asks=()))
                if home and home.name in adopting and pod.uid in self._today.homes:
                    displaced.add(pod.uid)
                continue
            weight = compute_weight(size.busy_percent or 0, self._max_busy_percent)
            if size.busy_percent is None and knows_compute:
                weight = UNMEASURED_COMPUTE
            compute, real_compute[pod.uid] = max(size.compute, weight), size.compute
            pod.request = shrunk(request, size, compute)
            if pod.bound and is_served:
                grants = tuple(
                    replace(g, memory_mib=size.memory_mib, compute=compute)
                    for g in pod.bound.grants
                )
                state.set_binding(pod.uid, replace(pod.bound, grants=grants))
            elif pod.bound:
                displaced.add(pod.uid)
        for name in sorted(adopting):
            state.set_node(adopted(ledger, self._today.nodes[name]))
        return dataclasses.replace(
            today,
            snapshot=snapshot,
            adopting=today.adopting | adopting,
            displaced=displaced,
            real_compute=real_compute,
            resized=set(size_of),
        )


def _kind(node: Node, price: Hashable) -> Hashable:
    return price, node.labels.get(ZONE), node.taints
