"""With many waiting pods, groups and queues, `serve` and `simulate` decide the same, in order."""

import random
from asyncio import sleep
from collections import defaultdict

import pytest

from gpuctl.scheduling.state import ClusterState
from tests.server.rig import NODES
from tests.simulation.story import TEAMS
from tests.simulation.test_guarantees import job, pods
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time

ASKS = ({"gpu": 1}, {"gpu": 1}, {"gpu": 2}, {"memory": "5Gi"}, {"memory": "9Gi"}, {"compute": 50})
CARDS = {"a": 4, "b": 4, "c": 2, "d": 4, "e": 2}


@pytest.fixture
def decided(monkeypatch):
    """By state, the first cards that each pod was given, in that order, and who must go for it."""
    found, transition = defaultdict(dict), ClusterState._transition

    def recording(self, pod, *arguments):
        transition(self, pod, *arguments)
        if pod.booking and not pod.bound:
            victims = [each.name for each in pod.reservation.victims] if pod.reservation else []
            cards = [grant.uuid for grant in pod.booking.grants]
            found[self].setdefault(pod.name, (pod.name, cards, victims))

    monkeypatch.setattr(ClusterState, "_transition", recording)
    return found


async def submit(world, rng, prefix, count, **terms):
    for number in range(count):
        size = rng.choice([1, 1, 2, 3])
        world.add_job(
            name=f"{prefix}{number}",
            namespace=rng.choice([*TEAMS, "default"]),
            ask=rng.choice(ASKS),
            size=size,
            completions=size,
            runs_s=10**6,
            minimum=rng.choice([None, 2, size]) if size > 1 else None,
            priority=rng.choice([0, 0, 5]),
            **terms,
        )
        await world.wait(2)


def set_cordons(world, is_cordoned):
    for name in CARDS:
        world.api.change(f"{NODES}/{name}", {"spec": {"unschedulable": is_cordoned or None}})


@pytest.mark.parametrize("seed", range(12))
@on_virtual_time
async def test_a_backlog_gets_the_same_decisions_in_the_same_order(seed, decided):
    """Nobody preempts by priority, for which `serve` first has kube-scheduler try the pod."""
    rng = random.Random(seed)
    async with staged({"policy": "binpack"}, **CARDS) as world:
        await submit(world, rng, "old", 6, never=True)
        await world.wait(30)
        set_cordons(world, True)
        for team in TEAMS:
            world.add_queue(team, rng.randint(2, 5), rng.choice([None, 7]))
        await submit(world, rng, "new", 25, never=True)
        decided.clear()
        set_cordons(world, False)
        world.ask("simulate", "-")
        world.leader.resync()
        await sleep(0.15)
        offline, live = (list(each.values()) for each in decided.values())
        assert live == offline and len(live) >= 3


@on_virtual_time
async def test_a_dump_shows_who_keeps_the_headroom_under_a_limit():
    async with staged(a=2, b=1) as world:
        world.add_queue("org", limit=1, namespaces=[])
        world.add_queue("red", parent="org")
        world.add_queue("blue", parent="org", weight=1000)
        world.add_pod(name="pair", namespace="default", ask={"gpu": 2}, priority=9)
        job(world, "low", "default", 1, priority=5)
        await world.wait(10)
        job(world, "polite", "red", 2, priority=9, never=True)
        await world.wait(400)
        pods(world, "pushy", "red", priority=9)
        pods(world, "late", "blue", 2)
        await world.wait(400)
        report = {pod["name"]: pod for pod in world.ask("simulate", "-", "--preempt")["pods"]}
        assert not world.evicted and "placed" not in [pod["state"] for pod in report.values()]
        assert "org uses 0 of its 1 card, has 2 reserved" in report["pushy-0"]["reason"]
        assert report["polite-0"]["reason"].startswith("needs 1 whole card")
