"""Stories of weights, trees, users and guests, with the traps that other schedulers' users met."""

import pytest

from tests.server.rig import GPUQUEUES
from tests.simulation.test_guarantees import CARD, job, pods, reason
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time


def stream(world, name, namespace, runs_s=600, ask=CARD, size=8, **terms):
    world.add_job(
        name=name, namespace=namespace, ask=ask, size=size, completions=999, runs_s=runs_s, **terms
    )


def counts(world, *prefixes):
    return [len(world.ready(each)) for each in prefixes]


def status(world, name):
    return world.api.objects[f"{GPUQUEUES}/{name}"]["status"]


@on_virtual_time
async def test_cards_that_come_go_by_weight_and_the_status_shows_each_share():
    async with staged() as world:
        world.add_queue("red", weight=3)
        world.add_queue("blue")
        pods(world, "early", "blue", 8)
        await world.wait(10)
        pods(world, "late", "red", 8)
        await world.wait(10)
        world.add_node("a", 8, "x")
        await world.wait(30)
        assert (counts(world, "late", "early"), world.evicted) == ([6, 2], [])
        assert [status(world, each)["fairShare"] for each in ("red", "blue")] == [6, 2]


@pytest.mark.parametrize("crashes", [False, True])
@on_virtual_time
async def test_past_use_decides_the_next_turn_also_after_a_crash(crashes):
    async with staged(a=1) as world:
        for team in ("red", "blue"):
            world.add_queue(team)
        stream(world, "hog", "red", runs_s=3000, size=3)
        await world.wait(2900)
        job(world, "late", "blue", 1)
        await world.wait(10)
        if crashes:
            world.crash(1)
        await world.wait(150)
        assert list(world.ready()) == ["late-0"]


@pytest.mark.parametrize(
    ("spec", "first", "second"),
    [
        ({"users": {"label": "user"}}, {"user": "ann"}, {"user": "bob"}),
        ({"namespaces": ["lab", "annex"]}, {}, {"namespace": "annex"}),
    ],
)
@pytest.mark.parametrize("guaranteed", [0, 2])
@on_virtual_time
async def test_one_members_many_jobs_do_not_starve_the_next(spec, first, second, guaranteed):
    async with staged(a=2) as world:
        world.add_queue("lab", guaranteed, **spec)
        stream(world, "many", "lab", runs_s=100, size=30, **first)
        await world.wait(50)
        job(world, "one", second.get("namespace", "lab"), 1, user=second.get("user", ""))
        await world.wait(70)
        assert "one-0" in world.ready()


@on_virtual_time
async def test_a_user_at_the_limit_evicts_nobody_and_holds_up_no_other_user():
    async with staged(a=3) as world:
        world.add_queue("hub", 3, users={"label": "user", "limit": 1})
        pods(world, "stray", "default", 2)
        job(world, "ann", "hub", 3, user="ann")
        await world.wait(600)
        assert (counts(world, "ann", "stray"), world.evicted) == ([1, 2], [])
        said = world.ask("explain", "ann-2", "--from", "-")["reason"]
        assert "ann of hub uses 1 of its 1 card" in said
        job(world, "bob", "hub", 1, user="bob")
        await world.wait(60)
        assert counts(world, "ann", "bob", "stray") == [1, 1, 1]


def department(world, guaranteed=4, limit=None):
    world.add_queue("science", guaranteed, limit, namespaces=[])
    for team in ("red", "blue"):
        world.add_queue(team, 2, parent="science")


@on_virtual_time
async def test_what_a_child_leaves_unused_is_its_siblings_before_anybody_elses():
    async with staged(a=6) as world:
        department(world)
        world.add_queue("green", 2)
        pods(world, "outsider", "green", 6, priority=9)
        await world.wait(10)
        pods(world, "sibling", "red", 6)
        await world.wait(600)
        assert (counts(world, "sibling", "outsider"), len(world.evicted)) == ([4, 2], 4)
        pods(world, "owner", "blue", 2)
        await world.wait(600)
        assert (counts(world, "sibling", "owner", "outsider"), len(world.evicted)) == ([2, 2, 2], 6)


