"""What admission does to a new pod. Each step edits it in place, and can be repeated. No I/O.

The pod has no nulls, and its fields are of the right types: `review` has seen to both.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from gpuctl.core.model.booking import peak
from gpuctl.core.model.inventory import Taint
from gpuctl.core.model.request import Ask
from gpuctl.errors import InputError
from gpuctl.objects import names, quantity, variables
from gpuctl.objects.asks import annotated_limits, keeps_apart
from gpuctl.objects.autoscalers import NO_SCALE_UP
from gpuctl.objects.dialects import instaslice
from gpuctl.objects.groups import KUEUE_MARKER, read_membership
from gpuctl.objects.installation import TRANSLATED_FROM, TRANSLATED_LABEL
from gpuctl.objects.meta import Json, typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_request
from gpuctl.server.webhook.translation import translate
from gpuctl.text import quoted

_WRITTEN_LATER = (
    names.ALLOCATION,
    names.RETRY,
    names.ROOM,
    names.GROUP_STATE,
    names.SCALE_UP,
    names.WAITING,
    *variables.PINS.values(),
)
_OWN_OR_NO_SCHEDULER = ("", "default-scheduler", names.SCHEDULER, names.CLAIMS_SCHEDULER)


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


def rewrite(pod: Json, models: set[str], default_mib: int | None = None) -> list[str]:
    """Replace another system's request with gpuctl's. Returns warnings for the pod's author."""
    translation = translate(typed(pod, Pod, "the pod"), models, default_mib)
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
        pod["spec"]["schedulingGates"] = [g for g in gates if g.get("name") != instaslice.GATE]
    return translation.warnings


def adopt_member(pod: Json) -> None:
    """Another scheduler would wait for a group's GPU members, which are no longer its own."""
    parsed = typed(pod, Pod, "the pod")
    if not parsed.names_gpuctl and not parsed.spec.node_name and not parsed.is_direct:
        with contextlib.suppress(InputError):  # its marker is not gpuctl's to refuse
            if (membership := read_membership(parsed)) and membership.marker != KUEUE_MARKER:
                pod["spec"]["schedulerName"] = names.SCHEDULER


def note_translation(pod: Json, written: Pod) -> None:
    """Keep on a translated pod what it asked for as `written`, which quotas go on counting."""
    asked = [(role, c.resources.limits | c.resources.requests) for role, c in written.containers()]
    amounts = {
        name: peak([(role, quantity.rounded_up(each.get(name, 0))) for role, each in asked])
        for name in sorted({n for _, each in asked for n in each if names.is_foreign_gpu(n)})
    }
    if amounts := {name: amount for name, amount in amounts.items() if amount}:
        _annotations(pod)[TRANSLATED_FROM] = msgspec.json.encode(amounts).decode()
        pod["metadata"].setdefault("labels", {})[TRANSLATED_LABEL] = "true"


def admit(
    pod: Json, slice_mib: Mapping[str, int], *, taints: Sequence[str] = (), runtime_class: str = ""
) -> list[str]:
    """Give a GPU pod all that it needs to get its cards. Raises `InputError` to refuse it.

    `slice_mib` has each MIG profile's least size, and `taints` are the keys to tolerate.
    """
    parsed = typed(pod, Pod, "the pod")
    scheduler = names.DIRECT_SCHEDULER if parsed.is_direct else names.SCHEDULER
    if names.GROUP_LABEL in parsed.metadata.labels:
        read_membership(parsed)
        # Another gang scheduler would wait for the GPU members, which are no longer its own.
        if not any(map(names.is_foreign_gpu, _limit_names(parsed))):
            pod["spec"]["schedulerName"] = scheduler
    if not parsed.names_gpuctl:
        return []
    asks = {ask.container: ask for ask in read_request(parsed, default_count=True).shape.asks}
    annotations = _annotations(pod)
    for key in [key for key in annotations if key.startswith(_WRITTEN_LATER)]:
        del annotations[key]  # a copy of a bound pod has them
    if not asks:
        return []
    _refuse_misplaced(parsed)
    keeps_apart(parsed)
    read_membership(parsed)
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
    if parsed.spec.scheduler_name not in (*_OWN_OR_NO_SCHEDULER, scheduler):
        warnings.append(f"schedulerName is changed from {parsed.spec.scheduler_name} to gpuctl")
    pod["spec"]["schedulerName"] = scheduler
    for key in dict.fromkeys(taints):
        if not _tolerates(parsed, key):
            toleration = {"key": key, "operator": "Exists", "effect": "NoSchedule"}
            pod["spec"].setdefault("tolerations", []).append(toleration)
    # The API server runs its own plugins again after a webhook's change, and so adds the class's
    # overhead and scheduling: https://kubernetes.io/docs/reference/access-authn-authz/extensible-admission-controllers/#reinvocation-policy
    if runtime_class and not pod["spec"].get("runtimeClassName"):
        pod["spec"]["runtimeClassName"] = runtime_class
    annotated = annotated_limits(parsed)
    for container in containers(pod):
        if ask := asks.get(container["name"]):
            _set_limits(container, annotated.get(ask.container, {}))
            written = container["resources"]["limits"]
            _set_limits(container, {n: v for n, v in _implied(ask, slice_mib) if n not in written})
            warnings += _guard_variables(container, annotations)
    return warnings


