"""The card models and MIG profiles that the cluster has now."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import GPUCTL
from gpuctl.hardware.models import MODELS
from gpuctl.objects import names
from gpuctl.objects.dialects.dra.own_class import CardKind
from gpuctl.objects.pools import Pool
from gpuctl.scheduling.rules.holdings import Holdings


class Catalogue:
    """Follows a ledger as its observer, so that a review need not look at every node."""

    def __init__(self, ledger: Ledger, pools: Sequence[Pool] = ()) -> None:
        templates = [replace(p.machine, labels=p.machine.labels | p.selector) for p in pools]
        nodes = [each.node("template") for each in templates]
        self.holdings = Holdings(ledger, nodes)
        self._of_pools = {CardKind.of(card) for node in nodes for card in node.cards}
        self._ledger = ledger
        self._of_node: dict[str, set[CardKind]] = {}
        self._nodes_with: Counter[CardKind] = Counter()
        ledger.observers.append(self)
        for node in ledger.nodes():
            self.node_changed(node.name)

    def booked(self, booking: Booking, /) -> None:
        """A booking changes no card."""

    released = booked

    def node_changed(self, name: str, /) -> None:
        self.holdings.forget_nodes()
        self._nodes_with -= Counter(self._of_node.pop(name, ()))
        if node := self._ledger.node(name):
            kinds = set(map(CardKind.of, node.cards))
            self._of_node[name] = kinds
            self._nodes_with.update(kinds)

    def models(self) -> set[str]:
        return {kind.model for kind in self._nodes_with}

    def kinds(self) -> set[CardKind]:
        """With those that a pool can add."""
        return self._of_pools.union(self._nodes_with)

    def offered_by(self, node_name: str) -> set[str] | None:
        """The resources of a node whose cards gpuctl hands out. None for any other node."""
        node = self._ledger.node(node_name)
        if node is None or not node.cards or node.system != GPUCTL:
            return None
        return {*names.RESOURCES, *(node.other_resources or ())}

    def slice_mib(self) -> dict[str, int]:
        """Each MIG profile's least size, on the cluster's cards and on any that gpuctl knows."""
        profiles = [profile for model in MODELS for profile in model.mig_profiles]
        profiles += [profile for kind in self._nodes_with for profile in kind.profiles]
        largest_first = sorted(profiles, key=lambda profile: -profile.memory_mib)
        return {profile.name: profile.memory_mib for profile in largest_first}
