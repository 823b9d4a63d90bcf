"""Two installations' lives, from the last release to nothing: by its chart, then by its manifests.

The tests run in order. In each life a pod, a queue and a cordon from the release go through them.
"""

import json

import pytest

from gpuctl.kube import paths
from tests.running import cards
from tests.testbed import release, specs
from tests.testbed.installed import (
    NAMESPACE,
    helm,
    leftovers,
    manifests,
    plain,
    ready_pods,
    rolled_out,
    run_the_readmes_pod,
)
from tests.testbed.waiting import eventually

FLAGS = ("--emulate", "4xt4", "--replicas", 1)
QUEUE = specs.gpuqueue("default", {"guaranteed": 2})
DEFINITIONS = [f"{plural}.gpuctl.io" for plural in ("gpunodes", "gpupods", "gpuqueues")]


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster(kubelets=1)
    release.import_images(made)
    return made


def use_the_release(cluster):
    cluster.kubectl("label", "node", "node-1", "gpuctl.io/enabled=true")
    run_the_readmes_pod(cluster, "old")
    cluster.post(paths.gpuqueues(), QUEUE)
    release.cordon(cluster, "node-1", 3, "fan is loud")
    cluster.old_record = cluster.record("old")


def assert_kept(cluster):
    assert cluster.get(paths.gpuqueues("default"))["spec"] == QUEUE["spec"]
    found = cards(json.loads(cluster.gpuctl("status", "-o", "json").stdout))
    assert [card["fault"] for card in found if card.get("disabled")] == ["fan is loud"]


def assert_undisturbed(cluster):
    (status,) = cluster.pod("old")["status"]["containerStatuses"]
    assert (status["restartCount"], status["ready"]) == (0, True)
    assert cluster.record("old") == cluster.old_record
    assert cluster.get(paths.gpupods("default", "old"))["status"]["state"] == "Holding"
    assert_kept(cluster)


def test_todays_chart_rolls_out_over_the_releases(cluster):
    release.install_chart(cluster)
    use_the_release(cluster)
    helm(cluster, "upgrade", "--set", "replicas=1")
    rolled_out(cluster)
    run_the_readmes_pod(cluster, "new")
    assert_undisturbed(cluster)


def test_helm_deletes_nothing_while_a_node_has_tenants(cluster):
    account = paths.path("/api/v1", "serviceaccounts", NAMESPACE, "gpuctl-agent")

    def is_protected():
        return cluster.kubectl("delete", "--raw", f"{account}?dryRun=All", check=False).returncode

    eventually(is_protected)
    before = leftovers(cluster)
    refused = cluster.helm("uninstall", "gpuctl", "--namespace", NAMESPACE, check=False)
    assert "GPU pods on node-1 still need gpuctl" in refused.stderr
    assert set(before) <= set(leftovers(cluster))
    assert_undisturbed(cluster)


def test_uninstalling_the_chart_keeps_the_queues_and_the_cordons(cluster):
    cluster.gpuctl("drain", "node-1", "--force")
    cluster.gpuctl("uncordon", "node-1")
    eventually(lambda: "hasTenants" not in cluster.get(paths.gpunodes("node-1"))["status"])
    cluster.helm("uninstall", "gpuctl", "--namespace", NAMESPACE)
    cluster.kubectl("delete", "namespace", NAMESPACE, "--timeout=240s")
    assert_kept(cluster)
    cluster.gpuctl("node", "release", "node-1")
    cluster.kubectl("annotate", "node", "node-1", "gpuctl.io/cordoned-cards-")
    cluster.kubectl("delete", "crd", *DEFINITIONS)
    eventually(lambda: leftovers(cluster) == [])


def test_before_an_upgrade_audit_lists_the_pods_that_would_lose_sight_of_the_cards(cluster):
    cluster.kubectl("apply", "-f", release.MANIFESTS)
    use_the_release(cluster)
    cluster.add_namespace("monitoring", {"gpuctl.io/see-gpus": "true"})
    everything = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    for pod in (plain("peek", env=everything), plain("cpu"), plain("seer", namespace="monitoring")):
        cluster.create_pod(pod)
        cluster.output(pod["metadata"]["name"], namespace=pod["metadata"]["namespace"])
    done = cluster.gpuctl("audit", "--unbooked", "-o", "json", check=False)
    found = {each["check"]: each["pods"] for each in json.loads(done.stdout)["findings"]}
    assert (done.returncode, found) == (1, {"hidden": ["default/cpu"], "refused": ["default/peek"]})


def test_todays_manifests_roll_out_over_the_releases(cluster):
    cluster.kubectl("apply", "-f", "-", text=manifests(cluster, *FLAGS))
    rolled_out(cluster)
    run_the_readmes_pod(cluster, "new")
    assert_undisturbed(cluster)
    assert cluster.pod("peek")["status"]["phase"] == "Running"
    eventually(lambda: cluster.gpuctl("audit").stderr == "")


def test_the_chart_takes_the_installation_over_without_a_restart(cluster):
    def templates():
        workloads = [
            f"/apis/apps/v1/namespaces/{NAMESPACE}/{k}s" for k in ("deployment", "daemonset")
        ]
        return [each["spec"] for path in workloads for each in cluster.items(path)]

    before = templates()
    helm(cluster, "install", "--set", "replicas=1", "--take-ownership", "--server-side=false")
    assert templates() == before
    run_the_readmes_pod(cluster, "taken-over")


def test_the_chart_moves_the_scheduler_to_the_hosts_network_and_other_ports(cluster):
    values = "hostNetwork=true,replicas=1,settings.webhookListen=:10443,settings.usageListen="
    helm(cluster, "upgrade", "--set", values)
    rolled_out(cluster)
    (replica,) = ready_pods(cluster, "scheduler")
    assert replica["status"]["podIP"] == replica["status"]["hostIP"]
    run_the_readmes_pod(cluster, "moved")
    lease = cluster.get(paths.leases(NAMESPACE, "gpuctl-scheduler"))
    assert lease["spec"]["holderIdentity"].startswith("node-1_")
    assert "usage.gpuctl.io" not in cluster.kubectl("get", "apiservices").stdout
    assert_undisturbed(cluster)