@on_virtual_time
async def test_a_parents_limit_binds_and_a_guarantee_under_it_is_taken_back_beside_free_cards():
    async with staged(a=8) as world:
        department(world, limit=4)
        pods(world, "sibling", "red", 6)
        await world.wait(60)
        assert counts(world, "sibling") == [4]
        pods(world, "owner", "blue", 1)
        await world.wait(600)
        assert (counts(world, "sibling", "owner"), len(world.evicted)) == ([3, 1], 1)


@pytest.mark.parametrize(
    ("weights", "ask", "minimum", "held"),
    [
        ((1, 1), CARD, None, [4, 4]),
        ((1, 3), CARD, None, [2, 6]),
        ((1, 1000), CARD, None, [1, 7]),
        ((1000, 1), CARD, None, [8, 0]),
        ((1, 1), {"gpu": 2}, None, [4, 2]),
        ((1, 1), CARD, 5, [8, 0]),
    ],
)
@on_virtual_time
async def test_fair_reclaim_stops_at_the_share_and_never_goes_back(weights, ask, minimum, held):
    async with staged(a=8) as world:
        for team, weight in zip(("red", "blue"), weights, strict=True):
            world.add_queue(team, weight=weight, reclaim="FairShare")
        pods(world, "first", "red", 8)
        await world.wait(10)
        world.add_stateful_set(name="next", namespace="blue", ask=ask, replicas=8, minimum=minimum)
        await world.wait(7200)
        assert (counts(world, "first", "next"), len(world.evicted)) == (held, 8 - held[0])


@on_virtual_time
async def test_by_default_a_fair_share_evicts_nobody_and_a_weight_exposes_no_guarantee():
    async with staged(a=4) as world:
        world.add_queue("red", 3)
        world.add_queue("blue", weight=1000)
        pods(world, "first", "red", 4)
        await world.wait(10)
        pods(world, "next", "blue", 4)
        await world.wait(1000)
        assert not world.evicted
        world.add_queue("red", 4)
        world.add_queue("blue", weight=1000, reclaim="FairShare")
        await world.wait(1000)
        assert not world.evicted


@on_virtual_time
async def test_fair_reclaim_waits_out_a_minimum_run_time():
    async with staged(a=2) as world:
        world.add_queue("red", min_runtime_s=900)
        world.add_queue("blue", reclaim="FairShare")
        pods(world, "first", "red", 2)
        await world.wait(10)
        pods(world, "next", "blue", 1)
        await world.wait(880)
        assert not world.evicted
        await world.wait(60)
        assert counts(world, "first", "next") == [1, 1]


async def keeping(world, **terms):
    """A group waits for one job, and keeps the other three cards."""
    job(world, "long", "default", 1, runs_s=2000, **terms)
    await world.wait(10)
    job(world, "large", "default", 4, minimum=4)
    await world.wait(400)


@pytest.mark.parametrize("terms", [{}, {"budget": 0, "grace_s": 3000}, {"priority": -1}])
@pytest.mark.parametrize("crashes", [False, True])
@on_virtual_time
async def test_a_guest_runs_on_kept_cards_and_leaves_when_the_group_can_start(terms, crashes):
    async with staged(a=4) as world:
        await keeping(world)
        pods(world, "plain", "default")
        pods(world, "guest", "default", 2, guest=True, **terms)
        await world.wait(100)
        if crashes:
            world.crash(1)
        await world.wait(1400)
        assert (counts(world, "plain", "guest"), world.evicted) == ([0, 2], [])
        await world.wait(250)
        assert (counts(world, "large", "guest"), len(world.evicted)) == ([4, 0], 2)


