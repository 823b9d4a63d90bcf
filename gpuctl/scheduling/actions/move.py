"""Moving pods unasked, under `consolidate`: for a workload that waits, or to empty a whole node."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping

from gpuctl.core.allocator.stranded import booked_share
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import Node
from gpuctl.objects.ties import Tie
from gpuctl.scheduling.actions.grow import Provisioner
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.decisions import Migrate
from gpuctl.scheduling.domains import largest_first
from gpuctl.scheduling.make_room import Rearrangement, make_room
from gpuctl.scheduling.move_rules import MoveRules
from gpuctl.scheduling.moves import Move
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import as_seen_by, displace, pods_of, workload_of
from gpuctl.scheduling.repack import repack, tenants
from gpuctl.scheduling.reservations import FIRST, Owner, Reason, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import smallest
from gpuctl.scheduling.workloads import Workload

SPARE_PERCENT = 5
"""So many of the cards stay empty, or the next arrivals would buy the node back."""
AFTER_GROWTH_S = 600.0
"""For so long after a node was needed none is emptied, since demand is probably rising."""
MOVE_S = 600.0
"""The longest that one move may take, until its replacement is ready."""
_HOUR_S, _REST_S = 3600.0, 600.0
_STEPS, _WAY_STEPS = 40_000, 6_000
_SEARCHES_PER_TURN = 2
_FAILED = Tie("move-failed", "the move of another pod of its owner has failed")
_SLOW = Tie("slow-to-stop", "its grace period is longer than a move may take")
_UNREADY = Tie("owner-unready", "another pod of its owner is not ready")


class Consolidator:
    """Looks `settle_s` after a change, and remembers where it found nothing."""

    def __init__(
        self,
        state: ClusterState,
        pending: Pending,
        provisioner: Provisioner,
        most_per_hour: int,
        settle_s: float,
    ) -> None:
        self._state, self._pending, self._provisioner = state, pending, provisioner
        self._most_per_hour, self._settle_s = most_per_hour, settle_s
        self.node_mark: Callable[[str], str | None] = lambda name: None
        """Gives the mark by which somebody keeps a node from being emptied."""
        self.moved_s: list[float] = []
        """When pods were moved, in the last hour at least."""
        self.failed: set[Owner] = set()
        self.is_busy = False
        """Moves are being made: its own, or those of `gpuctl repack`."""
        self._due_s = self._rest_until_s = -math.inf
        self._tried: set[Hashable] = set()
        if most_per_hour:
            self._due_s = math.inf
            self.look_again()
            state.node_listeners.append(lambda _: self.look_again())
            state.gain_listeners.append(lambda _: self._tried.clear())
            state.rule_listeners.append(self._tried.clear)

    def look_again(self, at_s: float | None = None) -> None:
        at_s = self._state.wall_s() + self._settle_s if at_s is None else at_s
        if at_s < self._due_s:
            self._due_s = at_s
            self._state.timers.at(at_s, lambda: None)  # so that the cycle runs then

    def step(self) -> Migrate | None:
        now_s = self._state.wall_s()
        if not self._most_per_hour or now_s < self._due_s:
            return None
        self._due_s = math.inf
        self.moved_s = [at_s for at_s in self.moved_s if now_s - at_s < _HOUR_S]
        left = self._most_per_hour - len(self.moved_s)
        if now_s < self._rest_until_s:
            self.look_again(self._rest_until_s)
        elif left > 0 and not (self.is_busy or self._provisioner.growth.nodes):
            pinned = self._pinned()
            if found := self._for_waiting(left, pinned) or self._for_node(left, pinned):
                self.is_busy = True
                self.moved_s += [now_s] * len(found.moves)
                return found
        if self.moved_s:
            self.look_again(min(self.moved_s) + _HOUR_S)
        return None

    def finished(self, migration: Migrate | None, *, whole: bool) -> None:
        """The moves are over. With no `migration`, they were somebody else's."""
        self.is_busy = False
        if migration and not whole:
            self._rest_until_s = self._state.wall_s() + _REST_S
            self._state.cancel(migration.reservation)
        self.look_again()

    def _pinned(self) -> dict[Owner, Tie]:
        """A service whose new pods cannot start must not lose the ones that it has."""
        pods = [(pod.owner, pod) for pod in self._state.pods.values() if pod.owner]
        self.failed &= {owner for owner, _ in pods}
        # A waiting one counts too: it may be all that shows of a move that failed in a failover.
        unready = (o for o, pod in pods if o and (pod.pending or (pod.runs and not pod.ready)))
        slow = (owner for owner, pod in pods if owner and pod.grace_s >= MOVE_S)
        pinned = dict.fromkeys(slow, _SLOW) | dict.fromkeys(unready, _UNREADY)
        return pinned | dict.fromkeys(self.failed, _FAILED)

    def _for_waiting(self, most_moves: int, pinned: Mapping[Owner, Tie]) -> Migrate | None:
        state, searches = self._state, 0
        for unit in self._pending.heads():
            pods, workload = pods_of(unit), workload_of(state, unit)
            if workload is None or not all(
                p.uses_gpu and p.watched and p.obstacle is None for p in pods
            ):
                continue
            if not any(p.tried for p in pods) or any(p.wasted for p in pods):
                continue
            reserved = (pod.reservation for pod in pods if pod.reservation)
            if any(each.reason is not Reason.KEPT for each in reserved):
                continue
            kind = pods[0].namespace, workload.kind(state.rules)
            if kind in self._tried or self._provisioner.may_help(pods[0].uid):
                continue
            if searches == _SEARCHES_PER_TURN:
                self.look_again()
                break
            searches += 1
            self._tried.add(kind)
            with as_seen_by(state, workload):
                found = make_way(state, workload, most_moves, pinned)
            if found:
                return self._reserve(workload, *found)
        return None

    def _reserve(self, workload: Workload, moves: list[Move], bookings: list[Booking]) -> Migrate:
        state = self._state
        reservation = Reservation(
            Reason.NOMINATED,
            workload.rank._replace(turn=FIRST),
            state.wall_s() + MOVE_S * len(moves),
            waits_for=frozenset(move.before.uid for move in moves),
            evicted_at=state.seen,
            is_moving=True,
        )
        for request in workload.requests:
            state.forget(request.uid)
        state.reserve(reservation, bookings)
        displace(state, workload, [*bookings, *(move.after for move in moves)])
        return Migrate(tuple(moves), "", reservation)

    def _for_node(self, most_moves: int, pinned: Mapping[Owner, Tie]) -> Migrate | None:
        state, pools = self._state, self._provisioner.pools
        if state.wall_s() < (calm_s := self._provisioner.grown_s + AFTER_GROWTH_S):
            self.look_again(calm_s)
            return None
        if any(_will_be_back(state.pods[uid]) for uid in state.leaving):
            return None  # its going has this looked at again
        kept = {}
        for node in state.ledger.nodes():
            if pools and not any(pool.has(node) for pool in pools):
                kept[node.name] = "in no pool"
            elif mark := self.node_mark(node.name):
                kept[node.name] = mark
        return empty_a_node(state, kept, most_moves, pinned)


