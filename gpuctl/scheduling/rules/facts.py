"""What the rules remember of a pod. Replicas share nearly all of it."""

import functools
from collections.abc import Hashable, Iterator

import msgspec
from msgspec import Struct

from gpuctl.core.model.constraints import Constraints, Requirement
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Role
from gpuctl.objects.pods import AffinityTerm, Pod, Spread
from gpuctl.objects.requests import read_constraints
from gpuctl.objects.selectors import Labels, Selector, read_selector
from gpuctl.objects.storage import Claim, Volume

_ANY_ADDRESS = "0.0.0.0"
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"


class Term(Struct, frozen=True, cache_hash=True):
    """The pods that a rule is about, and the node label that makes two nodes one place."""

    topology_key: str
    selector: Selector
    namespaces: frozenset[str]
    namespace_selector: Selector | None = None
    """Adds to `namespaces`."""


class SpreadRule(Struct, frozen=True):
    """A topology spread constraint that says DoNotSchedule."""

    term: Term
    max_skew: int
    min_domains: int
    honors_affinity: bool
    honors_taints: bool


class PeerRules(Struct, frozen=True, cache_hash=True):
    """A pod's own rules about where other pods are."""

    affinity: tuple[Term, ...]
    anti_affinity: tuple[Term, ...]
    spread: tuple[SpreadRule, ...]
    constraints: Constraints | None
    """With `spread`: they decide which nodes count."""


class Exclusive(Struct, frozen=True):
    """Something of a node that pods cannot share, such as a port or a disk."""

    code: Code
    name: str
    holds: tuple[Hashable, ...]
    shuns: tuple[Hashable, ...]
    """It conflicts with any pod on the node that `holds` one of these."""


class ClaimUse(Struct):
    """A claim that a pod mounts."""

    name: str
    template: Claim | None = None
    """What is made for the pod if there is no such claim."""
    ephemeral: bool = False


class Mounts(Struct, kw_only=True):
    """A pod's host ports and those of its volumes that matter."""

    exclusives: tuple[Exclusive, ...]
    claims: tuple[ClaimUse, ...]
    disks: tuple[tuple[str, str], ...]
    """Cloud disks that are written into the pod, by CSI driver and ID."""
    local_data: bool
    """It has a hostPath or an emptyDir on disk, and its author does not say that it may be lost."""
    created: bool
    direct: bool = False
    """Its scheduler binds no volumes."""


class Facts(Struct, gc=False):
    """One pod. Most have neither `peers` nor `mounts`."""

    namespace: str
    labels: Labels
    terminating: bool
    bound: bool
    """It is or was on a node, so to judge it is to judge its replacement."""
    peers: PeerRules | None
    mounts: Mounts | None
    features: tuple[str, ...] = ()
    """Those that its node must declare."""
    unseen_fields: tuple[str, ...] = ()


def read_facts(pod: Pod) -> Facts:
    """Called for every pod of a cluster, so the usual pod takes the shortest way through."""
    spec, metadata = pod.spec, pod.metadata
    mounts = False
    for volume in spec.volumes:
        # Tokens, ConfigMaps and Secrets decode to a bare name.
        mounts = mounts or volume != Volume(name=volume.name)
    # https://github.com/kubernetes/component-helpers/tree/v0.36.3/nodedeclaredfeatures/features
    features: tuple[str, ...] = ()
    if spec.host_network and spec.host_users is False:
        features += ("UserNamespacesHostNetworkSupport",)
    for container in spec.containers + spec.init_containers:
        for rule in container.restart_policy_rules:
            if rule.action == "RestartAllContainers":
                features += ("RestartAllContainersOnContainerExits",)
        for port in container.ports:
            mounts = mounts or spec.host_network or port.host_port > 0
    return Facts(
        metadata.namespace or "default",
        metadata.labels,
        bool(metadata.deletion_timestamp),
        bool(spec.node_name),
        _read_peer_rules(pod) if spec.affinity or spec.topology_spread_constraints else None,
        _read_mounts(pod) if mounts else None,
        features,
        spec.unseen_fields,
    )


_Written = tuple[tuple[AffinityTerm, ...], tuple[AffinityTerm, ...], tuple[Spread, ...]]


def _read_peer_rules(pod: Pod) -> PeerRules | None:
    affinity, labels = pod.spec.affinity, pod.metadata.labels
    near = affinity.pod_affinity.required if affinity else ()
    apart = affinity.pod_anti_affinity.required if affinity else ()
    spread = pod.spec.topology_spread_constraints
    spread = tuple([each for each in spread if each.when_unsatisfiable != "ScheduleAnyway"])
    if not (near or apart or spread):
        return None
    keys = [key for each in spread for key in each.match_label_keys]
    for term in near + apart:
        keys += term.match_label_keys + term.mismatch_label_keys
    return _peer_rules(
        msgspec.msgpack.encode((near, apart, spread)),  # a quick key, since dicts have no hash
        pod.namespace,
        tuple([(key, labels[key]) for key in keys if key in labels]),
        bool(keys and pod.metadata.uid),
        read_constraints(pod) if spread else None,
    )


