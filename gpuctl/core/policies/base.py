"""What a placement policy sees, and what it answers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpuctl.core import table as fields
from gpuctl.core.request import Request
from gpuctl.core.table import Floats, Ints

if TYPE_CHECKING:
    from gpuctl.core.ledger import Ledger
    from gpuctl.core.request import Ask, Shape
    from gpuctl.core.screen import Rows


class Offer:
    """Some nodes as they are now, and what a pod would take there. Do not change the arrays.

    Card arrays are indexed ``[node, card]`` and host arrays ``[node]``. A card that is missing or
    out of service has nothing free.
    """

    __slots__ = ("ask", "rows", "shape", "wanted_memory_mib")

    def __init__(self, rows: "Rows", shape: "Shape", ask: "Ask | None", wanted_mib: Ints) -> None:
        self.rows = rows
        self.shape = shape
        self.ask = ask  # the container being priced; None for a pod that needs no GPU
        self.wanted_memory_mib = wanted_mib  # of each card

    @property
    def wanted_compute(self) -> int:
        return self.ask.compute if self.ask else 0

    @property
    def memory_mib(self) -> Ints:
        return self.rows.cards[:, fields.MEMORY_MIB]

    @property
    def free_memory_mib(self) -> Ints:
        return self.rows.cards[:, fields.FREE_MIB]

    @property
    def free_compute(self) -> Ints:
        return self.rows.cards[:, fields.FREE_COMPUTE]

    @property
    def tenants(self) -> Ints:
        return self.rows.cards[:, fields.TENANTS]

    @property
    def free_cpu_milli(self) -> Ints:
        return self.rows.hosts[:, fields.FREE_CPU]

    @property
    def free_host_memory_bytes(self) -> Ints:
        return self.rows.hosts[:, fields.FREE_BYTES]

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
    epoch = 0

    def card_costs(self, offer: Offer) -> Floats:
        """The price of taking the ask from each card, ``[node, card]``."""
        return np.zeros(offer.memory_mib.shape)

    def node_costs(self, offer: Offer) -> Floats:
        """The price of putting the pod on each node, ``[node]``."""
        return np.zeros(len(offer.memory_mib))

    def observe(self, ledger: "Ledger", request: Request) -> None:
        """Learn from a pod. Called once for each pod, bound or waiting, before it is placed."""

    def foresee(self, requests: Sequence[Request]) -> None:
        """Told every waiting pod in advance, by `simulate` only. An online policy ignores it."""
