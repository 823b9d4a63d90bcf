import asyncio

import pytest

from gpuctl import read_request
from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.operations.probe import ProbeOptions, probe
from tests.fake_api import PODS
from tests.operations.fleet import Fleet, booked
from tests.testbed import specs
from tests.virtual_time import on_virtual_time, running

GOOD = "memory=64\nuvm=yes\nlibrary=/usr/lib64/libcuda.so.1\ndevice=/dev/nvidia1\n"
SLICE = {"name": "1g.10gb", "memoryMiB": 9728, "computeSlices": 1, "size": 1, "starts": [0]}


def exited(report):
    state = {"terminated": {"reason": "Completed", "message": report}}
    return {"phase": "Succeeded", "containerStatuses": [{"name": "probe", "state": state}]}


async def probed(status, **card):
    """The verdict or the error, and the pod, if that pod comes to this status."""
    fleet, made = Fleet(), []
    fleet.add_node("n", cards=[each | card for each in specs.devices("n", 2)])
    fleet.add_agent("n", imagePullSecrets=[{"name": "pull"}], runtimeClassName="agents")
    settings = {"metadata": {"name": "gpuctl"}, "data": {"gpuctl.yaml": "podRuntimeClass: users"}}
    fleet.store("/api/v1/namespaces/default/configmaps", settings)

    async def kubelet():
        while True:
            await asyncio.sleep(3)
            for name, pod in fleet.pods.items():
                if name.startswith("gpuctl-probe-") and not made:
                    made.append(fleet.store(PODS, booked(pod, "n", 1, 64) | {"status": status}))

    async with running(kubelet()):
        try:
            verdict = await probe(fleet, "n", ProbeOptions(namespace="default"))
        except RunError as error:
            verdict = f"error: {error}"
    assert list(fleet.pods) == ["agent-n"]
    return verdict, made[0] if made else None


@on_virtual_time
async def test_a_pod_that_sees_its_card_and_the_driver_proves_the_node():
    verdict, pod = await probed(exited(GOOD))
    assert verdict == "n works: a pod got 64 MiB of GPU 1, /dev/nvidia1 and /usr/lib64/libcuda.so.1"
    assert pod["spec"]["containers"][0]["image"] == "agent:1"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
    assert pod["spec"]["runtimeClassName"] == "users"
    assert pod["spec"]["priorityClassName"] == "gpuctl-no-preemption"


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (exited(GOOD.replace("library", "other")), "saw no libcuda.so.1;"),
        (exited(GOOD.replace("uvm=yes", "")), "saw no /dev/nvidia-uvm"),
        (exited(GOOD + "device=/dev/nvidia0\n"), "saw 2 device nodes for its one card;"),
        (exited(GOOD.replace("=64", "=")), "saw no GPUCTL_MEMORY_MIB of 64;"),
        ({"phase": "Failed", "message": "unresolvable CDI"}, "failed on n: unresolvable CDI"),
        (
            {"containerStatuses": [{"state": {"waiting": {"reason": "ErrImagePull"}}}]},
            "waited 300 s for the probe pod on n: ErrImagePull",
        ),
    ],
)
@on_virtual_time
async def test_a_failed_probe_says_what_was_wrong(status, words):
    verdict, _ = await probed(status)
    assert verdict.startswith("error: ") and words in verdict


@on_virtual_time
async def test_the_probe_asks_for_what_the_node_can_give():
    _, pod = await probed(exited(GOOD), mig={"profiles": [SLICE | {"max": 7}]})
    assert read_request(pod).shape.asks[0].mig == "auto"
    verdict, pod = await probed(exited(GOOD), healthy=False, fault="Xid 79")
    assert (verdict, pod) == ("error: no card of n is in service: Xid 79", None)


@on_virtual_time
async def test_the_probe_waits_for_a_switch_of_hand_off_to_end():
    fleet, out = Fleet(), {"healthy": False, "fault": "switching to dra"}
    fleet.add_node("n", cards=[each | out for each in specs.devices("n", 1)])
    fleet.change(paths.gpunodes("n"), {"status": {"switchingTo": "dra"}})

    async def agent():
        await asyncio.sleep(60)
        back = {"switchingTo": None, "devices": specs.devices("n", 1)}
        fleet.change(paths.gpunodes("n"), {"status": back})

    async with running(agent()):
        with pytest.raises(RunError, match="no agent pod"):  # the check that follows the cards'
            await probe(fleet, "n", ProbeOptions(namespace="default"))
