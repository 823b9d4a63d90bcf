"""How the API server is told to call gpuctl, and the policies that it upholds by itself."""

from collections.abc import Iterator

from gpuctl.install import card_guard, cel
from gpuctl.install.options import SERVICE_PORTS, Options, resource
from gpuctl.install.policies import policies
from gpuctl.objects import installation, names, resource_claims
from gpuctl.objects.groups import MARKERS
from gpuctl.objects.meta import Json


def admission(options: Options) -> Iterator[Json]:
    yield from policies(options)
    if options.hide_gpus:
        yield from card_guard.policy(options)
    if options.uses_dra:
        yield _device_class()
    yield _webhooks(options)
    if "usage" in options.ports:
        yield _api_service(options)


def _device_class() -> Json:
    own = {"cel": {"expression": f"device.driver == '{resource_claims.DRIVER}'"}}
    kind = f"{resource_claims.API_VERSION}/DeviceClass"
    return resource(kind, resource_claims.DRIVER, "scheduler", spec={"selectors": [own]})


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


def _webhooks(options: Options) -> Json:
    """The webhooks. They match narrowly, so an outage holds up only pods that need gpuctl."""

    def hook(path: str, failure_policy: str, condition: str, *selectors: Json) -> Json:
        return {
            "name": f"{path.strip('/')}.{names.GROUP}",
            "admissionReviewVersions": ["v1"],
            # Admitting a GPU pod takes its place in the namespace's quota.
            "sideEffects": "None" if path == installation.HIDE_PATH else "NoneOnDryRun",
            "failurePolicy": failure_policy,
            "reinvocationPolicy": "IfNeeded",
            "timeoutSeconds": 10 if failure_policy == "Fail" else 3,
            "clientConfig": {"service": _service(options, "webhook") | {"path": path}},
            "rules": [cel.rule("CREATE", "pods")],
            "namespaceSelector": {"matchExpressions": [cel.outside(options.namespace), *selectors]},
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
    marks = " || ".join(
        f"object.metadata.?{field}.orValue({{}}).exists(k, k in {cel.strings(MARKERS)})"
        for field in ("labels", "annotations")
    )
    is_foreign = f"{cel.asks_for(foreign)} || {annotated}"
    is_marked = f"({marks} || has(dyn(object).spec.schedulingGroup))"
    has_no_gpu = f"!({cel.asks_for(names.GPU_RESOURCE_PREFIXES)})"
    hooks = []
    if options.uses_dra:
        # It comes first, so that the others see the limits. It cannot fail closed, as most claims
        # are other drivers'. A pod that it misses gets no card, and an event.
        has_claims = (
            "object.spec.?resourceClaims.orValue([]).exists(c, "
            f"!c.?resourceClaimName.orValue('').matches('{resource_claims.NAME_PATTERN}'))"
        )
        hooks.append(hook(installation.CLAIMS_PATH, "Ignore", has_claims) | {"timeoutSeconds": 10})
    hooks += [
        hook(installation.TRANSLATE_PATH, "Fail", is_foreign, opted_in),
        hook(installation.TRANSLATE_PATH, "Ignore", f"{is_marked} && {has_no_gpu}", opted_in)
        | {"name": f"members.{names.GROUP}"},
        hook(
            installation.ADMIT_PATH,
            "Fail",
            f"{cel.asks_for((names.PREFIX,))} || {member} || {with_claims}",
        ),
        # gpuctl's pods have taken room in its quota that Kubernetes does not know of.
        hook(installation.ADMIT_PATH, "Ignore", cel.asks_for(("nvidia.com/gpu",)))
        | {"name": f"quota.{names.GROUP}"},
    ]
    if options.hide_gpus:
        # Each is called even if it has nothing to do, or it would not be called again for a
        # sidecar that a later webhook adds.
        guard = {
            "rules": card_guard.RULES,
            "namespaceSelector": {"matchExpressions": card_guard.namespaces(options)},
        }
        guarded, is_gpu_pod = card_guard.IS_GUARDED, card_guard.IS_GPU_POD
        closed = hook(installation.HIDE_PATH, "Fail", f"{guarded} && {is_gpu_pod}")
        hooks += [
            hook(installation.HIDE_PATH, "Ignore", f"{guarded} && !{is_gpu_pod}") | guard,
            closed | guard | {"name": f"hide-in-gpu-pods.{names.GROUP}"},
        ]
    kind = f"{cel.API}/MutatingWebhookConfiguration"
    return resource(kind, installation.WEBHOOKS, "scheduler", webhooks=hooks)
