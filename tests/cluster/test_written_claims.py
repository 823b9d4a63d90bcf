"""Claims that users write, the mirror and cards' health, on a real kubelet with 1.36's gates."""

import json

import pytest

from gpuctl.kube import paths
from tests.testbed import admission, specs, tools
from tests.testbed.cluster import ApiFailure
from tests.testbed.nic_driver import NicDriver
from tests.testbed.specs import SHOW_DEVICES, claiming, container, pod, request
from tests.testbed.waiting import eventually
from tests.testbed.world import World

GATES = tools.LATER_GATES
USE_DRA = ("--hand-off", "dra")
CLAIMS, TEMPLATES = paths.resource_claims("default"), paths.claim_templates("default", "")
T4, SLICE = 'model == "T4"', 'profile == "2g.20gb"'


@pytest.fixture(scope="module")
def running(new_cluster):
    cluster = new_cluster(kubelets=1)
    admission.apply_without_pods(cluster, *USE_DRA)
    passed_by = {"matchExpressions": [{"key": "unadmitted", "operator": "DoesNotExist"}]}
    patch = {"webhooks": [{"name": "claims.gpuctl.io", "objectSelector": passed_by}]}
    cluster.kubectl("patch", "mutatingwebhookconfiguration", "gpuctl", "-p", json.dumps(patch))
    machine = cluster.state / "machine.yaml"
    machine.write_text("cards: [{model: T4, count: 2}, {model: A100 80GB, mig: true}]")
    serve = cluster.schedule_with(admission.replica(cluster, "a", *USE_DRA), *USE_DRA)
    world = World(cluster, [machine], *USE_DRA, grace_s=120, serve=serve)
    eventually(lambda: cluster.post(f"{paths.pods('default')}?dryRun=All", pod("rehearsal")))
    return world


@pytest.fixture
def cluster(running):
    return running.cluster


@pytest.fixture
def world(running, cluster):
    yield running
    running.inject(1)
    running.audit()
    running.clear()
    for collection in (CLAIMS, TEMPLATES):
        cluster.delete(collection)
    eventually(lambda: not cluster.items(CLAIMS), "every claim to go")
    assert "forbidden" not in running.serve.log


def mirrored(cluster):
    slices = cluster.items(f"{paths.resource_slices()}?fieldSelector=spec.driver=gpuctl.io")
    return {d["name"]: d for each in slices for d in each["spec"].get("devices", ())}


def stock_pod(cluster, name, *requests):
    """It passes the webhook by, and goes to the stock scheduler."""
    cluster.post(CLAIMS, specs.claim(name, *requests))
    written = {"labels": {"unadmitted": "true"}, "schedulerName": "default-scheduler"}
    cluster.create_pod(claiming(name, name, is_template=False, **written))


def answer_to(cluster, name):
    """The stock scheduler's: whether it chose a device, which it is then not allowed to write."""

    def said():
        words = " ".join(cluster.events(name, "FailedScheduling"))
        is_chosen = "only gpuctl allocates" in words
        return "fits" if is_chosen else "full" if "cannot allocate all claims" in words else None

    return eventually(said)


def test_claims_and_limits_share_a_card_and_each_gets_its_record(world, cluster):
    cluster.post(TEMPLATES, specs.template("small", request(T4, memory="3Gi", compute=20)))
    cluster.post(CLAIMS, specs.claim("mine", request(memory="2Gi")))
    binpack = {"annotations": {"gpuctl.io/policy": "binpack"}}
    made = cluster.create_pod(claiming("direct", "small", schedulerName="", **binpack))
    cluster.create_pod(claiming("named", "mine", is_template=False, **binpack))
    cluster.create_pod(pod("limited", memory="4Gi", **binpack))
    assert made["spec"]["schedulerName"] == "gpuctl-direct"
    held = {}
    for name in ("direct", "named", "limited"):
        world.check_served(name)
        (held[name],) = cluster.record(name)["containers"]["main"]
    assert len({each["uuid"] for each in held.values()}) == 1
    sizes = [(each["memoryMiB"], each["compute"]) for each in held.values()]
    assert sizes == [(3072, 20), (2048, 0), (4096, 0)]
    (result,) = cluster.get(f"{CLAIMS}/mine")["status"]["allocation"]["devices"]["results"]
    assert result["consumedCapacity"] == {"memory": "2Gi", "compute": "0"}
    assert result["device"] in mirrored(cluster)
    assert json.loads(cluster.gpuctl("status", "-o", "json").stdout)["warnings"] == []


