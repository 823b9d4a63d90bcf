"""The gate of a long backlog: who gets it, and that everybody loses it in the end."""

import asyncio
import random

import pytest

from gpuctl.config.serve import ServeSettings
from gpuctl.server.webhook.review import Admission
from gpuctl.server.webhook.steps import Webhook
from tests.server.crowd import crowded
from tests.server.rig import serving
from tests.testbed import specs
from tests.virtual_time import on_virtual_time

GATE, OTHER = {"name": "gpuctl.io/backlog"}, {"name": "example.com/wait"}
# https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/registry/core/pod/strategy.go
_GATED = {"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}
SWEEP_S = 300  # how often kube-scheduler retries by itself
TWO = ServeSettings(gate_after_pods=2)


async def admit(rig, name, memory="9Gi", **written):
    """Create a pod through the webhook of a replica that has just started."""
    pod = specs.pod(name, memory=memory, **written)
    review = Admission("u", pod, pod["metadata"]["namespace"])
    await Webhook(rig.settings, rig.api, rig.state).steps()["/admit"](review)
    if pod["spec"].get("schedulingGates"):
        pod["status"] = {"conditions": [_GATED]}
    rig.api.create_pod(pod)
    return GATE in pod["spec"].get("schedulingGates", ())


def gated(rig):
    return [n for n, raw in rig.api.pods.items() if GATE in raw["spec"].get("schedulingGates", ())]


async def fill(rig, **written):
    """The only card has a tenant, and two pods wait for it where kube-scheduler sees them."""
    await rig.run("tenant", memory="9Gi", **written)
    assert [await admit(rig, f"head-{n}", "12Gi", priority=5) for n in range(2)] == [False] * 2


@pytest.mark.parametrize(
    ("written", "is_gated"),
    [
        ({}, True),
        ({"priority": 5, "preemptionPolicy": "Never"}, True),
        ({"schedulingGates": [GATE]}, True),
        ({"memory": "1Gi"}, False),
        ({"memory": "1Gi", "schedulingGates": [GATE]}, False),
        ({"priority": 5}, False),
        ({"priority": 6, "preemptionPolicy": "Never"}, False),
        ({"schedulingGates": [GATE, OTHER]}, False),
        (specs.member("job", 2), False),
        ({"namespace": "another-tenant"}, False),
    ],
    ids=str,
)
@on_virtual_time
async def test_only_a_pod_that_nothing_can_help_is_gated_and_only_behind_others(written, is_gated):
    async with serving(TWO, a=(1,)) as rig:
        await fill(rig)
        assert await admit(rig, "new", **written) == is_gated


@on_virtual_time
async def test_a_pod_whose_only_victim_has_a_budget_is_gated_until_that_allows_it():
    async with serving(TWO, a=(1,)) as rig:
        await fill(rig, labels={"app": "kept"})
        rig.add_budget("kept", {"app": "kept"}, 0)
        assert await admit(rig, "new", priority=5)
        await asyncio.sleep(10)
        rig.add_budget("kept", {"app": "kept"}, 1)
        await asyncio.sleep(10)
        assert gated(rig) == []


@on_virtual_time
async def test_a_gated_pod_is_told_why_once_and_then_costs_nothing():
    async with serving(TWO, a=(1,)) as rig:
        await fill(rig, priority=9)
        for number in range(50):
            await admit(rig, f"p{number}")
        await asyncio.sleep(3 * SWEEP_S)
        assert (len(gated(rig)), rig.api.events("p7")) == (50, ["Gated"])
        assert rig.writes() == 1 + 50  # the tenant's Binding, and the events
        assert "9216 MiB" in rig.api.all_events[0]["message"]
        assert set(rig.metrics.reasons.values()) == {"gpu-memory"}


@on_virtual_time
async def test_room_for_one_lifts_the_gate_of_the_most_urgent_that_fits():
    async with serving(TWO, a=(1,)) as rig:
        await rig.run("leaving", memory="5Gi", priority=9)
        await fill(rig, priority=9)
        await rig.run("small", memory="100Mi")
        for name, memory, priority in (("a", "4Gi", 1), ("b", "9Gi", 3), ("c", "4Gi", 2)):
            assert await admit(rig, name, memory, priority=priority)
        await asyncio.sleep(1)
        rig.delete("leaving")
        await asyncio.sleep(1)
        assert await rig.schedule("c") == "a"
        await asyncio.sleep(2 * SWEEP_S)
        assert gated(rig) == ["a", "b"]


@on_virtual_time
async def test_room_that_came_while_a_pod_was_admitted_or_nobody_was_active_is_not_missed():
    async with serving(TWO, a=(1,)) as rig:
        await fill(rig, priority=9)
        rig.why_not = "a standby"
        assert [await admit(rig, name) for name in "ab"] == [True, True]
        rig.delete("tenant")
        await asyncio.sleep(60)
        assert gated(rig) == ["a", "b"]
        rig.why_not = None
        while len(gated(rig)) == 2:
            await asyncio.sleep(0.1)
        assert await rig.schedule("a") == "a"
        await asyncio.sleep(60)
        assert gated(rig) == ["b"]


@on_virtual_time
async def test_gates_are_lifted_in_order_as_the_backlog_shrinks_and_all_once_switched_off():
    async with serving(TWO, a=(1,)) as rig:
        await fill(rig, priority=9)
        for name, priority in (("a", 0), ("b", 1), ("c", 1), ("d", 0)):
            await admit(rig, name, priority=priority)
        rig.delete("head-0")
        await asyncio.sleep(10)
        assert gated(rig) == ["a", "c", "d"]
        rig.settings = ServeSettings(gate_after_pods=0)
        await rig.start()
        await asyncio.sleep(10)
        assert (gated(rig), await admit(rig, "e")) == ([], False)


@on_virtual_time
async def test_anothers_gate_stays_and_a_write_that_fails_is_tried_again():
    async with serving(TWO, a=(1,)) as rig:
        await fill(rig, priority=9)
        rig.api.fail("PATCH", "/pods/both", 500, times=3)
        rig.create("both", memory="9Gi", schedulingGates=[GATE, OTHER])
        await asyncio.sleep(10)
        assert rig.api.pods["both"]["spec"]["schedulingGates"] == [OTHER]


@on_virtual_time
async def test_a_gated_pod_is_found_once_the_pod_that_it_must_be_near_has_come():
    near = {
        "labelSelector": {"matchLabels": {"app": "db"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [near]}}
    async with serving(TWO, a=(1,)) as rig:
        await fill(rig, priority=9)
        assert await admit(rig, "client", affinity=affinity)
        rig.delete("tenant")
        await asyncio.sleep(10)
        assert gated(rig) == ["client"]
        rig.create("db", specs.container(gpu=None), labels={"app": "db"}, nodeName="a")
        await asyncio.sleep(SWEEP_S)
        assert gated(rig) == []


@on_virtual_time
async def test_a_gated_pod_takes_its_guarantee_back():
    async with crowded(TWO, a=(1,)) as (rig, crowd):
        rig.add_queue("red", {"guaranteed": 1})
        rig.add_queue("blue", {"guaranteed": 0})
        await fill(rig, priority=9, namespace="blue")
        rig.create("owner", namespace="red", schedulingGates=[GATE])
        await asyncio.sleep(60)
        assert list(crowd.bound()) == ["owner"]


@on_virtual_time
async def test_a_pod_for_which_cards_are_kept_is_let_through_to_them():
    """As the replacement of a moved pod is, to which the kept cards looked taken at admission."""
    async with serving(TWO, a=(1,)) as rig:
        await fill(rig, priority=9)
        assert await admit(rig, "moved")
        await asyncio.sleep(1)
        rig.delete("tenant")
        await asyncio.sleep(1)
        assert rig.assumed() == {"moved": "nominated"}
        assert await rig.schedule("moved") == "a"
        assert gated(rig) == []


@pytest.mark.parametrize("seed", range(4))
@on_virtual_time
async def test_every_pod_runs_in_the_end_and_few_are_ever_ungated_and_waiting(seed):
    draw, most_gated = random.Random(seed), 0
    async with crowded(TWO, a=(2,), b=(1,)) as (rig, crowd):
        for number in range(40):
            crowd.lifetimes_s[name := f"p{number}"] = draw.randrange(5, 30)
            memory, priority = f"{draw.randrange(3, 14)}Gi", draw.randrange(2)
            await admit(rig, name, memory, priority=priority, preemptionPolicy="Never")
            await asyncio.sleep(draw.uniform(0.5, 1))
            if number == 20:
                await crowd.crash()
        while len(crowd.finished) < 40:
            assert asyncio.get_running_loop().time() < SWEEP_S
            most_gated = max(most_gated, len(gated(rig)))
            assert len(rig.api.pods) - len(crowd.bound()) - len(gated(rig)) <= 10
            await asyncio.sleep(1)
        assert (most_gated > 10, rig.overbooked()) == (True, [])
