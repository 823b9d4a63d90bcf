"""Whose memory is whose, and what the watchdog does about it."""

import asyncio

import pytest
from msgspec.structs import replace

from gpuctl.agent.enforcement.usage import Usage
from gpuctl.agent.gpu.base import Process, Sample
from gpuctl.objects.records import RecordedSlice
from tests.agent.tenancy import FakeCluster, tenant
from tests.virtual_time import on_virtual_time

CONTAINERS = {1: ("uid-a", "id-a"), 2: ("uid-a", "id-a"), 3: ("uid-b", "id-b")}
DESKTOP, STRANGER = Process(8, 211, 0, compute=False), Process(9, 1000, 0)


def card(*processes, unlisted_mib=4):
    return Sample(unlisted_mib + sum(each.memory_mib for each in processes), 0, processes)


def unbooked(usage, sample, *pods):
    """The foreign and the idle memory, once two samples agree."""
    for _ in range(2):
        usage.measure({"GPU-a": replace(sample)}, pods)
    return usage.foreign_mib["GPU-a"], usage.idle_mib["GPU-a"]


def used(usage, pod):
    device = usage.added_to(pod, lambda _: "watchdog").containers[0].devices[0]
    return device.used_memory_mib, device.utilization


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        pytest.param(card(), (0, 0), id="an idle server card"),
        pytest.param(card(DESKTOP), (0, 256), id="a desktop"),
        pytest.param(card(unlisted_mib=30_000), (0, 30_016), id="pages left on Grace"),
        pytest.param(card(STRANGER, DESKTOP), (1024, 256), id="a job outside Kubernetes"),
        pytest.param(card(Process(3, 500)), (512, 0), id="a pod booked elsewhere"),
        pytest.param(Sample(900, 0, processes_known=False), (960, 0), id="no process list"),
        pytest.param(Sample(None, 0, (STRANGER,)), (1024, 0), id="no memory figure"),
    ],
)
def test_only_compute_processes_are_foreign(sample, expected):
    assert unbooked(Usage(CONTAINERS.get), sample) == expected


def test_the_threshold_is_a_setting():
    assert unbooked(Usage(CONTAINERS.get, ignored_mib=2000), card(STRANGER, DESKTOP)) == (0, 0)
    assert unbooked(Usage(CONTAINERS.get, ignored_mib=0), card()) == (0, 64)


def test_a_stranger_must_be_in_two_samples():
    usage, sample = Usage(CONTAINERS.get), card(STRANGER)
    for _ in range(3):
        usage.measure({"GPU-a": sample}, [])
    assert usage.foreign_mib == {"GPU-a": 0}


def test_a_tenants_memory_is_never_counted_twice():
    usage, pod, own = Usage(CONTAINERS.get), tenant("a"), Process(1, 700, 20)
    assert unbooked(usage, card(unlisted_mib=512)) == (0, 512)
    assert unbooked(usage, card(own, unlisted_mib=5000), pod) == (0, 512)
    assert unbooked(usage, card(own, unlisted_mib=128), pod) == (0, 128)
    assert unbooked(usage, Sample(9000, 0, processes_known=False), pod) == (0, 128)


def test_a_containers_processes_add_up_and_what_is_not_measured_is_none():
    usage, a, b = Usage(CONTAINERS.get), tenant("a"), tenant("b")
    unbooked(usage, card(Process(1, 700, 60), Process(2, 100, 70, compute=False)), a, b)
    assert (used(usage, a), used(usage, b)) == ((800, 100), (0, 0))
    unbooked(usage, card(Process(1, 700, None)), a, b)
    assert used(usage, a) == (700, None)
    unbooked(usage, Sample(700, 0, processes_known=False), a, b)
    assert used(usage, a) == (None, None)
    usage.measure({}, [a, b])
    assert used(usage, a) == (None, None)


def test_a_container_with_no_booking_is_charged_to_its_pod():
    usage, pod = Usage({1: ("uid-a", "id-of-a-sidecar")}.get), tenant("a")
    init = replace(pod.containers[0], name="init", container_id="containerd://id-init")
    pod = replace(pod, containers=(init, *pod.containers))
    assert unbooked(usage, card(Process(1, 9000, 0)), pod) == (0, 0)
    measured = usage.added_to(pod, lambda _: "watchdog").containers
    assert [each.devices[0].used_memory_mib for each in measured] == [0, 9000]


