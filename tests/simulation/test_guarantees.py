"""Short stories in which one feature once broke another's guarantee. The oracle watches each."""

import pytest

from tests.server.rig import GPUQUEUES
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time

CARD, SHARE = {"gpu": 1}, {"memory": "1Gi"}


def pods(world, name, namespace, replicas=1, ask=CARD, **terms):
    terms = {"surge": 0} | terms
    world.add_deployment(name=name, namespace=namespace, replicas=replicas, ask=ask, **terms)


def job(world, name, namespace, size, runs_s=10**6, **terms):
    world.add_job(
        name=name,
        namespace=namespace,
        ask=CARD,
        size=size,
        completions=size,
        runs_s=runs_s,
        **terms,
    )


def elastic(world, name, namespace, replicas, minimum):
    world.add_stateful_set(
        name=name, namespace=namespace, ask=CARD, replicas=replicas, minimum=minimum
    )


def reason(world, name):
    return world.ask("explain", name, "--from", "-")["reason"]


@on_virtual_time
async def test_two_elastic_groups_settle_at_their_guarantees():
    async with staged(a=4, b=4) as world:
        for team in ("red", "blue"):
            world.add_queue(team, 4)
            elastic(world, team, team, 8, 4)
            await world.wait(60)
        await world.wait(3600)
        assert (len(world.ready("red")), len(world.ready("blue")), len(world.evicted)) == (4, 4, 4)


@pytest.mark.parametrize("claimant", [{"namespace": "blue"}, {"namespace": "red", "priority": 9}])
@on_virtual_time
async def test_one_card_costs_an_elastic_group_one_surplus_member_and_not_its_first(claimant):
    async with staged(a=4, b=4) as world:
        world.add_queue("red", 4)
        world.add_queue("blue", 4)
        elastic(world, "train", "red", 8, 2)
        await world.wait(60)
        world.add_pod(name="notebook", ask=SHARE, **claimant)
        await world.wait(600)
        assert (len(world.ready("train")), len(world.ready("notebook"))) == (7, 1)
        assert len(world.evicted) == 1 and world.evicted != ["train-0"]


@pytest.mark.parametrize("claimant", [{"namespace": "red"}, {"namespace": "x", "priority": 9}])
@on_virtual_time
async def test_a_pod_that_never_stops_voids_neither_a_guarantee_nor_a_priority(claimant):
    async with staged(a=1, b=1) as world:
        world.add_queue("red", 1)
        world.add_pod(name="hung", namespace="default", ask=CARD, hangs=True)
        world.add_pod(name="borrower", namespace="default", ask=CARD)
        await world.wait(10)
        world.remove("hung")
        await world.wait(3600)
        world.add_pod(name="urgent", ask=CARD, **claimant)
        await world.wait(60)
        assert (world.evicted, list(world.ready())) == (["borrower"], ["urgent"])


@on_virtual_time
async def test_a_victim_whose_node_dies_is_given_up_for_another():
    async with staged(a=1, b=1) as world:
        pods(world, "low", "default", 2)
        await world.wait(10)
        nodes = world.ready()
        world.add_pod(name="urgent", namespace="default", ask=CARD, priority=9)
        await world.wait(5)
        world.kill_node(nodes[world.evicted[0]])
        await world.wait(240)
        assert (len(world.evicted), list(world.ready())) == (2, ["urgent"])


@on_virtual_time
async def test_a_group_does_not_wait_for_ever_for_its_one_hung_victim():
    async with staged(a=4, b=2) as world:
        world.add_pod(name="hung", namespace="default", ask=CARD, hangs=True)
        pods(world, "low", "default", 5, priority=1)
        await world.wait(10)
        job(world, "urgent", "default", 4, minimum=4, priority=9)
        await world.wait(400)
        assert (len(world.ready("urgent")), len(world.evicted)) == (4, 5)


@pytest.mark.parametrize("limit", [2, None])
@on_virtual_time
async def test_a_service_fails_over_from_a_dead_node_within_its_queue(limit):
    async with staged(a=2) as world:
        world.add_queue("llm", 2, limit)
        pods(world, "chat", "llm", 2)
        await world.wait(10)
        world.add_node("b", 2, "x")
        if limit is None:
            pods(world, "stray", "default", 2)
        await world.wait(10)
        world.kill_node("a")
        await world.wait(450)
        assert list(world.ready("chat").values()) == ["b", "b"]


@pytest.mark.parametrize("guaranteed", [0, 1])
@on_virtual_time
async def test_cards_that_are_kept_for_a_group_give_way_to_a_guarantee(guaranteed):
    async with staged(a=4, b=4) as world:
        for team, cards in (("red", guaranteed), ("blue", 6), ("green", 1)):
            world.add_queue(team, cards)
        job(world, "long", "green", 1)
        await world.wait(10)
        job(world, "large", "red", 8, minimum=8)
        await world.wait(400)
        world.add_pod(name="stray", namespace="default", ask=CARD)
        await world.wait(30)
        assert "reserved for the group red/large" in reason(world, "stray")
        world.add_pod(name="single", namespace="blue", ask=CARD)
        job(world, "pair", "blue", 2, minimum=2)
        await world.wait(30)
        assert {"single", "pair-0", "pair-1"} <= world.ready().keys() and not world.evicted


