"""The `library` level and `GPUCTL_MEMORY_FRACTION`, with real processes over the stand-ins."""

import asyncio
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from gpuctl import InputError, read_request
from gpuctl.agent.enforcement.fraction import memory_fraction
from gpuctl.agent.gpu import cgroups
from gpuctl.agent.gpu.emulator import Workload
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Card, MigSlice
from gpuctl.kube import paths
from tests.agent.rigs import NvmlRig
from tests.agent.whole import NODE, Node
from tests.fake_api import PODS
from tests.gpu import doubles
from tests.running import ROOT
from tests.testbed import hosts, specs
from tests.virtual_time import on_virtual_time

LIBRARY, CACHE = "/usr/local/vgpu/libvgpu.so", "/usr/local/vgpu/limits.cache"
SHARE = {"memory_mib": 4096}


@pytest.fixture
def node(tmp_path):
    return with_library(Node(tmp_path, limit_library="/libvgpu.so"))


def with_library(node):
    node.host.mkdir(exist_ok=True)
    shutil.copy(doubles.limit_library_double(), node.host / "libvgpu.so")
    return node


def files(node, reply):
    """By its path in the container, where each mounted file is."""
    return {m.container_path: node.host / m.host_path.lstrip("/") for m in reply.mounts}


def level(node, name="a"):
    return node.gpupod(name)["containers"][0]["devices"][0]["enforcement"]


@contextlib.contextmanager
def process(node, monkeypatch, reply, *mibs, **variables):
    """One of the container's, as its loader would start it. It gives the line that it prints."""
    (folder := node.state / "cuda").mkdir(exist_ok=True)
    mounted = files(node, reply)
    env = dict(reply.envs) | {
        "LD_LIBRARY_PATH": str(doubles.cuda_library().parent),
        "NVML_DOUBLE_STATE": str(NvmlRig(folder, "4xt4").state),
        "LD_PRELOAD": str(mounted[LIBRARY]),
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": str(mounted[CACHE]),
    }
    command = [doubles.allocating_program(), *map(str, mibs)]
    monkeypatch.setattr(cgroups, "container_in", lambda _: ("a", "id-a"))
    with subprocess.Popen(command, env=env | variables, stdout=subprocess.PIPE, text=True) as run:
        try:
            line = run.stdout.readline().strip()
            node.rig.run(0, Workload(500, run.pid))
            yield line
        finally:
            run.kill()


@on_virtual_time
async def test_a_container_is_limited_only_once_the_library_has_loaded(node, monkeypatch):
    async with node.agent():
        reply = await node.run("a", **SHARE)
        assert files(node, reply)["/etc/ld.so.preload"].read_text() == f"{LIBRARY}\n"
        await asyncio.sleep(10)
        assert level(node) == "watchdog"
        with process(node, monkeypatch, reply, 5000, 3000) as line:
            assert line == "1 of 4096 MiB, 5000 refused, 3000 granted"
            await asyncio.sleep(10)
            assert (level(node), node.api.events("a")) == ("library", [])
        assert {card["enforcement"] for card in node.status()["devices"]} == {"watchdog"}
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(3)
        assert not files(node, reply)[LIBRARY].exists()


@pytest.mark.parametrize(
    "variables",
    [{"LD_PRELOAD": ""}, {"CUDA_DEVICE_MEMORY_LIMIT_0": "9000m"}],
    ids=["not loaded", "raised by the pod"],
)
@on_virtual_time
async def test_a_process_that_is_not_held_to_the_share_is_reported(node, monkeypatch, variables):
    async with node.agent():
        reply = await node.run("a", **SHARE)
        with process(node, monkeypatch, reply, 5000, **variables) as line:
            assert line.endswith("5000 granted")
            await asyncio.sleep(10)
            assert (level(node), node.api.events("a")) == ("watchdog", ["GpuLimitNotSet"])


@on_virtual_time
async def test_the_watchdog_stays_behind_the_library(node, monkeypatch):
    async with node.agent():
        with process(node, monkeypatch, await node.run("a", **SHARE)):
            await asyncio.sleep(10)
            assert level(node) == "library"
            node.rig.run(0, Workload(9000, os.getpid()))
            await asyncio.sleep(40)
            assert node.gpupod("a")["eviction"]["reason"] == "Overuse"


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: None,
        lambda whole: b"<html>not found</html>",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:18] + b"\xff\x00" + whole[20:],
        lambda whole: doubles.cuda_library().read_bytes(),
    ],
    ids=["missing", "no library", "cut short", "another processor", "another library"],
)
@on_virtual_time
async def test_an_unusable_library_is_reported_and_never_mounted(node, damage):
    content = damage((source := node.host / "libvgpu.so").read_bytes())
    source.unlink() if content is None else source.write_bytes(content)
    async with node.agent():
        reply = await node.run("a", **SHARE)
        await asyncio.sleep(10)
        assert (files(node, reply), reply.envs["GPUCTL_MEMORY_FRACTION"]) == ({}, "0.273577")
        assert (level(node), node.api.events("a")) == ("watchdog", ["GpuLimitNotSet"])
        assert node.api.events(NODE) == ["GpuLimitLibraryUnusable"]


