"""Jobs that one failure ends, on an installation, and what makes their emulated cards misbehave."""

import json

from gpuctl.kube import paths
from tests.testbed import hosts
from tests.testbed.installed import plain
from tests.testbed.waiting import eventually
from tests.testbed.world import on_node

JOBS = paths.path("/apis/batch/v1", "jobs", "default")


def create(cluster, name, *, ignores_disruption):
    """Its pod has a card of node 1 to itself. The rule is the one of Kubernetes' own manual."""
    pod = plain(name, {"gpuctl.io/memory": "10Gi"})["spec"] | on_node(1)
    spec = {"backoffLimit": 0, "template": {"spec": pod | {"restartPolicy": "Never"}}}
    if ignores_disruption:
        rule = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
        spec["podFailurePolicy"] = {"rules": [rule]}
        spec["template"]["spec"]["terminationGracePeriodSeconds"] = 1
    cluster.post(JOBS, {"metadata": {"name": name}, "spec": spec})


def service(name):
    """A Deployment of one replica, which has a card of node 1 to itself."""
    labels, pod = {"app": name}, plain(name, {"gpuctl.io/memory": "10Gi"})["spec"] | on_node(1)
    template = {"metadata": {"labels": labels}, "spec": pod | {"restartPolicy": "Always"}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def running(cluster, name, label="job-name"):
    """The name of its pod, once one runs."""
    query = f"labelSelector={label}={name}&fieldSelector=status.phase=Running"
    return eventually(lambda: cluster.items(f"{paths.pods('default')}?{query}"))[0]["metadata"][
        "name"
    ]


def status(cluster, name):
    return cluster.get(f"{JOBS}/{name}")["status"]


def failure(cluster, name):
    conditions = status(cluster, name).get("conditions", ())
    return next((each["reason"] for each in conditions if each["type"] == "Failed"), None)


def process_of(cluster, node, pod):
    """A process of the pod's first container, by the PID that the agent sees."""
    run = cluster.pod(pod)["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    script = f"grep -ls {run} /proc/[0-9]*/cgroup"
    return int(
        cluster.sh("exec", "--node", node, "sh", "-c", script, check=False).stdout.split("/")[2]
    )


def inject(cluster, node, cards):
    """Replace the faults and workloads of the emulator in that node's agent."""
    root, folder = cluster.root_of(node), "run/gpuctl/emulator"
    hosts.write(root, f"{folder}/draft", json.dumps({"cards": cards}))
    (root / folder / "draft").replace(root / folder / "faults.json")