@pytest.mark.parametrize("crashes", [False, True])
@on_virtual_time
async def test_a_guest_whose_cards_are_kept_no_longer_is_not_evicted_for_the_next(crashes):
    async with staged(a=4) as world:
        await keeping(world)
        job(world, "guest", "default", 1, runs_s=2500, guest=True)
        await world.wait(100)
        assert "on-kept-cards" in str(world.api.pods["guest-0"])
        world.remove("large")
        await world.wait(10)
        assert "on-kept-cards" not in str(world.api.pods["guest-0"])
        if crashes:
            world.crash(1)
        world.add_pod(name="next", namespace="default", ask={"gpu": 4})
        await world.wait(2600)
        assert (counts(world, "next"), world.evicted) == ([1], [])


@on_virtual_time
async def test_a_guest_uses_no_guarantee_keeps_to_the_limit_and_goes_first():
    async with staged(a=4) as world:
        world.add_queue("red", 2, limit=2, min_runtime_s=3600)
        pods(world, "guest", "red", 3, guest=True, priority=9)
        await world.wait(60)
        assert counts(world, "guest") == [2]
        pods(world, "owner", "red", 2)
        await world.wait(600)
        assert (counts(world, "guest", "owner"), len(world.evicted)) == ([0, 2], 2)


@on_virtual_time
async def test_a_pod_whose_deadline_ends_in_time_runs_on_kept_cards_and_is_not_evicted():
    async with staged(a=4) as world:
        await keeping(world, deadline=True)
        job(world, "short", "default", 1, runs_s=1000, deadline=True)
        job(world, "overrunning", "default", 1, runs_s=1700, deadline=True)
        await world.wait(60)
        assert counts(world, "short", "overrunning") == [1, 0]
        line = world.ask("explain", "large", "--from", "-")["line"]
        assert (line["place"], line["startsWithinSeconds"]) == (1, 2003 + 30 + 30 - 470)
        await world.wait(1560)
        assert (counts(world, "large"), world.evicted) == ([4], [])


@pytest.mark.parametrize("direct", [False, True])
@on_virtual_time
async def test_a_small_pod_whose_turn_it_is_leaves_a_free_node_to_a_large_one_that_waits(direct):
    async with staged(a=4) as world:
        for team in ("red", "blue", "green"):
            world.add_queue(team)
        job(world, "past", "red", 4, runs_s=1000)
        await world.wait(1100)
        job(world, "holds", "green", 4, runs_s=2000)
        await world.wait(10)
        world.add_pod(name="large", namespace="red", ask={"gpu": 4})
        await world.wait(400)
        world.add_pod(name="small", namespace="blue", ask=CARD, direct=direct)
        await world.wait(10)
        world.add_node("b", 4, "x")
        await world.wait(30)
        assert (world.ready("large"), world.ready("small")) == ({"large": "b"}, {})


@on_virtual_time
async def test_cards_are_lent_only_until_the_start_that_the_remaining_pods_allow():
    async with staged(a=3) as world:
        job(world, "early", "default", 1, runs_s=400, grace_s=9000, deadline=True)
        job(world, "late", "default", 2, runs_s=600, deadline=True)
        await world.wait(5)
        world.add_pod(name="large", namespace="default", ask={"gpu": 3})
        await world.wait(5)
        terms = {"size": 3, "completions": 100, "runs_s": 350, "deadline": True}
        world.add_job(name="stream", namespace="default", ask=CARD, **terms)
        await world.wait(620)
        assert world.ready() == {"large": "a"}


@pytest.mark.parametrize("how", ["crash", "fail_over"])
@on_virtual_time
async def test_a_successor_and_a_dump_know_for_whom_cards_are_kept(how):
    async with staged(has_standby=how == "fail_over", a=2) as world:
        world.add_queue("red")
        world.add_queue("blue", weight=1000)
        job(world, "long", "red", 1, runs_s=1000)
        await world.wait(10)
        world.add_pod(name="large", namespace="red", ask={"gpu": 2})
        await world.wait(400)
        pods(world, "small", "blue", direct=True)
        await world.wait(10)
        assert "is reserved for red/large" in reason(world, "small-0")
        getattr(world, how)(15)
        await world.wait(700)
        assert world.ready() == {"large": "a"}
