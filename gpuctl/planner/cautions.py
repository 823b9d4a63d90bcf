"""What a plan's reader may not expect."""

from collections import defaultdict

from gpuctl.planner.carry_out import FleetPlan
from gpuctl.planner.fleet import Fleet
from gpuctl.text import listed


def cautions(fleet: Fleet, plan: FleetPlan, survive: str | None) -> list[str]:
    pods: dict[str, list[str]] = defaultdict(list)
    state = fleet.snapshot.state
    for uid, home in fleet.homes.items() if survive else ():
        if uid in fleet.fixed and state.pods[uid].owner_kind == "" and uid != home.key:
            note = "room is kept for it, but no controller would make it again after a loss"
            pods[note].append(home.key)
        if survive in state.rules.spread_keys(uid):
            note = (
                "its topology spread counts lost nodes until they are deleted, so it waits till "
                "then; set nodeTaintsPolicy: Honor"
            )
            pods[note].append(home.key)
    warnings = [f"{listed(sorted(keys), 3)}: {note}" for note, keys in pods.items()]
    warnings += (
        f"the plan is {excess:g} above the {cap.name}, as those nodes' pods can go nowhere else"
        for cap, excess in plan.over_caps.items()
    )
    if not (fleet.homes or fleet.waiting or fleet.demand.standby or fleet.demand.ignored):
        warnings.append("the input has no pod to plan for; add `kubectl get pods -A -o json`")
    return warnings
