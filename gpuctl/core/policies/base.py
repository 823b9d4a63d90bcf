"""What a placement policy sees, and what it answers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.core.model.request import Request

if TYPE_CHECKING:
    from gpuctl.core.feasibility import AskFit, Rows
    from gpuctl.core.ledger.ledger import Ledger
    from gpuctl.core.model.request import Shape

_NONE: Bools = np.zeros((0, 0), np.bool_)


class Offer:
    """Some nodes as they are now, and what a pod would take there. Do not change the arrays.

    Card arrays are indexed ``[node, card]`` and host arrays ``[node]``. A card that is missing or
    out of service has nothing free.
    """

    __slots__ = ("_fit", "ask", "rows", "shape", "usable")

    def __init__(
        self, rows: "Rows", shape: "Shape", fit: "AskFit | None" = None, usable: Bools = _NONE
    ) -> None:
        self.rows, self.shape, self._fit = rows, shape, fit
        self.ask = fit.ask if fit else None  # the container being priced, if it needs a GPU
        self.usable = usable  # the cards where it fits

    @property
    def wanted_memory_mib(self) -> Ints:
        kinds = self.rows.kinds.T
        return self._fit.wanted_mib.take(kinds) if self._fit else np.zeros_like(kinds)

    @property
    def wanted_levels(self) -> Ints:
        """What the ask would take of each card, in levels, by ``[card, node]``. Internal."""
        assert self._fit is not None
        levels: Ints = self._fit.levels.take(self.rows.kinds)
        return levels

    @property
    def wanted_compute(self) -> int:
        return self.ask.compute if self.ask else 0

    @property
    def memory_mib(self) -> Ints:
        return self.rows.cards[:, fields.MEMORY_MIB]

    @property
    def free_memory_mib(self) -> Ints:
        return self.rows.free_mib.T

    @property
    def free_compute(self) -> Ints:
        return self.rows.cards[:, fields.FREE_COMPUTE]

    @property
    def tenants(self) -> Ints:
        return self.rows.cards[:, fields.TENANTS]

    @property
    def free_cpu_milli(self) -> Ints:
        return self.rows.host[fields.FREE_CPU, :]

    @property
    def free_host_memory_bytes(self) -> Ints:
        return self.rows.host[fields.FREE_BYTES, :]

    @property
    def free_percent(self) -> Floats:
        """Each card's room in whichever of memory and compute it has less of."""
        sized = self.memory_mib > 0
        memory = 100 * self.free_memory_mib / np.maximum(self.memory_mib, 1)
        return np.minimum(np.where(sized, memory, 100.0), self.free_compute)


class Policy:
    """Prices the places that fit; the cheapest wins. It cannot make a pod fit, or refuse one.

    A node's price is its `node_costs` plus the `card_costs` of the cheapest cards that fit. Prices
    are cached and asked for again only when a node changes, so each must depend on its own node
    alone. A policy that changes its mind adds one to `epoch`.
    """

    name: ClassVar[str]
    packs: ClassVar[bool] = True
    """Whether keeping NVLink groups and large MIG profiles whole outranks the price."""
    anonymous: ClassVar[bool] = False
    """Internal. Its prices follow from an offer's amounts alone, never from which node has them."""
    epoch = 0

    def card_costs(self, offer: Offer) -> Floats:
        """The price of taking the ask from each card, ``[node, card]``."""
        return np.zeros(offer.memory_mib.shape)

    def node_costs(self, offer: Offer) -> Floats:
        """The price of putting the pod on each node, ``[node]``."""
        return np.zeros(len(offer.memory_mib))

    def prices(self, offer: Offer) -> tuple[Floats, Floats]:
        """The prices of cards and of nodes. Override it if the two share their work."""
        return self.card_costs(offer) if offer.ask else np.zeros(0), self.node_costs(offer)

    def prepare(self) -> None:
        """Get ready for a decision. This is the moment to change `epoch`."""

    def observe(self, ledger: "Ledger", request: Request) -> None:
        """Learn from a pod. Called once for each pod, bound or waiting, before it is placed."""

    def foresee(self, requests: Sequence[Request]) -> None:
        """Learn of every waiting pod in advance, from `simulate` only."""
