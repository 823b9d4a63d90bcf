"""The admission policies that protect what gpuctl writes, and keep each program to its own part."""

from collections.abc import Iterator

from gpuctl.install import cel
from gpuctl.install.cel import forbid, rule
from gpuctl.install.options import Options
from gpuctl.install.priority import PRIORITY_CLASS
from gpuctl.objects import installation, names, variables
from gpuctl.objects.meta import Json

# An agent's token names its node, from Kubernetes 1.30 on.
_OWN_NODES = "request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([])"


def policies(options: Options) -> Iterator[Json]:
    yield from _records(options)
    yield from _agents(options)
    if options.uses_dra:
        yield from _claims(options)
    if options.recreates_pods:
        yield from _lost_pods(options)
    yield from _priority(options)
    yield from _queues()
    yield from _uninstalling(options)


def _records(options: Options) -> Iterator[Json]:
    """Lets only `serve` change a pod's allocation record, and what the webhook wrote.

    A record in a new pod is harmless, because it cannot name that pod's UID.
    """
    kept = (names.ALLOCATION, names.ROOM, names.CLAIMS, *variables.PINS.values())
    kept += (installation.TRANSLATED_FROM,)
    guarded = cel.starts_with("k", kept)
    label = f"dyn({{}}).metadata.?labels[?'{installation.TRANSLATED_LABEL}'].orValue('')"
    annotations = "dyn({}).metadata.?annotations.orValue({{}})"
    same = "k in variables.old && k in variables.new && variables.old[k] == variables.new[k]"
    charged = (installation.QUOTA_TICKET, names.MODEL, names.MIG, names.MEMORY, names.COMPUTE)
    yield from cel.policy(
        "gpuctl-records",
        [rule("UPDATE", "pods", "pods/status"), rule("CREATE", "pods/binding", "bindings")],
        f"request.userInfo.username != '{options.user('scheduler')}'",
        variables={
            "new": annotations.format("object"),
            "old": f"oldObject == null ? {{}} : {annotations.format('oldObject')}",
        },
        validations=[
            forbid(
                " && ".join(
                    f"variables.{side}.all(k, !{guarded} || ({same}))" for side in ("new", "old")
                ),
                f"only gpuctl may change {names.ALLOCATION}, {names.ROOM}, the device annotations "
                f"and {installation.TRANSLATED_FROM}",
            ),
            forbid(
                f"{label.format('object')} == "
                f"(oldObject == null ? '' : {label.format('oldObject')})",
                f"only gpuctl may change the label {installation.TRANSLATED_LABEL}",
            ),
            forbid(
                f"!('{installation.QUOTA_TICKET}' in variables.old) || {cel.strings(charged)}"
                f".all(k, !(k in variables.old || k in variables.new) || ({same}))",
                "a ResourceQuota has been charged for the cards that this pod asks for; "
                "to ask for others, make a new pod",
            ),
        ],
    )


def _agents(options: Options) -> Iterator[Json]:
    """Keeps each agent to its own node's objects, which RBAC cannot do."""
    is_agent = f"request.userInfo.username == '{options.user('agent')}'"
    message = "an agent may describe only its own node"
    # A write to a Node's status can also change its metadata, and so attract or repel pods.
    same_metadata = " && ".join(
        f"dyn(object).metadata.?{field} == dyn(oldObject).metadata.?{field}"
        for field in ("labels", "annotations", "ownerReferences", "finalizers")
    )
    yield from cel.policy(
        "gpuctl-agents",
        [
            rule("UPDATE", "nodes/status"),
            rule("CREATE", "gpunodes", group=names.GROUP),
            rule("CREATE DELETE", "gpupods", group=names.GROUP),
            rule("UPDATE", "gpunodes/status", "gpupods/status", group=names.GROUP),
        ],
        is_agent,
        variables={
            "stored": "oldObject == null ? dyn(object) : dyn(oldObject)",
            "node": "request.resource.resource == 'gpupods' ? "
            "variables.stored.?spec.?nodeName.orValue('') : variables.stored.metadata.name",
        },
        validations=[
            forbid(f"variables.node in {_OWN_NODES}", message),
            forbid(
                f"request.resource.resource != 'nodes' || ({same_metadata})",
                "an agent may change only the status of its Node",
            ),
        ],
    )
    # A policy of its own, so that no other namespace's Leases pay for it.
    own_lease = f"{_OWN_NODES}.exists(n, object.metadata.name == '{names.HEARTBEAT_PREFIX}' + n)"
    yield from cel.policy(
        "gpuctl-heartbeats",
        [rule("CREATE UPDATE", "leases", group="coordination.k8s.io")],
        is_agent,
        namespaces=[{"key": cel.NAMESPACE_NAME, "operator": "In", "values": [options.namespace]}],
        validations=[forbid(own_lease, message)],
    )


