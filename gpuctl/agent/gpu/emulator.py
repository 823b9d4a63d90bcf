"""Cards that do not exist, with the behaviour of ones that do.

Like hardware, its state is outside the agent's process: slices are in ``slices-<index>.json``, and
whoever wants a fault or a workload writes ``faults.json``, which is read on every call.
"""

import os
import time
import uuid as uuids
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu.base import (
    CONTROL_NODES,
    EXCLUSIVE_MODE,
    PROHIBITED_MODE,
    Advice,
    CardEvent,
    CardLost,
    ComputeInstance,
    DeviceNode,
    DriverError,
    DriverReport,
    Instance,
    InUse,
    Process,
    Sample,
)
from gpuctl.core.model.inventory import Card, MigSlice, Node
from gpuctl.hardware.matrix import Links

_POLL_SECONDS = 0.1
_COMPUTE_MODES = {"exclusive": EXCLUSIVE_MODE, "prohibited": PROHIBITED_MODE}


class Workload(Struct, rename="camel", forbid_unknown_fields=True):
    """A process on an emulated card."""

    memory_mib: int = field(name="memoryMiB")
    pid: int = 0
    """It ends when this process does. 0 is a process that the agent cannot see."""
    utilization: int = 0
    slice_start: int | None = None
    graphics: bool = False
    """It only draws, as a desktop does."""


class CardFaults(Struct, rename="camel", forbid_unknown_fields=True):
    """What is going on in one emulated card."""

    lost: bool = False
    remap_failed: bool = False
    recovery_action: int = 0
    """A key of `RECOVERY_ACTIONS`."""
    idle_memory_mib: int = field(default=0, name="idleMemoryMiB")
    compute_mode: Literal["default", "exclusive", "prohibited"] = "default"
    events: list[int | str] = []
    """Xids or event kinds. Append to it: only additions are reported, as by a real driver."""
    processes: list[Workload] = []
    hang: list[str] = []
    """Names of `Driver` methods that block for as long as they are listed."""
    fail: list[str] = []


class Faults(Struct, rename="camel", forbid_unknown_fields=True):
    """The emulator's ``faults.json``. Cards are named by index."""

    driver_down: bool = False
    memory_limits: bool = False
    links_down: bool = False
    """NVLinks carry no traffic, as before Fabric Manager has started."""
    cards: dict[int, CardFaults] = {}


