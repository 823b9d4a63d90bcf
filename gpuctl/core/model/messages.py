"""Refusals in prose. This is the only place that words them."""

from gpuctl.core.model.inventory import Card
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.core.model.request import AUTO_PROFILE
from gpuctl.text import counted

_BRIEF = {
    Code.NO_NODES: "no node to choose from",
    Code.GATED: "held by a scheduling gate",
    Code.NO_GPU: "no GPU offered for this kind of request",
    Code.NODE_SELECTOR: "node selector or affinity not met",
    Code.TAINT: "taint not tolerated",
    Code.TOO_FEW_CARDS: "too few cards",
    Code.MODEL: "wrong GPU model",
    Code.CARD_EXCLUDED: "cards excluded by UUID",
    Code.MIG_ONLY: "cards serve MIG slices only",
    Code.MIG_PROFILE: "no such MIG profile",
    Code.HARD_LIMIT: "no hard GPU memory limit",
    Code.TOO_LARGE: "cards too small",
    Code.NO_NVLINK: "cards not joined by NVLink",
    Code.CORDONED: "cordoned",
    Code.NODE_NOT_READY: "not ready",
    Code.UNSETTLED: "a GPU pod has no readable record",
    Code.UNHEALTHY: "cards out of service",
    Code.NO_FREE_CARD: "not enough free cards",
    Code.GPU_SLOTS: "no free tenant slot",
    Code.GPU_MEMORY: "not enough GPU memory on one card",
    Code.GPU_COMPUTE: "not enough GPU compute on one card",
    Code.MIG_FULL: "no room for the MIG slice",
    Code.MIG_FRAGMENTED: "free MIG space is fragmented",
    Code.NVLINK_BUSY: "free cards not joined by NVLink",
    Code.CONTAINERS: "the pod's GPUs do not all fit together",
    Code.POD_LIMIT: "pod limit reached",
    Code.OTHER_RESOURCE: "another resource is short",
    Code.HOST_MEMORY: "not enough host memory",
    Code.HOST_CPU: "not enough CPU",
    Code.FITS: "fits",
    Code.SEARCH_LIMIT: "not searched to the end",
    Code.WHOLE_ONLY: "cards serve whole-card requests only",
    Code.HAND_OFF: "cards serve only pods that have a DRA claim",
}
_RULES = {
    Code.POD_AFFINITY: "pod affinity not met",
    Code.POD_ANTI_AFFINITY: "pod anti-affinity not met",
    Code.TOPOLOGY_SPREAD: "topology spread constraint not met",
    Code.HOST_PORT: "host port in use",
    Code.NODE_FEATURE: "kubelet does not declare a feature",
    Code.VOLUME_NODE: "volume not available",
    Code.VOLUME_LIMIT: "volume limit reached",
    Code.VOLUME_IN_USE: "volume in use",
    Code.VOLUME_CLAIM: "volume claim not usable",
    Code.QUOTA: "over its resource quota",
    Code.LIMIT_RANGE: "outside its limit range",
    Code.RUNTIME_CLASS: "runtime class not usable",
    Code.GROUP: "waits for its group",
    Code.QUEUE: "its queue is at its limit",
}
"""The rules outside the ledger, whose details come ready worded in `Refusal.subject`."""
_BRIEF |= _RULES


def brief(code: Code) -> str:
    """A few words that hold for any node with this code."""
    return _BRIEF[code]


def describe(refused: Refused) -> str:
    """Why a pod waits: the nearest miss, then a count of all nodes by reason."""
    nearest, counts = describe_node(refused.nearest), refused.node_counts
    if sum(counts.values()) <= 1:
        return nearest
    nearest_first = sorted(counts, reverse=True)
    tally = "; ".join(f"{counts[code]:,}: {brief(code)}" for code in nearest_first)
    return f"{nearest} ({counted(sum(counts.values()), 'node')}; {tally})"


