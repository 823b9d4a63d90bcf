"""Real controllers and kubelets: a Job that is a group, and a Deployment that is repacked."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuctl.kube import paths
from tests.testbed import specs
from tests.testbed.waiting import eventually
from tests.testbed.world import World

DEPLOYMENTS = paths.path("/apis/apps/v1", "deployments", "default")


@pytest.fixture(scope="module")
def cluster(new_cluster):
    return new_cluster(kubelets=2)


@pytest.fixture(scope="module")
def world(cluster):
    made = World(cluster, ["4xt4", "4xt4"])
    eventually(lambda: cluster.find(paths.namespaces("gpuctl-system")))
    return made


def template(*containers, **written):
    pod = specs.pod("", *containers, **written)
    return {
        "metadata": {k: pod["metadata"][k] for k in ("labels", "annotations")},
        "spec": pod["spec"],
    }


def test_two_jobs_that_cannot_run_together_both_complete(cluster, world):
    jobs = paths.path("/apis/batch/v1", "jobs", "default")
    for name in "xy":
        worker = specs.container(exits=True)
        spec = template(worker, restartPolicy="Never", **specs.member(name, 6))
        job = {"parallelism": 6, "completions": 6, "backoffLimit": 0, "template": spec}
        cluster.post(jobs, {"metadata": {"name": name}, "spec": job})
    eventually(lambda: [job["status"].get("succeeded") for job in cluster.items(jobs)] == [6, 6])
    cluster.delete(jobs)
    world.clear()


def test_repack_empties_a_node_under_a_budget_although_the_pods_ask_to_be_spread(cluster, world):
    labels = {"app": "web"}
    pods = template(memory="5Gi", labels=labels, annotations={"gpuctl.io/policy": "spread"})
    selector = {"matchLabels": labels}
    spec = {"replicas": 6, "selector": selector, "template": pods}
    cluster.post(DEPLOYMENTS, {"metadata": {"name": "web"}, "spec": spec})
    budgets = paths.path("/apis/policy/v1", "poddisruptionbudgets", "default")
    cluster.post(
        budgets, {"metadata": {"name": "web"}, "spec": {"minAvailable": 5, "selector": selector}}
    )
    eventually(lambda: cluster.get(f"{budgets}/web")["status"]["disruptionsAllowed"] == 1)

    def ready_nodes():
        live = (
            p
            for p in cluster.items(paths.pods("default"))
            if "deletionTimestamp" not in p["metadata"]
        )
        return [
            pod["spec"]["nodeName"]
            for pod in live
            for each in pod["status"].get("conditions", ())
            if (each["type"], each["status"]) == ("Ready", "True")
        ]

    assert len(set(ready_nodes())) == 2
    (freed,) = json.loads(cluster.gpuctl("repack", "-o", "json").stdout)["freedNodes"]
    with ThreadPoolExecutor(1) as pool:
        applying, counts = pool.submit(cluster.gpuctl, "repack", "--apply"), []
        eventually(lambda: counts.append(len(ready_nodes())) or applying.done())
    assert f"{freed} is empty" in applying.result().stdout
    assert (min(counts), freed in ready_nodes(), len(ready_nodes())) == (5, False, 6)
    eventually(lambda: not cluster.get(paths.nodes(freed))["spec"].get("taints"))
    world.audit()
