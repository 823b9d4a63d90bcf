"""The JSON report. Its shape is a contract: fields may be added, and never changed or removed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter, itemgetter

from gpuctl.core.allocator import stranded
from gpuctl.core.ledger.card_fit import in_service
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import UNLIMITED, Card, Node
from gpuctl.core.model.request import Ask
from gpuctl.inputs.model import BOUND, INVALID, PENDING, PLACED, Snapshot
from gpuctl.objects.entries import encode_grant
from gpuctl.objects.gpupods import HeldDevice
from gpuctl.objects.meta import Json
from gpuctl.objects.ties import Tie
from gpuctl.report.holdings import ZONE, amounts_of, asks_of, held_cards, is_idle, pool_of
from gpuctl.scheduling.moves import Move, Stay
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.queue_status import statuses
from gpuctl.scheduling.rules import Unknown

VERSION = 1


def document(snapshot: Snapshot) -> Json:
    ledger = snapshot.ledger
    entries = sorted(_shown(snapshot), key=attrgetter("namespace", "name"))
    causes, held = _causes(snapshot), held_cards(snapshot)
    nodes = sorted(ledger.nodes(), key=lambda node: node.name)
    cards = {node.name: {card.uuid: card for card in node.cards} for node in nodes}
    measured_mib: Counter[tuple[str, str]] = Counter()
    for uid, gpupod in snapshot.gpupods.items():
        for device in (d for each in gpupod.containers for d in each.devices):
            if device.used_memory_mib is not None and uid in snapshot.state.pods:
                measured_mib[gpupod.node, device.uuid] += device.used_memory_mib
    best = stranded.largest(ledger)
    pods = [_pod(snapshot, entry, cards) for entry in entries]
    lineages = snapshot.state.queues.tree.lineages
    queues = [
        {"name": name, **status, "weight": lineages[name][0].weight}
        | {"parent": next((each.name for each in lineages[name][1:]), None)}
        for name, status in sorted(statuses(snapshot.state).items())
    ]
    return {
        "version": VERSION,
        "nodes": [_node(snapshot, node, causes[node.name], measured_mib) for node in nodes],
        "pods": pods,
        "summary": _summary(snapshot, causes, held, map(itemgetter("state"), pods)),
        "largestFit": {
            "wholeCards": best.whole_cards,
            "memoryMiB": best.memory_mib,
            "compute": best.compute,
            "migProfile": best.mig_profile,
        },
        "namespaces": _namespaces(entries, pods, held),
        **({"queues": queues} if queues else {}),
        "warnings": snapshot.warnings,
    }


def _shown(snapshot: Snapshot) -> list[PodState]:
    return [p for p in snapshot.state.pods.values() if p.uses_gpu or p.problem or not p.bound]


def _causes(snapshot: Snapshot) -> dict[str, list[str]]:
    return stranded.causes(
        snapshot.ledger, (e.request for e in snapshot.state.pods.values() if e.request)
    )


def _stranded_share(books: NodeState, card: Card, cause: str) -> float:
    """Cards that are out of service are counted apart."""
    assert books.node is not None
    if not cause or books.unsettled or not in_service(books.node, card):
        return 0.0
    return 1 - stranded.booked_share(card, books.use(card.uuid))


def summarise(snapshot: Snapshot) -> Json:
    states = map(snapshot.state_of, _shown(snapshot))
    return _summary(snapshot, _causes(snapshot), held_cards(snapshot), states)


def _summary(
    snapshot: Snapshot,
    causes: Mapping[str, list[str]],
    held: Mapping[str, float],
    of_pods: Iterable[str],
) -> Json:
    states = Counter(of_pods)
    by_cause = dict.fromkeys(filter(None, stranded.CAUSES), 0.0)
    gpus = empty = unavailable = idle = idle_after = 0
    booked = 0.0
    for node in snapshot.ledger.nodes():
        books = snapshot.ledger.books(node.name)
        if is_idle(snapshot, node):
            idle += 1
            idle_after += all(snapshot.state.pods[uid].bound for uid in books.bookings)
        for card, cause in zip(node.cards, causes[node.name], strict=False):
            use = books.use(card.uuid)
            gpus += 1
            booked += stranded.booked_share(card, use)
            if books.unsettled or not in_service(node, card):
                unavailable += node.name not in snapshot.unseen_nodes
            elif not use.charges and not card.foreign_memory_mib:
                empty += 1
            if share := _stranded_share(books, card, cause):
                by_cause[_cause(books, card, cause)] += share
    return {
        "gpus": gpus,
        **{state: states[state] for state in (BOUND, PLACED, PENDING, INVALID)},
        "bookedGpus": round(booked, 2),
        "heldGpus": round(sum(held.values()), 2),
        "idleNodes": idle,
        "idleNodesAfterPlacing": idle_after,
        "emptyGpus": empty,
        "unavailableGpus": unavailable,
        "strandedGpus": round(sum(by_cause.values()), 2),
        "strandedBy": {cause: round(share, 2) for cause, share in by_cause.items()},
    }


def _cause(books: NodeState, card: Card, cause: str) -> str:
    """A card that has a tenant is of a model that some pod accepts, whatever else is wrong."""
    return "fragments" if cause == "model" and books.use(card.uuid).charges else cause


def _node(
    snapshot: Snapshot, node: Node, causes: list[str], measured_mib: Mapping[tuple[str, str], int]
) -> Json:
    books, unseen = snapshot.ledger.books(node.name), node.name in snapshot.unseen_nodes
    devices = []
    for card, cause in zip(node.cards, causes, strict=False):
        use, cause = books.use(card.uuid), _cause(books, card, cause)
        device: Json = {
            "index": card.index,
            "uuid": _uuid(node.name, card.uuid),
            "model": card.model or None,
            "memoryMiB": card.memory_mib or None,
            # Time-sliced tenants and percentages of an unknown size book no known amount.
            "usedMemoryMiB": None if use.charges and not use.memory_mib else use.memory_mib,
            "usedCompute": use.compute,
            "pods": sorted(books.bookings[uid].key for uid in use.charges),
            "bookedShare": round(stranded.booked_share(card, use), 4),
            "healthy": None if unseen else card.healthy,
            "stranded": cause if _stranded_share(books, card, cause) else None,
        }
        optional = {
            "fault": card.fault,
            "disabled": card.disabled,
            "inferred": card.inferred,
            "memorySource": card.memory_source,
            "enforcement": card.enforcement,
            "foreignMemoryMiB": card.foreign_memory_mib,
            "migMode": card.mig is not None,
        }
        device |= {key: value for key, value in optional.items() if value}
        if (node.name, card.uuid) in measured_mib:
            device["measuredMemoryMiB"] = measured_mib[node.name, card.uuid]
        if card.numa_node is not None:
            device["numaNode"] = card.numa_node
        devices.append(device)
    blocks = {
        "not in the input": unseen,
        "not ready": not node.ready,
        "cordoned": node.cordoned,
        "agent silent": not node.cards_ready,
        "blocked by a pod with unknown cards": bool(books.unsettled),
    }
    return {
        "name": node.name,
        "devices": devices,
        "pool": pool_of(node),
        "zone": node.labels.get(ZONE),
        "idle": is_idle(snapshot, node),
        "system": (node.system.partition(" ")[0] or None) if node.cards else None,
        "unavailable": next((why for why, holds in blocks.items() if holds), None),
        "freeCpuMilli": _free(node.cpu_milli, books.cpu_milli),
        "freeMemoryBytes": _free(node.memory_bytes, books.memory_bytes),
        **({"links": node.links} if node.links else {}),
        **({"inferred": True} if unseen else {}),
    }


def _free(total: int, booked: int) -> int | None:
    return None if total >= UNLIMITED else total - booked


def _uuid(node: str, uuid: str) -> str | None:
    return None if uuid.startswith(f"{node}/") else uuid


def _pod(snapshot: Snapshot, entry: PodState, by_node: Mapping[str, dict[str, Card]]) -> Json:
    booking, outcome = snapshot.booking_of(entry), snapshot.outcome(entry)
    node, problem = booking.node if booking else None, snapshot.problem_of(entry)
    cards = by_node.get(node or "", {})
    gpupod = snapshot.gpupods.get(entry.uid)
    held: dict[tuple[str, str], HeldDevice] = {}
    if gpupod is not None:
        held = {(each.name, d.uuid): d for each in gpupod.containers for d in each.devices}
    devices = []
    for grant in booking.grants if booking else ():
        card, device = cards.get(grant.uuid), encode_grant(grant)
        device["index"] = card.index if card else None
        device["uuid"] = _uuid(node or "", grant.uuid)
        device["memoryMiB"] = grant.memory_mib or None
        if outcome.inferred:
            device["inferred"] = True
        # Two slices of one card share a figure, which is given once.
        if held and (found := held.pop((grant.container, grant.uuid), None)) is not None:
            device["measuredMemoryMiB"] = found.used_memory_mib
            device["utilization"] = found.utilization
            device["enforcement"] = found.enforcement or None
        devices.append(device)
    pod: Json = {
        "namespace": entry.namespace,
        "name": entry.name,
        "state": snapshot.state_of(entry),
        "node": node,
        "code": problem.code if problem else None,
        "reason": problem.reason if problem else None,
        "devices": devices,
    }
    if snapshot.state.idle and (since_s := snapshot.state.tenants.idle_since_s(entry)) < math.inf:
        pod["idleSeconds"] = max(round(snapshot.state.wall_s() - since_s), 0)
    if outcome.moved_from:
        pod["movedFrom"] = outcome.moved_from
    if outcome.victims:
        pod["victims"] = outcome.victims
    if outcome.waited_s is not None:
        pod["waitedSeconds"] = outcome.waited_s
    if outcome.despite:
        pod["despite"] = {"code": outcome.despite.code, "reason": outcome.despite.reason}
    return pod | encode_unknown(outcome.unknown) if outcome.unknown else pod


def _namespaces(
    entries: Iterable[PodState], pods: Iterable[Json], held: Mapping[str, float]
) -> list[Json]:
    """What GPU pods ask for, which is known even where no node is."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    groups: Counter[tuple[str, bool, tuple[Ask, ...]]] = Counter()
    measured_mib: Counter[str] = Counter()
    held_gpus: dict[str, float] = defaultdict(float)
    for entry, pod in zip(entries, pods, strict=True):
        if entry.uses_gpu:
            held_gpus[entry.namespace] += held.get(entry.uid, 0)
            asks = asks_of(entry)
            groups[entry.namespace, pod["state"] == PENDING, asks] += 1
            for device in pod["devices"]:
                if device.get("measuredMemoryMiB") is not None:
                    measured_mib[entry.namespace] += device["measuredMemoryMiB"]
    for (namespace, waiting, asks), count in groups.items():
        total = totals[namespace]
        total["pods"] += count
        total["waiting"] += count * waiting
        asked = amounts_of(asks)
        for name, amount in asked.items():
            total[name] += count * amount
        total["waitingWholeCards"] += count * waiting * asked["wholeCards"]
    for namespace, amount_mib in measured_mib.items():
        totals[namespace]["measuredMemoryMiB"] = amount_mib
    return [
        {"name": name, **totals[name], "heldGpus": round(held_gpus[name], 2)}
        for name in sorted(totals)
    ]


def encode_unknown(unknown: Iterable[Unknown]) -> Json:
    """The field `unknown`, or no field."""
    rules = [{"rule": each.rule, "command": each.command} for each in unknown]
    return {"unknown": rules} if rules else {}


def encode_tie(booking: Booking, tie: Tie) -> Json:
    entry = {"pod": booking.key, "node": booking.node, "code": tie.code, "reason": tie.reason}
    return entry | encode_unknown(tie.unknown if isinstance(tie, Stay) else ())


def encode_place(ledger: Ledger, booking: Booking) -> Json:
    node = ledger.node(booking.node)
    indexes = {card.uuid: card.index for card in node.cards} if node else {}
    held = sorted({indexes[grant.uuid] for grant in booking.grants if grant.uuid in indexes})
    return {"node": booking.node, "gpus": held}


def encode_move(ledger: Ledger, move: Move) -> Json:
    before, after = encode_place(ledger, move.before), encode_place(ledger, move.after)
    return {"pod": move.before.key, "from": before, "to": after}
