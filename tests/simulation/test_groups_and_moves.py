"""Short stories of groups, pools and moves that once left cards idle or a service down."""

import pytest

from tests.server.rig import GPUNODES, NODES
from tests.simulation.test_guarantees import CARD, job, pods
from tests.simulation.world import staged
from tests.testbed import specs
from tests.virtual_time import on_virtual_time

THIRD = {"memory": "5Gi"}
SPREAD_OUT = {"consolidate": True, "policy": "spread"}


@on_virtual_time
async def test_a_budget_that_would_break_a_group_in_half_spares_all_of_it():
    async with staged(a=4) as world:
        job(world, "train", "default", 4, minimum=4, budget=1)
        await world.wait(10)
        world.add_pod(name="urgent", namespace="default", ask=CARD, priority=9)
        await world.wait(1200)
        assert (len(world.ready("train")), world.evicted) == (4, [])


@on_virtual_time
async def test_of_two_groups_that_a_drain_has_halved_one_runs():
    async with staged({"policy": "spread"}) as world:
        for name in "abcd":
            world.add_node(name, 2, "x")
        job(world, "one", "default", 4, minimum=4)
        job(world, "two", "default", 4, minimum=4)
        await world.wait(10)
        ones, twos = (set(world.ready(name).values()) for name in ("one", "two"))
        world.drain(min(ones))
        world.drain(min(twos - {min(ones)}))
        await world.wait(500)
        assert (len(world.ready("one")), len(world.ready("two")), world.evicted) == (2, 2, [])
        await world.wait(300)
        assert sorted((len(world.ready("one")), len(world.ready("two")))) == [0, 4]


@on_virtual_time
async def test_a_broken_group_keeps_cards_that_nobody_wants():
    async with staged(a=2, b=2) as world:
        job(world, "train", "default", 4, minimum=4)
        await world.wait(10)
        world.drain("a", for_s=3600)
        await world.wait(3700)
        assert (len(world.ready("train")), world.evicted) == (4, [])


@on_virtual_time
async def test_a_broken_group_whose_claims_are_refused_gives_its_cards_up():
    async with staged({"hand_off": "dra"}, a=2) as world:
        job(world, "train", "red", 2, minimum=2)
        await world.wait(10)
        world.refuse_claims("red", 3600)
        world.delete_a_pod("train")
        world.add_pod(name="other", namespace="default", ask={"gpu": 2})
        await world.wait(720)
        assert list(world.ready()) == ["other"]


@on_virtual_time
async def test_the_replacement_of_a_moved_pod_with_a_claim_template_goes_where_it_was_meant_to():
    async with staged(SPREAD_OUT | {"hand_off": "dra"}, a=2, b=2, c=2) as world:
        terms = {"ask": THIRD, "replicas": 3, "surge": 1, "claims": True}
        world.add_deployment(name="web", namespace="default", **terms)
        await world.wait(3600)
        assert (len(set(world.ready().values())), len(world.evicted)) == (1, 2)


@pytest.mark.parametrize("how", [403, 429, 500])
@pytest.mark.parametrize("direct", [False, True])
@on_virtual_time
async def test_a_replacement_keeps_its_destination_when_its_bindings_fail(direct, how):
    async with staged(SPREAD_OUT, a=2, b=2, c=2) as world:
        pods(world, "web", "default", 2, THIRD, direct=direct)
        await world.wait(5)
        world.fail("POST", "/binding", how, 2)
        await world.wait(3600)
        assert (len(set(world.ready().values())), len(world.evicted)) == (1, 1)


@on_virtual_time
async def test_a_move_that_ends_on_an_empty_node_is_not_tried_again():
    async with staged(SPREAD_OUT, a=2, b=2) as world:
        pods(world, "web", "default", 2, THIRD)
        await world.wait(5)
        world.fail("POST", "/binding", 403, 10**6)
        await world.wait(20)
        assert len(world.evicted) == 1
        world.add_node("c", 2, "x")
        (other,) = world.ready().values()
        world.api.change(f"{NODES}/{other}", {"spec": {"unschedulable": True}})
        world.api.heal()
        await world.wait(60)
        world.api.change(f"{NODES}/{other}", {"spec": {"unschedulable": None}})
        await world.wait(3000)
        assert (set(world.ready().values()), len(world.evicted)) == ({other, "c"}, 1)


@pytest.mark.parametrize(("limit", "grace_s", "moves"), [(9, 30, 2), (1, 30, 0), (9, 3000, 0)])
@on_virtual_time
async def test_a_service_with_a_waiting_pod_or_one_too_slow_to_stop_is_not_moved(
    limit, grace_s, moves
):
    async with staged(SPREAD_OUT, a=2, b=2, c=2) as world:
        world.add_queue("red", limit=limit)
        terms = {"ask": THIRD, "replicas": 4, "surge": 1, "grace_s": grace_s}
        world.add_deployment(name="web", namespace="red", **terms)
        await world.wait(1800)
        assert len(world.evicted) == moves


