"""Kubernetes' own workloads, and Argo's Rollout, which stands in for a Deployment.

https://github.com/kubernetes/kubernetes/tree/master/pkg/controller
"""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuctl.core.model.constraints import check
from gpuctl.core.model.refusal import Code
from gpuctl.errors import InputError
from gpuctl.inputs.kinds import rolling
from gpuctl.inputs.kinds.base import Field, Labels, Replicas, Workload, merged, revision
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_constraints

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# AddOrUpdateDaemonPodTolerations, in daemon/util/daemonset_util.go.
_DAEMON_TOLERATIONS = {
    "not-ready": "NoExecute",
    "unreachable": "NoExecute",
    "disk-pressure": "NoSchedule",
    "memory-pressure": "NoSchedule",
    "pid-pressure": "NoSchedule",
    "unschedulable": "NoSchedule",
}


def replica_set(workload: Workload) -> Iterator[Replicas]:
    count = workload.size(workload.spec["replicas"].number(1))
    yield Replicas(workload.name, count, workload.spec["template"].mapping())


def deployment(workload: Workload) -> Iterator[Replicas]:
    (pods,) = replica_set(workload)
    pods.labels = {"pod-template-hash": revision(pods.template)}
    rolling.like_deployment(pods, workload.spec["strategy"])
    yield pods


def rollout(workload: Workload) -> Iterator[Replicas]:
    """A Rollout's pods, which may come from the Deployment that it refers to.

    https://argoproj.github.io/argo-rollouts/features/specification/
    """
    (pods,) = replica_set(workload)
    if reference := workload.spec["workloadRef"]:
        kind, name = reference["kind"].text("Deployment"), reference["name"].text()
        if not (referred := workload.look_up(kind, name)):
            workload.notes.append(f"takes its pods from {kind} {name}; add that to the input")
            return
        pods.template = referred["spec"]["template"].mapping()
    strategy = workload.spec["strategy"]
    pods.labels = {"rollouts-pod-template-hash": revision(pods.template)}
    canary = strategy["canary"]
    keeps_stable = canary["trafficRouting"] and not canary["dynamicStableScale"]
    if "blueGreen" in strategy.mapping() or keeps_stable:
        rolling.surge_whole([pods])
    elif canary["trafficRouting"] or rolling.needed_surge(canary, pods.count):
        rolling.surge_by([pods], [1])
    yield pods


def stateful_set(workload: Workload) -> Iterator[Replicas]:
    (pods,) = replica_set(workload)
    pods.first_ordinal = workload.spec["ordinals"]["start"].number(0)
    yield stateful(pods, workload.spec)


def stateful(pods: Replicas, spec: Field) -> Replicas:
    """Add what the StatefulSet controller gives its pods: an identity, and claims of their own."""
    own = pods.ordinal_labels
    hashed = {"controller-revision-hash": f"{pods.stem}-{revision(pods.template)}"}
    pods.labels = {**pods.labels, **hashed}
    pods.claim_templates = spec["volumeClaimTemplates"].elements()
    pods.ordinal_labels = lambda ordinal: {
        "statefulset.kubernetes.io/pod-name": f"{pods.stem}-{ordinal}",
        "apps.kubernetes.io/pod-index": str(ordinal),
        **(own(ordinal) if own else {}),
    }
    return pods


def daemon_set(workload: Workload) -> Iterator[Replicas]:
    """One pod for each node that passes its selectors and taints, held there by an affinity."""
    spec = workload.spec["template"]["spec"]
    added = _DAEMON_TOLERATIONS | (
        {"network-unavailable": "NoSchedule"} if spec["hostNetwork"] else {}
    )
    tolerations = [each.value for each in spec["tolerations"].elements()] + [
        {"key": f"node.kubernetes.io/{name}", "operator": "Exists", "effect": effect}
        for name, effect in added.items()
    ]
    template = merged(workload.spec["template"].mapping(), {"spec": {"tolerations": tolerations}})
    labels = {"controller-revision-hash": revision(template)}
    try:
        constraints = read_constraints(typed(template, Pod, spec.path))
    except InputError:  # one pod is enough to report the template as invalid
        yield Replicas(workload.name, 1, template)
        return
    strategy = workload.spec["updateStrategy"]
    # Any `maxSurge` rules out `maxUnavailable`, and then each node runs both pods for a while.
    surge = Field({"maxSurge": strategy["rollingUpdate"]["maxSurge"].value}, strategy.path)
    surges = strategy["type"].text() != "OnDelete" and rolling.needed_surge(surge, 1, (0, 0))
    for node in workload.nodes():
        code, _ = check(constraints, replace(node, ready=True))
        if code is Code.FITS and spec["nodeName"].text(node.name) == node.name:
            term = {"matchFields": [{"key": "metadata.name", "values": [node.name]}]}
            pinned = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}}}
            stem = f"{workload.name}-{node.name}"
            pods = Replicas(stem, 1, merged(template, {"spec": pinned}), labels, node=node.name)
            if surges:
                rolling.surge_by([pods], [1])
            yield pods


def job(workload: Workload) -> Iterator[Replicas]:
    workload.suspend_if(workload.spec["suspend"])
    pods = job_pods(workload.name, workload.spec, workload.status["succeeded"].number(0))
    pods.count = workload.size(pods.count)
    yield pods


def cron_job(workload: Workload) -> Iterator[Replicas]:
    workload.idle = "runs on a schedule"
    workload.suspend_if(workload.spec["suspend"])
    pods = job_pods(workload.name, workload.spec["jobTemplate"]["spec"])
    pods.count = workload.size(pods.count)
    yield pods


def job_pods(name: str, spec: Field, succeeded: int = 0) -> Replicas:
    """The pods that a Job of this name runs at once."""
    count = spec["parallelism"].number(1)
    if spec["completions"].value is not None:
        count = min(count, max(spec["completions"].number(0) - succeeded, 0))
    labels = {
        prefix + key: value
        for prefix in ("", "batch.kubernetes.io/")
        for key, value in (("job-name", name), ("controller-uid", name))
    }
    pods = Replicas(name, count, spec["template"].mapping(), labels)
    if spec["completionMode"].text() == "Indexed":
        pods.ordinal_labels = completion_index
    return pods


def completion_index(ordinal: int) -> Labels:
    return {"batch.kubernetes.io/job-completion-index": str(ordinal)}
