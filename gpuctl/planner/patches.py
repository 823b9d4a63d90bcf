"""A strategic merge patch for each resized workload, for `kubectl patch` and Kustomize."""

import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from gpuctl.core.model.constraints import NOT_READY_KEYS, Toleration
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.planner.sizes import TEMPLATES, Size
from gpuctl.text import listed, quoted


def write_patches(
    sizes: Iterable[Size], dump: Dump, folder: str, warnings: list[str]
) -> dict[str, str]:
    """Returns each file's name, by workload."""
    written, by_hand = {}, []
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for size in sizes:
            if size.key[1] not in TEMPLATES or size.pods[0].key not in dump.pods:
                by_hand.append(size.name)
                continue
            name = (
                "_".join(re.sub(r"[^a-z0-9.-]", "-", part.lower()) for part in size.key) + ".yaml"
            )
            Path(folder, name).write_text(yaml.safe_dump(_patch(size, dump), sort_keys=False))
            written[size.name] = name
    except OSError as error:
        raise InputError(f"--patches {quoted(folder)}: {error.strerror}; name a folder") from error
    if by_hand:
        warnings.append(
            f"{listed(by_hand, 3)}: no patch was written, since `kubectl patch` cannot merge the "
            f"containers of such an object; set {names.MEMORY} in its manifest"
        )
    return written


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
    return {"apiVersion": TEMPLATES[kind], "kind": kind, "metadata": metadata, "spec": spec}


def _tolerations(size: Size) -> tuple[Toleration, ...]:
    request = size.pods[0].request
    return request.constraints.tolerations if request and request.constraints else ()
