"""Room that evictions have made stays its workload's when `serve` fails while the victims stop."""

import asyncio

import pytest

from tests.simulation.test_failed_bindings import lodge_a_guest, wanted
from tests.simulation.test_fair_shares import counts
from tests.simulation.test_guarantees import CARD, job, pods
from tests.simulation.test_idle_and_rollouts import RECLAIM
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time

pytestmark = [
    pytest.mark.parametrize("how", ["crash", "fail_over"]),
    # The victims take 30 s, and the successor 15 s.
    pytest.mark.parametrize("after_s", [0.1, 10, 28, 29.9]),
    pytest.mark.parametrize(("size", "direct"), [(1, False), (1, True), (2, "some")]),
]


async def fail_while_they_stop(world, how, after_s, victims=2):
    while len(world.evicted) < victims:
        await asyncio.sleep(0.05)
    await world.wait(after_s)
    getattr(world, how)(15)


@on_virtual_time
async def test_guests_do_not_come_back(size, direct, after_s, how):
    async with staged(has_standby=how == "fail_over", a=2) as world:
        await lodge_a_guest(world, size, direct)
        await world.wait(580)
        await fail_while_they_stop(world, how, after_s, victims=1)
        await world.wait(700)
        assert (counts(world, "wanted"), len(world.evicted)) == ([size], 1)


@pytest.mark.parametrize("add", ["add_deployment", "add_stateful_set"])
@on_virtual_time
async def test_the_replacements_of_idle_pods_do_not_come_back(add, size, direct, after_s, how):
    async with staged(has_standby=how == "fail_over", a=2) as world:
        world.add_queue("hub", 2, idle=RECLAIM)
        terms = {"replicas": 2, "surge": 0, "idle_after_s": 0, "direct": True}
        getattr(world, add)(name="idle", namespace="hub", ask=CARD, **terms)
        await world.wait(700)
        wanted(world, "default", size, direct=direct)
        await fail_while_they_stop(world, how, after_s)
        await world.wait(500)
        assert (counts(world, "wanted"), len(world.evicted)) == ([size], 2)
        assert not [pod for pod in world.api.pods.values() if "hub" in room_of(pod)]


def room_of(pod):
    return pod["metadata"]["annotations"].get("gpuctl.io/room", "")


@pytest.mark.parametrize("had_waited", [True, False])
@on_virtual_time
async def test_only_a_higher_priority_that_came_later_gets_it(
    had_waited, size, direct, after_s, how
):
    async with staged(has_standby=how == "fail_over", a=2) as world:
        job(world, "low", "default", 2, priority=-1)
        await world.wait(10)
        if had_waited:
            pods(world, "polite", "default", priority=9, never=True, direct=True)
            await world.wait(10)
        wanted(world, "default", size, direct=direct)
        await fail_while_they_stop(world, how, after_s)
        await world.wait(2)
        was_bound = bool(world.api.pods["wanted-0"]["spec"].get("nodeName"))
        if not had_waited:
            pods(world, "polite", "default", priority=9, never=True, direct=True)
        await world.wait(120)
        expected = [size, 0] if had_waited or was_bound else [0, 1]
        assert counts(world, "wanted", "polite") == expected and len(world.evicted) == 2
