"""Adopting and releasing several nodes at once."""

import asyncio

import pytest

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.operations import membership
from gpuctl.operations.cordon import cordon
from tests.fake_api import PODS
from tests.operations.fleet import Fleet
from tests.running import run
from tests.testbed import specs
from tests.virtual_time import now_s, on_virtual_time, running

ENABLED = "gpuctl.io/enabled"
MANAGER, CONFIG = "nvidia.com/gpu.deploy.mig-manager", "nvidia.com/mig.config"


async def adopt(fleet, *named, selector="", dry_run=False):
    nodes = await membership.select_nodes(fleet, named, selector)
    await membership.adopt(
        fleet, nodes, "default", fleet.said.append, fleet.warned.append, dry_run=dry_run
    )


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
        ({MANAGER: "false", CONFIG: "all-1g.10gb"}, ["in advance"]),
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
    with pytest.raises(RunError, match=r"not done: a$"):
        await adopt(fleet, "a", "b")
    assert fleet.said[0].startswith("a: NVIDIA's DRA driver offers")
    fleet.fail("GET", "resourceslices", 403)
    await adopt(fleet, "b")
    assert fleet.warned[-1].startswith("cannot tell whether NVIDIA's DRA driver")


@on_virtual_time
async def test_a_mig_manager_that_would_destroy_tenants_slices_is_in_the_way():
    fleet = Fleet()
    fleet.add_node("a", {MANAGER: "true", CONFIG: "all-enabled"})
    with pytest.raises(RunError, match="1 thing in the way"):
        await adopt(fleet, "a")
    assert f"{MANAGER}=false" in fleet.said[0] and ENABLED not in fleet.labels("a")


@pytest.mark.parametrize(("plugin", "warned"), [({}, 1), ({"enabled": False}, 0)])
@on_virtual_time
async def test_the_operators_plugin_must_be_off_in_its_policy_and_not_by_a_label(plugin, warned):
    fleet, policies = Fleet(), "/apis/nvidia.com/v1/clusterpolicies"
    fleet.served.add(policies)
    fleet.store(policies, {"metadata": {"name": "p"}, "spec": {"devicePlugin": plugin}})
    parts = {"device-plugin": "false", "operator-validator": "true"}
    fleet.add_node("a", {f"nvidia.com/gpu.deploy.{part}": on for part, on in parts.items()})
    await adopt(fleet, "a")
    assert ["devicePlugin.enabled=false" in line for line in fleet.warned] == [True] * warned


@pytest.mark.parametrize(("setting", "warnings"), [("", 0), ("readyForAutoscaler: false", 1)])
@on_virtual_time
async def test_a_clouds_node_gets_a_warning_only_if_it_would_seem_unready(setting, warnings):
    fleet, data = Fleet(), {"gpuctl.yaml": f"{setting}\nofALaterRelease: 1"}
    stored = {"metadata": {"name": "gpuctl"}, "data": data}
    fleet.store("/api/v1/namespaces/default/configmaps", stored)
    fleet.add_node("a", {"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"})
    await adopt(fleet, "a")
    assert len(fleet.warned) == warnings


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
async def test_a_release_leaves_the_bad_cards_cordons_on_the_node():
    fleet = adopted("a")
    await cordon(fleet, "a", ["0"], "fan", fleet.said.append)
    async with running(daemon_set(fleet, ["a"])):
        await release(fleet, "a")
    annotations = fleet.objects[paths.nodes("a")]["metadata"]["annotations"]
    assert annotations == {"gpuctl.io/cordoned-cards": '{"GPU-a-0": "fan"}'}
    assert "another device plugin would offer it" in fleet.said[-2]


@on_virtual_time
async def test_a_release_that_gave_up_can_be_run_again():
    fleet = adopted("a")
    with pytest.raises(RunError, match="for the agent on a to stop"):
        await release(fleet, "a")
    fleet.remove(f"{PODS}/agent-a")
    await release(fleet, "a")
    assert "gpuctl" not in str(fleet.objects)
