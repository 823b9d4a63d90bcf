"""Fleets that are hard to plan: five types, eight queues, groups, and hardly two pods alike."""

import random

from tests import cut_fleets, fleets
from tests.testbed import specs

QUEUES = 8


def varied(seed, nodes):
    """Cards are about 60% full, a tenth of the pods wait, and a few must stay."""
    rng, objects, pods = random.Random(seed), [], []
    objects += [specs.gpuqueue(f"team{n}", {"guaranteed": nodes // 4}) for n in range(QUEUES)]

    def share(mib):
        number = len(pods)
        app = f"app{number // 3}"
        pod = specs.pod(
            f"{app}-{number}",
            namespace=f"team{number // 3 % QUEUES}",
            labels={"app": app},
            memory=f"{mib}Mi",
            cpu=f"{rng.randint(100, 700)}m",
        )
        trait = rng.random()
        if trait < 0.01:
            pod["spec"]["volumes"] = [{"name": "v", "emptyDir": {}}]
        pods.append(fleets.owned(pod, "Job" if trait > 0.99 else "ReplicaSet", app))
        return pod

    for n in range(nodes):
        kind = list(cut_fleets.TYPES)[n % len(cut_fleets.TYPES)]
        node, gpunode = cut_fleets.machine(f"n{n}", kind)
        node["metadata"]["labels"][fleets.ZONE] = "abc"[n % 3]
        objects += [node, gpunode]
        cards, _, size_mib, *_ = cut_fleets.TYPES[kind]
        for card in range(cards):
            free_mib = int(size_mib * rng.uniform(0.4, 1))
            for _ in range(4):
                if (mib := rng.randint(1000, size_mib // 2)) <= free_mib:
                    free_mib -= mib
                    fleets.bind(share(mib), f"n{n}", card)
    for _ in range(len(pods) // 10):
        share(rng.randint(1000, 40000))
    for group in range(nodes // 10):
        size, marks = rng.randint(2, 6), {"namespace": f"team{group % QUEUES}"}
        pods += [
            specs.pod(
                f"g{group}-{n}",
                memory=f"{rng.randint(4000, 30000)}Mi",
                **marks | specs.member(f"g{group}", size),
            )
            for n in range(size)
        ]
    return [*objects, *pods]
