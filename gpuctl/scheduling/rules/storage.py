"""What a cluster's storage objects offer on each node, worked out once until something changes."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.model.constraints import Requirement
from gpuctl.objects.quantity import Quantity, unbounded
from gpuctl.objects.selectors import read_selector
from gpuctl.objects.storage import Claim, PersistentVolume, StorageClass
from gpuctl.scheduling.rules.catalog import Catalog
from gpuctl.scheduling.rules.free_volumes import FreeVolumes, Wanted, reach_of
from gpuctl.scheduling.rules.nodes import Nodes
from gpuctl.scheduling.rules.volume_zones import out_of_reach

T = TypeVar("T")
_NO_PROVISIONER = "kubernetes.io/no-provisioner"


class Storage:
    """Classes, free volumes and free space."""

    def __init__(self, nodes: Nodes, catalog: Catalog) -> None:
        self.nodes, self.catalog = nodes, catalog
        self._taken: set[str] = set()
        self._stamp = (-1, -1)
        self._memo: dict[Hashable, Any] = {}

    def _kept(self, key: Hashable, make: Callable[[], T]) -> T:
        if self._stamp != (stamp := (self.catalog.version, self.nodes.epoch)):
            self._stamp, self._memo = stamp, {}
        if key not in self._memo:
            self._memo[key] = make()
        value: T = self._memo[key]
        return value

    def class_name(self, claim: Claim) -> str:
        """Admission gives the newest default class to a new claim that names none."""
        if claim.class_name is not None or claim.created:
            return claim.class_name or ""
        defaults = [each for each in self.catalog.storage_classes.within("") if each.is_default]
        newest = max(defaults, key=lambda c: c.metadata.creation_timestamp or "~", default=None)
        return newest.metadata.name if newest else ""

    @staticmethod
    def provisions(storage_class: StorageClass) -> bool:
        return storage_class.provisioner not in ("", _NO_PROVISIONER)

    def allowed_by(self, storage_class: StorageClass) -> Bools:
        """The rows within the class's `allowedTopologies`."""
        terms = tuple(
            tuple(Requirement(each.key, "In", each.values) for each in term.match_label_expressions)
            for term in storage_class.allowed_topologies
        )
        return reach_of(self.nodes, terms or None)

    def out_of_reach(self, volume: PersistentVolume) -> Iterator[tuple[Bools, str]]:
        """The rows that cannot use a bound volume, each time with the labels that they lack."""

        def with_csi_node() -> Bools:
            return self.nodes.named(each.metadata.name for each in self.catalog.csi_nodes)

        known = self.catalog.csi_nodes.listed
        return out_of_reach(self.nodes, volume, self._kept("csi", with_csi_node) if known else None)

    def with_room(self, storage_class: StorageClass, size: Quantity) -> Bools:
        """The rows where the class's driver reports room for a new volume."""
        name = storage_class.metadata.name

        def make() -> Bools:
            rows = self.nodes.filled(False)
            for each in self.catalog.capacities:
                if each.storage_class_name == name and unbounded(each.size) >= unbounded(size):
                    rows |= self.nodes.meeting_all(read_selector(each.node_topology).requirements)
            return rows

        return self._kept(("room", name, size), make)

    def reach_of_new(self, storage_class: StorageClass, node_name: str) -> Bools | None:
        """The rows that will reach a volume made for a node. None if its CSINode does not say."""
        table, csi_node = self.nodes.table, self.catalog.csi_nodes.get(node_name)
        row = table.rows.get(node_name)
        node = None if row is None else table.books[row].node
        for driver in csi_node.spec.drivers if csi_node else ():
            if node is not None and driver.name == storage_class.driver:
                keys = [key for key in driver.topology_keys if key in node.labels]
                return self.nodes.meeting_all(Requirement(k, "In", (node.labels[k],)) for k in keys)
        return self.nodes.filled(True) if self.catalog.csi_nodes.listed else None

    def reserved_for(self, namespace: str, name: str, claim: Claim) -> PersistentVolume | None:
        """The volume whose `claimRef` names a claim that is not yet bound."""

        def make() -> dict[tuple[str, str], list[PersistentVolume]]:
            by_claim: dict[tuple[str, str], list[PersistentVolume]] = {}
            for volume in self.catalog.volumes:
                if ref := volume.spec.claim_ref:
                    by_claim.setdefault((ref.namespace, ref.name), []).append(volume)
            return by_claim

        for volume in self._kept("reserved", make).get((namespace, name), ()):
            ref = volume.spec.claim_ref
            same = ref is not None and ref.uid in ("", claim.metadata.uid)
            if (
                same
                and volume.class_name == self.class_name(claim)
                and Wanted.of(claim).fits(volume)
            ):
                return volume
        return None

    def unclaimed(self, class_name: str) -> list[PersistentVolume]:
        """A class's free volumes. One from a manifest has no phase, and will be Available."""

        def make() -> list[PersistentVolume]:
            return [
                each
                for each in self.catalog.volumes
                if each.class_name == class_name
                and each.spec.claim_ref is None
                and each.status.phase in ("Available", "")
            ]

        return self._kept(("unclaimed", class_name), make)

    def free(self, class_name: str) -> FreeVolumes:
        return self._kept(
            (FreeVolumes, class_name),
            lambda: FreeVolumes(self.nodes, self.unclaimed(class_name), self._taken),
        )

    def take(self, volume: PersistentVolume, taken: bool) -> None:
        """Keep a free volume for a pod that was placed, or give it back."""
        (self._taken.add if taken else self._taken.discard)(volume.metadata.name)
        if free := self._memo.get((FreeVolumes, volume.class_name)):
            free.changed(volume.metadata.name)
