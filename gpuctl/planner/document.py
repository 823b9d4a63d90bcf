"""`plan -o json`: the planned fleet's report, and the way to it. Fields are only ever added."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.refusal import Code
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.planner import costs
from gpuctl.planner.carry_out import FleetPlan
from gpuctl.planner.cautions import cautions
from gpuctl.planner.costs import money
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.node_types import capacity_type_of, type_of
from gpuctl.planner.prices import Prices
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.search import Answer, Limits, unsteered_hourly
from gpuctl.planner.simulation import Simulation
from gpuctl.planner.sizes import Size
from gpuctl.report import document as simulation
from gpuctl.report.holdings import ZONE, pool_of
from gpuctl.scheduling.admit import judge
from gpuctl.scheduling.moves import Move
from gpuctl.scheduling.pods import Assumed, Problem, Stage
from gpuctl.scheduling.shortfall import why_group_waits


@dataclass
class Results:
    today: Fleet
    packed: FleetPlan
    """The plan for pods as they are requested."""
    fleet: Fleet
    """`today`, with the pods resized."""
    answer: Answer
    sizes: list[Size]
    patches: dict[str, str]
    limits: Limits


def document(found: Results, prices: Prices | None, by: str, *, shared: bool) -> Json:
    fleet, answer, plan = found.fleet, found.answer, found.answer.plan
    sim, way = _apply(fleet, plan)
    snapshot = sim.snapshot
    _explain_waiting(sim)
    snapshot.warnings += cautions(fleet, plan, sim.ledger, found.limits.survive)
    report = simulation.document(snapshot)
    for entry in report["nodes"]:
        node = sim.ledger.node(entry["name"])
        assert node is not None
        entry |= _kind(node) | {"hourly": sim.present[node.name].hourly}
        entry |= {} if node.name in fleet.nodes else {"added": True}
    now = found.today.snapshot, {name: fleet.prices[name].hourly for name in fleet.nodes}
    planned = snapshot, {name: price.hourly for name, price in sim.present.items()}
    resized = [each for each in found.sizes if not each.held_back]
    disturbed = [pod.uid for each in resized for pod in each.pods if pod.bound]
    disturbed += [each.uid for each in plan.bookings[: plan.moves]]
    origin = snapshot.origin
    return report | {
        "plan": {
            "cluster": origin.cluster or None,
            "inputDate": origin.newest_day or None,
            "priced": prices is not None,
            "currency": (prices.currency or None) if prices else None,
            "hourlyCost": {
                "now": money(sum(now[1].values())),
                "planned": money(plan.hourly),
                "lowerBound": money(answer.lower_bound),
                "greedy": answer.greedy_hourly and money(answer.greedy_hourly),
                "unsteered": money(unsteered_hourly(fleet, plan)),
            },
            **way,
            "resize": [_size(each, found.patches) for each in resized],
            "heldBack": [_size(each, {}) for each in found.sizes if each.held_back],
            "steps": _steps(found, len(set(disturbed)), shared=shared),
            "actions": _actions(fleet, plan),
            "unplaced": [pod.key for pod in snapshot.waiting()],
            "cannotSuffice": answer.too_small,
            "left": [
                simulation.encode_tie(fleet.homes[uid], tie)
                for uid, tie in sorted(fleet.fixed.items(), key=lambda e: fleet.homes[e[0]].key)
                if fleet.prices[fleet.homes[uid].node].hourly
            ],
            "survive": _survival(found, sim),
            "lackingSpareGpus": dict(answer.lacking_spare),
            "byPool": costs.by_nodes(now, planned, lambda node: pool_of(node) or type_of(node)),
            "byZone": costs.by_nodes(now, planned, lambda node: node.labels.get(ZONE)),
            "byTeam": costs.by_team(now, planned, by),
            "cutShort": answer.ran_out,
            **simulation.encode_unknown(fleet.snapshot.doubts_about_evicting(disturbed)),
        }
    }


def _kind(node: Node) -> Json:
    return {"type": type_of(node), "capacityType": capacity_type_of(node)}


def _apply(fleet: Fleet, plan: FleetPlan) -> tuple[Simulation, Json]:
    """The cluster after the plan, and the fields `remove`, `add` and `moves`."""
    sim, moves, bought = Simulation(fleet), [], defaultdict(list)
    snapshot, state = sim.snapshot, sim.state
    for offering in plan.draft.bought.values():
        bought[offering].append(sim.buy(offering))
    for booking in plan.bookings[: plan.moves]:
        moves.append(simulation.encode_move(sim.ledger, Move(fleet.homes[booking.uid], booking)))
        snapshot.unbind(state.pods[booking.uid], "")
        _assume(snapshot, booking)
    for name in plan.draft.removed:
        for uid in list(sim.ledger.books(name).bookings):
            state.remove_pod(uid)
        sim.remove(name)
    for booking in plan.bookings[plan.moves :]:
        _assume(snapshot, booking)
    add = [
        _kind(offering.node)
        | {"like": offering.like, "count": len(names), "zone": offering.node.labels.get(ZONE)}
        | {"pool": pool_of(offering.node), "hourly": offering.price.hourly, "nodes": names}
        for offering, names in bought.items()
    ]
    add.sort(key=lambda each: (each["type"], each["nodes"]))
    return sim, {"remove": sorted(plan.draft.removed), "add": add, "moves": moves}


def _assume(snapshot: Snapshot, booking: Booking) -> None:
    outcome = snapshot.outcomes[booking.uid]
    outcome.refusal, outcome.unknown = None, snapshot.state.rules.judge(booking.uid).unknown
    snapshot.state.assume(Assumed(Stage.RESERVED, booking))


def _explain_waiting(sim: Simulation) -> None:
    """A pod that no type holds is judged where there is an empty node of each."""
    fleet, provisioner, known = sim.fleet, Provisioner(sim), {}
    templates, waiting = [offering.node.name for offering in fleet.offerings], set(fleet.waiting)
    for pod in sim.snapshot.waiting():
        assert pod.request is not None
        group = sim.state.groups.gathering(pod.uid)
        if (kind := (sim.equivalence_class(pod.uid), group)) not in known:
            fits_none = pod.uid in waiting and not provisioner.holding(pod.uid)
            where = (fleet.templates.state, templates) if fits_none else (sim.state, None)
            result = judge(where[0], pod.request, where[1])
            if group and not fits_none:
                known[kind] = why_group_waits(sim.state, group)
            elif isinstance(result, Placement):
                known[kind] = Problem(Code.NO_NODES.label, "the search found no node for it")
            else:
                reason = "no type of node holds it: " * fits_none + messages.describe(result)
                known[kind] = Problem(result.nearest.code.label, reason)
        outcome = sim.snapshot.outcomes[pod.uid]
        outcome.refusal, outcome.unknown = known[kind], sim.state.rules.judge(pod.uid).unknown


def _size(size: Size, patches: dict[str, str]) -> Json:
    present = {pod.name for pod in size.pods}
    entry = {
        "workload": size.name,
        "container": size.container,
        "memoryMiB": size.memory_mib,
        "fromMiB": size.from_mib,
        "peakMiB": max(size.peaks_mib.values()),
        "replicas": len(size.pods),
        "measuredPods": len(present & size.peaks_mib.keys()),
        "replacedPods": len(size.peaks_mib.keys() - present),
    }
    entry |= {"patch": patches[size.name]} if size.name in patches else {}
    tie = size.held_back
    return entry | ({"code": tie.code, "reason": tie.reason} if tie else {})


def _steps(found: Results, disturbed: int, *, shared: bool) -> list[Json]:
    """Each is where one may stop, and is counted from today. It includes the steps before it."""
    today, packed, final = found.today, found.packed, found.answer.plan
    gone = set(packed.draft.removed) & set(final.draft.removed)
    idle = sorted(
        n
        for n in gone
        if today.without_tenants(n).bookings == today.snapshot.ledger.books(n).bookings
    )
    hourly = sum(today.prices[name].hourly for name in today.nodes)

    def step(name: str, fleet: Fleet, plan: FleetPlan, restarts: int) -> Json:
        way = _apply(fleet, plan)[1]
        return {"step": name, "hourly": money(plan.hourly), "podsDisrupted": restarts, **way}

    without_idle = money(hourly - sum(today.prices[name].hourly for name in idle))
    steps = [
        {
            "step": "idle",
            "hourly": without_idle,
            "podsDisrupted": 0,
            "remove": idle,
            "add": [],
            "moves": [],
        },
        step("pack", today, packed, packed.moves),
        *([step("share", found.fleet, final, disturbed)] if shared else []),
    ]
    for each in steps:
        each["hourlySaving"], hourly = money(hourly - each["hourly"]), each["hourly"]
    return steps


def _actions(fleet: Fleet, plan: FleetPlan) -> list[Json]:
    """The nodes that go and come, by type and pool, the most money first."""
    changes = [("remove", fleet.nodes[name], fleet.prices[name]) for name in plan.draft.removed]
    changes += [("add", offering.node, offering.price) for offering in plan.draft.bought.values()]
    counts = Counter(
        (verb, pool_of(node), type_of(node), capacity_type_of(node), price.hourly)
        for verb, node, price in changes
    )
    actions: list[Json] = [
        {"action": verb, "pool": pool, "type": name, "capacityType": capacity_type}
        | {"count": count, "hourly": money(hourly * count)}
        for (verb, pool, name, capacity_type, hourly), count in counts.items()
    ]
    return sorted(actions, key=lambda each: (-each["hourly"], each["type"]))


def _survival(found: Results, sim: Simulation) -> Json | None:
    if (key := found.limits.survive) is None:
        return None
    fleet, provisioner, lost = found.fleet, Provisioner(sim), []
    for value, uids in found.answer.lost.items():
        for uid in sorted(uids, key=lambda uid: sim.state.pods[uid].key):
            pod = sim.state.pods[uid]
            offerings = provisioner.holding(uid) if pod.request else {}
            if pod.request is None:
                reason = "gpuctl cannot tell what it needs"
            elif fleet.snapshot.state.rules.has_volumes(uid):
                reason = "no node elsewhere reaches its volume, or has room beside it"
            elif all(offering.node.labels.get(key) == value for offering in offerings):
                reason = "no type on offer elsewhere takes it; describe one with --type"
            else:
                reason = "its own rules, or the caps on types, leave it no node elsewhere"
            lost.append({"pod": pod.key, "value": value, "reason": reason})
    doubts = (
        each
        for uid in (*fleet.homes, *fleet.waiting)
        for each in fleet.snapshot.state.rules.judge(uid).unknown
    )
    return {"key": key, "unsaved": lost} | simulation.encode_unknown(dict.fromkeys(doubts))
