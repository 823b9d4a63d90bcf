"""A claim's requests as asks. Selectors are tried on the cluster's own devices."""

import re
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.request import AUTO_PROFILE, Ask, CardFilter
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.dialects.dra import cel
from gpuctl.objects.dialects.dra.cards import card_key
from gpuctl.objects.dialects.dra.cluster import Cluster
from gpuctl.objects.dialects.dra.objects import DRIVER, Device, Request

SLICES = "kubectl get resourceslices,deviceclasses -o json"
_NO_CARD = CardFilter(uuids=("none",))
_PLAIN_TERM = re.compile(r"""device\.driver *== *\S+|\S+\.(type|profile) *== *['"]([\w.+]+)['"]""")


class Wanted(Struct):
    """What one request asks of NVIDIA's cards."""

    ask: Ask
    cards: CardFilter = CardFilter()
    unknown: tuple[str, ...] = ()
    """Rules of the request that were not judged."""


def is_for_cards(request: Request, cluster: Cluster) -> bool | None:
    """Whether it names a class of NVIDIA's cards. None if its class is not known."""
    name = request.device_class_name
    if (selectors := cluster.selectors_of(name)) is not None:
        return any(DRIVER in each for each in (*selectors, *request.expressions))
    # Such a class is named after its driver, and other drivers have no NVIDIA cards.
    return None if "gpu" in name.lower() or "." not in name else False


def wanted_by(request: Request, cluster: Cluster) -> Wanted:
    """Of alternatives, the first that some device meets. Raises `cel.Unreadable`."""
    options = [_wanted(each, cluster) for each in request.alternatives]
    chosen = next((each for each in options if each.cards != _NO_CARD), options[0])
    return replace(chosen, unknown=chosen.unknown + ("alternative devices",) * (len(options) > 1))


def _wanted(request: Request, cluster: Cluster) -> Wanted:
    expressions = (*(cluster.selectors_of(request.device_class_name) or ()), *request.expressions)
    if expressions not in cluster.memo:
        by_devices = bool(cluster.by_node)
        cluster.memo[expressions] = (
            _select(expressions, cluster) if by_devices else _read(expressions)
        )
    wanted, counts = cluster.memo[expressions]
    count = request.count or 1
    if request.allocation_mode == "All":
        if len(counts) != 1:
            raise cel.Unreadable("it asks for all devices, and the input gives no one number")
        (count,) = counts
    unknown = wanted.unknown + ("device capacity",) * bool(request.capacity)
    unknown += ("device taints",) * bool(request.tolerations)
    return Wanted(replace(wanted.ask, count=count), wanted.cards, unknown)


def _select(expressions: tuple[str, ...], cluster: Cluster) -> tuple[Wanted, set[int]]:
    """Also returns how many devices are selected on each node that has any."""
    everything = [(node, d) for node, devices in cluster.by_node.items() for _, d in devices]
    chosen = [(node, device) for node, device in everything if device.is_selected(expressions)]
    if not chosen:
        return Wanted(_read(expressions)[0].ask, _NO_CARD), set()
    profiles = {device.text("profile") for _, device in chosen}
    # A card's smallest slice is the cheapest answer, and a whole card the usual one.
    profile = (
        "" if "" in profiles else min(chosen, key=lambda e: e[1].memory_mib)[1].text("profile")
    )

    def alike(devices: list[tuple[str, Device]]) -> dict[str, tuple[str, str]]:
        """By card or slice: its node and its model."""
        return {
            f"{card_key(node, d)} {d.name * bool(profile)}": (node, d.text("productName"))
            for node, d in devices
            if d.text("profile") == profile
        }

    accepted, offered = alike(chosen), alike(everything)
    models = {model for _, model in accepted.values()}
    if len(accepted) == len(offered):
        cards = CardFilter()
    elif all(models) and sum(model in models for _, model in offered.values()) == len(accepted):
        cards = CardFilter(models=tuple(sorted(models)), matching="exact")
    else:
        cards = CardFilter(uuids=tuple(sorted({key.partition(" ")[0] for key in accepted})))
    wanted = Wanted(
        nvidia.slice_ask(Ask(), profile) if profile else Ask(),
        cards,
        ("alternative devices",) * (len(profiles) > 1),
    )
    return wanted, set(Counter(node for node, _ in accepted.values()).values())


def _read(expressions: tuple[str, ...]) -> tuple[Wanted, set[int]]:
    """With no device to try, only a selector's plainest terms are understood."""
    terms = [_PLAIN_TERM.fullmatch(t.strip()) for each in expressions for t in each.split("&&")]
    stated = {term[1]: term[2] for term in terms if term}
    profile = stated.get("profile") or (AUTO_PROFILE if stated.get("type") == "mig" else "")
    ask = nvidia.slice_ask(Ask(), profile) if profile else Ask()
    return Wanted(ask, unknown=() if all(terms) else ("device selector",)), set()
