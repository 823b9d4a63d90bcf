"""What-ifs on the cluster's machines."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.hardware.machine import load_machine
from gpuctl.inputs.model import Snapshot
from gpuctl.text import listed, quoted

MAX_NEW_NODES = 20_000


def new_nodes(specs: Iterable[str], taken: Iterable[str]) -> Iterator[Node]:
    """Each spec is a preset or a machine file, and optionally a colon and a count."""
    names, numbers, total = set(taken), Counter[str](), 0
    for spec in specs:
        what, colon, count = spec.rpartition(":")
        if not colon or Path(spec).is_file():
            what, count = spec, "1"
        total += (
            int(count) if count.isascii() and count.isdigit() and len(count) < 9 else -total - 1
        )
        if not 0 <= total <= MAX_NEW_NODES:
            raise InputError(
                f"--nodes {quoted(spec)}: write PRESET:COUNT, such as 8xh100:2, with at most "
                f"{MAX_NEW_NODES:,} nodes in all"
            )
        machine, stem = load_machine(what), Path(what).stem.lower()
        for _ in range(int(count)):
            numbers[stem] += 1
            while f"{stem}-{numbers[stem]}" in names:
                numbers[stem] += 1
            yield machine.node(f"{stem}-{numbers[stem]}")


def drain(snapshot: Snapshot, names: Iterable[str]) -> None:
    """Cordon the nodes. Their pods wait again, ahead of others of the same priority."""
    state, ledger, displaced = snapshot.state, snapshot.ledger, {}
    for name in dict.fromkeys(names):
        node = ledger.node(name)
        if node is None:
            known = ", ".join(sorted(each.name for each in ledger.nodes())[:8]) or "none"
            raise InputError(f"--drain {quoted(name)}: the input has no such node; it has {known}")
        state.set_node(replace(node, cordoned=True))
        for uid in list(ledger.books(name).bookings):
            pod = state.pods[uid]
            if pod.terminating:
                state.remove_pod(uid)
            elif pod.owner_kind not in ("DaemonSet", "Node"):
                snapshot.unbind(pod, "gpuctl cannot read its request, so it cannot place it")
                displaced[uid] = pod
    if bare := sorted(pod.key for pod in displaced.values() if not pod.owner_kind):
        snapshot.warnings.append(
            f"{listed(bare, 3)}: no controller would make it again after the drain"
        )
    if displaced:
        merged = (displaced | state.pods).values()
        ordered = sorted(merged, key=lambda pod: -(pod.request.priority if pod.request else 0))
        state.pods = {pod.uid: pod for pod in ordered}
