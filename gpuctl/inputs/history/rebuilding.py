"""The cluster at a past moment. Series have no manifests, so today's objects lend theirs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.constraints import Toleration
from gpuctl.core.model.inventory import GPUCTL, Card, Node
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.history.exporters import PastNode, PastPod
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.objects import capacity, gpuqueues, names, quantity
from gpuctl.objects.capacity import INSTANCE_TYPE
from gpuctl.objects.dialects.base import numbered
from gpuctl.objects.meta import Metadata, Owner
from gpuctl.objects.nodes import HOSTNAME, NodeObject, NodeStatus
from gpuctl.objects.pods import Container, Pod, PodSpec, Resources
from gpuctl.objects.ties import workload_name
from gpuctl.scheduling.pinned import place_on
from gpuctl.text import counted, listed

_PRODUCT = "nvidia.com/gpu.product"
_UNSEEN = "as one whose pods the series do not show"


class Rebuilder:
    """`nodes` has every node of the period. One that has gone is taken for its like of today."""

    def __init__(
        self, dump: Dump, today: Snapshot, past: Mapping[str, PastNode], *, sees_all_pods: bool
    ) -> None:
        self._dump, self._today, self._sees_all_pods = dump, today, sees_all_pods
        self.warnings: list[str] = []
        own = {n.name: n for n in today.ledger.nodes() if n.name not in today.unseen_nodes}
        self.nodes = {name: own[name] for name in past if name in own}
        likes: dict[str, Node | None] = {}
        guessed, unknown = [], []
        for name in sorted(past.keys() - own.keys() - {""}):
            facts = past[name]
            key = repr((facts.labels, facts.capacity, sorted(facts.cards.values())))
            if key not in likes:
                likes[key] = self._like(facts, own.values()) or _from_facts(name, facts)
            if like := likes[key]:
                self.nodes[name] = _renamed(like, name, facts.labels)
                guessed += (
                    [name] if like.cards and own and INSTANCE_TYPE not in facts.labels else []
                )
            else:
                unknown.append(name)
        self._warn(guessed, unknown)
        self._by_workload: dict[tuple[str, str], Pod] = {}
        for pod in dump.pods.values():
            for owner in pod.metadata.owner_references[:1]:
                key_of = pod.namespace, workload_name(owner.name, pod.metadata.labels)
                self._by_workload.setdefault(key_of, pod)

    def _warn(self, guessed: list[str], unknown: list[str]) -> None:
        fix = "to know, run kube-state-metrics with --metric-labels-allowlist=nodes=[*]"
        if guessed:
            self.warnings.append(
                f"{counted(len(guessed), 'node')} of the period, such as {guessed[0]}, had no "
                f"labels in Prometheus, and each is priced as its like of today; {fix}"
            )
        if unknown:
            self.warnings.append(f"{listed(unknown, 3)}: its cards are unknown, so it is left out")
        if unseen := [node.name for node in self.nodes.values() if not _shows_pods(node)]:
            self.warnings.append(
                f"{listed(unseen, 3)}: the series do not show what its pods hold, so no saving "
                "over the period is claimed from it"
            )

    def _like(self, facts: PastNode, nodes: Iterable[Node]) -> Node | None:
        """Today's node that has the same hardware, and the most labels in common."""
        gpus = {name: amount for name, amount in facts.capacity.items() if "/" in name and amount}

        def is_alike(node: Node) -> bool:
            if facts.cards:
                cards = sorted((card.model, card.memory_mib) for card in node.cards)
                if cards != sorted(facts.cards.values()) or not facts.capacity:
                    return cards == sorted(facts.cards.values())
            raw = self._dump.nodes.get(node.name)
            offered = raw.status.capacity if raw else {}
            same = (
                name in offered and quantity.unbounded(offered[name]) == n
                for name, n in gpus.items()
            )
            if bool(gpus) != bool(node.cards) or not all(same):
                return False
            if INSTANCE_TYPE in facts.labels:
                is_type = facts.labels[INSTANCE_TYPE] == capacity.instance_type_of(node.labels)
            else:
                is_type = "cpu" in offered and quantity.unbounded(
                    offered["cpu"]
                ) == facts.capacity.get("cpu")
            products = {
                each.get(_PRODUCT, "").partition("-MIG")[0].removesuffix("-SHARED")
                for each in (facts.labels, node.labels)
            }
            return is_type and len(products - {""}) < 2

        def closeness(node: Node) -> tuple[int, bool]:
            is_usual = capacity.capacity_type_of(node.labels) == capacity.ON_DEMAND
            return len(facts.labels.items() & node.labels.items()), is_usual

        return max(filter(is_alike, nodes), key=closeness, default=None)

    def cluster(self, node_names: Iterable[str], pods: Iterable[PastPod]) -> tuple[Dump, Snapshot]:
        """A node on which some pod cannot be put back is kept as it was."""
        nodes = {name: _in_service(self.nodes[name]) for name in node_names}
        today, where = self._dump, dict[str, str]()
        dump = Dump(priority_classes=today.priority_classes, budgets=dict(today.budgets))
        dump.others.update({k: v for k, v in today.others.items() if k[1] != "ResourceQuota"})
        queues = names.GROUP, gpuqueues.KIND
        dump.custom[queues], dump.sources = today.custom[queues], today.sources
        manifests = [
            (self._manifest(pod, nodes[pod.node]), pod.node) for pod in pods if pod.node in nodes
        ]
        for pod in () if self._sees_all_pods else self._today.state.pods.values():
            if pod.bound and pod.bound.node in nodes and not pod.uses_gpu and pod.key in today.pods:
                manifests.append((_unbound(today.pods[pod.key], pod.name), pod.bound.node))
        for manifest, node in manifests:
            dump.pods[manifest.key], where[manifest.key] = manifest, node
            dump.arrival[manifest.key] = len(dump.arrival)
        snapshot = snapshot_of(dump, nodes.values())
        kept = {name: mark for name, mark in self._today.kept_nodes.items() if name in nodes}
        snapshot.kept_nodes = kept | {
            n: _UNSEEN for n, node in nodes.items() if not _shows_pods(node)
        }
        _bind(snapshot, where)
        return dump, snapshot

    def _manifest(self, pod: PastPod, node: Node) -> Pod:
        stems = [pod.owner[1] if pod.owner else pod.name]
        for _ in range(1 if pod.owner else 2):
            stems.append(stems[-1].rpartition("-")[0])
        known = (self._by_workload.get((pod.namespace, stem)) for stem in stems)
        like = self._dump.pods.get(f"{pod.namespace}/{pod.name}") or next(filter(None, known), None)
        limits = {name: f"{amount:.0f}" for name, amount in pod.limits.items()}
        requests = {name: f"{amount:.3f}" for name, amount in pod.requests.items()}
        container = Container("main", resources=Resources(dict(limits), dict(requests)))
        if like is None:
            # Its rules are unknown, so it may go only to nodes of the type that it ran on.
            selector = {k: v for k, v in node.labels.items() if k in (INSTANCE_TYPE, capacity.ZONE)}
            spec = PodSpec((container,), node_selector=selector, tolerations=_tolerating(node))
            owners = (Owner(*pod.owner, controller=True),) if pod.owner else ()
            like = Pod(Metadata(namespace=pod.namespace, owner_references=owners), spec)
        elif not _asks_for(like, pod.limits):
            like = replace(
                like, spec=replace(like.spec, containers=(container,), init_containers=())
            )
        return _unbound(like, pod.name)


