"""Pods that a kubelet fails because another scheduler's pod got the node's CPU first."""

import asyncio

import pytest

from gpuctl.kube import paths
from gpuctl.kube.client import ApiError
from tests.simulation.api_server import phase
from tests.simulation.test_direct import events
from tests.simulation.test_guarantees import CARD, job
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time

COPIES = paths.config_maps("gpuctl-system")
NEVER = {"restartPolicy": "Never"}


def written_by(manager, field="f:restartPolicy"):
    return {"managedFields": [{"manager": manager, "fieldsV1": {"f:spec": {field: {}}}}]}


async def lose(world, times=1, **terms):
    """Returns the UID of the pod `p`, which has just failed."""
    world.take_cpu("p", times)
    world.add_pod(name="p", namespace="default", ask=CARD, **{"direct": True} | terms)
    await world.wait(2)
    assert phase(world.api.pods["p"]) == "Failed"
    return uid_of(world)


def uid_of(world):
    return world.api.pods["p"]["metadata"]["uid"]


async def until_called(world, method, part):
    while not world.api.count(method, part):
        await asyncio.sleep(0.0005)


@pytest.mark.parametrize(
    ("hand_off", "terms"),
    [
        ("device-plugin", {}),
        ("device-plugin", {"direct": False}),
        ("dra", {}),
        ("dra", {"claims": 1}),
    ],
)
@on_virtual_time
async def test_a_pod_with_no_owner_runs_under_its_own_name(hand_off, terms):
    async with staged({"hand_off": hand_off}, a=1) as world:
        first = await lose(world, **terms)
        await world.wait(30)
        assert world.ready() == {"p": "a"} and "Recreated" in events(world, "p")
        assert world.api.pods["p"]["metadata"]["annotations"]["gpuctl.io/recreated-from"] == first
        assert not world.all(COPIES)


@pytest.mark.parametrize("add", ["add_deployment", "add_stateful_set"])
@on_virtual_time
async def test_a_pod_with_an_owner_is_left_to_it(add):
    async with staged(a=2) as world:
        world.take_cpu("web")
        getattr(world, add)(name="web", namespace="default", ask=CARD, surge=0, direct=True)
        await world.wait(60)
        assert len(world.ready()) == 1 and not world.api.count("DELETE")


@pytest.mark.parametrize(("times", "counted"), [(1, 0), (3, 0), (5, 2)])
@on_virtual_time
async def test_a_job_counts_no_failure_unless_one_node_goes_on_failing_its_pods(times, counted):
    async with staged(a=1) as world:
        world.take_cpu("j", times)
        job(world, "j", "default", 1, direct=True)
        await world.wait(30)
        assert len(world.ready()) == 1 and len(world.workloads["j"].failed) == counted


@on_virtual_time
async def test_a_job_that_names_its_node_has_lost_no_race():
    async with staged(a=1) as world:
        world.take_cpu("j", 1)
        job(world, "j", "default", 1, direct=True)
        await until_called(world, "POST", "/binding")
        (name,) = world.api.pods
        world.change(name, metadata=written_by("kube-controller-manager", "f:nodeName"))
        await world.wait(30)
        assert len(world.workloads["j"].failed) == 1


@on_virtual_time
async def test_a_pod_is_not_made_again_for_ever():
    async with staged(a=1) as world:
        await lose(world, times=100)
        await world.wait(3000)
        assert events(world, "p").count("Recreated") == 3 and not world.all(COPIES)


@pytest.mark.parametrize(
    ("patch", "comes_back"),
    [
        ({"spec": NEVER, "metadata": written_by("kubectl-client-side-apply")}, True),
        ({"spec": {"restartPolicy": "OnFailure"}, "metadata": written_by("hub")}, True),
        ({"spec": NEVER, "metadata": written_by("workflow-engine")}, False),
        ({"spec": NEVER, "metadata": written_by("kubectl-edit", "f:tolerations")}, False),
        ({"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}}, False),
        ({"metadata": written_by("kubectl-run", "f:nodeName")}, False),
        ({"status": {"reason": "Evicted"}}, False),
        ({"status": {"startTime": "2025-12-31T00:00:00Z"}}, False),
        ({"status": {"containerStatuses": [{"state": {"terminated": {}}}]}}, False),
        ({"spec": {"schedulerName": "default-scheduler"}}, False),
    ],
)
@on_virtual_time
async def test_only_a_pod_that_never_ran_and_that_nobody_retries_comes_back(patch, comes_back):
    async with staged(a=1) as world:
        first = await lose(world)
        world.change("p", **patch)
        await world.wait(700)
        assert (uid_of(world) != first) == bool(world.ready()) == comes_back


@on_virtual_time
async def test_a_copy_of_kubectls_pod_comes_back_too():
    async with staged(a=1) as world:
        await lose(world, times=2)
        world.change("p", spec=NEVER, metadata=written_by("kubectl-run"))
        await world.wait(60)
        assert world.ready() == {"p": "a"}


@on_virtual_time
async def test_the_setting_leaves_it_failed():
    async with staged({"recreate_pods": False}, a=1) as world:
        first = await lose(world)
        await world.wait(60)
        assert uid_of(world) == first and not world.api.count("GET", "configmaps")


@pytest.mark.parametrize("call", [("POST", "binding"), ("POST", "configmaps"), ("DELETE", "pods")])
@on_virtual_time
async def test_a_pod_that_its_author_deletes_meanwhile_stays_deleted(call):
    async with staged(a=1) as world:
        await lose(world)
        await until_called(world, *call)
        world.remove("p")
        await world.wait(100)
        assert not world.api.pods and not world.all(COPIES)


STEPS = [("POST", "configmaps"), ("DELETE", "pods"), ("GET", "lost-pod-"), ("DELETE", "lost-pod-")]


@pytest.mark.parametrize("call", STEPS)
@pytest.mark.parametrize("how", ["crash", "fail_over"])
@on_virtual_time
async def test_a_successor_finishes_from_any_step(how, call):
    async with staged(has_standby=how == "fail_over", a=1) as world:
        await lose(world)
        await until_called(world, *call)
        getattr(world, how)(15)
        await world.wait(100)
        assert world.ready() == {"p": "a"} and not world.all(COPIES)


@pytest.mark.parametrize("call", [*STEPS, ("POST", "default/pods")])
@pytest.mark.parametrize("how", [409, 500, "landed", "late"])
@on_virtual_time
async def test_a_call_that_fails_is_made_again(how, call):
    async with staged(a=1) as world:
        await lose(world)
        world.fail(*call, how, 2)
        await world.wait(200)
        assert world.ready() == {"p": "a"} and (how == 409 or not world.all(COPIES))


@on_virtual_time
async def test_the_failed_pod_stays_for_as_long_as_its_copy_would_be_refused():
    async def refuse(_):
        raise ApiError(403, "exceeded quota")

    async with staged(a=1) as world:
        first, admit, world.api.admit = await lose(world), world.api.admit, refuse
        await world.wait(100)
        assert uid_of(world) == first and events(world, "p").count("NotRecreated") == 1
        world.api.admit = admit
        await world.wait(60)
        assert world.ready() == {"p": "a"}
