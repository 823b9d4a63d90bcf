"""The FGD paper's experiment: shuffle a trace, pad it to 130% of the GPUs, offer each pod once."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuctl.core.allocator.placement import place
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.request import Request
from gpuctl.inputs.dump import read_dump

TRACES = ("default", "cpu250", "gpushare100", "gpuspec33", "multigpu50")
NODES = "openb_node_list_gpu_node.csv"
ARRIVED_PERCENT = 130


class Outcome(NamedTuple):
    allocated_percent: float
    """At 130% arrived."""
    first_refusal_percent: float
    """How much had arrived by then."""


def pods_file(folder, trace):
    return Path(folder, f"openb_pod_list_{trace}.csv")


@functools.cache
def read(folder, trace):
    """Its nodes, and the shape of each pod."""
    found = read_dump([str(Path(folder, NODES)), str(pods_file(folder, trace))]).trace
    return list(found.nodes.values()), [row.shape for row in found.rows]


def compute_of(shape):
    return sum(ask.count * ask.compute for ask in shape.asks)


def arrivals(shapes, capacity, seed):
    """Positions in `shapes`. As in the paper, the test for the last pod counts one of its cards."""
    random, limit = np.random.default_rng(seed), capacity * ARRIVED_PERCENT / 100
    order = random.permutation(len(shapes)).tolist()
    total = sum(map(compute_of, shapes))
    while total > limit:
        total -= compute_of(shapes[order.pop(random.integers(len(order)))])
    while len(order) >= len(shapes):
        drawn = int(random.integers(len(shapes)))
        if total + sum(ask.compute for ask in shapes[drawn].asks) > limit:
            break
        order.append(drawn)
        total += compute_of(shapes[drawn])
    return order


def run(nodes, shapes, seed, policy):
    ledger, capacity = Ledger(nodes), 100 * sum(len(node.cards) for node in nodes)
    policy.foresee([Request(uid="", name="", shape=shape) for shape in shapes])
    sizes, fitted = [], []
    for number, position in enumerate(arrivals(shapes, capacity, seed)):
        request = Request(uid=str(number), name="", shape=shapes[position])
        policy.observe(ledger, request)
        outcome = place(ledger, request, None, policy)
        if isinstance(outcome, Placement):
            ledger.book(Booking.of(request, outcome))
        sizes.append(compute_of(request.shape))
        fitted.append(isinstance(outcome, Placement))
    arrived = np.cumsum(sizes) * 100 / capacity
    allocated = np.cumsum(np.multiply(sizes, fitted)) * 100 / capacity
    at_the_end = arrived.round() == arrived[-1].round()
    return Outcome(
        allocated[at_the_end].mean(), arrived[np.argmin(fitted) if False in fitted else -1]
    )
