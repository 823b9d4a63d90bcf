"""A dump's GpuQueues and PodGroups, its groups' finished members, and its idle pods."""

from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.objects import gpuqueues, names
from gpuctl.objects.groups import read_pod_group
from gpuctl.objects.meta import epoch_s
from gpuctl.scheduling.finished import count_finished
from gpuctl.scheduling.queue_status import overcommitted


def add_sharing(dump: Dump, snapshot: Snapshot) -> None:
    """Call it once the nodes and pods are in the state."""
    state = snapshot.state
    for (namespace, kind, name), raw in dump.referred.items():
        if kind == "PodGroup":
            state.groups.complete = True
            state.set_pod_group(namespace, name, read_pod_group(raw))
    if state.groups:
        succeeded = [pod for pod in dump.pods.values() if pod.status.phase == "Succeeded"]
        count_finished(state.groups.by_key, succeeded)
    add_queues(dump, snapshot)
    for raw in dump.custom[names.GROUP, "GpuPod"].values():
        uid, since = raw.spec.get("podUID"), raw.status.get("idleSince")
        if isinstance(since, str) and isinstance(uid, str) and uid in state.pods:
            state.set_idle(uid, epoch_s(since))


def add_queues(dump: Dump, snapshot: Snapshot) -> None:
    """What a cluster has stored is treated as `serve` treats it. A manifest can still be mended."""
    stored, queues = dump.custom[names.GROUP, gpuqueues.KIND], []

    def complain(name: str, problem: str, outcome: str) -> None:
        if not stored[name].metadata.uid:
            raise InputError(f"{dump.sources[gpuqueues.KIND, name]}: {problem}")
        snapshot.warnings.append(f"{problem}; {outcome}")

    for name, raw in stored.items():
        try:
            queue = gpuqueues.parse_gpuqueue(raw)
            queues.append(queue)
        except InputError as error:
            complain(name, str(error), "until then it is ignored")
    if queues:
        snapshot.state.set_queues(queues)
    for name, mistake in snapshot.state.queues.tree.mistakes.items():
        complain(name, mistake.problem, f"until then {mistake.meanwhile}")
    for name, raw in stored.items():
        snapshot.state.shares.recall(name, gpuqueues.read_history(raw))
    if queues and any(node.cards for node in snapshot.ledger.nodes()):
        for name, problem in sorted(overcommitted(snapshot.state).items()):
            snapshot.warnings.append(f"{gpuqueues.KIND} {name}: {problem}")
