"""A claim's requests as asks. Selectors are tried on the cluster's own devices."""

import re
from collections import Counter, defaultdict

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.request import AUTO_PROFILE, Ask, CardFilter
from gpuctl.errors import InputError
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.dialects.dra import capacity
from gpuctl.objects.dialects.dra.cards import card_key
from gpuctl.objects.dialects.dra.cluster import SYSTEM, Cluster
from gpuctl.objects.dialects.dra.objects import DRIVER, Claim, Device, Request, Unreadable
from gpuctl.objects.resource_claims import MOST_REQUESTS

SLICES = "kubectl get resourceslices,deviceclasses -o json"
_NO_CARD = CardFilter(uuids=("none",))
_PLAIN_TERM = re.compile(r"""device\.driver *== *\S+|\S+\.(type|profile) *== *['"]([\w.+]+)['"]""")


class Wanted(Struct):
    """What one request asks of NVIDIA's cards."""

    ask: Ask
    """On a node whose devices are not shared, and on gpuctl's."""
    cards: CardFilter = CardFilter()
    unknown: tuple[str, ...] = ()
    """Rules of the request that were not judged."""
    shares: dict[str, capacity.Share] = {}
    """What it takes of each card on nodes that share them, by `Cluster.system_of`."""

    def ask_on(self, system: str) -> Ask:
        return sized(self.ask, self.shares.get(system, capacity.Share()))


def sized(ask: Ask, share: capacity.Share) -> Ask:
    """The ask for that part of each card. A slice stays as it is."""
    return ask if ask.mig else replace(ask, memory_mib=share.memory_mib, compute=share.compute)


def check_size(claim: Claim, key: str) -> None:
    """Refuse a claim that the API server stores, and that can never be allocated."""
    least = sum(min(each.count for each in r.alternatives) for r in claim.devices.requests)
    if least > MOST_REQUESTS:
        raise InputError(
            f"its DRA claim {key} asks for {least:,} devices, and Kubernetes gives one claim at "
            f"most {MOST_REQUESTS}; lower its count"
        )


def is_for_cards(request: Request, cluster: Cluster) -> bool | None:
    """Whether it names a class of NVIDIA's cards. None if its class is not known."""
    name = request.device_class_name
    if (selectors := cluster.selectors_of(name)) is not None:
        return any(DRIVER in each for each in (*selectors, *request.expressions))
    # Such a class is named after its driver, and other drivers have no NVIDIA cards.
    return None if "gpu" in name.lower() or "." not in name else False


def wanted_by(request: Request, cluster: Cluster) -> Wanted:
    """What the request asks for. Of alternatives, that is the first that some device meets.

    Raises `Unreadable`, or `InputError` for an amount that is none.
    """
    possible = [each for each in request.alternatives if each.count <= MOST_REQUESTS]
    options = [_wanted(each, cluster) for each in possible or request.alternatives]
    chosen = next((each for each in options if each.cards != _NO_CARD), options[0])
    if len(options) > 1:
        return replace(chosen, unknown=(*chosen.unknown, "alternative devices"))
    return chosen


def _wanted(request: Request, cluster: Cluster) -> Wanted:
    expressions = (*(cluster.selectors_of(request.device_class_name) or ()), *request.expressions)
    key = (expressions, tuple(request.capacity.requests.items()), request.tolerations)
    if key not in cluster.memo:
        if cluster.by_node:
            cluster.memo[key] = _select(request, expressions, cluster)
        else:
            cluster.memo[key] = _read(request, expressions), set()
    wanted: Wanted = cluster.memo[key][0]
    count, counts = request.count or 1, cluster.memo[key][1]
    if request.allocation_mode == "All":
        if len(counts) != 1:
            raise Unreadable("it asks for all devices, and the input gives no one number")
        (count,) = counts
    return replace(wanted, ask=replace(wanted.ask, count=min(count, MAX_COUNT)))


