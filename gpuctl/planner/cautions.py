"""What a plan does that the scheduler allows, and that its reader may not expect."""

from collections import defaultdict

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.planner.carry_out import FleetPlan
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.node_types import capacity_type_of
from gpuctl.planner.prices import SPOT
from gpuctl.text import counted, listed


def cautions(fleet: Fleet, plan: FleetPlan, planned: Ledger, survive: str | None) -> list[str]:
    pods: dict[str, list[str]] = defaultdict(list)
    for after in plan.bookings[: plan.moves]:
        before, node = fleet.homes[after.uid], planned.node(after.node)
        assert node is not None
        if capacity_type_of(node) == SPOT != capacity_type_of(fleet.nodes[before.node]):
            pods["it moves to a spot node; if it must not, give it a node selector"].append(
                after.key
            )
        if _memory_mib(after) < 0.95 * _memory_mib(before):
            note = (
                "it moves to less GPU memory, as its request allows; if it must not, name a model"
            )
            pods[note].append(after.key)
    for uid, home in fleet.homes.items() if survive else ():
        if (
            uid in fleet.fixed
            and fleet.snapshot.state.pods[uid].owner_kind == ""
            and uid != home.key
        ):
            pods["room is kept for it, but no controller would make it again after a loss"].append(
                home.key
            )
        if survive in fleet.snapshot.state.rules.spread_keys(uid):
            note = (
                "its topology spread counts lost nodes until they are deleted, so it waits till "
                "then; set nodeTaintsPolicy: Honor"
            )
            pods[note].append(home.key)
    warnings = [f"{listed(sorted(keys), 3)}: {note}" for note, keys in pods.items()]
    if plan.over_caps:
        over = counted(plan.over_caps, "node")
        warnings.append(f"the plan has {over} above max_nodes, whose pods can go nowhere else")
    if not fleet.homes and not fleet.waiting:
        warnings.append("the input has no pod to plan for; add `kubectl get pods -A -o json`")
    return warnings


def _memory_mib(booking: Booking) -> int:
    return sum(grant.memory_mib for grant in booking.grants)
