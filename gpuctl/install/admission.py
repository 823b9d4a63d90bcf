"""How the API server is told to call gpuctl, and to protect what gpuctl writes."""

import json
from collections.abc import Iterator

from gpuctl.install.options import SERVICE_PORTS, Options, resource
from gpuctl.objects import installation, names, resource_claims, variables
from gpuctl.objects.meta import Json

_API = "admissionregistration.k8s.io/v1"
_SYSTEM_NAMESPACES = ("kube-system", "gpu-operator", "nvidia-gpu-operator")


def admission(options: Options) -> Iterator[Json]:
    yield from _record_policy(options)
    yield from _agent_policy(options)
    yield from _queue_policy()
    yield _webhooks(options)
    if "usage" in options.ports:
        yield _api_service(options)


def _service(options: Options, port: str) -> Json:
    return {
        "namespace": options.namespace,
        "name": installation.SERVICE,
        "port": SERVICE_PORTS[port],
    }


def _api_service(options: Options) -> Json:
    return resource(
        "apiregistration.k8s.io/v1/APIService",
        installation.USAGE_API_SERVICE,
        "scheduler",
        spec={
            "group": installation.USAGE_GROUP,
            "version": installation.USAGE_VERSION,
            "service": _service(options, "usage"),
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
        },
    )


def _rule(operation: str, *resources: str, group: str = "") -> Json:
    return {
        "apiGroups": [group],
        "apiVersions": ["*"],
        "operations": [operation],
        "resources": list(resources),
    }


def _starts_with(variable: str, prefixes: tuple[str, ...]) -> str:
    return f"{json.dumps(list(prefixes))}.exists(p, {variable}.startsWith(p))"


def _asks_for(prefixes: tuple[str, ...], pod: str = "object") -> str:
    named = " || ".join(
        f"c.?resources.?{field}.orValue({{}}).exists(r, {_starts_with('r', prefixes)})"
        for field in ("limits", "requests")
    )
    lists = f"{pod}.spec.?containers.orValue([]) + {pod}.spec.?initContainers.orValue([])"
    return f"({lists}).exists(c, {named})"


def _webhooks(options: Options) -> Json:
    """The webhooks. They match narrowly, so an outage holds up only pods that need gpuctl."""

    def outside(*namespaces: str) -> Json:
        return {
            "key": "kubernetes.io/metadata.name",
            "operator": "NotIn",
            "values": list(namespaces),
        }

    def hook(path: str, failure_policy: str, condition: str, *selectors: Json) -> Json:
        return {
            "name": f"{path.strip('/')}.{names.GROUP}",
            "admissionReviewVersions": ["v1"],
            # Translating a pod takes its place in the namespace's quota.
            "sideEffects": "NoneOnDryRun" if path == installation.TRANSLATE_PATH else "None",
            "failurePolicy": failure_policy,
            "reinvocationPolicy": "IfNeeded",
            "timeoutSeconds": 10 if failure_policy == "Fail" else 3,
            "clientConfig": {"service": _service(options, "webhook") | {"path": path}},
            "rules": [_rule("CREATE", "pods")],
            "namespaceSelector": {"matchExpressions": [outside(options.namespace), *selectors]},
            "matchConditions": [{"name": "concerned", "expression": condition}],
        }

    foreign = tuple(prefix for prefix in names.GPU_RESOURCE_PREFIXES if prefix != names.PREFIX)
    annotated = "'alibabacloud.com/gpu-count' in object.metadata.?annotations.orValue({})"
    member = f"'{names.GROUP_LABEL}' in object.metadata.?labels.orValue({{}})"
    opted_in = {"key": installation.TRANSLATE_LABEL, "operator": "In", "values": ["true"]}
    # Also a pod that asks for no GPU must be kept from another's claim, and be given the profile
    # that can allocate its own.
    with_claims = (
        "object.spec.?resourceClaims.orValue([]).exists(c, "
        f"c.?resourceClaimName.orValue('').matches('{resource_claims.NAME_PATTERN}') || "
        f"object.spec.?schedulerName.orValue('') == '{names.SCHEDULER}')"
    )
    hooks = [
        hook(installation.TRANSLATE_PATH, "Fail", f"{_asks_for(foreign)} || {annotated}", opted_in),
        hook(
            installation.ADMIT_PATH,
            "Fail",
            f"{_asks_for((names.PREFIX,))} || {member} || {with_claims}",
        ),
    ]
    template = "object.spec.template"
    gpu_job = (
        f"{_asks_for((names.PREFIX, 'nvidia.com/gpu'), template)} || "
        f"'{names.GROUP_LABEL}' in {template}.?metadata.?labels.orValue({{}})"
    )
    # It fails open: without the rule that it adds, a Job still runs.
    jobs = hook(installation.JOBS_PATH, "Ignore", gpu_job)
    hooks.append(jobs | {"rules": [_rule("CREATE", "jobs", group="batch")]})
    if options.hide_gpus:
        guarded = {"key": installation.SEE_GPUS_LABEL, "operator": "NotIn", "values": ["true"]}
        hooks.append(
            hook(installation.HIDE_PATH, "Ignore", "true", guarded, outside(*_SYSTEM_NAMESPACES))
        )
    return resource(
        f"{_API}/MutatingWebhookConfiguration", installation.WEBHOOKS, "scheduler", webhooks=hooks
    )


