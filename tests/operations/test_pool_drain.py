"""Draining a pool: in turns, after its jobs, and as a dry run."""

import asyncio
import math

import pytest

from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.operations.cordon import cordon, uncordon
from gpuctl.operations.drain import Allowed
from gpuctl.operations.pool_drain import Turns, drain_nodes, rehearse_nodes
from tests.fake_api import PODS
from tests.operations.fleet import Fleet
from tests.operations.test_drain import FORCED, kubelet
from tests.running import run
from tests.testbed import specs
from tests.virtual_time import now_s, on_virtual_time, running

NODES = ["a", "b", "c"]
PATIENT = Allowed(force=True, wait_for_jobs_s=3600)


def pool(**more):
    fleet = Fleet()
    for name in NODES:
        fleet.add_node(name, cards=specs.devices(name, 1))
        fleet.add_tenant(f"on-{name}", name, **more)
    return fleet


def cordoned(fleet):
    found = {name: fleet.objects[paths.gpunodes(name)].get("spec", {}) for name in NODES}
    return "".join(name for name, spec in found.items() if spec.get("disabledDevices"))


def set_health(fleet, node, healthy):
    devices = [each | {"healthy": healthy} for each in specs.devices(node, 1)]
    fleet.change(paths.gpunodes(node), {"status": {"devices": devices}})


@on_virtual_time
async def test_the_next_node_begins_only_when_the_last_one_works_again():
    fleet = pool()
    await cordon(fleet, "b", (), "", print)
    async with running(kubelet(fleet)):
        turns = Turns(1, math.inf)
        work = asyncio.create_task(drain_nodes(fleet, NODES, "", FORCED, 60, turns, print))
        for node in "ba":
            await asyncio.sleep(600)
            assert (cordoned(fleet), fleet.evicted[-1]) == (node, f"on-{node}")
            set_health(fleet, node, False)
            await uncordon(fleet, node, (), print)
            await asyncio.sleep(600)
            assert cordoned(fleet) == ""
            set_health(fleet, node, True)
        await work
    assert (cordoned(fleet), fleet.evicted) == ("c", ["on-b", "on-a", "on-c"])


@pytest.mark.parametrize(
    ("allowed", "turns", "left"),
    [(Allowed(), Turns(1, math.inf), "a"), (FORCED, Turns(2, 90), "ab")],
)
@on_virtual_time
async def test_a_refusal_or_a_turn_that_never_comes_leaves_the_rest_alone(allowed, turns, left):
    fleet = pool()
    async with running(kubelet(fleet)):
        with pytest.raises(RunError, match="1 of 3 nodes are not done"):
            await drain_nodes(fleet, NODES, "", allowed, 60, turns, fleet.said.append)
    assert cordoned(fleet) == left and fleet.said[-1].startswith("not begun: ")


@on_virtual_time
async def test_jobs_may_finish_and_services_go_at_once():
    fleet = pool(restartPolicy="Never")
    fleet.add_node("cpu")
    fleet.add_tenant("web", "a", restartPolicy="Always")
    async with running(kubelet(fleet)):
        nodes, say = [*NODES, "cpu"], fleet.said.append
        work = asyncio.create_task(drain_nodes(fleet, nodes, "", PATIENT, 60, None, say))
        await asyncio.sleep(1800)
        assert (cordoned(fleet), fleet.evicted) == ("abc", ["web"])
        fleet.change(f"{PODS}/on-a", {"status": {"phase": "Succeeded"}})
        await asyncio.sleep(10)
        assert fleet.said[-1] == "a drained"
        await work
    assert sorted(fleet.evicted) == ["on-b", "on-c", "web"] and 3600 < now_s() < 3620


@pytest.mark.parametrize(("minimum", "at_once", "breaks"), [(3, 1, 3), (2, 1, 0), (2, 2, 1)])
@on_virtual_time
async def test_a_dry_run_names_the_groups_that_would_break(minimum, at_once, breaks):
    labels = {"gpuctl.io/group": "train", "gpuctl.io/group-min": str(minimum)}
    fleet = pool(labels=labels, restartPolicy="Never")
    await rehearse_nodes(fleet, NODES, PATIENT, Turns(at_once, 0), fleet.said.append)
    line = f"it needs {minimum} members, and would lose {at_once} of 3"
    assert [each for each in fleet.said if "group" in each] == [
        f"the group default/train would break: {line}"
    ] * breaks
    assert any(each.endswith(", unless it ends in time") for each in fleet.said)
    assert fleet.writes() == []


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("", "either the nodes' names or -l"),
        ("a -l pool=t4", "either the nodes' names or -l"),
        ("-l pool=t4 --gpu 0", "one node"),
        ("a --wait-for-jobs 4", "with its unit"),
        ("a --wait-for-jobs=-4h", "with its unit"),
        ("a b --max-unavailable 0", "--max-unavailable"),
    ],
)
def test_what_cannot_be_meant_is_refused_before_any_call(arguments, fix):
    result = run("drain", *arguments.split())
    assert (result.exit_code, fix in result.stderr) == (2, True)
