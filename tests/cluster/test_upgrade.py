"""One installation's life: the release's manifests, today's, the chart, and nothing.

The tests run in order, and a pod that started under the release runs through them all.
"""

import pytest

from gpuctl.kube import paths
from tests.testbed.installed import (
    NAMESPACE,
    ROOT,
    helm,
    import_images,
    leftovers,
    manifests,
    ready_pods,
    rolled_out,
    run_the_readmes_pod,
)
from tests.testbed.waiting import eventually


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster(kubelets=1)
    import_images(made)
    made.kubectl("apply", "-f", ROOT / "tests/install/released-manifests.yaml")
    made.kubectl("label", "node", "node-1", "gpuctl.io/enabled=true")
    run_the_readmes_pod(made, "old")
    return made


def assert_undisturbed(cluster):
    (status,) = cluster.pod("old")["status"]["containerStatuses"]
    assert (status["restartCount"], status["ready"]) == (0, True)
    assert cluster.get(paths.gpupods("default", "old"))["status"]["state"] == "Holding"


def test_todays_manifests_roll_out_over_the_releases(cluster):
    record = cluster.record("old")
    cluster.kubectl("apply", "-f", "-", text=manifests(cluster, "--emulate", "4xt4"))
    rolled_out(cluster)
    run_the_readmes_pod(cluster, "new")
    assert cluster.record("old") == record
    assert_undisturbed(cluster)
    eventually(lambda: cluster.gpuctl("audit").stderr == "")


def test_the_chart_takes_the_installation_over_without_a_restart(cluster):
    def templates():
        workloads = [
            f"/apis/apps/v1/namespaces/{NAMESPACE}/{k}s" for k in ("deployment", "daemonset")
        ]
        return [each["spec"] for path in workloads for each in cluster.items(path)]

    before = templates()
    helm(cluster, "install", "--take-ownership", "--server-side=false")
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


def test_uninstalling_the_chart_leaves_nothing_behind(cluster):
    cluster.gpuctl("drain", "node-1")
    cluster.gpuctl("node", "release", "node-1")
    cluster.helm("uninstall", "gpuctl", "--namespace", NAMESPACE)
    cluster.kubectl("delete", "namespace", NAMESPACE, "--timeout=240s")
    assert leftovers(cluster) == []
