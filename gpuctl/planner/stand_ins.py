"""Which pods can take the place that a pattern has for another.

Telling the programme so keeps its prices in order, which saves it most of its rounds.
"""

import numpy as np

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.planner.filling import Pattern
from gpuctl.planner.model import Model

Flows = dict[int, dict[int, float]]
"""By class and stand-in, how many places the programme passes on."""


class StandIns:
    def __init__(self, model: Model) -> None:
        number = len(model.members)
        may = np.tile(model.rivals == 0, (number, 1))  # [class, its stand-in]
        sizes = np.zeros(number)
        distinct = {(id(host.needs), (host.most > 0).tobytes()): host for host in model.hosts}
        for host in distinct.values():
            fits = host.most > 0
            smaller = fits & (host.spans == host.spans[:, None])
            for amounts in (*host.needs.T, *host.takes.T):
                smaller &= amounts <= amounts[:, None]
                sizes += amounts / max(amounts.mean(), 1)
            may &= smaller | ~fits[:, None]
        may &= np.any([host.most > 0 for host in model.hosts], axis=0)[:, None]
        may &= ~(may.T & np.tri(number, dtype=np.bool_))  # of two equals, only one stands in
        steps = may.astype(np.float32)
        self.nearest: list[list[int]] = np.argwhere(may & (steps @ steps == 0)).tolist()
        """Pairs of a class and a stand-in, from which all other pairs follow."""
        order = np.argsort(-sizes, kind="stable")
        self._largest_first = [order[row[order]] for row in may]

    def flows(self, amounts: Floats) -> Flows:
        """From the programme's amount for each pair of `nearest`."""
        flows: Flows = {}
        for n in np.flatnonzero(amounts > 1e-6).tolist():
            pod, other = self.nearest[n]
            flows.setdefault(pod, {})[other] = amounts[n]
        return flows

    def fitted(self, pattern: Pattern, left: Ints, flows: Flows | None = None) -> Pattern:
        """The pattern for the pods that are left. A place that none can take is dropped.

        A place goes where `flows` send it, which uses them up, or else to the largest stand-in.
        """
        left, kept, vacant = left.copy(), [], []
        for pod, card in pattern:
            if left[pod] > 0:
                left[pod] -= 1
                kept.append((pod, card))
            else:
                vacant.append((pod, card))
        for pod, card in vacant:
            others, heir = self._largest_first[pod], pod
            while flows and left[heir] <= 0 and (onward := flows.get(heir)):
                heir = max(onward, key=onward.__getitem__)
                onward[heir] -= 1
            for other in [heir] if left[heir] > 0 else others[left[others] > 0][:1].tolist():
                left[other] -= 1
                kept.append((other, card))
        return tuple(kept)