def _tolerating(node: Node) -> tuple[Toleration, ...]:
    return tuple(Toleration(taint.key, "Exists") for taint in node.taints)


def _asks_for(pod: Pod, limits: Mapping[str, float]) -> bool:
    """Whether the manifest has the GPUs that the series show. Those may lack its compute."""
    asked: dict[str, float] = defaultdict(float)
    for container in pod.spec.containers:
        for name, amount in container.resources.limits.items():
            if name.startswith(("nvidia.com/", names.PREFIX)):
                try:
                    asked[name] += float(quantity.unbounded(amount))
                except InputError:
                    return False
    return bool(asked) == bool(limits) and all(asked[name] == n for name, n in limits.items())


def _unbound(like: Pod, name: str) -> Pod:
    metadata = replace(
        like.metadata, name=name, uid=f"past {like.namespace}/{name}", deletion_timestamp=None
    )
    return Pod(metadata, replace(like.spec, node_name="", scheduling_gates=()))


def _bind(snapshot: Snapshot, where: Mapping[str, str]) -> None:
    """The series name a pod's node and not its card, so the largest shares choose first."""
    state = snapshot.state

    def size_mib(uid: str) -> int:
        request = state.pods[uid].request
        return sum(ask.memory_on(2**17) for ask in request.shape.asks) if request else 0

    for uid in sorted(state.pods, key=size_mib, reverse=True):
        pod, node = state.pods[uid], where[state.pods[uid].key]
        request = pod.request and replace(pod.request, constraints=None)
        if request and (placement := place_on(state.ledger.books(node), request)):
            state.set_binding(uid, Booking.of(request, placement))
        else:
            snapshot.kept_nodes[node] = _UNSEEN
            state.remove_pod(uid)


def _shows_pods(node: Node) -> bool:
    """Other systems book by annotations or claims."""
    return not node.cards or node.system == GPUCTL or node.system.startswith("nvidia")


def _in_service(node: Node) -> Node:
    """Today's faults and cordons say nothing of the past."""
    cards = tuple(
        replace(c, healthy=True, disabled=False, foreign_memory_mib=0) for c in node.cards
    )
    return replace(node, cards=cards, ready=True, cordoned=False, cards_ready=True)


def _renamed(like: Node, name: str, labels: Mapping[str, str]) -> Node:
    """Where the series have labels, they alone say how the node was paid for."""
    own = like.labels
    if INSTANCE_TYPE in labels or capacity.capacity_type_of(own) in capacity.COMMITTED:
        own = capacity.bought_as(own, capacity.ON_DEMAND)
    cards = tuple(replace(card, uuid=numbered(name, card.index)) for card in like.cards)
    told = {key: value for key, value in labels.items() if key != _PRODUCT}
    return replace(like, name=name, cards=cards, labels={**own, **told, HOSTNAME: name})


def _from_facts(name: str, facts: PastNode) -> Node | None:
    """For a node of a type that the cluster no longer has."""
    if facts.cards:
        sizes = enumerate(facts.cards.values())
        cards = (Card(uuid=str(n), index=n, model=m, memory_mib=mib) for n, (m, mib) in sizes)
        return Node(name=name, cards=tuple(cards))
    offered = {key: f"{amount:.0f}" for key, amount in facts.capacity.items()}
    raw = NodeObject(
        Metadata(name, labels=facts.labels), status=NodeStatus(dict(offered), dict(offered))
    )
    try:
        return snapshot_of(Dump(nodes={name: raw})).ledger.node(name)
    except InputError:
        return None
