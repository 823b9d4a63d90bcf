"""Pods that `serve` binds by itself."""

import pytest

from tests.server.rig import NODES
from tests.simulation.api_server import pod_path
from tests.simulation.test_guarantees import CARD, job
from tests.simulation.world import staged
from tests.testbed import specs
from tests.virtual_time import on_virtual_time

SOFT = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": {}}]}
SPREAD = {"topologyKey": "rack", "maxSkew": 1}


def condition(world, name):
    (found,) = world.api.pods[name]["status"]["conditions"]
    return found


def events(world, name):
    return [line.split()[-1] for line in world.log if f" {name} event " in line]


async def admitted(world, scheduler="default-scheduler", **spec):
    pod = specs.pod("p", gpu=1)
    pod["spec"] |= {"schedulerName": scheduler, **spec}
    await world.leader.admit(pod)
    return pod


@pytest.mark.parametrize("hand_off", ["device-plugin", "dra"])
@on_virtual_time
async def test_pods_and_groups_start_with_no_kube_scheduler(hand_off):
    async with staged({"hand_off": hand_off}, a=4, b=4) as world:
        world.add_pod(name="one", namespace="default", ask=CARD, direct=True)
        job(world, "many", "default", 7, minimum=7, direct=True)
        await world.wait(10)
        assert len(world.ready()) == 8
        assert {p["spec"]["schedulerName"] for p in world.api.pods.values()} == {"gpuctl-direct"}
        assert events(world, "one") == events(world, "many-6") == ["Scheduled"]


@on_virtual_time
async def test_a_group_on_both_paths_starts_whole_or_not_at_all():
    async with staged(a=4) as world:
        job(world, "first", "default", 1, runs_s=100)
        await world.wait(5)
        job(world, "both", "default", 4, minimum=4, direct="some")
        await world.wait(60)
        assert not any(world.api.pods[f"both-{n}"]["spec"].get("nodeName") for n in range(4))
        assert "waits for its group" in condition(world, "both-1")["message"]
        await world.wait(80)
        assert len(world.ready("both")) == 4


@on_virtual_time
async def test_nothing_is_said_of_a_group_while_its_members_keep_coming():
    async with staged(a=8) as world:
        for number in range(8):
            member = specs.pod(f"m{number}", schedulerName="gpuctl-direct", **specs.member("g", 8))
            world.api.create_pod(member)
            await world.wait(0.1)
        await world.wait(10)
        assert {event for n in range(8) for event in events(world, f"m{n}")} == {"Scheduled"}


@on_virtual_time
async def test_a_waiting_pod_is_told_why_once():
    async with staged(a=1) as world:
        job(world, "turns", "default", 1, runs_s=20, direct=True)
        world.add_pod(name="large", namespace="default", ask={"gpu": 2}, direct=True)
        await world.wait(5)
        said, pod = condition(world, "large"), world.api.pods["large"]
        assert (said["status"], said["reason"]) == ("False", "Unschedulable")
        assert said["message"].startswith("0/1 nodes are available: ")
        await world.wait(900)
        assert world.api.pods["large"] == pod and events(world, "large") == ["FailedScheduling"]


@on_virtual_time
async def test_it_preempts_and_names_its_node_meanwhile():
    async with staged(a=1) as world:
        job(world, "low", "default", 1, grace_s=60)
        await world.wait(10)
        world.add_pod(name="high", namespace="default", ask=CARD, priority=9, direct=True)
        await world.wait(2)
        assert world.api.pods["high"]["status"]["nominatedNodeName"] == "a"
        await world.wait(70)
        assert world.ready() == {"high": "a"}


@on_virtual_time
async def test_room_that_another_scheduler_has_nominated_is_left_to_its_pod():
    async with staged(a=1) as world:
        cpus = world.api.objects[f"{NODES}/a"]["status"]["allocatable"]["cpu"]
        other = specs.pod("other", cpu=cpus)
        other["spec"]["containers"][0]["resources"]["limits"] = {}
        other["spec"] |= {"schedulerName": "default-scheduler", "terminationGracePeriodSeconds": 0}
        world.api.create_pod(other)
        world.api.change(pod_path(other), {"status": {"nominatedNodeName": "a"}})
        await world.wait(1)
        world.add_pod(name="p", namespace="default", ask=CARD, direct=True)
        await world.wait(20)
        assert not world.ready() and "CPU" in condition(world, "p")["message"]
        world.api.remove(pod_path(other))
        await world.wait(10)
        assert world.ready() == {"p": "a"}


