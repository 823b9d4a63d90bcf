"""The webhook and the usage API behind the real API server, in two replicas with their real rights.

The manifests are applied without their pods: the replicas are processes, and the Service's
endpoints are written by hand, so the API server spreads its calls over both.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuctl.kube import paths
from tests.testbed import specs
from tests.testbed.admission import apply_without_pods, replica
from tests.testbed.cluster import ApiFailure
from tests.testbed.installed import NAMESPACE
from tests.testbed.waiting import eventually
from tests.testbed.world import QUICK_AGENT

GPUS = "requests.nvidia.com/gpu"


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster(kubelets=1)
    apply_without_pods(made)
    overhead = {"podFixed": {"cpu": "10m"}}
    runtime = {"metadata": {"name": "gpu"}, "handler": "runc", "overhead": overhead}
    made.post("/apis/node.k8s.io/v1/runtimeclasses", runtime)
    made.kubectl("taint", "node", "node-1", "nvidia.com/gpu=present:NoSchedule")
    made.agent(1, "4xt4", *QUICK_AGENT, "--state-dir", made.state / "agent")
    made.controller()
    flags = ("--pod-runtime-class", "gpu", "--gate-after-pods", 2)
    made.replicas = [
        replica(made, "a", *flags),
        replica(made, "b", *flags, "--replica-name", "standby"),
    ]
    made.schedule_with(made.replicas[0])
    eventually(lambda: "Healthy" in made.kubectl("get", "gpus").stdout, every_s=1)
    return made


def written(name, namespace, limits, **spec):
    """A pod that names no scheduler. A gate keeps it off the node, unless `spec` lifts that."""
    main = specs.container(gpu=None) | {"resources": {"limits": limits}}
    spec = {"schedulerName": "", "schedulingGates": [{"name": "example.com/wait"}]} | spec
    return specs.pod(name, main, namespace=namespace, **spec)


def refusal(cluster, name, namespace, count, query="", **spec):
    """None if the pod was created."""
    pod = written(name, namespace, {"nvidia.com/gpu": str(count)}, **spec)
    try:
        cluster.post(paths.pods(namespace) + query, pod)
    except ApiFailure as failure:
        assert failure.status == 403, failure
        return str(failure)
    return None


def add_quota(cluster, namespace, count, **spec):
    quotas = paths.path("/api/v1", "resourcequotas", namespace)
    cluster.post(
        quotas, {"metadata": {"name": "old"}, "spec": {"hard": {GPUS: str(count)}, **spec}}
    )
    eventually(lambda: cluster.get(f"{quotas}/old")["status"].get("used"))


def translated(cluster, namespace, count, **spec):
    cluster.add_namespace(namespace, {"gpuctl.io/translate": "true"})
    add_quota(cluster, namespace, count, **spec)


def test_a_pod_runs_on_a_tainted_node_in_its_runtime_class_and_its_team_sees_it(cluster):
    cluster.create_pod(written("a", "default", {"gpuctl.io/memory": "4Gi"}, schedulingGates=[]))
    assert cluster.output("a").endswith("/4096")
    spec = cluster.pod("a")["spec"]
    assert (spec["runtimeClassName"], spec["overhead"]) == ("gpu", {"cpu": "10m"})
    cluster.kubectl("create", "rolebinding", "ann", "--clusterrole=edit", "--user=ann")
    eventually(lambda: "Holding" in cluster.kubectl("get", "gpupods", "--as=ann").stdout)


def test_behind_a_backlog_a_pod_is_gated_until_there_is_room_for_it(cluster):
    cluster.add_namespace("long")
    pods, large = paths.pods("long"), {"namespace": "long", "memory": "9Gi"}
    for number in range(4):
        cluster.create_pod(specs.pod(f"tenant-{number}", **large))
        cluster.record(f"tenant-{number}", "long")
    for number in range(2):
        cluster.create_pod(specs.pod(f"head-{number}", namespace="long", memory="20Gi"))
    for each in cluster.replicas:
        eventually(lambda each=each: '"tenant-3"' in each.http("GET", "/ledger").data.decode())

    def is_gated():
        """The replica that answers may not have seen the backlog yet."""
        cluster.delete(paths.pods("long", "late"))
        return cluster.create_pod(specs.pod("late", **large))["spec"].get("schedulingGates")

    assert eventually(is_gated) == [{"name": "gpuctl.io/backlog"}]
    assert "9216 MiB" in eventually(lambda: cluster.events("late", "Gated"))[0]
    explained = " ".join(cluster.gpuctl("explain", "long/late", check=False).stdout.split())
    assert "needs 9216 MiB" in explained and "has the gate gpuctl.io/backlog" in explained
    cluster.create_pod(specs.pod("small", namespace="long", memory="1Gi"))
    assert cluster.record("small", "long")
    assert cluster.events("late", "FailedScheduling") == []
    cluster.delete(paths.pods("long", "tenant-0"))
    assert cluster.record("late", "long")
    cluster.kubectl("delete", "--raw", pods)
    eventually(lambda: not cluster.items(pods))


def test_a_quota_binds_translated_pods_until_they_finish_or_go(cluster):
    translated(cluster, "team", 3)
    assert f"exceeded quota: old, requested: {GPUS}=4" in refusal(cluster, "big", "team", 4)
    assert refusal(cluster, "rehearsed", "team", 3, "?dryRun=All") is None
    assert [refusal(cluster, "a", "team", 2), refusal(cluster, "b", "team", 1)] == [None, None]
    assert f"used: {GPUS}=3, limited: {GPUS}=3" in refusal(cluster, "c", "team", 1, "?dryRun=All")
    for field, key in (("labels", "translated"), ("annotations", "translated-from")):
        with pytest.raises(ApiFailure, match="only gpuctl may change"):
            cluster.patch(
                paths.pods("team", "a"), {"metadata": {field: {f"gpuctl.io/{key}": None}}}
            )
    cluster.delete(paths.pods("team", "a"))
    cluster.patch(f"{paths.pods('team', 'b')}/status", {"status": {"phase": "Succeeded"}})
    eventually(lambda: refusal(cluster, "c", "team", 3) is None)


def test_pods_created_at_once_through_both_replicas_fill_a_quota_exactly(cluster):
    translated(cluster, "burst", 7)
    before = [each.metric("gpuctl_admissions_total") for each in cluster.replicas]
    with ThreadPoolExecutor(32) as pool:
        refusals = list(pool.map(lambda n: refusal(cluster, f"p{n}", "burst", 1), range(96)))
    assert refusals.count(None) == len(cluster.items(paths.pods("burst"))) == 7
    assert all("exceeded quota: old" in each for each in refusals if each)
    after = [each.metric("gpuctl_admissions_total") for each in cluster.replicas]
    assert all(now > then for now, then in zip(after, before, strict=True))


def test_a_quota_counts_pods_from_before_it_and_from_before_translation(cluster):
    cluster.add_namespace("late")
    assert refusal(cluster, "untranslated", "late", 1) is None
    cluster.kubectl("label", "namespace", "late", "gpuctl.io/translate=true")
    pod = written("a", "late", {"nvidia.com/gpu": "2"})
    eventually(lambda: "gpuctl" in str(cluster.post(paths.pods("late") + "?dryRun=All", pod)))
    cluster.create_pod(pod)
    add_quota(cluster, "late", 4)
    assert f"used: {GPUS}=3" in eventually(lambda: refusal(cluster, "b", "late", 2, "?dryRun=All"))
    assert refusal(cluster, "b", "late", 1) is None


def test_a_quota_on_cards_or_on_memory_binds_a_tenants_pods_whatever_they_write(cluster):
    """The node's cards have 14,972 MiB."""
    cluster.add_namespace("held")
    cluster.kubectl("-n", "held", "create", "rolebinding", "t", "--clusterrole=edit", "--user=t")
    add_quota(cluster, "held", 0, hard={GPUS: "3", "requests.gpuctl.io/memory": "20Gi"})

    def said(limits, query=""):
        pod = written("", "held", limits)
        pod["metadata"]["generateName"] = "web-"
        try:
            cluster.call("POST", paths.pods("held") + query, pod, user="t")
        except ApiFailure as failure:
            return str(failure)
        return ""

    eventually(lambda: f"{GPUS}=4," in said({"gpuctl.io/gpu": "4"}, "?dryRun=All"))
    assert "memory=29944Mi," in said({"gpuctl.io/gpu": "2"})
    assert [said({"gpuctl.io/gpu": "1"}), said({"gpuctl.io/memory": "4Gi"})] == ["", ""]
    assert "used: requests.gpuctl.io/memory=19068Mi," in said({"gpuctl.io/memory": "2Gi"})
    assert f"used: {GPUS}=1273m," in said({"nvidia.com/gpu": "2"})
    name = cluster.items(paths.pods("held"))[0]["metadata"]["name"]
    widen = ("-n", "held", "annotate", "pod", name, "gpuctl.io/model=H100", "--as=t")
    assert "make a new pod" in cluster.kubectl(*widen, check=False).stderr
    assert said({"nvidia.com/gpu": "1"}) == ""


