"""Adding the pods that a dump's workloads lack, and bringing workloads to other sizes."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.gpu_mentions import gpu_request_in
from gpuctl.inputs.kinds import BY_NAME, gangs
from gpuctl.inputs.kinds.base import Field, Replicas, Workload
from gpuctl.inputs.workloads import updates
from gpuctl.inputs.workloads.making import add_pods, template_like, template_of
from gpuctl.inputs.workloads.owners import Key, owner_key, workload_of
from gpuctl.objects.dialects.dra.objects import GROUP as DRA_GROUP
from gpuctl.objects.meta import Loose, Metadata
from gpuctl.objects.nodes import read_host
from gpuctl.objects.pods import Pod
from gpuctl.text import counted, listed, quoted

MAX_REPLICAS = 100_000
"""Over all workloads."""

_NAMED = 8
_ONE_GANG = ("CronJob", "Deployment", "StatefulSet", "RayCluster", "RayService")
"""With the kinds that end, those whose pods form one gang if they form any."""


def expand(dump: Dump, scale: Mapping[str, int], extra_nodes: Sequence[Node] = ()) -> None:
    """Change the dump's pods as the controllers would, and warn of demand that is not shown."""
    if dump.workloads or dump.unread or scale:
        _Expansion(dump, extra_nodes).run(scale)


class _Order(NamedTuple):
    """Pods that are to be made, in the order of `add_pods`' arguments."""

    part: Replicas
    template: Pod
    number: int
    peers: Sequence[Pod]