def test_each_container_gets_its_own_request_be_it_cards_or_a_slice(world, cluster):
    both = request(name="a", count=2, memory="1Gi"), request(name="b", memory="5Gi")
    cluster.post(TEMPLATES, specs.template("two", *both))
    cluster.post(TEMPLATES, specs.template("slice", request(SLICE)))
    containers = [container(name, gpu=None) for name in ("main", "second", "none")]
    for each, name in zip(containers, "ab", strict=False):
        each["resources"]["claims"] = [{"name": "gpu", "request": name}]
    entries = [{"name": "gpu", "resourceClaimTemplateName": "two"}]
    cluster.create_pod(pod("pair", *containers, resourceClaims=entries))
    cluster.create_pod(claiming("cut", "slice"))
    world.check_served("pair")
    record = cluster.record("pair")["containers"]
    assert {name: len(cards) for name, cards in record.items()} == {"main": 2, "second": 1}
    assert cluster.output("pair", "none") == "void/"
    assert cluster.output("cut").startswith("MIG-")
    assert cluster.record("cut")["containers"]["main"][0]["mig"]["profile"] == "2g.20gb"


def test_a_claim_serves_one_pod_at_a_time(world, cluster):
    cluster.post(CLAIMS, specs.claim("mine", request(memory="2Gi")))
    cluster.create_pod(claiming("first", "mine", is_template=False))
    world.check_served("first")
    with pytest.raises(ApiFailure, match="used by another pod"):
        cluster.create_pod(claiming("second", "mine", is_template=False))
    written = {"labels": {"unadmitted": "true"}, "schedulerName": "default-scheduler"}
    cluster.create_pod(claiming("thief", "mine", is_template=False, **written))
    eventually(lambda: "another pod's GPUs" in " ".join(cluster.events("thief")))
    cluster.kubectl("delete", "pod", "thief", "first", "--grace-period=1")
    cluster.create_pod(claiming("second", "mine", is_template=False))
    world.check_served("second")


def test_a_pod_that_comes_before_its_template_is_told_what_to_do(world, cluster):
    text = json.dumps(claiming("early", "late", schedulerName=""))
    assert "does not exist yet" in cluster.kubectl("create", "-f", "-", text=text).stderr
    cluster.post(TEMPLATES, specs.template("late", request(memory="1Gi")))
    assert (
        "create the pod again" in eventually(lambda: cluster.events("early", "ClaimNotAdmitted"))[0]
    )
    assert "create the pod again" in " ".join(
        cluster.gpuctl("explain", "early", check=False).stdout.split()
    )
    assert not cluster.pod("early")["spec"].get("nodeName")


def test_the_stock_scheduler_sees_fragments_as_they_are_and_books_nothing(world, cluster):
    cluster.post(TEMPLATES, specs.template("slice", request('profile == "4g.40gb"')))
    world.create([pod("a", memory="9Gi"), pod("b", memory="9Gi"), claiming("cut", "slice")])
    for name in ("a", "b", "cut"):
        cluster.record(name)
    wishes = {
        "eight": (request(T4, memory="8Gi"), "full"),
        "five": (request(T4, memory="5Gi"), "fits"),
        "whole": (request(T4), "full"),
        "four-g": (request('profile == "4g.40gb"'), "full"),
        "three-g": (request('profile == "3g.40gb"'), "fits"),
    }
    for name, (wish, _) in wishes.items():
        stock_pod(cluster, name, wish)
    assert {n: answer_to(cluster, n) for n in wishes} == {n: w[1] for n, w in wishes.items()}
    assert not any(cluster.pod(name)["spec"].get("nodeName") for name in wishes)
    assert not any(cluster.get(f"{CLAIMS}/{name}")["status"] for name in wishes)


