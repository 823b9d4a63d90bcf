"""The parts of a Pod that gpuctl reads."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import field
from msgspec.structs import replace

from gpuctl.core.model.constraints import Toleration
from gpuctl.core.model.request import Role
from gpuctl.objects import names
from gpuctl.objects.meta import Condition, Object, Wire
from gpuctl.objects.quantity import Quantity
from gpuctl.objects.selectors import LabelSelector, NodeSelector
from gpuctl.objects.storage import Claim, ClaimSource, Volume

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Named(Wire):
    """An entry of which only the name is read."""

    name: str = ""


class ContainerClaim(Named):
    """One of its pod's DRA claims that a container uses, or just one request of that claim."""

    request: str = ""


class Resources(Wire):
    """The amounts that a container, or a pod as a whole, asks for."""

    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    claims: tuple[ContainerClaim, ...] = ()


class Port(Wire):
    """A container's port, which matters only if it is also one of the node's."""

    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = ""


class RestartRule(Wire):
    """What follows when a container exits."""

    action: str = ""


class Container(Wire):
    """An app, init or sidecar container."""

    name: str = ""
    image: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""
    restart_policy_rules: tuple[RestartRule, ...] = ()
    ports: tuple[Port, ...] = ()


class NodeAffinity(Wire):
    """The nodes that a pod requires or prefers."""

    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[Any, ...] = field(default=(), name=_PREFERRED)


class AffinityTerm(Wire):
    """Some pods, and the node label whose value a pod must, or must not, share with them."""

    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class WeightedTerm(Wire):
    """A preferred term."""

    pod_affinity_term: AffinityTerm | None = None


class PodAffinity(Wire):
    """Affinity or anti-affinity to other pods."""

    required: tuple[AffinityTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[WeightedTerm, ...] = field(default=(), name=_PREFERRED)


class Affinity(Wire):
    """`spec.affinity`."""

    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class PodClaim(Named):
    """A DRA claim, or the template of one. In a status, the claim made from the template."""

    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class Spread(Wire):
    """A topology spread constraint."""

    topology_key: str = ""
    max_skew: int = 1
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class SchedulingGroup(Wire):
    """A pod's reference to a PodGroup of Kubernetes' own, since 1.36."""

    pod_group_name: str = ""


class WorkloadRef(Wire):
    """What Kubernetes 1.35 has in place of a `SchedulingGroup`."""

    name: str = ""


class PodSpec(Wire):
    """`spec`."""

    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
    overhead: dict[str, Quantity] | None = None
    resource_claims: tuple[PodClaim, ...] = ()
    node_name: str = ""
    scheduler_name: str = ""
    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    scheduling_group: SchedulingGroup | None = None
    workload_ref: WorkloadRef | None = None
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    volumes: tuple[Volume, ...] = ()
    host_network: bool = False
    host_users: bool | None = None
    runtime_class_name: str = ""
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int | None = None
    unseen_fields: tuple[str, ...] = ()
    """No field of Kubernetes': the reader of a dump notes here those that gpuctl has never seen."""


class StateDetail(Wire):
    """Why a container is in its state."""

    reason: str = ""
    message: str = ""
    finished_at: str | None = None


class ContainerState(Wire):
    """One of three states."""

    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class Enacted(Wire):
    """What a running container really has, which trails its spec during a resize."""

    requests: dict[str, Quantity] = {}


class ContainerStatus(Wire):
    """What the kubelet reports of a container."""

    name: str = ""
    container_id: str = field(default="", name="containerID")
    state: ContainerState = field(default_factory=ContainerState)
    last_state: ContainerState = field(default_factory=ContainerState)
    resources: Enacted | None = None
    allocated_resources: dict[str, Quantity] | None = None


class PodStatus(Wire):
    """`status`."""

    phase: str = ""
    reason: str = ""
    start_time: str | None = None
    nominated_node_name: str = ""
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: PodClaim | None = None


class Pod(Object):
    """A pod from a cluster, from a manifest or from a workload's template."""

    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def namespace(self) -> str:
        return self.metadata.namespace or "default"

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.metadata.name}"

    @property
    def uid(self) -> str:
        """A hand-written pod has no UID, and its name serves as one."""
        return self.metadata.uid or self.key

    @property
    def terminal(self) -> bool:
        """Only then does it hold nothing: a pod that is being deleted may still be running."""
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def started(self) -> bool:
        """Whether any of its containers may have run."""
        statuses = (*self.status.init_container_statuses, *self.status.container_statuses)
        return self.status.phase in ("Running", "Unknown") or any(
            s.state.running or s.state.terminated or s.last_state.terminated for s in statuses
        )

    def containers(self) -> Iterator[tuple[Role, Container]]:
        """In the order in which the kubelet admits them: init containers first."""
        for container in self.spec.init_containers:
            yield Role.SIDECAR if container.restart_policy == "Always" else Role.INIT, container
        for container in self.spec.containers:
            yield Role.APP, container

    @property
    def is_direct(self) -> bool:
        return self.spec.scheduler_name == names.DIRECT_SCHEDULER

    @property
    def names_gpuctl(self) -> bool:
        """Whether any container mentions one of gpuctl's resources, rightly or wrongly."""
        return any(
            name.startswith(names.PREFIX)
            for _, container in self.containers()
            for name in (*container.resources.limits, *container.resources.requests)
        )


def with_claim_templates(pod: Pod, templates: Sequence[Claim]) -> Pod:
    """A StatefulSet's new pod, with the claims that its controller makes where none exists.

    https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/controller/statefulset/stateful_set_utils.go
    """
    made = {
        each.metadata.name: Volume(
            name=each.metadata.name,
            persistent_volume_claim=ClaimSource(f"{each.metadata.name}-{pod.metadata.name}", each),
        )
        for each in templates
    }
    others = (volume for volume in pod.spec.volumes if volume.name not in made)
    return replace(pod, spec=replace(pod.spec, volumes=(*made.values(), *others)))
