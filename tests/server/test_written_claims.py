"""Claims that users write: what admission makes of them, what `serve` writes, and the mirror."""

import asyncio
import copy
import json

import pytest

from gpuctl.config.serve import ServeSettings
from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_request
from gpuctl.server.webhook.review import Admission
from gpuctl.server.webhook.steps import Webhook
from tests.running import as_stdin, run
from tests.server.rig import GPUNODES, serving
from tests.testbed import specs
from tests.testbed.specs import claiming, container, pod, request
from tests.virtual_time import on_virtual_time

CLAIMS, TEMPLATES = paths.resource_claims("default"), paths.claim_templates("default", "")
LARGE = 'device.capacity["gpuctl.io"].memory.compareTo(quantity("60Gi")) > 0'


def with_dra():
    return serving(ServeSettings(hand_off="dra"))


async def admit(rig, spec):
    """Its warnings."""
    steps, asked = Webhook(rig.settings, rig.api, rig.state).steps(), Admission("u", spec)
    return await steps["/claims"](asked) + await steps["/admit"](asked)


async def admitted(*requests, spec=None, **more):
    async with with_dra() as rig:
        rig.add_node("a", specs.devices("a"), "dra")
        rig.api.store(TEMPLATES, specs.template("t", *requests, **more))
        spec = spec or claiming("p", "t")
        assert await admit(rig, spec) == []
        await admit(rig, again := copy.deepcopy(spec))
        assert again == spec
    return read_request(typed(spec, Pod, "")).shape


@pytest.mark.parametrize(
    "wish, size",
    [
        (request(), (1, None, 100, None)),
        (request(count=2, memory="4Gi"), (2, 4096, 0, None)),
        (request(count=2, compute=30), (2, None, 30, None)),
        (request(memory="1500M", compute=0), (1, 1431, 0, None)),
        (request('profile == "1g.10gb"', count=2), (2, 9728, 0, "1g.10gb")),
        (request('type == "mig"', memory="15Gi"), (1, 15360, 0, "auto")),
        (request('profile in ["1g.10gb", "3g.40gb"]', memory="15Gi"), (1, 15360, 0, "3g.40gb")),
    ],
)
@on_virtual_time
async def test_a_request_is_for_each_of_its_cards(wish, size):
    (ask,) = (await admitted(wish)).asks
    assert (ask.count, ask.memory_mib, ask.compute, ask.mig) == size


@pytest.mark.parametrize(
    "selector, accepted, refused",
    [
        ('model == "T4"', ["Tesla T4"], ["NVIDIA L4"]),
        ('model == "A100"', ["NVIDIA A100 80GB PCIe", "NVIDIA A100-SXM4-40GB"], ["NVIDIA A10"]),
        ('model != "T4"', ["NVIDIA H200", "NVIDIA A10"], ["Tesla T4"]),
        ('productName.contains("H100")', ["NVIDIA H100 NVL"], ["NVIDIA H200"]),
        (LARGE, ["NVIDIA A100-SXM4-80GB", "NVIDIA H200"], ["NVIDIA A100-SXM4-40GB", "Tesla T4"]),
        ('type == "gpu"', ["Tesla T4", "One of next year's"], []),
    ],
)
@on_virtual_time
async def test_selectors_choose_the_model(selector, accepted, refused):
    cards = (await admitted(request(selector))).cards
    assert [model for model in (*accepted, *refused) if cards.accepts_model(model)] == accepted


def using(*claims_by_container, **limits):
    containers = [
        container(f"c{n}", **{"gpu": None} | limits) for n in range(len(claims_by_container))
    ]
    for each, claims in zip(containers, claims_by_container, strict=True):
        each["resources"]["claims"] = [{"name": "gpu", "request": name} for name in claims]
    return pod("p", *containers, resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "t"}])


def changed(**fields):
    return {"name": "a", "exactly": request()["exactly"] | fields}


A, B = request(name="a"), request(name="b")