def _will_be_back(pod: PodState) -> bool:
    """Its owner may make the next pod only once it has gone, so that demand does not show yet."""
    return pod.uses_gpu and pod.leaves_soon and pod.owner_kind in ("StatefulSet", "Job")


def empty_a_node(
    state: ClusterState, kept: Mapping[str, str], most_moves: int, pinned: Mapping[Owner, Tie]
) -> Migrate | None:
    """A node whose few pods fit on others that are in use. `kept` is as in `repack`."""
    ledger = state.ledger
    pods = {node.name: len(tenants(state, node.name)) for node in ledger.nodes() if node.cards}
    in_use = [node for node in ledger.nodes() if pods.get(node.name)]
    shares = (booked_share(c, ledger.books(n.name).use(c.uuid)) for n in in_use for c in n.cards)
    spare = sum(len(node.cards) for node in in_use) * SPARE_PERCENT // 100
    if not in_use or sum(1 - each for each in shares) < spare + min(len(n.cards) for n in in_use):
        return None
    if _empty_cards(state, in_use, ()) < spare:
        return None
    fewest = sorted((pods[n.name], n.name) for n in in_use if n.name not in kept)
    for most in sorted({min(count, most_moves) for count, _ in fewest[:1]} | {most_moves}):
        crowded = {name: "too many pods" for count, name in fewest if count > most}
        found = repack(
            state,
            kept=crowded | dict(kept),
            cards=False,
            pinned=pinned,
            budget=WorkBudget(_STEPS),
            most=1,
        )
        if found.steps:
            break
    else:
        return None
    (step,) = found.steps
    staying = [node for node in in_use if node.name != step.node]
    if _empty_cards(state, staying, step.moves) < spare:
        return None
    return Migrate(step.moves, step.node)


def _empty_cards(state: ClusterState, nodes: Iterable[Node], moves: Iterable[Move]) -> int:
    """On these nodes, once the moves have been made."""
    taken = {(move.after.node, grant.uuid) for move in moves for grant in move.after.grants}
    return sum(
        not state.ledger.books(node.name).use(card.uuid).charges
        and (node.name, card.uuid) not in taken
        for node in nodes
        for card in node.cards
    )


def make_way(
    state: ClusterState, workload: Workload, most_moves: int, pinned: Mapping[Owner, Tie]
) -> tuple[list[Move], list[Booking]] | None:
    """Moves after which a pod, or enough of a group, fits, and where. No pod is moved twice."""
    ledger, budget, rules = state.ledger, WorkBudget(_WAY_STEPS), MoveRules(state)
    moves: list[Move] = []
    bookings: list[Booking] = []
    with ledger.trial():
        for request in sorted(smallest(workload), key=largest_first):
            if plan := admit(state, Workload((request,))):
                bookings += plan.bookings
            else:
                found = make_room(state, request, pinned=pinned, budget=budget, rules=rules)
                if not isinstance(found, Rearrangement):
                    return None
                moves += found.moves
                bookings.append(found.booking)
                for move in found.moves:
                    ledger.book(move.after)
            ledger.book(bookings[-1])
            if not len(moves) == len({move.before.uid for move in moves}) <= most_moves:
                return None
    return (moves, bookings) if moves else None
