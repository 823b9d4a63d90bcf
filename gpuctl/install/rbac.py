"""What each program may do: exactly the calls that it makes."""

from collections.abc import Iterable, Iterator

from gpuctl.install.options import Options, resource
from gpuctl.objects import installation, names, repack_lease
from gpuctl.objects.groups import NATIVE, POD_GROUP_VERSIONS
from gpuctl.objects.meta import Json
from gpuctl.scheduling.rules import KINDS, Kind

TLS_SECRET = "gpuctl-tls"
METRICS_ROLE = "gpuctl-metrics"

_RBAC = "rbac.authorization.k8s.io"
_LEASES = "coordination.k8s.io"
_ADMISSION = "admissionregistration.k8s.io"
_DRA = "resource.k8s.io"
_READ = "get list watch"


def _rule(group: str, resources: str, verbs: str, *only: str) -> Json:
    rule = {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}
    return rule | ({"resourceNames": list(only)} if only else {})


def rbac(options: Options) -> Iterator[Json]:
    events = _rule("", "events", "create")
    checks_callers = [
        _rule("authentication.k8s.io", "tokenreviews", "create"),
        _rule("authorization.k8s.io", "subjectaccessreviews", "create"),
    ]
    reads_claims, writes_claims, makes_placeholders = [], [], []
    if options.uses_dra:
        reads_claims = [_rule(_DRA, "resourceclaims", "get")]
        writes_claims = [
            _rule(_DRA, "resourceclaims", "create get patch"),
            _rule(_DRA, "resourceclaimtemplates", "get"),
            _rule(_DRA, "resourceslices", "list watch create delete"),
            # From Kubernetes 1.36 on, writing an allocation needs the second too.
            _rule(_DRA, "resourceclaims/status resourceclaims/binding", "update patch"),
        ]
    if options.settings.get("pools"):
        makes_placeholders = [_rule("", "pods", "create")]
    recreates_pods, stores_copies = [], []
    if options.recreates_pods:
        recreates_pods = [_rule("", "pods", "create")]
        stores_copies = [_rule("", "configmaps", "create get list delete")]
    yield from _account(
        options,
        "scheduler",
        everywhere=[
            events,
            _rule("", "nodes", f"{_READ} patch"),
            _rule("", "nodes/status", "patch"),
            *_placement_rules(_READ, (kind for kind in KINDS if not kind.admission)),
            _rule("", "resourcequotas", "list watch"),
            # It deletes a borrower whose budget or grace period has delayed reclaim for too long.
            _rule("", "pods", f"{_READ} patch delete"),
            _rule("", "pods/status", "patch"),
            _rule("", "pods/binding pods/eviction", "create"),
            _rule(names.GROUP, "gpunodes gpuqueues", "list watch"),
            _rule(names.GROUP, "gpuqueues/status", "patch"),
            _rule(names.GROUP, "gpupods", _READ),
            _rule(NATIVE, "podgroups/status", "patch"),
            _rule(_DRA, "deviceclasses", "list watch"),
            *writes_claims,
            *recreates_pods,
            *checks_callers,
            _rule(
                _ADMISSION,
                "mutatingwebhookconfigurations",
                f"{_READ} patch",
                installation.WEBHOOKS,
            ),
            _rule(
                "apiregistration.k8s.io",
                "apiservices",
                f"{_READ} patch",
                installation.USAGE_API_SERVICE,
            ),
        ],
        at_home=[
            # The scheduler's, the agents', and one for each namespace whose quota is upheld.
            _rule(_LEASES, "leases", "create get update"),
            _rule(_LEASES, "leases", "list watch patch", repack_lease.NAME),
            *makes_placeholders,
            *stores_copies,
            _rule("", "secrets", "create"),
            _rule("", "secrets", f"{_READ} update", TLS_SECRET),
            _on_openshift("nonroot-v2"),
        ],
    )
    for role in ("system:kube-scheduler", "system:volume-scheduler"):
        yield binding(options, "scheduler", f"gpuctl-{role.removeprefix('system:')}", role)
    reader = "extension-apiserver-authentication-reader"
    yield binding(options, "scheduler", "gpuctl-authentication-reader", reader, "kube-system")

    yield from _account(
        options,
        "controller",
        everywhere=[
            events,
            _rule("", "nodes", _READ),
            _rule("", "pods", "get list patch delete"),
            *(_rule(group, "podgroups", "get") for group in POD_GROUP_VERSIONS),
            _rule("", "pods/eviction", "create"),
            _rule(names.GROUP, "gpunodes gpupods", "list watch delete"),
            _rule(names.GROUP, "gpunodes/status", "patch"),
        ],
        at_home=[
            _rule(_LEASES, "leases", "list watch create delete"),
            _rule(_LEASES, "leases", "get update", names.CONTROLLER_LEASE),
            _on_openshift("nonroot-v2"),
        ],
    )
    kubelet = "nodes/pods nodes/proxy" if options.has_old_kubelets else "nodes/pods"
    yield from _account(
        options,
        "agent",
        everywhere=[
            events,
            _rule("", "nodes", "list watch"),
            _rule("", "nodes/status", "patch"),
            _rule("", f"{kubelet} namespaces", "get"),
            _rule("", "pods", _READ),
            _rule(names.GROUP, "gpunodes", "list watch create"),
            _rule(names.GROUP, "gpupods", f"{_READ} create delete"),
            _rule(names.GROUP, "gpunodes/status gpupods/status", "patch"),
            *reads_claims,
            *checks_callers,
        ],
        at_home=[_rule(_LEASES, "leases", "create patch"), _on_openshift("privileged")],
    )
    yield from _people()


