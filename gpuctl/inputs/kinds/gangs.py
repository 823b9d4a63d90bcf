"""The gangs that a workload's own manifest asks for, before any controller has marked its pods."""

from collections.abc import Sequence

from gpuctl.inputs.kinds.base import Field, Gang, Replicas, Workload
from gpuctl.objects.foreign_roles import KUEUE_SET, KUEUE_TOPOLOGY
from gpuctl.objects.groups import MARKERS
from gpuctl.objects.roles import read_minimum

KAI = "kai-scheduler"
_SCHEDULERS = (KAI, "volcano", "scheduler-plugins-scheduler", "koord-scheduler")
# https://github.com/volcano-sh/volcano/blob/master/pkg/controllers/podgroup/pg_controller_handler.go
# https://github.com/kai-scheduler/KAI-Scheduler/tree/main/pkg/podgrouper/podgrouper/plugins/constants
_MINIMUMS = ("scheduling.volcano.sh/group-min-member", "kai.scheduler/batch-min-member")
_KAI_PLACEMENTS = [f"kai.scheduler/topology-{each}-placement" for each in ("required", "preferred")]
_KUEUE_PARTIAL = "kueue.x-k8s.io/job-min-parallelism"


def gang_scheduler(templates: Sequence[Field]) -> str:
    """The scheduler that they name, if operators make a gang for it."""
    named = (each["spec"]["schedulerName"].text() for each in templates)
    return next((each for each in named if each in _SCHEDULERS), "")


def declare(workload: Workload, parts: Sequence[Replicas], gang: Gang | None, name: str) -> None:
    """Make one gang of these parts, if their kind has found one or an annotation asks for it.

    Kueue places a workload that asks for a topology whole, and each of its pod sets by itself.
    """
    templates = [Field(part.template, workload.spec.path)["metadata"] for part in parts]
    marks = [each["labels"].mapping() | each["annotations"].mapping() for each in templates]
    if any(part.gang for part in parts) or any(MARKERS.keys() & each for each in marks):
        return
    annotations, size = workload.metadata.annotations, sum(part.count for part in parts)
    # Kueue and KAI place a Deployment's pods one by one.
    is_one = workload.kind != "Deployment"
    has_sets = is_one and any(key in each for each in marks for key in KUEUE_TOPOLOGY)
    keys = (*_MINIMUMS, *([_KUEUE_PARTIAL] if has_sets else ()))
    if key := next((each for each in keys if annotations.get(each, "0") != "0"), ""):
        gang = Gang(name, read_minimum(f"{workload.spec.path}: {key}", annotations[key]))
    elif has_sets:
        gang = Gang(name, size)
    within, near = (annotations.get(each, "") for each in _KAI_PLACEMENTS)
    if is_one and (within or near):
        gang = (gang or Gang(name, 1))._replace(within=within, near=near)
    if gang is None:
        return
    for part, own in zip(parts, marks, strict=True):
        role = str(own.get(KUEUE_SET) or part.pod_set or "main")
        part.gang = gang._replace(role=role if has_sets or gang.minimums else "")