@on_virtual_time
async def test_a_gated_pod_takes_cards_that_are_kept_for_a_lower_priority():
    async with staged({"gate_after_pods": 1}, a=2) as world:
        job(world, "long", "default", 1, priority=20)
        job(world, "short", "default", 1, runs_s=500, priority=20)
        await world.wait(10)
        job(world, "large", "default", 2, minimum=2)
        world.add_pod(name="head", namespace="default", ask={"gpu": 4}, priority=9)
        await world.wait(400)
        world.add_pod(name="gated", namespace="default", ask=CARD, priority=9)
        await world.wait(10)
        assert world.api.pods["gated"]["spec"]["schedulingGates"]
        await world.wait(120)
        assert "gated" in world.ready()


@on_virtual_time
async def test_a_claim_that_waits_for_a_minimum_run_time_makes_nobody_else_wait():
    async with staged(a=4) as world:
        world.add_queue("slow", 0, min_runtime_s=3600)
        world.add_queue("blue", 2)
        world.add_queue("green", 1)
        world.add_pod(name="protected", namespace="slow", ask={"gpu": 4})
        await world.wait(10)
        world.add_node("b", 1, "x")
        world.add_node("c", 1, "x")
        pods(world, "filler", "default", 2)
        await world.wait(10)
        world.add_pod(name="claim", namespace="blue", ask={"gpu": 2})
        await world.wait(10)
        world.add_pod(name="owner", namespace="green", ask=CARD)
        world.add_pod(name="urgent", namespace="default", ask=CARD, priority=9)
        await world.wait(100)
        assert set(world.ready()) == {"protected", "owner", "urgent"}
        world.add_queue("slow", 0)  # the administrator relents
        await world.wait(60)
        assert "claim" in world.ready()


@pytest.mark.parametrize(
    ("old_s", "min_runtime_s", "victim"),
    [(2500, 300, "young"), (400, 300, "old"), (2500, 900, "old")],
)
@on_virtual_time
async def test_a_short_wait_for_a_young_borrower_saves_an_old_ones_work(
    old_s, min_runtime_s, victim
):
    async with staged(a=2) as world:
        world.add_queue("red", 0, min_runtime_s=min_runtime_s)
        world.add_queue("blue", 1)
        world.add_pod(name="old", namespace="red", ask=CARD)
        await world.wait(old_s)
        world.add_pod(name="young", namespace="red", ask=CARD)
        await world.wait(100)
        world.add_pod(name="owner", namespace="blue", ask=CARD)
        await world.wait(250)
        assert world.evicted == [victim] and "owner" in world.ready()


@on_virtual_time
async def test_a_guarantee_that_would_have_to_wait_gets_a_new_node():
    async with staged({"pools": True}) as world:
        world.add_node("old", 2, "x", labels={"pool": "t4"})
        world.add_queue("slow", 0, min_runtime_s=3600)
        world.add_queue("blue", 2)
        world.add_pod(name="protected", namespace="slow", ask={"gpu": 2})
        await world.wait(10)
        world.add_pod(name="claim", namespace="blue", ask={"gpu": 2})
        await world.wait(200)
        assert (set(world.ready()), world.evicted) == ({"protected", "claim"}, [])


@pytest.mark.parametrize("lag_s", [0, 1])
@pytest.mark.parametrize("min_runtime_s", [0, 600])
@on_virtual_time
async def test_a_rollout_gets_its_own_cards_back_and_evicts_nobody(lag_s, min_runtime_s):
    async with staged(a=4, b=4) as world:
        world.add_queue("llm", 4)
        world.add_queue("research", 4, min_runtime_s=min_runtime_s)
        pods(world, "chat", "llm", 4)
        job(world, "train", "research", 4, minimum=4)
        await world.wait(10)
        job(world, "sweep", "research", 3)
        await world.wait(10)
        world.roll("chat")
        for _ in range(60):
            world.lag(lag_s)
            await world.wait(3)
        assert sorted(world.ready("chat")) == [f"chat-{number}" for number in range(4, 8)]
        assert (len(world.ready("train")), world.evicted) == (4, [])


@on_virtual_time
async def test_a_reclaimed_job_runs_again_and_counts_no_failure():
    async with staged(a=4, b=4) as world:
        world.add_queue("red", 1)
        job(world, "train", "default", 8, runs_s=300, minimum=8)
        await world.wait(10)
        world.add_pod(name="notebook", namespace="red", ask=SHARE)
        await world.wait(100)
        world.remove("notebook")
        await world.wait(500)
        train = world.workloads["train"]
        assert (len(world.evicted), len(train.succeeded), train.failed) == (8, 8, set())


