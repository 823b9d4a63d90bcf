"""What admission does to a new pod. Each step edits it in place, and can be repeated. No I/O."""

from collections.abc import Iterator, Mapping

from gpuctl.core.model.request import Ask
from gpuctl.errors import InputError
from gpuctl.objects import names, variables
from gpuctl.objects.dialects import instaslice
from gpuctl.objects.meta import Json, typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_request
from gpuctl.server.webhook.translation import translate
from gpuctl.text import quoted

_WRITTEN_LATER = (names.ALLOCATION, names.RETRY, *variables.PINS.values())


def containers(pod: Json) -> Iterator[Json]:
    yield from (*(pod["spec"].get("initContainers") or ()), *(pod["spec"].get("containers") or ()))


def _annotations(pod: Json) -> Json:
    metadata = pod.setdefault("metadata", {})
    annotations: Json = metadata.get("annotations") or {}
    metadata["annotations"] = annotations
    return annotations


def _set_limits(container: Json, limits: Mapping[str, str]) -> None:
    for field in ("limits", "requests") if limits else ():
        container.setdefault("resources", {}).setdefault(field, {}).update(limits)


def rewrite(pod: Json, models: set[str]) -> list[str]:
    """Replace another system's request with gpuctl's. Returns warnings for the pod's author."""
    translation = translate(typed(pod, Pod, "the pod"), models)
    if translation is None:
        return []
    for container in containers(pod):
        for field in ("limits", "requests"):
            amounts = container.get("resources", {}).get(field) or {}
            for name in [name for name in amounts if names.is_foreign_gpu(name)]:
                del amounts[name]
        _set_limits(container, translation.limits.get(container["name"], {}))
    annotations = _annotations(pod)
    for key in [key for key in annotations if key.startswith("alibabacloud.com/gpu-")]:
        del annotations[key]
    annotations.update(translation.annotations | annotations)
    if gates := pod["spec"].get("schedulingGates"):
        pod["spec"]["schedulingGates"] = [g for g in gates if g["name"] != instaslice.GATE]
    return translation.warnings


def admit(pod: Json, slice_mib: Mapping[str, int]) -> list[str]:
    """`slice_mib` has each MIG profile's least size. Raises `InputError` to refuse the pod."""
    parsed = typed(pod, Pod, "the pod")
    if not parsed.names_gpuctl:
        return []
    asks = {ask.container: ask for ask in read_request(parsed, default_count=True).shape.asks}
    if not asks:
        return []
    if parsed.spec.node_name:
        raise InputError(
            "nodeName skips the scheduler, which chooses the cards; write "
            f"nodeSelector: {{kubernetes.io/hostname: {parsed.spec.node_name}}} instead"
        )
    for _, each in parsed.containers():
        for name, value in each.resources.limits.items():
            if names.is_foreign_gpu(name) and str(value) != "0":
                raise InputError(f"it asks for GPUs through both gpuctl and {name}; keep one")
    warnings = []
    if parsed.spec.scheduler_name not in ("", "default-scheduler", names.SCHEDULER):
        warnings.append(f"schedulerName is changed from {parsed.spec.scheduler_name} to gpuctl")
    pod["spec"]["schedulerName"] = names.SCHEDULER
    annotations = _annotations(pod)
    for key in [key for key in annotations if key.startswith(_WRITTEN_LATER)]:
        del annotations[key]
    for container in containers(pod):
        if ask := asks.get(container["name"]):
            written = container["resources"]["limits"]
            _set_limits(container, {n: v for n, v in _implied(ask, slice_mib) if n not in written})
            warnings += _guard_variables(container, ask, annotations)
    return warnings


def _implied(ask: Ask, slice_mib: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """A ResourceQuota counts only what is written."""
    yield names.GPU, str(ask.count)
    if ask.exclusive:
        yield names.COMPUTE, str(ask.compute * ask.count)
    if ask.mig is not None and ask.mig in slice_mib:
        yield names.MEMORY, f"{slice_mib[ask.mig] * ask.count}Mi"


def _pin(variable: str, container: str) -> Json:
    path = f"metadata.annotations['{variables.PINS[variable]}{container}']"
    return {"name": variable, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


def _guard_variables(container: Json, ask: Ask, annotations: Json) -> list[str]:
    name, env = container["name"], container.get("env") or []
    pins = [_pin(variable, name) for variable in variables.PINS]
    dropped = [
        each["name"] for each in env if each["name"] in variables.RESERVED and each not in pins
    ]
    env = [each for each in env if each["name"] not in variables.RESERVED]
    prefixes = [source.get("prefix", "") for source in container.get("envFrom") or ()]
    if any(variable.startswith(prefix) for prefix in prefixes for variable in variables.PINS):
        if ask.mig is not None:
            raise InputError(
                f"container {name}: envFrom could override {variables.DEVICES}, and a slice's "
                "UUID is not known in time to prevent it; give envFrom a prefix, or use env"
            )
        env = pins + env
        for variable, prefix in variables.PINS.items():
            annotations[prefix + name] = variables.PLACEHOLDERS[variable]
    if env or "env" in container:
        container["env"] = env
    return [f"{variable} is removed from container {name}: gpuctl sets it" for variable in dropped]


def hide(pod: Json) -> list[str]:
    """CUDA images set the variable to `all`, which would show them every card of the node."""
    for container in containers(pod):
        limits = container.get("resources", {}).get("limits") or {}
        asked = any(
            n.startswith(names.GPU_RESOURCE_PREFIXES) and str(limits[n]) != "0" for n in limits
        )
        if asked or container.get("resources", {}).get("claims"):
            continue
        env = container.get("env") or []
        own = [each for each in env if each["name"] == variables.DEVICES]
        for each in own:
            if "valueFrom" in each or each.get("value", "") not in (
                "",
                "none",
                variables.NO_DEVICES,
            ):
                raise InputError(
                    f"container {container['name']} sets {variables.DEVICES} to "
                    f"{quoted(each.get('value', 'a reference'))} but asks for no GPU; "
                    f"remove it, or add {names.GPU}: 1"
                )
        if not own:
            container["env"] = [*env, {"name": variables.DEVICES, "value": variables.NO_DEVICES}]
    return []
