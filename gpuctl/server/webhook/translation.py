"""A pod written for another GPU system, in gpuctl's words. Amounts per card become totals."""

import contextlib
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.request import Ask, CardFilter
from gpuctl.errors import InputError
from gpuctl.objects import names, quantity
from gpuctl.objects.dialects import Context, gpushare, nvidia, translatable_meaning
from gpuctl.objects.meta import Metadata
from gpuctl.objects.pods import Pod
from gpuctl.text import quoted

DEFAULT_MEMORY = f"{names.PREFIX}default-memory"
"""On a Namespace: the GPU memory of a translated request that states none."""


class Translation(Struct):
    """What to write on the pod, and what to tell its author."""

    limits: dict[str, dict[str, str]] = {}
    """By container."""
    annotations: dict[str, str] = {}
    warnings: list[str] = []


def default_memory_mib(namespace: Metadata) -> int | None:
    """The size that a namespace gives to requests that state none, by annotation or by label."""
    written = (namespace.labels | namespace.annotations).get(DEFAULT_MEMORY)
    if written is None:
        return None
    with contextlib.suppress(InputError):
        if (size_bytes := quantity.rounded_up(written)) >= quantity.MIB:
            return -(-size_bytes // quantity.MIB)
    raise InputError(
        f"{DEFAULT_MEMORY} of namespace {namespace.name} is {quoted(written)}; "
        "write a size with its unit, such as 4Gi"
    )


def translate(
    pod: Pod, models: Collection[str], default_mib: int | None = None
) -> Translation | None:
    """The pod's request in gpuctl's words, or None if it asks for no other system's GPUs.

    `models` are those in the cluster, and `default_mib` is the size of a request that has none.
    """
    context = Context()
    meaning = translatable_meaning(pod, context)
    if meaning is None:
        return None
    if pod.names_gpuctl:
        raise InputError("it asks for GPUs through gpuctl and another system; keep one")
    result, asks = Translation(), meaning.asks
    if shares := gpushare.units_by_container(pod):  # one ask stands for the whole pod there
        unit_mib = gpushare.unit_of_request(sum(shares.values()), context)
        asks = tuple(
            replace(asks[0], container=c, memory_mib=n * unit_mib) for c, n in shares.items()
        )
    profiles = {ask.mig for ask in asks}
    if len(profiles) > 1:
        raise InputError(f"{names.MIG} is one profile for a whole pod; split this one into several")
    for ask in asks:
        if default_mib and _has_no_size(pod, ask):
            ask = replace(ask, memory_mib=default_mib, compute=ask.compute % FULL_COMPUTE)
            result.warnings.append(
                f"{ask.container} shares a card and may use {default_mib}Mi of it, which is its "
                f"namespace's {DEFAULT_MEMORY}"
            )
        result.limits[ask.container] = _limits(ask, result.warnings)
    wanted = {
        names.MIG: profiles.pop(),
        names.MODEL: ",".join(_models(meaning.cards, models)),
        names.POLICY: meaning.policy,
    }
    result.annotations = {key: value for key, value in wanted.items() if value}
    return result


def _has_no_size(pod: Pod, ask: Ask) -> bool:
    """A time-sliced pod writes `nvidia.com/gpu: 1`, just as one that wants a whole card does."""
    written = {
        name
        for _, container in pod.containers()
        for name in container.resources.limits
        if container.name == ask.container and names.is_foreign_gpu(name)
    }
    alone = written == {nvidia.GPU} and ask.count == 1 and ask.memory_mib is None
    return ask.mig is None and (alone or (ask.memory_mib == 0 and not ask.exclusive))


def _limits(ask: Ask, warnings: list[str]) -> dict[str, str]:
    limits, compute = {names.GPU: str(ask.count)}, ask.compute
    if ask.mig is not None:
        return limits
    if ask.memory_mib:
        limits[names.MEMORY] = f"{ask.memory_mib * ask.count}Mi"
    elif ask.memory_mib == 0:
        compute = FULL_COMPUTE
        warnings.append(
            f"a time-sliced GPU has no size, so {ask.container} gets a whole card; "
            f"annotate the namespace with {DEFAULT_MEMORY} to give it one"
        )
    elif compute != ask.memory_percent:  # a percentage books memory and compute alike
        compute = max(compute, ask.memory_percent)
        warnings.append(f"{ask.container} books {compute}% of both memory and compute")
    return limits | ({names.COMPUTE: str(compute * ask.count)} if compute else {})


def _models(cards: CardFilter, models: Collection[str]) -> list[str]:
    """gpuctl has no exclusions and no substrings, so the models that they leave are listed."""
    if cards.uuids or cards.excluded_uuids:
        raise InputError(
            f"gpuctl does not choose cards by UUID; use {names.MODEL} or a nodeSelector"
        )
    if not cards.models and not cards.excluded_models:
        return []
    present = sorted(model for model in models if model and cards.accepts_model(model))
    if cards.excluded_models and not present:
        raise InputError(f"it excludes every model in the cluster; name some in {names.MODEL}")
    return present or list(cards.models)