def _people() -> Iterator[Json]:
    """Roles for those who only look: at the whole cluster, their own namespace or the metrics."""
    viewer = [
        _rule("", "nodes pods events", "get list"),
        *_placement_rules("get list", KINDS),
        _rule(_DRA, "resourceslices deviceclasses devicetaintrules", "get list"),
        _rule(_DRA, "resourceclaims resourceclaimtemplates", "get list"),
        _rule(_LEASES, "leases", "get", names.SCHEDULER_LEASE),
        _rule(names.GROUP, "gpunodes gpupods gpuqueues", _READ),
        _rule(installation.USAGE_GROUP, "gpus gpuqueueviews", _READ),
        _rule(_ADMISSION, "validatingadmissionpolicies", "get", installation.CARD_GUARD),
    ]
    yield resource(f"{_RBAC}/v1/ClusterRole", "gpuctl-viewer", "viewer", rules=viewer)
    views = _rule(installation.USAGE_GROUP, "gpuqueueviews", "get list")
    rules = [_rule(names.GROUP, "gpupods", _READ), views]
    tenant = resource(f"{_RBAC}/v1/ClusterRole", "gpuctl-tenant", "viewer", rules=rules)
    for role in ("view", "edit", "admin"):
        tenant["metadata"]["labels"][f"{_RBAC}/aggregate-to-{role}"] = "true"
    yield tenant
    rules = [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]
    yield resource(f"{_RBAC}/v1/ClusterRole", METRICS_ROLE, "metrics", rules=rules)


def _placement_rules(verbs: str, kinds: Iterable[Kind]) -> list[Json]:
    """Reading what decides, beside nodes and pods, where a pod may run and whether it may go."""
    by_group = {"policy": ["poddisruptionbudgets"]}
    by_group |= {group: ["podgroups"] for group in POD_GROUP_VERSIONS}
    for kind in kinds:
        by_group.setdefault(kind.group, []).append(kind.plural)
    return [_rule(group, " ".join(plurals), verbs) for group, plurals in by_group.items()]


def _on_openshift(constraint: str) -> Json:
    """Lets OpenShift admit a pod with a fixed user, or a privileged one. Elsewhere it is inert."""
    return _rule("security.openshift.io", "securitycontextconstraints", "use", constraint)


def _account(
    options: Options, component: str, everywhere: list[Json], at_home: list[Json]
) -> Iterator[Json]:
    name, namespace = f"gpuctl-{component}", options.namespace
    yield resource("v1/ServiceAccount", name, component, namespace)
    yield resource(f"{_RBAC}/v1/ClusterRole", name, component, rules=everywhere)
    yield binding(options, component, name, name)
    yield resource(f"{_RBAC}/v1/Role", name, component, namespace, rules=at_home)
    yield binding(options, component, name, name, namespace)


def binding(
    options: Options, component: str, name: str, role: str, namespace: str | None = None
) -> Json:
    kind = "Role" if namespace else "ClusterRole"
    account = {
        "kind": "ServiceAccount",
        "name": f"gpuctl-{component}",
        "namespace": options.namespace,
    }
    return resource(
        f"{_RBAC}/v1/{kind}Binding",
        name,
        component,
        namespace,
        roleRef={"apiGroup": _RBAC, "kind": kind, "name": role},
        subjects=[account],
    )
