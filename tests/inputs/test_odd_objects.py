"""An object that a cluster stores, and gpuctl cannot read, stops no command for anybody else."""

import asyncio
import copy
import json

import pytest
import yaml

from gpuctl.inputs.live import read_cluster
from gpuctl.inputs.snapshots import snapshot_of
from tests.diagnose.test_diagnosis import Cluster, live
from tests.fleets import bind, machine, replica, volume
from tests.inputs.written import GPU, made, node, outcomes, pod, template
from tests.objects import dra
from tests.running import as_stdin, run, simulate, states
from tests.testbed import specs

HUGE = "1e999"  # the API server takes it for a quantity
BYSTANDERS = [
    *machine("a", "medium"),
    *machine("b", "medium"),
    bind(replica("app", 0, "plain", memory="1Gi"), "a"),
    bind(replica("app", 1, "plain", memory="1Gi"), "b"),
    specs.pod("fine", memory="1Gi"),
]
VOLUME, VOLUME_CLAIM = volume("data", "a")
MOUNTING = specs.pod("own", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}])
TEMPLATE = {"spec": dra.claim("c", count=-1)["spec"]}
FROM_TEMPLATE = pod("own", resourceClaims=[{"name": "g", "resourceClaimTemplateName": "t"}])
NODE, SLICE, CLASS = dra.served(dra.card(0), name="d")
GPUNODE = specs.gpunode("c", specs.devices("c", 300))
ON_THE_NODE = [bind(replica("web", 0, "plain", gpu=None), "c")]
LWS = {"replicas": 2**31 - 1, "leaderWorkerTemplate": {"workerTemplate": template()}}


def changed(item, **spec):
    return item | {"spec": item["spec"] | spec}


def stored(item):
    return item | {"metadata": item["metadata"] | {"uid": "u", "resourceVersion": "1"}}


# The odd object, what stands beside it, and the state of the pod that needs it.
ODD = {
    "claim": (dra.claim("own", count=-1), [dra.claiming("own")], "invalid"),
    "template": (made(dra.API, "ResourceClaimTemplate", "t", TEMPLATE), [FROM_TEMPLATE], "invalid"),
    "slice": (
        changed(SLICE, devices=[dra.card(0, capacity={"memory": {"value": HUGE}})]),
        [stored(NODE), CLASS],
        None,
    ),
    "class": (changed(CLASS, selectors=[7]), [NODE, SLICE, *dra.waiting("own")], "pending"),
    "taint rule": (made(dra.API, "DeviceTaintRule", "r", {"taint": []}), [], None),
    "label": (node({GPU: 1}, {f"{GPU}.count": "many"}, name="c"), ON_THE_NODE, None),
    "annotation": (node({}, {}, {"hami.io/node-nvidia-register": "[1"}, name="c"), [], None),
    "capacity": (node({"cpu": HUGE}, name="c"), [], None),
    "gpunode": (GPUNODE, [stored(node(name="c")), *ON_THE_NODE], None),
    "volume claim": (
        changed(VOLUME_CLAIM, resources={"requests": {"storage": HUGE}}),
        [VOLUME, MOUNTING],
        "invalid",
    ),
    "volume": (changed(VOLUME, capacity={"storage": HUGE}), [VOLUME_CLAIM, MOUNTING], "invalid"),
    "quota": (made("v1", "ResourceQuota", "q", {"hard": {"cpu": HUGE}}), [], None),
    "limits": (made("v1", "LimitRange", "l", {"limits": [{"min": {"cpu": "-1"}}]}), [], None),
    "budget": (made("policy/v1", "PodDisruptionBudget", "b", {"selector": 7}), [], None),
    "pod group": (made("scheduling.x-k8s.io/v1alpha1", "PodGroup", "g", "text"), [], None),
    "queue": (specs.gpuqueue("q", {"guaranteed": 10**9}), [], None),
    "config map": (made("v1", "ConfigMap", "m", data={"device-config.yaml": "{"}), [], None),
    "hami's settings": (
        made("v1", "ConfigMap", "m", data={"device-config.yaml": "nvidia: {defaultCores: -1}"}),
        [],
        None,
    ),
    "instaslice": (
        made("inference.redhat.com/v1alpha1", "AllocationClaim", "i", {"size": 99}),
        [],
        None,
    ),
    "replicas": (made("apps/v1", "Deployment", "w", {"replicas": 10**9}), [], None),
    "groups": (made("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "w", LWS), [], None),
    "workers": (made("ray.io/v1", "RayCluster", "w", {"workerGroupSpecs": "x"}), [], None),
}
COMMANDS = (
    ("status", "--from", "-"),
    ("explain", "fine", "--from", "-"),
    ("audit", "--from", "-"),
    ("repack", "--from", "-"),
    ("plan", "-"),
)


@pytest.mark.parametrize("case", ODD)
def test_a_stored_object_is_named_and_every_command_goes_on(case, monkeypatch):
    monkeypatch.setattr("gpuctl.inputs.workloads.expansion.MAX_REPLICAS", 100)
    odd, beside, state = ODD[case]
    objects = [*BYSTANDERS, stored(odd), *beside]
    report = simulate(objects=objects)
    assert (states(report)["fine"], states(report).get("own")) == ("placed", state)
    assert any(odd["metadata"]["name"] in each for each in report["warnings"])
    for command in COMMANDS:
        result = run(*command, stdin=as_stdin(objects))
        assert result.exit_code == 0, (command, result.stderr)


@pytest.mark.parametrize("case", ODD)
def test_the_same_mistake_in_a_manifest_is_an_error(case, monkeypatch):
    monkeypatch.setattr("gpuctl.inputs.workloads.expansion.MAX_REPLICAS", 100)
    odd, beside, _ = ODD[case]
    result = run("simulate", "-", stdin=as_stdin([*BYSTANDERS, odd, *beside]))
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert odd["metadata"]["name"] in result.stderr


def test_a_live_cluster_with_a_claim_for_4096_devices_is_read():
    claims = [stored(dra.claim("own", count=4096)), stored(dra.claim("other", count="x"))]
    lists = live(replica("app0", 0, "plain"), dra.claiming("own"))
    cluster = Cluster(lists | {f"/apis/{dra.API}/resourceclaims": claims}, 404)
    assert "fits" in cluster.explain()[0]
    snapshot = snapshot_of(asyncio.run(read_cluster(cluster)))
    assert "asks for 4,096 devices" in snapshot.state.pods["own"].problem.reason


def test_a_live_clusters_taint_rules_are_read_in_their_own_version():
    rule = made("", "", "r", {"deviceSelector": {}, "taint": {"key": "k", "effect": "NoSchedule"}})
    lists = {
        "/api/v1/pods": [],
        "/api/v1/nodes": [NODE],
        f"/apis/{dra.API}/resourceslices": [SLICE],
        "/apis/resource.k8s.io/v1beta2/devicetaintrules": [rule],
    }
    snapshot = snapshot_of(asyncio.run(read_cluster(Cluster(lists, 404))))
    assert snapshot.ledger.node("d").cards[0].fault == "it has the taint k"


def test_a_running_pod_with_an_unreadable_claim_leaves_no_card_of_its_node_free():
    held = [stored(dra.claim("own", count=-1)), dra.claiming("own", nodeName="d")]
    assert outcomes(NODE, SLICE, CLASS, *held, *dra.waiting("next"))["next"] == "unsettled"


def test_a_volume_of_an_unreadable_size_makes_its_pod_invalid():
    spec = {"storageClassName": "s", "resources": {"requests": {"storage": HUGE}}}
    volumes = [{"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": spec}}}]
    late = made("storage.k8s.io/v1", "StorageClass", "s", volumeBindingMode="WaitForFirstConsumer")
    found = outcomes(*BYSTANDERS, late, specs.pod("own", memory="1Gi", volumes=volumes))
    assert (found["fine"], found["own"]) == ([1024], "invalid-request")


