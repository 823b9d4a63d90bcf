"""A pod's `gpuctl.io/` limits and annotations. Nothing is clamped, and nothing is read as zero."""

import difflib
import functools
import math
import re
from fractions import Fraction

from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.request import AUTO_PROFILE, Ask, CardFilter, Role
from gpuctl.core.policies import policy_names
from gpuctl.errors import InputError
from gpuctl.objects import names, quantity
from gpuctl.objects.pods import Container, Pod
from gpuctl.objects.quantity import MIB, Quantity
from gpuctl.objects.resource_claims import lacks_claim
from gpuctl.text import quoted

MAX_COUNT = 1024
_PROFILE = re.compile(r"([0-9]+c\.)?[0-9]+g\.[0-9]+gb([+-][a-z.,]+)?")
_SHARE = (names.MEMORY, names.COMPUTE)
_AUTHORED = (
    *_SHARE,
    *names.CARD_ANNOTATIONS,
    names.GUEST,
    names.GROUP_LABEL,
    names.GROUP_MIN,
    names.GROUP_WITHIN,
    names.GROUP_NEAR,
    names.GROUP_ROLE,
    names.ROLE_MIN,
    names.ROLE_SEGMENTS,
)


def read_asks(pod: Pod, *, default_count: bool = False) -> tuple[Ask, ...]:
    """One ask for each GPU container. `default_count` reads a missing `gpuctl.io/gpu` as 1."""
    asks, annotated = [], annotated_limits(pod)
    for role, container in pod.containers():
        try:
            if limits := (*_own_limits(container), *annotated.get(container.name, {}).items()):
                ask = _ask(container.name, role, limits, _profile(pod), default_count)
                asks += [ask] if ask else []
        except InputError as error:
            raise InputError(f"container {container.name}: {error}") from error
    if len(asks) > 1 and len({ask.container for ask in asks}) < len(asks):
        raise InputError("two GPU containers have the same name; give each its own")
    return tuple(asks)


def annotated_limits(pod: Pod) -> dict[str, dict[str, str]]:
    """By container, the limits that the annotations `gpuctl.io/memory` and `compute` stand for.

    They size each container whose only limit of gpuctl's is `gpuctl.io/gpu`. That suits operators
    that take any limit with "gpu" in its name for a count. Raises `InputError` for a new pod whose
    GPU containers all have other sizes. A pod that exists may have been annotated since.
    """
    annotations = pod.metadata.annotations
    if names.MEMORY not in annotations and names.COMPUTE not in annotations:
        return {}
    share = {name: annotations[name].strip() for name in _SHARE if name in annotations}
    sized, plain = [], {}
    for _, container in pod.containers():
        limits = container.resources.limits
        if not limits.keys().isdisjoint(_SHARE):
            sized.append(limits)
        elif str(limits.get(names.GPU, 0)) != "0":
            plain[container.name] = share
    if sized and not plain and not pod.metadata.resource_version:
        for name, value in share.items():
            amounts = {_amount(name, limits[name]) for limits in sized if name in limits}
            if _amount(name, value) not in amounts:
                raise InputError(
                    f"{name} is {quoted(value)} as an annotation, which sizes only a container "
                    f"whose one limit is {names.GPU}; write the whole share either as annotations "
                    "or under resources.limits"
                )
    return plain


def read_card_filter(pod: Pod) -> CardFilter:
    annotations = pod.metadata.annotations
    for key in annotations:
        if key.startswith(names.PREFIX) and key not in _AUTHORED and (meant := _near_miss(key)):
            raise InputError(f"there is no annotation {key}; write {meant}")
    if (limit := annotations.get(names.LIBRARY_LIMIT, "true")) not in ("true", "memory", "false"):
        fix = 'write "false" or "memory", or remove it'
        raise InputError(f"annotation {names.LIBRARY_LIMIT} is {quoted(limit)}; {fix}")
    models: tuple[str, ...] = ()
    if (listed := annotations.get(names.MODEL)) is not None:
        models = tuple(name.strip() for name in listed.split(",") if name.strip(" \t\n-_"))
        if not models:
            fix = 'list models, as in "A100,H100", or remove it'
            raise InputError(f"annotation {names.MODEL} is {quoted(listed)}; {fix}")
    return CardFilter(
        models=models,
        nvlink=_required(pod, names.NVLINK),
        hard_limit=_required(pod, names.HARD_LIMIT),
        no_claim=lacks_claim(pod),
    )


def read_policy(pod: Pod) -> str | None:
    name = pod.metadata.annotations.get(names.POLICY)
    if name is not None and name not in policy_names():
        known = ", ".join(policy_names())
        raise InputError(f"annotation {names.POLICY} is {quoted(name)}; use one of {known}")
    return name


def keeps_apart(pod: Pod) -> bool:
    """Whether the pod prefers cards that no other replica has. Its own policy overrides that."""
    annotations = pod.metadata.annotations
    value = annotations.get(names.REPLICAS_APART)
    if value not in (None, "true", "false"):
        fix = 'write "false" or remove it'
        raise InputError(f"annotation {names.REPLICAS_APART} is {quoted(value)}; {fix}")
    return value == "true" or (value is None and names.POLICY not in annotations)