@on_virtual_time
async def test_a_large_pod_is_not_passed_for_ever_by_small_ones():
    async with staged(a=4) as world:
        for number in range(2):
            world.add_job(
                name=f"s{number}", namespace="default", ask=CARD, size=1, completions=99, runs_s=200
            )
            await world.wait(100)
        world.add_pod(name="large", namespace="default", ask={"gpu": 4})
        await world.wait(300 + 200 + 30)
        assert (list(world.ready()), world.evicted) == (["large"], [])


@on_virtual_time
async def test_consolidate_leaves_an_owner_alone_once_a_move_has_failed():
    async with staged(SPREAD_OUT, a=2, b=2, c=2) as world:
        pods(world, "web", "default", 6, THIRD)
        await world.wait(5)
        world.break_image("web")
        await world.wait(2700)
        world.crash(1)
        await world.wait(2700)
        assert (len(world.evicted), len(world.ready("web"))) == (1, 5)


@on_virtual_time
async def test_a_pod_that_is_stopping_elsewhere_does_not_turn_consolidate_off():
    async with staged(SPREAD_OUT, a=2, b=2) as world:
        world.api.store(NODES, specs.node("plain", []))
        stopping = specs.pod("stopping", specs.container(gpu=None), nodeName="plain")
        stopping["spec"]["terminationGracePeriodSeconds"] = 10**6
        world.api.terminate(world.api.create_pod(stopping))
        pods(world, "web", "default", 4, THIRD)
        await world.wait(300)
        assert (len(world.ready("web")), len(set(world.ready("web").values()))) == (4, 1)


@on_virtual_time
async def test_an_idle_node_with_a_dead_card_does_not_stop_its_pool_from_growing():
    async with staged({"pools": True}) as world:
        world.add_node("old", 2, "x", labels={"pool": "t4"})
        world.api.change(f"{GPUNODES}/old", {"spec": {"disabledDevices": ["GPU-old-0"]}})
        await world.wait(60)
        world.add_pod(name="pair", namespace="default", ask={"gpu": 2})
        await world.wait(200)
        assert world.ready() == {"pair": "t4-0"}


@pytest.mark.parametrize("grace_s", [30, 300])
@on_virtual_time
async def test_no_node_is_bought_for_room_that_is_about_to_fall_free(grace_s):
    async with staged({"pools": True}) as world:
        world.add_node("old", 2, "x", labels={"pool": "t4"})
        pods(world, "web", "default", 2, grace_s=grace_s)
        await world.wait(60)
        world.roll("web")
        await world.wait(800)
        assert (world.ready(), world.autoscaler.bought) == ({"web-2": "old", "web-3": "old"}, [])


@on_virtual_time
async def test_pods_that_wait_at_a_limit_are_not_written_to_as_others_come_and_go():
    async with staged({"pools": True}) as world:
        world.add_node("old", 2, "x", labels={"pool": "t4"})
        world.add_queue("red", 0, limit=1.5)
        pods(world, "many", "red", 30)
        await world.wait(60)
        before = world.api.count("PATCH", "/pods/many")
        for number in range(3):
            world.add_pod(name=f"small{number}", namespace="red", ask={"memory": "1Gi"})
            await world.wait(20)
            assert f"small{number}" in world.ready()
            world.remove(f"small{number}")
            await world.wait(50)
        assert world.api.count("PATCH", "/pods/many") == before


@on_virtual_time
async def test_nobody_is_evicted_for_a_replacement_that_cannot_restore_its_group():
    async with staged(a=1, b=1, c=1) as world:
        world.add_queue("red", 3)
        world.add_stateful_set(name="g", namespace="red", ask=CARD, replicas=3, minimum=3)
        await world.wait(10)
        lost, drained = (world.ready()[name] for name in ("g-0", "g-1"))
        world.add_node("d", 1, "x")
        pods(world, "borrower", "default")
        world.kill_node(lost)
        await world.wait(400)
        world.drain(drained)
        await world.wait(150)
        assert not world.evicted and not world.api.pods["g-1"]["spec"].get("nodeName")
        world.kubelets.revive(lost)
        await world.wait(100)
        assert len(world.ready("g")) == 3 and world.evicted == ["borrower-0"]


@on_virtual_time
async def test_a_group_that_would_pass_its_limit_preempts_nobody_as_a_pod_would_not():
    async with staged(a=3) as world:
        world.add_queue("red", limit=3)
        pods(world, "low", "red", ask={"gpu": 2})
        pods(world, "other", "default", priority=9)
        await world.wait(10)
        job(world, "group", "red", 2, minimum=2, priority=5, direct=True)
        await world.wait(60)
        assert not world.evicted
