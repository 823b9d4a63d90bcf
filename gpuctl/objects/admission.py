"""The objects by which the API server changes or refuses a new pod."""

from msgspec import field

from gpuctl.core.model.constraints import Toleration
from gpuctl.objects.meta import Object, Wire
from gpuctl.objects.quantity import Quantity


class _Overhead(Wire):
    pod_fixed: dict[str, Quantity] = {}


class _Scheduling(Wire):
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class RuntimeClass(Object):
    """A container runtime: what it costs each pod, and which nodes have it."""

    overhead: _Overhead = field(default_factory=_Overhead)
    scheduling: _Scheduling = field(default_factory=_Scheduling)


class PriorityClass(Object):
    """Read here for its default alone, which decides a quota's scope."""

    global_default: bool = False
    value: int = 0


class Scope(Wire):
    """A condition on the pods that a quota counts."""

    scope_name: str = ""
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class _ScopeSelector(Wire):
    match_expressions: tuple[Scope, ...] = ()


class _QuotaSpec(Wire):
    hard: dict[str, Quantity] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = field(default_factory=_ScopeSelector)


class _QuotaStatus(Wire):
    used: dict[str, Quantity] = {}


class ResourceQuota(Object):
    """The most that a namespace's pods may ask for together."""

    spec: _QuotaSpec = field(default_factory=_QuotaSpec)
    status: _QuotaStatus = field(default_factory=_QuotaStatus)

    @property
    def scopes(self) -> tuple[Scope, ...]:
        """A pod is counted if it meets all of these."""
        return (*map(Scope, self.spec.scopes), *self.spec.scope_selector.match_expressions)


class Limit(Wire):
    """Bounds and defaults for each container, or bounds for each pod or claim."""

    type: str = ""
    min: dict[str, Quantity] = {}
    max: dict[str, Quantity] = {}
    default: dict[str, Quantity] = {}
    default_request: dict[str, Quantity] = {}
    max_limit_request_ratio: dict[str, Quantity] = {}


class _LimitRangeSpec(Wire):
    limits: tuple[Limit, ...] = ()


class LimitRange(Object):
    """A namespace's bounds on the size of one pod."""

    spec: _LimitRangeSpec = field(default_factory=_LimitRangeSpec)
