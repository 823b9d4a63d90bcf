"""Xid and ECC events, from one event set for all cards."""

import ctypes
import logging
import threading
from collections.abc import Mapping
from typing import Any

import pynvml as nv

from gpuctl.agent.gpu.base import CardEvent, CardLost, DriverError
from gpuctl.agent.gpu.nvml.calls import call, optional, reading

log = logging.getLogger(__name__)

_KINDS = {
    nv.nvmlEventTypeXidCriticalError: "xid",
    nv.nvmlEventTypeDoubleBitEccError: "double-bit-ecc",
    nv.nvmlEventTypeSingleBitEccError: "single-bit-ecc",
}


class EventSet:
    """One thread waits on it while another adds cards."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._set: Any = None
        self._handles: dict[str, Any] = {}

    def watch(self, handles: Mapping[str, Any]) -> None:
        """Registers the cards that are new. One that fails is tried again at the next call."""
        with self._lock:
            self._set = self._set or reading(nv.nvmlEventSetCreate)
            for uuid in handles.keys() - self._handles.keys() if self._set else ():
                handle = handles[uuid]
                try:
                    kinds = optional(nv.nvmlDeviceGetSupportedEventTypes, handle) or 0
                    optional(nv.nvmlDeviceRegisterEvents, handle, kinds & sum(_KINDS), self._set)
                    self._handles[uuid] = handle
                except DriverError as error:
                    log.warning("no events from a card uuid=%s error=%s", uuid, error)

    def next(self, timeout_ms: int) -> CardEvent | None:
        """The next event, or None if there is none in time."""
        if not self._set:
            raise DriverError("the driver reports no events")
        try:
            event = call(nv.nvmlEventSetWait, self._set, timeout_ms, absent=[nv.NVML_ERROR_TIMEOUT])
        except CardLost:
            self._rebuild()
            raise
        if event is None or event.eventType not in _KINDS:
            return None
        # A card that fell off the bus cannot be asked for its UUID, so match the handle's address.
        known = {_address(handle): uuid for uuid, handle in self._handles.copy().items()}
        uuid = known.get(_address(event.device)) or call(nv.nvmlDeviceGetUUID, event.device)
        kind = _KINDS[event.eventType]
        return CardEvent(uuid, kind, event.eventData if kind == "xid" else 0)

    def _rebuild(self) -> None:
        """Leaves out a lost card, which can fail every wait and so hide the others' events."""
        with self._lock:
            old, handles = self._set, self._handles
            self._set, self._handles = None, {}
            self.watch(handles)
            _free(old)

    def close(self) -> None:
        """Nothing may be waiting."""
        _free(self._set)
        self._set, self._handles = None, {}


def _free(event_set: Any) -> None:
    if event_set:
        call(nv.nvmlEventSetFree, event_set, absent=[nv.NVML_ERROR_GPU_IS_LOST])


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
