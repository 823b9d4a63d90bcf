"""The oldest Kubernetes that gpuctl supports. The tests run in order, on one cluster."""

import pytest

from gpuctl.kube import paths
from tests.testbed import tools
from tests.testbed.installed import (
    NAMESPACE,
    follow_the_readme,
    helm,
    import_images,
    import_scheduler,
    ready_pods,
    run_the_readmes_pod,
)
from tests.testbed.waiting import eventually

EMULATED = ("--emulate", "4xt4", "--replicas", 1)


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster(kubelets=1, version=tools.OLDEST_VERSION)
    import_images(made)
    return made


def test_a_scheduler_that_is_too_new_is_not_ready_and_status_says_why(cluster):
    import_scheduler(cluster, tools.USUAL_VERSION)
    values = f"replicas=1,kubernetesVersion={tools.USUAL_VERSION}"
    helm(cluster, "install", "--create-namespace", "--set", values)

    def containers():
        pods = cluster.items(paths.pods(NAMESPACE))
        statuses = [each for pod in pods for each in pod["status"].get("containerStatuses", ())]
        return {each["name"]: (each["started"], each["ready"]) for each in statuses}

    stuck = {"serve": (True, True), "kube-scheduler": (True, False), "controller": (True, True)}
    eventually(lambda: containers() == stuck)
    status = cluster.gpuctl("status")
    assert "newer than the API server's v1.31" in " ".join((status.stdout + status.stderr).split())
    assert containers() == stuck


def test_the_chart_follows_the_cluster(cluster):
    helm(cluster, "upgrade", "--set", "replicas=1")
    (replica,) = eventually(lambda: ready_pods(cluster, "scheduler"))
    assert replica["spec"]["containers"][1]["image"].endswith(f":v{tools.OLDEST_VERSION}")
    cluster.gpuctl("node", "adopt", "node-1")
    run_the_readmes_pod(cluster, "from-the-chart")
    cluster.gpuctl("drain", "node-1", "--force")
    cluster.gpuctl("node", "release", "node-1")
    cluster.helm("uninstall", "gpuctl", "--namespace", NAMESPACE, "--wait")


def test_the_readmes_commands_work(cluster):
    follow_the_readme(cluster, *EMULATED)
    run_the_readmes_pod(cluster, "from-the-manifests")