def _select(
    request: Request, expressions: tuple[str, ...], cluster: Cluster
) -> tuple[Wanted, set[int]]:
    """What the request comes to on the input's devices, and how many it selects on each node."""
    everything = [(node, d) for node, devices in cluster.by_node.items() for _, d in devices]
    chosen = [each for each in everything if cluster.selectors.select(expressions, each[1])]
    if amounts := request.capacity.requests:
        chosen = [each for each in chosen if capacity.consumed_by(amounts, each[1]) is not None]
    if not chosen:
        return Wanted(_read(request, expressions).ask, _NO_CARD), set()
    profiles = {device.text("profile") for _, device in chosen}
    # A card's smallest slice is the cheapest answer, and a whole card the usual one.
    profile = (
        "" if "" in profiles else min(chosen, key=lambda e: e[1].memory_mib)[1].text("profile")
    )
    chosen, offered = (
        [each for each in devices if each[1].text("profile") == profile]
        for devices in (chosen, everything)
    )
    accepted = _by_identity(chosen)
    cards = _filter(accepted, _by_identity(offered))
    unknown = ["alternative devices"] if len(profiles) > 1 else []
    shares: dict[str, capacity.Share] = {}
    if profile:
        if amounts and any(device.allow_multiple_allocations for _, device in chosen):
            unknown.append("device capacity")
        if any(d.barring_taints() and not d.barring_taints(request.tolerations) for _, d in chosen):
            unknown.append("device taints")
    else:
        shares = shares_by_system(request, chosen, cluster)
        if not all(share.exact for share in shares.values()):
            unknown.append("device capacity")
        barred = {card_key(n, d) for n, d in chosen if d.barring_taints(request.tolerations)}
        if barred := barred.intersection(cluster.reserved_cards):
            cards = replace(cards, excluded_uuids=tuple(sorted(barred)))
    ask = nvidia.slice_ask(Ask(), profile) if profile else Ask()
    counts = set(Counter(node for node, _ in accepted.values()).values())
    return Wanted(ask, cards, tuple(unknown), shares), counts


def _by_identity(devices: list[tuple[str, Device]]) -> dict[tuple[str, str], tuple[str, str]]:
    """The node and the model of each, by its card and its slice. A card may be listed twice."""
    return {
        (card_key(node, d), d.name if d.is_slice else ""): (node, d.text("productName"))
        for node, d in devices
    }


def _filter(
    accepted: dict[tuple[str, str], tuple[str, str]],
    offered: dict[tuple[str, str], tuple[str, str]],
) -> CardFilter:
    """The plainest filter that picks the accepted ones: none, by model, or else by UUID."""
    if len(accepted) == len(offered):
        return CardFilter()
    models = {model for _, model in accepted.values()}
    if all(models) and sum(model in models for _, model in offered.values()) == len(accepted):
        return CardFilter(models=tuple(sorted(models)), matching="exact")
    return CardFilter(uuids=tuple(sorted({uuid for uuid, _ in accepted})))


def shares_by_system(
    request: Request, devices: list[tuple[str, Device]], cluster: Cluster
) -> dict[str, capacity.Share]:
    """What the request takes of one of these cards. Where a node's cards differ, the most."""
    found: dict[str, set[capacity.Share]] = defaultdict(set)
    for node, device in devices:
        if (system := cluster.system_of[node]) != SYSTEM:
            amounts = capacity.consumed_by(request.capacity.requests, device)
            found[system].add(capacity.share_of(amounts or {}, device))
    shares = {}
    for system, kinds in found.items():
        sizes = [each.memory_mib for each in kinds]
        shares[system] = capacity.Share(
            None if None in sizes else max(filter(None, sizes), default=0),
            max(each.compute for each in kinds),
            len(kinds) == 1 and all(each.exact for each in kinds),
        )
    return shares


def _read(request: Request, expressions: tuple[str, ...]) -> Wanted:
    """What a request comes to with no device to try. Only a selector's plainest terms count."""
    terms = [_PLAIN_TERM.fullmatch(t.strip()) for each in expressions for t in each.split("&&")]
    stated = {term[1]: term[2] for term in terms if term}
    profile = stated.get("profile") or (AUTO_PROFILE if stated.get("type") == "mig" else "")
    unknown = [] if all(terms) else ["device selector"]
    if request.capacity.requests:
        unknown.append("device capacity")
    return Wanted(nvidia.slice_ask(Ask(), profile) if profile else Ask(), unknown=tuple(unknown))
