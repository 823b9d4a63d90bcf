"""Choosing the pods whose end a workload waits for, while it keeps their cards."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from gpuctl.core.allocator.least_loss import GONE, STAYS, Harm
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import RESTART_S, Figures
from gpuctl.scheduling.victims import Clearing, units
from gpuctl.scheduling.workloads import Workload


class Ending(Clearing):
    """The pods to wait for. A service's never end.

    One that has run long is likely to go on, but only mildly so, or a workload would give up
    half-drained nodes too readily.
    """

    def is_gone(self, pod: PodState) -> bool:
        return pod.leaving or (pod.is_lodger and pod.runs)

    def tiers(self, figures: Figures) -> Floats:
        will_end = (figures.runs > 0) & (figures.lasts == 0) & (figures.cards > 0)
        is_leaving = (figures.stop > Stop.NO) & (figures.stop < Stop.STUCK)
        is_leaving |= figures.lodger * figures.runs > 0
        return np.where(is_leaving, GONE, np.where(will_end, 0.0, STAYS))

    def losses(self, figures: Figures) -> Floats:
        return np.sqrt(np.maximum(self.now_s - figures.began_s, 0) + RESTART_S)

    def harm(self, victims: Iterable[Booking]) -> Harm:
        firsts = (self.state.pods[unit[0].uid] for unit in units(self.state, victims))
        ages_s = [max(self.now_s - pod.began_s, 0) for pod in firsts]
        return 0.0 if ages_s else GONE, sum(math.sqrt(each + RESTART_S) for each in ages_s)

    def permits(self, sets: list[list[Booking]]) -> bool:
        return True


class Fewest(Ending):
    """By their number alone, so that a successor chooses the node that is half drained."""

    def __init__(self, state: ClusterState, workload: Workload, spared: Collection[str]) -> None:
        super().__init__(state, workload, Bound.LIMIT)
        self._spared = spared

    def tiers(self, figures: Figures) -> Floats:
        tiers = super().tiers(figures)
        tiers[self.state.tenants.holdings.entries(self._spared)] = STAYS
        return tiers

    def losses(self, figures: Figures) -> Floats:
        return np.ones_like(figures.began_s)

    def harm(self, victims: Iterable[Booking]) -> Harm:
        count = len(list(units(self.state, victims)))
        return 0.0 if count else GONE, float(count)
