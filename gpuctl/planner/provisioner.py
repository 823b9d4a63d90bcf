"""Which node to add for a pod that fits none of those that are there."""

import math
from collections.abc import Callable, Hashable

from gpuctl.core.allocator.stranded import booked_share
from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.request import Request
from gpuctl.planner.fleet import Offering
from gpuctl.planner.simulation import Simulation
from gpuctl.scheduling.pinned import place_on


class Provisioner:
    """Chooses the node to get for a pod that fits none."""

    def __init__(self, sim: Simulation) -> None:
        self._sim = sim
        self._holding: dict[Hashable, dict[Offering, int]] = {}

    def holding(self, uid: str) -> dict[Offering, int]:
        """The offerings whose empty node takes the pod, and about how many such pods each takes."""
        request = self._sim.fleet.request(uid)
        if (key := (request.shape, request.constraints)) not in self._holding:
            numbers = (
                (offering, _how_many(offering, request)) for offering in self._sim.fleet.offerings
            )
            self._holding[key] = {offering: number for offering, number in numbers if number}
        return self._holding[key]

    def cheapest_first(
        self, uid: str, pods_left: int, penalty: Callable[[Offering], float] = lambda _: 0
    ) -> list[Offering]:
        """The offerings that take the pod, by their price for each of the pods that are left.

        `penalty` breaks ties, and rules an offering out with infinity.
        """
        sim, holding = self._sim, self.holding(uid)

        def rank(offering: Offering) -> tuple[float, float, bool, float]:
            hourly = offering.price.hourly
            each = hourly / min(holding[offering], pods_left)
            return round(each, 9), penalty(offering), not sim.owns_spare(offering), hourly

        usable = (o for o in holding if sim.can_acquire(o) and penalty(o) < math.inf)
        if uid in sim.fleet.demand.standby:  # nothing is bought for it
            return sorted(filter(sim.owns_spare, usable), key=rank)
        return sorted(usable, key=rank)

    def provision(
        self,
        uid: str,
        pods_left: int,
        put: Callable[[str, Bools], bool],
        penalty: Callable[[Offering], float] = lambda _: 0,
    ) -> bool:
        """Add the first node of `cheapest_first` with which `put` finds the pod a place."""
        sim = self._sim
        for offering in self.cheapest_first(uid, pods_left, penalty):
            name = sim.acquire(offering)
            if put(uid, sim.open_rows()):
                return True
            sim.remove(name)
        return False


def _how_many(offering: Offering, request: Request) -> int:
    if (placement := place_on(offering.empty, request)) is None:
        return 0
    node, books, host = offering.node, offering.empty.copy(), request.shape.host
    books.add(Booking.of(request, placement))
    shares = [1 / max(node.max_pods - len(offering.empty.bookings), 1)]
    shares.append(host.cpu_milli / max(node.cpu_milli - offering.empty.cpu_milli, 1))
    shares.append(host.memory_bytes / max(node.memory_bytes - offering.empty.memory_bytes, 1))
    taken = [booked_share(card, books.use(card.uuid)) for card in node.cards if placement.grants]
    if taken:
        a_card = math.floor(1 / max(*taken, 1 / FULL_COMPUTE) + 1e-9)
        shares.append(1 / max(len(taken) // max(sum(map(bool, taken)), 1) * a_card, 1))
    return max(math.floor(1 / max(shares) + 1e-9), 1)
