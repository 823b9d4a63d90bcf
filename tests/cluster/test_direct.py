"""Direct binding against a real API server. The nodes have no kubelets."""

import pytest

from gpuctl.kube import paths
from tests.testbed.specs import devices, member, pod
from tests.testbed.waiting import eventually
from tests.testbed.world import check_invariants

HOST = "kubernetes.io/hostname"


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster()
    made.install_crds()
    made.post(
        "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "up"}, "value": 9}
    )
    for name in "ab":
        made.add_node(name, devices(name, 2))
    return made


@pytest.fixture(scope="module")
def running(cluster):
    return cluster.schedule_with(cluster.serve())


@pytest.fixture(autouse=True)
def serve(cluster, running):
    yield running
    check_invariants(cluster, running)
    cluster.delete(paths.pods("default"))
    eventually(lambda: running.metric("gpuctl_card_pods") == 0)


def direct(name, **written):
    return pod(name, **{"schedulerName": "gpuctl-direct"} | written)


def scheduled(cluster, name):
    conditions = cluster.pod(name)["status"].get("conditions", ())
    return next((each for each in conditions if each["type"] == "PodScheduled"), None)


def test_a_pod_waits_as_under_kube_scheduler_and_is_then_bound(cluster):
    term = {"topologyKey": HOST, "labelSelector": {"matchLabels": {"app": "web"}}}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    for name in ("one", "two", "three"):
        cluster.create_pod(direct(name, memory="1Gi", labels={"app": "web"}, affinity=apart))
        said = eventually(lambda name=name: scheduled(cluster, name))
    assert {cluster.record(name)["node"] for name in ("one", "two")} == {"a", "b"}
    assert (said["status"], said["reason"]) == ("False", "Unschedulable")
    assert said["message"].startswith("0/2 nodes are available: ") and said["lastTransitionTime"]
    assert eventually(lambda: cluster.events("three", "FailedScheduling"))
    cluster.delete(paths.pods("default", "one"))
    assert cluster.record("three") and scheduled(cluster, "three")["status"] == "True"
    assert eventually(lambda: cluster.events("three", "Scheduled"))


def test_a_group_on_both_paths_starts_and_a_higher_priority_preempts_it(cluster):
    for number, scheduler in enumerate(("gpuctl-direct", "gpuctl") * 2):
        cluster.create_pod(direct(f"m{number}", gpu=1, schedulerName=scheduler, **member("m", 4)))
    assert all(cluster.record(f"m{number}") for number in range(4))
    cluster.create_pod(direct("urgent", gpu=2, priorityClassName="up"))
    assert cluster.record("urgent")
    eventually(lambda: [p["metadata"]["name"] for p in cluster.items(paths.pods())] == ["urgent"])


def test_a_claim_that_is_not_bound_holds_its_pod_back_until_it_is(cluster):
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    claims = "/api/v1/namespaces/default/persistentvolumeclaims"
    wanted = size | {"resources": {"requests": {"storage": "1Gi"}}}
    cluster.post(claims, {"metadata": {"name": "data"}, "spec": wanted})
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    cluster.create_pod(direct("reader", gpu=1, volumes=volumes))
    eventually(lambda: "is not bound" in (scheduled(cluster, "reader") or {}).get("message", ""))
    on_b = {"matchExpressions": [{"key": HOST, "operator": "In", "values": ["b"]}]}
    volume = size | {"capacity": {"storage": "1Gi"}, "local": {"path": "/data"}}
    volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": [on_b]}}
    cluster.post("/api/v1/persistentvolumes", {"metadata": {"name": "v"}, "spec": volume})
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    cluster.patch(f"{claims}/data", {"metadata": bound, "spec": {"volumeName": "v"}})
    assert cluster.record("reader")["node"] == "b"
