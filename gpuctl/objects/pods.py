"""The parts of a Pod that gpuctl reads."""

from collections.abc import Iterator
from typing import Any

from msgspec import field

from gpuctl.core.model.constraints import Requirement, Toleration
from gpuctl.core.model.request import Role
from gpuctl.objects import names
from gpuctl.objects.meta import Condition, Json, Object, Wire
from gpuctl.objects.quantity import Quantity


class Resources(Wire):
    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}


class Port(Wire):
    host_port: int = 0


class Container(Wire):
    name: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""
    ports: tuple[Port, ...] = ()


class SelectorTerm(Wire):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Wire):
    node_selector_terms: tuple[SelectorTerm, ...] = ()


class NodeAffinity(Wire):
    required: NodeSelector | None = field(
        default=None, name="requiredDuringSchedulingIgnoredDuringExecution"
    )
    preferred: tuple[Any, ...] = field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class PodAffinity(Wire):
    required: tuple[Any, ...] = field(
        default=(), name="requiredDuringSchedulingIgnoredDuringExecution"
    )
    preferred: tuple[Any, ...] = field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class Affinity(Wire):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class Named(Wire):
    name: str = ""


class Spread(Wire):
    when_unsatisfiable: str = "DoNotSchedule"


class Volume(Wire):
    persistent_volume_claim: Json | None = None


class PodSpec(Wire):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
    overhead: dict[str, Quantity] | None = None
    resource_claims: tuple[Named, ...] = ()
    node_name: str = ""
    scheduler_name: str = ""
    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    volumes: tuple[Volume, ...] = ()


class StateDetail(Wire):
    reason: str = ""
    message: str = ""


class ContainerState(Wire):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(Wire):
    name: str = ""
    container_id: str = field(default="", name="containerID")
    state: ContainerState = field(default_factory=ContainerState)
    last_state: ContainerState = field(default_factory=ContainerState)


class PodStatus(Wire):
    phase: str = ""
    reason: str = ""
    start_time: str | None = None
    nominated_node_name: str = ""
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object):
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
    def names_gpuctl(self) -> bool:
        """Whether any container mentions one of gpuctl's resources, rightly or wrongly."""
        return any(
            name.startswith(names.PREFIX)
            for _, container in self.containers()
            for name in (*container.resources.limits, *container.resources.requests)
        )
