"""A whole plan, from a dump to the report's document."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from gpuctl.core.model.inventory import Node
from gpuctl.core.policies import DEFAULT_POLICY
from gpuctl.errors import InputError
from gpuctl.hardware.machine import load_machine
from gpuctl.hardware.presets import PRESETS
from gpuctl.inputs.dry_run import DryRun
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.objects.meta import Json
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.planner import costs, document
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.node_types import INSTANCE_TYPE, prices_of, rows_for, type_of
from gpuctl.planner.patches import write_patches
from gpuctl.planner.prices import Prices, spelling
from gpuctl.planner.search import PLAN_STEPS, Limits, Search
from gpuctl.planner.simulation import Draft
from gpuctl.planner.sizes import resize
from gpuctl.report.holdings import ZONE
from gpuctl.scheduling.moves import belongs_to_node
from gpuctl.simulator import changes
from gpuctl.simulator.selecting import label_hint
from gpuctl.text import listed, quoted

_SHORT_KEYS = {"zone": ZONE, "node": HOSTNAME}


@dataclass
class PlanOptions:
    prices: Prices | None = None
    types: Sequence[str] = ()
    buy: bool = True
    waiting: bool = True
    adopt: Sequence[str] = ()
    peaks_mib: dict[str, int] | None = None
    headroom_percent: int = 20
    patches: str | None = None
    survive: str | None = None
    spare_percent: int = 0
    max_moves: int | None = None
    effort: float = 1
    by: str = "namespace"


def plan(dump: Dump, options: PlanOptions, tell: Callable[[str], None] = lambda _: None) -> Json:
    """`tell` is given a few words on the search's progress, often."""
    snapshot = _snapshot(dump, options)
    costs.check_teams(snapshot, options.by)
    own, warnings = list(snapshot.ledger.nodes()), snapshot.warnings
    key = _survival_key(options.survive, own, warnings)
    described = list(_described(options, own, key, warnings))
    seen = [node for node in own if node.name not in snapshot.unseen_nodes]
    if not seen and not described:
        raise InputError(
            "the input describes no node; add `kubectl get nodes -o json`, or offer a type with "
            "--type 8xh100"
        )
    unseen = [structs.replace(n, cards=()) for n in own if n.name in snapshot.unseen_nodes]
    prices = prices_of([*seen, *unseen, *described], options.prices, warnings)
    limits = Limits(options.max_moves, options.spare_percent, key, int(PLAN_STEPS * options.effort))

    def fleet_of(each: Snapshot) -> Fleet:
        return Fleet(each, dump, prices, described, buys=options.buy, apart=key)

    today = fleet_of(snapshot)
    fleet, answer = today, Search(today, limits, tell).run()
    packed, sizes = answer.plan, []
    if options.peaks_mib:
        shared = snapshot.fork()
        shared.warnings = warnings
        sizes = resize(shared, dump, options.peaks_mib, options.headroom_percent, described)
        fleet = fleet_of(shared)
        answer = Search(fleet, limits, lambda words: tell(f"with sharing: {words}")).run(
            [_as_offered(packed.draft, fleet)]
        )
    files = {}
    if options.patches:
        resized = (each for each in sizes if not each.held_back)
        files = write_patches(resized, dump, options.patches, warnings)
    tell("writing the report")
    found = document.Results(today, packed, fleet, answer, sizes, files, limits)
    return document.document(found, options.prices, options.by, shared=bool(options.peaks_mib))


def _snapshot(dump: Dump, options: PlanOptions) -> Snapshot:
    snapshot = snapshot_of(dump)
    if not (options.adopt or options.peaks_mib or options.types):
        snapshot.keep_untranslated()
    changes.adopt(snapshot, options.adopt)
    daemons = [pod for pod in snapshot.waiting() if belongs_to_node(pod)]
    if daemons:
        run = DryRun(snapshot, DEFAULT_POLICY)
        for pod in daemons:
            run.offer(pod)
    for pod in [] if options.waiting else snapshot.waiting():
        snapshot.state.remove_pod(pod.uid)
    return snapshot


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


def _described(
    options: PlanOptions, own: list[Node], key: str | None, warnings: list[str]
) -> Iterator[Node]:
    """A machine that has no zone is on offer in each of the fleet's."""
    machines = {}
    for spec in options.types:
        machine = load_machine(spec)
        named = {} if spec.casefold() in PRESETS else {INSTANCE_TYPE: Path(spec).stem}
        machines[spec] = structs.replace(machine, labels=named | machine.labels)
    if prices := options.prices:
        nodes = [*own, *(machine.node("new") for machine in machines.values())]
        used, unknown = {name for node in nodes for name in rows_for(node)}, []
        for row in prices.rows.values():
            if spelling(row.type) in used:
                continue
            if (preset := row.type.casefold()) in PRESETS:
                machine = load_machine(preset)
                is_named = spelling(type_of(machine.node("new"))) == spelling(preset)
                machines[preset] = structs.replace(
                    machine, labels={} if is_named else {INSTANCE_TYPE: row.type}
                )
            else:
                unknown.append(row.type)
        if unknown:
            warnings.append(
                f"{prices.label} prices {listed(list(dict.fromkeys(unknown)), 3)}, which the fleet "
                "lacks; to put such a type on offer, describe it with --type FILE"
            )
    label = ZONE if key in (None, HOSTNAME) else key or ZONE
    values = sorted({node.labels[label] for node in own if label in node.labels})
    for number, machine in enumerate(machines.values()):
        places = [{label: value} for value in values if label not in machine.labels] or [{}]
        for place in places:
            node = machine.node(" ".join(("type", str(number), *place.values())))
            yield structs.replace(node, labels=node.labels | place)


def _as_offered(draft: Draft, after: Fleet) -> Draft:
    """The draft, with each purchase as the other fleet offers it."""
    sources = {
        offering.source.node.name: offering for offering in after.offerings if offering.source.node
    }
    sources = after.offering_of | sources
    bought = {
        name: sources[offering.source.node.name]
        for name, offering in draft.bought.items()
        if offering.source.node and offering.source.node.name in sources
    }
    return replace(draft, bought=bought)
