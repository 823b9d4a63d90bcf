"""What each idle pod of a report costs, by the same prices and parts as in a plan."""

from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.prices.model import PriceList
from gpuctl.objects.meta import Json
from gpuctl.planner.costs import held_parts, money
from gpuctl.planner.market import tariffs_of


def price_idle_pods(report: Json, dump: Dump, snapshot: Snapshot, prices: PriceList) -> None:
    """Give each its `hourly`. One on a node with no price by the hour gets none."""
    tariffs, uids = (
        tariffs_of(prices, dump, snapshot),
        {p.key: u for u, p in snapshot.state.pods.items()},
    )
    for pod in (each for each in report["pods"] if "idleSeconds" in each):
        node = snapshot.ledger.node(pod["node"])
        if node is not None and (hourly := tariffs.of(node).hourly) is not None:
            part = held_parts(snapshot, node).get(uids[f"{pod['namespace']}/{pod['name']}"], 0)
            pod["hourly"] = money(hourly * part)
