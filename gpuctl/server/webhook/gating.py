"""Giving gpuctl's scheduling gate to a new pod. No gate can be added to one that exists."""

from gpuctl.objects import names
from gpuctl.objects.meta import Json, typed
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.pods import PodState, read_pod
from gpuctl.server.extender.backlog import Backlog

_NOT_YET = "not created yet"  # for its UID, which a copy of another pod would share with that one


def gate(pod: Json, namespace: str, backlog: Backlog) -> list[str]:
    """Edit a pod that `mutation.admit` has seen. Returns warnings for its author."""
    spec, own = pod["spec"], {"name": names.BACKLOG_GATE}
    if own in spec.get("schedulingGates", ()):  # it is a copy, or the webhook is called again
        spec["schedulingGates"] = [each for each in spec["schedulingGates"] if each != own]
    if not backlog.is_long(namespace):
        return []
    metadata = pod.get("metadata", {}) | {"namespace": namespace, "uid": _NOT_YET}
    parsed = typed(pod | {"metadata": metadata}, Pod, "the pod")
    new = PodState(parsed.uid, namespace, parsed.metadata.name)
    new.describe(parsed, read_pod(parsed))
    if not parsed.names_gpuctl or not backlog.should_gate(new):
        return []
    spec["schedulingGates"] = [own]
    return [f"it fits nowhere now and many pods wait, so it has the gate {names.BACKLOG_GATE}"]
