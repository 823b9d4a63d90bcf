"""Which cards are faulty, and when they may return."""

import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu.base import CardEvent

APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
FATAL_XIDS = {
    48: "double-bit ECC error",
    62: "a micro-controller halted",
    64: "memory could not be remapped",
    74: "NVLink error",
    79: "it fell off the bus",
    95: "uncontained memory error",
    119: "its GSP timed out",
    120: "GSP error",
    140: "unrecovered ECC error",
    143: "it failed to initialise",
}
"""These need a reset. Any other Xid takes the card out until it has behaved for a while."""


class _Saved(Struct):
    fatal: dict[str, str] = {}
    recoverable: dict[str, str] = {}


class Health:
    """Kept in a file that outlasts the agent, but not the reboot that resets the cards."""

    def __init__(self, path: Path, recheck_s: float, ignored_xids: Iterable[int]) -> None:
        self._path, self._recheck_s = path, recheck_s
        self._ignored = APPLICATION_XIDS.union(ignored_xids)
        self._saved = read_json(path, _Saved)
        self._failed_at = dict.fromkeys(self._saved.recoverable, time.monotonic())

    def fault(self, uuid: str) -> str:
        return self._saved.fatal.get(uuid) or self._saved.recoverable.get(uuid, "")

    def event(self, event: CardEvent) -> None:
        """Single-bit errors are corrected by the card, and are no fault."""
        if event.kind == "double-bit-ecc":
            self.fail(event.uuid, "double-bit ECC error", fatal=True)
        elif event.kind == "xid" and event.xid not in self._ignored:
            meaning = FATAL_XIDS.get(event.xid)
            reason = f"Xid {event.xid}: {meaning}" if meaning else f"Xid {event.xid}"
            self.fail(event.uuid, reason, fatal=meaning is not None)

    def fail(self, uuid: str, reason: str, *, fatal: bool = False) -> None:
        self._failed_at[uuid] = time.monotonic()
        faults = self._saved.fatal if fatal else self._saved.recoverable
        if uuid not in faults:  # the first reason is the cause, and later ones its effects
            faults[uuid] = reason
            write_json(self._path, self._saved)

    def passed(self, uuid: str) -> None:
        """The card has just answered a check."""
        quiet_s = time.monotonic() - self._failed_at.get(uuid, 0)
        if uuid in self._saved.recoverable and quiet_s >= self._recheck_s:
            del self._saved.recoverable[uuid]
            write_json(self._path, self._saved)

    def pardon(self, uuid: str) -> None:
        """The operator has put the card back in service, presumably after a reset."""
        if self._saved.fatal.pop(uuid, None):
            write_json(self._path, self._saved)
