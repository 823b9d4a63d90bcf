"""Which nodes reach a bound volume, by its node affinity and by its zone labels.

https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/volumezone/volume_zone.go
"""

from collections.abc import Iterator

from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.model.constraints import Requirement
from gpuctl.objects.storage import PersistentVolume
from gpuctl.scheduling.rules.free_volumes import affinity_of, reach_of
from gpuctl.scheduling.rules.nodes import Nodes, Terms

_ZONE, _REGION = "topology.kubernetes.io/zone", "topology.kubernetes.io/region"
_OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
_OLD_REGION = "failure-domain.beta.kubernetes.io/region"
_NEWER_LABELS = {_OLD_ZONE: _ZONE, _OLD_REGION: _REGION}
_ZONE_LABELS = (_OLD_ZONE, _OLD_REGION, _ZONE, _REGION)
_DRIVER_ZONE_LABELS = {
    "ebs.csi.aws.com": "topology.ebs.csi.aws.com/zone",
    "pd.csi.storage.gke.io": "topology.gke.io/zone",
    "cinder.csi.openstack.org": "topology.cinder.csi.openstack.org/zone",
}


def out_of_reach(
    nodes: Nodes, volume: PersistentVolume, with_csi_node: Bools | None
) -> Iterator[tuple[Bools, str]]:
    """Rows that cannot use the volume, and what they lack.

    A built-in cloud disk is served by a CSI driver on each node that has a CSINode. If those are
    not known, the driver's own label on a node stands for one.
    """
    terms, disk = affinity_of(volume), volume.spec.in_tree_disk()
    if key := _DRIVER_ZONE_LABELS.get(disk[0]) if disk else None:
        served = ~nodes.label(key).absent if with_csi_node is None else with_csi_node
        if (renamed := _for_driver(volume, terms, key)) is not None:
            yield served & ~reach_of(nodes, renamed), _worded(renamed)
        if terms is not None:
            yield ~(served | reach_of(nodes, terms)), _worded(terms)
    elif terms is not None:
        yield ~reach_of(nodes, terms), _worded(terms)
    for key in _ZONE_LABELS:
        if all(zones := _zones(volume, key)):
            column, newer = nodes.label(key), nodes.label(_NEWER_LABELS.get(key, key))
            allowed = column.among(zones) | (column.absent & newer.among(zones))
            # A node with no zone label at all is taken to be in a cluster with one zone.
            allowed |= nodes.meeting_all(Requirement(k, "DoesNotExist") for k in _ZONE_LABELS)
            yield ~allowed, str(Requirement(key, "In", zones))


def _zones(volume: PersistentVolume, key: str) -> tuple[str, ...]:
    return tuple(zone.strip() for zone in volume.metadata.labels.get(key, "").split("__"))


def _for_driver(volume: PersistentVolume, terms: Terms | None, key: str) -> Terms | None:
    """The affinity with the driver's label for the zone, as `translateTopologyFromInTreeToCSI`:

    https://github.com/kubernetes/csi-translation-lib/blob/v0.34.1/plugins/in_tree_volume.go
    """
    required = {each.key for term in terms or () for each in term}
    stated = (
        k for keys in (required, volume.metadata.labels) for k in (_ZONE, _OLD_ZONE) if k in keys
    )
    zone = next(stated, _ZONE)
    names = {zone: key} | ({_OLD_REGION: _REGION} if zone == _OLD_ZONE else {})
    zones = () if zone in required else tuple(filter(None, _zones(volume, zone)))
    if terms is None and not zones:
        return None
    more = (Requirement(key, "In", zones),) if zones else ()
    return tuple(
        (*(Requirement(names.get(r.key, r.key), r.operator, r.values) for r in term), *more)
        for term in terms or ((),)
    )


def _worded(terms: Terms) -> str:
    return " or ".join(",".join(map(str, term)) for term in terms)