def is_guest(pod: Pod) -> bool:
    """Whether the pod may run on cards that are kept for another. A label says so too."""
    metadata = pod.metadata
    value = metadata.annotations.get(names.GUEST, metadata.labels.get(names.GUEST))
    if value not in (None, "true", "false"):
        raise InputError(f'{names.GUEST} is {quoted(value)}; write "true" or remove it')
    return value == "true"


@functools.lru_cache(maxsize=256)
def _near_miss(key: str) -> str | None:
    """The annotation that a key is a misspelling of. An unknown key may be a later release's."""
    if key in (names.GROUP_STATE, names.SCALE_UP, names.CLAIMS, names.WAITING):
        return None
    known = [each.removeprefix(names.PREFIX) for each in _AUTHORED]
    close = difflib.get_close_matches(key.removeprefix(names.PREFIX).lower(), known, 1, 0.7)
    return names.PREFIX + close[0] if close else None


def _required(pod: Pod, key: str) -> bool:
    value = pod.metadata.annotations.get(key, "false")
    if value not in ("required", "true", "false"):
        raise InputError(f'annotation {key} is {quoted(value)}; write "required" or remove it')
    return value != "false"


def _profile(pod: Pod) -> str | None:
    profile = pod.metadata.annotations.get(names.MIG)
    if profile is not None and profile != AUTO_PROFILE and not _PROFILE.fullmatch(profile):
        fix = f"name one profile, such as 1g.10gb, or write {AUTO_PROFILE}"
        raise InputError(f"annotation {names.MIG} is {quoted(profile)}; {fix}")
    return profile


def _own_limits(container: Container) -> tuple[tuple[str, Quantity], ...]:
    limits, requests = container.resources.limits, container.resources.requests
    for name, value in requests.items():
        if not name.startswith(names.PREFIX) or limits.get(name) == value:
            continue
        if name not in limits or _amount(name, value) != _amount(name, limits[name]):
            raise InputError(f"{name} is requested as {value}; set the same amount under limits")
    return tuple(item for item in limits.items() if item[0].startswith(names.PREFIX))


def _amount(name: str, value: Quantity) -> Fraction:
    try:
        if name == names.MEMORY:
            return quantity.exact(value)
        if name in names.RESOURCES and 0 < (part := quantity.exact(value)) < 1:
            raise InputError(
                f"{quoted(value)} is not a whole number; for that part of a card, write "
                f"{names.COMPUTE}: {math.ceil(part * FULL_COMPUTE)}"
            )
        return Fraction(quantity.whole(value))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


@functools.lru_cache(maxsize=8192)
def _ask(
    container: str,
    role: Role,
    limits: tuple[tuple[str, Quantity], ...],
    profile: str | None,
    default_count: bool,
) -> Ask | None:
    written = dict(limits)
    for name in written:
        if name not in names.RESOURCES:
            raise InputError(f"there is no resource {name}; use {', '.join(names.RESOURCES)}")
    amounts = {name: _amount(name, value) for name, value in limits}
    if names.GPU not in amounts and not default_count:
        raise InputError(f"{next(iter(written))} needs a number of cards; add {names.GPU}: 1")
    count = int(amounts.get(names.GPU, 1))
    if count == 0:
        if any(amounts.values()):
            raise InputError(f"{names.GPU} is 0, but a share is asked for; write 1, or drop it")
        return None
    if count > MAX_COUNT:
        raise InputError(f"{names.GPU} is {count}, more than any node has; it counts cards")

    memory_mib = None
    if names.MEMORY in amounts:
        memory_mib = _memory_per_card(amounts[names.MEMORY], written[names.MEMORY], count)
    if names.COMPUTE in amounts:
        compute = _compute_per_card(int(amounts[names.COMPUTE]), count)
        if compute == 0 and memory_mib is None and profile is None:
            raise InputError(f"{names.COMPUTE} is 0, which alone books nothing; add {names.MEMORY}")
    else:
        compute = FULL_COMPUTE if memory_mib is None and profile is None else 0
    return Ask(
        container=container,
        role=role,
        count=count,
        memory_mib=memory_mib,
        memory_percent=compute,
        compute=compute,
        mig=profile,
    )


def _memory_per_card(total_bytes: Fraction, written: Quantity, count: int) -> int:
    if total_bytes < count * MIB:
        number = str(written).removesuffix("m")
        plain = number.replace(".", "", 1).isdigit() and float(number) > 0
        unit = "Gi" if plain and number == str(written) and float(number) < 256 else "Mi"
        example = f"{number}{unit}" if plain else "8Gi"
        raise InputError(
            f"{names.MEMORY} is {quoted(written)}, which is less than 1Mi per card; "
            f"it counts bytes, so write a unit, as in {example}"
        )
    return math.ceil(total_bytes / (count * MIB))


def _compute_per_card(total: int, count: int) -> int:
    if total > count * FULL_COMPUTE:
        raise InputError(
            f"{names.COMPUTE} is {total}, which is more than 100 per card; write 1 to "
            f"{count * FULL_COMPUTE}, or raise {names.GPU}"
        )
    if total % count:
        raise InputError(
            f"{names.COMPUTE} is {total}, which {count} cards cannot share evenly; "
            f"write a multiple of {count}, such as {-(-total // count) * count}"
        )
    return total // count
