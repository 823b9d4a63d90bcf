"""Holding cards for the pods next in kube-scheduler's queue."""

import asyncio

import pytest

from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from gpuctl.server.reconcilers import early_nomination
from tests.server.test_view import Rig

NODES = [f"n{number}" for number in range(8)]
SOFT = [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}]


class Burst(Rig):
    """Eight cards, and pods that each take half of one."""

    def __init__(self, count, planning=True, **unusual):
        super().__init__(**dict.fromkeys(NODES, (1, 8192)))
        self.planner, self.nominated, self.refused = (
            early_nomination.Planner(self, self.view, 10),
            {},
            [],
        )
        if planning:
            self.filter.call_listeners.append(self.planner.reached)
        self.filter.refusal_listeners.append(lambda pod, *_: self.refused.append(pod.metadata.name))
        for name in (f"p{number}" for number in range(count)):
            self.create(name, memory="4Gi", **unusual.get(name, {}))
        self.deliver()

    async def patch(self, path, body):
        self.nominated[path.split("/")[-2]] = body["status"]["nominatedNodeName"]

    def ask(self, name, nodes=NODES):
        return list(self.filter.filter(typed(self.pods[name], Pod, ""), nodes).nodes)

    def plan(self):
        return asyncio.run(self.planner.plan())

    def planned(self):
        return list(filter(self.view.is_planned, self.view.claims))

    def schedule(self, name):
        """As kube-scheduler does: the nominated node alone, and then all."""
        chosen = (name in self.nominated and self.ask(name, [self.nominated[name]])) or self.ask(
            name
        )
        self.plan()
        return chosen


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in (("FEWEST_NODES", 8), ("HEAD_PODS", 2), ("AHEAD_PODS", 6)):
        monkeypatch.setattr(early_nomination, name, value)


def test_planning_changes_no_placement():
    planned, plain = Burst(20), Burst(20, planning=False)
    assert [planned.schedule(n) for n in planned.pods] == [plain.schedule(n) for n in plain.pods]
    assert (len(planned.nominated), plain.nominated) == (13, {})
    assert planned.refused == ["p16", "p17", "p18", "p19"]
    assert not any(overbookings(planned.view.ledger.books(node)) for node in NODES)


def test_a_pod_that_jumps_the_queue_takes_the_planned_room():
    burst = Burst(16)
    for number in range(10):
        burst.schedule(f"p{number}")
    assert len(burst.planned()) == 6
    burst.create("urgent", memory="8Gi", priority=1000)
    assert burst.ask("urgent")
    assert [bool(burst.schedule(f"p{n}")) for n in range(10, 16)] == [True] * 4 + [False] * 2
    assert burst.refused == ["p14", "p15"]  # not those that only their nominated node refused


def test_a_pod_too_large_for_any_card_leaves_the_plan_alone():
    burst = Burst(16)
    burst.schedule("p0")
    burst.create("huge", memory="9Gi", priority=1000)
    assert not burst.ask("huge")
    assert len(burst.planned()) == 6


def test_the_plan_stops_at_a_pod_whose_node_it_cannot_know():
    burst = Burst(12, p5={"topologySpreadConstraints": SOFT})
    burst.schedule("p0")
    assert sorted(burst.nominated) == ["p3", "p4"]


@pytest.mark.parametrize(("count", "first"), [(3, "p0"), (12, "p7")])
def test_nothing_is_planned_for_a_short_queue_or_one_in_another_order(count, first):
    burst = Burst(count)
    burst.schedule(first)
    assert (burst.nominated, burst.planned()) == ({}, [])


def test_a_pod_that_leaves_the_queue_frees_its_hold():
    burst = Burst(7)
    burst.schedule("p0")
    burst.delete("p5")
    turned_down = {"conditions": [{"type": "PodScheduled", "status": "False"}]}
    burst.store(burst.pods["p6"] | {"status": turned_down})
    burst.deliver()
    held = sorted(booking.name for booking in burst.view.ledger.bookings())
    assert held == ["p0", "p1", "p2", "p3", "p4"]
