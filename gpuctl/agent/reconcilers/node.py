"""Keeping the cluster's picture of the node current, and acting on what the operator cordons."""

import logging
from collections.abc import Collection

from gpuctl.agent import tenants
from gpuctl.agent.devices.delivery import Delivery
from gpuctl.agent.devices.mig_instances import Slices
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.informers import Informers
from gpuctl.agent.status.gpunode import Publisher, route_status, totals
from gpuctl.agent.status.offer import Offer
from gpuctl.errors import RunError
from gpuctl.kube.events import Events, node_reference
from gpuctl.objects.cordons import read_cordons
from gpuctl.objects.gpunodes import encode_devices
from gpuctl.objects.meta import Loose
from gpuctl.objects.resource_claims import DRA

log = logging.getLogger(__name__)


class NodeReconciler:
    """The steps that concern the Node and its GpuNode. Each is a loop of its own."""

    def __init__(
        self,
        name: str,
        informers: Informers,
        cards: Cards,
        slices: Slices,
        delivery: Delivery,
        offer: Offer,
        publisher: Publisher,
        events: Events,
    ) -> None:
        self._name, self._informers, self._cards, self._slices = name, informers, cards, slices
        self._delivery, self._offer = delivery, offer
        self._publisher, self._events = publisher, events
        self._cordoned: set[str] = set()
        self._told_faults: dict[str, str] = {}
        self._was_registered = False

    async def publish(self, *, registered: bool) -> None:
        """Write the GpuNode, and then vouch for it with the heartbeat.

        A new agent's first beat opens the node, and until the agent is `registered` the kubelet
        fails every GPU pod. So that beat waits, unless all cards are withheld anyway.
        """
        node, cards = self._node(), self._cards
        self._was_registered |= registered
        if (choice := self._delivery.choice) and self._offer.complete():
            status = {
                **encode_devices(self._offer.cards(), cards.links, cards.health.fatal_since),
                **route_status(choice, self._offer.hand_off),
                "ownSlices": len(self._slices) or None,
                "hasTenants": bool(tenants.with_gpus(self._informers.pods.items)) or None,
            }
            await self._publisher.gpunode(node, self._informers.gpunode(), status)
            if self._was_registered or self._offer.node_problem():
                await self._publisher.heartbeat()

    async def write_totals(self) -> None:
        """Write the Node's totals. They are a coarse check, so nothing waits for it."""
        cards, pods = list(self._cards.known.values()), tenants.live(self._informers.pods.items)
        hand_off = self._offer.hand_off
        wanted = totals(cards, pods, slots=hand_off.current == DRA and not hand_off.plugin_lingers)
        await self._publisher.node_totals(self._node(), wanted)

    async def write_condition(self) -> None:
        health, cards = self._cards.health, self._cards.known.values()
        dead = [
            f"GPU {card.index} ({card.uuid}): {health.fault(card.uuid)}"
            for card in cards
            if health.is_dead(card.uuid)
        ]
        await self._publisher.node_condition(self._node(), dead)

    async def choose_route(self) -> None:
        """Look again at how containers can get the driver, and tell of a change."""
        earlier, choice = self._delivery.choice, await self._delivery.refresh()
        if choice != earlier:
            log.info("delivery route=%s evidence=%s", choice.route or "none", choice.evidence)
            if choice.problem:
                log.warning("delivery has a problem error=%s", choice.problem)
        if choice.problem:
            await self._events.emit(node_reference(self._name), "GpuDelivery", choice.problem)

    async def follow_cordons(self, reports: Collection[str]) -> None:
        """Forget the faults that were cleared, and let go of the driver while nothing needs it."""
        if gpunode := self._informers.gpunode():
            cordons = read_cordons(gpunode)
            cordoned = set(filter(cordons.covers, self._cards.known))
            if cordoned != self._cordoned:
                log.info("cordoned cards=%s", ",".join(sorted(cordoned)))
            for uuid, since in cordons.cleared_faults.items():
                self._cards.health.clear(uuid, since)
            self._cordoned = cordoned
        in_use = len(self._slices) or reports or tenants.with_gpus(self._informers.pods.items)
        await self._cards.rest(self._cards.known.keys() <= self._cordoned and not in_use)
        if self._cards.resting:  # the operator may be changing MIG
            self._slices.occupied.clear()

    async def tell_of_faults(self) -> None:
        """Put an event on the Node when a card fails or recovers."""
        for uuid, card in list(self._cards.known.items()):
            fault, name = self._cards.health.fault(uuid), f"GPU {card.index} ({uuid})"
            if fault != self._told_faults.get(uuid, ""):
                self._told_faults[uuid] = fault
                log.warning("card health changed uuid=%s fault=%s", uuid, fault or "none")
                message = f"{name} is unhealthy: {fault}." if fault else f"{name} has recovered."
                reason = "GpuUnhealthy" if fault else "GpuRecovered"
                about = node_reference(self._name)
                await self._events.emit(about, reason, message, warning=bool(fault))

    def _node(self) -> Loose:
        if node := self._informers.node():
            return node
        raise RunError(f"there is no Node {self._name}; check --node-name")
