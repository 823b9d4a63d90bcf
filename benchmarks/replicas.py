"""What keeping replicas apart costs in packing: ``python -m benchmarks.replicas``.

Deployments of one to eight replicas, each a share of a card, ask for 130% of 40 nodes of 4 cards.
"""

import random

from tabulate import tabulate

from tests.running import simulate
from tests.testbed import specs

NODES, CARDS, SEEDS = 40, 4, 10


def cluster(seed, annotations):
    rng, left, names = random.Random(seed), 130 * NODES * CARDS, iter(range(10**6))
    for name in (f"n{number}" for number in range(NODES)):
        cards = specs.devices(name, CARDS)
        yield from (specs.node(name, cards), specs.gpunode(name, cards))
    while left > 0:
        compute, replicas, name = rng.randrange(10, 65, 5), rng.randint(1, 8), f"d{next(names)}"
        template = specs.pod("", compute=compute, annotations=annotations)
        spec = {"replicas": replicas, "template": template}
        yield {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": name},
            "spec": spec,
        }
        left -= compute * replicas


def measure(seed, annotations):
    """The part of the cards that is booked, and of the placed services, those on a single card."""
    report, cards, replicas = simulate(objects=list(cluster(seed, annotations))), {}, {}
    for pod in (each for each in report["pods"] if each["devices"]):
        name = pod["name"].partition("-")[0]
        cards.setdefault(name, set()).add(pod["devices"][0]["uuid"])
        replicas[name] = replicas.get(name, 0) + 1
    several = [name for name, count in replicas.items() if count > 1]
    exposed = sum(len(cards[name]) == 1 for name in several) / len(several)
    return report["summary"]["bookedGpus"] / (NODES * CARDS), exposed


if __name__ == "__main__":
    rows = []
    for name, written in {
        "apart": {},
        "switched off": {"gpuctl.io/replicas-apart": "false"},
    }.items():
        columns = zip(*(measure(seed, written) for seed in range(SEEDS)), strict=True)
        rows.append([name, *(f"{sum(each) / SEEDS:.1%}" for each in columns)])
    print(tabulate(rows, ["Replicas", "Cards booked", "Services on one card"], tablefmt="rst"))
