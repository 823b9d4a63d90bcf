"""`pools` on the real control plane. The test plays the autoscaler, and adds the nodes."""

import json

import pytest
import yaml

from gpuctl.install.options import Options
from gpuctl.install.rbac import rbac
from gpuctl.kube import paths
from tests.server.autoscaler import GPU_LABEL, KEPT, STARTUP
from tests.testbed import specs
from tests.testbed.waiting import eventually
from tests.testbed.world import check_invariants

OWN, POOLS = "gpuctl-system", [specs.pool("t4")]


@pytest.fixture
def cluster(new_cluster):
    made = new_cluster()
    made.install_crds()
    made.add_namespace(OWN)
    return made


def with_shipped_rights(cluster):
    """A kubeconfig that may do only what the manifests let the scheduler do."""
    options = Options(image="any", settings={"pools": POOLS})
    cluster.kubectl("apply", "-f", "-", text=yaml.safe_dump_all(rbac(options)))
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"]["as"] = options.user("scheduler")
    (path := cluster.state / "scheduler-rights.kubeconfig").write_text(json.dumps(config))
    return path


def test_pods_that_fit_the_totals_but_no_card_get_exactly_their_nodes_across_a_crash(cluster):
    def add_node(name, **written):
        labels = {"pool": "t4", GPU_LABEL: "t4"}
        cluster.add_node(name, specs.devices(name, 2), labels=labels, **written)

    def placeholders():
        return cluster.items(f"{paths.pods(OWN)}?labelSelector=gpuctl.io/placeholder=t4")

    add_node("old")
    cluster.post(paths.gpuqueues(), specs.gpuqueue("default"))
    flags = "--pools", json.dumps(POOLS), "--kubeconfig", with_shipped_rights(cluster)
    serve = cluster.schedule_with(cluster.serve(*flags))
    for number in range(7):
        cluster.create_pod(specs.pod(f"p{number}", memory="9Gi"))
        if number < 2:
            cluster.record(f"p{number}")
    eventually(lambda: len(placeholders()) == 3)
    eventually(lambda: "A node of the pool t4 is coming" in cluster.gpuctl("explain", "p6").stdout)
    first = [each["metadata"]["uid"] for each in placeholders()]
    serve.kill()
    serve.start().ready()
    assert [each["metadata"]["uid"] for each in placeholders()] == first
    assert [each["spec"].get("nodeName") for each in placeholders()] == [None] * 3

    for number in range(3):
        add_node(f"new{number}", taints=[STARTUP])
    assert len({cluster.record(f"p{number}")["node"] for number in range(7)}) == 4
    eventually(lambda: placeholders() == [])

    def kept():
        return sum(
            KEPT in n["metadata"].get("annotations", {}) for n in cluster.items(paths.nodes())
        )

    eventually(lambda: kept() == 4)
    for node in cluster.items(paths.nodes()):
        assert node["status"]["allocatable"]["microsoft.com/directx"] == "2"
    assert json.loads(cluster.gpuctl("status", "-o", "json").stdout)["warnings"] == []
    eventually(lambda: cluster.get(paths.gpuqueues("default"))["status"]["waitingPods"] == 0)
    assert "forbidden" not in serve.log
    check_invariants(cluster, serve)
    cluster.delete(paths.pods("default"))
    eventually(lambda: kept() == 0)
