"""From a dump to a snapshot: its objects are replayed into the scheduler's state, in order."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.core.model.booking import Booking, Grant, Placement
from gpuctl.core.model.inventory import FULL_COMPUTE, GPUCTL, Node
from gpuctl.core.model.request import Request, Role
from gpuctl.errors import InputError
from gpuctl.inputs.dump import BrokenPod, Dump
from gpuctl.inputs.inference import infer_grants
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.nodes import read_nodes, unseen_node, with_new_cards
from gpuctl.inputs.own_claims import OwnClaims
from gpuctl.inputs.requests import Requests, may_be_foreign
from gpuctl.inputs.sharing import add_sharing
from gpuctl.inputs.workloads import expand
from gpuctl.objects import names
from gpuctl.objects.dialects import Context, Held, Meaning, foreign_booking, unused_claims
from gpuctl.objects.dialects.dra import objects as dra
from gpuctl.objects.dialects.dra.cluster import SYSTEM, Cluster
from gpuctl.objects.dialects.dra.requests import is_for_cards
from gpuctl.objects.dialects.unknown import unknown_requests
from gpuctl.objects.gpupods import parse_gpupod
from gpuctl.objects.meta import epoch_s
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_record
from gpuctl.objects.resource_claims import extended_resources
from gpuctl.scheduling.pods import (
    INVALID_REQUEST,
    Assumed,
    PodState,
    Problem,
    Reading,
    read_pod,
)
from gpuctl.scheduling.rules import KINDS, Unknown
from gpuctl.text import counted, listed

_NAMED = 3


def build(
    dump: Dump, extra_nodes: Iterable[Node] = (), scale: Mapping[str, int] | None = None
) -> Snapshot:
    """The cluster that the dump describes, with these nodes added and these workloads resized."""
    extra_nodes = list(extra_nodes)
    expand(dump, scale or {}, extra_nodes)
    return _Builder(dump).build(extra_nodes)


def _created(pod: Pod) -> float:
    """A pod that has not been created yet comes after all that have."""
    created_s = epoch_s(pod.metadata.creation_timestamp)
    return float("inf") if created_s is None else created_s


class _Builder:
    """Adds to each pod's reading what a watch never needs: other systems, and what is left out."""

    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._snapshot = Snapshot()
        self._state, self._ledger = self._snapshot.state, self._snapshot.ledger
        self._state.epoch_s = time.time()
        self._context = Context(dump.custom, self._snapshot.warnings)
        self._requests = Requests(dump, self._context)
        self._notes: dict[str, list[str]] = defaultdict(list)  # a warning, and the pods it is about
        self._unseen: dict[str, list[Held]] = defaultdict(list)
        self._unrecorded: list[tuple[Request, Booking]] = []
        self._offered = {
            name
            for node in dump.nodes.values()
            for name in (*node.status.capacity, *node.status.allocatable)
        }

    def build(self, extra_nodes: Iterable[Node]) -> Snapshot:
        dump, snapshot = self._dump, self._snapshot
        self._add_objects()
        pods = self._context.pods = self._live_pods()
        for node in (*read_nodes(dump, self._context, self._recorded_cards(pods)), *extra_nodes):
            if self._ledger.node(node.name):
                raise InputError(f"the input already has a node {node.name}; rename that one")
            self._state.set_node(node)

        self._add_device_classes()
        if any(pod.spec.resource_claims for pod in pods):
            own = OwnClaims(self._context, self._ledger.nodes())
            pods = [own.admit(pod) if pod.spec.resource_claims else pod for pod in pods]
            dump.pods |= {pod.key: pod for pod in pods if pod.spec.resource_claims}
        bound = [pod for pod in pods if pod.spec.node_name]
        for pod in sorted(bound, key=lambda each: (_created(each), each.key)):
            self._add_bound(pod)
        for request, booking in self._unrecorded:  # after all records, which they must avoid
            self._infer(request, booking)
        priority = self._requests.priority
        waiting = [pod for pod in pods if not pod.spec.node_name]
        for pod in sorted(waiting, key=lambda p: (-priority(p), _created(p), dump.arrival[p.key])):
            self._add_waiting(pod)
        self._add_trace()
        self._add_unseen_nodes()
        self._add_gpupods()
        add_sharing(dump, snapshot)
        self._warn()
        return snapshot

    def _add_objects(self) -> None:
        for budget in self._dump.budgets.values():
            self._state.disruptions.set_budget(budget)
        for kind in KINDS:
            for raw in self._dump.others.get((kind.group, kind.kind), {}).values():
                try:
                    self._state.rules.set_object(kind.kind, raw)
                except InputError as error:
                    if not self._dump.leave_out(kind.kind, raw, str(error)):
                        raise

    def _add_device_classes(self) -> None:
        if self._dump.custom[dra.GROUP, "DeviceClass"]:
            cluster = self._context.once(SYSTEM, Cluster)
            self._state.device_resources = frozenset(
                resource
                for resource, name in cluster.resources.items()
                if is_for_cards(dra.Request(device_class_name=name), cluster) is False
            )

    def _live_pods(self) -> list[Pod]:
        pods, uids = [], set()
        for pod in self._dump.pods.values():
            if pod.terminal:
                continue
            if pod.uid in uids:
                self._notes["another pod has the same UID, so it is taken for a copy"].append(
                    pod.key
                )
                pod = replace(pod, metadata=replace(pod.metadata, uid=""))
            uids.add(pod.uid)
            pods.append(pod)
        return pods

    def _recorded_cards(self, pods: Iterable[Pod]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = defaultdict(list)
        described = self._dump.custom[names.GROUP, "GpuNode"]
        for pod in pods:
            if pod.spec.node_name not in described:
                with contextlib.suppress(InputError):
                    found[pod.spec.node_name] += [grant.uuid for grant in read_record(pod) or ()]
        return found

    def _read(self, pod: Pod) -> tuple[Reading, list[str]]:
        """The pod's reading, and its requests that may be for cards but are not understood."""
        meaning: Meaning | None = None

        def request_of(pod: Pod) -> Request:
            nonlocal meaning
            request, meaning = self._requests.interpret(pod)
            return request

        reading, is_foreign = read_pod(pod, request_of), may_be_foreign(pod)
        if reading.problem is not None:
            reading.uses_gpu = pod.mentions_gpu if isinstance(pod, BrokenPod) else _names_gpu(pod)
        if not is_foreign:
            return reading, []
        doubtful, others = unknown_requests(pod, meaning, self._offered)
        if reading.problem is not None:  # which says more than a warning would
            reading.uses_gpu |= bool(doubtful)
            return reading, []
        for what in doubtful:
            self._notes[f"gpuctl does not understand {what}"].append(pod.key)
        for what in others:
            self._notes[f"{what} is counted as a plain resource, not as cards"].append(pod.key)
        if not self._state.device_resources.isdisjoint(extended_resources(pod)):
            meaning = meaning or Meaning((), ())
            command = f"kubectl describe pod -n {pod.namespace} {pod.metadata.name}"
            meaning = replace(meaning, unknown=(*meaning.unknown, ("other devices", command)))
        if meaning:
            self._add_device_rules(pod, meaning)
        return reading, [] if reading.uses_gpu and not (meaning and meaning.unread) else doubtful

    def _add_device_rules(self, pod: Pod, meaning: Meaning) -> None:
        unknown = tuple(Unknown(*each) for each in meaning.unknown)
        if unknown or meaning.companions:
            self._state.rules.set_devices(pod.uid, unknown, meaning.companions)
        if meaning.companions and pod.uid != meaning.companions[0]:
            note = "it shares a DRA claim, whose devices are listed under the claim's first pod"
            self._notes[note].append(pod.key)
        if meaning.untranslated and not pod.spec.node_name:
            self._snapshot.untranslated.setdefault(meaning.untranslated, []).append(pod.uid)

    def _add_bound(self, pod: Pod) -> None:
        pod = self._state.rules.admit(pod)
        reading, doubtful = self._read(pod)
        request, booking, name = reading.request, reading.booking, pod.spec.node_name
        assert booking is not None
        if name in self._dump.nodes and self._ledger.node(name) is None:  # it is unreadable
            self._unseen.setdefault(name, [])
        held, problem = None, reading.record_problem
        if booking.grants or pod.names_gpuctl:
            held = Held(name, booking.grants)
        elif reading.uses_gpu:
            try:
                held = foreign_booking(pod, self._ledger.node(name), self._context)
            except InputError as error:
                problem = f"its booking is unreadable ({error}), so its cards are inferred"
            if held is None and request is not None and not doubtful:
                self._unrecorded.append((request, booking))
        if held and held.grants:
            reading.booking = replace(booking, grants=held.grants, unsettled=bool(doubtful))
            reading.problem = None
            if held.inferred:
                self._snapshot.outcomes[pod.uid].inferred = True
            if self._ledger.node(name) is None:
                self._unseen[name].append(held)
        elif doubtful or (reading.uses_gpu and request is None and held is None):
            reading.booking = replace(booking, unsettled=True)
            reading.uses_gpu, reading.request = True, None
        if problem:
            self._notes[problem].append(pod.key)
        self._state.set_pod(pod, reading)

    def _infer(self, request: Request, booking: Booking) -> None:
        shape, name = request.shape, booking.node
        node, grants = self._ledger.node(name), None
        if node is None:
            # Only a plain request for whole cards says how many cards there are.
            if all(ask.exclusive for ask in shape.asks):
                asks = [ask for ask in shape.asks if ask.role is not Role.INIT] or shape.asks[:1]
                blank = [
                    Grant(a.container, "", 0, FULL_COMPUTE) for a in asks for _ in range(a.count)
                ]
                taken = {grant.uuid for held in self._unseen[name] for grant in held.grants}
                grants = with_new_cards(blank, name, taken)
            self._unseen[name].append(Held(name, grants or ()))
        elif node.system != GPUCTL:
            grants = infer_grants(
                self._ledger.books(name), shape.asks_on(node.system) or shape.asks
            )
        self._snapshot.outcomes[booking.uid].inferred = True
        inferred = replace(booking, grants=grants or (), unsettled=not grants and bool(node))
        self._state.set_binding(booking.uid, inferred)

    def _add_waiting(self, pod: Pod) -> None:
        pod = self._state.rules.admit(pod)
        reading, doubtful = self._read(pod)
        if reading.request is not None and doubtful:
            reason = f"gpuctl does not understand {doubtful[0]}, so it cannot say if it fits"
            reading = Reading(problem=Problem("unsupported-request", reason), uses_gpu=True)
        elif reading.request is not None and pod.metadata.deletion_timestamp:
            reading.request, reading.problem = None, Problem("deleted", "it is being deleted")
        self._state.set_pod(pod, reading)
        if reading.request is not None and reading.request.shape.foreign:
            with contextlib.suppress(InputError):
                self._keep_promise(pod, reading.request)

    def _keep_promise(self, pod: Pod, request: Request) -> None:
        """Some systems book a pod before it is bound."""
        promise = foreign_booking(pod, None, self._context)
        node = promise and self._ledger.node(promise.node)
        if node and (held := foreign_booking(pod, node, self._context)):
            booking = Booking.of(request, Placement(node.name, held.grants))
            self._state.assume(Assumed(booking))

    def _add_trace(self) -> None:
        for number, row in enumerate(self._dump.trace.rows):
            uid = f"row {number}"  # a trace that was resampled repeats its names
            pod = PodState(uid, row.namespace, row.name, group=row.group, guest=row.guest)
            pod.user, pod.deadline_s = row.user, row.deadline_s or math.inf
            pod.preempts = not row.guest
            if row.shape is None:
                pod.problem = Problem(INVALID_REQUEST, row.problem)
            else:
                pod.request = Request(
                    uid=uid, namespace=row.namespace, name=row.name, shape=row.shape
                )
                pod.uses_gpu = row.shape.needs_gpu
            if row.created_s is not None:
                outcome = self._snapshot.outcomes[uid]
                outcome.created_s, outcome.lifetime_s = row.created_s, row.lifetime_s
                outcome.max_wait_s = row.max_wait_s
            self._state.add(pod)

    def _add_unseen_nodes(self) -> None:
        for name, bookings in sorted(self._unseen.items()):
            self._state.set_node(unseen_node(name, bookings))
            self._snapshot.unseen_nodes.add(name)

    def _add_gpupods(self) -> None:
        for raw in self._dump.custom[names.GROUP, "GpuPod"].values():
            try:
                gpupod = parse_gpupod(raw)
                self._snapshot.gpupods[gpupod.pod_uid] = gpupod
            except InputError as error:
                self._snapshot.warnings.append(str(error))

    def _warn(self) -> None:
        snapshot, warnings = self._snapshot, self._snapshot.warnings
        nodes, unseen = list(self._ledger.nodes()), snapshot.unseen_nodes
        warnings[:0] = self._dump.warnings
        absent = unseen - self._dump.nodes.keys()
        if absent or (not nodes and snapshot.state.pods):
            what = f"{counted(len(absent), 'node')} that pods run on" if absent else "any node"
            warnings.append(
                f"the input does not describe {what}, so card sizes and free cards are unknown; "
                "add `kubectl get nodes,gpunodes -o json` (without gpunodes if gpuctl is not "
                "installed), or try machines with --nodes 8xh100:2"
            )
        for node in nodes:
            books = self._ledger.books(node.name)
            if node.name in unseen:
                continue
            if any(not card.memory_mib for card in node.cards) and node.name in self._dump.nodes:
                self._notes["the input does not tell the size of the cards"].append(node.name)
            for uid in sorted(books.unsettled):
                note = "it may be using any card of its node, which therefore takes no GPU pods"
                self._notes[note].append(books.bookings[uid].key)
            for each in overbookings(books):
                warnings.append(
                    f"overbooked: card {each.uuid} of {node.name}: {each.problem} "
                    f"({', '.join(each.pods)})"
                )
        warnings += unused_claims(self._context)
        for name in sorted(self._requests.unknown_classes):
            warnings.append(
                f"PriorityClass {name} is not in the input, so it counts as 0; "
                "add `kubectl get priorityclasses -o json`"
            )
        for note, keys in sorted(self._notes.items()):
            warnings.append(f"{listed(sorted(keys), _NAMED)}: {note}")
        warnings[:] = dict.fromkeys(warnings)


def _names_gpu(pod: Pod) -> bool:
    return bool(pod.spec.resource_claims) or any(
        name.startswith(names.GPU_RESOURCE_PREFIXES)
        for _, container in pod.containers()
        for name in (*container.resources.limits, *container.resources.requests)
    )
