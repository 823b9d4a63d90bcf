"""What an eviction would cost each pod, kept beside what it holds for the search for victims."""

import enum
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from gpuctl.core.allocator.holdings import Holdings
from gpuctl.core.ledger.arrays import Bools, Floats, Interned
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.objects import names
from gpuctl.objects.gpuqueues import CARD
from gpuctl.objects.ties import NO_OWNER
from gpuctl.scheduling.costs import cost_by_model
from gpuctl.scheduling.groups import Group, Groups
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.quotas import Line, Queues
from gpuctl.scheduling.rules import Rules

RESTART_S = 60.0
"""What any eviction is taken to cost on top of the work done, so that fewer victims win a tie."""
IDLE_S = 1800.0
"""Among victims, a pod counts as idle after so long."""
_LEAST_CARDS = 0.05  # the work of a pod with no GPU counts too
_REPLICA_WEIGHT = 0.001  # it loses no work, and its age only breaks ties
_LEADER_WEIGHT = 1000.0
_BELOW_ALL = -(2.0**32)  # a priority is an int32
_INDEXES = ("batch.kubernetes.io/job-completion-index", "apps.kubernetes.io/pod-index")


class Stake(enum.IntEnum):
    """What a victim has to lose. Within one priority, victims are taken in this order."""

    GUEST = -2
    IDLE = -1
    """These two go first, whatever their priority."""
    SURPLUS = 0
    """A member beyond its group's minimum."""
    NOTHING = 1
    """Its owner replaces it."""
    WORK = 2
    EVERYTHING = 3
    """It has no owner, has data on its node, or is marked against disruption."""


def tier(priority: float, stake: Stake) -> float:
    return (priority if stake >= 0 else _BELOW_ALL) * len(Stake) + stake


class Figures(NamedTuple):
    """Arrays by entry of the holdings. A vacant entry has 0 in each."""

    runs: Floats
    """1 if it could be evicted at all."""
    stop: Floats
    ends_s: Floats
    priority: Floats
    tier: Floats
    cards: Floats
    weight: Floats
    """What it loses for each second that it has run."""
    fellows: Floats
    """How many pods go when it does, itself included."""
    began_s: Floats
    grace_s: Floats
    line: Floats
    """The number of its queue's line in `Tenants.lines`; 0 in no queue."""
    exempt: Floats
    lasts: Floats
    """1 if it is a service's, and so never ends by itself."""
    guest: Floats
    lodger: Floats

    @property
    def leaves_soon(self) -> Bools:
        return np.asarray((self.stop == Stop.SOON) | (self.stop == Stop.OVERDUE))


class Tenants:
    """It costs nothing until somebody looks for victims. `ClusterState` says what has changed."""

    def __init__(
        self,
        ledger: Ledger,
        pods: Mapping[str, PodState],
        groups: Groups,
        queues: Queues,
        rules: Rules,
        idle: Mapping[str, float],
        now_s: Callable[[], float],
    ) -> None:
        self._idle, self._now_s = idle, now_s
        self._ledger, self._pods, self._groups = ledger, pods, groups
        self._queues, self._rules, self._rules_version = queues, rules, rules.version
        self.holdings = Holdings(ledger, self._describe, len(Figures._fields))
        self.touch, self.touch_all = self.holdings.touch, self.holdings.touch_all
        self.lines = Interned[Line](("", 0))
        self._changed_groups: dict[Group, None] = {}
        self._is_used = False

    def touch_group(self, group: Group) -> None:
        if self._is_used and group.members:
            self._changed_groups[group] = None
        else:
            self._changed_groups.pop(group, None)

    def figures(self) -> Figures:
        """As the ledger is now, also inside a trial."""
        if self._rules_version != self._rules.version:  # a Namespace's label, or a volume
            self._rules_version = self._rules.version
            self.touch_all()
        for group in self._changed_groups:
            for uid in group.members:
                self.touch(uid)
        self._changed_groups, self._is_used = {}, True
        self.holdings.catch_up()
        return Figures(*self.holdings.figures)

    def idle_since_s(self, pod: PodState) -> float:
        """Infinite if it is busy, or cannot be measured. A group is idle only if all of it is."""
        if pod.uid not in self._idle:
            return math.inf
        group, since_s = self._groups.of(pod.uid), 0.0
        for each in group.placed.values() if group and group.placed else (pod,):
            node = self._ledger.node(each.held.node) if each.held else None
            if node is None or not (node.ready and node.cards_ready):
                return math.inf
            since_s = max(since_s, self._idle.get(each.uid, math.inf))
        return since_s

    def stake(self, pod: PodState, *, is_surplus: bool = False) -> Stake:
        if pod.guest:
            return Stake.GUEST
        if self._idle and self.idle_since_s(pod) + IDLE_S <= self._now_s():
            return Stake.IDLE
        code = pod.tie.code if pod.tie else None
        if code in (NO_OWNER, "do-not-disrupt") or self._rules.has_local_data(pod.uid):
            return Stake.SURPLUS if is_surplus and code == NO_OWNER else Stake.EVERYTHING
        if is_surplus:
            return Stake.SURPLUS
        if code not in (None, "per-node") or not pod.owner_kind or pod.group:
            return Stake.WORK
        if pod.owner_kind == "StatefulSet" and pod.name.endswith("-0"):
            return Stake.WORK  # it may be the only one, as a notebook is
        return Stake.NOTHING

    def weight(self, pod: PodState, booking: Booking, stake: Stake) -> float:
        cards = max(self._cards(booking), _LEAST_CARDS)
        if stake in (Stake.NOTHING, Stake.IDLE):
            return cards * _REPLICA_WEIGHT
        if stake is Stake.SURPLUS and "0" in map(pod.labels.get, _INDEXES):
            return cards * _LEADER_WEIGHT  # the others usually meet at the first member
        return cards

    def _cards(self, booking: Booking) -> float:
        return sum(cost_by_model(booking, self._ledger.node(booking.node)).values()) / CARD

    def _describe(self, booking: Booking) -> tuple[float, ...]:
        pod = self._pods.get(booking.uid)
        if pod is None or pod.held != booking:
            return _NOBODY
        group = self._groups.of(pod.uid)
        is_surplus = group is not None and group.is_surplus(pod.uid)
        stake = self.stake(pod, is_surplus=is_surplus)
        line = next(iter(self._queues.costs(booking)), None)
        return (
            # A static pod's mirror can be deleted, but the pod itself stays.
            pod.stop is Stop.NO and pod.owner_kind != "Node",
            pod.stop,
            pod.ends_s if pod.ends_s < math.inf else 0,
            booking.priority,
            tier(booking.priority, stake),
            self._cards(booking),
            self.weight(pod, booking, stake),
            max(len(group.placed), 1) if group and group.is_gang and not is_surplus else 1,
            pod.began_s,
            pod.grace_s,
            self.lines.number(line) if line else 0,
            self._rules.namespace_label(pod.namespace, names.RECLAIM_EXEMPT) == "true",
            pod.lasts,
            pod.guest,
            pod.is_lodger,
        )

    def by_line(self, figures: Figures, values: Mapping[Line, float]) -> Floats:
        """For each entry, its line's value; 0 where there is none."""
        table = np.array([values.get(line, 0) for line in self.lines.values], np.float64)
        return table[figures.line.astype(np.int64)]


_NOBODY = (0.0,) * len(Figures._fields)