def _policy(name: str, rules: list[Json], condition: str, **body: object) -> Iterator[Json]:
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": rules},
        "matchConditions": [{"name": "caller", "expression": condition}],
        **body,
    }
    yield resource(f"{_API}/ValidatingAdmissionPolicy", name, "admission", spec=spec)
    binding = {"policyName": name, "validationActions": ["Deny"]}
    yield resource(f"{_API}/ValidatingAdmissionPolicyBinding", name, "admission", spec=binding)


def _record_policy(options: Options) -> Iterator[Json]:
    """Lets only `serve` change a pod's allocation record, and what the webhook wrote.

    A record in a new pod is harmless, because it cannot name that pod's UID.
    """
    kept = (names.ALLOCATION, *variables.PINS.values(), installation.TRANSLATED_FROM)
    guarded = _starts_with("k", kept)
    label = f"dyn({{}}).metadata.?labels[?'{installation.TRANSLATED_LABEL}'].orValue('')"
    annotations = "dyn({}).metadata.?annotations.orValue({{}})"
    same = "k in variables.old && k in variables.new && variables.old[k] == variables.new[k]"
    yield from _policy(
        "gpuctl-records",
        [
            _rule("UPDATE", "pods", "pods/status"),
            _rule("CREATE", "pods/binding", "bindings"),
        ],
        f"request.userInfo.username != '{options.user('scheduler')}'",
        variables=[
            {"name": "new", "expression": annotations.format("object")},
            {
                "name": "old",
                "expression": f"oldObject == null ? {{}} : {annotations.format('oldObject')}",
            },
        ],
        validations=[
            {
                "expression": " && ".join(
                    f"variables.{side}.all(k, !{guarded} || ({same}))" for side in ("new", "old")
                ),
                "message": f"only gpuctl may change {names.ALLOCATION}, the device annotations "
                f"and {installation.TRANSLATED_FROM}",
                "reason": "Forbidden",
            },
            {
                "expression": f"{label.format('object')} == "
                f"(oldObject == null ? '' : {label.format('oldObject')})",
                "message": f"only gpuctl may change the label {installation.TRANSLATED_LABEL}",
                "reason": "Forbidden",
            },
        ],
    )


def _agent_policy(options: Options) -> Iterator[Json]:
    """Keeps each agent to its own node, which RBAC cannot do, by the node that its token names."""
    own = "request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([])"
    yield from _policy(
        "gpuctl-agents",
        [
            _rule("UPDATE", "nodes/status"),
            _rule("CREATE", "gpunodes", group=names.GROUP),
            _rule("UPDATE", "gpunodes/status", group=names.GROUP),
        ],
        f"request.userInfo.username == '{options.user('agent')}'",
        validations=[
            {
                "expression": f"object.metadata.name in {own}",
                "message": "an agent may describe only its own node",
                "reason": "Forbidden",
            }
        ],
    )


def _queue_policy() -> Iterator[Json]:
    """Keeps a namespace out of a second queue. Every GpuQueue is a parameter of the policy."""
    rules = [_rule(each, "gpuqueues", group=names.GROUP) for each in ("CREATE", "UPDATE")]
    kept = "oldObject != null && n in oldObject.spec.namespaces"
    shared = f"object.spec.namespaces.filter(n, n in params.spec.namespaces && !({kept}))"
    policy, binding = _policy(
        "gpuctl-queues",
        rules,
        "params.metadata.name != object.metadata.name",
        # Only this check is lost while the API server has yet to learn of the kind.
        failurePolicy="Ignore",
        paramKind={"apiVersion": names.API_VERSION, "kind": "GpuQueue"},
        variables=[{"name": "shared", "expression": shared}],
        validations=[
            {
                "expression": "size(variables.shared) == 0",
                "messageExpression": "'the namespace ' + variables.shared[0] + ' is in the "
                "GpuQueue ' + params.metadata.name + ' already; remove it from one of the two'",
            }
        ],
    )
    binding["spec"]["paramRef"] = {"selector": {}, "parameterNotFoundAction": "Allow"}
    yield from (policy, binding)
