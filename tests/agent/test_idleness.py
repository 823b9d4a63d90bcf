"""Which pods the agent calls idle: from NVML's answers, from samples, and as a whole."""

import asyncio
import os
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
from msgspec.structs import replace

from gpuctl.agent.enforcement.idleness import Idleness
from gpuctl.agent.gpu import cgroups
from gpuctl.agent.gpu.base import Process, Sample
from gpuctl.agent.gpu.emulator import Workload
from gpuctl.objects.gpupods import HOLDING
from tests.agent.rigs import NvmlRig
from tests.agent.tenancy import tenant
from tests.agent.whole import Node
from tests.virtual_time import on_virtual_time

OWNERS = {1: ("uid-a", "id-a"), 2: ("uid-b", "id-b"), 3: ("uid-unbooked", "id-c")}
PODS = [replace(tenant(name), state=HOLDING) for name in "ab"]
RESTING = Process(1, 500, 0, active=False)


def sample(*processes, **fields):
    return Sample(0, 0, processes, **{"activity_known": True} | fields)


async def feed(idleness, seconds, each):
    """The names of the pods that are idle after that long with such samples."""
    for _ in range(seconds // 2):
        await asyncio.sleep(2)
        idleness.follow(PODS)
        idleness.take("GPU-a", each)
    return "".join(pod.name for pod in PODS if idleness.since(pod))


@pytest.mark.parametrize(
    ("once", "still_idle"),
    [
        pytest.param(sample(RESTING), "ab", id="nothing"),
        pytest.param(sample(replace(RESTING, active=True)), "b", id="use that rounds to 0%"),
        pytest.param(sample(replace(RESTING, active=None)), "b", id="use that is not measured"),
        pytest.param(sample(replace(RESTING, memory_mib=502)), "b", id="an allocation"),
        pytest.param(sample(), "b", id="a process that ends"),
        pytest.param(sample(RESTING, replace(RESTING, pid=2)), "a", id="a new process"),
        pytest.param(sample(RESTING, Process(3, 9, active=True)), "ab", id="another pod's work"),
        pytest.param(sample(RESTING, Process(9, 9, active=True)), "", id="untraceable work"),
        pytest.param(sample(RESTING, activity_known=False), "", id="unexplained work"),
        pytest.param(sample(processes_known=False), "", id="no list of processes"),
        pytest.param(None, "", id="a failed sample"),
    ],
)
@on_virtual_time
async def test_one_sign_of_use_or_one_doubt_starts_the_minute_again(once, still_idle):
    idleness = Idleness(OWNERS.get, 2)
    assert await feed(idleness, 60, sample(RESTING)) == ""
    assert await feed(idleness, 2, sample(RESTING)) == "ab"
    assert await feed(idleness, 2, once) == still_idle
    assert await feed(idleness, 58, sample(RESTING)) == still_idle
    assert await feed(idleness, 4, sample(RESTING)) == "ab"


@on_virtual_time
async def test_a_gap_is_busy_and_the_reported_time_stands_still():
    idleness = Idleness(OWNERS.get, 2)
    await feed(idleness, 100, sample())
    since = idleness.since(PODS[0])
    assert 96 <= (datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds() <= 100
    await feed(idleness, 100, sample())
    assert idleness.since(PODS[0]) == since
    await asyncio.sleep(11)
    assert idleness.since(PODS[0]) == ""
    assert await feed(idleness, 60, sample()) == ""


@on_virtual_time
async def test_the_gpupod_follows_use_and_a_restart_makes_no_pod_look_idle(tmp_path, monkeypatch):
    def idle():
        return "".join(name for name in "ab" if "idleSince" in node.gpupod(name))

    node = Node(tmp_path)
    monkeypatch.setattr(cgroups, "container_in", lambda _: ("a", "id-a"))
    node.rig.run(0, Workload(500, os.getpid(), 1))
    async with node.agent():
        await node.run("a")
        await node.run("b")
        await asyncio.sleep(50)
        assert idle() == ""
        await asyncio.sleep(20)
        assert idle() == "b"
        node.rig.run(0, Workload(500, os.getpid(), 0))
        await asyncio.sleep(100)
        writes = node.api.count("PATCH", "gpupods")
        await asyncio.sleep(100)
        assert (idle(), node.api.count("PATCH", "gpupods")) == ("ab", writes)
    await asyncio.sleep(3600)
    async with node.agent():
        assert idle() == ""
        await asyncio.sleep(65)
        assert idle() == "ab"
        node.rig.run(0, Workload(500, os.getpid(), 1))
        await asyncio.sleep(3.5)
        assert idle() == "b"


@on_virtual_time
async def test_a_slice_is_never_idle(tmp_path):
    node = Node(tmp_path, "2xa100-mig")
    async with node.agent():
        await node.run("a", mig={"profile": "1g.10gb", "start": 6, "size": 1}, memory_mib=9728)
        await asyncio.sleep(70)
        assert "idleSince" not in node.gpupod("a")


def logged(pid):
    return {"ProcessUtilization": [SimpleNamespace(pid=pid, timeStamp=1, smUtil=0)]}


@pytest.mark.parametrize(
    ("answers", "active", "known"),
    [
        pytest.param({}, False, True, id="at rest"),
        pytest.param(logged(1), True, True, id="video, or less than 1%"),
        pytest.param(logged(0), False, True, id="an unfilled entry"),
        pytest.param(logged(7), False, False, id="a process that has ended"),
        pytest.param({"UtilizationRates": SimpleNamespace(gpu=3)}, False, False, id="not logged"),
        pytest.param({"DecoderUtilization": [3, 1]}, False, False, id="video that is not logged"),
        pytest.param(logged(1) | {"JpgUtilization": [3, 1]}, True, False, id="JPEG"),
        pytest.param(
            {"MPSComputeRunningProcesses_v3": [SimpleNamespace(pid=1, usedGpuMemory=0)]},
            None,
            True,
            id="MPS",
        ),
    ],
)
def test_what_nvml_says_of_a_process_that_is_at_0_percent(tmp_path, answers, active, known):
    rig = NvmlRig(tmp_path, "1xt4")
    rig.run(0, Workload(900, 1, 0))
    driver = rig.driver()
    driver.cards()
    calls = {f"nvmlDeviceGet{name}": mock.Mock(return_value=it) for name, it in answers.items()}
    with mock.patch.dict(vars(pynvml), calls):
        found = driver.sample(rig.uuids[0])
    assert ([each.active for each in found.processes], found.activity_known) == ([active], known)