@on_virtual_time
async def test_a_node_that_is_cordoned_before_the_binding_gets_no_pod():
    async with staged(a=1) as world:
        world.fail("POST", "binding", 429, 1)
        world.add_pod(name="p", namespace="default", ask=CARD, direct=True)
        await world.wait(0.25)
        world.drain("a")
        await world.wait(60)
        assert not world.api.pods["p"]["spec"].get("nodeName")


@on_virtual_time
async def test_a_node_whose_cpu_is_taken_before_the_binding_gets_no_pod():
    async with staged(a=1, b=1) as world:
        cpus = world.api.objects[f"{NODES}/a"]["status"]["allocatable"]["cpu"]
        world.fail("POST", "binding", 429, 1)
        world.add_pod(name="p", namespace="default", ask=CARD, direct=True)
        await world.wait(0.25)
        world.api.create_pod(specs.pod("other", specs.container(gpu=None, cpu=cpus), nodeName="a"))
        await world.wait(60)
        assert world.ready("p") == {"p": "b"} and events(world, "p") == ["Scheduled"]


@pytest.mark.parametrize(
    ("spec", "is_direct"),
    [
        ({}, True),
        ({"nodeSelector": {"rack": "x"}, "hostNetwork": True}, True),
        ({"topologySpreadConstraints": [SPREAD | {"whenUnsatisfiable": "DoNotSchedule"}]}, True),
        ({"topologySpreadConstraints": [SPREAD | {"whenUnsatisfiable": "ScheduleAnyway"}]}, False),
        ({"affinity": {"nodeAffinity": SOFT}}, False),
        ({"volumes": [{"name": "v", "emptyDir": {}}]}, True),
        ({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "bound"}}]}, True),
        ({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "new"}}]}, False),
        ({"volumes": [{"name": "v", "ephemeral": {}}]}, False),
        ({"resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}]}, False),
        ({"tolerations": [{"key": "age", "operator": "Gt", "value": "1"}]}, False),
        ({"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}, False),
        ({"schedulingGroup": {"podGroupName": "g"}}, False),
        ({"neverSeen": {}}, False),
        ({"scheduler": "gpuctl"}, False),
    ],
)
@on_virtual_time
async def test_the_webhook_chooses_by_the_allow_list(spec, is_direct):
    async with staged(a=1) as world:
        claim = {"metadata": {"name": "bound", "namespace": "default"}}
        claim |= {"spec": {"volumeName": "v"}, "status": {"phase": "Bound"}}
        world.leader.state.rules.set_object("PersistentVolumeClaim", claim)
        chosen = (await admitted(world, **spec))["spec"]["schedulerName"]
        assert chosen == ("gpuctl-direct" if is_direct else "gpuctl")


@on_virtual_time
async def test_the_webhook_revises_its_own_choice_and_can_be_told_to_make_none():
    async with staged(a=1) as world:
        pod = await admitted(world)
        pod["spec"]["affinity"] = {"nodeAffinity": SOFT}
        await world.leader.admit(pod)
        assert pod["spec"]["schedulerName"] == "gpuctl"
    async with staged({"direct": False}, a=1) as world:
        assert (await admitted(world))["spec"]["schedulerName"] == "gpuctl"


@pytest.mark.parametrize(
    ("spec", "named"),
    [({"affinity": {"nodeAffinity": SOFT}}, "preferredDuring"), ({"new": 1}, "spec.new")],
)
@on_virtual_time
async def test_a_pod_that_names_it_and_is_off_the_list_waits_and_is_told_why(spec, named):
    async with staged(a=1) as world:
        world.api.create_pod(await admitted(world, "gpuctl-direct", **spec))
        await world.wait(30)
        assert not world.ready() and named in condition(world, "p")["message"]


@on_virtual_time
async def test_a_pod_that_changes_while_it_waits_still_gets_its_condition():
    async with staged(a=1) as world:
        world.fail("PATCH", "/status", 409, 1)
        world.add_pod(name="p", namespace="default", ask={"gpu": 2}, direct=True)
        await world.wait(5)
        assert world.api.count("PATCH", "/status") == 1
        world.change("p", metadata={"labels": {"edited": "yes"}})
        await world.wait(5)
        assert condition(world, "p")["reason"] == "Unschedulable"