def hide_from_autoscaler(pod: Json) -> None:
    """A placeholder will ask for its node. The label is for bound pods, and a copy may have it."""
    annotations = _annotations(pod)
    annotations.update(NO_SCALE_UP | annotations)
    pod["metadata"].get("labels", {}).pop(names.TENANT, None)


def _limit_names(pod: Pod) -> Iterator[str]:
    return (name for _, each in pod.containers() for name in each.resources.limits)


def _refuse_misplaced(pod: Pod) -> None:
    """A key of gpuctl's that has no effect would leave the pod with other cards than meant."""
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    places = {"an annotation": (annotations, [names.GPU]), "a label": (labels, names.RESOURCES)}
    for place, (written, keys) in places.items():
        for key in keys:
            if key in written:
                raise InputError(
                    f"{key} is {quoted(written[key])} as {place}, where it has no effect; write it "
                    "under the container's resources.limits, in place of any other system's GPUs"
                )
    for key in names.CARD_ANNOTATIONS:
        if key in labels and key not in annotations:
            raise InputError(
                f"{key} is {quoted(labels[key])} as a label, where it has no effect; "
                "write it as an annotation"
            )


def _tolerates(pod: Pod, key: str) -> bool:
    """Whether it tolerates the taint whatever its value, which differs among clouds."""
    taint = Taint(key=key, value="", effect="NoSchedule")
    return any(each.operator == "Exists" and each.tolerates(taint) for each in pod.spec.tolerations)


def _implied(ask: Ask, slice_mib: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """The limits that an ask implies. A ResourceQuota counts only what is written."""
    yield names.GPU, str(ask.count)
    if ask.exclusive:
        yield names.COMPUTE, str(ask.compute * ask.count)
    if ask.mig is not None and ask.mig in slice_mib:
        yield names.MEMORY, f"{slice_mib[ask.mig] * ask.count}Mi"


def _pin(variable: str, container: str) -> Json:
    path = f"metadata.annotations['{variables.PINS[variable]}{container}']"
    return {"name": variable, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


def _guard_variables(container: Json, annotations: Json) -> list[str]:
    """Keep `env` and `envFrom` from overriding what the agent sets. See `objects.variables`."""
    name, env = container["name"], container.get("env") or []
    pins = [_pin(variable, name) for variable in variables.PINS]
    dropped = [
        each["name"] for each in env if each["name"] in variables.RESERVED and each not in pins
    ]
    env = [each for each in env if each["name"] not in variables.RESERVED]
    prefixes = [source.get("prefix", "") for source in container.get("envFrom") or ()]
    if any(variable.startswith(prefix) for prefix in prefixes for variable in variables.PINS):
        env = pins + env
        for variable, prefix in variables.PINS.items():
            annotations[prefix + name] = variables.PLACEHOLDERS[variable]
    if env or "env" in container:
        container["env"] = env
    return [f"{variable} is removed from container {name}: gpuctl sets it" for variable in dropped]