@pytest.mark.parametrize(
    "wish, compute, limit",
    [("true", 30, "30"), ("memory", 30, "0"), ("false", 30, None), ("true", 100, None)],
)
@on_virtual_time
async def test_a_pod_can_decline_it_and_a_whole_card_needs_none(node, wish, compute, limit):
    allowed = {"gpuctl.io/may-decline-library": "true"}
    node.api.change(paths.namespaces("default"), {"metadata": {"labels": allowed}})
    async with node.agent():
        reply = await node.run("a", compute=compute, annotations={"gpuctl.io/library-limit": wish})
    assert reply.envs.get("CUDA_DEVICE_SM_LIMIT") == limit
    assert bool(reply.mounts) == (limit is not None)


@pytest.mark.parametrize("wish", ["false", "memory"])
@on_virtual_time
async def test_a_pod_cannot_decline_it_unless_its_namespace_may(node, wish):
    async with node.agent():
        reply = await node.run("a", compute=30, annotations={"gpuctl.io/library-limit": wish})
    assert (reply.envs["CUDA_DEVICE_SM_LIMIT"], node.api.events("a")) == ("30", ["GpuLimitKept"])


@on_virtual_time
async def test_no_two_containers_share_a_file_and_none_can_fill_the_disk(node):
    async with node.agent():
        mine, theirs = [files(node, await node.run(name, **SHARE)) for name in "ab"]
        assert set(mine.values()).isdisjoint(theirs.values())
        folder, outside = mine["/tmp/vgpulock"], node.host / "libvgpu.so"
        (folder / "lock").touch()
        (folder / "hoard").mkdir()
        (folder / "hoard/file").write_text("data")
        (folder / "link").symlink_to(node.host)
        os.truncate(mine[CACHE], 2**30)
        await asyncio.sleep(2)
        assert [each.name for each in folder.iterdir()] == ["lock"] and outside.exists()
        assert mine[CACHE].stat().st_size <= 16 * 2**20


@on_virtual_time
async def test_by_the_variable_it_finds_the_driver_whatever_the_toolkit_leaves_out(node):
    hosts.driver(node.host, hosts.LIBRARIES, "the host")
    async with node.agent():
        mounted = files(node, await node.run("a", **SHARE))
        assert files(node, await node.run("whole", card=1, compute=100)) == {}
    for name in ("libcuda.so", "libnvidia-ml.so"):
        assert mounted[f"/usr/lib/{name}.1"].read_text() == f"{name} of the host\n"


def test_a_wish_that_cannot_be_meant_is_refused():
    with pytest.raises(InputError, match='write "false" or "memory"'):
        read_request(specs.pod("a", annotations={"gpuctl.io/library-limit": "no"}))


@on_virtual_time
async def test_the_drivers_own_limit_wins(node):
    node.rig.offer_limits()
    async with node.agent():
        reply = await node.run("a", **SHARE)
    assert (reply.envs["NVIDIA_GPU_MEMORY_LIMIT"], files(node, reply)) == ("4096", {})
    assert reply.envs["GPUCTL_MEMORY_FRACTION"] == "1"


@on_virtual_time
async def test_a_containers_copy_outlasts_an_upgrade_and_comes_back_after_a_loss(node):
    async with node.agent():
        mounted = files(node, await node.run("a", **SHARE))
        first = mounted[LIBRARY].read_bytes()
        (node.host / "libvgpu.so").write_bytes(first + b"newer")
        await node.kubelet.handlers.check_start(frozenset({"slot-a"}))
        assert mounted[LIBRARY].read_bytes() == first
        shutil.rmtree(node.host / "var")
        await node.kubelet.handlers.check_start(frozenset({"slot-a"}))
        assert all(map(Path.exists, mounted.values()))


@on_virtual_time
async def test_under_dra_the_pods_spec_has_the_same_files(tmp_path):
    node = with_library(Node(tmp_path, limit_library="/libvgpu.so", hand_off="dra"))
    async with node.agent():
        edits = await node.prepare("a", **SHARE)
    writable = {each["containerPath"]: "rw" in each["options"] for each in edits["mounts"]}
    assert writable == {
        LIBRARY: False,
        "/etc/ld.so.preload": False,
        CACHE: True,
        "/tmp/vgpulock": True,
    }
    assert edits["env"]["CUDA_DEVICE_MEMORY_LIMIT_0"] == "4096m"


@pytest.mark.parametrize(
    "shares, fraction",
    [
        ([(4096, 0, 16384)], "0.25"),
        ([(1, 0, 294912)], "0.000003"),
        ([(8192, 0, 16384), (8192, 0, 81920)], "0.1"),
        ([(14972, 100, 14972)], "1"),
        ([(0, 30, 0)], "0.3"),
    ],
)
def test_the_fraction_is_the_least_share_of_a_card(shares, fraction):
    pairs = [
        (Grant("main", "u", mib, compute), Card(uuid="u", index=0, model="", memory_mib=size))
        for mib, compute, size in shares
    ]
    assert memory_fraction(pairs) == fraction


def test_a_slice_has_all_that_it_sees():
    grant = Grant("main", "u", 9728, 14, MigSlice("1g.10gb", 6, 1))
    assert memory_fraction([(grant, Card(uuid="u", index=0, model="", memory_mib=81100))]) == "1"


def test_the_vllm_example_passes_nine_tenths_of_the_fraction(tmp_path):
    (main,) = yaml.safe_load((ROOT / "examples/vllm.yaml").read_text())["spec"]["containers"]
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "vllm").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GPUCTL_MEMORY_FRACTION": "0.5"}
    said = subprocess.check_output([*main["command"], *main["args"]], env=env, text=True)
    assert said.endswith("--gpu-memory-utilization 0.45\n")