class _Expansion:
    def __init__(self, dump: Dump, extra_nodes: Sequence[Node]) -> None:
        self._dump, self._extra_nodes = dump, extra_nodes
        self._members: dict[Key, list[Pod]] = defaultdict(list)
        self._ownerless: dict[str, list[Pod]] = defaultdict(list)
        self._used: set[Key] = set()  # objects that a workload has looked up
        self._notes: dict[str, list[str]] = defaultdict(list)  # a warning, and its workloads
        self._orders: dict[Key, list[_Order]] = defaultdict(list)
        for pod in dump.pods.values():
            if key := workload_of(pod, dump.workloads):
                self._members[key].append(pod)
            else:
                self._ownerless[pod.namespace].append(pod)

    def run(self, scale: Mapping[str, int]) -> None:
        dump, workloads = self._dump, self._dump.workloads
        tops = [k for k, each in workloads.items() if workload_of(each, workloads) not in workloads]
        sizes = {_resolve(name, {*tops, *self._members}): size for name, size in scale.items()}
        for key in dict.fromkeys([*tops, *sizes]):
            if key in sizes and key[1] in BY_NAME and not BY_NAME[key[1]].scales:
                raise InputError(f"--scale: {_named(key)} has no number of replicas; leave it out")
            if key in workloads:
                with self._apart(key, key in sizes):
                    self._expand(key, sizes.get(key))
            else:
                pods = self._members[key]
                like = template_like((_live(pods) or pods)[-1])
                self._resize(key, Replicas(key[2], sizes[key], {}), _live(pods), like)
        self._make_pods(sizes.keys())
        dump.warnings += [
            f"{listed(names, _NAMED)}: it {note}" for note, names in self._notes.items()
        ]
        self._warn_of_unread()

    @contextlib.contextmanager
    def _apart(self, key: Key, is_scaled: bool) -> Iterator[None]:
        """Keep a cluster's unreadable workload from stopping the others."""
        try:
            yield
        except InputError as error:
            if is_scaled or not self._dump.workloads[key].metadata.stored:
                raise
            self._orders.pop(key, None)
            problem = str(error).removeprefix(self._source(key)).lstrip(",: ")
            self._note(key, f"cannot be read, so only its pods in the input count ({problem})")

    def _make_pods(self, scaled: Container[Key]) -> None:
        """Carry out the orders. Past the limit, a cluster's largest workloads give way."""
        numbers = {key: sum(each.number for each in own) for key, own in self._orders.items()}
        total = sum(numbers.values())
        workloads = self._dump.workloads
        stored = {k for k in numbers if k not in scaled and workloads[k].metadata.stored}
        for key in sorted(numbers, key=lambda each: (each not in stored, -numbers[each])):
            if total > MAX_REPLICAS:
                total -= numbers[key]
                with self._apart(key, key in scaled):
                    raise self._too_many(key)
        for key, orders in list(self._orders.items()):
            with self._apart(key, key in scaled):
                for order in orders:
                    add_pods(self._dump, key, *order)

    def _expand(self, key: Key, size: int | None) -> None:
        item, kind = self._dump.workloads[key], BY_NAME[key[1]]
        workload, pods = self._workload(key, size, item), self._members[key]
        selected = workload.spec["selector"]["matchLabels"].labels().items()
        if selected and not pods:
            pods = [p for p in self._ownerless[key[0]] if selected <= p.metadata.labels.items()]
        live, is_stored = _live(pods), item.metadata.stored
        has_run = pods and not live and workload.spec["suspend"].value is not True
        if size is None and kind.ends and (workload.finished or has_run):
            return
        if live and is_stored and kind.kind == "DaemonSet":  # its controller has seen the nodes
            workload.nodes = lambda: self._extra_nodes
        workload.pod_labels = {name for pod in live for name in pod.metadata.labels}
        parts = self._parts(key, kind.pods(workload))
        if kind.ends or kind.kind in _ONE_GANG:
            gangs.declare(workload, parts, workload.gang, workload.name)
        owned, strangers = _match(parts, live)
        changed = bool(live) and not is_stored and self._update(key, parts, owned)
        is_daemon = kind.kind == "DaemonSet"
        if live and size is None and not changed and not is_daemon:
            self._compare_sizes(key, parts, len(live), is_stored)
            return
        for name, spec in workload.claim_templates.items():
            template = Loose(Metadata(name=name, namespace=key[0]), {"spec": spec})
            self._dump.custom[DRA_GROUP, "ResourceClaimTemplate"][f"{key[0]}/{name}"] = template
        with_gpus = [part for part in parts if gpu_request_in(part.template)]
        if workload.idle and not live and size is None:
            if not with_gpus and not workload.notes:
                return
            self._note(key, f"{workload.idle}, and its pods are shown as if it ran now")
        if not is_daemon:  # a pod of no part may be a helper, such as a RayJob's submitter
            self._remove(pod for pod in strangers if _has_gpus(pod) or size == 0)
        # The pods that run bear their controller's marks, so new ones would wait for them in vain.
        begun = {p.gang.name for p, own in zip(parts, owned, strict=True) if own and p.gang}
        for part, present in zip(parts, owned, strict=True):
            if part.gang and part.gang.size is None and part.gang.name in begun:
                part.gang = None
            self._resize(key, part, present, template_of(part, _named(key)))
        if size is None and not live and not item.metadata.owner_references:
            if with_gpus and not all(part.count for part in with_gpus):
                self._note(key, "has pods with GPUs at 0 replicas, which are not shown")
            elif not (with_gpus or workload.notes) and (resource := gpu_request_in(item.spec)):
                self._note(key, f"mentions {resource}, but makes no pod that asks for it")
        for note in dict.fromkeys(workload.notes):
            self._note(key, note)

    def _compare_sizes(self, key: Key, parts: list[Replicas], live: int, is_stored: bool) -> None:
        """Warn if the input has another number of pods, unless it is a cluster's job or service."""
        wanted, kind = sum(part.count for part in parts), BY_NAME[key[1]]
        if live != wanted and not (is_stored and (kind.ends or kind.label)):
            size = wanted if len(parts) == 1 else "N"
            fix = f"; add --scale {key[0]}/{key[2]}={size} to change that" if kind.scales else ""
            self._note(
                key, f"asks for {counted(wanted, 'pod')}, and the input's {live} are used{fix}"
            )

    def _workload(self, key: Key, size: int | None, item: Loose) -> Workload:
        place = f"{self._source(key)}, {_named(key)}"

        def look_up(kind: str, name: str) -> Field:
            dump = self._dump
            found = next(
                (k for k in ((key[0], kind, name), ("", kind, name)) if k in dump.referred),
                (key[0], kind, name),
            )
            if (referred := dump.referred.get(found) or dump.workloads.get(found)) is None:
                return Field(None, place)
            self._used.add(found)
            body = {"metadata": {"annotations": referred.metadata.annotations}}
            return Field(
                body | {"spec": referred.spec, "status": referred.status},
                f"{place}, in {kind} {name}, at ",
            )

        spec, status = Field(item.spec, f"{place}: spec"), Field(item.status, f"{place}: status")
        return Workload(key[1], item.metadata, spec, status, size, look_up, lambda: self._nodes)

    @functools.cached_property
    def _nodes(self) -> list[Node]:
        nodes = []
        for raw in self._dump.nodes.values():
            with contextlib.suppress(InputError):  # reading the nodes reports it, with its file
                nodes.append(read_host(raw))
        return [*nodes, *self._extra_nodes]

    def _parts(self, key: Key, made: Iterable[Replicas]) -> list[Replicas]:
        """The parts as a list, up to the limit, since a kind may yield without end."""
        parts: list[Replicas] = []
        for part in made:
            parts.append(part)
            if len(parts) > MAX_REPLICAS:
                raise self._too_many(key)
        return parts

    def _update(self, key: Key, parts: list[Replicas], owned: list[list[Pod]]) -> bool:
        """Bring the pods to the tightest step of applying a manifest. False if it changes none."""
        edited, reason = self._edited(key, parts), ""
        together: dict[object, list[updates.Change]] = defaultdict(list)
        for position, (part, pods) in enumerate(zip(parts, owned, strict=True)):
            template, old = template_of(part, _named(key)), []
            for pod in pods:
                if found := updates.difference(template, pod) or edited.get(position):
                    reason = reason or found
                    old.append(pod)
            together[part.surge or position].append(updates.Change(part, template, pods, old))
        for changes in together.values():
            if any(each.old for each in changes):
                step = updates.tightest_step(changes)
                self._remove(step.stopped)
                for part in step.spare:
                    order = _Order(part, template_of(part, _named(key)), part.count, ())
                    self._orders[key].append(order)
                self._note(key, f"differs from its running pods in its {reason}; {step.note}")
        if reason and any(owned):  # the new pods join gangs of which some members run on
            for part in parts:
                part.gang = None
        return bool(reason)

    def _edited(self, key: Key, parts: list[Replicas]) -> dict[int, str]:
        """By position, the parts that differ from those of the cluster's copy, if there is one."""
        if (stored := self._dump.replaced.get(key)) is None:
            return {}
        try:
            before = self._parts(key, BY_NAME[key[1]].pods(self._workload(key, None, stored)))
        except InputError:  # the manifest may well be its correction
            return {}
        by_role = {(each.node, *each.role.items()): each for each in before}
        return {
            position: "template"
            for position, part in enumerate(parts)
            if (old := by_role.get((part.node, *part.role.items())))
            and not updates.within([part.template, part.settings], [old.template, old.settings])
        }

    def _resize(self, key: Key, part: Replicas, live: list[Pod], template: Pod) -> None:
        missing = max(part.count - len(live), 0)
        # As the controllers do it: pods that wait go first, then the youngest; or by ordinal.
        live.sort(key=lambda p: (not p.spec.node_name, p.metadata.creation_timestamp or "", p.key))
        if part.ordinal_labels or key[1] == "StatefulSet":
            live.sort(key=lambda pod: (len(pod.key), pod.key))
        self._remove(live[part.count :])
        self._orders[key].append(_Order(part, template, missing, live))

    def _remove(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            self._dump.pods.pop(pod.key, None)

    def _warn_of_unread(self) -> None:
        """Name each object that asks for GPUs, unless pods in the input stand for it."""
        dump = self._dump
        if not dump.unread:
            return
        owners = {owner_key(each) for each in (*dump.pods.values(), *dump.workloads.values())}
        shown = {*owners, *self._used, *dump.workloads} - {None}
        found: dict[str, list[str]] = defaultdict(list)
        for key, (item, note) in dump.unread.items():
            if key not in shown and workload_of(item, dump.workloads) not in shown:
                found[note].append(_named(key))
        dump.warnings += [f"{listed(names, None)}: {note}" for note, names in found.items()]

    def _note(self, key: Key, note: str) -> None:
        if _named(key) not in self._notes[note][-1:]:
            self._notes[note].append(_named(key))

    def _source(self, key: Key) -> str:
        return self._dump.sources.get((key[1], f"{key[0]}/{key[2]}"), "--scale")

    def _too_many(self, key: Key) -> InputError:
        return InputError(
            f"{self._source(key)}: {_named(key)} asks for too many pods; keep all workloads "
            f"within the limit of {MAX_REPLICAS:,}"
        )


def _named(key: Key) -> str:
    return f"{key[1]} {key[0]}/{key[2]}" if key[0] else f"{key[1]} {key[2]}"


def _live(pods: Iterable[Pod]) -> list[Pod]:
    return [pod for pod in pods if not pod.terminal and not pod.metadata.deletion_timestamp]


def _has_gpus(pod: Pod) -> bool:
    return any(gpu_request_in(each.resources.limits) for _, each in pod.containers())


def _match(parts: Sequence[Replicas], pods: Iterable[Pod]) -> tuple[list[list[Pod]], list[Pod]]:
    """The pods of each part, by its role or its node, and those of none."""
    owned: list[list[Pod]] = [[] for _ in parts]
    by_role: dict[tuple[str, ...], dict[tuple[str | None, ...], list[Pod]]] = defaultdict(dict)
    for part, own in zip(parts, owned, strict=True):
        by_role[tuple(part.role)][part.node, *part.role.values()] = own
    by_node, strangers = any(part.node for part in parts), list[Pod]()
    roles = sorted(by_role, key=len, reverse=True)
    for pod in pods:
        node, labels = _node_of(pod) if by_node else "", pod.metadata.labels
        found = (by_role[keys].get((node, *map(labels.get, keys))) for keys in roles)
        next((own for own in found if own is not None), strangers).append(pod)
    return owned, strangers


def _node_of(pod: Pod) -> str:
    """The node of a DaemonSet's pod, which names it in its affinity until it is bound."""
    required = pod.spec.affinity.node_affinity.required if pod.spec.affinity else None
    terms = required.node_selector_terms if required else ()
    named = (name for term in terms for each in term.match_fields for name in each.values)
    return pod.spec.node_name or next(named, "")


def _resolve(name: str, keys: set[Key]) -> Key:
    """The workload that ``[NAMESPACE/][KIND/]NAME`` means."""
    *qualifiers, last = name.split("/")

    def matches(key: Key) -> bool:
        row, kind = BY_NAME.get(key[1]), key[1].lower()
        spellings = (kind, f"{kind}s", *(row.aliases if row else ()))
        return key[2] == last and all(
            word == key[0] or word.lower().partition(".")[0] in spellings for word in qualifiers
        )

    found = sorted(filter(matches, keys))
    if len(found) != 1:
        known = [f"{ns}/{kind.lower()}/{each}" for ns, kind, each in found or sorted(keys)]
        problem = "is ambiguous" if found else "names no workload in the input"
        fix = f"use one of {', '.join(known[:8])}" if known else "add its manifest to the input"
        raise InputError(f"--scale {quoted(name)} {problem}; {fix}")
    return found[0]
