"""What the API server itself upholds, with the shipped rights and none of gpuctl's programs."""

import json

import pytest
import urllib3

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.objects import visibility
from gpuctl.objects.autoscalers import placeholder
from gpuctl.objects.meta import typed
from gpuctl.objects.pools import read_pools
from tests.objects.sight import CASES, DEVICES, sighted
from tests.testbed import specs
from tests.testbed.admission import apply_without_pods, token_of
from tests.testbed.cluster import ApiFailure
from tests.testbed.installed import NAMESPACE, plain
from tests.testbed.waiting import eventually

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gpuctl"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def refusal(cluster, method, path, body=None, user=None):
    """Of a dry run. Empty if it is allowed."""
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    try:
        cluster.call(method, f"{path}?dryRun=All", body, kind, user=user)
    except ApiFailure as failure:
        return str(failure)
    return ""


def as_tenant(cluster, pod):
    return refusal(cluster, "POST", paths.pods(pod["metadata"]["namespace"]), pod, "tenant")


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster()
    apply_without_pods(made)
    made.webhooks = made.get(WEBHOOKS)["webhooks"]
    made.delete(WEBHOOKS)
    made.kubectl("create", "clusterrolebinding", "tenant", "--clusterrole=edit", "--user=tenant")
    for node in "ab":
        made.add_node(node, specs.devices(node))
    eventually(lambda: "asks for no GPU" in as_tenant(made, sighted("the variable")))
    return made


@pytest.mark.parametrize("case", CASES)
def test_a_pod_cannot_ask_for_cards_that_it_has_not_booked(cluster, case):
    pod, said = sighted(case), as_tenant(cluster, sighted(case))
    parsed = typed(pod, visibility.GuardedPod, "")
    assert bool(said) == CASES[case].refused, said
    assert not said or "gpuctl-cards" in said
    if not visibility.is_exempt(parsed, None):
        try:
            visibility.hide(pod, None, None)
        except InputError:
            return
        assert bool(as_tenant(cluster, pod)) == any(visibility.requests_for_cards(parsed, None))


def test_an_administrator_can_exempt_a_namespace(cluster):
    cluster.add_namespace("monitoring", {"gpuctl.io/see-gpus": "true"})
    for namespace in ("monitoring", "kube-system"):
        pod = sighted("the variable")
        pod["metadata"]["namespace"] = namespace
        eventually(lambda pod=pod: as_tenant(cluster, pod) == "")
    relabel = {"metadata": {"labels": {"gpuctl.io/see-gpus": "true"}}}
    assert "forbidden" in refusal(cluster, "PATCH", paths.namespaces("default"), relabel, "tenant")


def test_nor_can_it_ask_later_and_a_pod_from_before_the_guard_stays_editable(cluster):
    cluster.add_namespace("early", {"gpuctl.io/see-gpus": "true"})
    old = sighted("an annotation for the NRI plugin")
    old["metadata"]["namespace"], path = "early", paths.pods("early", "p")
    old["spec"]["containers"][0]["env"] = [{"name": DEVICES, "value": "all"}]
    eventually(lambda: cluster.create_pod(old))
    cluster.patch(paths.namespaces("early"), {"metadata": {"labels": {"gpuctl.io/see-gpus": None}}})

    def debug(value):
        added = {"name": "debug", "image": "any", "env": [{"name": DEVICES, "value": value}]}
        patch = {"spec": {"ephemeralContainers": [added]}}
        return refusal(cluster, "PATCH", f"{path}/ephemeralcontainers", patch)

    def annotate(key):
        patch = {"metadata": {"annotations": {key: "nvidia.com/gpu=all"}}}
        return refusal(cluster, "PATCH", path, patch, "tenant")

    assert "container debug sets" in eventually(lambda: debug("all"))
    assert "asks for cards" in annotate("cdi.k8s.io/more")
    assert (debug("void"), annotate("remark")) == ("", "")


def test_while_gpuctl_is_down_only_pods_with_no_gpu_are_let_through(cluster):
    hiding = [each for each in cluster.webhooks if each["name"].startswith("hide")]
    cluster.post(WEBHOOKS.rpartition("/")[0], {"metadata": {"name": "gpuctl"}, "webhooks": hiding})
    try:
        gpu_pod = plain("gpu", {"gpuctl.io/gpu": "1"})
        assert "hide-in-gpu-pods" in eventually(lambda: as_tenant(cluster, gpu_pod))
        assert as_tenant(cluster, plain("cpu")) == ""
    finally:
        cluster.delete(WEBHOOKS)
        eventually(lambda: as_tenant(cluster, gpu_pod) == "")


def test_gpuctls_priority_is_its_own(cluster):
    pod = plain("urgent")
    pod["spec"]["priorityClassName"] = "gpuctl-critical"
    assert "is for the pods of gpuctl" in as_tenant(cluster, pod)
    pod["metadata"]["namespace"] = NAMESPACE
    eventually(lambda: refusal(cluster, "POST", paths.pods(NAMESPACE), pod) == "")


def test_a_tenant_cannot_note_room_on_its_own_pod(cluster):
    cluster.create_pod(plain("hopeful"))
    forged = {"metadata": {"annotations": {"gpuctl.io/room": "{}"}}}
    path = paths.pods("default", "hopeful")
    assert "only gpuctl may change" in refusal(cluster, "PATCH", path, forged, "tenant")


