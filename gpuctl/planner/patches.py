"""How each resized workload gets its size: by a patch, or in the object that controls it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml

from gpuctl.core.model.constraints import NOT_READY_KEYS, Toleration
from gpuctl.errors import InputError
from gpuctl.inputs.clusters import ClusterDump
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.workloads.owners import controller_of
from gpuctl.objects import names
from gpuctl.objects.meta import Json, Loose
from gpuctl.objects.pods import Pod
from gpuctl.planner.sizes import Size
from gpuctl.text import listed, quoted

_TEMPLATES = {
    **dict.fromkeys(("Deployment", "StatefulSet", "ReplicaSet"), "apps/v1"),
    **dict.fromkeys(("ReplicationController", "Pod"), "v1"),
    **dict.fromkeys(("Job", "CronJob"), "batch/v1"),
}
"""The kinds whose containers a strategic merge patch can change, with their API versions."""
_IMMUTABLE = ("Job", "Pod")
_OPERATORS = {
    "serving.kserve.io/inferenceservice": "InferenceService",
    "serving.knative.dev/service": "Knative Service",
    "notebook-name": "Notebook",
    "leaderworkerset.sigs.k8s.io/name": "LeaderWorkerSet",
}
"""Labels of pods whose workload an operator writes, and the kind that it writes it from."""
_DELIVERERS = {
    "argocd.argoproj.io/tracking-id": "Argo CD",
    "argocd.argoproj.io/instance": "Argo CD",
    "kustomize.toolkit.fluxcd.io/name": "Flux",
    "helm.toolkit.fluxcd.io/name": "Flux",
    "meta.helm.sh/release-name": "Helm",
}


@dataclass
class Patch:
    size: Size
    body: Json | None
    """A strategic merge patch. None where a controller would undo it, or the server refuse it."""
    set_in: str = ""
    """Where the size must be written, if `kubectl patch` would not last."""
    rolls: bool = True
    """Whether its controller then replaces the running pods."""
    file: str | None = None


def patch_for(size: Size, dump: Dump) -> Patch:
    (_, kind, name), pod = size.key, size.pods[0]
    workload = dump.workloads.get(size.key)
    if workload is None and isinstance(dump, ClusterDump):
        workload = dump.extras.controllers.get(size.key)
    workload = workload or Loose()
    if owner := controller_of(workload):
        return Patch(size, None, f"the {owner.kind} {owner.name}")
    if label := next((key for key in _OPERATORS if key in pod.labels), None):
        return Patch(size, None, f"the {_OPERATORS[label]} {pod.labels[label]}")
    exists = workload.metadata.stored or any(each.uid != each.key for each in size.pods)
    is_patchable = kind in _TEMPLATES and not (kind in _IMMUTABLE and exists)
    if not is_patchable or pod.key not in dump.pods or _asks_by_claim(dump.pods[pod.key], size):
        return Patch(size, None, f"the manifest of the {kind} {name}")
    marks = {**workload.metadata.labels, **workload.metadata.annotations}
    source = next(
        (f"the source that {by} applies" for k, by in _DELIVERERS.items() if k in marks), ""
    )
    if not exists and not pod.bound:
        source = f"the manifest of the {kind} {name}"
    strategy = workload.spec.get("updateStrategy")
    on_delete = isinstance(strategy, dict) and strategy.get("type") == "OnDelete"
    return Patch(
        size, _patch(size, dump), source, kind in ("Deployment", "StatefulSet") and not on_delete
    )


def _asks_by_claim(pod: Pod, size: Size) -> bool:
    """With limits beside that claim, its pods would be refused or get two cards."""
    resources = next(each for _, each in pod.containers() if each.name == size.container).resources
    has_limit = any(name.startswith(names.GPU_RESOURCE_PREFIXES) for name in resources.limits)
    return names.CLAIMS in pod.metadata.annotations or bool(resources.claims and not has_limit)


def file_name(text: str) -> str:
    return re.sub(r"[^a-z0-9.-]|^\.+", "-", text.lower())


def write_patches(patches: Iterable[Patch], folder: Path, warnings: list[str]) -> None:
    """Also sets each one's `file`."""
    by_hand = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for patch in patches:
            if patch.body is None:
                by_hand.append(f"{patch.size.name} (set it in {patch.set_in})")
            else:
                patch.file = "_".join(map(file_name, patch.size.key)) + ".yaml"
                (folder / patch.file).write_text(yaml.safe_dump(patch.body, sort_keys=False))
    except OSError as error:
        raise InputError(
            f"--patches {quoted(str(folder))}: {error.strerror}; name a folder"
        ) from error
    if by_hand:
        warnings.append(f"{listed(by_hand, 3)}: no patch was written, since none would last")


def _patch(size: Size, dump: Dump) -> Json:
    """Null deletes a key. A request must equal its limit, so it is deleted and then defaulted."""
    namespace, kind, name = size.key
    pod = dump.pods[size.pods[0].key]
    container = next(each for _, each in pod.containers() if each.name == size.container)
    request = size.pods[0].request
    plain = {name for name, _ in request.shape.host.other} if request else set()
    asked = (*container.resources.limits, *container.resources.requests)
    old: Json = {key: None for key in asked if "/" in key and key not in plain}
    new = {names.GPU: "1", names.MEMORY: f"{size.memory_mib}Mi"}
    new |= {names.COMPUTE: str(size.compute)} if size.compute else {}
    resources = {"limits": old | new}
    if any(key in old for key in container.resources.requests):
        resources["requests"] = old
    field = "containers" if container in pod.spec.containers else "initContainers"
    spec: Json = {
        "schedulerName": names.SCHEDULER,
        field: [{"name": size.container, "resources": resources}],
    }
    # Admission tolerates a taint named after a resource only for as long as the pod asks for it.
    if any(
        each.key in old and not each.key.startswith(names.PREFIX) for each in _tolerations(size)
    ):
        spec["tolerations"] = [
            {k: v for k in ("key", "operator", "value", "effect") if (v := getattr(each, k))}
            for each in _tolerations(size)
            if each.key not in NOT_READY_KEYS
        ]
    if kind != "Pod":
        spec = {"template": {"spec": spec}}
    if kind == "CronJob":
        spec = {"jobTemplate": {"spec": spec}}
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": _TEMPLATES[kind], "kind": kind, "metadata": metadata, "spec": spec}


def _tolerations(size: Size) -> tuple[Toleration, ...]:
    request = size.pods[0].request
    return request.constraints.tolerations if request and request.constraints else ()
