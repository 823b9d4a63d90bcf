"""Where a fleet's money goes: to which pools and zones, and to which teams."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.report.holdings import pod_key, shares
from gpuctl.text import quoted

Priced = tuple[Snapshot, Mapping[str, float]]
"""A cluster, and each node's cost an hour."""


def money(hourly: float) -> float:
    return round(hourly, 6) + 0.0


def by_nodes(
    now: Priced, planned: Priced, key: Callable[[Node], str | None], unused_hourly: float
) -> list[Json]:
    fields = ("nodes", "gpus", "hourly")
    rows: dict[str | None, Json] = defaultdict(
        lambda: {when: dict.fromkeys(fields, 0) for when in ("now", "planned")}
    )
    for when, (snapshot, hourly) in (("now", now), ("planned", planned)):
        for node in snapshot.ledger.nodes():
            total = rows[key(node)][when]
            for field, amount in zip(fields, (1, len(node.cards), hourly[node.name]), strict=True):
                total[field] = (
                    money(total[field] + amount) if field == "hourly" else total[field] + amount
                )
    for when in ("now", "planned") if unused_hourly else ():
        rows["(committed, and not running today)"][when]["hourly"] = money(unused_hourly)
    return [{"name": name, **rows[name]} for name in sorted(rows, key=lambda n: (n is None, n))]


def check_teams(snapshot: Snapshot, by: str) -> None:
    if pod_key(snapshot, by) is None:
        raise InputError(f"--by {quoted(by)}: write namespace, owner, or label:KEY of a GPU pod")


def held_parts(snapshot: Snapshot, node: Node, ignoring: Container[str] = ()) -> dict[str, float]:
    """By UID, each pod's part of a node's cost.

    Cards count first. A pod with no card has its part of the CPU, as far as the cards leave any.
    """
    books, pods = snapshot.ledger.books(node.name), snapshot.state.pods
    parts: dict[str, float] = defaultdict(float)
    for uid, _, share in shares(snapshot.ledger, node):
        if uid not in ignoring:
            parts[uid] += share / len(node.cards)
    others = [
        each
        for each in books.bookings.values()
        if not (each.grants or each.uid in ignoring or pods[each.uid].belongs_to_node)
    ]
    if cpu_milli := sum(each.host.cpu_milli for each in others):
        theirs = min(cpu_milli / max(node.cpu_milli, 1), max(1 - sum(parts.values()), 0))
        parts |= {each.uid: theirs * each.host.cpu_milli / cpu_milli for each in others}
    return parts


def by_team(now: Priced, planned: Priced, by: str, unused_hourly: float) -> Json:
    """What no pod holds is idle."""
    rows: dict[str | None, dict[str, float]] = defaultdict(lambda: {"now": 0, "planned": 0})
    idle, key = {}, pod_key(now[0], by)
    assert key is not None
    for when, (snapshot, hourly) in (("now", now), ("planned", planned)):
        held = 0.0
        for node in (node for node in snapshot.ledger.nodes() if hourly[node.name]):
            for uid, part in held_parts(snapshot, node).items():
                if part:
                    rows[key(snapshot.state.pods[uid])][when] += part * hourly[node.name]
                    held += part * hourly[node.name]
        idle[when] = money(sum(hourly.values()) + unused_hourly - held)
    teams = [
        {"name": name, **{when: money(amount) for when, amount in rows[name].items()}}
        for name in sorted(rows, key=lambda name: (-round(rows[name]["now"], 6), name or ""))
    ]
    return {"by": by, "teams": teams, "idle": idle}
