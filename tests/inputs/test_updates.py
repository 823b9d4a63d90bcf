"""A manifest that changes running pods is shown at the step of its update that needs most room."""

import json

import msgspec
import pytest

from tests.inputs.test_workloads import BY_KIND, NONE, ONE, STORM_ROLES, expanded
from tests.inputs.written import GPU, node, template
from tests.running import simulate

HOST = node({GPU: 64})
ONE_MORE = {"maxSurge": 1, "maxUnavailable": 0}
NEW = template(1) | {"spec": {"containers": [ONE["spec"]["containers"][0] | {"image": "app:2"}]}}


def edited(kind, **spec):
    return BY_KIND[kind] | {"spec": BY_KIND[kind]["spec"] | spec}


def with_new_image(written):
    return json.loads(json.dumps(written).replace("app:1", "app:2"))


@pytest.fixture
def apply(tmp_path):
    """Runs one manifest's pods, applies another, and counts the GPUs of old pods and of new."""

    def counted(before, after, labels=None, beside=()):
        pods = []
        for each in expanded(tmp_path, before, HOST).pods.values():
            raw = json.loads(msgspec.json.encode(each)) | {"kind": "Pod"}
            raw["metadata"]["uid"], raw["spec"]["nodeName"] = each.key, "n"
            raw["metadata"].setdefault("labels", {}).update(labels or {})
            raw["metadata"]["labels"].pop("gpuctl.io/group", None)  # which no controller writes
            raw["metadata"].get("annotations", {}).pop("gpuctl.io/group-min", None)
            pods.append(raw)
        report = simulate(objects=[HOST, *pods, *beside, after])
        old, new = (
            sum(len(pod["devices"]) for pod in report["pods"] if pod["state"] == state)
            for state in ("bound", "placed")
        )
        assert ("needs spare cards" in str(report["warnings"])) == bool(old and new)
        return old, new

    return counted


def lws(**update):
    return edited("LeaderWorkerSet", rolloutStrategy={"rollingUpdateConfiguration": update})


def predictor(**more):
    model = {"image": "app:1", "resources": {"limits": {GPU: 1}}}
    return edited("InferenceService", predictor={"model": model, **more})


SURGING_ROLES = {"spec": {"roles": [STORM_ROLES[1] | {"updateStrategy": ONE_MORE}]}}
CASES = {
    "deployment": (edited("Deployment", replicas=3), (3, 1)),
    "large deployment": (edited("Deployment", replicas=4), (0, 4)),
    "recreate": (edited("Deployment", strategy={"type": "Recreate"}), (0, 2)),
    "no surge": (edited("Deployment", strategy={"rollingUpdate": {"maxSurge": "0%"}}), (0, 2)),
    "stateful set": (edited("StatefulSet"), (0, 2)),
    "daemon set": (edited("DaemonSet"), (0, 1)),
    "daemon surge": (edited("DaemonSet", updateStrategy={"rollingUpdate": ONE_MORE}), (1, 1)),
    "canary": (edited("Rollout", strategy={"canary": {}}), (3, 1)),
    "routed": (edited("Rollout", strategy={"canary": {"trafficRouting": {"istio": {}}}}), (3, 3)),
    "blue green": (edited("Rollout", strategy={"blueGreen": {}}), (3, 3)),
    "groups": (lws(), (0, 10)),
    "a group more": (lws(**ONE_MORE), (10, 5)),
    "all groups more": (lws(maxSurge="100%", maxUnavailable=0), (10, 10)),
    "one may stop": (lws(maxSurge=1), (0, 10)),
    "ray service": (edited("RayService"), (6, 6)),
    "in place": (edited("RayService", upgradeStrategy={"type": "None"}), (0, 6)),
    "predictor": (predictor(minReplicas=2), (2, 1)),
    "recreated": (predictor(deploymentStrategy={"type": "Recreate"}), (0, 1)),
    "llm": (edited("LLMInferenceService", prefill=None), (2, 1)),
    "dynamo": (edited("DynamoComponentDeployment"), (2, 1)),
    "grove": (edited("PodCliqueSet"), (0, 8)),
    "storm": (edited("StormService"), (0, 10)),
    "a role set more": (edited("StormService", updateStrategy={"maxSurge": 1}), (10, 5)),
    "a role more": (
        edited("StormService", updateStrategy={"type": "InPlaceUpdate"}, template=SURGING_ROLES),
        (2, 2),
    ),
    "fleet": (
        edited("RayClusterFleet", strategy={"type": "RollingUpdate", "rollingUpdate": ONE_MORE}),
        (12, 6),
    ),
    "kubeai": (edited("Model", image="app:1"), (4, 2)),
    "nim": (edited("NIMService", image={"repository": "app:1"}), (0, 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_new_image_needs_what_its_controller_starts_first(case, apply):
    written, gpus = CASES[case]
    assert apply(written, with_new_image(written)) == gpus


@pytest.mark.parametrize("case", CASES)
def test_an_unchanged_manifest_needs_nothing(case, apply):
    written, _ = CASES[case]
    stored = written | {"metadata": {"name": "w", "uid": "u", "resourceVersion": "1"}}
    assert apply(written, written, beside=[stored])[1] == 0


def test_knative_starts_a_whole_revision(apply):
    written, labels = predictor(minReplicas=2), {"serving.knative.dev/revision": "r"}
    assert apply(written, with_new_image(written), labels) == (2, 2)


@pytest.mark.parametrize(
    ("change", "gpus"),
    [
        ({"template": template(2)}, (1, 4)),
        ({"template": NEW, "replicas": 3}, (1, 3)),
        ({"template": NEW, "replicas": 1}, (1, 1)),
        ({"template": NEW, "replicas": 0}, (0, 0)),
    ],
)
def test_a_workload_that_grows_is_shown_at_its_last_step(change, gpus, apply):
    assert apply(BY_KIND["Deployment"], edited("Deployment", **change)) == gpus


def test_a_change_that_no_pod_shows_is_found_in_the_clusters_copy(apply):
    written = lws(**ONE_MORE)
    stored = written | {"metadata": {"name": "w", "uid": "u", "resourceVersion": "1"}}
    after = json.loads(json.dumps(written).replace('"image"', '"args": ["-v"], "image"'))
    assert apply(written, after, beside=[stored]) == (10, 5)


def test_a_changed_clique_joins_the_rest_of_its_gang(apply):
    written = BY_KIND["PodGangSet"]
    after = json.loads(json.dumps(written))
    after["spec"]["template"]["cliques"][1]["spec"]["podSpec"] = NEW["spec"]
    assert apply(written, after) == (0, 4)


def test_a_new_head_brings_a_whole_new_ray_cluster(apply):
    config = BY_KIND["RayService"]["spec"]["rayClusterConfig"]
    head = {"headGroupSpec": {"template": with_new_image(NONE)}}
    assert apply(BY_KIND["RayService"], edited("RayService", rayClusterConfig=config | head)) == (
        6,
        6,
    )
