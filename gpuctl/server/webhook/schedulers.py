"""Choosing between direct binding and kube-scheduler, for a new pod that names neither."""

from gpuctl.config.serve import ServeSettings
from gpuctl.objects import names
from gpuctl.objects.allow_list import unlisted
from gpuctl.objects.meta import Json
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_constraints
from gpuctl.scheduling.state import ClusterState

_NONE = ("", "default-scheduler")


def take_back_choice(pod: Json) -> bool:
    """Undo an earlier call, as a later webhook may have changed the pod. True if it names none."""
    annotations = pod.get("metadata", {}).get("annotations") or {}
    annotations.pop(names.UNLISTED, None)
    was_chosen = annotations.pop(names.CHOSEN, None) is not None
    if was_chosen and pod["spec"].get("schedulerName") == names.DIRECT_SCHEDULER:
        pod["spec"]["schedulerName"] = _NONE[1]
    return pod["spec"].get("schedulerName", "") in _NONE


def choose_direct(
    pod: Json, parsed: Pod, namespace: str, settings: ServeSettings, state: ClusterState
) -> None:
    """For a GPU pod that named no scheduler, and has been given gpuctl's."""
    spec = parsed.spec
    if not settings.direct or spec.scheduler_name != names.SCHEDULER or spec.scheduling_gates:
        return
    if not settings.preemption and spec.preemption_policy != "Never":
        return  # only kube-scheduler proposes victims then
    claims = (each.persistent_volume_claim for each in spec.volumes)
    if (
        state.synced
        and unlisted(parsed, pod["spec"]) is None
        and all(state.rules.is_bound(namespace, each.claim_name) for each in claims if each)
        and not state.taints.discourage(read_constraints(parsed))
    ):
        pod["spec"]["schedulerName"] = names.DIRECT_SCHEDULER
        _annotate(pod, names.CHOSEN, "true")


def check_direct(pod: Json, parsed: Pod) -> list[str]:
    """For a pod that names direct binding itself. The watch does not show `serve` a new field."""
    if (field := unlisted(parsed, pod["spec"])) is None:
        return []
    _annotate(pod, names.UNLISTED, field)
    return [f"it will wait, since {names.DIRECT_SCHEDULER} does not follow {field}"]


def _annotate(pod: Json, key: str, value: str) -> None:
    pod.setdefault("metadata", {}).setdefault("annotations", {})[key] = value
