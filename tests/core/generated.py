"""Generated clusters and pods, for what the published traces leave out."""

import heapq

import numpy as np

from gpuctl.core.allocator.placement import place
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.inventory import Card, Node
from gpuctl.core.model.request import Ask, HostNeeds, Request, Shape

GIB = 2**30


def node(name, cards, memory_mib, cpus):
    made = tuple(
        Card(uuid=f"{name}-{index}", index=index, model=f"{memory_mib} MiB", memory_mib=memory_mib)
        for index in range(cards)
    )
    return Node(name=name, cards=made, cpu_milli=cpus * 1000, memory_bytes=cpus * 6 * GIB)


def _host(cpus):
    return HostNeeds(int(cpus * 1000), int(cpus * 3 * GIB))


def _until(shapes, chances, size_of, total, random):
    drawn, chances = [], np.divide(chances, sum(chances))
    while total > 0:
        drawn.append(shapes[random.choice(len(shapes), p=chances)])
        total -= size_of(drawn[-1])
    return drawn


def percent_of(shape):
    return sum(ask.count * ask.compute for ask in shape.asks)


def mib_of(shape):
    return sum(ask.count * ask.memory_mib for ask in shape.asks)


def shares_and_cards(seed, nodes=60, load=1.3):
    """Shares by compute, whole cards and pods without a GPU, on nodes rich and poor in CPU."""
    random = np.random.default_rng(seed)
    kinds = [(8, 32768, 96), (2, 16384, 64), (8, 32768, 64), (4, 16384, 32)]
    hosts = [node(f"n{n}", *kinds[n % len(kinds)]) for n in range(nodes)]
    percents = [*random.choice(np.arange(10, 90), 8, replace=False).tolist(), 100, 100, 100]
    shapes = [
        Shape(
            asks=(Ask(compute=p, memory_percent=p),),
            host=_host(round(p / 100 * random.uniform(2, 16), 1)),
        )
        for p in percents
    ]
    shapes += [Shape(asks=(Ask(count=n),), host=_host(6 * n)) for n in (2, 4)] + [
        Shape(host=_host(8))
    ]
    chances = [*random.uniform(0.2, 1, len(percents)), 0.15, 0.08, 0.5]
    capacity = 100 * sum(len(each.cards) for each in hosts)
    return hosts, _until(shapes, chances, percent_of, load * capacity, random)


def memory_only(seed, nodes=60, load=1.3):
    """Shares by memory alone, on cards of four sizes."""
    random = np.random.default_rng(seed)
    kinds = [(4, 14972, 64), (4, 22488, 64), (8, 45458, 128), (8, 81100, 192)]
    hosts = [node(f"n{n}", *kinds[n % len(kinds)]) for n in range(nodes)]
    sizes = random.choice(
        [2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 30, 40, 48, 60], 8, replace=False
    )
    shapes = [Shape(asks=(Ask(memory_mib=int(s) * 1024, compute=0),), host=_host(1)) for s in sizes]
    capacity = sum(card.memory_mib for each in hosts for card in each.cards)
    return hosts, _until(
        shapes, random.uniform(0.2, 1, 8) / sizes**0.5, mib_of, load * capacity, random
    )


def _measure(nodes, shapes):
    """How to size a pod, and the cluster's capacity in that unit."""
    cards = [card for each in nodes for card in each.cards]
    if any(map(percent_of, shapes)):
        return percent_of, 100 * len(cards)
    return mib_of, sum(card.memory_mib for card in cards)


def _offer(ledger, policy, number, shape):
    request = Request(uid=str(number), name="", shape=shape)
    policy.observe(ledger, request)
    outcome = place(ledger, request, None, policy)
    if isinstance(outcome, Placement):
        ledger.book(Booking.of(request, outcome))
    return isinstance(outcome, Placement)


def fill(nodes, shapes, policy):
    """Percent allocated once every pod has been offered."""
    ledger, (size_of, capacity) = Ledger(nodes), _measure(nodes, shapes)
    placed = [size_of(shape) for n, shape in enumerate(shapes) if _offer(ledger, policy, n, shape)]
    return 100 * sum(placed) / capacity


def churn(nodes, shapes, policy, load=1.0):
    """Mean percent allocated while pods come and go. A pod that does not fit at once is lost."""
    ledger, (size_of, capacity) = Ledger(nodes), _measure(nodes, shapes)
    mean_life = load * capacity / np.mean([size_of(shape) for shape in shapes])
    lives = np.random.default_rng(len(shapes)).exponential(mean_life, len(shapes))
    endings, used, samples = [], 0, []
    for number, shape in enumerate(shapes):
        while endings and endings[0][0] <= number:
            _, gone, size = heapq.heappop(endings)
            ledger.release(str(gone))
            used -= size
        if _offer(ledger, policy, number, shape):
            heapq.heappush(endings, (number + lives[number], number, size_of(shape)))
            used += size_of(shape)
        samples.append(used)
    return 100 * np.mean(samples[len(samples) // 3 :]) / capacity
