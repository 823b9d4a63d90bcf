import asyncio

import pytest

from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.eviction import JOB_TRACKING
from gpuctl.operations.drain import Allowed, drain, rehearse
from tests.fake_api import PODS
from tests.operations.fleet import Fleet
from tests.testbed import specs
from tests.virtual_time import on_virtual_time, running

FORCED = Allowed(force=True)


async def kubelet(fleet):
    while True:
        await asyncio.sleep(5)
        for name in fleet.evicted:
            fleet.remove(f"{PODS}/{name}")


def two_cards():
    fleet = Fleet()
    fleet.add_node("n", cards=specs.devices("n", 2))
    return fleet


@on_virtual_time
async def test_a_dry_run_spends_each_budget_and_changes_nothing():
    fleet = two_cards()
    for name in ("web", "also"):
        metadata = {"name": name, "namespace": "default"}
        spec, status = {"selector": {"matchLabels": {name: "y"}}}, {"disruptionsAllowed": 1}
        fleet.store(paths.budgets(), {"metadata": metadata, "spec": spec, "status": status})
    web = {"web": "y"}
    fleet.add_tenant("a", "n", labels=web)
    fleet.change(f"{PODS}/a", {"metadata": {"ownerReferences": [{"controller": True}]}})
    fleet.add_tenant("b", "n", labels=web)
    fleet.add_tenant("c", "n", labels=web | {"also": "y"})
    fleet.add_tenant("d", "n", labels=web, status={"phase": "Pending"})
    fleet.add_tenant("e", "n", labels=web, status={"phase": "Running"})
    fleet.add_tenant("elsewhere", "n", 1)
    before = fleet.version
    await rehearse(fleet, "n", ["0"], FORCED, fleet.said.append)
    assert fleet.said == [
        "n GPU 0 would be cordoned",
        "default/a would be evicted",
        "default/b would wait for its disruption budget web",
        "default/c could not be evicted, since it is under several disruption budgets: also, web",
        "default/d would be evicted, and nothing would replace it",
        "default/e would be evicted, and nothing would replace it",
    ]
    assert fleet.version == before


@on_virtual_time
async def test_pods_that_cannot_be_evicted_do_not_keep_the_others():
    fleet = two_cards()
    for name, index in {"a": 0, "b": 0, "c": 0, "elsewhere": 1}.items():
        fleet.add_tenant(name, "n", index)
    fleet.fail("POST", "/a/eviction", 500)
    fleet.fail("POST", "/b/eviction", 429)
    async with running(kubelet(fleet)):
        with pytest.raises(RunError, match="after 60 s: default/a, default/b;"):
            await drain(fleet, "n", ["0"], "", FORCED, 60, fleet.said.append)
        assert fleet.said.count("default/b waits for its disruption budget") == 1
        fleet.heal()
        await drain(fleet, "n", ["0"], "", FORCED, 60, fleet.said.append)
    assert (fleet.said[-1], list(fleet.pods)) == ("n GPU 0 drained", ["elsewhere"])


def of_every_kind():
    fleet, scratch = two_cards(), [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    for name, kind, volumes in (
        ("bare", None, []),
        ("both", None, scratch),
        ("cache", "ReplicaSet", scratch),
        ("daemon", "DaemonSet", []),
        ("replica", "ReplicaSet", []),
    ):
        fleet.add_tenant(name, "n", volumes=volumes)
        owners = [{"kind": kind, "controller": True}] if kind else []
        fleet.change(f"{PODS}/{name}", {"metadata": {"ownerReferences": owners}})
    return fleet


@pytest.mark.parametrize(
    ("allowed", "left"),
    [
        (Allowed(), ["bare", "both", "cache", "daemon"]),
        (Allowed(force=True), ["both", "cache", "daemon"]),
        (Allowed(delete_emptydir_data=True), ["bare", "both", "daemon"]),
        (Allowed(force=True, delete_emptydir_data=True), ["daemon"]),
    ],
)
@on_virtual_time
async def test_it_cordons_evicts_the_rest_and_names_what_kubectl_would_refuse(allowed, left):
    fleet, refusal = of_every_kind(), ", ".join(f"default/{name}" for name in left)
    with pytest.raises(RunError, match=f"refusing to evict {refusal}; nothing was changed"):
        await rehearse(fleet, "n", [], allowed, fleet.said.append)
    assert fleet.writes() == []
    async with running(kubelet(fleet)):
        with pytest.raises(RunError, match=f"refusing to evict {refusal}; the cards stay cordoned"):
            await drain(fleet, "n", [], "", allowed, 60, fleet.said.append)
    assert sorted(fleet.pods) == left
    assert [line.split()[0][8:] for line in fleet.said if " stays: " in line] == left
    assert len(fleet.objects[paths.gpunodes("n")]["spec"]["disabledDevices"]) == 2


@on_virtual_time
async def test_with_all_three_flags_only_the_daemon_sets_pod_stays():
    fleet = of_every_kind()
    allowed = Allowed(force=True, delete_emptydir_data=True, ignore_daemonsets=True)
    async with running(kubelet(fleet)):
        await drain(fleet, "n", [], "", allowed, 60, fleet.said.append)
    assert (list(fleet.pods), fleet.said[-1]) == (["daemon"], "n drained, but for 1 pod")


@on_virtual_time
async def test_a_jobs_pod_is_not_counted_and_not_touched_while_its_budget_holds():
    fleet = two_cards()
    fleet.add_tenant("job", "n")
    fleet.change(f"{PODS}/job", {"metadata": {"finalizers": [JOB_TRACKING]}})
    fleet.fail("POST", "eviction", 429, times=10)
    with pytest.raises(RunError, match="still there"):
        await drain(fleet, "n", [], "", FORCED, 30, fleet.said.append)
    assert (fleet.evicted, fleet.pods["job"]["metadata"]["finalizers"]) == (["job"], [])
    assert fleet.count("PATCH", "/pods/") == 1
