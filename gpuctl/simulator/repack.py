"""`--repack` and `--usage`: what moving pods would free. The snapshot is left as it was."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE, GPUCTL
from gpuctl.core.model.request import Request
from gpuctl.inputs import usage as measures
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.nodes import adopted
from gpuctl.inputs.usage import Usage
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.meta import Json
from gpuctl.report.repack import encode_repack
from gpuctl.scheduling import repack as packing
from gpuctl.scheduling.move_rules import MoveRules
from gpuctl.scheduling.moves import tie_of
from gpuctl.scheduling.pods import PodState
from gpuctl.text import counted

_Share = tuple[Request, Booking]
"""What a pod asks for and holds, as the search takes it to."""


@dataclass
class _Sizes:
    """Each is by UID."""

    entries: dict[str, Json] = field(default_factory=dict)
    smaller: dict[str, _Share] = field(default_factory=dict)
    busier: dict[str, _Share] = field(default_factory=dict)
    """Today's shares, with the compute that they were measured to use."""


def repack(
    snapshot: Snapshot,
    allow: Collection[str],
    usage: Usage | None,
    headroom_percent: int,
    max_busy_percent: int,
) -> Json:
    """The report's `repack`. With `usage`, pods are first resized where that frees a card."""
    ledger, sizes = snapshot.ledger, _Sizes()
    with ledger.trial():
        if usage:
            for node in [each for each in ledger.nodes() if each.system == nvidia.WHOLE]:
                ledger.set_node(adopted(ledger, node))
            sizes = _sizes(snapshot, allow, usage, headroom_percent, max_busy_percent)
        while True:
            plan, sharing = _packed(snapshot, allow, sizes.smaller | sizes.busier)
            if not (alone := sizes.smaller.keys() - sharing):
                break
            for uid in alone:
                del sizes.smaller[uid], sizes.entries[uid]["unproven"]
                sizes.entries[uid]["heldBack"] = measures.NO_SAVING.code
    return {
        "cardsInUse": plan.cards_in_use,
        "cardsFreed": plan.cards_freed,
        "resized": list(sizes.entries.values()),
        **encode_repack(snapshot, plan, sizes.smaller),
    }


def _packed(
    snapshot: Snapshot, allow: Collection[str], shares: Mapping[str, _Share]
) -> tuple[packing.Repack, set[str]]:
    """The moves, and the UIDs of the pods that then share a card."""
    ledger, inferred = (
        snapshot.ledger,
        {u for u, each in snapshot.outcomes.items() if each.inferred},
    )
    with ledger.trial():
        for _, booking in shares.values():
            ledger.book(booking)
        plan = packing.repack(
            snapshot.state,
            allow=allow,
            kept=snapshot.kept_nodes,
            resized={uid: request for uid, (request, _) in shares.items()},
            inferred=inferred - shares.keys(),
        )
        ends = {b.uid: b for b in (*ledger.bookings(), *(move.after for move in plan.moves))}
    cards = {uid: {(b.node, grant.uuid) for grant in b.grants} for uid, b in ends.items()}
    tenants = Counter(card for each in cards.values() for card in each)
    return plan, {uid for uid in shares if any(tenants[card] > 1 for card in cards[uid])}


def _sizes(
    snapshot: Snapshot,
    allow: Collection[str],
    usage: Usage,
    headroom_percent: int,
    max_busy_percent: int,
) -> _Sizes:
    """A new size takes a new pod. So one that must not be disturbed is only told its size."""
    state, sizes, measured = snapshot.state, _Sizes(), set()
    rules = MoveRules(state, allow)
    for pod in state.pods.values():
        measured.add(name := pod.key if pod.key in usage else pod.name)
        if name not in usage or not (pod.held and _has_one_card(snapshot, pod)):
            continue
        (grant,), busy_percent = pod.held.grants, usage.busiest([name])
        weight = measures.compute_weight(busy_percent or 0, max_busy_percent)
        wanted_mib = measures.with_headroom(usage[name], headroom_percent)
        if grant.compute < FULL_COMPUTE:
            if (compute := min(weight, FULL_COMPUTE - 1)) > grant.compute:
                sizes.busier[pod.uid] = _share(pod, grant.memory_mib, compute)
        elif wanted_mib < grant.memory_mib:
            entry: Json = {"pod": pod.key, "peakMiB": usage[name]}
            sizes.entries[pod.uid] = entry
            is_measured = usage[name] >= measures.CUDA_CONTEXT_MIB
            entry |= {"fromMiB": grant.memory_mib, "toMiB": wanted_mib if is_measured else None}
            doubt = measures.why_no_size(
                usage[name], usage.days([name]), busy_percent, max_busy_percent
            )
            if tie := tie_of(state, pod) or rules.tie(pod) or doubt:
                entry["heldBack"] = tie.code
            else:
                entry["unproven"] = busy_percent is None
                sizes.smaller[pod.uid] = _share(pod, wanted_mib, weight)
    if strangers := sorted(usage.keys() - measured):
        snapshot.warnings.append(
            f"--usage names {counted(len(strangers), 'pod')} that the input lacks, "
            f"such as {strangers[0]}"
        )
    return sizes


def _has_one_card(snapshot: Snapshot, pod: PodState) -> bool:
    """Whether it holds all or a share of one card, on a node that gpuctl could serve."""
    if not (pod.request and pod.request.shape.asks and pod.held):
        return False
    host, grants = snapshot.ledger.node(pod.held.node), pod.held.grants
    return len(grants) == 1 and not grants[0].mig and host is not None and host.system == GPUCTL


def _share(pod: PodState, memory_mib: int, compute: int) -> _Share:
    request, held = pod.request, pod.held
    assert request is not None and held is not None
    ask = replace(request.shape.asks[0], memory_mib=memory_mib, compute=compute)
    grant = replace(held.grants[0], memory_mib=memory_mib, compute=compute)
    shape = replace(request.shape, asks=(ask,), foreign=())
    return replace(request, shape=shape), replace(held, grants=(grant,))
