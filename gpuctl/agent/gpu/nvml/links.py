"""Reading NVLinks and PCIe levels."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pynvml as nv

from gpuctl.agent.gpu.base import DriverError
from gpuctl.agent.gpu.nvlink import Ports, link_matrix
from gpuctl.agent.gpu.nvml.calls import call, optional, reading
from gpuctl.hardware.matrix import Links


def read_links(handles: Sequence[Any], warned: set[object]) -> tuple[Links, list[tuple[int, int]]]:
    """The matrix for these cards, and the pairs whose NVLinks are up but may not be used.

    A handle is None for a card that the driver does not list.
    """
    denied = []

    def nvlink_works(a: int, b: int) -> bool:
        index = nv.NVML_P2P_CAPS_INDEX_NVLINK
        with contextlib.suppress(DriverError):  # a link that is not confirmed is not promised
            if not optional(nv.nvmlDeviceGetP2PStatus, handles[a], handles[b], index):
                return True
        denied.append((a, b))
        return False

    def pcie_level(a: int, b: int) -> int | None:
        with contextlib.suppress(DriverError):
            return int(call(nv.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b]))
        return None

    ports = [_ports(handle) if handle else None for handle in handles]
    return link_matrix(ports, pcie_level, nvlink_works, warned), denied


def _ports(handle: Any) -> Ports | None:
    try:
        ports = Ports(call(nv.nvmlDeviceGetPciInfo, handle).busId, Counter(), Counter())
        for link in range(nv.NVML_NVLINK_MAX_LINKS):
            if not reading(nv.nvmlDeviceGetNvLinkState, handle, link):
                continue
            kind = reading(nv.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            peer = reading(nv.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
            if peer and kind == nv.NVML_NVLINK_DEVICE_TYPE_GPU:
                ports.to_cards[peer.busId] += 1
            elif kind != nv.NVML_NVLINK_DEVICE_TYPE_IBMNPU:
                ports.to_others[peer.busId if peer else ""] += 1
    except DriverError:
        return None
    return ports
