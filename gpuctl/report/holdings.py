"""Who holds what, and who only asks, grouped by something of the nodes or of the pods."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from gpuctl.core.allocator.stranded import booked_share
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Charge, peak
from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Node
from gpuctl.core.model.request import Ask, Shape
from gpuctl.errors import InputError
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.scheduling.pods import PodState
from gpuctl.text import quoted

ZONE = "topology.kubernetes.io/zone"
_POOL_LABELS = (
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "alpha.eksctl.io/nodegroup-name",
    "kops.k8s.io/instancegroup",
    "agentpool",
    "pool",
)


def pool_of(node: Node) -> str | None:
    return next(filter(None, map(node.labels.get, _POOL_LABELS)), None)


def is_idle(snapshot: Snapshot, node: Node) -> bool:
    """Whether it is an open GPU node to which no pod is bound but its DaemonSets'."""
    if not node.cards or node.cordoned or not node.ready:
        return False
    pods = map(snapshot.state.pods.__getitem__, snapshot.ledger.books(node.name).bookings)
    return all(not pod.bound or pod.belongs_to_node for pod in pods)


def shares(ledger: Ledger, node: Node) -> Iterator[tuple[str, Card, float]]:
    """Each pod's UID, and its part of each card. A card's parts add up to its booked share."""
    books = ledger.books(node.name)
    for card in node.cards if books.uses else ():
        use = books.use(card.uuid)
        parts = {uid: _part(card, charge) for uid, charge in use.charges.items()}
        scale = booked_share(card, use) / (sum(parts.values()) or 1)
        yield from ((uid, card, part * scale) for uid, part in parts.items())


def _part(card: Card, charge: Charge) -> float:
    by_memory = charge.memory_mib / card.memory_mib if card.memory_mib else 0
    return max(by_memory, charge.compute / FULL_COMPUTE) or charge.slots / max(card.slots, 1)


def held_cards(snapshot: Snapshot) -> dict[str, float]:
    """How many cards each bound pod holds, by UID. A time-sliced replica is one slot's worth."""
    held, pods = defaultdict[str, float](float), snapshot.state.pods
    in_use = {pod.bound.node for pod in pods.values() if pod.bound}
    for node in (each for each in snapshot.ledger.nodes() if each.name in in_use):
        for uid, _, share in shares(snapshot.ledger, node):
            if pods[uid].bound:
                held[uid] += share
    return held


def asks_of(pod: PodState) -> tuple[Ask, ...]:
    """What it asks of gpuctl, or else of the first other system that understands it."""
    shape = pod.request.shape if pod.request else Shape()
    return shape.asks or next((asks for _, asks in shape.foreign), ())


def amounts_of(asks: tuple[Ask, ...]) -> dict[str, int]:
    """A pod's request, in the units that do not depend on a card."""
    by_container = {
        "wholeCards": [a.count if a.exclusive else 0 for a in asks],
        "slices": [a.count if a.mig else 0 for a in asks],
        "shareMemoryMiB": [0 if a.exclusive else a.count * (a.memory_mib or 0) for a in asks],
        "shareCompute": [a.count * (a.compute % FULL_COMPUTE) for a in asks],
    }
    roles = [ask.role for ask in asks]
    return {name: peak(list(zip(roles, each, strict=True))) for name, each in by_container.items()}


def owner_of(pod: PodState) -> str | None:
    """A pod's owner, as ``namespace/Kind/name``. A ReplicaSet is named by its Deployment."""
    kind, name = pod.owner_kind, pod.owner_name
    if kind == "ReplicaSet":
        stem, _, suffix = name.rpartition("-")
        if suffix == pod.labels.get("pod-template-hash"):
            kind, name = "Deployment", stem
        elif suffix == pod.labels.get("rollouts-pod-template-hash"):
            kind, name = "Rollout", stem
    return f"{pod.namespace}/{kind}/{name}" if kind else None


def pod_key(snapshot: Snapshot, by: str) -> Callable[[PodState], str | None] | None:
    """What `by` means of a pod. None if it is about nodes or cards."""
    if by in ("namespace", "owner"):
        return owner_of if by == "owner" else lambda pod: pod.namespace
    key, pods = by.removeprefix("label:"), snapshot.state.pods.values()
    if key != by and any(key in pod.labels for pod in pods if pod.uses_gpu):
        return lambda pod: pod.labels.get(key)
    return None


def groups(snapshot: Snapshot, by: str) -> Json:
    """What is held and waited for, in groups.

    `by` is pool, zone, model, namespace, owner or ``label:KEY``: a pod's, or else a node's.
    """
    key = pod_key(snapshot, by)
    totals = _by_pods(snapshot, key) if key else _by_nodes(snapshot, by)
    rows = [
        {"name": name, **{field: round(amount, 2) for field, amount in totals[name].items()}}
        for name in sorted(totals, key=lambda name: (name is None, name))
    ]
    return {"by": by, "rows": rows}


_Totals = dict[str | None, dict[str, float]]


def _by_pods(snapshot: Snapshot, key: Callable[[PodState], str | None]) -> _Totals:
    asked = ("waitingWholeCards", "waitingSlices", "waitingShareMemoryMiB", "waitingShareCompute")
    totals: _Totals = defaultdict(
        lambda: dict.fromkeys(("bound", "heldGpus", "waiting", *asked), 0)
    )
    held = held_cards(snapshot)
    for pod in (pod for pod in snapshot.state.pods.values() if pod.uses_gpu):
        total = totals[key(pod)]
        total["bound" if pod.bound else "waiting"] += 1
        total["heldGpus"] += held.get(pod.uid, 0)
        for field, amount in zip(asked, amounts_of(asks_of(pod)).values(), strict=True):
            total[field] += 0 if pod.bound else amount
    return totals


def _by_nodes(snapshot: Snapshot, by: str) -> _Totals:
    ledger, label = snapshot.ledger, ZONE if by == "zone" else by.removeprefix("label:")
    nodes = [node for node in ledger.nodes() if node.cards]
    if by.startswith("label:") and not any(label in node.labels for node in nodes):
        raise InputError(f"--by {quoted(by)}: no GPU pod and no GPU node has that label")

    def key(node: Node, card: Card) -> str | None:
        if by == "model":
            return card.model or None
        return pool_of(node) if by == "pool" else node.labels.get(label)

    fields = ("nodes", "idleNodes", "gpus", "heldGpus", "placedGpus", "emptyGpus")
    totals: _Totals = defaultdict(lambda: dict.fromkeys(fields, 0))
    for node in nodes:
        for name, count in Counter(key(node, card) for card in node.cards).items():
            totals[name]["nodes"] += 1
            totals[name]["idleNodes"] += is_idle(snapshot, node)
            totals[name]["gpus"] += count
        for card in node.cards:
            totals[key(node, card)]["emptyGpus"] += (
                not ledger.books(node.name).use(card.uuid).charges
            )
        for uid, card, share in shares(ledger, node):
            bound = snapshot.state.pods[uid].bound
            totals[key(node, card)]["heldGpus" if bound else "placedGpus"] += share
    return totals
