"""The node's cards: what they are, whether they work, and what runs on them."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu.base import (
    CardEvent,
    DeviceNode,
    Driver,
    DriverError,
    Instance,
    LibraryUnusable,
    Sample,
)
from gpuctl.agent.gpu.health import Health
from gpuctl.agent.gpu.inventory import read_inventory
from gpuctl.agent.gpu.workers import Workers
from gpuctl.config.driver import DriverSettings
from gpuctl.core.model.inventory import Card
from gpuctl.errors import RunError
from gpuctl.hardware.matrix import Links

log = logging.getLogger(__name__)

T = TypeVar("T")

RESTING = "the agent has let go of the driver, as all of the node's cards are cordoned and empty"

_SAMPLES_PER_SURVEY = 15
_EVENT_WAIT_MS = 500
_CLOSE_WAIT_S = 5.0
_LIBRARY_GRACE_S = 60.0


class _Saved(Struct):
    cards: tuple[Card, ...] = ()
    links: Links = ()
    emulated: str = ""


class Cards:
    """Keeps the node's cards current: a survey of all now and then, and a sample of each often.

    A card that stops answering stays known, as unhealthy, until the next reboot.
    """

    def __init__(self, settings: DriverSettings, driver: Driver, workers: Workers) -> None:
        self._settings, self._driver, self._workers = settings, driver, workers
        state = Path(settings.state_dir)
        self._path = state / "cards.json"
        self._stored = saved = read_json(self._path, _Saved)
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
        self.sample_listeners: list[Callable[[str, Sample | None], object]] = []
        """They get each card's UUID and every sample of it, or None for one that failed."""
        self.resting = False
        """The driver is closed, so it can be reset, reconfigured or unloaded."""
        self._paused = False  # from before the driver is closed until it is open again
        self._surveying = asyncio.Lock()
        self._library_failure: tuple[float, str] | None = None
        self._nodes: dict[str, list[DeviceNode]] = {}
        self._complaints: dict[str, str] = {}

    async def open(self) -> None:
        """Reads the cards for the first time. Raises `RunError` if there never was one to serve."""
        try:
            await self._survey()
        except DriverError as error:
            if not self.known:
                raise
            self._fail_all(error)
        if not self.known:
            raise RunError("the driver reports no GPU; check nvidia-smi, or try --emulate 4xt4")

    async def run(self) -> None:
        """Surveys, samples and listens for events, for ever."""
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
                async with self._surveying:
                    try:
                        if not self._paused:
                            await self._survey()
                    except DriverError as error:
                        self._complain("survey", error)

    def fault(self, uuid: str) -> str:
        """Why the card cannot be offered now: its health, how it is set up, or a rest."""
        fault = self.health.fault(uuid) or self.known[uuid].fault
        return "; ".join(filter(None, (fault, RESTING if self.resting else "")))

    def fatal_problem(self) -> str | None:
        """What only a restart can cure, once it has lasted a while.

        A container gets the driver's library when it is created, and a process never unloads it.
        """
        if self._library_failure is None or self._paused:
            return None
        since, problem = self._library_failure
        return problem if asyncio.get_running_loop().time() - since >= _LIBRARY_GRACE_S else None

    async def rest(self, wanted: bool) -> None:
        """Lets go of the driver, or takes it back and reads the cards anew. Safe to repeat.

        An open NVML client blocks a reset, a change of MIG mode and unloading the kernel module:
        https://github.com/NVIDIA/gpu-operator/issues/118
        """
        if wanted == self.resting == self._paused:
            return
        async with self._surveying:
            if wanted:
                self._paused = True
                self.samples.clear()
                wait_s = min(_CLOSE_WAIT_S, self._settings.driver_timeout_seconds / 2)
                await self._call("survey", self._driver.close, wait_s)
                log.info("let go of the driver")
            else:
                self._nodes.clear()  # minor numbers can change, and the survey may fail
                try:
                    await self._survey()
                    log.info("took the driver back")
                except DriverError as error:
                    self._fail_all(error)
            self.resting = self._paused = wanted

    async def device_nodes(self, card: Card, instance: Instance | None) -> list[DeviceNode]:
        """All that a container needs for the card, or for one slice of it."""
        if instance is None and card.uuid in self._nodes:
            return self._nodes[card.uuid]
        nodes = await self._call(card.uuid, self._driver.device_nodes, card.uuid, instance)
        if instance is None:
            self._nodes[card.uuid] = nodes
        return nodes

    async def _call(self, worker: str, function: Callable[..., T], *args: Any) -> T:
        """A driver call. However it fails, that counts against a card and never ends the agent."""
        try:
            return await self._workers.call(worker, function, *args)
        except DriverError:
            raise
        except Exception as error:
            raise DriverError(f"{function.__name__}: {error!r}") from error

    def _complain(self, work: str, error: Exception) -> None:
        if self._complaints.get(work) != str(error):
            log.warning("will retry work=%s error=%s", work, error)
        self._complaints[work] = str(error)

    def _fail_all(self, error: DriverError) -> None:
        for uuid in self.known:
            self.health.fail(uuid, str(error))

    async def _survey(self) -> None:
        try:
            found = (await self._call("survey", read_inventory, self._driver, self._settings)).cards
        except LibraryUnusable as error:
            now = asyncio.get_running_loop().time()
            self._library_failure = self._library_failure or (now, str(error))
            raise
        self._library_failure = None
        self._complaints.pop("survey", None)
        for uuid in self.known.keys() - found.keys():
            self.health.fail(uuid, "the driver no longer lists it")
        merged = sorted((self.known | found).values(), key=lambda card: card.index)
        known = {card.uuid: card for card in merged}
        links = await self._read_links(list(known))
        self._nodes.clear()  # nvidia-uvm gets another major number when it is loaded again
        self.known, self.links = known, links
        self._store(_Saved(tuple(merged), links, self._settings.emulate))

    async def _read_links(self, uuids: list[str]) -> Links:
        """Links come and go: behind NVSwitch there are none until Fabric Manager has run."""
        try:
            links = await self._call("survey", self._driver.links, uuids)
        except DriverError as error:
            self._complain("links", error)
            return self.links if uuids == list(self.known) else ()
        self._complaints.pop("links", None)
        return links

    def _store(self, saved: _Saved) -> None:
        try:
            if saved != self._stored:
                write_json(self._path, saved)
                self._stored = saved
                self._complaints.pop("save cards", None)
        except OSError as error:
            self._complain("save cards", error)

    async def _watch(self, uuid: str) -> None:
        while True:
            if not self._paused:
                await self._sample(uuid)
            await asyncio.sleep(self._settings.sample_seconds)

    async def _sample(self, uuid: str) -> None:
        try:
            sample = await self._call(uuid, self._driver.sample, uuid)
        except DriverError as error:
            self.samples.pop(uuid, None)
            if not self._paused:  # else the driver was closed under the call
                self.health.unanswered(uuid, error)
        else:
            self.health.answered(uuid, sample)
            if not self._paused:
                self.samples[uuid] = sample
        for listener in self.sample_listeners:
            listener(uuid, self.samples.get(uuid))

    async def _listen(self) -> None:
        wait_ms = int(min(_EVENT_WAIT_MS, self._settings.driver_timeout_seconds * 250))
        while True:
            if self._paused or not await self._take_event(wait_ms):
                await asyncio.sleep(self._settings.sample_seconds)

    async def _take_event(self, wait_ms: int) -> bool:
        """Waits for one event and passes it on. False if the wait failed."""
        try:
            event = await self._call("events", self._driver.next_event, wait_ms)
        except DriverError as error:
            if not self._paused:
                self._complain("events", error)
            return False
        self._complaints.pop("events", None)
        if event is not None:
            log.info("card event uuid=%s kind=%s xid=%d", event.uuid, event.kind, event.xid)
            self.health.event(event)
            for listener in self.event_listeners:
                listener(event)
        return True
