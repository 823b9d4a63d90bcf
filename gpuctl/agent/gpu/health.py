"""Which cards are faulty, and when they may return."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu.base import RECOVERY_ACTIONS, CardEvent, CardLost, DriverError, Sample
from gpuctl.objects.meta import micro_time

log = logging.getLogger(__name__)

# The catalogue is https://docs.nvidia.com/deploy/xid-errors/
HARMLESS_XIDS = frozenset({13, 31, 43, 45, 63, 68, 109})
"""Caused by applications, but for 63, which says that a spare row of memory was put to use."""
FATAL_XIDS = {
    46: "it stopped processing",
    48: "double-bit ECC error",
    62: "a micro-controller halted",
    64: "memory could not be remapped",
    74: "NVLink error",
    79: "it fell off the bus",
    95: "uncontained memory error",
    110: "security fault",
    119: "its GSP timed out",
    120: "GSP error",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "it failed to initialise",
    155: "NVLink error, raised by software",
    156: "a resource was retired",
    158: "fatal timeout",
}
"""These need a reset. Any other Xid takes the card out until it has behaved for a while."""
REMAP_FAILED = "memory could not be remapped"

_ENDS_WORK = frozenset({1, 2, 4, 6, 7})
"""The recovery actions that no process on the card survives."""
_LOST_FOR_GOOD_S = 30.0


class _Saved(Struct):
    fatal: dict[str, str] = {}
    recoverable: dict[str, str] = {}
    fatal_since: dict[str, str] = {}


def fatal_faults(path: Path) -> dict[str, str]:
    """By UUID, the faults in an agent's file that await a reset."""
    return read_json(path, _Saved).fatal


def recovery_asked(action: int) -> str:
    """The fault of a card whose driver states that recovery action."""
    return f"the driver asks for {RECOVERY_ACTIONS.get(action, f'recovery action {action}')}"


class Health:
    """Each card's fault, of which there are three kinds.

    A fatal one lasts until the operator clears it, and a recoverable one until the card has
    answered for `recheck_s`. Both are kept in a file that outlasts the agent, but not the reboot
    that resets the cards. A recovery action lasts for as long as the driver states it.
    """

    def __init__(self, path: Path, recheck_s: float, ignored_xids: Iterable[int]) -> None:
        self._path, self._recheck_s = path, recheck_s
        self._ignored = HARMLESS_XIDS.union(ignored_xids)
        self._saved = read_json(path, _Saved)
        undated = self._saved.fatal.keys() - self._saved.fatal_since.keys()
        self._saved.fatal_since |= dict.fromkeys(undated, micro_time())
        self._unsaved = bool(undated)
        self._failed_at: dict[str, float] = {}
        self._actions: dict[str, int] = {}
        self._lost_at: dict[str, float] = {}

    def fault(self, uuid: str) -> str:
        """Why the card is out of service, or nothing."""
        action = self._actions.get(uuid)
        asked = recovery_asked(action) if action else ""
        return self._saved.fatal.get(uuid) or asked or self._saved.recoverable.get(uuid, "")

    def is_dead(self, uuid: str) -> bool:
        """Whether it needs a reset or a repair before its tenants could work again."""
        now = asyncio.get_running_loop().time()
        is_lost = now - self._lost_at.get(uuid, now) >= _LOST_FOR_GOOD_S
        return uuid in self._saved.fatal or self._actions.get(uuid) in _ENDS_WORK or is_lost

    @property
    def fatal_since(self) -> Mapping[str, str]:
        """By UUID, when each fatal fault came. The time tells one fault from the next."""
        return self._saved.fatal_since

    def event(self, event: CardEvent) -> None:
        """Takes in an event. Single-bit errors are corrected by the card, and are no fault."""
        if event.kind == "double-bit-ecc":
            self.fail(event.uuid, "double-bit ECC error", fatal=True)
        elif event.kind == "xid" and event.xid not in self._ignored:
            meaning = FATAL_XIDS.get(event.xid)
            reason = f"Xid {event.xid}: {meaning}" if meaning else f"Xid {event.xid}"
            self.fail(event.uuid, reason, fatal=meaning is not None)

    def fail(self, uuid: str, reason: str, *, fatal: bool = False) -> None:
        """Takes the card out, or starts its wait again."""
        self._failed_at[uuid] = asyncio.get_running_loop().time()
        faults = self._saved.fatal if fatal else self._saved.recoverable
        if uuid not in faults:  # the first reason is the cause, and later ones its effects
            faults[uuid] = reason
            if fatal:
                self._saved.fatal_since[uuid] = micro_time()
            self._save()

    def unanswered(self, uuid: str, error: DriverError) -> None:
        """Takes in a sample's failure. Only `CardLost` is about the card, and not the driver."""
        self.fail(uuid, str(error))
        if isinstance(error, CardLost):
            self._lost_at.setdefault(uuid, self._failed_at[uuid])

    def answered(self, uuid: str, sample: Sample) -> None:
        """Takes in a sample, which also shows that the card answers."""
        self._lost_at.pop(uuid, None)
        if sample.recovery_action is not None:  # one failed reading lifts nothing
            self._actions[uuid] = sample.recovery_action
        if sample.remap_failed:
            self.fail(uuid, REMAP_FAILED, fatal=True)
        now = asyncio.get_running_loop().time()
        # A fault from before a restart has no time, so its wait starts here.
        quiet_s = now - self._failed_at.setdefault(uuid, now)
        recovered = quiet_s >= self._recheck_s and uuid in self._saved.recoverable
        if recovered:
            del self._saved.recoverable[uuid]
        if recovered or self._unsaved:
            self._save()

    def clear(self, uuid: str, since: str) -> None:
        """Forgets the fatal fault of that time, as the operator asks after a reset."""
        if self._saved.fatal_since.get(uuid) == since:
            self._saved.fatal.pop(uuid, None)
            del self._saved.fatal_since[uuid]
            self._save()

    def _save(self) -> None:
        """A full disk must not end the agent. The next sample tries again."""
        try:
            write_json(self._path, self._saved)
            self._unsaved = False
        except OSError as error:
            if not self._unsaved:
                log.warning("cannot save faults file=%s error=%s", self._path, error)
            self._unsaved = True
