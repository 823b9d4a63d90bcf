"""Sets of pods that work together: JobSet, LeaderWorkerSet and Volcano's Job."""

from collections.abc import Iterator
from dataclasses import replace

from gpuctl.inputs.kinds import gangs, rolling
from gpuctl.inputs.kinds.base import Field, Gang, Replicas, Surge, Workload, merged, revision, sha1
from gpuctl.inputs.kinds.builtin import REQUIRED, completion_index, job_pods, stateful
from gpuctl.objects.foreign_roles import KUEUE_OFFSET, KUEUE_SLICES, VOLCANO_TASK
from gpuctl.objects.meta import Json

VOLCANO, VOLCANO_NAME = "batch.volcano.sh", "volcano.sh/job-name"
_JOBSET, _LWS = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/"
JOBSET_NAME, LWS_NAME = f"{_JOBSET}jobset-name", f"{_LWS}name"
_JOBSET_EXCLUSIVE = f"alpha.{_JOBSET}exclusive-topology"


def jobset(workload: Workload) -> Iterator[Replicas]:
    """The pods of each of a JobSet's Jobs.

    https://github.com/kubernetes-sigs/jobset/blob/main/pkg/controllers/jobset_controller.go
    """
    workload.suspend_if(workload.spec["suspend"])
    jobs = workload.spec["replicatedJobs"].elements()
    sizes = workload.sizes(
        [(each["name"].text(), each["replicas"].number(1), each["template"]) for each in jobs]
    )
    global_index = 0
    for each, size in zip(jobs, sizes, strict=True):
        part, job = each["name"].text(), each["template"]
        topology = job["metadata"]["annotations"][_JOBSET_EXCLUSIVE].text(
            workload.metadata.annotations.get(_JOBSET_EXCLUSIVE, "")
        )
        if each["dependsOn"]:
            workload.notes.append(f"starts {part} after other jobs, but all are shown at once")
        for index in range(size):
            pods = job_pods(f"{workload.name}-{part}-{index}", job["spec"])
            key = sha1(f"{workload.namespace}/{pods.stem}")
            pods.pod_set = part
            pods.role = {f"{_JOBSET}replicatedjob-name": part, f"{_JOBSET}job-index": str(index)}
            pods.labels = {
                **pods.labels,
                JOBSET_NAME: workload.name,
                f"{_JOBSET}replicatedjob-replicas": str(size),
                f"{_JOBSET}global-replicas": str(sum(sizes)),
                f"{_JOBSET}job-global-index": str(global_index),
                f"{_JOBSET}group-name": each["groupName"].text("default"),
                f"{_JOBSET}job-key": key,
            }
            if job["spec"]["completionMode"].text("Indexed") == "Indexed":
                pods.ordinal_labels = completion_index
            if topology:
                template = job["spec"]["template"]
                pods.template = _exclusive(template, topology, f"{_JOBSET}job-key", key, True)
            global_index += 1
            yield pods


def lws(workload: Workload) -> Iterator[Replicas]:
    spec = workload.spec
    count = workload.size(spec["replicas"].number(1))
    update = spec["rolloutStrategy"]["rollingUpdateConfiguration"]
    return groups(workload, workload.name, count, spec["leaderWorkerTemplate"], update)


def groups(
    workload: Workload, name: str, count: int, group: Field, update: Field | None = None
) -> Iterator[Replicas]:
    """The pods of a LeaderWorkerSet, whose `update` may first start some more groups.

    It then waits for the last of those, so it needs room for all.
    https://github.com/kubernetes-sigs/lws/blob/main/pkg/controllers/leaderworkerset_controller.go
    """
    surge = None
    if update and (more := rolling.needed_surge(update, count, (0, 1))):
        surge = Surge(lambda: _groups(workload, name, range(count, count + more), group))
    for pods in _groups(workload, name, range(count), group):
        pods.surge = surge
        yield pods


def _groups(workload: Workload, name: str, indexes: range, group: Field) -> Iterator[Replicas]:
    """The leader and the workers of each of these groups.

    https://github.com/kubernetes-sigs/lws/blob/main/pkg/webhooks/pod_webhook.go
    """
    topology = workload.metadata.annotations.get(f"{_LWS}exclusive-topology")
    size, hashed = group["size"].number(1), revision(group.mapping())
    templates = group["leaderTemplate"] or group["workerTemplate"], group["workerTemplate"]
    is_gang = (
        gangs.gang_scheduler(templates) and workload.spec["startupPolicy"].value != "LeaderReady"
    )
    for index in indexes:
        stem = f"{name}-{index}"
        key = sha1(f"{workload.namespace}/{stem}")
        labels = {f"{_LWS}group-key": key, f"{_LWS}template-revision-hash": hashed}
        role = {LWS_NAME: name, f"{_LWS}group-index": str(index)}
        leading, working = (
            _exclusive(each, topology, f"{_LWS}group-key", key) if topology else each.mapping()
            for each in templates
        )
        leader = Replicas(name, 1, leading, labels, role | {f"{_LWS}worker-index": "0"})
        workers = Replicas(stem, max(size - 1, 0), working, labels, role)
        leader.first_ordinal, workers.first_ordinal = index, 1
        workers.ordinal_labels = lambda ordinal: {f"{_LWS}worker-index": str(ordinal)}
        if group["leaderTemplate"]:
            leader.pod_set, workers.pod_set = "leader", "worker"
            if KUEUE_SLICES & templates[1]["metadata"]["annotations"].mapping().keys():
                offset = {"metadata": {"annotations": {KUEUE_OFFSET: "1"}}}
                workers.template = merged(offset, working)
        parts = [each for each in _subgroups(workload, group, leader, workers) if each.count]
        gangs.declare(workload, parts, Gang(stem, size) if is_gang else None, stem)
        for each in parts:
            yield stateful(each, group)


