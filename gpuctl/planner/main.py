"""A whole plan, from dumps to the report's document."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.inputs.clusters import NODE_POOL, ClusterDump
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.history.from_prometheus import read_history
from gpuctl.inputs.history.model import History
from gpuctl.inputs.history.series import OtherCluster
from gpuctl.inputs.prices.model import PriceList, Row
from gpuctl.objects.capacity import RESERVED, ZONE
from gpuctl.objects.meta import Json
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.planner import costs, machines, sizes, totals
from gpuctl.planner.carry_out import applied
from gpuctl.planner.demand import read_demand
from gpuctl.planner.document import Results, document
from gpuctl.planner.fleet import Terms
from gpuctl.planner.market import Pricing, priced_nodes, tariffs_of
from gpuctl.planner.node_kinds import NodeKind, day_of, kind_of
from gpuctl.planner.node_pools import NodePools
from gpuctl.planner.options import PlanOptions
from gpuctl.planner.patches import file_name, patch_for, write_patches
from gpuctl.planner.period import price_period
from gpuctl.planner.search import PLAN_STEPS, Limits
from gpuctl.planner.sharing import with_sharing
from gpuctl.planner.solving import Solved, Tell, fleet_of, solve
from gpuctl.planner.what_ifs import price_what_ifs
from gpuctl.report.holdings import held_cards
from gpuctl.simulator.selecting import label_hint
from gpuctl.text import counted, listed, quoted

__all__ = ["PlanOptions", "plan", "plan_clusters"]

_SHORT_KEYS = {"zone": ZONE, "node": HOSTNAME}


def plan(dump: Dump, options: PlanOptions, tell: Tell = lambda _: None) -> Json:
    """`tell` is given a few words on the progress, often."""
    return plan_clusters([dump], options, tell)


def plan_clusters(dumps: Sequence[Dump], options: PlanOptions, tell: Tell) -> Json:
    """No pod moves between clusters. Each has its own plan, and the report adds them up."""
    clusters = [_Cluster(dump, options, alone=len(dumps) == 1) for dump in dumps]
    _share_commitments(clusters)
    reports = [each.report(tell) for each in clusters]
    report = reports[0] if len(reports) == 1 else totals.added_up(reports)
    if options.prices:
        used = {row for each in clusters for row in each.pricing.tariffs.used}
        advises = bool(options.history or options.prometheus)
        report["warnings"] += [*options.prices.warnings, *_unused(options.prices, used, advises)]
    return report


class _Cluster:
    def __init__(self, dump: Dump, options: PlanOptions, *, alone: bool) -> None:
        self._options, self._alone, self.demand = options, alone, read_demand(dump, options)
        snapshot = self.demand.snapshot
        if isinstance(dump, ClusterDump) and dump.name:
            snapshot.origin.cluster = dump.name
        costs.check_teams(snapshot, options.by)
        own = [node for node in snapshot.ledger.nodes() if node.name not in snapshot.unseen_nodes]
        key = _survival_key(options.survive, list(snapshot.ledger.nodes()), snapshot.warnings)
        tariffs = tariffs_of(options.prices, dump, snapshot)
        self.tariffs = tariffs.require(priced_nodes(snapshot), [])
        on_offer = machines.on_offer(options.types, tariffs, own, key)
        if not own and not on_offer:
            raise InputError(
                "the input describes no node; add `kubectl get nodes -o json`, or offer a type "
                "with --type 8xh100"
            )
        pools = NodePools(dump.extras.objects[NODE_POOL] if isinstance(dump, ClusterDump) else ())
        self.pricing = Pricing(tariffs, on_offer, pools, {})
        self._terms = Terms(options.allow, options.buy, key)
        steps = int(PLAN_STEPS * options.effort)
        self._limits = Limits(options.max_moves, options.spare_percent, key, steps)

    def report(self, tell: Tell) -> Json:
        options, demand, limits = self._options, self.demand, self._limits
        warnings = demand.snapshot.warnings
        history = self._history(tell)
        usage = options.usage or (history.usage if history else None)
        measured, strangers = sizes.measured(demand, usage) if usage else ([], [])
        if strangers and options.usage:
            warnings.append(
                f"--usage names {counted(len(strangers), 'pod')} of no workload in the input, "
                f"such as {min(strangers)}"
            )
        nodes = [*demand.snapshot.ledger.nodes(), *(m.node for m in self.pricing.machines)]
        sizes.respect_use(demand, measured, nodes, options.max_busy_percent)

        final = packed = self._packed(tell)
        told = sizes.shrinkable(
            packed.fleet, measured, options.headroom_percent, options.max_busy_percent
        )
        if told:
            final = with_sharing(
                packed, told, limits, options.max_busy_percent, lambda w: tell(f"with sharing: {w}")
            )
        patches = [patch_for(size, demand.dump) for size in told if not size.held_back]
        if options.patches:
            folder = Path(options.patches)
            if not self._alone:
                folder /= file_name(demand.snapshot.origin.cluster)
            write_patches(patches, folder, warnings)
        results = Results(packed, final, limits, told, patches, usage, measured)
        if options.further:
            results.what_ifs = price_what_ifs(final, limits, tell)
        if history:
            results.period = price_period(history, self.pricing, self._terms, limits, tell)
            warnings += history.warnings
        tell("writing the report")
        return document(results, options)

    def _packed(self, tell: Tell) -> Solved:
        """The plan for the pods as they are requested."""
        demand, today = self.demand, day_of(time.time())
        market = self.pricing.market(demand.dump, demand.snapshot, today)
        solved = solve(fleet_of(demand, market, self._terms), self._limits, tell)
        if not solved.fleet.committed:
            return solved
        # A commitment that no label places should cover the nodes that are needed.
        sim = applied(solved.fleet, solved.answer.plan)
        needed = [name for name in sim.present if sim.tenants(name)]
        if all(map(needed.__contains__, solved.fleet.committed)):
            return solved
        better = self.pricing.market(demand.dump, demand.snapshot, today, needed)
        if better.prices == market.prices:
            return solved
        again = solve(fleet_of(demand, better, self._terms), self._limits, tell, [solved])
        return min(solved, again, key=lambda each: each.answer.plan.rank)

    def _history(self, tell: Tell) -> History | None:
        options, dump, snapshot = self._options, self.demand.dump, self.demand.snapshot

        def classify(node: Node) -> NodeKind:
            return kind_of(self.pricing.tariffs, node)

        try:
            if options.history:
                if not self._alone:
                    raise InputError("--history is of one cluster; plan each with its own folder")
                assert isinstance(dump, ClusterDump)
                return options.history.read(dump, classify, held_cards, tell)
            if options.prometheus and options.period:
                tell("reading Prometheus")
                return read_history(options.prometheus, options.period, dump, snapshot, classify)
        except OtherCluster as error:
            if self._alone:
                raise
            snapshot.warnings.append(str(error))
        return None


def _share_commitments(clusters: list[_Cluster]) -> None:
    """A row's nodes are paid for once. The last cluster that could use them has those left over."""
    wanted = [
        Counter(row for t in each.tariffs.values() for row in t.commitments) for each in clusters
    ]
    for row in {row for each in wanted for row in each if row.committed_nodes}:
        left, users = row.committed_nodes or 0, [n for n, each in enumerate(wanted) if each[row]]
        for number, cluster in enumerate(clusters):
            share = left if number == users[-1] else min(left, wanted[number][row])
            cluster.pricing = replace(
                cluster.pricing, shares={**cluster.pricing.shares, row: share}
            )
            left -= share


