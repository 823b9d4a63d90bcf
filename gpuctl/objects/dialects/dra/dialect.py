"""Pods' claims and nodes' slices as gpuctl's asks, cards and grants."""

import contextlib
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.request import Ask, CardFilter
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects import nvidia, precut
from gpuctl.objects.dialects.base import (
    Context,
    Dialect,
    Held,
    Meaning,
    allocatable,
    count,
    first_container,
    limited,
    mebibytes,
    numbered,
)
from gpuctl.objects.dialects.dra import capacity
from gpuctl.objects.dialects.dra.cards import Place, index_of, read_cards
from gpuctl.objects.dialects.dra.cluster import SYSTEM, Cluster, Use
from gpuctl.objects.dialects.dra.objects import Claim, Request, Result, Unreadable
from gpuctl.objects.dialects.dra.requests import (
    SLICES,
    Wanted,
    check_size,
    is_for_cards,
    shares_by_system,
    sized,
    wanted_by,
)
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.objects.quantity import unbounded
from gpuctl.objects.resource_claims import own_claims
from gpuctl.text import listed

CLAIMS = "kubectl get resourceclaims,resourceclaimtemplates,deviceclasses -A -o json"
_DOMAIN_DAEMON = "compute-domain-daemon"  # the driver's own name for its daemon's claim
_PLACES = "dra places"


@dataclass
class _Reading:
    """What a pod's claims add up to."""

    wanted: list[Wanted] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    unknown: dict[str, str] = field(default_factory=dict)
    companions: tuple[str, ...] = ()
    resources: set[str] = field(default_factory=set)
    wants_mps: bool = False


class Dra(Dialect):
    def prepare(self, context: Context) -> None:
        context.once(SYSTEM, Cluster)

    def without_tainted_cards(self, meaning: Meaning, context: Context) -> Meaning:
        """A request that is no claim, kept off the cards that only a toleration opens."""
        if not (reserved := context.once(SYSTEM, Cluster).reserved_cards):
            return meaning
        excluded = (*meaning.cards.excluded_uuids, *reserved)
        return replace(meaning, cards=replace(meaning.cards, excluded_uuids=excluded))

    def with_claims(self, other: Meaning | None, pod: Pod, context: Context) -> Meaning | None:
        """What the pod's claims, for cards or anything else, add to another system's request."""
        cluster, reading = context.once(SYSTEM, Cluster), _Reading()
        for use in cluster.uses(pod):
            if use.name:
                _read_use(reading, use, pod, cluster)
        if other is None:
            _read_resources(reading, pod, cluster)
        if reading == _Reading():
            return other
        filters = {each.cards for each in reading.wanted} - {CardFilter()}
        if len(filters) > 1:
            reading.unread.append("DRA requests that each select other cards")
        elif reading.wanted and other:
            reading.unread.append("a DRA claim for cards beside another request for them")
        elif reading.wanted:
            if filters and any(each.cards not in filters for each in reading.wanted):
                reading.unknown["device selector"] = _describe(pod)
            systems = cluster.systems
            if reading.wants_mps and len(systems) > 1 and not pod.spec.node_name:
                systems = [SYSTEM]
                context.warnings.append(
                    "NVIDIA's DRA driver fails a claim for MPS on a node whose cards it offers as "
                    "shares, so such pods are kept off those nodes"
                )
            foreign = tuple(
                (system, _merged([each.ask_on(system) for each in reading.wanted]))
                for system in systems
            )
            cards, read = next(iter(filters), CardFilter()), frozenset(reading.resources)
            other = Meaning(foreign[0][1], foreign, cards, read=read, untranslated="DRA")
        meaning = other or Meaning((), ())
        return replace(
            meaning,
            unread=tuple(reading.unread),
            unknown=(*meaning.unknown, *reading.unknown.items()),
            companions=reading.companions,
        )

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        cluster = context.once(SYSTEM, Cluster)
        if problem := cluster.unreadable_nodes.get(host.name):
            raise InputError(problem)
        if host.name not in cluster.by_node:
            return None
        places = read_cards(host, cluster, context)
        context.memo.setdefault(_PLACES, {}).update(places)
        cards = sorted(
            {p.card.uuid: p.card for p in places.values()}.values(), key=lambda c: c.index
        )
        plugin = [
            name
            for name in raw.status.capacity | raw.status.allocatable
            if (name == nvidia.GPU or name.startswith(nvidia.MIG_PREFIX)) and allocatable(raw, name)
        ]
        if plugin:
            context.warnings.append(
                f"Node {host.name}: NVIDIA's device plugin and its DRA driver both hand out the "
                "cards, and neither sees the other's pods; the report gives each card out once"
            )
        served = sorted(plugin or filter(names.is_foreign_gpu, cluster.resources))
        profiles = {precut.profile_name(name.removeprefix(nvidia.MIG_PREFIX)) for name in served}

        base, share = cluster.system_of[host.name], capacity.Share()
        if not plugin:  # such a limit becomes a claim that names no capacity
            whole = [
                (host.name, d) for _, d in cluster.by_node[host.name] if d.text("type") == "gpu"
            ]
            share = shares_by_system(Request(), whole, cluster).get(base, share)

        def adjust(ask: Ask) -> Ask | None:
            if ask.exclusive and nvidia.GPU in served:
                return sized(ask, share)
            return ask if ask.mig in profiles else None

        system = " ".join((base, *plugin))
        context.vary(system, base)
        context.vary(system, nvidia.WHOLE, adjust)
        if not cluster.classes and not plugin:
            context.warnings.append(
                f"the input has no DeviceClass, so DRA is not taken to serve {nvidia.GPU}; "
                "add `kubectl get deviceclasses -o json`"
            )
        return replace(host, cards=tuple(cards), system=system)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        if not (pod.spec.resource_claims or pod.status.extended_resource_claim_status):
            return None
        cluster, grants, name = context.once(SYSTEM, Cluster), [], pod.spec.node_name
        for use in {each.key: each for each in cluster.uses(pod)}.values():
            if use.claim and _books(use, pod, cluster):
                for each in use.claim.cards:
                    name = name or cluster.node_of_pool.get(each.pool, each.pool)
                    place = context.memo.get(_PLACES, {}).get((each.pool, each.device))
                    container = _container(pod, use.name, each.request)
                    if place is None:
                        grant = _guessed_grant(container, each, node, name)
                    else:
                        grant = _grant(container, each, place, cluster)
                        _warn_of_eviction(pod, each, place, context)
                    if grant is None:
                        return None
                    grants.append(grant)
        return Held(name, tuple(grants)) if grants else None

    def unused(self, context: Context) -> list[str]:
        """Warnings of claims for cards that no pod of the input uses."""
        cluster = context.once(SYSTEM, Cluster)
        keys = [
            key
            for key in cluster.unused
            if (claim := cluster.claims.get(key) or cluster.templates.get(key))
            and _may_want_cards(claim, cluster)
        ]
        note = "no pod in the input uses this DRA claim or template, so it is not counted as demand"
        return [f"{listed(keys, 8)}: {note}"] if keys else []


