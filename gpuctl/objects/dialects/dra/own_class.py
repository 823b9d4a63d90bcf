"""What a pod's claims of the class `gpuctl.io` come to, as gpuctl's own limits and annotations.

The webhook writes those into the pod, and a dump's reader does the same for a manifest. From then
on it is a pod like any other.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.inventory import FULL_COMPUTE, Card, MigProfile
from gpuctl.core.model.request import AUTO_PROFILE, Ask, model_matches
from gpuctl.errors import InputError
from gpuctl.hardware.models import MODELS
from gpuctl.objects import names, quantity
from gpuctl.objects.asks import read_card_filter
from gpuctl.objects.dialects.dra.objects import Claim, Device, Request, Unreadable
from gpuctl.objects.dialects.dra.selectors import Selectors
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Container, Pod
from gpuctl.objects.resource_claims import MOST_REQUESTS, containers_by_request
from gpuctl.objects.resource_slices import COMPUTE, DRIVER, MEMORY, describe, short_name
from gpuctl.text import listed, quoted

TOO_LATE = (
    "its claim {} is of the class gpuctl.io, and gpuctl did not see that when the pod was created, "
    "so it will never start; create the pod again, after its claim or template"
)
SHARED = (
    "the claim {} is used by another pod, and gpuctl gives each pod cards of its own; "
    "name a ResourceClaimTemplate in place of the claim"
)
_ATTRIBUTES = f'device.attributes["{DRIVER}"] has model, productName, type and profile'


class CardKind(Struct, frozen=True):
    """All that a selector can tell of a card."""

    model: str
    memory_mib: int
    profiles: tuple[MigProfile, ...] = ()

    @classmethod
    def of(cls, card: Card) -> "CardKind":
        return cls(card.model, card.memory_mib, card.mig.profiles if card.mig else ())


class Limits(Struct):
    """What stands for a pod's claims."""

    by_container: dict[str, dict[str, str]]
    annotations: dict[str, str]


_Offer = tuple[CardKind, MigProfile | None]
# The cluster may get these too, and a pod that waits for one must then accept it.
_KNOWN = tuple(CardKind(each.name, each.usable_mib, each.mig_profiles) for each in MODELS)


def is_own(claim: Claim) -> bool:
    return any(each.device_class_name == DRIVER for each in claim.options)


def limits_for(pod: Pod, claims: Mapping[str, Claim], present: Iterable[CardKind]) -> Limits:
    """`claims` are gpuctl's, by the pod's names for them. `present` are the cluster's cards.

    Raises `InputError` for what cannot be served.
    """
    kinds = tuple(sorted(set(present), key=repr))
    by_container, choices = dict[str, dict[str, str]](), list[dict[str, str]]()
    for entry, claim in claims.items():
        try:
            requests = {each.name: _served(each) for each in claim.devices.requests}
            _check_whole(claim, requests.values())
            for name, container in containers_by_request(pod, entry, list(requests)).items():
                if container in by_container:
                    raise InputError(f"container {container} uses two requests; raise one's count")
                by_container[container] = _limits(requests[name])
                choices.append(_choice(pod, requests[name], kinds))
        except (InputError, Unreadable) as error:
            raise InputError(f"the claim {entry}: {error}") from error
    if any(each != choices[0] for each in choices):
        raise InputError(
            "its requests select different models or MIG profiles, and a pod has one kind of "
            "card; give all requests the same selectors"
        )
    for _, each in pod.containers():
        is_rewritten = names.CLAIMS in pod.metadata.annotations and each.name in by_container
        if not is_rewritten and (found := _gpu_limit(each)):
            raise InputError(
                f"it asks for GPUs both with a claim and with {found} in container {each.name}; "
                "keep one"
            )
    return Limits(by_container, choices[0] | {names.CLAIMS: ",".join(claims)})


