"""Adopting and releasing several nodes at once."""

import asyncio

import pytest

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.operations import membership
from tests.fake_api import PODS
from tests.operations.fleet import Fleet
from tests.running import run
from tests.testbed import specs
from tests.virtual_time import now_s, on_virtual_time, running

ENABLED = "gpuctl.io/enabled"
MANAGER, CONFIG = "nvidia.com/gpu.deploy.mig-manager", "nvidia.com/mig.config"


async def adopt(fleet, *named, selector="", dry_run=False):
    nodes = await membership.select_nodes(fleet, named, selector)
    await membership.adopt(fleet, nodes, fleet.said.append, fleet.warned.append, dry_run=dry_run)


async def release(fleet, *named, dry_run=False):
    nodes = await membership.select_nodes(fleet, named, "")
    await membership.release(fleet, nodes, "default", fleet.said.append, dry_run=dry_run)


@on_virtual_time
async def test_a_pool_is_adopted_but_for_the_node_that_another_plugin_serves():
    fleet = Fleet()
    fleet.add_node("a", {"pool": "t4"}, allocatable={"nvidia.com/gpu": "4"})
    fleet.add_node("b", {"pool": "t4"}, allocatable={"nvidia.com/gpu": "0"})
    fleet.add_node("c", {"pool": "l4"})
    with pytest.raises(RunError, match=r"1 of 2 nodes are not done: a$"):
        await adopt(fleet, selector="pool=t4")
    assert [fleet.labels(name).get(ENABLED) for name in "abc"] == [None, "true", None]
    assert fleet.said[0].startswith("a: another device plugin advertises nvidia.com/gpu")


@on_virtual_time
async def test_a_wrong_name_an_empty_pool_and_a_dry_run_change_nothing():
    fleet = Fleet()
    fleet.add_node("a")
    with pytest.raises(InputError, match=r"there is no node .*typo"):
        await adopt(fleet, "a", "typo")
    with pytest.raises(InputError, match="no node matches"):
        await adopt(fleet, selector="pool=none")
    await adopt(fleet, "a", "a", dry_run=True)
    assert fleet.said == [f"a would be labelled {ENABLED}=true, to run the agent"]
    assert fleet.writes() == []


@pytest.mark.parametrize("verb", ["adopt", "release"])
@pytest.mark.parametrize("arguments", [(), ("-l", " "), ("a", "-l", "pool=t4")])
def test_nodes_are_chosen_by_name_or_by_selector(verb, arguments):
    done = run("node", verb, *arguments)
    assert (done.exit_code, "names or -l SELECTOR" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("labels", "warnings"),
    [
        ({}, []),
        ({MANAGER: "true", CONFIG: "all-disabled"}, ["MIG manager"]),
        ({MANAGER: "true", CONFIG: "all-1g.10gb"}, ["MIG manager", "in advance"]),
        ({MANAGER: "false", CONFIG: "all-enabled", "nvidia.com/mig-1g.10gb.count": "7"}, []),
        ({"nvidia.com/mig-1g.10gb.count": "7"}, ["in advance"]),
        ({"nvidia.com/mig.capable": "true", "nvidia.com/mig.strategy": "single"}, []),
        ({"nvidia.com/gpu.product": "A100-SXM4-40GB-MIG-1g.5gb"}, ["in advance"]),
        ({"cloud.google.com/gke-gpu-partition-size": "1g.5gb"}, ["in advance"]),
    ],
)
@on_virtual_time
async def test_what_will_fight_over_slices_is_a_warning(labels, warnings):
    fleet = Fleet()
    fleet.add_node("a", labels)
    await adopt(fleet, "a")
    assert all(words in line for words, line in zip(warnings, fleet.warned, strict=True))
    assert fleet.labels("a")[ENABLED] == "true"


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1beta1", "v1alpha3"])
@on_virtual_time
async def test_nvidias_dra_driver_is_noticed_before_any_pod_holds_a_claim(version):
    fleet, slices = Fleet(), f"/apis/resource.k8s.io/{version}/resourceslices"
    fleet.served.add(slices)
    for node, driver in {"a": "gpu.nvidia.com", "b": "compute-domain.nvidia.com"}.items():
        fleet.add_node(node)
        spec = {"nodeName": node, "driver": driver, "devices": [{"name": "gpu-0"}]}
        fleet.store(slices, {"metadata": {"name": node}, "spec": spec})
    await adopt(fleet, "a", "b")
    assert [line.partition(" offers")[0] for line in fleet.warned] == ["a: NVIDIA's DRA driver"]
    fleet.fail("GET", "resourceslices", 403)
    await adopt(fleet, "b")
    assert fleet.warned[-1].startswith("cannot tell whether NVIDIA's DRA driver")


def adopted(*names):
    fleet = Fleet()
    for name in names:
        fleet.add_node(name, {ENABLED: "true"}, specs.devices(name))
        fleet.add_agent(name)
    return fleet


async def daemon_set(fleet, names):
    while True:
        await asyncio.sleep(10)
        for name in names:
            if ENABLED not in fleet.labels(name):
                fleet.remove(f"{PODS}/agent-{name}")


@on_virtual_time
async def test_a_pool_is_released_together_but_for_the_node_with_a_tenant():
    names = [f"n{number}" for number in range(10)]
    fleet = adopted(*names)
    fleet.add_tenant("bert", "n3")
    with pytest.raises(RunError, match=r"not done: n3$"):
        await release(fleet, *names, dry_run=True)
    assert fleet.writes() == []
    async with running(daemon_set(fleet, names)):
        with pytest.raises(RunError, match=r"not done: n3$"):
            await release(fleet, *names)
    assert now_s() < 20
    assert [name for name in names if paths.gpunodes(name) in fleet.objects] == ["n3"]
    assert [name for name in names if ENABLED in fleet.labels(name)] == ["n3"]
    assert "spec" not in fleet.objects[paths.gpunodes("n3")]
    assert "n3: default/bert holds a card and must restart; run `gpuctl drain n3`" in fleet.said


@on_virtual_time
async def test_a_release_that_gave_up_can_be_run_again():
    fleet = adopted("a")
    with pytest.raises(RunError, match="for the agent on a to stop"):
        await release(fleet, "a")
    fleet.remove(f"{PODS}/agent-a")
    await release(fleet, "a")
    assert "gpuctl" not in str(fleet.objects)
