"""Real controllers and kubelets: Jobs that are groups, idle pods, and a Deployment's moves."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuctl.kube import paths
from gpuctl.objects.meta import epoch_s
from gpuctl.scheduling.actions.idle import NOTICE_S
from tests.testbed import specs
from tests.testbed.waiting import eventually
from tests.testbed.world import World, on_node

JOBS = paths.path("/apis/batch/v1", "jobs", "default")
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
    for name in "xy":
        worker = specs.container(exits=True)
        spec = template(worker, restartPolicy="Never", **specs.member(name, 6))
        job = {"parallelism": 6, "completions": 6, "backoffLimit": 0, "template": spec}
        cluster.post(JOBS, {"metadata": {"name": name}, "spec": job})
    eventually(lambda: [job["status"].get("succeeded") for job in cluster.items(JOBS)] == [6, 6])
    cluster.delete(JOBS)
    world.clear()


def test_a_job_of_two_roles_starts_only_with_the_minimum_of_each(cluster, world):
    def job(role, size, least, gpu):
        labels = {"gpuctl.io/group": "g", "gpuctl.io/group-role": role}
        terms = {"labels": labels, "annotations": {"gpuctl.io/role-min": str(least)}}
        spec = template(gpu=gpu, restartPolicy="Never", schedulerName="gpuctl-direct", **terms)
        spec["metadata"]["annotations"]["gpuctl.io/group-min"] = "4"
        made = {"parallelism": size, "completions": size, "template": spec}
        cluster.post(JOBS, {"metadata": {"name": role}, "spec": made})

    def roles(phase):
        query = f"labelSelector=job-name&fieldSelector=status.phase={phase}"
        pods = cluster.items(f"{paths.pods('default')}?{query}")
        return Counter(p["metadata"]["labels"]["job-name"] for p in pods)

    cluster.create_pod(specs.pod("tenant", gpu=3))
    cluster.record("tenant")
    job("trainer", 2, 2, gpu=2)
    eventually(lambda: roles("Pending") == {"trainer": 2})
    job("loader", 6, 2, gpu=1)
    needs = "it must have 2 of the role loader, 2 of the role trainer"
    eventually(lambda: needs in " ".join(cluster.gpuctl("explain", "g").stdout.split()))
    assert roles("Pending") == {"trainer": 2, "loader": 6}
    cluster.delete(paths.pods("default", "tenant"))
    eventually(lambda: roles("Running") == {"loader": 4, "trainer": 2})
    cluster.delete(JOBS)
    world.clear()


def test_an_idle_pod_gives_way_only_to_one_that_waits_and_a_pod_at_1_percent_never(cluster, world):
    rule = {"afterSeconds": 60, "action": "Reclaim"}
    cluster.post(paths.gpuqueues(), specs.gpuqueue("default", idle=rule))
    cards = {}
    for name, percent in (("light", 1), ("idle", 0)):
        cluster.create_pod(specs.pod(name, gpu=2, **on_node(1)))
        uuid = cluster.record(name)["containers"]["main"][0]["uuid"]
        (index,) = (card["index"] for card in world.cards(1) if card["uuid"] == uuid)
        process = {"pid": world.process_in(1, name), "memoryMiB": 900, "utilization": percent}
        cards[index] = {"processes": [process]}
    world.inject(1, cards)
    world.agents[1].kill()
    restarted_s = time.time()
    world.agents[1].start()

    def since_s(name):
        if "idleSince" in world.gpupod("light"):
            pytest.fail("light use looks idle")
        return epoch_s(world.gpupod(name).get("idleSince", ""))

    assert eventually(lambda: since_s("idle"), every_s=1) >= int(restarted_s)
    eventually(lambda: cluster.events("idle", "Idle"), every_s=1)
    due_s = time.time() + NOTICE_S + 3
    eventually(lambda: since_s("idle") and time.time() > due_s, every_s=1)
    assert (world.phase("idle"), world.phase("light")) == ("Running", "Running")
    for name in ("first", "second"):
        cluster.create_pod(specs.pod(name, gpu=2, **on_node(1)))
    world.check_served("first")
    assert cluster.why_waiting("second") and cluster.find(paths.pods("default", "idle")) is None
    assert "deletionTimestamp" not in cluster.pod("light")["metadata"]
    world.inject(1)
    cluster.delete(paths.gpuqueues())
    world.clear()


@pytest.mark.parametrize(("flags", "least_ready"), [((), 5), (("--surge",), 6)])
def test_repack_empties_a_node_under_a_budget_although_the_pods_ask_to_be_spread(
    cluster, world, flags, least_ready
):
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
        applying, counts = pool.submit(cluster.gpuctl, "repack", "--apply", *flags), []
        eventually(lambda: counts.append(len(ready_nodes())) or applying.done())
    assert f"{freed} is empty" in applying.result().stdout
    assert (min(counts), freed in ready_nodes(), len(ready_nodes())) == (least_ready, False, 6)
    eventually(lambda: not cluster.get(paths.nodes(freed))["spec"].get("taints"))
    for collection in (DEPLOYMENTS, budgets):
        cluster.delete(collection)
    eventually(lambda: not cluster.items(paths.path("/apis/apps/v1", "replicasets", "default")))
    world.clear()
