"""Stories of pods that do not use their cards, and of rollouts with no room to spare."""

import pytest

from tests.server.rig import GPUNODES
from tests.simulation.test_fair_shares import counts
from tests.simulation.test_guarantees import CARD, job, pods, reason
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time

RECLAIM = {"afterSeconds": 600, "action": "Reclaim"}


def notebook(world, name, namespace="hub", **terms):
    world.add_stateful_set(name=name, namespace=namespace, ask=CARD, replicas=1, **terms)


@pytest.mark.parametrize(("after_s", "victim"), [(1700, "busy-0"), (1900, "idle-0")])
@on_virtual_time
async def test_after_half_an_hour_an_idle_pod_is_the_first_victim(after_s, victim):
    async with staged(a=2) as world:
        world.add_queue("red", 1)
        world.add_queue("hub")
        notebook(world, "idle", idle_after_s=0, priority=5, never=True)
        await world.wait(after_s)
        notebook(world, "busy")
        await world.wait(10)
        job(world, "owner", "red", 1)
        await world.wait(60)
        assert world.evicted == [victim]


@pytest.mark.parametrize("crashes", [False, True])
@on_virtual_time
async def test_an_idle_pod_gives_way_within_its_guarantee_and_its_replacement_waits(crashes):
    async with staged(a=1) as world:
        world.add_queue("hub", 1, idle=RECLAIM)
        notebook(world, "ann", idle_after_s=0)
        await world.wait(3600)
        assert (world.api.events("ann-0"), world.evicted) == (["Idle"], [])
        job(world, "train", "default", 1, runs_s=2000)
        await world.wait(100)
        if crashes:
            world.crash(1)
        await world.wait(1800)
        assert (list(world.ready()), world.evicted) == (["train-0"], ["ann-0"])
        assert "it replaces an idle pod" in reason(world, "ann-0")
        await world.wait(200)
        assert list(world.ready()) == ["ann-0"]


@on_virtual_time
async def test_idle_pods_do_not_take_turns_on_a_card_for_ever():
    async with staged(a=1) as world:
        world.add_queue("hub", idle=RECLAIM)
        for name in ("ann", "bob", "cat"):
            notebook(world, name, idle_after_s=0)
            await world.wait(1)
        await world.wait(7200)
        assert (world.evicted, list(world.ready())) == (["ann-0", "bob-0"], ["cat-0"])


@on_virtual_time
async def test_it_goes_a_minute_after_its_warning_and_no_sooner():
    async with staged(a=1) as world:
        world.add_queue("hub", 1, idle=RECLAIM)
        notebook(world, "ann", idle_after_s=0)
        await world.wait(10)
        job(world, "train", "default", 1)
        await world.wait(645)
        assert (world.api.events("ann-0"), world.evicted) == (["Idle"], [])
        await world.wait(15)
        assert world.evicted == ["ann-0"]


@pytest.mark.parametrize("why", ["it works again", "only a warning", "a silent agent", "its group"])
@on_virtual_time
async def test_nobody_goes_who_may_be_busy_or_is_only_to_be_warned(why):
    async with staged(a=2) as world:
        action = "Warn" if why == "only a warning" else "Reclaim"
        world.add_queue("hub", 2, idle=RECLAIM | {"action": action})
        world.add_stateful_set(
            name="ann", namespace="hub", ask=CARD, replicas=2, minimum=2, idle_after_s=0
        )
        await world.wait(630)
        if why == "it works again":
            world.wake_up("ann")
        elif why == "its group":
            world.kubelets.report_idle(world.api.pods["ann-1"], is_idle=False)
        elif why == "a silent agent":
            silent = {"type": "Ready", "status": "Unknown", "reason": "AgentSilent"}
            world.api.change(f"{GPUNODES}/a", {"status": {"conditions": [silent]}})
        job(world, "train", "default", 1)
        await world.wait(3600)
        assert not world.evicted


@on_virtual_time
async def test_a_rollout_at_its_queues_limit_finishes_and_nobody_else_passes_the_limit():
    async with staged(a=6) as world:
        world.add_queue("llm", 2, limit=3)
        pods(world, "chat", "llm", 3, surge=1)
        await world.wait(10)
        pods(world, "other", "llm")
        world.roll("chat")
        await world.wait(200)
        assert sorted(world.ready()) == ["chat-3", "chat-4", "chat-5"]


@on_virtual_time
async def test_a_rollout_on_a_full_cluster_is_told_what_to_set():
    async with staged(a=3) as world:
        pods(world, "chat", "default", 3, surge=1)
        await world.wait(10)
        world.roll("chat")
        await world.wait(600)
        assert (counts(world, "chat"), world.api.events("chat-3")) == ([3], ["RolloutStalled"])
        assert "its own old replicas hold; set" in reason(world, "chat-3")


@on_virtual_time
async def test_after_a_failover_a_replacement_still_waits_behind_whoever_has_the_room_now():
    async with staged(has_standby=True, a=1) as world:
        world.add_queue("hub", 1, idle=RECLAIM)
        notebook(world, "ann", idle_after_s=0)
        await world.wait(3600)
        world.add_pod(name="first", namespace="default", ask=CARD, priority=-1)
        await world.wait(100)
        world.add_pod(name="urgent", namespace="default", ask=CARD)
        await world.wait(100)
        world.fail_over(1)
        await world.wait(900)
        assert (list(world.ready()), world.evicted) == (["urgent"], ["ann-0", "first"])


@pytest.mark.parametrize("direct", [False, True])
@on_virtual_time
async def test_an_urgent_pod_waits_for_an_equal_that_is_leaving_and_preempts_nobody(direct):
    async with staged(a=1, b=1) as world:
        pods(world, "urgent", "default", priority=9, direct=direct)
        pods(world, "low", "default")
        await world.wait(10)
        world.delete_a_pod("urgent")
        await world.wait(60)
        assert (counts(world, "urgent", "low"), world.evicted) == ([1, 1], [])
