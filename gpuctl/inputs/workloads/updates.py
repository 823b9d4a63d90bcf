"""Whether a manifest differs from the pods that run, as far as a pod shows it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpuctl.errors import InputError
from gpuctl.objects import names, quantity
from gpuctl.objects.pods import Pod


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
    return {k: v for k, v in template.metadata.annotations.items() if k in pod.metadata.annotations}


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