def test_a_scoped_quota_binds_only_its_own_pods(cluster):
    cluster.kubectl("create", "priorityclass", "urgent", "--value=10")
    urgent = {"scopeName": "PriorityClass", "operator": "In", "values": ["urgent"]}
    translated(cluster, "scoped", 1, scopeSelector={"matchExpressions": [urgent]})
    assert refusal(cluster, "usual", "scoped", 4) is None
    assert refusal(cluster, "a", "scoped", 1, priorityClassName="urgent") is None
    assert "exceeded quota: old" in refusal(cluster, "b", "scoped", 1, priorityClassName="urgent")


def test_kubectl_explains_the_cards_and_a_streaming_informer_loads_them(cluster):
    explained = eventually(lambda: cluster.kubectl("explain", "gpus.status").stdout, every_s=1)
    assert "bookedMemoryMiB" in explained
    wait = ["wait", "gpu/node-1-gpu3", "--for=jsonpath={.status.health}=Healthy", "-v=6"]
    streaming = {"KUBE_FEATURE_WatchListClient": "true"}
    kubectl = cluster.start("wait", [cluster.tools / "bin/kubectl", *wait], env=streaming)
    assert (kubectl.wait(), "sendInitialEvents=true" in kubectl.log) == (0, True), kubectl.log


def test_a_probe_finds_that_emulated_cards_bring_no_driver(cluster):
    done = cluster.gpuctl("node", "adopt", "node-1", "--probe-image", specs.IMAGE, check=False)
    assert (done.returncode, "but saw no libcuda.so.1" in done.stderr) == (1, True), done.stderr
    assert "GPUCTL_MEMORY_MIB" not in done.stderr
    eventually(lambda: not cluster.items(paths.pods(NAMESPACE)))
