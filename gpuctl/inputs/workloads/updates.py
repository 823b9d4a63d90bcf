"""Whether a manifest differs from the pods that run, and what its update then needs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuctl.errors import InputError
from gpuctl.inputs.gpu_mentions import gpu_request_in
from gpuctl.inputs.kinds.base import Replicas
from gpuctl.objects import names, quantity
from gpuctl.objects.pods import Pod
from gpuctl.text import counted


class Change(NamedTuple):
    """One part of a workload, with its running pods."""

    part: Replicas
    template: Pod
    pods: list[Pod]
    old: list[Pod]
    """Those of them that differ from the template."""


class Step(NamedTuple):
    """The tightest moment of an update."""

    stopped: list[Pod]
    spare: list[Replicas]
    """Pods that it runs beyond the workload's size."""
    note: str


def tightest_step(changes: Sequence[Change]) -> Step:
    """The step of an update that needs most room, for parts that are updated together.

    That is its last step if the workload grows, and else its first. Each part is left with the
    count and the pods of its new version.
    """
    surge, stopped, spare = changes[0].part.surge, list[Pod](), list[Replicas]()
    if surge is None or not any(each.part.count for each in changes):
        for each in changes:
            stopped += each.old
            _forget(each, each.old)
        return Step(stopped, [], "they are shown replaced")
    if surge.spare is None:
        for each in changes:
            _forget(each, each.old or list(each.pods))
        return Step([], [], _note([each.part for each in changes], "is shown with both running"))
    spare = list(surge.spare())
    is_last = sum(each.part.count for each in changes) > sum(len(each.pods) for each in changes)
    is_last |= any(grows(each.template, each.old[0]) for each in changes if each.old)
    for position, each in enumerate(changes):
        kept = min(len(each.old), each.part.count)
        if is_last:
            kept = min(kept, spare[position].count if position < len(spare) else 0)
        stopped += sorted(each.old, key=lambda pod: not pod.spec.node_name)[kept:]
        each.part.count -= kept
        _forget(each, each.old)
    step = "last" if is_last else "first"
    return Step(stopped, spare, _note(spare, f"is shown at its {step} step"))


def _forget(change: Change, old: Sequence[Pod]) -> None:
    keys = {pod.key for pod in old}
    change.pods[:] = [pod for pod in change.pods if pod.key not in keys]


def _note(started: Sequence[Replicas], shown: str) -> str:
    number = sum(part.count for part in started)
    room = "cards" if any(gpu_request_in(part.template) for part in started) else "room"
    pods = "a pod" if number == 1 else counted(number, "pod")
    return f"its update needs spare {room}: it starts {pods} before it stops one, and {shown}"


def difference(template: Pod, pod: Pod) -> str | None:
    """The first thing that the template sets and the pod has otherwise.

    What admission adds to a pod is no difference: a sidecar, a default, a registry's mirror.
    """
    running = {container.name: container for _, container in pod.containers()}
    for _, container in template.containers():
        image, old = container.image, running.get(container.name)
        if old is None:
            return "containers"
        if image and old.image and _short(image) != _short(old.image):
            return "image"
    if changed := next(_changed_amounts(template, pod), None):
        return changed[0]
    for what, new, present in (
        ("nodeSelector", template.spec.node_selector, pod.spec.node_selector),
        ("annotations", _common(template, pod), pod.metadata.annotations),
    ):
        if not (new or {}).items() <= (present or {}).items():
            return what
    return None


def grows(template: Pod, pod: Pod) -> bool:
    """Whether the template asks for more of anything than the pod has."""
    return any(more for _, more in _changed_amounts(template, pod))


def _short(image: str) -> str:
    return image.partition("@")[0].rpartition("/")[2].removesuffix(":latest")


def _common(template: Pod, pod: Pod) -> dict[str, str]:
    """The template's annotations that the pod has too, and those that size its share."""
    keys = {*pod.metadata.annotations, names.MEMORY, names.COMPUTE}
    return {key: value for key, value in template.metadata.annotations.items() if key in keys}


def _changed_amounts(template: Pod, pod: Pod) -> Iterator[tuple[str, bool]]:
    """Each resource that differs, and whether the template has more of it."""
    running = {container.name: container for _, container in pod.containers()}
    translated = pod.names_gpuctl and not template.names_gpuctl
    for _, container in template.containers():
        if (old := running.get(container.name)) is None:
            continue
        amounts = old.resources.limits | old.resources.requests
        for name, value in (container.resources.limits | container.resources.requests).items():
            if not (translated and names.is_foreign_gpu(name)):
                with contextlib.suppress(InputError):  # the new pod is then reported as invalid
                    if gain := quantity.exact(value) - quantity.exact(amounts.get(name, 0)):
                        yield name, gain > 0


def within(written: Any, stored: Any, levels: int = 40) -> bool:
    """Whether the cluster's copy has all that a manifest sets, its defaults aside."""
    if not levels or written == stored or not (written or isinstance(written, int)):
        return True
    if isinstance(written, dict) and isinstance(stored, dict):
        return all(within(value, stored.get(key), levels - 1) for key, value in written.items())
    if isinstance(written, list) and isinstance(stored, list):
        pairs = zip(written, stored, strict=False)
        return len(written) == len(stored) and all(within(a, b, levels - 1) for a, b in pairs)
    with contextlib.suppress(InputError):
        return quantity.exact(str(written)) == quantity.exact(str(stored))
    return not written and not stored