def test_an_unreadable_budget_allows_no_eviction():
    def moves(*more):
        result = run("repack", "--from", "-", "-o", "json", stdin=as_stdin([*BYSTANDERS, *more]))
        return len(json.loads(result.stdout)["moves"])

    assert (moves(), moves(stored(ODD["budget"][0]))) == (1, 0)


def test_the_largest_stored_workload_gives_way_at_the_limit(monkeypatch):
    monkeypatch.setattr("gpuctl.inputs.workloads.expansion.MAX_REPLICAS", 10)
    big, small, mine = (
        made("apps/v1", "Deployment", name, {"replicas": size, "template": template()})
        for name, size in (("big", 9), ("small", 1), ("mine", 2))
    )
    report = simulate(objects=[stored(big), stored(small), mine])
    assert sorted(states(report)) == ["mine-0", "mine-1", "small-0"]


@pytest.mark.parametrize("depth", [150, 900, 960, 5000])
def test_an_object_that_is_nested_very_deep_is_read(depth):
    odd = stored(made("apps/v1", "Deployment", "w", {"template": template() | {"x": "DEEP"}}))
    text = as_stdin([*BYSTANDERS, odd]).replace('"DEEP"', "[" * depth + "]" * depth)
    assert "default/w-0" in run("simulate", "-", stdin=text).stdout


def test_so_is_one_in_yaml():
    text = yaml.safe_dump_all([*copy.deepcopy(BYSTANDERS), {"kind": "Thing", "spec": ["DEEP"]}])
    result = run("simulate", "-", stdin=text.replace("DEEP", "- " * 300 + "[]"))
    assert "+default/fine" in result.stdout


def test_a_custom_kind_may_be_called_table():
    table = made("dynamodb.services.k8s.aws/v1alpha1", "Table", "t", {})
    assert states(simulate(objects=[*BYSTANDERS, table]))["fine"] == "placed"
