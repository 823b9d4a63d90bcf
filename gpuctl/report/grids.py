"""The report as rows and columns, for the terminal, the page and CSV alike."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpuctl.objects.meta import Json
from gpuctl.report import phrases

Cell = str | int | float | None


class Money(float):
    """A figure that is written with two decimals."""


def written(figure: float | None) -> str:
    return "" if figure is None else format(figure, ",.2f" if isinstance(figure, Money) else ",")


class Grid(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[Cell, ...]]


def by_card(report: Json) -> Grid:
    rows: list[tuple[Cell, ...]] = [
        (
            node["name"],
            card["index"],
            card["uuid"],
            card["model"],
            card["memoryMiB"],
            card["usedMemoryMiB"],
            card.get("measuredMemoryMiB"),
            card["usedCompute"],
            phrases.card_note(card) or node["unavailable"] or "ok",
            " ".join(card["pods"]),
        )
        for node in report["nodes"]
        for card in node["devices"]
    ]
    header = ("node", "gpu", "uuid", "model", "memory MiB", "booked MiB", "used MiB", "compute")
    return Grid("Cards", (*header, "health", "pods"), rows)


def by_pod(report: Json) -> Grid:
    def total(pod: Json, key: str) -> int | None:
        known = [device[key] for device in pod["devices"] if device.get(key) is not None]
        return sum(known) if known else None

    models = {(n["name"], c["index"]): c["model"] for n in report["nodes"] for c in n["devices"]}
    rows: list[tuple[Cell, ...]] = [
        (
            pod["namespace"],
            pod["name"],
            pod["state"],
            phrases.pod_place(pod),
            *(
                total(pod, key)
                for key in ("memoryMiB", "measuredMemoryMiB", "compute", "utilization")
            ),
            ", ".join(
                dict.fromkeys(models.get((pod["node"], d["index"])) or "?" for d in pod["devices"])
            ),
            ", ".join(each["rule"] for each in pod.get("unknown", ())),
        )
        for pod in report["pods"]
    ]
    header = ("namespace", "pod", "state", "where", "booked MiB", "used MiB", "compute", "busy %")
    return Grid("Pods", (*header, "model", "not known"), rows)


def by_queue(report: Json) -> Grid:
    """What each line of each GpuQueue holds in the end, or how its pods fared in a replay."""
    if rows := report.get("replay", {}).get("queues"):
        header = ("queue", "pods", "started", "mean wait s", "within guarantee", "of them on time")
        return Grid("By queue", (*header, "card-hours"), [tuple(row.values()) for row in rows])
    columns = ("model", "guaranteed", "limit", "used", "borrowed", "waiting")
    lines = (
        (queue["name"], line) for queue in report.get("queues", ()) for line in queue["quotas"]
    )
    return Grid(
        "By queue, in cards", ("queue", *columns), [(n, *map(q.get, columns)) for n, q in lines]
    )


def fair_shares(report: Json) -> Grid:
    """The tree of queues. Each is written as its path from the top."""
    queues = {} if "replay" in report else {each["name"]: each for each in report.get("queues", ())}

    def path(queue: Json) -> tuple[str, ...]:
        return (
            (*path(queues[queue["parent"]]), queue["name"]) if queue["parent"] else (queue["name"],)
        )

    keys = ("weight", "guaranteed", "fairShare", "used", "waiting")
    ordered = sorted(queues.values(), key=path) if len(queues) > 1 else []
    rows = [("/".join(path(each)), *(each[key] for key in keys)) for each in ordered]
    header = ("queue", "weight", "guaranteed", "fair share", "used", "waiting")
    return Grid("Fair shares, in cards", header, rows)


def idle(report: Json) -> Grid:
    """The longest idle first. Each has its cost if the report has prices."""
    pods = sorted(
        (p for p in report["pods"] if "idleSeconds" in p), key=lambda p: -p["idleSeconds"]
    )
    is_priced = any("hourly" in each for each in pods)
    rows: list[tuple[Cell, ...]] = []
    for pod in pods:
        hours, hourly = pod["idleSeconds"] / 3600, pod.get("hourly")
        row = pod["namespace"], pod["name"], pod["node"], len(pod["devices"]), round(hours, 2)
        costs = (None, None) if hourly is None else (Money(hourly), Money(round(hourly * hours, 2)))
        rows.append((*row, *costs) if is_priced else row)
    header = ("namespace", "pod", "node", "cards", "hours idle")
    return Grid("Idle pods", (*header, "hourly", "cost so far") if is_priced else header, rows)


def against(report: Json) -> Grid:
    """How each team fares in a replay under the input's queues, and under the other set."""
    found = report.get("replay", {}).get("against", {"teams": ()})
    keys = ("gpuHours", "meanWaitSeconds", "p95WaitSeconds")
    rows = [
        (team["namespace"], *(team[side][key] for key in keys for side in ("given", "other")))
        for team in found["teams"]
    ]
    header = ("namespace", "card-hours", "other", "mean wait s", "other", "p95 wait s", "other")
    return Grid(f"By team, beside the queues of {found.get('file')}", header, rows)


