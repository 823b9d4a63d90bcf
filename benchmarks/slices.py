"""MIG placement against first fit, as pods come and go: ``python -m benchmarks.slices``."""

import heapq

import numpy as np
from tabulate import tabulate

from gpuctl import Booking, Ledger, Placement, Request, make_policy, place
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.request import Ask, Shape
from gpuctl.hardware.machine import load_machine

CHANCES = {"1g.10gb": 0.4, "2g.20gb": 0.25, "3g.40gb": 0.2, "4g.40gb": 0.1, "7g.80gb": 0.05}
ARRIVALS, SEEDS = 5000, 5


def first_fit(ledger, request, profile):
    for node in ledger.nodes():
        for card in node.cards:
            for each in mig.open_places(profile, ledger.books(node.name).use(card.uuid).slices):
                return Placement(
                    node.name, (Grant("main", card.uuid, profile.memory_mib, 1, each),)
                )
    return None


def refused_percent(load, seed, ours):
    """Of the compute slices that were asked for. A pod that does not fit at once is lost."""
    nodes = [load_machine("8xh100-mig").node(name) for name in "ab"]
    ledger, policy, random = Ledger(nodes), make_policy(), np.random.default_rng(seed)
    profiles = {each.name: each for each in nodes[0].cards[0].mig.profiles}
    mean_size = sum(profiles[name].compute_slices * chance for name, chance in CHANCES.items())
    names = random.choice(list(CHANCES), ARRIVALS, p=list(CHANCES.values())).tolist()
    lives = random.exponential(load * 16 * 7 / mean_size, ARRIVALS)
    endings, refused = [], 0
    for now, name in enumerate(names):
        while endings and endings[0][0] <= now:
            ledger.release(heapq.heappop(endings)[1])
        request = Request(uid=str(now), name="", shape=Shape(asks=(Ask(mig=name, compute=0),)))
        policy.observe(ledger, request)
        outcome = (
            place(ledger, request, None, policy)
            if ours
            else first_fit(ledger, request, profiles[name])
        )
        if isinstance(outcome, Placement):
            ledger.book(Booking.of(request, outcome))
            heapq.heappush(endings, (now + lives[now], request.uid))
        else:
            refused += profiles[name].compute_slices
    return 100 * refused / sum(profiles[name].compute_slices for name in names)


if __name__ == "__main__":
    rows = []
    for load in (0.7, 0.85, 1.0):
        first, own = (
            np.mean([refused_percent(load, s, ours) for s in range(SEEDS)]) for ours in (0, 1)
        )
        rows.append([f"{load:.0%}", f"{first:.1f}", f"{own:.1f}", f"{own / first:.2f}"])
    print(tabulate(rows, ["Load", "First fit", "gpuctl", "Ratio"], "rst", disable_numparse=True))