def _claims(options: Options) -> Iterator[Json]:
    """Lets only `serve` give a claim cards, and keeps a second pod off a claim that has some.

    The ResourceSlices are a mirror, and any other scheduler would take them for an offer.
    """
    cards = (
        "dyn({}).?status.?allocation.?devices.?results.orValue([])"
        f".filter(r, r.driver == '{names.GROUP}')"
    )
    yield from cel.policy(
        "gpuctl-claims",
        [rule("UPDATE", "resourceclaims/status", group="resource.k8s.io")],
        f"request.userInfo.username != '{options.user('scheduler')}'",
        variables={"new": cards.format("object"), "old": cards.format("oldObject")},
        validations=[
            forbid(
                "size(variables.new) == 0 || variables.new == variables.old",
                f"only gpuctl allocates devices of {names.GROUP}; create the pod again, with a "
                f"claim of the class {names.GROUP} that exists already",
            ),
            forbid(
                "size(variables.new) == 0 || size(dyn(object).status.?reservedFor.orValue([])) < 2",
                "this claim holds another pod's GPUs; name a ResourceClaimTemplate in its place",
            ),
        ],
    )


def _lost_pods(options: Options) -> Iterator[Json]:
    """Lets only `serve` store the copy of a pod, as it creates whatever it finds stored."""
    yield from cel.policy(
        "gpuctl-lost-pods",
        [rule("CREATE UPDATE", "configmaps")],
        f"request.userInfo.username != '{options.user('scheduler')}'",
        namespaces=[{"key": cel.NAMESPACE_NAME, "operator": "In", "values": [options.namespace]}],
        validations=[
            forbid(
                f"!('{names.LOST_POD}' in object.metadata.?labels.orValue({{}}))",
                f"only gpuctl may write a ConfigMap with the label {names.LOST_POD}",
            )
        ],
    )


def _priority(options: Options) -> Iterator[Json]:
    """Keeps gpuctl's priority, which outranks every tenant's, to its own namespace."""
    yield from cel.policy(
        "gpuctl-priority",
        [rule("CREATE", "pods")],
        "",
        namespaces=[cel.outside(options.namespace)],
        validations=[
            forbid(
                f"object.spec.?priorityClassName.orValue('') != '{PRIORITY_CLASS}'",
                f"the priority class {PRIORITY_CLASS} is for the pods of gpuctl; name another",
            )
        ],
    )