def test_the_mirror_changes_only_with_the_cards(world, cluster):
    def versions():
        found = cluster.items(paths.resource_slices())
        return {each["metadata"]["name"]: each["metadata"]["resourceVersion"] for each in found}

    devices, before = eventually(lambda: mirrored(cluster)), versions()
    cluster.create_pod(pod("p", memory="1Gi"))
    world.check_served("p")
    assert versions() == before
    cluster.delete(paths.resource_slices())
    eventually(lambda: mirrored(cluster) == devices)


@pytest.mark.parametrize("by_limit", [False, True], ids=["claim", "extended resource"])
def test_another_drivers_device_comes_too(world, cluster, by_limit):
    cluster.post(TEMPLATES, specs.template("small", request(memory="1Gi")))
    both = claiming("both", "small")
    (main,) = both["spec"]["containers"]
    main["command"] = ["sh", "-c", f"echo $NIC $({SHOW_DEVICES}); sleep 999"]
    if by_limit:
        main["resources"]["limits"]["example.com/nic"] = "1"
    else:
        main["resources"]["claims"].append({"name": "nic"})
        both["spec"]["resourceClaims"].append({"name": "nic", "resourceClaimTemplateName": "nic"})
    both["metadata"] |= specs.member("pair", 2)
    with NicDriver(cluster, 1):
        cluster.create_pod(both)
        cluster.create_pod(pod("other", memory="1Gi", **specs.member("pair", 2)))
        uuid = cluster.record("both")["containers"]["main"][0]["uuid"]
        assert cluster.output("both") == f"one {uuid}/1024"
        cluster.kubectl("delete", "pod", "both", "--grace-period=1")


def test_a_dead_card_shows_in_its_pod_and_leaves_the_mirror_and_a_replica_moves(world, cluster):
    def health():
        if tools.minor_of(cluster.version) < 36:  # it hears of the health, and does not show it
            heard = json.loads((cluster.kubelet_folder(1) / "dra_health_state").read_text())
            return [heard["gpuctl.io"]["Devices"][f"node-1/{uuid.lower()}"]["Health"]]
        (status,) = cluster.pod("bare")["status"].get("containerStatuses", [{}])
        reports = status.get("allocatedResourcesStatus", ())
        return [each["health"] for report in reports for each in report["resources"]]

    def replicas():
        pods = cluster.items(f"{paths.pods('default')}?labelSelector=app=web")
        return [p["metadata"]["name"] for p in pods if "deletionTimestamp" not in p["metadata"]]

    def card_of(name):
        return cluster.record(name)["containers"]["main"][0]["uuid"]

    cluster.post(TEMPLATES, specs.template("small", request(memory="1Gi")))
    binpack = {"annotations": {"gpuctl.io/policy": "binpack"}}
    template = claiming("", "small", labels={"app": "web"}, **binpack)
    spec = {"selector": {"matchLabels": {"app": "web"}}, "template": template}
    sets = "/apis/apps/v1/namespaces/default/replicasets"
    cluster.post(sets, {"metadata": {"name": "web"}, "spec": spec})
    cluster.create_pod(claiming("bare", "small", **binpack))
    (first,) = eventually(replicas)
    uuid = card_of(first)
    assert uuid == card_of("bare")
    world.check_served("bare")
    eventually(lambda: health() == ["Healthy"])
    (index,) = (card["index"] for card in world.cards(1) if card["uuid"] == uuid)
    world.inject(1, {index: {"lost": True}})
    eventually(lambda: health() == ["Unhealthy"])
    eventually(lambda: uuid.lower() not in mirrored(cluster))
    (second,) = eventually(lambda: set(replicas()) - {first})
    world.check_served(second)
    assert card_of(second) != uuid
    cluster.delete(sets)
