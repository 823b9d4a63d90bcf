"""Kubeflow's jobs: those of the training and MPI operators, and Trainer's TrainJob."""

from collections.abc import Iterator
from dataclasses import replace

from gpuctl.inputs.kinds import gangs
from gpuctl.inputs.kinds.base import Field, Gang, Replicas, Workload, merged
from gpuctl.inputs.kinds.sets import jobset
from gpuctl.objects import names
from gpuctl.objects.meta import Json, Metadata

_PREFIX = "training.kubeflow.org/"
NAME = f"{_PREFIX}job-name"
TRAINER = "trainer.kubeflow.org"
_STEP = f"{TRAINER}/trainjob-ancestor-step"
_NODE = "node"
_TRAINING_STEP = {"metadata": {"labels": {_STEP: "trainer"}}}
_PLAIN_RUNTIME = [{"name": _NODE, "template": _TRAINING_STEP}]


def job(workload: Workload) -> Iterator[Replicas]:
    """A job's pods, from the map ``...ReplicaSpecs`` that every such kind has.

    https://github.com/kubeflow/trainer/blob/release-1.9/pkg/controller.v1/common/pod.go
    https://github.com/kubeflow/mpi-operator/blob/master/pkg/controller/mpi_job_controller.go
    """
    spec, is_mpi = workload.spec, workload.kind == "MPIJob"
    workload.suspend_if(spec["runPolicy"]["suspend"])
    specs = spec[next((key for key in spec.mapping() if key.endswith("ReplicaSpecs")), "")]
    roles = {name.lower(): specs[name] for name in specs.mapping()}
    sizes = workload.sizes(
        [
            (name, role["replicas"].number(int(not is_mpi or name != "worker")), role["template"])
            for name, role in roles.items()
        ]
    )
    policy = spec["runPolicy"]["schedulingPolicy"]
    scheduler = gangs.gang_scheduler([role["template"] for role in roles.values()])
    if policy or scheduler:
        elastic = spec["elasticPolicy"]["minReplicas"].number(0) if scheduler == gangs.KAI else 0
        minimum = policy["minAvailable"].number(elastic or sum(sizes))
        workload.gang = Gang(workload.name, minimum)
        if policy["minResources"] and minimum < sum(sizes):
            workload.notes.append("has `minResources`, which is followed only in its PodGroup")
    operator = "mpi-operator" if is_mpi else f"{workload.kind.lower()}-controller"
    for (name, role), size in zip(roles.items(), sizes, strict=True):
        labels = {NAME: workload.name, f"{_PREFIX}operator-name": operator}
        if not is_mpi and name in ("master", "chief"):
            labels[f"{_PREFIX}job-role"] = "master"
        yield Replicas(
            f"{workload.name}-{name}",
            size,
            role["template"].mapping(),
            labels,
            {_PREFIX + ("job-role" if is_mpi else "replica-type"): name},
            lambda ordinal: {f"{_PREFIX}replica-index": str(ordinal)},
            pod_set=name,
        )


def train_job(workload: Workload) -> Iterator[Replicas]:
    """The JobSet of its runtime, with the TrainJob's sizes and patches.

    https://github.com/kubeflow/trainer/blob/master/pkg/runtime/core/trainingruntime.go
    """
    spec, trainer = workload.spec, workload.spec["trainer"]
    workload.suspend_if(spec["suspend"])
    kind = spec["runtimeRef"]["kind"].text("ClusterTrainingRuntime")
    name = spec["runtimeRef"]["name"].text()
    runtime = workload.look_up(kind, name)["spec"]
    if not runtime:
        workload.lacks(kind, name)
    template = runtime["template"].mapping() or {"spec": {"replicatedJobs": _PLAIN_RUNTIME}}
    for patch in spec["runtimePatches"].elements():
        template = merged(template, patch["trainingRuntimeSpec"]["template"].mapping())
    whole, mpi = Field(template, runtime["template"].path), runtime["mlPolicy"]["mpi"]
    nodes = workload.size(trainer["numNodes"].number(runtime["mlPolicy"]["numNodes"].number(1)))

    jobs = []
    for each in whole["spec"]["replicatedJobs"].elements():
        part, step = each["name"].text(), each["template"]["metadata"]["labels"][_STEP].text()
        if step.endswith("-initializer"):  # it has ended before the nodes start
            continue
        changes: Json = {"template": _overrides(spec, part)}
        if step == "trainer" or (part == _NODE and (mpi["runLauncherAsNode"] or not mpi)):
            container = {"name": _NODE, "resources": trainer["resourcesPerNode"].value}
            container["image"] = trainer["image"].value
            changes = merged(changes, {"template": {"spec": {"containers": [container]}}})
        if part == _NODE or (step == "trainer" and not mpi):
            count = max(nodes - 1, 1) if mpi["runLauncherAsNode"] else nodes
            changes |= {"parallelism": count, "completions": count}
        jobs.append(merged(each.mapping(), {"template": {"spec": changes}}) | {"dependsOn": None})
    if _counts_gpus(runtime, trainer):
        _warn_of_shares(workload, Field(jobs, whole["spec"]["replicatedJobs"].path))
    annotations = whole["metadata"]["annotations"].labels() | spec["annotations"].labels()
    metadata = Metadata(name=workload.name, namespace=workload.namespace, annotations=annotations)
    made = Field({"replicatedJobs": jobs}, whole["spec"].path)
    parts = jobset(replace(workload, metadata=metadata, spec=made, scale=None))
    return _as_gang(workload, parts, runtime["podGroupPolicy"])


def _as_gang(workload: Workload, parts: Iterator[Replicas], policy: Field) -> Iterator[Replicas]:
    """Under a `podGroupPolicy`, Trainer makes a PodGroup of all of the pods."""
    size = 0
    for part in parts:
        size += part.count
        yield part
    if any(each is not None for each in policy.mapping().values()):
        has_topology = bool(policy["volcano"]["networkTopology"])
        workload.gang = Gang(workload.name, size, has_network_topology=has_topology)


def _counts_gpus(runtime: Field, trainer: Field) -> bool:
    """Whether the runtime may start a process for each GPU. Plain torch finds its cards itself.

    https://github.com/kubeflow/trainer/tree/master/pkg/runtime/framework/plugins
    """
    policy = runtime["mlPolicy"]
    if "mpi" in policy.mapping():
        return not trainer["numProcPerNode"] and policy["mpi"]["numProcPerNode"].number(1) == 1
    return not runtime or "xgboost" in policy.mapping() or "flux" in policy.mapping()


def _warn_of_shares(workload: Workload, jobs: Field) -> None:
    """Note a limit that Trainer would misread: it takes any with "gpu" in its name for a count."""
    for job in jobs.elements():
        for container in job["template"]["spec"]["template"]["spec"]["containers"].elements():
            limits = container["resources"]["limits"].mapping()
            for name in (names.MEMORY, names.COMPUTE):
                if name in limits and container["name"].text() == _NODE:
                    workload.notes.append(
                        f"has the limit {name}, which Trainer's MPI, XGBoost and Flux runtimes "
                        f"take for a number of GPUs; keep only the limit {names.GPU}, and write "
                        f"{name} as an annotation of its pods"
                    )


def _overrides(spec: Field, part: str) -> Json:
    """What the two older forms of `runtimePatches` change in one job's pods."""
    template: Json = {}
    for name in ("podSpecOverrides", "podTemplateOverrides"):
        for each in spec[name].elements():
            if any(target["name"].text() == part for target in each["targetJobs"].elements()):
                change = each.mapping() if name == "podTemplateOverrides" else {"spec": each.value}
                template = merged(template, change)
    return template
