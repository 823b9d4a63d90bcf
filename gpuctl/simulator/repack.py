"""`--repack` and `--usage`: what moving pods would free. The snapshot is left as it was."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuctl.core.model.inventory import FULL_COMPUTE, GPUCTL
from gpuctl.core.model.request import Request
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.nodes import adopted
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.meta import Json
from gpuctl.report.repack import encode_repack
from gpuctl.scheduling import repack as packing
from gpuctl.scheduling.moves import tie_of
from gpuctl.text import counted


def repack(snapshot: Snapshot, peaks_mib: Mapping[str, int] | None, headroom_percent: int) -> Json:
    """The report's `repack`. With peaks, pods are first resized where they are."""
    state, ledger = snapshot.state, snapshot.ledger
    with ledger.trial():
        sizes, resized = _resize(snapshot, peaks_mib, headroom_percent) if peaks_mib else ([], {})
        inferred = {uid for uid, each in snapshot.outcomes.items() if each.inferred}
        plan = packing.repack(
            state,
            kept=snapshot.kept_nodes,
            resized=resized,
            inferred=inferred - resized.keys(),
        )
    return {
        "cardsInUse": plan.cards_in_use,
        "cardsFreed": plan.cards_freed,
        "resized": sizes,
        **encode_repack(snapshot, plan, resized),
    }


def _resize(
    snapshot: Snapshot, peaks_mib: Mapping[str, int], headroom_percent: int
) -> tuple[list[Json], dict[str, Request]]:
    """Shrink pods of one whole card to their peak plus headroom, as if gpuctl served them.

    A new size takes a new pod. So one that must not be disturbed is told its size, and keeps its
    card. Returns the sizes, and the requests of the pods that take theirs.
    """
    state, ledger, sizes, resized, measured = snapshot.state, snapshot.ledger, [], {}, set()
    for node in list(ledger.nodes()):
        if node.system == nvidia.WHOLE:
            ledger.set_node(adopted(ledger, node))
    for pod in state.pods.values():
        name = pod.key if pod.key in peaks_mib else pod.name
        measured.add(name)
        request, booking = pod.request, pod.booking
        if name not in peaks_mib or not (request and request.shape.asks and booking):
            continue
        host, grants = ledger.node(booking.node), booking.grants
        if len(grants) != 1 or host is None or host.system != GPUCTL:
            continue
        wanted_mib, grant = max(-(-peaks_mib[name] * (100 + headroom_percent) // 100), 1), grants[0]
        if grant.compute != FULL_COMPUTE or grant.mig or wanted_mib >= grant.memory_mib:
            continue
        size = {"pod": pod.key, "peakMiB": peaks_mib[name]}
        sizes.append(size | {"fromMiB": grant.memory_mib, "toMiB": wanted_mib})
        if tie := tie_of(state, pod):
            sizes[-1]["heldBack"] = tie.code
            continue
        ask = replace(request.shape.asks[0], memory_mib=wanted_mib, compute=0)
        resized[pod.uid] = replace(request, shape=replace(request.shape, asks=(ask,), foreign=()))
        ledger.book(replace(booking, grants=(replace(grant, memory_mib=wanted_mib, compute=0),)))
    if strangers := sorted(peaks_mib.keys() - measured):
        snapshot.warnings.append(
            f"--usage names {counted(len(strangers), 'pod')} that the input lacks, "
            f"such as {strangers[0]}"
        )
    return sizes, resized