class Emulator:
    """A `Driver` for `machine`."""

    def __init__(self, machine: Node, directory: Path) -> None:
        self._machine, self._directory = machine, directory
        self._cards = {card.uuid: card for card in machine.cards}
        self._limits_mib: dict[tuple[str, Path], int | None] = {}
        self._report, self._closed = DriverReport(), False
        self._events_seen = {i: len(card.events) for i, card in self._faults().cards.items()}

    def _faults(self) -> Faults:
        return read_json(self._directory / "faults.json", Faults)

    def _working(self) -> Faults:
        if self._closed:
            raise DriverError("the driver is not open")
        if (faults := self._faults()).driver_down:
            raise DriverError("the emulated driver is down")
        return faults

    def _enter(self, call: str, uuid: str) -> CardFaults:
        if uuid not in self._cards:
            raise CardLost("the driver does not list this card")
        index = self._cards[uuid].index
        while call in (faults := self._working().cards.get(index, CardFaults())).hang:
            time.sleep(_POLL_SECONDS)
        if faults.lost:
            raise CardLost(f"{call}: GPU is lost")
        if call in faults.fail:
            raise DriverError(f"{call}: emulated failure")
        return faults

    def cards(self) -> list[Card]:
        self._closed = False
        faults, cards, report = self._working(), [], DriverReport()
        for card in self._machine.cards:
            own = faults.cards.get(card.index, CardFaults())
            if own.lost:
                report.silent[card.index] = Advice("GPU is lost")
                continue
            if not card.mig and (advice := _COMPUTE_MODES.get(own.compute_mode)):
                report.restricted[card.uuid] = advice
                if advice is EXCLUSIVE_MODE:
                    cards.append(replace(card, whole_only=True))
                else:
                    cards.append(replace(card, healthy=False, fault=str(advice)))
            else:
                cards.append(card)
        self._report = report
        return cards

    def report(self) -> DriverReport:
        return self._report

    def close(self, wait_s: float) -> None:
        self._closed = True

    def links(self, uuids: Sequence[str]) -> Links:
        if not self._machine.links:
            return ()
        faults = self._working()
        lost = {index for index, own in faults.cards.items() if own.lost}
        present = {uuid: card.index for uuid, card in self._cards.items() if card.index not in lost}

        def between(a: str, b: str) -> str:
            if a in present and b in present:
                link = self._machine.links[present[a]][present[b]]
                if not (faults.links_down and link.startswith("NV")):
                    return link
                self._report.denied_pairs.add(frozenset((a, b)))
            return "X" if a == b else "SYS"

        return tuple(tuple(between(a, b) for b in uuids) for a in uuids)

    def sample(self, uuid: str) -> Sample:
        faults = self._enter("sample", uuid)
        running, timed = _running(faults), self._cards[uuid].mig is None
        used_mib = faults.idle_memory_mib + sum(each.memory_mib for each in running)
        return Sample(
            used_mib=used_mib if self._cards[uuid].memory_mib else None,
            utilization=min(100, sum(each.utilization for each in running)) if timed else None,
            processes=tuple(
                Process(
                    w.pid,
                    w.memory_mib,
                    w.utilization if timed else None,
                    compute=not w.graphics,
                    active=w.utilization > 0 if timed else None,
                )
                for w in running
            ),
            remap_failed=faults.remap_failed,
            recovery_action=faults.recovery_action,
            activity_known=timed,
        )

    def next_event(self, timeout_ms: int) -> CardEvent | None:
        deadline = time.monotonic() + timeout_ms / 1000
        while True:
            faults = self._working()
            for card in self._machine.cards:
                events = faults.cards.get(card.index, CardFaults()).events
                seen = self._events_seen.get(card.index, 0)
                self._events_seen[card.index] = min(seen + 1, len(events))
                if seen < len(events):
                    event = events[seen]
                    if isinstance(event, int):
                        return CardEvent(card.uuid, "xid", event)
                    return CardEvent(card.uuid, event)
            if time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)

    def device_nodes(self, uuid: str, instance: Instance | None) -> list[DeviceNode]:
        self._enter("device_nodes", uuid)
        index = self._cards[uuid].index
        paths = [f"/dev/nvidia{index}"]
        if instance:
            first = index * 135 + instance.id * 9 + 3  # the driver's numbering
            minors = [first, *(first + 1 + each.id for each in instance.compute)]
            paths += [f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in minors]
        return [DeviceNode(path, 1, 3, os.devnull) for path in [*paths, *CONTROL_NODES[:2]]]

    def _slices_file(self, uuid: str) -> Path:
        return self._directory / f"slices-{self._cards[uuid].index}.json"

    def _load(self, uuid: str) -> dict[int, Instance]:
        return {each.id: each for each in read_json(self._slices_file(uuid), list[Instance])}

    def _store(self, uuid: str, instances: dict[int, Instance]) -> None:
        write_json(self._slices_file(uuid), [each for _, each in sorted(instances.items())])

    def _load_with(self, uuid: str, instance_id: int) -> tuple[dict[int, Instance], Instance]:
        instances = self._load(uuid)
        if instance_id not in instances:
            raise DriverError(f"there is no GPU instance {instance_id}")
        return instances, instances[instance_id]

    def instances(self, uuid: str) -> list[Instance]:
        self._enter("instances", uuid)
        return list(self._load(uuid).values())

    def create_instance(self, uuid: str, place: MigSlice) -> int:
        self._enter("create_instance", uuid)
        mig, instances = self._cards[uuid].mig, self._load(uuid)
        profile = next((p for p in (mig.profiles if mig else ()) if p.name == place.profile), None)
        if profile is None:
            raise DriverError(f"the card has no profile {place.profile}")
        others = [each.place for each in instances.values()]
        if (
            place.start not in profile.starts
            or place.size != profile.size
            or sum(other.profile == place.profile for other in others) >= profile.max_count
            or any(-place.size < place.start - other.start < other.size for other in others)
        ):
            raise DriverError(f"no room for {place.profile} at {place.start}")
        made = Instance(place.start + 1, place)
        self._store(uuid, instances | {made.id: made})
        return made.id

    def create_compute_instance(self, uuid: str, instance_id: int) -> None:
        self._enter("create_compute_instance", uuid)
        instances, instance = self._load_with(uuid, instance_id)
        if instance.compute:
            raise DriverError(f"GPU instance {instance_id} is full")
        # No driver promises that a slice made again gets its old UUID, so here it never does.
        compute = ComputeInstance(0, f"MIG-{uuids.uuid4()}", instance.place.profile)
        self._store(uuid, instances | {instance_id: replace(instance, compute=(compute,))})

    def destroy_compute_instances(self, uuid: str, instance_id: int) -> None:
        faults = self._enter("destroy_compute_instances", uuid)
        instances, instance = self._load_with(uuid, instance_id)
        if instance.compute and any(
            w.slice_start == instance.place.start for w in _running(faults)
        ):
            raise InUse("the slice is in use by another client")
        self._store(uuid, instances | {instance_id: replace(instance, compute=())})

    def destroy_instance(self, uuid: str, instance_id: int) -> None:
        self._enter("destroy_instance", uuid)
        instances, instance = self._load_with(uuid, instance_id)
        if instance.compute:
            raise InUse("the GPU instance still has a compute instance")
        del instances[instance_id]
        self._store(uuid, instances)

    def probe_memory_limits(self, uuid: str, cgroup_root: Path) -> None:
        if not self._faults().memory_limits:
            raise DriverError("the emulated driver has no memory limits")

    def memory_limit_mib(self, uuid: str, cgroup: Path) -> int | None:
        self._enter("memory_limit_mib", uuid)
        for folder in (cgroup, *cgroup.parents):
            if (uuid, folder) in self._limits_mib:
                return self._limits_mib[uuid, folder]
        return None

    def set_memory_limit(self, uuid: str, cgroup: Path, limit_mib: int | None) -> None:
        self._enter("set_memory_limit", uuid)
        if not self._faults().memory_limits or not cgroup.is_dir():
            raise DriverError(f"cannot set a memory limit on {cgroup}")
        self._limits_mib[uuid, cgroup] = limit_mib


def _running(faults: CardFaults) -> list[Workload]:
    return [each for each in faults.processes if not each.pid or Path(f"/proc/{each.pid}").exists()]