@pytest.mark.parametrize(
    "requests, spec, more, fix",
    [
        ([A], using("a", "a"), {}, "give each a request"),
        ([A, B], using("a"), {}, "no container uses its request b"),
        ([A, B], using("ab"), {}, "raise one's count"),
        ([A], using("a", gpu=1), {}, "keep one"),
        ([A, request('model == "T4"', name="b")], using("a", "b"), {}, "the same selectors"),
        ([changed(adminAccess=True)], None, {}, "adminAccess"),
        ([changed(allocationMode="All")], None, {}, "give a count"),
        ([changed(count=4096)], None, {}, "at most 32"),
        ([B, changed(deviceClassName="nic")], None, {}, "a claim of its own"),
        ([{"name": "a", "firstAvailable": [A["exactly"]] * 2}], None, {}, "write exactly one"),
        ([A], None, {"constraints": [{"matchAttribute": "gpuctl.io/model"}]}, "constraints"),
        ([request(memory="4")], None, {}, "write a unit"),
        ([request(compute=150)], None, {}, "from 1 to 100"),
        ([request(cores=1)], None, {}, "write memory or compute"),
        ([request('uuid == "GPU-1"')], None, {}, "has model, productName, type and profile"),
        ([request('model == "t4"')], None, {}, "the cluster's models are T4"),
    ],
)
@on_virtual_time
async def test_what_cannot_be_served_is_refused_with_the_fix(requests, spec, more, fix):
    with pytest.raises(InputError, match=fix):
        await admitted(*requests, spec=copy.deepcopy(spec), **more)


@on_virtual_time
async def test_without_consumable_capacity_a_claim_is_refused_and_nothing_is_mirrored():
    async with with_dra() as rig:
        rig.api.dropped = {"allowMultipleAllocations"}
        rig.add_node("a", specs.devices("a"), "dra")
        rig.api.store(TEMPLATES, specs.template("t", request()))
        with pytest.raises(InputError, match="DRAConsumableCapacity"):
            await admit(rig, claiming("p", "t"))
        await asyncio.sleep(10)
        assert not rig.all(paths.resource_slices())
        rig.api.dropped = set()
        await asyncio.sleep(600)
        assert rig.all(paths.resource_slices())


@on_virtual_time
async def test_another_drivers_pod_passes_untouched_even_if_its_claim_cannot_be_read():
    async with with_dra() as rig:
        rig.api.store(TEMPLATES, specs.template("t", changed(deviceClassName="nic")))
        spec = claiming("p", "t", schedulerName="default-scheduler")
        before = copy.deepcopy(spec)
        assert await admit(rig, spec) == []
        rig.api.fail("GET", "templates", 500)
        assert "cannot read" in (await admit(rig, spec))[0]
        assert spec == before


@on_virtual_time
async def test_of_two_pods_that_pass_admission_with_one_claim_the_second_waits_its_turn():
    async with with_dra() as rig:
        rig.add_node("a", specs.devices("a", 2), "dra")
        rig.api.store(CLAIMS, specs.claim("c", request()))
        pods = [claiming(name, "c", is_template=False, schedulerName="") for name in "pq"]
        for each in pods:
            await admit(rig, each)
        for each in pods:
            rig.api.create_pod(each)
        await asyncio.sleep(100)
        assert [bool(p["spec"].get("nodeName")) for p in rig.api.pods.values()] == [True, False]
        assert "ClaimRefused" in rig.api.events("q")
        rig.delete("p")
        rig.api.change(f"{CLAIMS}/c", {"status": None})
        await asyncio.sleep(100)
        assert rig.api.objects[f"{CLAIMS}/c"]["status"]["reservedFor"][0]["name"] == "q"


