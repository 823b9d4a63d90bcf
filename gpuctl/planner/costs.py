"""Where a fleet's money goes: to which pools and zones, and to which teams."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.report.holdings import pod_key, shares
from gpuctl.scheduling.moves import belongs_to_node
from gpuctl.text import quoted

Priced = tuple[Snapshot, Mapping[str, float]]
"""A cluster, and each node's cost an hour."""


def money(hourly: float) -> float:
    return round(hourly, 6) + 0.0


def by_nodes(now: Priced, planned: Priced, key: Callable[[Node], str | None]) -> list[Json]:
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
    return [{"name": name, **rows[name]} for name in sorted(rows, key=lambda n: (n is None, n))]


def check_teams(snapshot: Snapshot, by: str) -> None:
    if pod_key(snapshot, by) is None:
        raise InputError(f"--by {quoted(by)}: write namespace, owner, or label:KEY of a GPU pod")


def by_team(now: Priced, planned: Priced, by: str) -> Json:
    """A GPU node's cost is split by cards, and another's by CPU. What no pod holds is idle."""
    rows: dict[str | None, dict[str, float]] = defaultdict(lambda: {"now": 0, "planned": 0})
    idle, key = {}, pod_key(now[0], by)
    assert key is not None
    for when, (snapshot, hourly) in (("now", now), ("planned", planned)):
        ledger, pods, held = snapshot.ledger, snapshot.state.pods, 0.0
        for node in (node for node in ledger.nodes() if hourly[node.name]):
            books = ledger.books(node.name)
            parts = [(uid, share / len(node.cards)) for uid, _, share in shares(ledger, node)]
            if not node.cards:
                whole = max(node.cpu_milli, books.cpu_milli, 1)
                tenants = (b for b in books.bookings.values() if not belongs_to_node(pods[b.uid]))
                parts = [(each.uid, each.host.cpu_milli / whole) for each in tenants]
            for uid, part in parts:
                rows[key(pods[uid])][when] += part * hourly[node.name]
                held += part * hourly[node.name]
        idle[when] = money(sum(hourly.values()) - held)
    teams = [
        {"name": name, **{when: money(amount) for when, amount in rows[name].items()}}
        for name in sorted(rows, key=lambda name: (-round(rows[name]["now"], 6), name or ""))
    ]
    return {"by": by, "teams": teams, "idle": idle}
