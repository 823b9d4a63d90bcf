"""Which nodes a pod's claims allow: the VolumeBinding and VolumeZone plugins, and ReadWriteOncePod.

https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/volumebinding/binder.go
"""

from msgspec import Struct

from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.model.constraints import NODE_NAME_FIELD
from gpuctl.core.model.refusal import Code
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.objects.storage import Claim, PersistentVolume, StorageClass
from gpuctl.scheduling.rules.facts import ClaimUse, Facts, Mounts
from gpuctl.scheduling.rules.free_volumes import Wanted, affinity_of, reach_of
from gpuctl.scheduling.rules.storage import Storage
from gpuctl.scheduling.rules.tallies import Holders
from gpuctl.scheduling.rules.verdict import Findings, Unknown

_VOLUMES = "kubectl get pv,pvc -A -o json"
_UNKNOWN_VOLUME = Unknown("volume zone", _VOLUMES)
_UNKNOWN_CLASS = Unknown("volume binding", "kubectl get storageclasses,pv,pvc -A -o json")
_UNKNOWN_CAPACITY = Unknown("storage capacity", "kubectl get csistoragecapacities -A -o json")
_UNKNOWN_TOPOLOGY = Unknown("volume zone", "kubectl get csinodes -o json")
_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"


class _Waiting(Struct):
    """A claim that is bound only once its pod has a node."""

    name: str
    claim: Claim
    storage_class: StorageClass


class _Promise(Struct):
    """What a waiting claim will be bound to, now that a pod that mounts it is placed."""

    node: str
    volume: PersistentVolume | None
    """None if one will be made for that node."""


