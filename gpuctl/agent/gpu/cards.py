"""The node's cards: what they are, whether they work, and what runs on them."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu.base import CardEvent, DeviceNode, Driver, DriverError, Instance, Sample
from gpuctl.agent.gpu.health import Health
from gpuctl.agent.gpu.workers import Workers
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.inventory import Card
from gpuctl.errors import RunError
from gpuctl.hardware.matrix import Links

log = logging.getLogger(__name__)

_SAMPLES_PER_SURVEY = 15
_EVENT_WAIT_MS = 500


class _Saved(Struct):
    cards: tuple[Card, ...] = ()
    links: Links = ()
    emulated: str = ""


class Cards:
    """A card that stops answering stays known, as unhealthy, until the next reboot."""

    def __init__(self, settings: AgentSettings, driver: Driver, workers: Workers) -> None:
        self._settings, self._driver, self._workers = settings, driver, workers
        state = Path(settings.state_dir)
        self._path = state / "cards.json"
        saved = read_json(self._path, _Saved)
        if saved.emulated != settings.emulate:  # another machine's cards are not lost ones
            saved = _Saved()
        slots = settings.slots_per_card
        self.known = {card.uuid: replace(card, slots=slots) for card in saved.cards}
        self.links = saved.links
        self.samples: dict[str, Sample] = {}
        self.health = Health(
            state / "faults.json", settings.recheck_seconds, map(int, settings.ignored_xids)
        )
        self.event_listeners: list[Callable[[CardEvent], object]] = []
        self._nodes: dict[str, list[DeviceNode]] = {}

    async def open(self) -> None:
        """Raises `RunError` if there never was a card to serve."""
        try:
            await self._survey()
        except DriverError as error:
            if not self.known:
                raise
            for uuid in self.known:
                self.health.fail(uuid, str(error))
        if not self.known:
            raise RunError("the driver reports no GPU; check nvidia-smi, or try --emulate 4xt4")

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._listen())
            watched: set[str] = set()
            while True:
                for uuid in self.known.keys() - watched:
                    watched.add(uuid)
                    group.create_task(self._watch(uuid))
                for _ in range(_SAMPLES_PER_SURVEY):
                    await asyncio.sleep(self._settings.sample_seconds)
                    if self.samples.keys() != self.known.keys():  # a survey reopens the driver
                        break
                try:
                    await self._survey()
                except DriverError as error:
                    log.debug("survey failed error=%s", error)

    async def device_nodes(self, card: Card, instance: Instance | None) -> list[DeviceNode]:
        if instance is None and card.uuid in self._nodes:
            return self._nodes[card.uuid]
        nodes = await self._workers.call(card.uuid, self._driver.device_nodes, card.uuid, instance)
        if instance is None:
            self._nodes[card.uuid] = nodes
        return nodes

    async def _survey(self) -> None:
        found = await self._workers.call("survey", self._read_cards)
        for uuid in self.known.keys() - found.keys():
            self.health.fail(uuid, "the driver no longer lists it")
        merged = sorted((self.known | found).values(), key=lambda card: card.index)
        known = {card.uuid: card for card in merged}
        if known == self.known:
            return
        if list(known) != list(self.known):
            whole = known.keys() == found.keys()
            links = self._driver.links
            self.links = await self._workers.call("survey", links, list(known)) if whole else ()
        self.known = known
        self._nodes.clear()
        write_json(self._path, _Saved(tuple(merged), self.links, self._settings.emulate))

    def _read_cards(self) -> dict[str, Card]:
        root, cards = Path(self._settings.cgroup_root), {}
        for card in self._driver.cards():
            if card.mig:
                enforcement = "mig"
            else:
                limited = self._driver.has_memory_limits(card.uuid, root)
                enforcement = "cgroup" if limited else "watchdog"
            slots = self._settings.slots_per_card
            cards[card.uuid] = replace(card, slots=slots, enforcement=enforcement)
        return cards

    async def _watch(self, uuid: str) -> None:
        while True:
            try:
                sample = await self._workers.call(uuid, self._driver.sample, uuid)
            except DriverError as error:
                self.samples.pop(uuid, None)
                self.health.fail(uuid, str(error))
            else:
                self.samples[uuid] = sample
                if sample.remap_failed:
                    self.health.fail(uuid, "memory could not be remapped", fatal=True)
                self.health.passed(uuid)
            await asyncio.sleep(self._settings.sample_seconds)

    async def _listen(self) -> None:
        wait_ms = int(min(_EVENT_WAIT_MS, self._settings.driver_timeout_seconds * 250))
        while True:
            try:
                event = await self._workers.call("events", self._driver.next_event, wait_ms)
            except DriverError as error:
                log.debug("no card events error=%s", error)
                await asyncio.sleep(self._settings.sample_seconds)
                continue
            if event is not None:
                log.info("card event uuid=%s kind=%s xid=%d", event.uuid, event.kind, event.xid)
                self.health.event(event)
                for listener in self.event_listeners:
                    listener(event)
