"""Which cards the node offers, and why it withholds the others."""

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.agent.devices.delivery import Delivery
from gpuctl.agent.devices.mig_instances import Slices
from gpuctl.agent.enforcement.usage import Usage
from gpuctl.agent.gpu.cards import Cards
from gpuctl.core.model.inventory import Card


class HandOffState(Struct):
    """How the kubelet reaches the agent just now."""

    current: str = ""
    """Empty until the node's labels are known."""
    switching_to: str = ""
    plugin_lingers: bool = False
    """The device plugin has stopped, and the kubelet still counts its slots as unavailable."""
    refusal: str = ""
    """Why the node does not take the hand-off that is asked for."""
    problem: str = ""
    """Why the one that it has cannot serve a pod."""

    def fault(self) -> str:
        if not self.switching_to:
            return self.problem
        fault = f"switching to {self.switching_to}"
        if self.plugin_lingers:
            fault += ": the kubelet takes five minutes to forget the device plugin"
        return fault


class Offer:
    """Joins what the driver, the kubelet and the container runtime say of each card."""

    def __init__(self, cards: Cards, slices: Slices, usage: Usage, delivery: Delivery) -> None:
        self.hand_off = HandOffState()
        self.checkpoint_problem = ""
        self.kubelet_problem = ""
        """Why the kubelet has not yet answered once."""
        self.conflicts: dict[str, str] | None = None
        """By card, the other system that has it. None until the kubelet has said."""
        self._cards, self._slices, self._usage, self._delivery = cards, slices, usage, delivery

    def node_problem(self) -> str:
        """Why no container can be served, on any card."""
        choice = self._delivery.choice
        no_route = choice.problem if choice and not choice.route else ""
        return self.checkpoint_problem or self.kubelet_problem or no_route or self.hand_off.fault()

    def complete(self) -> bool:
        """Whether all has been looked at once. Until then, a card that is taken could seem free."""
        unread = (c for c in self.cards() if c.mig and c.uuid not in self._slices.occupied)
        heard = self.conflicts is not None or bool(self.kubelet_problem)
        return heard and bool(self.hand_off.current) and not any(card.healthy for card in unread)

    def cards(self) -> list[Card]:
        """The cards as the GpuNode has them."""
        offered = []
        for uuid, card in self._cards.known.items():
            fault = self._cards.fault(uuid) or self.node_problem()
            fault = fault or (self.conflicts or {}).get(uuid, "")
            mig = card.mig and replace(card.mig, occupied=self._slices.occupied.get(uuid, ()))
            offered.append(
                replace(
                    card,
                    healthy=not fault,
                    fault=fault,
                    mig=mig,
                    foreign_memory_mib=0 if mig else self._usage.foreign_mib.get(uuid, 0),
                    idle_memory_mib=0 if mig else self._usage.idle_mib.get(uuid, 0),
                )
            )
        return offered