def _subgroups(
    workload: Workload, group: Field, leader: Replicas, workers: Replicas
) -> Iterator[Replicas]:
    """A group's pods, with the terms that give each subgroup a domain, if it asks for that."""
    topology = workload.metadata.annotations.get(f"{_LWS}subgroup-exclusive-topology")
    policy = group["subGroupPolicy"]
    if not (topology and (size := policy["subGroupSize"].number(0))):
        yield from (leader, workers)
        return

    def within(pods: Replicas, number: int) -> Replicas:
        key = sha1(f"{workers.stem}/{number}")
        template = Field(pods.template, group.path)
        return replace(
            pods,
            template=_exclusive(template, topology, f"{_LWS}subgroup-key", key),
            labels={**pods.labels, f"{_LWS}subgroup-key": key},
            role={**pods.role, f"{_LWS}subgroup-index": str(number)},
        )

    yield leader if policy["subGroupPolicyType"].value == "LeaderExcluded" else within(leader, 0)
    # Where the workers alone fill the subgroups, the leader is one more in the first.
    shift = int(workers.count % size == 0 and (workers.count + 1) % size != 0)
    for number in range((workers.count - shift) // size + 1 if workers.count else 0):
        first = max(number * size + shift, 1)
        last = min((number + 1) * size + shift - 1, workers.count)
        yield replace(within(workers, number), first_ordinal=first, count=last - first + 1)


def _exclusive(
    template: Field, topology: str, label: str, own: str, any_namespace: bool = False
) -> Json:
    """The template with the terms that give the pods of one label value a domain to themselves."""
    selectors: dict[str, list[Json]] = {
        "podAffinity": [{"key": label, "operator": "In", "values": [own]}],
        "podAntiAffinity": [
            {"key": label, "operator": "Exists"},
            {"key": label, "operator": "NotIn", "values": [own]},
        ],
    }
    affinity = {}
    for kind, expressions in selectors.items():
        term: Json = {"labelSelector": {"matchExpressions": expressions}, "topologyKey": topology}
        written = [each.value for each in template["spec"]["affinity"][kind][REQUIRED].elements()]
        scope: Json = {"namespaceSelector": {}} if any_namespace else {}
        affinity[kind] = {REQUIRED: [*written, term | scope]}
    result: Json = merged(template.mapping(), {"spec": {"affinity": affinity}})
    return result


def volcano(workload: Workload) -> Iterator[Replicas]:
    """The pods of each of a Volcano Job's tasks.

    https://github.com/volcano-sh/volcano/blob/master/pkg/controllers/job/job_controller_util.go
    """
    spec = workload.spec
    tasks = {
        task["name"].text(f"default{index}"): task
        for index, task in enumerate(spec["tasks"].elements())
    }
    sizes = workload.sizes([(n, t["replicas"].number(0), t["template"]) for n, t in tasks.items()])
    labels = {
        VOLCANO_NAME: workload.name,
        "volcano.sh/job-namespace": workload.namespace,
        "volcano.sh/queue-name": spec["queue"].text("default"),
    }
    defaults: Json = {"spec": {"priorityClassName": spec["priorityClassName"].value}}
    least = {
        n: _task_minimum(task, size) for (n, task), size in zip(tasks.items(), sizes, strict=True)
    }
    minimum = spec["minAvailable"].number(0) or sum(least.values())
    partitions = [task["partitionPolicy"] for task in tasks.values()]
    gang = Gang(
        workload.name,
        minimum,
        # As in Volcano, the tasks' minimums hold only if the job's is at least their sum.
        minimums=least if sum(least.values()) <= minimum else {},
        has_network_topology=any(each["networkTopology"] for each in (spec, *partitions)),
    )
    for (name, task), size in zip(tasks.items(), sizes, strict=True):
        segment = task["partitionPolicy"]["partitionSize"].number(0)
        counts = least[name], size, minimum if len(tasks) == 1 else 0
        if segment and any(each % segment for each in counts):
            workload.notes.append(f"splits a partition of {name}, so its policy is not followed")
            segment = 0
        yield Replicas(
            f"{workload.name}-{name}",
            size,
            merged(defaults, task["template"].mapping()),
            labels,
            {VOLCANO_TASK: name},
            lambda ordinal: {"volcano.sh/task-index": str(ordinal)},
            gang=gang._replace(segment=segment),
        )


def _task_minimum(task: Field, size: int) -> int:
    """https://github.com/volcano-sh/volcano/blob/master/pkg/webhooks/admission/jobs/mutate"""
    policy = task["partitionPolicy"]
    whole = policy["minPartitions"].number(0) * policy["partitionSize"].number(0)
    return min(task["minAvailable"].number(whole or size), size)
