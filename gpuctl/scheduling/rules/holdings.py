"""What a pod of gpuctl's counts for in ResourceQuotas, beyond the limits that Kubernetes adds up.

A quota on `nvidia.com/gpu` counts its cards, and one on GPU memory all the memory that it holds. A
bound pod counts what its record says. Any other counts the most that it could get.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.ledger.card_fit import Kind, kind_fits
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Grant, charges, peak
from gpuctl.core.model.constraints import Constraints, check
from gpuctl.core.model.inventory import FULL_COMPUTE, GPUCTL, Mig, Node
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, CardFilter
from gpuctl.errors import InputError
from gpuctl.hardware.models import MODELS
from gpuctl.objects import names
from gpuctl.objects.asks import read_asks, read_card_filter
from gpuctl.objects.installation import TRANSLATED_FROM
from gpuctl.objects.pods import Pod
from gpuctl.objects.quantity import MIB
from gpuctl.objects.records import read_record
from gpuctl.objects.requests import read_constraints
from gpuctl.scheduling.rules import amounts
from gpuctl.scheduling.rules.amounts import ONE, Amounts

CARDS, MEMORY = "requests.nvidia.com/gpu", f"requests.{names.MEMORY}"
_MOST_REMEMBERED = 50_000
_KNOWN_KINDS = (
    *(Kind(model.name, model.usable_mib) for model in MODELS),
    *(Kind(m.name, m.usable_mib, mig=Mig(m.mig_profiles)) for m in MODELS if m.mig_profiles),
)


class Demand(Struct, frozen=True, kw_only=True, cache_hash=True):
    """The parts of a pod that decide what it holds."""

    asks: tuple[Ask, ...] = ()
    cards: CardFilter = CardFilter()
    nodes: Constraints = Constraints()
    """Without tolerations, which a pod can be given later."""
    node: str = ""
    grants: tuple[Grant, ...] = ()
    written: tuple[tuple[str, int], ...] = ()
    """Its limits that these quotas name, and what it asked for before it was translated."""


def read_demand(pod: Pod) -> Demand:
    """What cannot be read is left out, so that one bad pod does not stop the counting."""
    written, demand = _translated_from(pod), Demand()
    with contextlib.suppress(InputError):
        requests, _ = amounts.of_pod(pod)
        for key in (CARDS, MEMORY):
            written[key] = max(written.get(key, 0), requests.get(key.removeprefix("requests."), 0))
        rules = read_constraints(pod)
        demand = Demand(
            asks=read_asks(pod, default_count=True),
            cards=CardFilter(models=read_card_filter(pod).models),
            nodes=Constraints(selector=rules.selector, affinity=rules.affinity),
        )
    with contextlib.suppress(InputError):
        if grants := read_record(pod):
            demand = replace(demand, node=pod.spec.node_name, grants=grants)
    return replace(demand, written=tuple(written.items()))


def _translated_from(pod: Pod) -> Amounts:
    """A pod can be created with a forged note, which must not give its namespace credit."""
    try:
        noted = msgspec.json.decode(
            pod.metadata.annotations.get(TRANSLATED_FROM, "{}"), type=Amounts
        )
    except (msgspec.DecodeError, UnicodeError):
        return {}
    return {f"requests.{name}": amount * ONE for name, amount in noted.items() if amount > 0}


class Holdings:
    """`templates` are nodes that an autoscaler can make."""

    def __init__(self, ledger: Ledger, templates: Sequence[Node] = ()) -> None:
        self._ledger, self._templates = ledger, templates
        self._nodes_with: dict[Kind, list[Node]] | None = None
        self._remembered: dict[Demand, Amounts] = {}

    def forget_nodes(self) -> None:
        self._nodes_with, self._remembered = None, {}

    def of(self, demand: Demand) -> Amounts:
        """By the names that a quota uses. It is never less than what the pod wrote."""
        if demand not in self._remembered:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[demand] = self._amounts(demand)
        return self._remembered[demand]

    def _amounts(self, demand: Demand) -> Amounts:
        cards, memory_mib = self._booked(demand) or self._most(demand)
        found = dict(demand.written)
        found[CARDS] = max(found.get(CARDS, 0), cards)
        # A request is rounded up to whole MiB, which must not put an exact fit over its quota.
        rounding_mib = sum(ask.count for ask in demand.asks)
        if (memory_mib - rounding_mib) * MIB * ONE >= found.get(MEMORY, 0):
            found[MEMORY] = memory_mib * MIB * ONE
        return {name: amount for name, amount in found.items() if amount}

    def _booked(self, demand: Demand) -> tuple[int, int] | None:
        """Thousandths of a card, and MiB. None unless it is on cards of known sizes."""
        node = self._ledger.node(demand.node)
        size_mib = {card.uuid: card.memory_mib for card in node.cards} if node else {}
        if not demand.grants or not all(size_mib.get(each.uuid) for each in demand.grants):
            return None
        grants = [
            replace(each, memory_mib=size_mib[each.uuid]) if each.compute == FULL_COMPUTE else each
            for each in demand.grants
        ]
        held = charges(grants)
        cards = sum(_part(each.memory_mib, each.compute, size_mib[each.uuid]) for each in held)
        return cards, sum(each.memory_mib for each in held)

    def _most(self, demand: Demand) -> tuple[int, int]:
        cards, memory_mib = [], []
        for ask in demand.asks:
            # With no such node yet, an autoscaler may buy any card that would do.
            takes = (
                list(_takes(ask, demand.cards, self._kinds_within(demand.nodes)))
                or list(_takes(ask, demand.cards, _KNOWN_KINDS))
                or [(ONE, ask.memory_mib or 0)]
            )
            cards.append((ask.role, ask.count * max(part for part, _ in takes)))
            memory_mib.append((ask.role, ask.count * max(mib for _, mib in takes)))
        return peak(cards), peak(memory_mib)

    def _kinds_within(self, rules: Constraints) -> Iterator[Kind]:
        if self._nodes_with is None:
            self._nodes_with = {}
            for node in (*self._ledger.nodes(), *self._templates):
                for kind in set(map(Kind.of, node.cards)) if node.system == GPUCTL else ():
                    self._nodes_with.setdefault(kind, []).append(node)
        for kind, nodes in self._nodes_with.items():
            if any(check(rules, node)[0] is not Code.NODE_SELECTOR for node in nodes):
                yield kind


def _takes(ask: Ask, accepted: CardFilter, kinds: Iterable[Kind]) -> Iterator[tuple[int, int]]:
    """For each kind that would do, the thousandths of one card and the MiB that the ask takes."""
    for kind in kinds:
        code, memory_mib = kind_fits(kind, ask, accepted)
        if code in (Code.FITS, Code.UNHEALTHY) and kind.memory_mib:
            profile = mig.profile_for(kind.mig, ask) if kind.mig else None
            compute = kind.mig.compute_of(profile) if kind.mig and profile else ask.compute
            memory_mib = kind.memory_mib if ask.exclusive else memory_mib
            yield _part(memory_mib, compute, kind.memory_mib), memory_mib


def _part(memory_mib: int, compute: int, card_mib: int) -> int:
    """Rounded down, or three thirds would be more than a card. No share is free."""
    return max(memory_mib * ONE // card_mib, compute * ONE // FULL_COMPUTE, 1)
