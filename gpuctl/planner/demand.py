"""What a plan must hold: the pods that run, those that wait, and those that may come."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.constraints import Constraints, Toleration
from gpuctl.core.model.request import Request
from gpuctl.core.policies import DEFAULT_POLICY
from gpuctl.inputs.clusters import AUTOSCALERS, ClusterDump
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.inputs.workloads.owners import Key, workload_of
from gpuctl.objects.meta import Json, Wire, typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.ties import workload_name
from gpuctl.planner import traces
from gpuctl.planner.options import PlanOptions
from gpuctl.report.holdings import owner_of
from gpuctl.scheduling.pinned import place_on
from gpuctl.scheduling.pods import PodState, Reading
from gpuctl.simulator import changes
from gpuctl.simulator.run import DryRun

_MOST_REPLICAS = 2000
_KEDA_MAXIMUM = 100
_KNATIVE_MAXIMUM = ("autoscaling.knative.dev/max-scale", "autoscaling.knative.dev/maxScale")


class Standby(NamedTuple):
    """Why a workload may need room that it does not take now."""

    code: str
    workload: str
    reason: str


@dataclass
class Demand:
    dump: Dump
    snapshot: Snapshot
    standby: dict[str, Standby] = field(default_factory=dict)
    """By the UID of a placeholder. It keeps room that the fleet has, and gets no new node."""
    copies: dict[str, str] = field(default_factory=dict)
    """For each placeholder that is a copy, the UID of the pod that it is like."""
    translates: bool = False
    """Whether a request for another system's GPU is taken to run on gpuctl's nodes too."""
    resized: set[str] = field(default_factory=set)
    ignored: list[str] = field(default_factory=list)
    """The waiting pods that `--no-waiting` leaves out."""
    other_moments: set[str] = field(default_factory=set)
    """The pods of a trace that do not run at its busiest moment."""
    adopting: set[str] = field(default_factory=set)
    """The nodes that gpuctl is taken to serve, and does not yet."""
    displaced: set[str] = field(default_factory=set)
    """Running pods that must move: off a node that is adopted, or onto one."""
    real_compute: dict[str, int] = field(default_factory=dict)
    """What each share asks for, where its request here has its measured use instead."""

    @classmethod
    def of_running(cls, dump: Dump, snapshot: Snapshot) -> "Demand":
        demand = cls(dump, snapshot)
        demand.ignore_waiting()
        return demand

    def ignore_waiting(self) -> None:
        for pod in self.snapshot.waiting():
            if pod.uid not in self.standby:
                self.ignored.append(pod.key)
                self.snapshot.state.remove_pod(pod.uid)


class _Target(Wire):
    name: str = ""
    kind: str = "Deployment"


class _Autoscaler(Wire):
    scale_target_ref: _Target | None = None
    max_replicas: int | None = None
    max_replica_count: int = _KEDA_MAXIMUM


def read_demand(dump: Dump, options: PlanOptions) -> Demand:
    maxima, given = _maxima(dump), set(dump.pods)
    at_zero = {
        key: most
        for key, most in maxima.items()
        if key in dump.workloads
        and dump.workloads[key].spec.get("replicas") == 0
        and workload_of(dump.workloads[key], dump.workloads) not in dump.workloads
        and not any(workload_of(pod, dump.workloads) == key for pod in dump.pods.values())
    }
    snapshot = snapshot_of(dump, scale={"/".join(key): most for key, most in at_zero.items()})
    if not (translates := bool(options.adopt or options.types)):
        snapshot.keep_untranslated()
    served = {node.name: node.system for node in snapshot.ledger.nodes()}
    changes.adopt(snapshot, options.adopt)
    if any(pod.belongs_to_node for pod in snapshot.waiting()):
        DryRun(snapshot, DEFAULT_POLICY).run(only=lambda pod: pod.belongs_to_node)
    demand = Demand(dump, snapshot)
    demand.translates = translates
    demand.adopting = {n.name for n in snapshot.ledger.nodes() if n.system != served[n.name]}
    _note_not_running(demand, given, at_zero)
    if options.waiting:
        demand.other_moments = traces.outside_the_peak(snapshot)
        _note_held_back(demand)
    else:
        demand.ignore_waiting()
    _note_autoscaled(demand, {key: most for key, most in maxima.items() if key not in at_zero})
    return demand


def _maxima(dump: Dump) -> dict[Key, int]:
    """The most replicas that each autoscaled workload may have."""
    found: dict[Key, int] = {}
    for kind in AUTOSCALERS if isinstance(dump, ClusterDump) else ():
        assert isinstance(dump, ClusterDump)
        for each in dump.extras.objects[kind]:
            spec = typed(each.spec, _Autoscaler, f"{kind} {each.metadata.name}")
            if target := spec.scale_target_ref:
                key = each.metadata.namespace or "default", target.kind, target.name
                found[key] = spec.max_replicas or spec.max_replica_count
    for pod in dump.pods.values():
        for mark in filter(None, map(pod.metadata.annotations.get, _KNATIVE_MAXIMUM)):
            if mark.isdecimal() and len(mark) < 9 and (owner := workload_of(pod, {})):
                found.setdefault(owner, int(mark))
    return {key: min(most, _MOST_REPLICAS) for key, most in found.items() if most > 0}


def _at_most(key: Key, most: int) -> Standby:
    return Standby("autoscaled", "/".join(key), f"its autoscaler may take it to {most:,} replicas")


def _note_not_running(demand: Demand, given: set[str], at_zero: dict[Key, int]) -> None:
    """Reading makes pods for a workload that has none, as if it ran now."""
    dump, snapshot = demand.dump, demand.snapshot
    for pod in snapshot.waiting():
        manifest = dump.pods.get(pod.key)
        key = workload_of(manifest, dump.workloads) if manifest and pod.key not in given else None
        if key is None or key not in dump.workloads:
            continue
        workload, name = dump.workloads[key], "/".join(key)
        if key in at_zero:
            demand.standby[pod.uid] = _at_most(key, at_zero[key])
        elif key[1] == "CronJob":
            demand.standby[pod.uid] = Standby("cron-job", name, "it runs only on its schedule")
        elif workload.metadata.stored and _is_suspended(workload.spec):
            demand.standby[pod.uid] = Standby("suspended", name, "it is suspended")
        else:
            continue
        if pod.group:  # a part of it would take no room, and so keep none
            _add_placeholder(demand, pod, demand.standby.pop(pod.uid), pod.request)
            snapshot.state.remove_pod(pod.uid)
    if demand.standby:
        snapshot.warnings[:] = [w for w in snapshot.warnings if "shown as if it ran now" not in w]


def _is_suspended(spec: Json) -> bool:
    policy = spec.get("runPolicy")
    return True in (spec.get("suspend"), isinstance(policy, dict) and policy.get("suspend"))


def _note_held_back(demand: Demand) -> None:
    """A pod that no node would help today may need one tomorrow."""
    state = demand.snapshot.state
    nodes = [node for node in state.ledger.nodes() if node.taints]
    tainted = [
        NodeState(n)
        for n in {
            (n.taints, len(n.cards), n.system, n.cards and n.cards[0].model): n for n in nodes
        }.values()
    ]
    empty = [NodeState(node) for node in state.ledger.nodes()] if tainted else []
    barred: dict[object, bool] = {}
    for pod in demand.snapshot.waiting():
        request, group = pod.request, state.groups.gathering(pod.uid)
        if request is None or pod.uid in demand.standby or pod.belongs_to_node:
            continue
        name, rules = owner_of(pod) or pod.key, request.constraints or Constraints()
        opened = replace(request, constraints=replace(rules, gates=()))
        tolerant = replace(
            opened, constraints=replace(rules, tolerations=(Toleration(operator="Exists"),))
        )
        if (kind := (request.shape, rules)) not in barred:
            fits = any(place_on(books, tolerant) for books in tainted)
            barred[kind] = fits and not any(place_on(books, opened) for books in empty)
        if rules.gates:
            why = Standby("gated", name, f"it waits behind the gate {rules.gates[0]}")
        elif state.rules.judge(pod.uid).refusal:
            why = Standby("refused", name, "a quota or a missing claim holds it back")
        elif group and group.workload() is None:
            why = Standby("group", name, "its group cannot start yet")
        elif barred[kind]:
            why, opened = (
                Standby("taint", name, "it lacks a toleration for the nodes that fit it"),
                tolerant,
            )
        else:
            continue
        _add_placeholder(demand, pod, why, opened)


def _note_autoscaled(demand: Demand, maxima: dict[Key, int]) -> None:
    replicas: dict[tuple[str, str], list[PodState]] = defaultdict(list)
    for pod in demand.snapshot.state.pods.values() if maxima else ():
        if pod.request and not pod.terminating and pod.uid not in demand.standby:
            replicas[pod.namespace, workload_name(pod.owner_name, pod.labels)].append(pod)
    for key, most in maxima.items():
        pods = replicas[key[0], key[2]]
        for _ in range(most - len(pods) if pods else 0):
            manifest = demand.dump.pods.get(pods[-1].key)
            _add_placeholder(demand, pods[-1], _at_most(key, most), pods[-1].request, manifest)


def _add_placeholder(
    demand: Demand,
    like: PodState,
    why: Standby,
    request: Request | None,
    manifest: Pod | None = None,
) -> None:
    """With a manifest, it also has the pod's rules about other pods."""
    assert request is not None
    state, uid = demand.snapshot.state, f"standby {len(demand.standby)} of {like.uid}"
    request = replace(request, uid=uid, name=uid)
    if manifest is None:
        pod = PodState(uid, like.namespace, uid, request, uses_gpu=like.uses_gpu)
        pod.labels, pod.owner_kind, pod.owner_name = like.labels, like.owner_kind, like.owner_name
        state.add(pod)
    else:
        metadata = replace(manifest.metadata, name=uid, uid=uid)
        twin = Pod(metadata, replace(manifest.spec, node_name="", volumes=()))
        state.set_pod(twin, Reading(request=request, uses_gpu=like.uses_gpu))
    demand.standby[uid], demand.copies[uid] = why, like.uid


def standby_counts(demand: Demand, kept: set[str]) -> Iterator[tuple[Standby, int, int]]:
    """Each workload, how many pods it may add, and for how many of them room is kept."""
    wanted = Counter(demand.standby.values())
    held = Counter(demand.standby[uid] for uid in kept)
    return ((why, wanted[why], held[why]) for why in sorted(wanted))
