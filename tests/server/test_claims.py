"""With `handOff: dra`: the claim that admission adds to a pod, and what `serve` writes in it."""

import asyncio
import copy
from unittest.mock import ANY

import pytest

from gpuctl.config.serve import ServeSettings
from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from gpuctl.server.controllers.claims import require_api
from gpuctl.server.webhook import mutation
from gpuctl.server.webhook.claims import admit_claims
from tests.fake_api import FakeApi
from tests.server.rig import serving
from tests.testbed.specs import container, devices, pod, with_claim
from tests.virtual_time import now_s, on_virtual_time

CLAIMS = paths.resource_claims("default")
NAME = f"gpuctl-{'0' * 20}"
NIC = {"resourceClaims": [{"name": "nic", "resourceClaimTemplateName": "nic"}]}


def admitted(spec, hand_off="dra"):
    assert mutation.admit(spec, {}) == []
    admit_claims(spec, hand_off)
    return spec


def claim_name(spec):
    return spec["spec"]["resourceClaims"][-1]["resourceClaimName"]


def test_each_gpu_container_takes_its_own_request_of_one_claim():
    def written():
        containers = [container(), container("plain", gpu=None)]
        return pod("p", *containers, init=[container("init", memory="1Gi")])

    spec = admitted(written())
    assert spec == with_claim(admitted(written(), "device-plugin"), claim_name(spec))


@pytest.mark.parametrize("others", [{}, NIC], ids=["alone", "beside another"])
def test_a_copy_gets_a_claim_of_its_own_or_none(others):
    first = admitted(pod("p", **copy.deepcopy(others)))
    again = admitted(copy.deepcopy(first))
    assert claim_name(again) != claim_name(first)
    assert str(again).replace(claim_name(again), claim_name(first)) == str(first)
    assert first["spec"]["schedulerName"] == ("gpuctl-claims" if others else "gpuctl")
    assert admitted(first, "device-plugin") == admitted(pod("p", **others), "device-plugin")


@pytest.mark.parametrize("hand_off", ["dra", "device-plugin"])
@pytest.mark.parametrize("entry, gpu", [("gpuctl", None), ("mine", None), ("mine", 1)])
def test_a_pod_that_names_anothers_claim_is_refused(hand_off, entry, gpu):
    spec = pod("p", gpu=gpu, resourceClaims=[{"name": entry, "resourceClaimName": NAME}])
    with pytest.raises(InputError, match="holds another pod's GPUs"):
        admitted(spec, hand_off)


def test_a_container_with_no_gpu_cannot_share_its_neighbours():
    sharer = container("sharer", gpu=None)
    sharer["resources"]["claims"] = [{"name": "gpuctl"}]
    with pytest.raises(InputError, match="container sharer"):
        admitted(pod("p", container(), sharer))


@pytest.mark.parametrize(
    "written",
    [
        {"annotations": {"gpuctl.io/hand-off": "device-plugin"}},
        {"labels": {"kueue.x-k8s.io/managed": "true"}},
    ],
)
def test_a_pod_can_be_left_to_the_device_plugin(written):
    assert "resourceClaims" not in admitted(pod("p", **written))["spec"]


@pytest.mark.parametrize(
    "spec, fix",
    [
        (pod("p", annotations={"gpuctl.io/hand-off": "plugin"}), "write device-plugin"),
        (pod("p", *(container(f"c{n}", memory="1Gi") for n in range(33))), "split the pod"),
        (pod("p", resourceClaims=[{"name": "gpuctl", "resourceClaimName": "x"}]), "rename it"),
    ],
)
def test_what_a_claim_cannot_serve_is_refused_with_the_fix(spec, fix):
    with pytest.raises(InputError, match=fix):
        admitted(spec)


def serving_both():
    return serving(ServeSettings(hand_off="dra"), plugin=(1,))


def create(rig, name="p", **written):
    if "dra" not in rig.nodes():
        rig.add_node("dra", devices("dra"), "dra")
    return typed(rig.api.create_pod(with_claim(pod(name, memory="10Gi", **written), NAME)), Pod, "")


def claim(rig):
    return rig.api.objects[f"{CLAIMS}/{NAME}"]


def results(rig):
    return claim(rig)["status"]["allocation"]["devices"].get("results", [])


