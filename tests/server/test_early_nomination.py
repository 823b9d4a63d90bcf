"""Holding cards for the pods next in kube-scheduler's queue."""

import asyncio
import contextlib

import pytest

from gpuctl.config.serve import ServeSettings
from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.server.extender import nominate
from tests.server.rig import SOFT, serving
from tests.virtual_time import on_virtual_time

NODES = [f"n{number}" for number in range(8)]
TURNED_DOWN = {"conditions": [{"type": "PodScheduled", "status": "False"}]}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in (("FEWEST_NODES", 8), ("HEAD_PODS", 2), ("AHEAD_PODS", 6)):
        monkeypatch.setattr(nominate, name, value)


@contextlib.asynccontextmanager
async def burst(count, planning=True, **unusual):
    """Eight cards, and pods that each take half of one."""
    settings = ServeSettings(plan_ahead=planning, hold_seconds=600)
    async with serving(settings, **dict.fromkeys(NODES, (1, 8192))) as rig:
        for name in (f"p{number}" for number in range(count)):
            rig.create(name, memory="4Gi", **unusual.get(name, {}))
        yield rig


def nominated(rig):
    told = {n: raw.get("status", {}).get("nominatedNodeName") for n, raw in rig.api.pods.items()}
    return {name: node for name, node in told.items() if node}


def planned(rig):
    return sorted(name for name, stage in rig.assumed().items() if stage == "planned")


async def reach(rig, name):
    """As kube-scheduler does: the nominated node alone, and then all."""
    node = nominated(rig).get(name)
    chosen = (node and rig.filter(name, [node]).nodes) or rig.filter(name).nodes
    await asyncio.sleep(0.2)
    return list(chosen)


@on_virtual_time
async def test_planning_changes_no_placement():
    async with burst(20) as early, burst(20, planning=False) as plain:
        names = list(early.api.pods)
        assert [await reach(early, n) for n in names] == [await reach(plain, n) for n in names]
        assert (len(nominated(early)), nominated(plain)) == (13, {})
        assert len(early.serve.driver.cycle.pending) == 4
        assert not any(overbookings(early.state.ledger.books(node)) for node in NODES)


@on_virtual_time
async def test_a_pod_that_jumps_the_queue_takes_the_planned_room():
    async with burst(16) as rig:
        for number in range(10):
            await reach(rig, f"p{number}")
        assert len(planned(rig)) == 6
        assert rig.filter(rig.create("urgent", memory="8Gi", priority=1000)).nodes
        assert [bool(await reach(rig, f"p{n}")) for n in range(10, 16)] == [True] * 4 + [False] * 2


@on_virtual_time
async def test_nominations_that_keep_kube_scheduler_from_asking_are_taken_back():
    async with burst(16) as rig:
        for number in range(10):
            await reach(rig, f"p{number}")
        node = nominated(rig)["p15"]
        rig.create("tied", memory="4Gi", nodeSelector={"kubernetes.io/hostname": node})
        rig.change("tied", status=TURNED_DOWN)
        await asyncio.sleep(1)
        assert node not in nominated(rig).values()
        assert (rig.touches("tied"), rig.filter("tied", [node]).nodes) == (1, [node])


@on_virtual_time
async def test_a_pod_too_large_for_any_card_leaves_the_plan_alone():
    async with burst(16) as rig:
        await reach(rig, "p0")
        assert not rig.filter(rig.create("huge", memory="9Gi", priority=1000)).nodes
        assert len(planned(rig)) == 6


@on_virtual_time
async def test_the_plan_stops_at_a_pod_whose_node_it_cannot_know():
    async with burst(12, p5=SOFT) as rig:
        await reach(rig, "p0")
        assert sorted(nominated(rig)) == ["p3", "p4"]


@pytest.mark.parametrize(("count", "first"), [(3, "p0"), (12, "p7")])
@on_virtual_time
async def test_nothing_is_planned_for_a_short_queue_or_one_in_another_order(count, first):
    async with burst(count) as rig:
        await reach(rig, first)
        assert (nominated(rig), planned(rig)) == ({}, [])


@on_virtual_time
async def test_a_pod_that_leaves_the_queue_frees_its_hold():
    async with burst(7) as rig:
        await reach(rig, "p0")
        rig.delete("p5")
        rig.change("p6", status=TURNED_DOWN)
        assert sorted(rig.assumed()) == ["p0", "p1", "p2", "p3", "p4"]