class Claims:
    """Judges a pod's claims, and remembers what the pods placed so far will bind."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._nodes, self._catalog = storage, storage.nodes, storage.catalog
        self.users: Holders[tuple[str, str]] = Holders(self._nodes)
        """By a claim's namespace and name."""
        self._promises: dict[tuple[str, str], _Promise] = {}

    def change(self, uid: str, pod: Facts, mounts: Mounts, node: str, step: int) -> None:
        """A pod came (1) or went (-1)."""
        for use in mounts.claims:
            key = pod.namespace, use.name
            ended = self.users.change(key, uid, node, step) and step < 0
            if ended and (promise := self._promises.pop(key, None)) and promise.volume:
                self._storage.take(promise.volume, False)
        if step > 0 and not pod.bound and self._catalog.storage_classes.listed:
            self._promise(uid, pod, mounts, node)

    def judge(self, found: Findings, uid: str, pod: Facts, mounts: Mounts) -> None:
        namespace, waiting = pod.namespace, self._sort_out(found, uid, pod, mounts)
        open_claims = []
        for each in waiting:
            selected = each.claim.metadata.annotations.get(_SELECTED_NODE)
            if promise := self._promises.get((namespace, each.name)):
                self._judge_promise(found, each, promise)
            elif selected is not None:
                rows = self._nodes.named([selected]) & self._provisionable(found, each)
                why = f"the volume of claim {each.name} is being made for {selected}"
                found.bar(Code.VOLUME_NODE, ~rows, why)
            elif volume := self._storage.reserved_for(namespace, each.name, each.claim):
                self._judge_open(found, each, reach_of(self._nodes, affinity_of(volume)))
            else:
                open_claims.append(each)
        for name, claims in _by_class(open_claims).items():
            wanted = tuple(Wanted.of(each.claim) for each in claims)
            matched = self._storage.free(name).matched(wanted)
            for each, rows in zip(claims, matched, strict=True):
                self._judge_open(found, each, rows)

    def is_local(self, namespace: str, use: ClaimUse) -> bool | None:
        """Whether the claim's data is on one node. None if its volume is not known."""
        claim = self._catalog.claims.get(use.name, namespace)
        if claim is None:
            return False if use.template else None
        if not claim.spec.volume_name:
            return False
        volume = self._catalog.volumes.get(claim.spec.volume_name)
        if volume is None:
            return None
        terms = affinity_of(volume)
        pinned = terms and all(any(r.key == HOSTNAME for r in term) for term in terms)
        return bool(volume.spec.local or volume.spec.host_path or pinned)

    def _sort_out(self, found: Findings, uid: str, pod: Facts, mounts: Mounts) -> list[_Waiting]:
        """Judge every claim but those that wait for this pod, which are returned."""
        namespace, waiting = pod.namespace, []
        for use in mounts.claims:
            if use.ephemeral and pod.bound:  # a pod that moves is replaced, and so is this claim
                claim = use.template
            else:
                claim = self._look_up(found, uid, namespace, use, mounts.created)
            if claim is None:
                continue
            if "ReadWriteOncePod" in claim.spec.access_modes and not use.ephemeral:
                self._judge_sole_user(found, namespace, use.name)
            if claim.spec.volume_name:
                self._judge_bound(found, use.name, claim)
            elif mounts.direct:
                why = f"claim {use.name} is not bound, and only kube-scheduler binds volumes"
                found.refuse(Code.VOLUME_CLAIM, f"{why}; use schedulerName: gpuctl")
            elif storage_class := self._class_that_waits(found, namespace, use.name, claim):
                waiting.append(_Waiting(use.name, claim, storage_class))
        return waiting

    def _look_up(
        self, found: Findings, uid: str, namespace: str, use: ClaimUse, created: bool
    ) -> Claim | None:
        claims, problem = self._catalog.claims, ""
        claim = claims.get(use.name, namespace)
        if claim is None:
            if not claims.listed and (created or use.template is None):
                found.doubt(_UNKNOWN_VOLUME)
                return None
            if use.template is not None:
                return use.template
            problem = f"does not exist in namespace {namespace}"
        elif claim.metadata.deletion_timestamp:
            problem = "is being deleted"
        elif claim.status.phase == "Lost":
            problem = f"has lost its volume {claim.spec.volume_name}"
        elif use.ephemeral and created and not _is_owned(claim, uid):
            problem = "was not made for this pod's ephemeral volume"
        if problem:
            found.refuse(Code.VOLUME_CLAIM, f"claim {use.name} {problem}")
        return None if problem else claim

    def _judge_sole_user(self, found: Findings, namespace: str, name: str) -> None:
        users, table = self.users.tallies.get((namespace, name)), self._nodes.table
        for node in users.by_node if users else ():
            if users and (row := table.rows.get(node)) is not None:
                other = users.one_beside(NODE_NAME_FIELD, row)
                why = f"claim {name} is ReadWriteOncePod, and {other} has it"
                found.bar(Code.VOLUME_IN_USE, self._nodes.filled(True), why)
                return

    def _judge_bound(self, found: Findings, name: str, claim: Claim) -> None:
        volume_name = claim.spec.volume_name
        volume = self._catalog.volumes.get(volume_name)
        if claim.status.phase == "Pending" and _BIND_COMPLETED not in claim.metadata.annotations:
            found.refuse(Code.VOLUME_CLAIM, f"claim {name} is not yet bound to {volume_name}")
        elif volume is not None:
            self._judge_volume(found, name, volume)
        elif self._catalog.volumes.listed:
            found.refuse(Code.VOLUME_CLAIM, f"volume {volume_name} of claim {name} does not exist")
        else:
            found.doubt(_UNKNOWN_VOLUME)

    def _judge_volume(self, found: Findings, name: str, volume: PersistentVolume) -> None:
        for rows, needs in self._storage.out_of_reach(volume):
            found.bar(Code.VOLUME_NODE, rows, f"claim {name} needs {needs}")

    def _class_that_waits(
        self, found: Findings, namespace: str, name: str, claim: Claim
    ) -> StorageClass | None:
        """The class of an unbound claim if it waits for a pod. Any other is judged here."""
        class_name = self._storage.class_name(claim)
        storage_class = self._catalog.storage_classes.get(class_name)
        if storage_class and storage_class.volume_binding_mode == "WaitForFirstConsumer":
            return storage_class
        may_have_class = class_name or (claim.class_name is None and not claim.created)
        if may_have_class and not self._catalog.storage_classes.listed:
            found.doubt(_UNKNOWN_CLASS)
            if selected := claim.metadata.annotations.get(_SELECTED_NODE):
                why = f"the volume of claim {name} is being made for {selected}"
                found.bar(Code.VOLUME_NODE, ~self._nodes.named([selected]), why)
        elif not claim.created and self._judge_new(found, namespace, name, claim, storage_class):
            pass
        elif class_name and storage_class is None:
            why = f"claim {name} is not bound, and there is no StorageClass {class_name}"
            found.refuse(Code.VOLUME_CLAIM, why)
        else:
            why = f"claim {name} is not bound, and must be before its pod is scheduled"
            found.refuse(Code.VOLUME_CLAIM, why)
        return None

    def _judge_new(
        self, found: Findings, namespace: str, name: str, claim: Claim, its: StorageClass | None
    ) -> bool:
        """A manifest's claim is bound at once, wherever its pod goes. False if it cannot be."""
        storage, wanted = self._storage, Wanted.of(claim)
        reserved = storage.reserved_for(namespace, name, claim)
        free = filter(wanted.accepts, storage.unclaimed(storage.class_name(claim)))
        volumes = [reserved] if reserved else list(free)
        if len(volumes) == 1:
            self._judge_volume(found, name, volumes[0])
        elif volumes:
            if any(map(affinity_of, volumes)):
                found.doubt(_UNKNOWN_VOLUME)
        elif its is not None and storage.provisions(its):
            why = f"StorageClass {its.metadata.name} makes no volume there for claim {name}"
            found.bar(Code.VOLUME_NODE, ~storage.allowed_by(its), why)
            found.doubt(_UNKNOWN_VOLUME)
        elif not self._catalog.volumes.listed:
            found.doubt(_UNKNOWN_VOLUME)
        else:
            return False
        return True

    def _provisionable(self, found: Findings, waiting: _Waiting) -> Bools:
        storage, its = self._storage, waiting.storage_class
        if not storage.provisions(its):
            return self._nodes.filled(False)
        rows = storage.allowed_by(its)
        driver = self._catalog.csi_drivers.get(its.provisioner)
        if driver is None or not driver.spec.storage_capacity or not waiting.claim.size:
            return rows
        if not self._catalog.capacities.listed:
            found.doubt(_UNKNOWN_CAPACITY)
            return rows
        return rows & storage.with_room(its, waiting.claim.size)

    def _judge_open(self, found: Findings, waiting: _Waiting, matched: Bools) -> None:
        its = waiting.storage_class
        if not self._storage.provisions(its) and not self._catalog.volumes.listed:
            found.doubt(_UNKNOWN_VOLUME)
            return
        rows = matched | self._provisionable(found, waiting)
        why = (
            f"no free volume there suits claim {waiting.name}, "
            f"and StorageClass {its.metadata.name} can make none there"
        )
        found.bar(Code.VOLUME_NODE, ~rows, why)

    def _judge_promise(self, found: Findings, waiting: _Waiting, promise: _Promise) -> None:
        """The claim is shared with a pod that was placed first."""
        if promise.volume is not None:
            self._judge_volume(found, waiting.name, promise.volume)
            return
        rows = self._nodes.named([promise.node])
        if {"ReadWriteMany", "ReadOnlyMany"} & set(waiting.claim.spec.access_modes):
            reach = self._storage.reach_of_new(waiting.storage_class, promise.node)
            if reach is None:
                found.doubt(_UNKNOWN_TOPOLOGY)
            rows = self._storage.allowed_by(waiting.storage_class) if reach is None else reach
        why = f"the volume of claim {waiting.name} will be made for {promise.node}"
        found.bar(Code.VOLUME_NODE, ~rows, why)

    def _promise(self, uid: str, pod: Facts, mounts: Mounts, node: str) -> None:
        self._nodes.catch_up()
        namespace, row, open_claims = pod.namespace, self._nodes.table.rows.get(node), []
        for each in self._sort_out(Findings(), uid, pod, mounts):
            key = namespace, each.name
            if key not in self._promises and _SELECTED_NODE not in each.claim.metadata.annotations:
                volume = self._storage.reserved_for(namespace, each.name, each.claim)
                self._promises[key] = _Promise(node, volume)
                open_claims += [] if volume else [each]
        if row is None:
            return
        for name, claims in _by_class(open_claims).items():
            chosen = self._storage.free(name).choose([Wanted.of(c.claim) for c in claims], row)
            for each, volume in zip(claims, chosen, strict=True):
                if volume is not None:
                    self._promises[namespace, each.name].volume = volume
                    self._storage.take(volume, True)


def _is_owned(claim: Claim, uid: str) -> bool:
    return any(owner.controller and owner.uid == uid for owner in claim.metadata.owner_references)


def _by_class(claims: list[_Waiting]) -> dict[str, list[_Waiting]]:
    """Smallest first, the order in which they choose volumes."""
    by_class: dict[str, list[_Waiting]] = {}
    for each in sorted(claims, key=lambda each: Wanted.of(each.claim).size_bytes):
        by_class.setdefault(each.storage_class.metadata.name, []).append(each)
    return by_class