def _may_want_cards(claim: Claim, cluster: Cluster) -> bool:
    return any(is_for_cards(each, cluster) is not False for each in claim.options)


def _books(use: Use, pod: Pod, cluster: Cluster) -> bool:
    """Whether the claim's cards are booked under this pod: the first of those that share it."""
    return not use.exists or next(iter(cluster.users.get(use.key, ())), pod.uid) == pod.uid


def _describe(pod: Pod) -> str:
    return f"kubectl describe pod -n {pod.namespace} {pod.metadata.name}"


def _read_use(reading: _Reading, use: Use, pod: Pod, cluster: Cluster) -> None:
    claim = use.claim
    if names.SCHEDULER in use.key.partition("/")[2] and pod.names_gpuctl:
        return  # gpuctl's own way to reach its agent
    if use.name in own_claims(pod):
        return
    if use.problem:
        raise InputError(use.problem)
    if claim and not claim.allocation and not pod.spec.node_name:
        check_size(claim, use.key)
    if claim is None and use.name != _DOMAIN_DAEMON and use.key not in cluster.channels:
        reading.unread.append(f"the DRA claim {use.name}, which is not in the input (`{CLAIMS}`)")
        return
    if claim is None or not (claim.cards if claim.allocation else _may_want_cards(claim, cluster)):
        reading.unknown["other devices"] = _describe(pod)
        return
    if use.exists and len(users := cluster.users.get(use.key, ())) > 1:
        reading.companions = reading.companions or tuple(users)
    if not _books(use, pod, cluster):
        return
    reading.wants_mps |= claim.wants_mps
    if claim.devices.constraints:
        reading.unknown["device constraints"] = _describe(pod)
    for request in claim.devices.requests:
        kinds = {is_for_cards(each, cluster) for each in request.alternatives}
        given = [each for each in claim.cards if each.request.partition("/")[0] == request.name]
        if kinds == {False} or request.alternatives[0].admin_access:
            continue
        try:
            if kinds != {True}:
                raise Unreadable(f"its DeviceClass is not in the input (`{SLICES}`)")
            wanted = wanted_by(request, cluster)
        except Unreadable as error:
            if not claim.allocation:
                reading.unread.append(f"the DRA claim {use.name}: {error}")
            if not given:
                continue
            wanted = Wanted(Ask(count=len(given)), unknown=("device selector",))
        container = _container(pod, use.name, request.name)
        reading.wanted.append(replace(wanted, ask=replace(wanted.ask, container=container)))
        reading.unknown |= dict.fromkeys(
            wanted.unknown, _describe(pod) if cluster.by_node else SLICES
        )