def with_limits(pod: Pod, limits: Limits) -> Pod:
    """The pod as the webhook would leave it."""

    def edited(containers: Sequence[Container]) -> tuple[Container, ...]:
        return tuple(_with(each, limits.by_container.get(each.name)) for each in containers)

    spec = replace(
        pod.spec,
        containers=edited(pod.spec.containers),
        init_containers=edited(pod.spec.init_containers),
    )
    annotations = pod.metadata.annotations | limits.annotations
    return replace(pod, spec=spec, metadata=replace(pod.metadata, annotations=annotations))


def _with(container: Container, limits: Mapping[str, str] | None) -> Container:
    if limits is None:
        return container
    resources = container.resources
    written, requests = (
        {name: each for name, each in amounts.items() if name not in names.RESOURCES}
        for amounts in (resources.limits, resources.requests)
    )
    resources = replace(resources, limits={**written, **limits}, requests=requests)
    return replace(container, resources=resources)


def _gpu_limit(container: Container) -> str:
    limits = container.resources.limits
    found = (n for n in limits if n.startswith(names.GPU_RESOURCE_PREFIXES) and limits[n] != "0")
    return next(found, "")


def _served(request: Request) -> Request:
    (first, *others), name = request.alternatives, request.name
    if others:
        raise InputError(f"request {name} has alternatives in firstAvailable; write exactly one")
    if first.device_class_name != DRIVER:
        raise InputError(
            f"request {name} is of the class {first.device_class_name}, which another driver "
            "serves; move it to a claim of its own"
        )
    if request.first_available:
        raise InputError(f"request {name} uses firstAvailable; write exactly in its place")
    if first.admin_access:
        raise InputError(f"request {name} has adminAccess, which would book nothing; remove it")
    if first.allocation_mode != "ExactCount":
        raise InputError(f"request {name} has allocationMode {first.allocation_mode}; give a count")
    return replace(first, name=name, count=first.count or 1)


def _check_whole(claim: Claim, requests: Iterable[Request]) -> None:
    if claim.devices.constraints:
        fix = f"select the model, or annotate the pod {names.NVLINK}: required"
        raise InputError(f"gpuctl does not follow constraints; {fix}")
    if any(each.opaque.driver == DRIVER for each in claim.devices.config):
        raise InputError("gpuctl takes no config; ask for a share under capacity.requests")
    if (count := sum(each.count for each in requests)) > MOST_REQUESTS:
        raise InputError(
            f"it asks for {count:,} devices, and Kubernetes gives one claim at most "
            f"{MOST_REQUESTS}; lower its count"
        )


def capacities(request: Request) -> tuple[int | None, int | None]:
    """The MiB and the compute that it asks of each card, where it says."""
    amounts = {n.removeprefix(names.PREFIX): a for n, a in request.capacity.requests.items()}
    for name in sorted(amounts.keys() - {MEMORY, COMPUTE}):
        raise InputError(f"a card has no capacity {quoted(name)}; write {MEMORY} or {COMPUTE}")
    memory_mib = compute = None
    if MEMORY in amounts:
        if (exact := quantity.exact(amounts[MEMORY])) < quantity.MIB:
            fix = "it counts bytes, so write a unit, as in 8Gi"
            raise InputError(f"{MEMORY} is {quoted(amounts[MEMORY])}, less than 1Mi; {fix}")
        memory_mib = math.ceil(exact / quantity.MIB)
    if COMPUTE in amounts:
        exact = quantity.exact(amounts[COMPUTE])
        least = 0 if memory_mib else 1
        if exact.denominator != 1 or not least <= exact <= FULL_COMPUTE:
            fix = f"write a percent of each card, from {least} to {FULL_COMPUTE}"
            raise InputError(f"{COMPUTE} is {quoted(amounts[COMPUTE])}; {fix}")
        compute = int(exact)
    return memory_mib, compute


def is_met_by(request: Request, ask: Ask | None) -> bool:
    """Whether a container's limits still give what its request asks for."""
    (exactly,) = request.alternatives
    memory_mib, compute = capacities(exactly)
    if ask is None or ask.count != (exactly.count or 1):
        return False
    return memory_mib in (None, ask.memory_mib) and compute in (None, ask.compute)