async def watched(cluster, seconds, *pods):
    for _ in range(seconds):
        await cluster.check(pods)
        await asyncio.sleep(1)


@on_virtual_time
async def test_overuse_is_named_at_once_and_judged_when_it_has_lasted():
    cluster = FakeCluster()
    await watched(cluster, 99, tenant("a", used_memory_mib=1025), tenant("b", used_memory_mib=1024))
    assert cluster.happened == [(0, "a", "GpuMemoryOveruse"), (30, "a", "verdict")]


@pytest.mark.parametrize(
    ("level", "used_mib", "evicted"),
    [("library", 4097, 0), ("library", 4608, 0), ("library", 4609, 1), ("cgroup", 4097, 1)],
)
@on_virtual_time
async def test_only_the_librarys_own_meter_gets_a_margin(level, used_mib, evicted):
    cluster = FakeCluster()
    pod = tenant("a", memory_mib=4096, used_memory_mib=used_mib, enforcement=level)
    await watched(cluster, 600, pod)
    assert len(cluster.watchdog.verdicts) == evicted
    assert bool(cluster.happened) == bool(evicted)


@pytest.mark.parametrize(
    ("over_s", "under_s", "verdict_at_s"),
    [(28, 2, [32]), (2, 2, [58]), (10, 20, [70]), (2, 18, []), (25, 120, [])],
)
@on_virtual_time
async def test_time_over_a_share_adds_up_within_two_minutes(over_s, under_s, verdict_at_s):
    cluster = FakeCluster()
    for _ in range(40):
        await watched(cluster, over_s, tenant("a", used_memory_mib=14000))
        await watched(cluster, under_s, tenant("a", used_memory_mib=900))
    assert [at for at, _, what in cluster.happened if what == "verdict"] == verdict_at_s


@on_virtual_time
async def test_a_late_check_does_not_make_one_sample_last():
    cluster = FakeCluster()
    await watched(cluster, 1, tenant("a", used_memory_mib=2000))
    await asyncio.sleep(60)
    await watched(cluster, 1, tenant("a", used_memory_mib=900))
    assert cluster.watchdog.verdicts == {}


@on_virtual_time
async def test_a_verdict_is_taken_back_when_overuse_ends_or_the_namespace_allows_it():
    cluster, greedy = FakeCluster(), tenant("a", used_memory_mib=2000)
    await watched(cluster, 31, greedy)
    await watched(cluster, 120, tenant("a", used_memory_mib=900))
    assert cluster.watchdog.verdicts == {}
    await watched(cluster, 31, greedy)
    assert list(cluster.watchdog.verdicts) == ["uid-a"]
    cluster.labels = {"gpuctl.io/overuse": "warn"}
    await watched(cluster, 31, greedy)
    assert cluster.watchdog.verdicts == {}


@pytest.mark.parametrize(
    "device",
    [
        pytest.param({"memory_mib": 0, "compute": 50}, id="a card of unknown size"),
        pytest.param({"compute": 100}, id="a whole card"),
        pytest.param({"mig": RecordedSlice(profile="1g.10gb", start=0, size=1)}, id="a slice"),
        pytest.param({"used_memory_mib": None}, id="not measured"),
    ],
)
@on_virtual_time
async def test_what_the_watchdog_leaves_alone(device):
    cluster = FakeCluster()
    await watched(cluster, 100, tenant("a", **{"used_memory_mib": 19135} | device))
    assert cluster.happened == []


@pytest.mark.parametrize(
    ("setting", "label", "evictions"),
    [("evict", "warn", 0), ("warn", None, 0), ("warn", "evict", 1), ("evict", "Warn!", 0)],
)
@on_virtual_time
async def test_a_namespaces_label_outranks_the_setting(setting, label, evictions):
    cluster = FakeCluster({"gpuctl.io/overuse": label} if label else {}, overuse=setting)
    await watched(cluster, 31, tenant("a", used_memory_mib=2000))
    assert len(cluster.watchdog.verdicts) == evictions
