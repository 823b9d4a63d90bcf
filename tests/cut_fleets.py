"""Fleets whose best cost is known, because their pods were cut from whole cards."""

import random

from tests import fleets
from tests.testbed import specs

# By type: cards, their model and MiB, CPUs, and the price. The model's cheapest type comes first.
TYPES = {
    "h8": (8, "NVIDIA H100 80GB HBM3", 81920, 96, 40.0),
    "h2": (2, "NVIDIA H100 80GB HBM3", 81920, 24, 11.0),
    "a4": (4, "NVIDIA A100-SXM4-40GB", 40960, 24, 10.0),
    "l4": (4, "NVIDIA L4", 20480, 12, 5.0),
    "l1": (1, "NVIDIA L4", 20480, 3, 1.5),
}
BEST_TYPES = ("h8", "a4", "l4")
"""A MiB costs the same on these, and more on the others. So no fleet beats one of them, full."""


def prices(path):
    path.write_text("type,hourly\n" + "".join(f"{n},{each[4]}\n" for n, each in TYPES.items()))
    return path


def machine(name, kind):
    count, model, size_mib, cpus, _ = TYPES[kind]
    cards = specs.devices(name, count, size_mib, model)
    node = specs.node(name, cards, cpu=str(cpus), labels={fleets.TYPE: kind})
    return [node, specs.gpunode(name, cards)]


def _cut(rng, size_mib, sizes):
    while True:
        pieces, left = [], size_mib
        while fitting := [each for each in sizes if each <= left]:
            pieces.append(left if left in sizes and rng.random() < 0.5 else rng.choice(fitting))
            left -= pieces[-1]
        if not left:
            return pieces


def cut(seed, pods, sizes, *, cpu_binds=False, by_model=False):
    """Waiting pods and one empty node of each type, and the best cost.

    With `cpu_binds`, each node's pods take all its CPUs too. `by_model` ties each to its model.
    """
    rng, made, hourly = random.Random(seed), [], 0
    sizes = [5120, 10240, *(rng.sample(range(2560, 40960, 512), sizes - 2))]
    while True:
        count, model, size_mib, cpus, price = TYPES[rng.choice(BEST_TYPES)]
        pieces = [each for _ in range(count) for each in _cut(rng, size_mib, sizes)]
        if len(made) + len(pieces) > pods:
            break
        hourly += price
        halves = [1] * len(pieces) if cpu_binds else [0] * len(pieces)
        for _ in range(2 * cpus - len(pieces) if cpu_binds else 0):
            halves[rng.randrange(len(pieces))] += 1
        annotations = {"gpuctl.io/model": model} if by_model else {}
        made += [
            (mib, max(500 * n, 100), annotations) for mib, n in zip(pieces, halves, strict=True)
        ]
    rng.shuffle(made)
    objects = [each for kind in TYPES for each in machine(f"{kind}-0", kind)]
    for n, (mib, milli, annotations) in enumerate(made):
        objects.append(
            specs.pod(f"p{n}", memory=f"{mib}Mi", cpu=f"{milli}m", annotations=annotations)
        )
    return objects, hourly


def all_different(seed, nodes):
    """As `cut`, but each card is cut at random, so that hardly two pods are alike."""
    rng, sizes_mib, hourly = random.Random(seed), [], 0
    for n in range(nodes):
        count, _, size_mib, _, price = TYPES[BEST_TYPES[n % len(BEST_TYPES)]]
        hourly += price
        for _ in range(count):
            cuts = sorted(rng.sample(range(1000, size_mib - 1000), rng.randint(1, 3)))
            sizes_mib += [b - a for a, b in zip([0, *cuts], [*cuts, size_mib], strict=True)]
    rng.shuffle(sizes_mib)
    objects = [each for kind in TYPES for each in machine(f"{kind}-0", kind)]
    pods = [specs.pod(f"p{n}", memory=f"{mib}Mi", cpu="100m") for n, mib in enumerate(sizes_mib)]
    return [*objects, *pods], hourly


def scattered(seed, nodes, full_nodes, sizes=12):
    """So many nodes' worth of pods, each bound to a random card that has room for it."""
    rng, (count, _, size_mib, _, price) = random.Random(seed), TYPES["h8"]
    sizes = [10240, *rng.sample(range(4096, 45056, 2048), sizes - 1)]
    pieces = [each for _ in range(full_nodes * count) for each in _cut(rng, size_mib, sizes)]
    objects = [each for n in range(nodes) for each in machine(f"n{n}", "h8")]
    free_mib = [size_mib] * (nodes * count)
    for n, mib in enumerate(sorted(pieces, reverse=True)):
        while free_mib[card := rng.randrange(len(free_mib))] < mib:
            pass
        free_mib[card] -= mib
        pod = fleets.owned(specs.pod(f"p{n}", memory=f"{mib}Mi", cpu="1"))
        objects.append(fleets.bind(pod, f"n{card // count}", card % count))
    return objects, full_nodes * price