def _read_resources(reading: _Reading, pod: Pod, cluster: Cluster) -> None:
    """Read each limit that a DeviceClass serves as a request of that class."""
    for blank, amounts in limited(pod, *cluster.resources):
        for name in sorted(amounts.keys() & cluster.resources.keys()):
            request = Request(
                device_class_name=cluster.resources[name], count=count(amounts, name, MAX_COUNT)
            )
            if request.count and is_for_cards(request, cluster):
                with contextlib.suppress(Unreadable):  # it is then a resource that no node has
                    wanted = wanted_by(request, cluster)
                    ask = replace(wanted.ask, container=blank.container, role=blank.role)
                    reading.wanted.append(replace(wanted, ask=ask))
                    reading.resources.add(name)


def _container(pod: Pod, claim: str, request: str) -> str:
    """The first container that uses a request. Its devices are held for the pod's whole life."""
    using = (
        each.name
        for each in (*pod.spec.containers, *pod.spec.init_containers)
        for own in each.resources.claims
        if own.name == claim and own.request in ("", request.partition("/")[0])
    )
    return next(using, first_container(pod))


def _merged(asks: list[Ask]) -> tuple[Ask, ...]:
    """One container's requests for like devices, as one ask."""
    counts: dict[Ask, list[int]] = {}
    for ask in asks:
        counts.setdefault(replace(ask, count=1), []).append(ask.count)
    merged = []
    for like, numbers in counts.items():
        # The devices of one request differ, but two requests may share one.
        may_stack = len(numbers) == sum(numbers) > 1 and not (like.exclusive or like.mig)
        merged.append(replace(like, count=sum(numbers), distinct=not may_stack))
    return tuple(merged)


def _grant(container: str, result: Result, place: Place, cluster: Cluster) -> Grant:
    card, mig = place.card, place.card.mig
    if mig and place.slices:
        holders = cluster.holders[result.pool, result.device]
        position = next(n for n, each in enumerate(holders) if each.result is result)
        taken = place.slices[min(position, len(place.slices) - 1)]
        profile = next(each for each in mig.profiles if each.name == taken.profile)
        return Grant(container, card.uuid, profile.memory_mib, mig.compute_of(profile), taken)
    share = capacity.Share()
    if result.is_share:
        amounts = {name: unbounded(each) for name, each in result.consumed_capacity.items()}
        share = capacity.share_of(amounts, replace(place.device, allow_multiple_allocations=True))
    return Grant(
        container, card.uuid, sized(Ask(), share).memory_on(card.memory_mib), share.compute
    )


def _guessed_grant(container: str, result: Result, node: Node | None, name: str) -> Grant | None:
    """The booking of a device that no slice describes. None if its name tells no card."""
    index = index_of(result.device)
    if index is None or "mig" in result.device:
        return None
    card = next((each for each in node.cards if each.index == index), None) if node else None
    uuid, memory_mib = (card.uuid, card.memory_mib) if card else (numbered(name, index), 0)
    if result.is_share:
        return Grant(container, uuid, mebibytes(result.consumed_capacity, "memory"), 0)
    return Grant(container, uuid, memory_mib, FULL_COMPUTE)


def _warn_of_eviction(pod: Pod, result: Result, place: Place, context: Context) -> None:
    for taint in place.device.barring_taints(result.tolerations):
        if taint.effect == "NoExecute":
            context.warnings.append(
                f"{pod.key}: its device {result.device} has the NoExecute taint {taint.key}, so "
                "Kubernetes evicts it; it is shown as still running"
            )
