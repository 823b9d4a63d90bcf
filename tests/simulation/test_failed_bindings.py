"""Room that evictions have made stays its workload's when a Binding fails."""

import pytest

from gpuctl.scheduling.misses import MOST_WASTED
from tests.simulation.test_fair_shares import counts
from tests.simulation.test_guarantees import CARD, job, pods
from tests.simulation.test_idle_and_rollouts import RECLAIM
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time

pytestmark = [
    pytest.mark.parametrize("how", [403, 429, 500]),
    pytest.mark.parametrize("direct", [False, True]),
    pytest.mark.parametrize("size", [1, 2]),
]


def wanted(world, namespace, size, **terms):
    """One pod, or a group, that needs both cards."""
    terms |= {"ask": CARD, "minimum": 2} if size == 2 else {"ask": {"gpu": 2}}
    world.add_stateful_set(name="wanted", namespace=namespace, replicas=size, **terms)


async def lodge_a_guest(world, size, direct):
    """On the card that is kept for `wanted`, whose other card falls free 590 s later."""
    job(world, "long", "default", 1, runs_s=1000)
    await world.wait(10)
    wanted(world, "default", size, direct=direct)
    await world.wait(400)
    pods(world, "guest", "default", guest=True, direct=True)


@on_virtual_time
async def test_guests_do_not_come_back(size, direct, how):
    async with staged(a=2) as world:
        await lodge_a_guest(world, size, direct)
        await world.wait(100)
        assert counts(world, "guest") == [1]
        world.fail("POST", "/binding", how, 2)
        await world.wait(700)
        assert (counts(world, "wanted"), len(world.evicted)) == ([size], 1)


@on_virtual_time
async def test_kept_cards_are_not_lost_to_a_small_pod_whose_turn_comes_first(size, direct, how):
    async with staged(a=2) as world:
        for team in ("red", "blue"):
            world.add_queue(team)
        job(world, "long", "red", 1, runs_s=1000)
        await world.wait(10)
        wanted(world, "red", size, direct=direct)
        await world.wait(900)
        pods(world, "small", "blue", direct=True)
        world.fail("POST", "/wanted-0/binding", how, 2)
        await world.wait(200)
        assert counts(world, "wanted", "small") == [size, 0]


@on_virtual_time
async def test_the_replacements_of_idle_pods_do_not_come_back(size, direct, how):
    async with staged(a=2) as world:
        world.add_queue("hub", 2, idle=RECLAIM)
        world.add_queue("red")
        job(world, "past", "red", 2, runs_s=3000)
        await world.wait(3100)
        pods(world, "idle", "hub", 2, idle_after_s=0, direct=True)
        await world.wait(700)
        world.fail("POST", "/binding", how, 2)
        wanted(world, "red", size, direct=direct)
        await world.wait(120)
        assert (counts(world, "wanted"), len(world.evicted)) == ([size], 2)


@on_virtual_time
async def test_a_pod_that_could_not_have_made_the_room_does_not_get_it(size, direct, how):
    async with staged(a=2) as world:
        pods(world, "low", "default", 2, priority=-1)
        await world.wait(10)
        pods(world, "polite", "default", priority=9, never=True, direct=True)
        await world.wait(10)
        world.fail("POST", "/binding", how, 2)
        wanted(world, "default", size, direct=direct)
        await world.wait(120)
        assert (counts(world, "wanted", "polite"), len(world.evicted)) == ([size, 0], 2)


@on_virtual_time
async def test_one_that_can_never_be_bound_stops_evicting_and_holds_nothing(size, direct, how):
    async with staged(a=2) as world:
        pods(world, "low", "default", 2, priority=-1)
        await world.wait(10)
        for number in range(size):
            world.fail("POST", f"/wanted-{number}/binding", how, 10**9)
        wanted(world, "default", size, direct=direct)
        await world.wait(3600)
        assert (counts(world, "low"), len(world.evicted)) == ([2], 2 * MOST_WASTED)
        # Its evictions were in vain and its wait has no end, which no scheduler could help.
        world.oracle.violations[:] = [v for v in world.oracle.violations if v[0] not in "46"]
