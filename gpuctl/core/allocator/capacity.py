"""How many pods of one shape each node could take at the most, for choosing where a group goes."""

import numpy as np

from gpuctl.core import feasibility
from gpuctl.core.feasibility import AskFit
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Ints, Table
from gpuctl.core.model.request import Request, leading


def most_copies(table: Table, request: Request) -> Ints:
    """How many pods of a shape each row could hold at most.

    It is never too low, and it is exact for whole cards and for shares of one card.
    """
    shape, most = request.shape, np.zeros(table.capacity, np.int64)
    for rows, asks in feasibility.by_meaning(table, np.arange(table.capacity), shape):
        if not asks:
            continue
        ask = leading(asks)
        fit = AskFit.of(table, ask, shape.cards)
        by_card = np.ones_like(rows.kinds.T) if ask.exclusive else rows.cards[:, fields.FREE_SLOTS]
        if ask.mig is None and not ask.exclusive:
            wanted_mib = fit.wanted_mib[rows.kinds].T
            by_memory = rows.free_mib.T // np.maximum(wanted_mib, 1)
            by_card = np.where(wanted_mib > 0, np.minimum(by_card, by_memory), by_card)
            if ask.compute:
                by_card = np.minimum(by_card, rows.cards[:, fields.FREE_COMPUTE] // ask.compute)
        most[rows.index] = (by_card * fit.fitting(rows)).sum(axis=1) // ask.count
    for _, _, wanted, free in feasibility.host_limits(table, shape.host):
        if wanted:
            most = np.minimum(most, np.maximum(free, 0) // wanted)
    if (
        request.constraints
        and (barred := feasibility.barred(table, request.constraints)) is not None
    ):
        most[barred] = 0
    return most
