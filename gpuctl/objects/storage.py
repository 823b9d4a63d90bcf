"""The parts of volumes, claims and storage objects that decide where a pod can run."""

from msgspec import field

from gpuctl.objects.meta import Object, Wire
from gpuctl.objects.quantity import Quantity
from gpuctl.objects.selectors import LabelSelector, NodeSelector

_CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"  # old, and still outranks the field
IN_TREE_DRIVERS = {
    "kubernetes.io/aws-ebs": "ebs.csi.aws.com",
    "kubernetes.io/gce-pd": "pd.csi.storage.gke.io",
    "kubernetes.io/azure-disk": "disk.csi.azure.com",
    "kubernetes.io/cinder": "cinder.csi.openstack.org",
}
"""The CSI driver that serves each built-in provisioner's disks, and whose limit they count to.

https://github.com/kubernetes/csi-translation-lib/tree/v0.34.1/plugins
"""


class Source(Wire):
    """The fields, over all kinds of volume, that tell one disk from another."""

    read_only: bool = False
    volume_id: str = field(default="", name="volumeID")
    pd_name: str = ""
    disk_uri: str = field(default="", name="diskURI")
    iqn: str = ""
    monitors: tuple[str, ...] = ()
    pool: str = "rbd"
    image: str = ""
    driver: str = ""
    volume_handle: str = ""
    medium: str = ""


class Sources(Wire):
    """The kinds of storage that both a pod's volume and a PersistentVolume can name."""

    aws_elastic_block_store: Source | None = None
    gce_persistent_disk: Source | None = None
    azure_disk: Source | None = None
    cinder: Source | None = None
    host_path: Source | None = None

    def in_tree_disk(self) -> tuple[str, str] | None:
        """The CSI driver and the disk's ID, if it is a cloud disk of a built-in kind."""
        if disk := self.aws_elastic_block_store:
            return IN_TREE_DRIVERS["kubernetes.io/aws-ebs"], disk.volume_id.rpartition("/")[2]
        if disk := self.gce_persistent_disk:
            return IN_TREE_DRIVERS["kubernetes.io/gce-pd"], disk.pd_name
        if disk := self.azure_disk:
            return IN_TREE_DRIVERS["kubernetes.io/azure-disk"], disk.disk_uri
        if disk := self.cinder:
            return IN_TREE_DRIVERS["kubernetes.io/cinder"], disk.volume_id
        return None


class _Phase(Wire):
    phase: str = ""


class _ClaimResources(Wire):
    requests: dict[str, Quantity] = {}


class _ClaimSpec(Wire):
    volume_name: str = ""
    storage_class_name: str | None = None
    access_modes: tuple[str, ...] = ()
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""
    selector: LabelSelector | None = None
    resources: _ClaimResources = field(default_factory=_ClaimResources)


class Claim(Object):
    """A PersistentVolumeClaim, or the template of one."""

    spec: _ClaimSpec = field(default_factory=_ClaimSpec)
    status: _Phase = field(default_factory=_Phase)

    @property
    def class_name(self) -> str | None:
        """Its StorageClass. None leaves the choice to admission, and a blank name means none."""
        return self.metadata.annotations.get(_CLASS_ANNOTATION, self.spec.storage_class_name)

    @property
    def size(self) -> Quantity:
        return self.spec.resources.requests.get("storage", 0)

    @property
    def created(self) -> bool:
        """Whether it is in a cluster, as opposed to a manifest that is yet to be applied."""
        return bool(self.metadata.uid or self.status.phase)


class ClaimSource(Wire):
    """A pod's reference to a claim."""

    claim_name: str = ""
    template: Claim | None = field(default=None, name="gpuctl.io/template")
    """What a StatefulSet would make if there is no such claim. No cluster has this field."""


class _Ephemeral(Wire):
    volume_claim_template: Claim = field(default_factory=Claim)


class Volume(Sources):
    """An entry of a pod's `spec.volumes`."""

    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: _Ephemeral | None = None
    empty_dir: Source | None = None
    iscsi: Source | None = None
    rbd: Source | None = None


class _ClaimRef(Wire):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _VolumeAffinity(Wire):
    required: NodeSelector | None = None


class _VolumeSpec(Sources):
    csi: Source | None = None
    local: Source | None = None
    storage_class_name: str = ""
    capacity: dict[str, Quantity] = {}
    access_modes: tuple[str, ...] = ()
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""
    claim_ref: _ClaimRef | None = None
    node_affinity: _VolumeAffinity = field(default_factory=_VolumeAffinity)


class PersistentVolume(Object):
    """Storage that exists, bound to a claim or free."""

    spec: _VolumeSpec = field(default_factory=_VolumeSpec)
    status: _Phase = field(default_factory=_Phase)

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(_CLASS_ANNOTATION, self.spec.storage_class_name)

    @property
    def size(self) -> Quantity:
        return self.spec.capacity.get("storage", 0)


class _TopologyLabel(Wire):
    key: str = ""
    values: tuple[str, ...] = ()


class _TopologyTerm(Wire):
    match_label_expressions: tuple[_TopologyLabel, ...] = ()


class StorageClass(Object):
    """How, when and where volumes are made for claims."""

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[_TopologyTerm, ...] = ()

    @property
    def driver(self) -> str:
        return IN_TREE_DRIVERS.get(self.provisioner, self.provisioner)

    @property
    def is_default(self) -> bool:
        return any(
            self.metadata.annotations.get(f"storageclass{beta}.kubernetes.io/is-default-class")
            == "true"
            for beta in ("", ".beta")
        )


class _Allocatable(Wire):
    count: int | None = None


class _NodeDriver(Wire):
    name: str = ""
    topology_keys: tuple[str, ...] = ()
    allocatable: _Allocatable = field(default_factory=_Allocatable)


class _CsiNodeSpec(Wire):
    drivers: tuple[_NodeDriver, ...] = ()


class CsiNode(Object):
    """The storage drivers of the node of this name, and how many volumes each can attach."""

    spec: _CsiNodeSpec = field(default_factory=_CsiNodeSpec)


class _CsiDriverSpec(Wire):
    storage_capacity: bool = False


class CsiDriver(Object):
    """Says whether a driver publishes its free space."""

    spec: _CsiDriverSpec = field(default_factory=_CsiDriverSpec)


class StorageCapacity(Object):
    """A CSIStorageCapacity: a class's free space, as some nodes see it."""

    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None

    @property
    def size(self) -> Quantity:
        """The largest volume that can be made."""
        return (
            (self.capacity or 0) if self.maximum_volume_size is None else self.maximum_volume_size
        )


class _AttachmentSource(Wire):
    persistent_volume_name: str = ""


class _AttachmentSpec(Wire):
    attacher: str = ""
    node_name: str = ""
    source: _AttachmentSource = field(default_factory=_AttachmentSource)


class VolumeAttachment(Object):
    """A volume that is attached to a node, perhaps after its pod has gone."""

    spec: _AttachmentSpec = field(default_factory=_AttachmentSpec)
