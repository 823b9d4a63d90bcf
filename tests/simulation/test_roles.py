"""Short stories of roles and segments, on the live path."""

from tests.simulation.test_guarantees import CARD, job, pods
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time

PAIRS = {"segments": "rack=2"}


def racks(world, **cards_by_node):
    """A node's rack is the first letter of its name."""
    for name, cards in cards_by_node.items():
        world.add_node(name, cards, name[0])


def workers(world, replicas, minimum, name="w", namespace="default", ask=CARD, **terms):
    world.add_stateful_set(
        name=name, namespace=namespace, ask=ask, replicas=replicas, minimum=minimum, **terms
    )


def racks_of(world, name="w"):
    return "".join(node[0] for _, node in sorted(world.ready(f"{name}-").items()))


@on_virtual_time
async def test_loaders_wait_for_their_trainers_and_leave_them_room():
    async with staged(a=6) as world:
        terms = {"group": "tune", "roles": {"loader": 2, "trainer": 2}}
        workers(world, 6, 4, "loader", role="loader", **terms)
        await world.wait(60)
        assert not world.ready()
        workers(world, 2, 4, "trainer", ask={"gpu": 2}, role="trainer", **terms)
        await world.wait(30)
        assert (len(world.ready("loader")), len(world.ready("trainer"))) == (2, 2)


@on_virtual_time
async def test_a_member_that_its_role_needs_is_no_surplus():
    async with staged(a=4) as world:
        terms = {"group": "g", "roles": {"spare": 1, "vital": 1}}
        workers(world, 3, 2, "spare", role="spare", **terms)
        await world.wait(600)
        workers(world, 1, 2, "vital", role="vital", **terms)
        await world.wait(30)
        pods(world, "urgent", "default", 2, priority=9)
        await world.wait(120)
        assert [len(world.ready(each)) for each in ("spare", "vital", "urgent")] == [1, 1, 2]


@on_virtual_time
async def test_an_elastic_job_shrinks_and_grows_by_whole_segments():
    async with staged() as world:
        racks(world, a=2, b=2, c=2)
        workers(world, 6, 2, **PAIRS)
        await world.wait(30)
        assert racks_of(world) == "aabbcc"
        job(world, "urgent", "default", 1, runs_s=300, priority=9)
        await world.wait(200)
        assert (len(world.ready("w")), len(world.ready("urgent")), len(world.evicted)) == (4, 1, 2)
        assert "w-0" in world.ready()
        await world.wait(400)
        assert sorted(racks_of(world)) == list("aabbcc")


@on_virtual_time
async def test_a_replacement_keeps_to_its_segments_rack():
    async with staged() as world:
        racks(world, a1=1, a2=1, b=2, c=3)
        workers(world, 4, 4, **PAIRS)
        await world.wait(30)
        assert racks_of(world) == "aabb"
        world.drain("a1")
        await world.wait(200)
        assert racks_of(world) == "abb"
        racks(world, a3=4)
        await world.wait(30)
        assert racks_of(world) == "aabb"


@on_virtual_time
async def test_a_guarantee_clears_the_racks_that_can_hold_its_segments():
    async with staged() as world:
        racks(world, a=1, b1=1, b2=1, c=2)
        world.add_queue("red", 4)
        world.add_queue("blue", 0)
        pods(world, "web", "blue", 5)
        await world.wait(30)
        workers(world, 4, 4, namespace="red", **PAIRS)
        await world.wait(120)
        assert (sorted(racks_of(world)), len(world.evicted)) == (list("bbcc"), 4)


@on_virtual_time
async def test_a_segment_preempts_in_the_rack_of_the_lowest_priority():
    async with staged() as world:
        for rack, priority in (("a", 5), ("b", 0), ("c", 5)):
            racks(world, **{rack: 2})
            pods(world, f"in{rack}", "default", 2, priority=priority)
            await world.wait(10)
        workers(world, 2, 2, priority=9, **PAIRS)
        await world.wait(120)
        assert racks_of(world) == "bb"


@on_virtual_time
async def test_segments_keep_the_cards_that_fall_free():
    async with staged() as world:
        racks(world, a=2, b=2)
        for number in range(3):
            world.add_job(
                name=f"s{number}", namespace="default", ask=CARD, size=1, completions=99, runs_s=200
            )
            await world.wait(60)
        workers(world, 4, 4, **PAIRS)
        await world.wait(300 + 200 + 30)
        assert (sorted(racks_of(world)), world.evicted) == (list("aabb"), [])


@on_virtual_time
async def test_nodes_are_bought_for_whole_segments():
    async with staged({"pools": True}, a=2) as world:
        pods(world, "web", "default", 1)
        await world.wait(10)
        workers(world, 2, 2, segments="kubernetes.io/hostname=2")
        await world.wait(600)
        assert len(world.ready("w-")) == 2 and len(set(world.ready("w-").values())) == 1


@on_virtual_time
async def test_pods_are_moved_to_give_a_segment_one_node():
    async with staged({"consolidate": True, "policy": "spread"}, a=2, b=2) as world:
        pods(world, "web", "default", 2)
        await world.wait(5)
        assert len(set(world.ready().values())) == 2
        workers(world, 2, 2, segments="kubernetes.io/hostname=2")
        await world.wait(300)
        assert (racks_of(world), len(world.ready("web"))) in (("aa", 2), ("bb", 2))


@on_virtual_time
async def test_a_term_that_is_not_followed_is_told_in_an_event():
    async with staged(a=2) as world:
        marks = {"gang.scheduling.koordinator.sh/groups": '["default/other"]'}
        workers(world, 2, 2, annotations=marks)
        await world.wait(30)
        told = [line for line in world.log if line.endswith("event GroupTermNotFollowed")]
        assert len(world.ready()) == len(told) == 2
