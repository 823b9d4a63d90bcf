"""What a new node will be like, as a copy or from a pool, and how many a pool can deliver."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.constraints import NOT_READY_KEYS
from gpuctl.core.model.inventory import GPUCTL, Card, Node, Taint
from gpuctl.core.model.request import model_matches
from gpuctl.objects import names
from gpuctl.objects.autoscalers import STARTUP_TAINT, ZONE
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.objects.pools import Pool
from gpuctl.scheduling.state import ClusterState

_PASSING = (
    *(
        STARTUP_TAINT,
        names.REPACK_TAINT,
        names.NO_CARDS_TAINT,
        "node.kubernetes.io/",
        "node.cloudprovider.kubernetes.io/",
    ),
    *("karpenter.sh/", "ToBeDeletedByClusterAutoscaler", "DeletionCandidateOfClusterAutoscaler"),
    *(
        "startup-taint.cluster-autoscaler.kubernetes.io/",
        "ignore-taint.cluster-autoscaler.kubernetes.io/",
    ),
    "status-taint.cluster-autoscaler.kubernetes.io/",
)
"""Beginnings of the keys of taints that tell a node's present state, and not what it is for."""
_STARTING = (STARTUP_TAINT, names.NO_CARDS_TAINT, *NOT_READY_KEYS)


def as_new(source: Node, name: str, uuids: Mapping[str, str] | None = None) -> Node:
    """Another node like this one, as it would come: healthy, open, and with nothing on its cards.

    `uuids` has its cards' UUIDs by the source's; by default they are made from its name.
    """

    def new_card(card: Card) -> Card:
        # Another system's slices are part of how its nodes are set up.
        mig = replace(card.mig, occupied=()) if card.mig and source.system == GPUCTL else card.mig
        uuid = uuids[card.uuid] if uuids else f"{name}/{card.index}"
        return replace(
            card, uuid=uuid, healthy=True, fault="", disabled=False, foreign_memory_mib=0, mig=mig
        )

    labels = {k: name if k == HOSTNAME or v == source.name else v for k, v in source.labels.items()}
    return replace(
        source,
        name=name,
        cards=tuple(map(new_card, source.cards)),
        labels=labels,
        taints=lasting_taints(source),
        cordoned=False,
        ready=True,
        cards_ready=True,
    )


def lasting_taints(node: Node) -> tuple[Taint, ...]:
    return tuple(each for each in node.taints if not each.key.startswith(_PASSING))


class Supply(Struct, frozen=True):
    """One pool, as things stand."""

    pool: Pool
    model: Node
    """A new node: without the room that DaemonSets take, and in no zone unless the pool has one."""
    zones: tuple[str, ...]
    """Those in which it may have nodes."""
    headroom: int
    """How many nodes may yet be added, or are starting."""
    problem: str = ""
    """Why none is asked for."""

    def node(self, name: str, zone: str = "") -> Node:
        labels = self.model.labels | {HOSTNAME: name} | ({ZONE: zone} if zone else {})
        return replace(as_new(self.model, name), labels=labels)


def is_up(node: Node) -> bool:
    """Whether it has finished starting, so that its cards are on offer."""
    starting = any(taint.key in _STARTING for taint in node.taints)
    return bool(node.cards) and node.cards_ready and node.ready and not starting


def has_tenants(state: ClusterState, name: str) -> bool:
    """Whether a GPU pod runs there, other than one that goes when the node does."""
    pods = (state.pods.get(uid) for uid in state.ledger.books(name).bookings)
    return any(pod and pod.bound and pod.uses_gpu and not pod.belongs_to_node for pod in pods)


class Supplier:
    """Learns each pool's nodes from those that it has, and remembers that when it has none.

    `tolerated` has the keys of the taints that every GPU pod is made to tolerate.
    """

    def __init__(self, pools: Iterable[Pool], tolerated: Collection[str] = ()) -> None:
        self.pools = tuple(pools)
        self._models = {pool: _described(pool, tolerated) for pool in self.pools}
        self._zones: dict[Pool, set[str]] = {pool: set() for pool in self.pools}

    def supplies(self, state: ClusterState) -> list[Supply]:
        nodes, found = list(state.ledger.nodes()), []
        everywhere = {node.labels.get(ZONE, "") for node in nodes}
        for pool in self.pools:
            own = list(filter(pool.has, nodes))
            problem = next(filter(None, (_contradiction(pool, node) for node in own)), "")
            if (up := list(filter(is_up, own))) and not problem:
                self._models[pool] = _like(state, pool, up)
            self._zones[pool].update(node.labels.get(ZONE, "") for node in own)
            seen = self._zones[pool] - {""}
            zones = (
                () if ZONE in pool.selector else (*sorted(seen), *sorted(everywhere - seen - {""}))
            )
            settled = sum(is_up(n) or n.cordoned or has_tenants(state, n.name) for n in own)
            found.append(Supply(pool, self._models[pool], zones, pool.max_nodes - settled, problem))
        return found


def _described(pool: Pool, tolerated: Collection[str]) -> Node:
    """Its placeholders tolerate what its nodes are tainted with, so those taints are known."""
    node = pool.machine.node(pool.name)
    taints = tuple(
        Taint(each.key, each.value, each.effect or "NoSchedule")
        for each in pool.tolerations
        if each.key and each.key not in tolerated and not each.key.startswith(_PASSING)
    )
    return replace(node, labels=node.labels | pool.selector, taints=node.taints or taints)


def _like(state: ClusterState, pool: Pool, nodes: list[Node]) -> Node:
    """What all of these have in common, as it was before any pod came."""
    first = nodes[0]
    labels = {k: v for k, v in first.labels.items() if all(n.labels.get(k) == v for n in nodes)}
    labels.pop(ZONE, None)
    taints = (t for t in first.taints if all(t in node.taints for node in nodes))
    pods = (state.pods.get(uid) for uid in state.ledger.books(first.name).bookings)
    daemons = [pod.bound.host for pod in pods if pod and pod.bound and pod.belongs_to_node]
    return replace(
        first,
        labels=labels | pool.selector,
        taints=tuple(taints),
        cpu_milli=first.cpu_milli - sum(each.cpu_milli for each in daemons),
        memory_bytes=first.memory_bytes - sum(each.memory_bytes for each in daemons),
        max_pods=first.max_pods - len(daemons),
    )


def _contradiction(pool: Pool, node: Node) -> str:
    wanted = pool.machine.cards
    if not node.cards or (
        len(node.cards) == len(wanted)
        and all(
            (model_matches(a.model, b.model) or model_matches(b.model, a.model))
            and (a.mig is None) == (b.mig is None)
            for a, b in zip(node.cards, wanted, strict=True)
        )
    ):
        return ""

    def words(each: Node) -> str:
        first = each.cards[0]
        said = f"{len(each.cards)} of {first.model or 'any model'}"
        return f"{said} in MIG mode" if first.mig else said

    return (
        f"its nodeSelector matches {node.name}, which has {words(node)}, but its machine has "
        f"{words(pool.machine.node(''))}; correct the machine, or narrow the nodeSelector"
    )
