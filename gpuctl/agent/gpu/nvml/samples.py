"""Measuring one card: its memory, its processes and whether it asks for a reset."""

import re
import statistics
from collections.abc import Callable
from typing import Any

import pynvml as nv

from gpuctl.agent.gpu.base import MIB, Process, Sample
from gpuctl.agent.gpu.nvml.calls import failure, optional, reading


def read_memory(handle: Any) -> Any:
    """The card's memory figures, or None on parts that share the host's memory."""
    current = optional(nv.nvmlDeviceGetMemoryInfo, handle, nv.nvmlMemory_v2)
    return current or optional(nv.nvmlDeviceGetMemoryInfo, handle)


def lists_processes(version: str) -> bool:
    """Whether a driver of that version has the `_v3` process lists, as the header describes them.

    They came with 510. Drivers 535.43 to 535.86 write longer records, past the end of the caller's
    array, and 535.98 lacks the calls: https://github.com/XuehaiPan/nvitop/issues/79 and /94
    """
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    return not numbers or (510,) <= numbers < (535,) or numbers >= (535, 104)


class Sampler:
    """Samples one card. It remembers how far the driver's utilisation log has been read."""

    def __init__(self) -> None:
        self._read_until_us = 0
        self._last_pids: set[int] = set()
        self._was_active = False

    def sample(self, handle: Any, *, with_processes: bool) -> Sample:
        """Only the memory figures must answer: they show that the card is there."""
        memory = read_memory(handle)
        rates = reading(nv.nvmlDeviceGetUtilizationRates, handle)
        remapped = reading(nv.nvmlDeviceGetRemappedRows, handle)
        busy = self._utilization_by_pid(handle) if rates and with_processes else None
        processes = _processes(handle, busy) if with_processes else None
        pids = {each.pid for each in processes or ()}
        known = busy is not None and self._accounts_for_all(handle, rates, busy, pids)
        self._last_pids, self._was_active = pids, bool(busy)
        return Sample(
            used_mib=memory.used // MIB if memory else None,
            utilization=rates.gpu if rates else None,
            processes=processes or (),
            processes_known=processes is not None,
            remap_failed=bool(remapped and remapped[3]),
            recovery_action=_recovery_action(handle),
            activity_known=known,
        )

    def _accounts_for_all(
        self, handle: Any, rates: Any, busy: dict[int, int], listed: set[int]
    ) -> bool:
        """Whether the card has done only what the log of listed processes shows."""
        if busy.keys() - listed - self._last_pids:  # one came and went between two samples
            return False
        if _runs(handle, nv.nvmlDeviceGetJpgUtilization, nv.nvmlDeviceGetOfaUtilization):
            return False  # the log has no column for these engines
        if busy or self._was_active:  # the card's own rates trail the log
            return True
        video = _runs(
            handle, nv.nvmlDeviceGetEncoderUtilization, nv.nvmlDeviceGetDecoderUtilization
        )
        return not (rates.gpu or video)

    def _utilization_by_pid(self, handle: Any) -> dict[int, int] | None:
        """It has each process that has used an engine at all, even if its figure rounds to 0.

        By nvml.h, the log has samples only of processes "that had some non-zero utilization".
        """
        try:
            samples = nv.nvmlDeviceGetProcessUtilization(handle, self._read_until_us)
        except nv.NVMLError as error:
            # Both mean that nothing ran: pynvml raises Success if the size probe finds no sample.
            return {} if error.value in (nv.NVML_ERROR_NOT_FOUND, nv.NVML_SUCCESS) else None
        self._read_until_us = max((s.timeStamp for s in samples), default=self._read_until_us)
        return {
            pid: round(statistics.mean(each.smUtil for each in samples if each.pid == pid))
            for pid in {each.pid for each in samples if each.pid}  # unfilled entries have none
        }


def _processes(handle: Any, busy: dict[int, int] | None) -> tuple[Process, ...] | None:
    # The unversioned calls raise an error of another family on a driver that lacks them.
    computing = reading(nv.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    if computing is None:
        return None
    through_mps = _memory_by_pid(reading(nv.nvmlDeviceGetMPSComputeRunningProcesses_v3, handle))
    drawing = reading(nv.nvmlDeviceGetGraphicsRunningProcesses_v3, handle)
    compute = through_mps | _memory_by_pid(computing)
    return tuple(
        Process(
            pid,
            memory_mib,
            None if busy is None else busy.get(pid, 0),
            compute=pid in compute,
            # The work of an MPS client may be logged as its server's.
            active=None if busy is None or pid in through_mps else pid in busy,
        )
        for pid, memory_mib in (_memory_by_pid(drawing) | compute).items()
    )


def _runs(handle: Any, *engines: Callable[..., Any]) -> bool:
    """Whether any is in use. A card may lack each."""
    return any((reading(engine, handle) or [0])[0] for engine in engines)


def _memory_by_pid(listed: list[Any] | None) -> dict[int, int | None]:
    held: dict[int, int | None] = {}
    for each in listed or ():  # once for each slice that it uses
        size = each.usedGpuMemory
        held[each.pid] = None if size is None else (held.get(each.pid) or 0) + size // MIB
    return held


def _recovery_action(handle: Any) -> int | None:
    values = reading(nv.nvmlDeviceGetFieldValues, handle, [nv.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if values is None:
        return None
    field = values[0]  # it has a return code of its own
    if field.nvmlReturn in (nv.NVML_ERROR_GPU_IS_LOST, nv.NVML_ERROR_RESET_REQUIRED):
        raise failure(nv.nvmlDeviceGetFieldValues, field.nvmlReturn)
    return int(field.value.uiVal) if field.nvmlReturn == nv.NVML_SUCCESS else None