def describe_node(refusal: Refusal) -> str:
    """One node's reason, with its figures."""
    node, subject, wanted, free = refusal.node, refusal.subject, refusal.wanted, refusal.free
    match refusal.code:
        case code if code in _RULES:
            rule = f"{brief(code)} on {node}" if node else brief(code)
            return f"{rule}: {subject}" if subject else rule
        case Code.SEARCH_LIMIT:
            return f"may fit {node or 'a node'}, but the search for its cards reached its limit"
        case Code.GATED:
            return f"held by the scheduling gate {subject}"
        case Code.NODE_SELECTOR:
            return f"{node} does not match {subject}"
        case Code.TAINT:
            return f"does not tolerate the taint {subject} of {node}"
        case Code.TOO_FEW_CARDS:
            return f"needs {counted(wanted, 'card')} on one node, and {node} has {free}"
        case Code.MODEL:
            known = ", ".join(refusal.known) or "none"
            return f"needs model {subject or 'other than these'}; the known models are {known}"
        case Code.MIG_PROFILE:
            return _no_profile(refusal)
        case Code.NO_NVLINK:
            return f"needs {wanted} cards joined by NVLink, and {node} has no such group"
        case Code.NVLINK_BUSY:
            return f"needs {wanted} cards joined by NVLink, and the free cards of {node} are not"
        case Code.HAND_OFF:
            fix = "gpuctl's webhook adds one to each new pod that does not decline it"
            return f"{node} hands its cards over by DRA, and the pod has no claim; {fix}"
        case Code.CORDONED:
            return f"{node} is cordoned"
        case Code.NODE_NOT_READY:
            return f"the {subject} of {node} is not ready" if subject else f"{node} is not ready"
        case Code.UNSETTLED:
            return f"{node} takes no GPU pods while {subject} runs there with no readable record"
        case Code.NO_FREE_CARD if wanted:
            return (
                f"needs {counted(wanted, 'whole card')}, and the nearest, {node}, has {free} free"
            )
        case Code.HOST_CPU:
            return f"needs {wanted / 1000:g} CPU, and the nearest, {node}, has {free / 1000:g} free"
        case Code.HOST_MEMORY:
            have = f"the nearest, {node}, has {free >> 20} MiB free"
            return f"needs {-(-wanted >> 20)} MiB of host memory, and {have}"
        case Code.OTHER_RESOURCE:
            return f"needs {wanted} of {subject}, and the nearest, {node}, has {free} free"
    if refusal.card is not None and (about_card := _about_card(refusal, refusal.card)):
        return about_card
    return f"{node}: {brief(refusal.code)}" if node else brief(refusal.code)


def _no_profile(refusal: Refusal) -> str:
    what = "a MIG slice" if refusal.subject == AUTO_PROFILE else f"MIG profile {refusal.subject}"
    covers = []
    if refusal.wanted:
        covers.append(f"{refusal.wanted} MiB")
    if refusal.free:
        covers.append(f"{refusal.free} compute")
    if covers:
        what += f" that covers {' and '.join(covers)}"
    if not refusal.known:
        return f"needs {what}, and no card is in MIG mode"
    return f"needs {what}; the profiles on offer are {', '.join(refusal.known)}"


def _about_card(refusal: Refusal, card: Card) -> str:
    where, wanted, free = f"{refusal.node} GPU {card.index}", refusal.wanted, refusal.free
    notes = []
    if card.reserved_mib:
        notes.append(f"the driver reserves {card.reserved_mib} MiB")
    if card.foreign_memory_mib:
        notes.append(f"processes outside any booking hold {card.foreign_memory_mib} MiB")
    if card.idle_memory_mib and refusal.code is Code.GPU_MEMORY:
        notes.append(f"{card.idle_memory_mib} MiB are in use by no compute process")
    aside = "".join(f"; {note}" for note in notes)
    match refusal.code:
        case Code.TOO_LARGE if not free:
            return f"needs {wanted} MiB on one card, and the size of {where} is unknown"
        case Code.TOO_LARGE:
            largest = f"the largest, {where}, has {free} MiB{aside}"
            return f"needs {wanted} MiB, which is larger than any card: {largest}"
        case Code.GPU_MEMORY:
            nearest = f"the nearest, {where}, has {free} MiB free, {wanted - free} MiB short"
            return f"needs {wanted} MiB on one card, and {nearest}{aside}"
        case Code.GPU_COMPUTE:
            return f"needs {wanted} compute on one card, and the nearest, {where}, has {free} free"
        case Code.WHOLE_ONLY:
            why = "`gpuctl doctor` on the node says why"
            return f"needs part of a card, and {where} is offered whole only ({why})"
        case Code.GPU_SLOTS:
            return f"all {counted(card.slots, 'tenant slot')} of {where} are taken"
        case Code.UNHEALTHY:
            state = "cordoned" if card.disabled else "unhealthy"
            return f"{where} is {state}" + (f": {card.fault}" if card.fault else "")
        case Code.MIG_FULL:
            return f"no card has room for another {refusal.subject} slice; the nearest is {where}"
        case Code.MIG_FRAGMENTED:
            slices = " and ".join(f"{s.profile} at {s.start}" for s in refusal.blockers)
            return f"{where} is too fragmented for {refusal.subject}: {slices} in the way"
    return ""
