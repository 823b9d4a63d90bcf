"""`gpuctl node switch`. The test plays the agent."""

import asyncio

import pytest

from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.operations import hand_off, membership
from tests.operations.fleet import Fleet
from tests.testbed import specs
from tests.virtual_time import now_s, on_virtual_time, running

LABEL = "gpuctl.io/hand-off"


def fleet_of(*names):
    fleet = Fleet()
    for name in names:
        fleet.add_node(name, cards=specs.devices(name))
    return fleet


async def switch(fleet, wanted, *named, dry_run=False):
    nodes = await membership.select_nodes(fleet, named, "")
    await hand_off.switch(fleet, nodes, wanted, fleet.said.append, dry_run=dry_run, timeout_s=480)


async def agent(fleet, name, *statuses):
    for status in statuses:
        await asyncio.sleep(150)
        assert fleet.labels(name)[LABEL] == "dra"
        fleet.change(paths.gpunodes(name), {"status": status})


@on_virtual_time
async def test_it_waits_for_the_empty_node_and_leaves_the_busy_one_alone():
    fleet = fleet_of("empty", "busy")
    fleet.add_tenant("tenant", "busy")
    steps = {"handOff": "dra", "switchingTo": "dra"}, {"switchingTo": None}
    async with running(agent(fleet, "empty", *steps)):
        with pytest.raises(RunError, match=r"1 of 2 nodes are not done: busy$"):
            await switch(fleet, "dra", "empty", "busy")
    assert now_s() >= 300 and fleet.said[-1] == "empty hands its cards over by dra"
    assert LABEL not in fleet.labels("busy")


@on_virtual_time
async def test_a_node_is_pinned_to_the_hand_off_that_it_has_under_its_pods():
    fleet = fleet_of("a")
    fleet.add_tenant("tenant", "a")
    await switch(fleet, "device-plugin", "a", dry_run=True)
    assert fleet.writes() == []
    await switch(fleet, "device-plugin", "a")
    assert fleet.labels("a")[LABEL] == "device-plugin"


@on_virtual_time
async def test_the_agents_refusal_is_passed_on_and_the_label_put_back():
    fleet = fleet_of("a")
    await switch(fleet, "device-plugin", "a")
    async with running(agent(fleet, "a", {"handOffRefusal": "containerd 1.6 ignores CDI"})):
        with pytest.raises(RunError, match=r"a cannot use dra: containerd 1\.6 ignores CDI"):
            await switch(fleet, "dra", "a")
    assert fleet.labels("a")[LABEL] == "device-plugin"


@on_virtual_time
async def test_a_node_with_no_agent_is_refused():
    fleet = Fleet()
    fleet.add_node("a")
    with pytest.raises(RunError, match="no agent that is Ready"):
        await switch(fleet, "dra", "a")