@pytest.mark.parametrize("node, cards", [("dra", ["gpu-dra-0"]), ("plugin", [])])
@on_virtual_time
async def test_a_pod_costs_three_writes_and_its_claim_repeats_its_record(node, cards):
    async with serving_both() as rig:
        uid = create(rig).uid
        await asyncio.sleep(1)
        assert claim(rig)["metadata"]["ownerReferences"][0]["uid"] == uid
        assert await rig.schedule("p", [node]) == node
        assert [each["device"] for each in results(rig)] == cards
        assert claim(rig)["status"]["reservedFor"][0]["uid"] == uid
        await asyncio.sleep(60)
        calls = [path.rpartition("/")[2] for _, path in rig.api.calls if "/default/" in path]
        assert calls == ["resourceclaims", "status", "binding"]


@on_virtual_time
async def test_a_retried_binding_rewrites_the_claim_only_for_other_cards():
    async with serving_both() as rig:
        create(rig)
        rig.api.fail("POST", "binding", 409, times=3)
        assert await rig.schedule("p", ["dra"]) is None
        assert rig.api.count("PATCH", "resourceclaims") == 1
        assert await rig.schedule("p", ["plugin"]) == "plugin"
        assert (rig.api.count("PATCH", "resourceclaims"), results(rig)) == (3, [])


@pytest.mark.parametrize("fault", [500, "landed", "late"])
@on_virtual_time
async def test_no_binding_follows_a_claim_that_was_not_written(fault):
    async with serving_both() as rig:
        create(rig)
        rig.api.fail("PATCH", "resourceclaims", fault, times=1)
        assert await rig.schedule("p", ["dra"]) is None
        assert (rig.api.count("POST", "binding"), rig.assumed()) == (0, {})
        assert await rig.schedule("p", ["plugin"]) == "plugin"
        if fault == "late":
            with pytest.raises(Exception, match="version conflict"):
                rig.api.land()
        assert results(rig) == []


@on_virtual_time
async def test_a_claim_that_someone_else_made_is_never_allocated():
    async with serving_both() as rig:
        rig.api.store(CLAIMS, {"metadata": {"name": NAME}})
        create(rig)
        await asyncio.sleep(1)
        assert "is not this pod's" in rig.filter("p").unresolvable["dra"]
        assert await rig.bind("p", "dra")
        assert "status" not in claim(rig) and rig.api.events("p") == ["ClaimRefused"]


@on_virtual_time
async def test_a_pod_whose_claim_was_refused_holds_no_card_and_is_woken():
    async with serving_both() as rig:
        rig.api.fail("POST", "resourceclaims", 403)
        create(rig)
        await asyncio.sleep(600)
        assert not rig.filter("p").nodes and rig.assumed() == {}
        rig.api.heal()
        while not rig.touches("p"):
            assert now_s() < 600 + 61
            await asyncio.sleep(1)
        assert await rig.schedule("p")


@on_virtual_time
async def test_a_standby_writes_no_claim_until_it_takes_over():
    async with serving_both() as rig:
        rig.why_not = "this replica is a standby"
        create(rig)
        await asyncio.sleep(60)
        assert rig.writes() == 0
        rig.why_not = None
        await asyncio.sleep(2)
        assert claim(rig)


@on_virtual_time
async def test_beside_another_drivers_claim_ours_is_a_placeholder_that_names_no_node():
    async with serving_both() as rig:
        create(rig, schedulerName="gpuctl-claims", **copy.deepcopy(NIC))
        await asyncio.sleep(1)
        assert claim(rig)["status"] == {"allocation": {"devices": {}, "allocationTimestamp": ANY}}
        assert await rig.schedule("p", ["dra"])
        assert len(results(rig)) == 1 and "nodeSelector" not in claim(rig)["status"]["allocation"]


@on_virtual_time
async def test_another_drivers_claim_in_the_wrong_profile_is_refused():
    async with serving_both() as rig:
        create(rig, **copy.deepcopy(NIC))
        assert "schedulerName: gpuctl-claims" in rig.filter("p").unresolvable["dra"]


@on_virtual_time
async def test_a_pod_with_no_claim_is_never_bound_to_a_dra_node_nor_evicts_there():
    async with serving_both() as rig:
        create(rig, "low")
        assert await rig.schedule("low", ["dra"])
        rig.create("p", memory="10Gi", priority=100)
        assert "the pod has no claim" in rig.filter("p", ["dra"]).unresolvable["dra"]
        assert "the pod has no claim" in await rig.bind("p", "dra")
        assert rig.propose("p", dra=["low"]) == {}
        await asyncio.sleep(60)
        assert rig.api.evicted == []
        assert await rig.schedule("p") == "plugin"


@on_virtual_time
async def test_serve_refuses_a_cluster_without_the_api_but_not_one_that_is_down():
    api = FakeApi()
    with pytest.raises(InputError, match=r"use Kubernetes 1\.34 or later"):
        await require_api(api)
    api.fail("GET", "resource.k8s.io", 503)
    await require_api(api)