def by_namespace(report: Json) -> Grid:
    booked: Counter[str] = Counter()
    for pod in report["pods"]:
        booked[pod["namespace"]] += sum(device["memoryMiB"] or 0 for device in pod["devices"])
    keys = ("name", "pods", "waiting", "wholeCards", "slices", "shareMemoryMiB", "shareCompute")
    rows: list[tuple[Cell, ...]] = [
        (
            *(each[key] for key in keys),
            booked[each["name"]] or None,
            each.get("measuredMemoryMiB"),
            each["heldGpus"],
            each["waitingWholeCards"],
        )
        for each in report["namespaces"]
    ]
    header = ("namespace", "pods", "waiting", "cards", "slices", "share MiB", "compute")
    return Grid(
        "Demand by namespace", (*header, "booked MiB", "used MiB", "held", "waited for"), rows
    )


_GROUP_COLUMNS = {
    "idleNodes": "idle nodes",
    "gpus": "cards",
    "heldGpus": "cards held",
    "placedGpus": "cards placed",
    "emptyGpus": "cards empty",
    "bound": "pods bound",
    "waiting": "pods waiting",
    "waitingWholeCards": "for cards",
    "waitingSlices": "for slices",
    "waitingShareMemoryMiB": "for MiB",
    "waitingShareCompute": "for compute",
}


def by_group(groups: Json) -> Grid:
    """What `holdings.groups` made."""
    by, rows = groups["by"].removeprefix("label:"), groups["rows"]
    fields = list(rows[0])[1:] if rows else []
    header = (by, *(_GROUP_COLUMNS.get(field, field) for field in fields))
    return Grid(f"By {by}", header, [(r["name"] or "(none)", *map(r.get, fields)) for r in rows])


def not_known(report: Json) -> list[tuple[Json, list[str]]]:
    """Each rule that could not be judged, and the pods whose answers depend on it."""
    pods: dict[tuple[str, str], list[str]] = defaultdict(list)
    for pod in report["pods"]:
        for each in pod.get("unknown", ()):
            pods[each["rule"], each["command"]].append(key(pod))
    return [({"rule": rule, "command": command}, keys) for (rule, command), keys in pods.items()]


def moves(entries: Iterable[Json]) -> Grid:
    rows: list[tuple[Cell, ...]] = [
        (each["pod"], phrases.place(each["from"]), phrases.place(each["to"])) for each in entries
    ]
    return Grid("Moves, in order", ("pod", "from", "to"), rows)


def by_reason(entries: Iterable[Json]) -> list[tuple[str, list[str]]]:
    """The pods of each reason, commonest first."""
    pods: dict[str, list[str]] = defaultdict(list)
    for each in entries:
        commands = "".join(f"; add `{u['command']}`" for u in each.get("unknown", ()))
        pods[each["reason"] + commands].append(each["pod"])
    return sorted(pods.items(), key=lambda each: -len(each[1]))