def _limits(request: Request) -> dict[str, str]:
    """A limit is for all of a container's cards together."""
    (memory_mib, compute), limits = capacities(request), {names.GPU: str(request.count)}
    if memory_mib is not None:
        limits[names.MEMORY] = f"{memory_mib * request.count}Mi"
    if compute:
        limits[names.COMPUTE] = str(compute * request.count)
    return limits


def _choice(pod: Pod, request: Request, present: tuple[CardKind, ...]) -> dict[str, str]:
    """The annotations that leave the pod only the cards that its selectors accept."""
    if not request.expressions:
        return {}
    allowed = read_card_filter(pod).accepts_model
    everything, selected = _tried(request.expressions, present)
    if not (accepted := [each for each in selected if allowed(each[0].model)]):
        known = listed(sorted({short_name(each.model) for each in present}), 8) or "none"
        raise InputError(
            f"the selectors of request {request.name} match no card that gpuctl knows; "
            f"{_ATTRIBUTES}, and the cluster's models are {known}"
        )
    profile = _profile(request, everything, accepted, present)

    def models(offers: Iterable[_Offer]) -> set[str]:
        if profile == AUTO_PROFILE:
            return {kind.model for kind, cut in offers if cut}
        return {kind.model for kind, cut in offers if (cut.name if cut else "") == profile}

    wanted = models(accepted)
    refused = models(everything) - wanted
    choice = {names.MIG: profile} if profile else {}
    if any(map(allowed, refused)):
        choice[names.MODEL] = _naming(wanted, refused, {each.model for each in present})
    return choice


@functools.lru_cache(maxsize=256)
def _tried(
    expressions: tuple[str, ...], present: tuple[CardKind, ...]
) -> tuple[list[_Offer], list[_Offer]]:
    """Each kind of card and of slice, and those that the expressions select."""
    seen = {each.model for each in present}
    kinds = (*present, *(each for each in _KNOWN if each.model not in seen))
    offers: list[_Offer] = [(kind, cut) for kind in kinds for cut in (None, *kind.profiles)]
    selectors, devices = Selectors(), [_device(*each) for each in offers]
    try:
        pairs = zip(offers, devices, strict=True)
        return offers, [each for each, device in pairs if selectors.select(expressions, device)]
    except Unreadable as error:
        raise InputError(f"{error}; {_ATTRIBUTES}") from error


def _device(kind: CardKind, profile: MigProfile | None) -> Device:
    written = describe(kind.model, kind.memory_mib, profile)
    return typed({"name": kind.model, "driver": DRIVER, **written}, Device, kind.model)


def _profile(
    request: Request, everything: list[_Offer], accepted: list[_Offer], present: Sequence[CardKind]
) -> str:
    """Blank if a card itself will do. Else the smallest slice that does, in the cluster if any."""
    cuts = [(kind, cut) for kind, cut in accepted if cut]
    if len(cuts) < len(accepted):
        return ""
    kinds = {kind for kind, _ in cuts}
    if len(cuts) == sum(kind in kinds and cut is not None for kind, cut in everything):
        return AUTO_PROFILE
    least_mib = capacities(request)[0] or 0

    def order(offer: tuple[CardKind, MigProfile]) -> tuple[object, ...]:
        kind, cut = offer
        return cut.memory_mib < least_mib, kind not in present, cut.memory_mib, cut.name

    return min(cuts, key=order)[1].name


def _naming(wanted: set[str], refused: set[str], present: set[str]) -> str:
    """The value of `gpuctl.io/model`. Short names also cover spellings that are not known yet."""
    found = set()
    for model in wanted:
        short = short_name(model)
        found.add(model if any(model_matches(short, each) for each in refused) else short)
    for name in sorted(found):
        for other in sorted(each for each in refused & present if model_matches(name, each)):
            raise InputError(f"gpuctl cannot tell {name} from {other}; select both, or by node")
    return ",".join(sorted(found))
