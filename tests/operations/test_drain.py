import asyncio

import pytest

from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.operations.drain import drain, rehearse
from tests.fake_api import PODS
from tests.operations.fleet import Fleet
from tests.testbed import specs
from tests.virtual_time import on_virtual_time, running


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
    await rehearse(fleet, "n", ["0"], fleet.said.append)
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

    async def kubelet():
        while True:
            await asyncio.sleep(5)
            for name in fleet.evicted:
                fleet.remove(f"{PODS}/{name}")

    async with running(kubelet()):
        with pytest.raises(RunError, match="after 60 s: default/a, default/b;"):
            await drain(fleet, "n", ["0"], "", 60, fleet.said.append)
        assert fleet.said.count("default/b waits for its disruption budget") == 1
        fleet.heal()
        await drain(fleet, "n", ["0"], "", 60, fleet.said.append)
    assert (fleet.said[-1], list(fleet.pods)) == ("n GPU 0 drained", ["elsewhere"])