def by_model(report: Json) -> Grid:
    groups: dict[str, list[Json]] = defaultdict(list)
    for card in (card for node in report["nodes"] for card in node["devices"]):
        groups[card["model"] or "unknown"].append(card)
    rows: list[tuple[Cell, ...]] = [
        (
            model,
            len(cards),
            round(sum(card["bookedShare"] for card in cards), 1),
            sum(not card["pods"] for card in cards),
            round(sum(1 - card["bookedShare"] for card in cards if card["stranded"]), 1),
            sum(card["healthy"] is False or bool(card.get("disabled")) for card in cards),
        )
        for model, cards in sorted(groups.items())
    ]
    return Grid("Cards by model", ("model", "cards", "booked", "empty", "stranded", "faulty"), rows)


def by_place(report: Json, by: str) -> Grid:
    """The totals of each pool or zone. `by` is pool or zone. No rows if no node has one."""
    groups: dict[str, list[Json]] = defaultdict(list)
    for node in (node for node in report["nodes"] if node["devices"]):
        groups[node[by] or "(none)"].append(node)
    freed = set(report["repack"]["freedNodes"]) if "repack" in report else None
    rows: list[tuple[Cell, ...]] = [
        (
            name,
            len(nodes),
            sum(node["idle"] for node in nodes),
            sum(len(node["devices"]) for node in nodes),
            round(sum(card["bookedShare"] for node in nodes for card in node["devices"]), 1),
            *([] if freed is None else [sum(node["name"] not in freed for node in nodes)]),
        )
        for name, nodes in sorted(groups.items())
        if groups.keys() != {"(none)"}
    ]
    after = () if freed is None else ("nodes after repacking",)
    return Grid(f"By {by}", (by, "nodes", "idle", "cards", "booked", *after), rows)


def changes(report: Json) -> list[Grid]:
    """A grid for each what-if's answer. Any may have no rows."""
    repack, comparison = report.get("repack", {}), report.get("comparison", [])
    timed = ("mean wait s",) if "replay" in report else ()
    return [
        Grid(
            "Policies",
            ("policy", "placed", "pending", "GPUs booked", "stranded", "empty", *timed),
            [tuple(row.values()) for row in comparison],
        ),
        Grid(
            "Evictions",
            ("for", "evicted"),
            [(key(pod), victim) for pod in report["pods"] for victim in pod.get("victims", ())],
        ),
        Grid(
            "Displaced",
            ("pod", "from", "to"),
            [
                (key(pod), pod["movedFrom"], phrases.pod_place(pod) or "nowhere")
                for pod in report["pods"]
                if "movedFrom" in pod
            ],
        ),
        Grid(
            "Resized to their use",
            ("pod", "peak MiB", "from MiB", "to MiB", "held back"),
            [
                (row["pod"], row["peakMiB"], row["fromMiB"], row["toMiB"], row.get("heldBack", ""))
                for row in repack.get("resized", ())
            ],
        ),
        moves(repack.get("moves", ())),
    ]


def links(node: Json) -> Grid:
    names = [f"GPU{card['index']}" for card in node["devices"]]
    rows: list[tuple[Cell, ...]] = [
        (name, *row, card.get("numaNode"))
        for name, row, card in zip(names, node.get("links", ()), node["devices"], strict=False)
    ]
    return Grid(f"Topology of {node['name']}", ("", *names, "NUMA"), rows)


def key(pod: Json) -> str:
    return f"{pod['namespace']}/{pod['name']}"


def stuck(report: Json) -> list[tuple[str, str, list[str]]]:
    """State, reason and pods, for each reason that pods are pending or invalid; commonest first."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for pod in report["pods"]:
        if pod["reason"]:
            groups[pod["state"], pod["reason"]].append(key(pod))
    return sorted(((*why, pods) for why, pods in groups.items()), key=lambda each: -len(each[2]))


VIEWS = {"card": by_card, "pod": by_pod, "namespace": by_namespace}
