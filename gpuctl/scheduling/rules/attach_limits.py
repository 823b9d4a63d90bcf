"""How many volumes of each CSI driver a node can attach. A node with no CSINode has no limit.

https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/nodevolumelimits/csi.go
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from gpuctl.core.ledger.arrays import Ints
from gpuctl.core.model.inventory import UNLIMITED
from gpuctl.core.model.refusal import Code
from gpuctl.scheduling.rules.facts import Facts
from gpuctl.scheduling.rules.storage import Storage
from gpuctl.scheduling.rules.verdict import Findings
from gpuctl.text import counted

_Disk = tuple[str, str]
"""A driver, and its name for a volume."""


class AttachLimits:
    """Each node's free attachments, counted again only where pods with volumes came or went."""

    def __init__(self, storage: Storage, pods: Mapping[str, Facts]) -> None:
        self._storage, self._nodes, self._catalog = storage, storage.nodes, storage.catalog
        self._pods = pods
        self._catalog_version = self._node_version = -1
        self._stale: set[str] = set()
        self._lingering: dict[str, set[_Disk]] = {}  # by node, from VolumeAttachments
        self._in_use: dict[int, set[_Disk]] = {}  # by row
        self._rows_using: dict[_Disk, set[int]] = {}
        self._free: dict[str, Ints] = {}  # by driver
        self._capacity = 0

    def touch(self, node: str) -> None:
        """A pod with volumes came or went."""
        if self._catalog_version == self._catalog.version:
            self._stale.add(node)

    def judge(self, found: Findings, pod: Facts) -> None:
        if not self._catalog.csi_nodes.by_namespace or not (disks := set(self._disks(pod))):
            return
        self._catch_up()
        for driver in sorted({driver for driver, _ in disks} & self._free.keys()):
            own = [disk for disk in disks if disk[0] == driver]
            new = np.full(self._capacity, len(own), np.int64)
            for disk in own:
                new[list(self._rows_using.get(disk, ()))] -= 1
            rows = (new > 0) & (new > self._free[driver])
            found.bar(Code.VOLUME_LIMIT, rows, partial(self._why, driver, new))

    def _why(self, driver: str, new: Ints, row: int) -> str:
        free = max(self._free[driver].item(row), 0)
        return (
            f"it needs {counted(new.item(row), 'volume')} of {driver}, and {free} more can attach"
        )

    def _disks(self, pod: Facts) -> Iterator[_Disk]:
        if pod.mounts is None:
            return
        yield from pod.mounts.disks
        for use in pod.mounts.claims:
            claim = self._catalog.claims.get(use.name, pod.namespace) or use.template
            if claim is None:
                continue
            if volume := self._catalog.volumes.get(claim.spec.volume_name):
                csi = volume.spec.csi
                if disk := (csi.driver, csi.volume_handle) if csi else volume.spec.in_tree_disk():
                    yield disk
            elif its := self._catalog.storage_classes.get(self._storage.class_name(claim)):
                yield its.driver, f"claim {pod.namespace}/{use.name}"

    def _catch_up(self) -> None:
        table = self._nodes.table
        if (self._catalog_version, self._capacity) != (self._catalog.version, table.capacity):
            self._catalog_version, self._capacity = self._catalog.version, table.capacity
            self._node_version = -1
            self._in_use, self._rows_using, self._free, self._lingering = {}, {}, {}, {}
            for each in self._catalog.attachments:
                volume = self._catalog.volumes.get(each.spec.source.persistent_volume_name)
                if volume and volume.spec.csi:
                    disk = each.spec.attacher, volume.spec.csi.volume_handle
                    self._lingering.setdefault(each.spec.node_name, set()).add(disk)
        rows = {table.rows[name] for name in self._stale if name in table.rows}
        if self._node_version < table.last_node_change:
            changed = table.node_stamps[: len(table.names)] > self._node_version
            rows.update(changed.nonzero()[0].tolist())
        self._stale, self._node_version = set(), table.version
        for row in rows:
            self._count(row)

    def _count(self, row: int) -> None:
        for disk in self._in_use.pop(row, ()):
            self._rows_using[disk].discard(row)
        for free in self._free.values():
            free[row] = UNLIMITED
        state = self._nodes.table.books[row]
        csi_node = self._catalog.csi_nodes.get(state.node.name) if state.node else None
        if csi_node is None:
            return
        pods = filter(None, map(self._pods.get, state.bookings))
        in_use = self._in_use[row] = {d for pod in pods if pod.mounts for d in self._disks(pod)}
        for disk in in_use:
            self._rows_using.setdefault(disk, set()).add(row)
        attached = in_use | self._lingering.get(csi_node.metadata.name, set())
        for driver in csi_node.spec.drivers:
            if (limit := driver.allocatable.count) is not None:
                if driver.name not in self._free:
                    self._free[driver.name] = np.full(self._capacity, UNLIMITED, np.int64)
                used = sum(name == driver.name for name, _ in attached)
                self._free[driver.name][row] = min(max(limit, 0), UNLIMITED) - used