@on_virtual_time
async def test_a_borrowers_budget_holds_for_ten_minutes_and_it_is_told():
    async with staged(a=2) as world:
        world.add_queue("vision", 1)
        world.add_queue("research", 1)
        pods(world, "web", "vision", 2, budget=0)
        await world.wait(10)
        world.add_pod(name="owner", namespace="research", ask=CARD)
        await world.wait(500)
        assert not world.evicted and "disruption budget vision/web" in reason(world, "owner")
        await world.wait(100)
        (victim,) = world.evicted
        assert world.api.events(victim) == ["ReclaimScheduled", "Reclaimed"]
        assert "owner" in world.ready()


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        ({"budget": 0}, "its disruption budget default/web holds"),
        ({"priority": 5}, "has a higher priority"),
        ({}, "the namespace default has the label gpuctl.io/reclaim-exempt"),
    ],
)
@on_virtual_time
async def test_what_shields_a_pod_in_no_queue_holds_and_is_named(terms, named):
    async with staged(a=1) as world:
        if not terms:
            world.exempt("default")
        world.add_queue("red", 1)
        pods(world, "web", "default", **terms)
        await world.wait(10)
        world.add_pod(name="owner", namespace="red", ask=CARD)
        await world.wait(3600)
        assert not world.evicted and named in reason(world, "owner")
        assert named in world.api.objects[f"{GPUQUEUES}/red"]["status"]["warning"]
        world.remove("web")
        await world.wait(100)
        assert "warning" not in world.api.objects[f"{GPUQUEUES}/red"]["status"]


@on_virtual_time
async def test_victims_go_by_what_they_would_lose():
    async with staged(a=3) as world:
        world.add_queue("red", 3)
        pods(world, "service", "default")
        await world.wait(1000)
        job(world, "job", "default", 1)
        await world.wait(100)
        world.add_pod(name="bare", namespace="default", ask=CARD)
        for number in range(3):
            await world.wait(60)
            world.add_pod(name=f"owner{number}", namespace="red", ask=CARD)
        await world.wait(60)
        assert world.evicted == ["service-0", "job-0", "bare"]


@on_virtual_time
async def test_nobody_is_reclaimed_for_a_pod_whose_claim_is_refused():
    async with staged({"hand_off": "dra"}, a=1) as world:
        world.add_queue("red", 1)
        pods(world, "web", "default")
        world.refuse_claims("red", 3600)
        await world.wait(10)
        world.add_pod(name="owner", namespace="red", ask=CARD)
        await world.wait(3500)
        assert not world.evicted
        await world.wait(300)
        assert list(world.ready()) == ["owner"]


@on_virtual_time
async def test_a_free_card_goes_to_a_guarantee_before_a_borrower_of_higher_priority():
    async with staged() as world:
        world.add_queue("red", 1)
        world.add_queue("blue", 0, min_runtime_s=300)
        world.add_pod(name="borrower", namespace="blue", ask=CARD, priority=10)
        world.add_pod(name="owner", namespace="red", ask=CARD)
        await world.wait(10)
        world.add_node("a", 1, "x")
        await world.wait(600)
        assert (list(world.ready()), world.evicted) == (["owner"], [])


@on_virtual_time
async def test_a_nomination_that_waits_for_a_slow_victim_keeps_no_guarantee_off_its_node():
    async with staged(a=4) as world:
        world.add_queue("red", 1)
        pods(world, "slow", "default", ask={"gpu": 2}, grace_s=3000)
        job(world, "short", "default", 1, runs_s=100, priority=9)
        job(world, "long", "default", 1, priority=9)
        await world.wait(10)
        world.crash(1)  # so that `serve` knows the pod before kube-scheduler proposes victims
        world.add_pod(name="urgent", namespace="default", ask={"gpu": 2}, priority=5)
        await world.wait(20)
        assert world.api.pods["urgent"]["status"]["nominatedNodeName"] == "a"
        await world.wait(100)
        job(world, "owner", "red", 1)
        await world.wait(200)
        assert world.ready("owner") == {"owner-0": "a"}
        await world.wait(3000)
        assert world.ready("urgent") and world.evicted == ["slow-0"]


@on_virtual_time
async def test_a_slow_victims_replacement_does_not_start_only_to_be_preempted_again():
    async with staged(a=4) as world:
        world.add_queue("blue", 4)
        pods(world, "slow", "blue", grace_s=3000)
        await world.wait(10)
        world.add_pod(name="urgent", namespace="blue", ask={"gpu": 4}, priority=5)
        await world.wait(3100)
        assert (list(world.ready()), world.evicted) == (["urgent"], ["slow-0"])
