"""The same events through `serve`, and as a dump through `simulate`: both give one answer."""

import asyncio
import random
import time

import pytest

from tests.running import simulate
from tests.server.rig import BUDGETS, GPUNODES, GPUQUEUES, NODES, serving
from tests.testbed import auditor
from tests.virtual_time import on_virtual_time

ASKS = (
    *({"memory": f"{size}Gi"} for size in (3, 5, 7, 9, 12, 20)),
    *(
        {"compute": 30},
        {"compute": 60, "memory": "2Gi"},
        {},
        {"gpu": 2},
        {"gpu": 2, "memory": "8Gi"},
    ),
    *({"gpu": None, "memory": "4Gi"}, {"compute": 150}),  # invalid
)


def dump(rig):
    budgets = [
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"} | b for b in rig.all(BUDGETS)
    ]
    others = (raw for each in (NODES, GPUNODES, GPUQUEUES) for raw in rig.all(each))
    return [*others, *budgets, *rig.api.pods.values()]


def create(rig, rng, name):
    # The default policy learns from pods that have gone, which a dump does not show.
    written = {"annotations": {"gpuctl.io/policy": rng.choice(["binpack", "spread"])}}
    written |= {"namespace": rng.choice(["default", "red"]), "labels": {"app": rng.choice("xyz")}}
    return rig.create(name, priority=rng.randrange(4), **written, **rng.choice(ASKS))


@pytest.mark.parametrize("seed", range(8))
@on_virtual_time
async def test_they_agree_on_bookings_refusals_invalid_requests_and_victims(seed):
    rng = random.Random(seed)
    async with serving(a=(2,), b=(3, 24000)) as rig:
        rig.state.epoch_s = time.time()
        rig.add_budget("x", {"app": "x"}, rng.randrange(2))
        if seed % 2:
            rig.add_queue("red", {"guaranteed": 0, "limit": 2})
        for number in range(30):
            if rig.api.pods and rng.random() < 0.25:
                other = rng.choice(sorted(rig.api.pods))
                rng.choice([rig.delete, lambda n: rig.change(n, status={"phase": "Failed"})])(other)
            pod = create(rig, rng, name := f"p{number}")
            plain, evicting = (simulate(*f, objects=dump(rig)) for f in ((), ["--preempt"]))
            offline, preempting = (
                next(each for each in report["pods"] if each["name"] == name)
                for report in (plain, evicting)
            )
            verdict = rig.filter(pod)
            if verdict.nodes:
                assert await rig.bind(pod, verdict.nodes[0]) is None
                rig.change(name, status={"startTime": f"2020-01-{number + 1:02}T00:00:00Z"})
                assert auditor.ledger_books(plain["pods"]) == auditor.books(rig.api.pods.values())
                continue
            assert verdict.outcome in (offline["code"], offline["state"]), offline
            await asyncio.sleep(1)
            victims, rig.api.evicted[:] = list(rig.api.evicted), []
            assert sorted(victims) == sorted(k.split("/")[1] for k in preempting.get("victims", ()))
            rig.delete(name, *victims)
