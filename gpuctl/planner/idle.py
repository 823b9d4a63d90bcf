"""Why each node is still there: a cause, an owner and a fix for all the money that no pod holds."""

from collections import defaultdict
from collections.abc import Callable

from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.objects.meta import Json
from gpuctl.planner.costs import held_parts, money
from gpuctl.planner.fleet import NODE_KEPT
from gpuctl.planner.search import Limits
from gpuctl.planner.simulation import Simulation
from gpuctl.planner.sizes import with_compute
from gpuctl.scheduling.pods import PodState

FIXES = {
    "local-data": "If the data may be lost, annotate the pods "
    "cluster-autoscaler.kubernetes.io/safe-to-evict=true",
    "job": "Let the jobs finish, and give the next ones a node pool of their own",
    "no-owner": "Run the pods under a controller, or stop them when they are idle",
    "do-not-disrupt": "Remove the annotation against disruption from pods that can restart",
    "disruption-budget": "Let the budget allow one eviction, or add a replica",
    "unknown-owner": "Restart the pods by hand if their operator makes them again",
    "unknown": "Add volumes, claims and namespaces to the dump, so that the moves can be judged",
    "unreadable": "See `gpuctl explain` for what is unreadable in their requests",
    "stateful": "Pass --allow stateful if a short outage will do",
    NODE_KEPT: "Remove the mark against scale-down, if the node is not of the control plane",
    "committed": "Move more work onto it, or let the commitment end",
    "autoscaled": "Lower the autoscaler's maximum, or let a node autoscaler add nodes at the peak",
    "cron-job": "Let a node autoscaler add a node for each run",
    "suspended": "Resume the job, or delete it",
    "gated": "Admit the queued pods, or delete them",
    "refused": "Raise the quota, or create the missing claim",
    "group": "Create the group's other members, or delete it",
    "taint": "Give the waiting pods a toleration for the nodes' taint",
    "reserve": "Lower --spare, or leave out --survive",
    "spread": "Pass --allow spread if fewer zones or nodes will do",
    "pod-rules": "Relax the pods' anti-affinity, spread constraints or host ports",
    "host": "Lower the pods' CPU or memory requests, which fill the node before its cards",
    "busy": "Raise --max-busy if the pods may be slower",
    "max-moves": "Raise --max-moves",
    "remainder": "Offer a smaller type of node, with a catalog or --type",
}
_FULL = 0.85


def idle_causes(
    sim: Simulation, limits: Limits, team_of: Callable[[PodState], str | None]
) -> list[Json]:
    """For the planned fleet, the most money first. They add up to its idle cost."""
    fleet, pods = sim.fleet, sim.state.pods
    hourly: dict[tuple[str, str], float] = defaultdict(float)
    nodes: dict[tuple[str, str], list[str]] = defaultdict(list)
    held = _held(sim)
    for node in sim.ledger.nodes():
        if (idle := sim.present[node.name].hourly * (1 - held[node.name])) > 1e-9:
            causes = _causes(sim, node.name, limits)
            for code, uid in causes:
                key = code, (team_of(pods[uid]) if uid else None) or ""
                hourly[key] += idle / len(causes)
                if node.name not in nodes[key][-1:]:
                    nodes[key].append(node.name)
    if unused := fleet.market.unused_hourly:
        hourly["committed", ""] += unused
    return [
        {
            "code": code,
            "owner": owner or None,
            "hourly": money(amount),
            "nodes": sorted(nodes[code, owner]),
            "fix": FIXES.get(code, FIXES["unknown"]),
        }
        for (code, owner), amount in sorted(hourly.items(), key=lambda e: (-money(e[1]), e[0]))
    ]


def _held(sim: Simulation) -> dict[str, float]:
    """The part of each node that its pods ask for, which is less than what they are busy with."""
    demand = sim.fleet.demand
    with sim.ledger.trial():
        for uid, compute in demand.real_compute.items():
            if booking := sim.ledger.booking(uid):
                sim.ledger.book(with_compute(booking, compute))
        return {
            node.name: sum(held_parts(sim.snapshot, node, ignoring=demand.standby).values())
            for node in sim.ledger.nodes()
        }


def _causes(sim: Simulation, name: str, limits: Limits) -> list[tuple[str, str]]:
    """What keeps the node, each with the UID of a pod that it is about, or a blank."""
    fleet, books, uids = sim.fleet, sim.ledger.books(name), sim.tenants(name)
    standby, node = fleet.demand.standby, books.node
    assert node is not None
    if name in fleet.committed:
        return [("committed", "")]
    if name in fleet.kept:
        return [(NODE_KEPT, "")]
    if tied := [(fleet.fixed[uid].code, uid) for uid in uids if uid in fleet.fixed]:
        return tied
    if kept := [(standby[uid].code, uid) for uid in uids if uid in standby]:
        return kept
    if limits.spare_percent or limits.survive:
        return [("reserve", "")]
    fullest = max(
        books.cpu_milli / max(node.cpu_milli, 1), books.memory_bytes / max(node.memory_bytes, 1)
    )
    if node.cards and uids and fullest >= _FULL:
        return [("host", uid) for uid in uids]
    if (
        node.cards
        and all(books.use(card.uuid).compute >= _FULL * FULL_COMPUTE for card in node.cards)
        and (busy := [uid for uid in uids if uid in fleet.demand.real_compute])
    ):
        return [("busy", uid) for uid in busy]
    if ruled := [
        u for u in uids if (each := sim.state.rules.layout(u)).apart or each.keys or each.spread
    ]:
        return [("pod-rules", uid) for uid in ruled]
    if needed := [uid for uid in uids if fleet.rules.open_rows(sim.state, uid) is not None]:
        return [("spread", uid) for uid in needed]
    if limits.max_moves is not None and len(sim.moved) + len(uids) > limits.max_moves:
        return [("max-moves", "")]
    return [("remainder", "")]
