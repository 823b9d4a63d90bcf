"""What-ifs on the cluster's machines."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.inventory import GPUCTL, Node, Taint
from gpuctl.errors import InputError
from gpuctl.hardware.machine import load_machine
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.nodes import adopted
from gpuctl.objects.dialects.base import numbered
from gpuctl.objects.ties import NO_OWNER
from gpuctl.scheduling.moves import tie_of
from gpuctl.scheduling.node_template import as_new
from gpuctl.scheduling.pods import Reading
from gpuctl.simulator.selecting import select
from gpuctl.text import listed, quoted

MAX_NEW_NODES = 20_000
_LIKE = "like:"
_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


def counts_of(specs: Iterable[str]) -> list[tuple[str, int]]:
    """Each spec is a preset, a machine file or ``like:NODE``, with an optional ``:COUNT``."""
    found, total = [], 0
    for spec in specs:
        what, colon, count = spec.rpartition(":")
        if not colon or f"{what}:" == _LIKE or Path(spec).is_file():
            what, count = spec, "1"
        is_number = count.isascii() and count.isdigit() and len(count) < 9
        total += int(count) if is_number else MAX_NEW_NODES + 1
        if total > MAX_NEW_NODES:
            raise InputError(
                f"--nodes {quoted(spec)}: write PRESET:COUNT, such as 8xh100:2, or "
                f"like:NODE:COUNT, with at most {MAX_NEW_NODES:,} nodes in all"
            )
        found.append((what, int(count)))
    return found


def new_nodes(counts: Iterable[tuple[str, int]], taken: Iterable[str]) -> Iterator[Node]:
    """The presets and machine files. `add_copies` makes the rest, once there is a snapshot."""
    names = _Names(taken)
    for what, count in counts:
        if not what.startswith(_LIKE):
            machine = load_machine(what)
            yield from (machine.node(names.next(Path(what).stem.lower())) for _ in range(count))


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._numbers = set(taken), Counter[str]()

    def next(self, stem: str) -> str:
        self._numbers[stem] += 1
        while (name := f"{stem}-{self._numbers[stem]}") in self._taken:
            self._numbers[stem] += 1
        return name


def add_copies(snapshot: Snapshot, dump: Dump, counts: Iterable[tuple[str, int]]) -> None:
    """The nodes of each ``like:NODE``."""
    names = _Names(node.name for node in snapshot.ledger.nodes())
    for what, count in counts:
        if what.startswith(_LIKE):
            source = select(_described(snapshot), what.removeprefix(_LIKE), "--nodes like:")[0]
            for _ in range(count):
                name = names.next(f"like-{source.name}")
                add_copy(snapshot, dump, snapshot.ledger.books(source.name), name)


def add_copy(snapshot: Snapshot, dump: Dump, books: NodeState, name: str) -> None:
    """A new, healthy node with another's cards, labels, taints, volume limits and DaemonSets."""
    state, source = snapshot.state, books.node
    assert source is not None
    uuids = {card.uuid: numbered(name, card.index) for card in source.cards}
    state.set_node(as_new(source, name, uuids))
    if csi_node := dump.others.get(("storage.k8s.io", "CSINode"), {}).get(source.name):
        state.rules.set_object("CSINode", csi_node | {"metadata": {"name": name}})
    for booking in list(books.bookings.values()):
        pod, manifest = state.pods[booking.uid], dump.pods.get(booking.key)
        if manifest is not None and pod.belongs_to_node and not pod.terminating:
            metadata = replace(manifest.metadata, name=f"{pod.owner_name}-{name}", uid="")
            twin = replace(manifest, metadata=metadata, spec=replace(manifest.spec, node_name=name))
            identity = {"uid": twin.uid, "name": metadata.name}
            grants = tuple(
                replace(g, uuid=uuids[g.uuid]) for g in booking.grants if g.uuid in uuids
            )
            reading = Reading(
                request=pod.request and replace(pod.request, **identity),
                uses_gpu=pod.uses_gpu,
                booking=replace(booking, node=name, grants=grants, **identity),
            )
            state.set_pod(twin, reading)


def adopt(snapshot: Snapshot, selectors: Iterable[str]) -> None:
    """As if gpuctl served these nodes. ``all`` stands for every one that has a GPU."""
    for written in selectors:
        nodes = _described(snapshot)
        chosen = nodes if written == "all" else select(nodes, written, "--adopt")
        if not any(node.cards for node in chosen):
            raise InputError(f"--adopt {quoted(written)} selects no node that has a GPU")
        for node in chosen:
            if node.cards and node.system != GPUCTL:
                snapshot.state.set_node(adopted(snapshot.ledger, node))


def drain(snapshot: Snapshot, selectors: Iterable[str]) -> None:
    """Cordon the nodes. Their pods wait again, ahead of others of the same priority.

    A drain is a what-if and no advice, so every pod leaves. What speaks against that is noted.
    """
    state, ledger, displaced = snapshot.state, snapshot.ledger, {}
    chosen = (node for each in selectors for node in select(list(ledger.nodes()), each, "--drain"))
    nodes = {node.name: node for node in chosen}
    warned: dict[str, list[str]] = defaultdict(list)
    for name, node in nodes.items():
        # The taint counts where a spread constraint has `nodeTaintsPolicy: Honor`.
        state.set_node(replace(node, cordoned=True, taints=(*node.taints, _CORDON)))
        for uid in list(ledger.books(name).bookings):
            pod = state.pods[uid]
            if pod.terminating:
                state.remove_pod(uid)
            elif not pod.belongs_to_node:
                if (tie := tie_of(state, pod)) and tie.code not in ("unknown", "unreadable"):
                    snapshot.outcomes[uid].despite = tie
                    bare = "no controller would make it again after the drain"
                    warned[bare if tie.code == NO_OWNER else f"drained, but {tie.reason}"].append(
                        pod.key
                    )
                snapshot.unbind(pod, "gpuctl cannot read its request, so it cannot place it")
                displaced[uid] = pod
    snapshot.warnings += [f"{listed(sorted(pods), 3)}: {why}" for why, pods in warned.items()]
    if displaced:
        merged = (displaced | state.pods).values()
        ordered = sorted(merged, key=lambda pod: -(pod.request.priority if pod.request else 0))
        for pod in ordered:
            state.pods[pod.uid] = state.pods.pop(pod.uid)


def _described(snapshot: Snapshot) -> list[Node]:
    return [node for node in snapshot.ledger.nodes() if node.name not in snapshot.unseen_nodes]