@functools.lru_cache(maxsize=16_384)
def _peer_rules(
    encoded: bytes,
    namespace: str,
    keyed_labels: tuple[tuple[str, str], ...],
    created: bool,
    constraints: Constraints | None,
) -> PeerRules:
    near, apart, spread = msgspec.msgpack.decode(encoded, type=_Written)
    labels = dict(keyed_labels)
    return PeerRules(
        tuple(_term(each, namespace, labels, created) for each in near),
        tuple(_term(each, namespace, labels, created) for each in apart),
        tuple(_spread_rule(each, namespace, labels) for each in spread),
        constraints,
    )


def _keyed(keys: tuple[str, ...], operator: str, labels: Labels) -> list[Requirement]:
    return [Requirement(key, operator, (labels[key],)) for key in keys if key in labels]


def _term(written: AffinityTerm, namespace: str, labels: Labels, created: bool) -> Term:
    more = _keyed(written.match_label_keys, "In", labels)
    more += _keyed(written.mismatch_label_keys, "NotIn", labels)
    if created and written.label_selector:
        # The API server wrote these into the selector, from the labels that the pod had then:
        # https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/registry/core/pod/strategy.go
        merged = {(each.key, each.operator) for each in written.label_selector.match_expressions}
        more = [each for each in more if (each.key, each.operator) not in merged]
    by_label = written.namespace_selector
    return Term(
        written.topology_key,
        read_selector(written.label_selector, more),
        frozenset(written.namespaces if written.namespaces or by_label else [namespace]),
        read_selector(by_label) if by_label else None,
    )


def _spread_rule(written: Spread, namespace: str, labels: Labels) -> SpreadRule:
    selector = read_selector(written.label_selector, _keyed(written.match_label_keys, "In", labels))
    return SpreadRule(
        Term(written.topology_key, selector, frozenset([namespace])),
        written.max_skew,
        written.min_domains,
        honors_affinity=written.node_affinity_policy == "Honor",
        honors_taints=written.node_taints_policy == "Honor",
    )


def _read_mounts(pod: Pod) -> Mounts:
    volumes, annotations = pod.spec.volumes, pod.metadata.annotations
    claims = []
    for volume in volumes:
        if source := volume.persistent_volume_claim:
            claims.append(ClaimUse(source.claim_name, source.template))
        elif volume.ephemeral:
            name = f"{pod.metadata.name}-{volume.name}"
            claims.append(ClaimUse(name, volume.ephemeral.volume_claim_template, ephemeral=True))
    # https://github.com/kubernetes/autoscaler/blob/master/cluster-autoscaler/FAQ.md#what-types-of-pods-can-prevent-ca-from-removing-a-node
    disposable = annotations.get(f"{_SAFE_TO_EVICT}-local-volumes", "").split(",")
    return Mounts(
        exclusives=(*_ports(pod), *(each for volume in volumes for each in _disks(volume))),
        claims=tuple(claims),
        disks=tuple(filter(None, map(Volume.in_tree_disk, volumes))),
        local_data=annotations.get(_SAFE_TO_EVICT) != "true"
        and any(
            each.host_path or (each.empty_dir and each.empty_dir.medium != "Memory")
            for each in volumes
            if not each.name or each.name not in disposable
        ),
        created=bool(pod.metadata.uid),
        direct=pod.is_direct and not pod.spec.node_name,
    )


def _ports(pod: Pod) -> Iterator[Exclusive]:
    """https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/util/utils.go"""
    for role, container in pod.containers():
        for port in container.ports if role is not Role.INIT else ():
            number = port.host_port or (port.container_port if pod.spec.host_network else 0)
            if number > 0:
                yield _port(f"{number}/{port.protocol or 'TCP'}", port.host_ip or _ANY_ADDRESS)


@functools.lru_cache(maxsize=4096)
def _port(port: str, address: str) -> Exclusive:
    shuns = (port,) if address == _ANY_ADDRESS else ((port, address), (port, _ANY_ADDRESS))
    return Exclusive(Code.HOST_PORT, port, (port, (port, address)), shuns)


def _disks(volume: Volume) -> Iterator[Exclusive]:
    """Two pods on one node may share such a disk only to read it, and an EBS volume never.

    https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/volumerestrictions/volume_restrictions.go
    """
    disks = []
    if disk := volume.aws_elastic_block_store:
        disks.append((f"EBS volume {disk.volume_id}", False))
    if disk := volume.gce_persistent_disk:
        disks.append((f"persistent disk {disk.pd_name}", disk.read_only))
    if disk := volume.iscsi:
        disks.append((f"iSCSI target {disk.iqn}", disk.read_only))
    if disk := volume.rbd:
        image = f"RBD image {disk.pool}/{disk.image}"
        disks += [(f"{image} at {monitor}", disk.read_only) for monitor in disk.monitors]
    for name, read_only in disks:
        written = (name, "written")
        if read_only:
            yield Exclusive(Code.VOLUME_IN_USE, name, (name,), (written,))
        else:
            yield Exclusive(Code.VOLUME_IN_USE, name, (name, written), (name,))
