"""Making and destroying MIG slices.

What exists is always read from the driver. The journal says only which places are gpuctl's, and an
entry is written before the first step of making a slice and erased after the last of destroying
it. So a crash at any point leaves nothing unowned, and no one else's slice is ever touched.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Iterable
from pathlib import Path

from msgspec import Struct

from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu.base import Driver, DriverError, Instance, InUse
from gpuctl.agent.gpu.workers import Workers
from gpuctl.agent.tenants import Owner
from gpuctl.core.model import mig
from gpuctl.core.model.inventory import MigSlice
from gpuctl.errors import RunError

log = logging.getLogger(__name__)


class _Made(Struct, frozen=True):
    card: str
    place: MigSlice
    owner: Owner


class _Journal(Struct):
    slices: list[_Made] = []


class Slices:
    """The slices that gpuctl has made on this node, and whose each is."""

    def __init__(
        self,
        path: Path,
        driver: Driver,
        workers: Workers,
        is_live: Callable[[Owner], Awaitable[bool]],
        destroyed: Callable[[str, MigSlice], object],
    ) -> None:
        self.occupied: dict[str, tuple[MigSlice, ...]] = {}
        """By card, the slices that no live pod explains: other people's, and those draining."""
        self._path, self._driver, self._workers = path, driver, workers
        self._is_live, self._destroyed = is_live, destroyed
        self._owners = {(m.card, m.place): m.owner for m in read_json(path, _Journal).slices}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def __len__(self) -> int:
        """How many slices gpuctl has made and not yet destroyed."""
        return len(self._owners)

    async def ensure(self, owner: Owner, card: str, place: MigSlice) -> Instance:
        """The pod's finished slice. It is never a former tenant's, whose processes may live on."""
        async with self._locks[card]:
            for instance in await self._instances(card):
                if not mig.span(instance.place) & mig.span(place):
                    continue
                holder = self._owners.get((card, instance.place))
                if holder is not None and (holder.uid, instance.place) == (owner.uid, place):
                    return await self._finish(card, instance)
                if holder is None or await self._is_live(holder):
                    whose = f"{holder.namespace}/{holder.name}'s" if holder else "not gpuctl's"
                    raise RunError(f"a slice that is {whose} is in the way on {card}")
                await self._destroy(card, instance)
            self._note(card, place, owner)
            made = await self._workers.call(card, self._driver.create_instance, card, place)
            log.info("slice made card=%s profile=%s start=%d", card, place.profile, place.start)
            return await self._finish(card, Instance(made, place))

    async def release(self, owner: Owner) -> None:
        """Destroy the owner's slices. `reconcile` goes on trying for one that is still in use."""
        for card in {card for (card, _), each in self._owners.items() if each.uid == owner.uid}:
            async with self._locks[card]:
                for instance in await self._instances(card):
                    holder = self._owners.get((card, instance.place))
                    if holder is not None and holder.uid == owner.uid:
                        await self._drain(card, instance)

    async def reconcile(
        self, card: str, live_uids: Container[str], handed: Iterable[tuple[str, Owner]]
    ) -> None:
        """Destroy the card's slices whose owners are gone, and note which places are occupied.

        `handed` has the slices that live pods were given, by UUID, in case the journal is lost.
        A pod that is missing from `live_uids` may just be new, so the API server is asked.
        """
        async with self._locks[card]:
            owners_by_uuid, occupied = dict(handed), []
            instances = {each.place: each for each in await self._instances(card)}
            for place, instance in instances.items():
                owner = self._owners.get((card, place))
                if owner is None and instance.compute:
                    owner = owners_by_uuid.get(instance.compute[0].uuid)
                    self._note(card, place, owner)
                if owner is None:
                    occupied.append(place)
                elif owner.uid not in live_uids and not await self._is_live(owner):
                    occupied += [] if await self._drain(card, instance) else [place]
            for place in [p for c, p in self._owners if c == card and p not in instances]:
                self._destroyed(card, place)
                self._note(card, place, None)
            self.occupied[card] = tuple(sorted(occupied))

    async def _instances(self, card: str) -> list[Instance]:
        return await self._workers.call(card, self._driver.instances, card)

    async def _finish(self, card: str, instance: Instance) -> Instance:
        if instance.compute:
            return instance
        await self._workers.call(card, self._driver.create_compute_instance, card, instance.id)
        for each in await self._instances(card):
            if each.id == instance.id and each.compute:
                return each
        raise DriverError(f"the new slice on {card} has vanished")

    async def _drain(self, card: str, instance: Instance) -> bool:
        """Whether it could be destroyed."""
        try:
            await self._destroy(card, instance)
        except DriverError as error:
            level = logging.DEBUG if isinstance(error, InUse) else logging.WARNING
            log.log(level, "slice is draining card=%s error=%s", card, error)
            return False
        return True

    async def _destroy(self, card: str, instance: Instance) -> None:
        await self._workers.call(card, self._driver.destroy_compute_instances, card, instance.id)
        await self._workers.call(card, self._driver.destroy_instance, card, instance.id)
        self._destroyed(card, instance.place)
        self._note(card, instance.place, None)
        place = instance.place
        log.info("slice destroyed card=%s profile=%s start=%d", card, place.profile, place.start)

    def _note(self, card: str, place: MigSlice, owner: Owner | None) -> None:
        if self._owners.get((card, place)) == owner:
            return
        owners = {key: each for key, each in self._owners.items() if key != (card, place)}
        owners |= {(card, place): owner} if owner else {}
        # The journal first: after a failed write, the next attempt must write it again.
        try:
            write_json(self._path, _Journal([_Made(*key, each) for key, each in owners.items()]))
        except OSError as error:
            raise RunError(f"cannot write {self._path}: {error.strerror}") from error
        self._owners = owners