def _queues() -> Iterator[Json]:
    """Keeps a namespace out of a second queue, and refuses a parent that cannot be.

    It sees the queues in pairs, so `serve` finds the rest: a longer cycle, or a missing parent.
    """
    own, old, other = (
        f"{n}.spec.?namespaces.orValue([])" for n in ("object", "oldObject", "params")
    )
    shared = f"{own}.filter(n, n in {other} && !(oldObject != null && n in {old}))"
    is_child = "object.spec.?parent.orValue('') == params.metadata.name"
    is_parent = "params.spec.?parent.orValue('') == object.metadata.name"
    yield from cel.policy(
        "gpuctl-queues",
        [rule(each, "gpuqueues", group=names.GROUP) for each in ("CREATE", "UPDATE")],
        "params.metadata.name != object.metadata.name",
        for_each="GpuQueue",
        variables={"shared": shared},
        validations=[
            {
                "expression": "size(variables.shared) == 0",
                "messageExpression": "'the namespace ' + variables.shared[0] + ' is in the "
                "GpuQueue ' + params.metadata.name + ' already; remove it from one of the two'",
            },
            {
                "expression": f"!({is_child} && size({other}) > 0)",
                "messageExpression": "'its parent ' + params.metadata.name + ' has namespaces; "
                "move them to a child of their own first'",
            },
            {
                "expression": f"!({is_parent} && size({own}) > 0)",
                "messageExpression": "'it is the parent of ' + params.metadata.name + ', so it "
                "can have no namespaces; move them to a child of their own'",
            },
            {
                "expression": f"!({is_child} && {is_parent})",
                "messageExpression": "'it and ' + params.metadata.name + ' are each the parent of "
                "the other; remove parent from one'",
            },
        ],
    )


def _uninstalling(options: Options) -> Iterator[Json]:
    """Keeps gpuctl running while it has tenants, and the definitions while they hold decisions.

    The webhooks and the APIService can always be deleted, as an outage may call for that.
    """

    def definition(plural: str) -> Json:
        deletion = rule("DELETE", "customresourcedefinitions", group="apiextensions.k8s.io")
        return deletion | {"resourceNames": [f"{plural}.{names.GROUP}"]}

    vital = {
        "matchLabels": {"app.kubernetes.io/name": "gpuctl"},
        "matchExpressions": [
            {"key": "app.kubernetes.io/component", "operator": "NotIn", "values": ["metrics"]}
        ],
    }
    roles = ("roles", "rolebindings", "clusterroles", "clusterrolebindings")
    yield from cel.policy(
        "gpuctl-tenants",
        [
            rule("DELETE", "namespaces", "serviceaccounts", "configmaps", "services"),
            rule("DELETE", "deployments", "daemonsets", group="apps"),
            rule("DELETE", *roles, group="rbac.authorization.k8s.io"),
            rule("DELETE", "priorityclasses", group="scheduling.k8s.io"),
            rule("DELETE", "customresourcedefinitions", group="apiextensions.k8s.io"),
            # The chart's pre-delete hook, so that Helm stops before it has deleted anything.
            rule("CREATE", "configmaps") | {"resourceNames": ["gpuctl-uninstall"]},
        ],
        f"request.?namespace.orValue('') in ['', 'kube-system', '{options.namespace}']",
        for_each="GpuNode",
        objects=[vital, {"matchLabels": {cel.NAMESPACE_NAME: options.namespace}}],
        validations=[
            forbid(
                "!params.?status.?hasTenants.orValue(false)",
                worded_by="'GPU pods on ' + params.metadata.name + ' still need gpuctl; first run "
                "`gpuctl drain` and `gpuctl node release` for each node. If part of gpuctl has "
                "just been deleted, install it again'",
            )
        ],
    )
    yield from cel.policy(
        "gpuctl-keep-cordons",
        [definition("gpunodes")],
        "",
        for_each="GpuNode",
        validations=[
            forbid(
                "size(params.?spec.?disabledDevices.orValue([])) == 0",
                worded_by="'it is kept, as the GpuNode ' + params.metadata.name + ' has cordons; "
                "to lose them, delete that GpuNode first'",
            )
        ],
    )
    yield from cel.policy(
        "gpuctl-keep-queues",
        [definition("gpuqueues")],
        "",
        for_each="GpuQueue",
        validations=[
            forbid(
                "false",
                worded_by="'it is kept, as the GpuQueue ' + params.metadata.name + ' exists; "
                "to lose the queues, delete them first'",
            )
        ],
    )
