"""Making room for a share by moving a smaller one, which may move a still smaller one in turn.

Where every pod has another size, the free memory lies in scraps that none of a node's pods fits.
Each exchange uses up one scrap.
"""

import numpy as np

from gpuctl.core.ledger.arrays import Bools
from gpuctl.planner.fleet import Slot
from gpuctl.planner.simulation import Simulation

_DEPTH, _TRIES, _CARDS_A_STEP = 8, 3, 4


class Exchanges:
    """For emptying one node onto these rows. `moved` has every pod that it has moved."""

    def __init__(self, sim: Simulation, rows: Bools) -> None:
        self._sim, self._rows = sim, rows
        self.moved: list[str] = []

    def put(self, uid: str, depth: int = _DEPTH, but_row: int | None = None) -> bool:
        """As `Simulation.put`. The smaller pod always moves first, so the order can be followed."""
        sim, rows = self._sim, self._rows.copy()
        if but_row is not None:
            rows[but_row] = False
        if sim.put(uid, rows):
            self.moved.append(uid)
            return True
        # Only the first exchange has a second try, or the search would have no end.
        tries = _TRIES if depth == _DEPTH else min(depth, 1)
        for smaller, slot in self._candidates(uid, rows)[:tries] if tries else ():
            before = len(self.moved)
            with sim.ledger.trial() as trial:
                row = sim.ledger.table().rows[slot.node]
                if self.put(smaller, depth - 1, row) and sim.move_to(uid, slot):
                    trial.keep()
                    self.moved.append(uid)
                    return True
            del self.moved[before:]
        return False

    def _candidates(self, uid: str, rows: Bools) -> list[tuple[str, Slot]]:
        """Smaller pods whose leaving makes room: small ones first, that leave little unused."""
        sim, shape = self._sim, self._sim.fleet.request(uid).shape
        if len(shape.asks) != 1 or shape.asks[0].count != 1 or not shape.asks[0].memory_mib:
            return []
        wanted_mib, table, found = shape.asks[0].memory_mib, sim.ledger.table(), []
        for row in np.flatnonzero(rows).tolist():
            books = table.books[row]
            node = books.node
            if not (node and node.cards and shape.cards.accepts_model(node.cards[0].model)):
                continue
            sim.steps += 1 + len(node.cards) // _CARDS_A_STEP
            for position, card in enumerate(node.cards):
                use = books.use(card.uuid)
                lacking_mib = wanted_mib - (card.shareable_mib - use.memory_mib)
                for other, charge in use.charges.items():
                    if lacking_mib <= charge.memory_mib < wanted_mib and sim.may_move(other):
                        rank = 2 * charge.memory_mib - lacking_mib
                        found.append((rank, other, Slot(node.name, (position,))))
        return [(other, slot) for _, other, slot in sorted(found)[:_TRIES]]
