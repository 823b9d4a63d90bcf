"""`plan -o json`: the planned fleet's report, and the way to it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.usage import Usage
from gpuctl.objects.capacity import ZONE
from gpuctl.objects.meta import Json
from gpuctl.planner import costs, planned
from gpuctl.planner.action_entries import action_entries
from gpuctl.planner.carry_out import applied
from gpuctl.planner.cautions import cautions
from gpuctl.planner.commands import nodes_to_adopt
from gpuctl.planner.costs import money
from gpuctl.planner.demand import standby_counts
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.greedy import emptied_commitments
from gpuctl.planner.idle import FIXES, idle_causes
from gpuctl.planner.market import taken_of_caps
from gpuctl.planner.options import PlanOptions
from gpuctl.planner.patches import Patch
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.search import Limits, unsteered_hourly
from gpuctl.planner.simulation import Simulation
from gpuctl.planner.sizes import Size
from gpuctl.planner.solving import Solved
from gpuctl.planner.what_ifs import WhatIfs, blocked_pods
from gpuctl.report import document as simulation
from gpuctl.report.holdings import pod_key, pool_of
from gpuctl.scheduling.pods import PodState

_BARELY_USED_PERCENT = 10


@dataclass
class Results:
    packed: Solved
    """The plan for the pods as they are requested."""
    final: Solved
    limits: Limits
    sizes: list[Size]
    """The workloads that have more than they need."""
    patches: list[Patch]
    usage: Usage | None
    measured: list[Size]
    what_ifs: WhatIfs | None = None
    period: Json | None = None


def document(found: Results, options: PlanOptions) -> Json:
    (fleet, answer), plan = found.final, found.final.answer.plan
    today = _today(found.packed.fleet)
    team_of = pod_key(today, options.by)
    assert team_of is not None
    after = applied(fleet, plan)
    idle = idle_causes(after, found.limits, team_of)
    commitments = _commitments(after)

    sim = planned.with_new_nodes(fleet, plan)
    way = planned.way(sim, plan)
    planned.finish(sim, plan)
    snapshot, unused = sim.snapshot, fleet.market.unused_hourly
    warnings = [*fleet.demand.snapshot.warnings, *cautions(fleet, plan, found.limits.survive)]
    snapshot.warnings = list(dict.fromkeys(warnings))
    report = simulation.document(snapshot)
    for entry in report["nodes"]:
        price = sim.present[entry["name"]]
        entry |= {"type": price.type, "capacityType": price.capacity_type, "hourly": price.hourly}
        entry |= {} if entry["name"] in fleet.nodes else {"added": True}
    now = today, {name: fleet.prices[name].hourly for name in fleet.nodes}
    then = snapshot, {name: price.hourly for name, price in sim.present.items()}
    types = {name: price.type for name, price in (fleet.prices | sim.present).items()}
    disturbed = {*(fleet.demand.resized & fleet.homes.keys()), *_moved(found.final)}
    peaks = {m["model"]: m["cardsHeld"]["peak"] for m in (found.period or {}).get("byModel", ())}
    prices, for_waiting = options.prices, found.what_ifs.for_waiting if found.what_ifs else None
    return report | {
        "plan": {
            "cluster": snapshot.origin.cluster or None,
            "inputDate": snapshot.origin.newest_day or None,
            "priced": prices is not None,
            "currency": (prices.currency or None) if prices else None,
            "assumptions": _assumptions(found, options),
            "hourlyCost": {
                "now": money(sum(now[1].values()) + unused),
                "planned": money(plan.hourly + unused),
                "lowerBound": money(answer.lower_bound + unused),
                "greedy": answer.greedy_hourly and money(answer.greedy_hourly + unused),
                "unsteered": money(unsteered_hourly(fleet, plan) + unused),
                "forWaiting": for_waiting and money(for_waiting),
            },
            "period": found.period,
            "actions": action_entries(found.final, found.patches, team_of, peaks),
            **_further(found.what_ifs),
            "blockers": _blockers(fleet, found.what_ifs, team_of),
            "idle": idle,
            "commitments": commitments,
            **way,
            "adopt": nodes_to_adopt(fleet, plan),
            "resize": [_size(each.size) | _how(each) for each in found.patches],
            "heldBack": [_size(each) for each in found.sizes if each.held_back],
            "barelyUsed": _barely_used(found, now),
            "steps": _steps(found, way, len(disturbed)),
            "unplaced": [pod.key for pod in snapshot.waiting()],
            "ignored": fleet.demand.ignored,
            "standby": [
                why._asdict() | {"pods": pods, "roomKeptFor": kept}
                for why, pods, kept in standby_counts(fleet.demand, set(fleet.kept_for))
            ],
            "cannotSuffice": answer.too_small,
            "capsReached": _caps_reached(after),
            "left": [
                simulation.encode_tie(fleet.homes[uid], tie)
                for uid, tie in sorted(fleet.fixed.items(), key=lambda e: fleet.homes[e[0]].key)
                if fleet.prices[fleet.homes[uid].node].hourly
            ],
            "survive": _survival(found, after),
            "lackingSpareGpus": dict(answer.lacking_spare),
            "byPool": costs.by_nodes(now, then, lambda n: pool_of(n) or types[n.name], unused),
            "byZone": costs.by_nodes(now, then, lambda node: node.labels.get(ZONE), unused),
            "byTeam": costs.by_team(now, then, options.by, unused),
            "cutShort": answer.ran_out,
            **simulation.encode_unknown(fleet.snapshot.doubts_about_evicting(disturbed)),
        }
    }


def _moved(solved: Solved) -> list[str]:
    plan = solved.answer.plan
    return [each.uid for each in plan.bookings[: plan.moves]]


def _today(fleet: Fleet) -> Snapshot:
    snapshot = fleet.demand.snapshot
    if fleet.demand.real_compute:
        planned.without_weights(snapshot := snapshot.fork(), fleet.demand.real_compute)
    return snapshot


def _assumptions(found: Results, options: PlanOptions) -> Json:
    fleet = found.final.fleet
    days = [each.size.days for each in found.patches if each.size.days is not None]
    return {
        "demand": "trace" if fleet.demand.other_moments else "moment",
        "allow": sorted(options.allow),
        "prices": options.prices.label if options.prices else None,
        "buy": options.buy,
        "waiting": options.waiting,
        "maxMoves": options.max_moves,
        "sparePercent": options.spare_percent,
        "headroomPercent": options.headroom_percent,
        "maxBusyPercent": options.max_busy_percent,
        "measuredDays": round(min(days), 1) if days else None,
        "typesOnOffer": sorted({o.price.type for o in fleet.offerings if o.for_sale}),
        "unpricedNodes": sum(not (p.hourly or p.committed) for p in fleet.prices.values()),
    }


def _further(what_ifs: WhatIfs | None) -> Json:
    gains = sorted(what_ifs.further.items() if what_ifs else (), key=lambda each: -each[1].hourly)
    entries: list[Json] = [
        {"allow": allow, "hourlySaving": money(gain.hourly), "pods": gain.pods}
        for allow, gain in gains
    ]
    singles = [each for each in entries if "," not in each["allow"]]
    summed = money(sum(each["hourlySaving"] for each in singles))
    together = (each for each in entries if each not in singles and each["hourlySaving"] != summed)
    return {"further": singles, "furtherTogether": next(together, None)}


def _blockers(
    fleet: Fleet, what_ifs: WhatIfs | None, team_of: Callable[[PodState], str | None]
) -> list[Json]:
    pods = fleet.snapshot.state.pods
    entries: list[Json] = [
        {
            "code": code,
            "hourly": money(what_ifs.blockers[code]) if what_ifs else None,
            "pods": sorted(pods[uid].key for uid in uids),
            "owners": sorted({team_of(pods[uid]) or "" for uid in uids} - {""}),
            "fix": FIXES.get(code, FIXES["unknown"]),
        }
        for code, uids in blocked_pods(fleet).items()
    ]
    return sorted(entries, key=lambda each: (-(each["hourly"] or 0), each["code"]))


def _commitments(after: Simulation) -> Json | None:
    """What is paid for anyway, and how much of it could serve other work."""
    fleet, market = after.fleet, after.fleet.market
    if not (fleet.committed or market.unused):
        return None
    before = {uid: booking for uid in after.fleet.homes if (booking := after.ledger.booking(uid))}
    with after.ledger.trial():
        freed = emptied_commitments(after)
        moves = sum(after.ledger.booking(uid) != booking for uid, booking in before.items())
    ends = [each for name in freed if (each := fleet.prices[name].until)]
    started = sum(price.capacity_type == "prepaid" for price in after.present.values())
    return {
        "nodes": len(fleet.committed) + market.unused.total(),
        "hourly": money(
            sum(fleet.prices[n].hourly for n in fleet.committed) + market.unused_hourly
        ),
        "notRunning": max(market.unused.total() - started, 0),
        "freed": {
            "nodes": freed,
            "gpus": sum(len(fleet.nodes[name].cards) for name in freed),
            "hourly": money(sum(fleet.prices[name].hourly for name in freed)),
            "moves": moves,
            "until": min(ends).isoformat() if ends else None,
        },
    }


def _caps_reached(after: Simulation) -> list[str]:
    """Those that bar one more node of some offering."""
    taken = Counter(taken_of_caps(after.counts))
    caps = ((cap, n) for o in after.fleet.offerings if o.for_sale for cap, n in o.price.caps)
    return sorted({cap.name for cap, amount in caps if taken[cap] + amount > cap.most})


def _size(size: Size) -> Json:
    present, measured = (
        {pod.name for pod in size.pods},
        {k.rpartition("/")[2] for k in size.peaks_mib},
    )
    entry = {
        "workload": size.name,
        "container": size.container,
        "memoryMiB": size.memory_mib,
        "fromMiB": size.from_mib,
        "peakMiB": size.peak_mib,
        "busyPercent": size.busy_percent and round(size.busy_percent, 1),
        "days": size.days and round(size.days, 1),
        "replicas": len(size.pods),
        "measuredPods": len(present & measured),
        "replacedPods": len(measured - present),
    }
    if (tie := size.held_back) is None:
        return entry | {"unproven": size.busy_percent is None}
    if tie.code == "not-measured":
        entry["memoryMiB"] = None
    return entry | {"code": tie.code, "reason": tie.reason}


def _how(patch: Patch) -> Json:
    return {key: value for key, value in (("patch", patch.file), ("setIn", patch.set_in)) if value}


def _barely_used(found: Results, now: costs.Priced) -> list[Json]:
    """The workloads that hold cards and hardly compute, the dearest first."""
    (snapshot, hourly), usage = now, found.usage
    if usage is None or not (means := usage.mean_busy_percent or usage.busy_percent):
        return []
    held = {
        uid: part * hourly[node.name]
        for node in snapshot.ledger.nodes()
        for uid, part in costs.held_parts(snapshot, node).items()
    }
    entries: list[Json] = []
    for size in found.measured:
        known = [means[key] for key in size.peaks_mib if key in means]
        cost = sum(held.get(pod.uid, 0) for pod in size.pods)
        if cost and known and (mean := sum(known) / len(known)) < _BARELY_USED_PERCENT:
            entries.append(
                {"workload": size.name, "busyPercent": round(mean, 1), "hourly": money(cost)}
            )
    return sorted(entries, key=lambda each: -each["hourly"])


def _steps(found: Results, way: Json, disturbed: int) -> list[Json]:
    """Each is where one may stop, and is counted from today. It includes the steps before it."""
    today, packed, final = found.packed.fleet, found.packed.answer.plan, found.final.answer.plan
    gone, ledger = set(packed.draft.removed) & set(final.draft.removed), today.snapshot.ledger
    idle = sorted(n for n in gone if today.without_tenants(n).bookings == ledger.books(n).bookings)
    unused = today.market.unused_hourly
    hourly = sum(today.prices[name].hourly for name in today.nodes) + unused

    def step(name: str, cost: float, restarts: int, fields: Json) -> Json:
        return {"step": name, "hourly": money(cost), "podsDisrupted": restarts, **fields}

    without_idle = hourly - sum(today.prices[name].hourly for name in idle)
    first = way if final is packed else planned.way(planned.with_new_nodes(today, packed), packed)
    steps = [
        step("idle", without_idle, 0, {"remove": idle, "add": [], "moves": []}),
        step("pack", packed.hourly + unused, packed.moves, first),
    ]
    if found.usage:
        steps.append(step("share", final.hourly + unused, disturbed, way))
        steps[-1]["unproven"] = any(each.size.busy_percent is None for each in found.patches)
    for each in steps:
        each["hourlySaving"], hourly = money(hourly - each["hourly"]), each["hourly"]
    return steps


def _survival(found: Results, sim: Simulation) -> Json | None:
    if (key := found.limits.survive) is None:
        return None
    fleet, provisioner, lost = found.final.fleet, Provisioner(sim), []
    for value, uids in found.final.answer.lost.items():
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