@pytest.mark.parametrize("wish", [request(memory="9Gi"), changed(deviceClassName="nic")])
@on_virtual_time
async def test_a_claim_that_was_replaced_after_admission_is_not_served(wish):
    async with with_dra() as rig:
        rig.add_node("a", specs.devices("a"), "dra")
        rig.api.store(CLAIMS, specs.claim("c", request(memory="1Gi")))
        await admit(rig, spec := claiming("p", "c", is_template=False, schedulerName=""))
        rig.api.store(CLAIMS, specs.claim("c", wish))
        rig.api.create_pod(spec)
        await asyncio.sleep(100)
        assert "ClaimRefused" in rig.api.events("p") and not rig.bookings()


@on_virtual_time
async def test_a_claims_results_add_up_to_the_pods_peak():
    async with with_dra() as rig:
        rig.add_node("a", specs.devices("a"), "dra")
        spec = pod("p", container(memory="4Gi"), init=[container("init", memory="6Gi")])
        rig.api.create_pod(specs.with_claim(spec))
        await asyncio.sleep(1)
        assert await rig.schedule("p") == "a"
        results = rig.all(CLAIMS)[0]["status"]["allocation"]["devices"]["results"]
        taken = {each["request"]: each["consumedCapacity"]["memory"] for each in results}
        assert taken == {"main": "4096Mi", "init": "2048Mi"}


@on_virtual_time
async def test_the_mirror_costs_no_write_until_a_card_changes():
    async with with_dra() as rig:
        rig.add_node("a", cards := specs.devices("a", 2), "dra")
        rig.add_node("plugin", specs.devices("plugin"))
        await asyncio.sleep(10)
        writes = rig.writes()
        rig.api.change(f"{GPUNODES}/a", {"metadata": {"labels": {"any": "change"}}})
        await asyncio.sleep(86_400)
        assert rig.writes() == writes
        await rig.start()
        await asyncio.sleep(10)
        (first,) = rig.all(paths.resource_slices())
        assert rig.api.count("DELETE") == 0 and len(first["spec"]["devices"]) == 2
        sick = [cards[0] | {"healthy": False}, cards[1]]
        rig.api.change(f"{GPUNODES}/a", {"status": {"devices": sick}})
        await asyncio.sleep(10)
        (second,) = (each["spec"] for each in rig.all(paths.resource_slices()))
        assert [each["name"] for each in second["devices"]] == ["gpu-a-1"]
        assert second["pool"]["generation"] == first["spec"]["pool"]["generation"] + 1


def test_a_manifest_is_simulated_as_the_webhook_would_admit_it():
    objects = [
        specs.template("t", request('model == "T4"', memory="9Gi")),
        specs.claim("c", request(memory="1Gi")),
        *(claiming(name, "t") for name in "abc"),
        *(claiming(name, "c", is_template=False) for name in "de"),
    ]
    objects += [specs.node("a", cards := specs.devices("a", 2)), specs.gpunode("a", cards)]
    said = run("simulate", "-", "-o", "json", stdin=as_stdin(objects))
    report = json.loads(said.stdout)
    states = [each["state"] for each in report["pods"]]
    assert states == ["placed", "placed", "pending", "placed", "invalid"]
    assert "used by another pod" in str(report["pods"][-1]) and not report["warnings"]


@on_virtual_time
async def test_a_pod_is_given_no_cards_until_its_claim_has_been_made_from_the_template():
    """A Binding that failed for want of it would lose the place that a move has reserved."""
    async with with_dra() as rig:
        rig.add_node("a", specs.devices("a"), "dra")
        rig.api.store(TEMPLATES, specs.template("t", request()))
        await admit(rig, spec := claiming("p", "t"))
        rig.api.create_pod(spec)
        assert "has not been made from its template" in rig.filter("p").unresolvable["a"]
        await asyncio.sleep(5)
        assert rig.assumed() == {}
        rig.api.store(CLAIMS, specs.claim("p-gpu", request()))
        made = [{"name": "gpu", "resourceClaimName": "p-gpu"}]
        rig.change("p", status={"resourceClaimStatuses": made})
        await asyncio.sleep(1)
        assert list(rig.bookings()) == [rig.manifest("p").uid]
