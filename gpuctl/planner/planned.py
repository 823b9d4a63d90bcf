"""The cluster after a plan, as the simulator's report shows one, and the way there."""

from collections import defaultdict

from msgspec.structs import replace

from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.refusal import Code
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.capacity import ZONE
from gpuctl.objects.meta import Json
from gpuctl.planner.carry_out import FleetPlan
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.simulation import Simulation
from gpuctl.planner.sizes import with_compute
from gpuctl.report.document import encode_move
from gpuctl.report.holdings import pool_of
from gpuctl.scheduling.admit import judge
from gpuctl.scheduling.moves import Move
from gpuctl.scheduling.pods import Assumed, Problem
from gpuctl.scheduling.shortfall import why_group_waits


def way(sim: Simulation, plan: FleetPlan) -> Json:
    """The fields `remove`, `add` and `moves`. The simulation needs the plan's nodes."""
    fleet, bought = sim.fleet, defaultdict(list)
    for name, offering in plan.draft.bought.items():
        bought[offering].append(name)
    add = [
        {"type": each.price.type, "capacityType": each.price.capacity_type, "like": each.like}
        | {"count": len(names), "zone": each.node.labels.get(ZONE), "pool": pool_of(each.node)}
        | {"hourly": each.price.hourly, "nodes": names}
        for each, names in bought.items()
    ]
    add.sort(key=lambda each: (each["type"], each["nodes"]))
    moves = [
        encode_move(sim.ledger, Move(fleet.homes[b.uid], b)) for b in plan.bookings[: plan.moves]
    ]
    return {"remove": sorted(plan.draft.removed), "add": add, "moves": moves}


def with_new_nodes(fleet: Fleet, plan: FleetPlan) -> Simulation:
    sim = Simulation(fleet)
    for name, offering in plan.draft.bought.items():
        sim.buy(offering, name)
    return sim


def finish(sim: Simulation, plan: FleetPlan) -> None:
    """Carry the plan into the pods' own states, and take out all that only served the search."""
    snapshot, state, demand = sim.snapshot, sim.state, sim.fleet.demand
    for booking in plan.bookings[: plan.moves]:
        snapshot.unbind(state.pods[booking.uid], "")
        _assume(snapshot, booking)
    for name in plan.draft.removed:
        for uid in list(sim.ledger.books(name).bookings):
            state.remove_pod(uid)
        sim.remove(name)
    for booking in plan.bookings[plan.moves :]:
        _assume(snapshot, booking)
    for uid in (*demand.standby, *demand.other_moments):
        state.remove_pod(uid)
    _explain_waiting(sim)
    for uid, pod in state.pods.items():
        if uid in demand.snapshot.state.pods:
            pod.request = demand.snapshot.state.pods[uid].request
    without_weights(snapshot, demand.real_compute)


def without_weights(snapshot: Snapshot, real_compute: dict[str, int]) -> None:
    """Give each share the compute that it asks for, in place of what it was measured to use."""
    state = snapshot.state
    for uid, compute in real_compute.items():
        if (pod := state.pods.get(uid)) is None or pod.request is None:
            continue
        shape = pod.request.shape
        asks = tuple(replace(ask, compute=compute) for ask in shape.asks)
        pod.request = replace(pod.request, shape=replace(shape, asks=asks))
        if booking := pod.booking:
            real = with_compute(booking, compute)
            if pod.bound:
                state.set_binding(uid, real)
            else:
                state.assume(Assumed(real))


def _assume(snapshot: Snapshot, booking: Booking) -> None:
    outcome = snapshot.outcomes[booking.uid]
    outcome.refusal, outcome.unknown = None, snapshot.state.rules.judge(booking.uid).unknown
    snapshot.state.assume(Assumed(booking))


def _explain_waiting(sim: Simulation) -> None:
    """A pod that no type holds is judged where there is an empty node of each."""
    fleet, provisioner, known = sim.fleet, Provisioner(sim), {}
    templates, waiting = [offering.node.name for offering in fleet.offerings], set(fleet.waiting)
    written = fleet.demand.snapshot.state.pods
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
            elif isinstance(judge(sim.state, written[pod.uid].request or pod.request), Placement):
                reason = (
                    "the nodes with room for it are spot, or unlike its workload's; see --allow"
                )
                known[kind] = Problem(Code.NO_NODES.label, reason)
            else:
                reason = messages.describe(result)
                if fits_none:
                    reason = f"no type of node holds it: {reason}"
                known[kind] = Problem(result.nearest.code.label, reason)
        outcome = sim.snapshot.outcomes[pod.uid]
        outcome.refusal, outcome.unknown = known[kind], sim.state.rules.judge(pod.uid).unknown
