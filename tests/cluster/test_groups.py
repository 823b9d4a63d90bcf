"""Groups and queues behind a real kube-scheduler and API server. The nodes have no kubelets."""

import json

import pytest

from gpuctl.install.admission import admission
from gpuctl.install.options import Options
from gpuctl.kube import paths
from tests.testbed import specs
from tests.testbed.cluster import ApiFailure
from tests.testbed.proxy import FaultyApi
from tests.testbed.specs import devices, member, pod
from tests.testbed.waiting import eventually
from tests.testbed.world import check_invariants

TEAMS = ("default", "red")


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster()
    made.install_crds()
    made.add_namespace("red")
    made.post(
        "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "up"}, "value": 9}
    )
    for name in "ab":
        made.add_node(name, devices(name, 4))
    return made


@pytest.fixture(scope="module")
def api(cluster):
    with FaultyApi(cluster) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def running(cluster, api):
    return cluster.schedule_with(cluster.serve("--kubeconfig", api.kubeconfig))


@pytest.fixture
def serve(cluster, api, running):
    yield running
    api.heal()
    check_invariants(cluster, running)
    for collection in (*map(paths.pods, TEAMS), paths.gpuqueues()):
        cluster.delete(collection)
    eventually(lambda: running.metric("gpuctl_card_pods") == 0)


def bound(cluster, prefix):
    pods = (p for p in cluster.items(paths.pods()) if p["metadata"]["name"].startswith(prefix))
    return sorted(p["metadata"]["name"] for p in pods if p["spec"].get("nodeName"))


def whole(name, **written):
    return pod(name, compute=100, **written)


@pytest.mark.parametrize("killed", ["never", "while members arrive", "between two bindings"])
def test_interleaved_groups_run_one_after_the_other(cluster, api, serve, killed):
    if killed == "between two bindings":
        api.fail("/binding", "held", times=3)
    for number in range(6):
        for name in "xy":
            cluster.create_pod(whole(f"{name}{number}", **member(name, 6)))
        if (killed, number) == ("while members arrive", 3):
            serve.kill()
            serve.start().ready()
    if killed == "between two bindings":
        eventually(lambda: len(bound(cluster, "x")) == 3)
        serve.kill()
        serve.start().ready()
        api.release_held()
    eventually(lambda: len(bound(cluster, "x")) == 6)
    assert bound(cluster, "y") == []
    said = cluster.gpuctl("explain", "y").stdout
    assert "2 of 6 fit; it needs 4 more Tesla T4 cards" in " ".join(said.split())
    cluster.delete(f"{paths.pods('default')}?labelSelector=gpuctl.io/group=x")
    eventually(lambda: len(bound(cluster, "y")) == 6)


def test_a_group_preempts_a_group_whole(cluster, serve):
    for number in range(6):
        cluster.create_pod(whole(f"low{number}", **member("low", 6)))
    eventually(lambda: len(bound(cluster, "low")) == 6)
    for number in range(3):
        cluster.create_pod(whole(f"up{number}", priorityClassName="up", **member("up", 3)))
    eventually(lambda: (len(bound(cluster, "up")), bound(cluster, "low")) == (3, []))


def test_a_pod_group_is_followed_once_its_kind_is_served(cluster, serve):
    for number in range(2):
        cluster.create_pod(pod(f"m{number}", labels={"scheduling.x-k8s.io/pod-group": "m"}))
    assert "its PodGroup does not exist" in cluster.why_waiting("m1")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "scheduling.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "PodGroup", "plural": "podgroups"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    approval = {"api-approved.kubernetes.io": "unapproved, a test"}
    metadata = {"name": "podgroups.scheduling.x-k8s.io", "annotations": approval}
    cluster.post(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        {"metadata": metadata, "spec": spec},
    )
    group = {"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup"}
    group |= {"metadata": {"name": "m"}, "spec": {"minMember": 2}}
    path = paths.path("/apis/scheduling.x-k8s.io/v1alpha1", "podgroups", "default")
    eventually(lambda: cluster.post(path, group))
    eventually(lambda: len(bound(cluster, "m")) == 2)


def test_kubernetes_own_pod_group_is_told_that_it_waits_and_that_it_has_started(cluster, serve):
    path = paths.path("/apis/scheduling.k8s.io/v1alpha2", "podgroups", "default")
    if cluster.find(path) is None:
        pytest.skip("this Kubernetes does not serve scheduling.k8s.io/v1alpha2")

    def condition():
        found = cluster.get(f"{path}/g").get("status", {}).get("conditions", ())
        return [(each["type"], each["status"], each["reason"]) for each in found]

    cluster.create_pod(whole("tenant"))
    cluster.record("tenant")
    gang = {"schedulingPolicy": {"gang": {"minCount": 8}}}
    cluster.post(path, {"metadata": {"name": "g"}, "spec": gang})
    for number in range(8):
        terms = {"schedulingGroup": {"podGroupName": "g"}}
        cluster.create_pod(whole(f"g{number}", **terms))
    eventually(lambda: condition() == [("PodGroupScheduled", "False", "Unschedulable")])
    assert bound(cluster, "g") == []
    cluster.delete(paths.pods("default", "tenant"))
    eventually(lambda: condition() == [("PodGroupScheduled", "True", "Scheduled")])
    eventually(lambda: len(bound(cluster, "g")) == 8)  # kube-scheduler may say so before it binds


def test_an_owner_reclaims_on_a_full_cluster_up_to_its_guarantee(cluster, serve):
    cluster.post(paths.gpuqueues(), specs.gpuqueue("red", {"guaranteed": 2, "limit": 3}))
    for number in range(8):
        cluster.create_pod(whole(f"guest{number}"))
    eventually(lambda: len(bound(cluster, "guest")) == 8)
    for number in range(4):
        cluster.create_pod(whole(f"red{number}", namespace="red"))
    eventually(lambda: (len(bound(cluster, "red")), len(bound(cluster, "guest"))) == (2, 6))
    cluster.delete(paths.pods("default"))

    def row():
        return cluster.kubectl("get", "gpuqueues", "--no-headers").stdout.split()[:5]

    eventually(lambda: row() == ["red", "2", "3", "1", "1"])
    assert len(bound(cluster, "red")) == 3


def test_the_api_server_refuses_a_queue_that_cannot_be_meant(cluster, serve):
    for each in admission(Options(image="any")):
        if each["metadata"]["name"] == "gpuctl-queues":
            cluster.kubectl("apply", "-f", "-", text=json.dumps(each))
    cluster.post(paths.gpuqueues(), specs.gpuqueue("red", {"guaranteed": 0.5, "limit": 1}))

    def refusal(*quotas, **spec):
        try:
            cluster.post(f"{paths.gpuqueues()}?dryRun=All", specs.gpuqueue("new", *quotas, **spec))
        except ApiFailure as error:
            return str(error)
        return ""

    assert refusal({"model": "T4", "guaranteed": 1.5, "limit": 2}, {"guaranteed": 1}) == ""
    assert "the limit is below the guarantee" in refusal({"guaranteed": 2, "limit": 1.5})
    assert "have the same model" in refusal({"guaranteed": 1}, {"limit": 1})
    eventually(lambda: "red is in the GpuQueue red already" in refusal(namespaces=["x", "red"]))
    cluster.patch(paths.gpuqueues("red"), {"spec": {"minRuntimeSeconds": 5}})
