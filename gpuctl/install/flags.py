"""The flags of `gpuctl manifests` that describe pods, read as strictly as the API server does."""

import copy
import re
from collections.abc import Iterable

from gpuctl.errors import InputError
from gpuctl.files.yaml_values import yaml_value
from gpuctl.install.options import RESOURCES, SUBDOMAIN
from gpuctl.objects.meta import Json
from gpuctl.objects.quantity import exact
from gpuctl.text import quoted

_WORD = "[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
LABEL_KEY, LABEL_VALUE = f"({SUBDOMAIN}/)?{_WORD}", f"({_WORD})?"
EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
AFFINITIES = ("nodeAffinity", "podAffinity", "podAntiAffinity")
AMOUNTS = ("cpu", "memory", "ephemeral-storage")


def _items(given: Iterable[str]) -> list[str]:
    """As kubectl's flags do, each may be repeated or hold a list."""
    return [item.strip() for each in given for item in each.split(",") if item.strip()]


def labels(flag: str, given: Iterable[str]) -> dict[str, str]:
    """Labels from ``KEY=VALUE``."""
    found: dict[str, str] = {}
    for item in _items(given):
        if not re.fullmatch(f"{LABEL_KEY}={LABEL_VALUE}", item):
            raise InputError(f"{flag} has {quoted(item)}; write a label as KEY=VALUE")
        key, _, value = item.partition("=")
        if found.setdefault(key, value) != value:
            raise InputError(f"{flag} gives {key} two values; keep one")
    return found


def annotations(given: Iterable[str]) -> dict[str, str]:
    """Annotations from ``KEY=VALUE``. A value may have commas, so each needs a flag of its own."""
    found: dict[str, str] = {}
    for item in given:
        key, equals, value = item.partition("=")
        if not (equals and re.fullmatch(LABEL_KEY, key)):
            raise InputError(f"--pod-annotation is {quoted(item)}; write KEY=VALUE")
        if found.setdefault(key, value) != value:
            raise InputError(f"--pod-annotation gives {key} two values; keep one")
    return found


def affinity(given: str) -> Json:
    """A pod's `affinity`, in YAML or JSON."""
    found = yaml_value(given.encode(), "--affinity") if given.strip() else {}
    if not isinstance(found, dict) or not all(
        key in AFFINITIES and isinstance(rules, dict) for key, rules in found.items()
    ):
        raise InputError(
            f"--affinity is {quoted(given)}; write YAML with any of {', '.join(AFFINITIES)}, "
            "as in a pod's spec"
        )
    return found


def tolerations(given: Iterable[str]) -> tuple[Json, ...]:
    """Tolerations of taints written as for `kubectl taint`. An omitted part matches anything."""
    form = f"(?P<key>{LABEL_KEY})(=(?P<value>{LABEL_VALUE}))?(:(?P<effect>{'|'.join(EFFECTS)}))?"
    found = []
    for item in _items(given):
        if (parts := re.fullmatch(form, item)) is None:
            raise InputError(
                f"--toleration has {quoted(item)}; write KEY[=VALUE][:EFFECT], "
                f"where EFFECT is one of {', '.join(EFFECTS)}"
            )
        operator = "Exists" if parts["value"] is None else "Equal"
        fields = {"key": parts["key"], "operator": operator} | parts.groupdict()
        found.append({name: value for name, value in fields.items() if value})
    return tuple(found)


def resources(given: Iterable[str]) -> dict[str, Json]:
    """The usual resources of each container, changed by such as ``serve.limits.memory=2Gi``."""
    form = rf"({'|'.join(RESOURCES)})\.(requests|limits)\.({'|'.join(AMOUNTS)})=(.*)"
    found = copy.deepcopy(RESOURCES)
    for item in _items(given):
        if (parts := re.fullmatch(form, item)) is None:
            raise InputError(
                f"--resources has {quoted(item)}; write such as serve.limits.memory=2Gi, for the "
                f"{', '.join(AMOUNTS)} of {', '.join(RESOURCES)}"
            )
        container, side, name, amount = parts.groups()
        try:
            exact(amount)
        except InputError as error:
            raise InputError(f"--resources {container}.{side}.{name}: {error}") from error
        found[container].setdefault(side, {})[name] = amount
    for container, sides in found.items():
        for name, limit in sides.get("limits", {}).items():
            if exact(request := sides["requests"].get(name, 0)) > exact(limit):
                raise InputError(
                    f"--resources {container}.limits.{name} is {limit}, less than its request of "
                    f"{request}; raise it, or lower {container}.requests.{name}"
                )
    return found