def _unused(prices: PriceList, used: set[Row], advises: bool) -> list[str]:
    """A catalog has thousands of rows, so only one's own are named."""
    rows = [row for row in prices.rows if not row.listed and row not in used]
    names = {
        row: " ".join(
            filter(None, (row.type, row.region, row.capacity_type and f"({row.capacity_type})"))
        )
        for row in rows
    }
    types = {row.type for row in used}
    quotes = [
        r for r in rows if r.capacity_type == RESERVED and not r.committed_nodes and r.type in types
    ]
    others = [names[row] for row in rows if row not in quotes]
    warnings = []
    if quotes and not advises:
        warnings.append(
            f"{prices.label}: the row of {listed([names[row] for row in quotes], None)} is not "
            "used, as no node is labelled reserved; say how many are in committed_nodes"
        )
    if others:
        warnings.append(
            f"{prices.label}: no node has the price of {listed(others, 20)}, so it is not used; to "
            "put such a type on offer, add its provider's catalog, or describe it with --type FILE"
        )
    return warnings


def _survival_key(written: str | None, nodes: list[Node], warnings: list[str]) -> str | None:
    if written is None:
        return None
    key = written if any(written in n.labels for n in nodes) else _SHORT_KEYS.get(written, written)
    lacking = [node.name for node in nodes if key not in node.labels and key != HOSTNAME]
    if lacking and len(lacking) == len(nodes):
        raise InputError(f"--survive {quoted(written)}: of the nodes, {label_hint(nodes, key)}")
    if lacking:
        warnings.append(
            f"{listed(lacking, 3)}: it has no label {key}, so its loss is not planned for"
        )
    return key
