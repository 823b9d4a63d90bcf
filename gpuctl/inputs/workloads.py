"""Deployments, StatefulSets, ReplicaSets and Jobs, as the pods that they would make."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.inputs.dump import BrokenPod, Dump
from gpuctl.objects.meta import Condition, Json, Loose, Metadata, Owner, Wire, typed
from gpuctl.objects.pods import Pod, PodStatus
from gpuctl.text import counted, quoted

MAX_REPLICAS = 100_000
"""Over all workloads."""

Key = tuple[str, str, str]
"""Namespace, kind and name."""

_KINDS = {"deploy": "deployment", "sts": "statefulset", "rs": "replicaset"}


class _Selector(Wire):
    match_labels: dict[str, str] = {}


class _Spec(Wire):
    template: Json = {}
    selector: _Selector | None = None
    replicas: int = 1
    parallelism: int = 1
    completions: int | None = None
    suspend: bool = False


class _Status(Wire):
    succeeded: int = 0
    conditions: tuple[Condition, ...] = ()


def controller_of(item: Pod | Loose) -> Owner | None:
    owners = item.metadata.owner_references
    return next((each for each in owners if each.controller), owners[0] if owners else None)


def workload_of(pod: Pod, workloads: Mapping[Key, Loose]) -> Key | None:
    """The topmost owner that can be told. A ReplicaSet's name shows its Deployment."""
    owner = controller_of(pod)
    if owner is None:
        return None
    key = (pod.namespace, owner.kind, owner.name)
    if owner.kind == "ReplicaSet":
        if key in workloads and (above := controller_of(workloads[key])):
            return pod.namespace, above.kind, above.name
        stem, _, suffix = owner.name.rpartition("-")
        deployment = (pod.namespace, "Deployment", stem)
        hashed = suffix == pod.metadata.labels.get("pod-template-hash")
        if hashed or (deployment in workloads and key not in workloads):
            return deployment
    return key


def expand(dump: Dump, scale: Mapping[str, int]) -> None:
    """Add the missing pods to the dump, and bring the named workloads to the given sizes."""
    if not dump.workloads and not scale:
        return
    members: dict[Key, list[Pod]] = defaultdict(list)
    ownerless: dict[str, list[Pod]] = defaultdict(list)
    for pod in dump.pods.values():
        if key := workload_of(pod, dump.workloads):
            members[key].append(pod)
        else:
            ownerless[pod.namespace].append(pod)
    tops = {key: each for key, each in dump.workloads.items() if not _is_managed(key, each, dump)}
    sizes = {_resolve(name, {*tops, *members}): size for name, size in scale.items()}

    made = 0
    for key in dict.fromkeys([*tops, *sizes]):
        pods, wanted, template = members[key], 0, None
        what = f"{key[1]} {key[0]}/{key[2]}"
        source = dump.sources.get((key[1], f"{key[0]}/{key[2]}"), "--scale")
        if key in tops:
            spec = typed(tops[key].spec, _Spec, f"{source}, {what}")
            wanted = _wanted(key[1], spec, typed(tops[key].status, _Status, f"{source}, {what}"))
            template = _template(spec, what)
            labels = spec.selector.match_labels.items() if spec.selector else None
            if labels and not pods:
                pods = [p for p in ownerless[key[0]] if labels <= p.metadata.labels.items()]
        live = [pod for pod in pods if not pod.terminal and not pod.metadata.deletion_timestamp]
        if key not in sizes and (live or (pods and key[1] == "Job")):
            if len(live) != wanted and key[1] != "Job":
                dump.warnings.append(
                    f"{what} asks for {counted(wanted, 'pod')}, and the input's {len(live)} are "
                    f"used; add --scale {key[0]}/{key[2]}={wanted} to change that"
                )
            continue
        wanted = sizes.get(key, wanted)
        made += max(wanted - len(live), 0)
        if wanted < 0 or made > MAX_REPLICAS:
            raise InputError(
                f"{source}: {what} asks for {wanted} pods; write a number from 0 that keeps all "
                f"workloads within the limit of {MAX_REPLICAS:,}"
            )
        # As a controller does it: pods that wait go first, then the youngest.
        live.sort(key=lambda p: (not p.spec.node_name, p.metadata.creation_timestamp or "", p.key))
        for pod in live[wanted:]:
            del dump.pods[pod.key]
        _add_pods(dump, key, template or _like((live or pods)[-1]), wanted - len(live))


def _is_managed(key: Key, workload: Loose, dump: Dump) -> bool:
    owner = controller_of(workload)
    return owner is not None and (key[0], owner.kind, owner.name) in dump.workloads


def _resolve(name: str, keys: set[Key]) -> Key:
    *qualifiers, last = name.split("/")

    def matches(key: Key) -> bool:
        kind = key[1].lower()
        return key[2] == last and all(
            word == key[0] or _KINDS.get(word, word.lower().partition(".")[0]) in (kind, f"{kind}s")
            for word in qualifiers
        )

    found = sorted(filter(matches, keys))
    if len(found) != 1:
        known = [f"{ns}/{kind.lower()}/{each}" for ns, kind, each in found or sorted(keys)]
        problem = "is ambiguous" if found else "names no workload in the input"
        fix = f"use one of {', '.join(known[:8])}" if known else "add its manifest to the input"
        raise InputError(f"--scale {quoted(name)} {problem}; {fix}")
    return found[0]


def _wanted(kind: str, spec: _Spec, status: _Status) -> int:
    if kind != "Job":
        return spec.replicas
    ended = any(c.type in ("Complete", "Failed") and c.status == "True" for c in status.conditions)
    if ended or spec.suspend:
        return 0
    if spec.completions is None:
        return spec.parallelism
    return min(spec.parallelism, max(spec.completions - status.succeeded, 0))


def _template(spec: _Spec, what: str) -> Pod:
    try:
        return typed(spec.template, Pod, f"{what}, template")
    except InputError as error:
        return BrokenPod(problem=str(error))


def _like(pod: Pod) -> Pod:
    return replace(pod, spec=replace(pod.spec, node_name=""), status=PodStatus())


def _add_pods(dump: Dump, key: Key, template: Pod, number: int) -> None:
    namespace, kind, stem = key
    # Another pod's booking must not travel with the template.
    annotations = {k: v for k, v in template.metadata.annotations.items() if "predicate" not in k}
    owners, ordinal = (Owner(kind=kind, name=stem, controller=True),), 0
    position = dump.arrival.setdefault(key, len(dump.arrival))
    for _ in range(number):
        while (taken := dump.pods.get(f"{namespace}/{stem}-{ordinal}")) and not taken.terminal:
            ordinal += 1
        metadata = Metadata(
            name=f"{stem}-{ordinal}",
            namespace=namespace,
            labels=template.metadata.labels,
            annotations=annotations,
            owner_references=owners,
        )
        pod = replace(template, metadata=metadata, status=PodStatus())
        dump.pods[pod.key], dump.arrival[pod.key] = pod, position
        ordinal += 1