def test_nobody_else_can_store_a_pod_for_serve_to_create(cluster):
    stored = {"metadata": {"name": "lost-pod-u", "labels": {"gpuctl.io/lost-pod": "u"}}}
    path, serve = (
        paths.config_maps(NAMESPACE),
        f"system:serviceaccount:{NAMESPACE}:gpuctl-scheduler",
    )
    eventually(lambda: "only gpuctl may write" in refusal(cluster, "POST", path, stored))
    assert refusal(cluster, "POST", path, stored, serve) == ""
    assert refusal(cluster, "POST", path, {"metadata": {"name": "other"}}) == ""


def test_an_agent_can_change_only_its_own_nodes_objects_and_evict_nobody(cluster):
    token = token_of(cluster, "agent", "--bound-object-kind=Node", "--bound-object-name=a")
    cluster.create_pod(plain("victim"))

    def may(method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": kind}
        with urllib3.PoolManager(ca_certs=str(cluster.state / "pki/ca.crt")) as pool:
            text = json.dumps(body) if body else None
            reply = pool.request(method, cluster.server + path, body=text, headers=headers)
        assert reply.status in (200, 201, 403), reply.data
        return reply.status != 403

    change, holder = {"status": {"message": "x"}}, {"spec": {"holderIdentity": "me"}}
    for node, allowed in {"a": True, "b": False}.items():
        gpupod = {"apiVersion": "gpuctl.io/v1alpha1", "kind": "GpuPod", "spec": {"nodeName": node}}
        for collection, body in {
            paths.gpupods("default"): gpupod | {"metadata": {"name": node}},
            paths.leases(NAMESPACE): {"metadata": {"name": f"node.{node}"}},
        }.items():
            assert may("POST", collection, body) == allowed
            if not allowed:
                cluster.post(collection, body)
        assert [
            may("PATCH", f"{paths.gpupods('default', node)}/status", change),
            may("PATCH", f"{paths.gpunodes(node)}/status", change),
            may("PATCH", f"{paths.nodes(node)}/status", {"status": {"phase": "Running"}}),
            may("PATCH", paths.leases(NAMESPACE, f"node.{node}"), holder),
            may("DELETE", paths.gpupods("default", node)),
        ] == [allowed] * 5
    cluster.post(paths.leases(NAMESPACE), {"metadata": {"name": "gpuctl-scheduler"}})
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "victim"}}
    assert [
        may("PATCH", paths.leases(NAMESPACE, "gpuctl-scheduler"), holder),
        may("PATCH", f"{paths.nodes('a')}/status", {"metadata": {"labels": {"pool": "secret"}}}),
        may("POST", f"{paths.pods('default', 'victim')}/eviction", eviction),
        may("DELETE", paths.pods("default", "victim")),
    ] == [False] * 4


def test_a_placeholder_preempts_nobody_and_takes_none_of_the_clusters_defaults(cluster):
    cluster.add_node("full", specs.devices("full"), labels={"pool": "t4"})
    cluster.kubectl("create", "priorityclass", "usual", "--value=1000", "--global-default")
    cluster.kubectl("create", "priorityclass", "batch", "--value=-5")
    limits = {"limits": [{"type": "Container", "defaultRequest": {"cpu": "500m"}}]}
    ranges = paths.path("/api/v1", "limitranges", NAMESPACE)
    cluster.post(ranges, {"metadata": {"name": "usual"}, "spec": limits})
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.patch(paths.namespaces(NAMESPACE), {"metadata": {"labels": restricted}})
    labels = {"gpuctl.io/tenant": "true"}
    tenant = specs.pod("tenant", labels=labels, nodeName="full", priorityClassName="batch")
    eventually(lambda: cluster.create_pod(tenant))

    (pool,) = read_pools([specs.pool("t4")])
    made = cluster.post(paths.pods(NAMESPACE), placeholder("holder", pool, "", "pause", ()))
    assert made["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "0", "memory": "0"}
    eventually(lambda: "preemptionPolicy=Never" in cluster.why_waiting("holder"))
    assert "deletionTimestamp" not in cluster.pod("tenant")["metadata"]


def test_what_holds_tenants_queues_or_cordons_cannot_be_deleted(cluster):
    def kept(path):
        return refusal(cluster, "DELETE", path)

    account = paths.path("/api/v1", "serviceaccounts", NAMESPACE, "gpuctl-agent")
    queues, nodes = (f"{DEFINITIONS}/{plural}.gpuctl.io" for plural in ("gpuqueues", "gpunodes"))
    assert [kept(path) for path in (account, queues, nodes)] == [""] * 3
    cluster.post(paths.gpuqueues(), specs.gpuqueue("team"))
    cluster.gpuctl("cordon", "b", "--gpu", 0)
    assert "GpuQueue team" in eventually(lambda: kept(queues))
    assert "GpuNode b has cordons" in eventually(lambda: kept(nodes))
    assert kept(account) == ""
    cluster.patch(f"{paths.gpunodes('a')}/status", {"status": {"hasTenants": True}})
    assert "GPU pods on a" in eventually(lambda: kept(account))
    assert "GPU pods on a" in kept(paths.namespaces(NAMESPACE))
    assert kept(paths.namespaces("early")) == ""
    assert kept("/apis/apiregistration.k8s.io/v1/apiservices/v1alpha1.usage.gpuctl.io") == ""


def test_the_api_server_finds_no_fault_in_any_policy(cluster):
    def checked():
        found = cluster.items("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies")
        own = [each for each in found if "paramKind" not in each["spec"]]
        return all("observedGeneration" in each["status"] for each in own) and own

    assert [each["status"].get("typeChecking") or {} for each in eventually(checked)] == [{}] * 6
