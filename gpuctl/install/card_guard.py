"""No booking, no card: `objects/visibility.py` in CEL, which also holds while gpuctl is down."""

from collections.abc import Iterator

from gpuctl.install import cel
from gpuctl.install.options import Options
from gpuctl.objects import installation, names, variables, visibility
from gpuctl.objects.meta import Json

RULES = [cel.rule("CREATE", "pods"), cel.rule("UPDATE", "pods/ephemeralcontainers")]
IS_GPU_POD = cel.asks_for((names.PREFIX,))

_ANNOTATIONS = "object.metadata.?annotations.orValue({})"
_IS_DAEMON = (
    "object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'DaemonSet') && "
    "object.spec.?volumes.orValue([]).exists(v, has(v.hostPath))"
)
# With a node's name in it, a new pod would not pass through that scheduler at all.
_IS_KAIS = (
    f"object.spec.?schedulerName.orValue('') in {cel.strings(visibility.KAI_SCHEDULERS)} && "
    f"{cel.strings(visibility.KAI_ANNOTATIONS)}.exists(k, k in {_ANNOTATIONS}) && "
    "(oldObject != null || object.spec.?nodeName.orValue('') == '')"
)
IS_GUARDED = f"!('{visibility.MIRROR}' in {_ANNOTATIONS} || ({_IS_DAEMON}) || ({_IS_KAIS}))"


def namespaces(options: Options) -> list[Json]:
    """The terms that select the guarded namespaces."""
    return [
        cel.outside(options.namespace, *visibility.SYSTEM_NAMESPACES),
        {"key": installation.SEE_GPUS_LABEL, "operator": "NotIn", "values": ["true"]},
    ]


def _limited(test: str) -> str:
    limits = "c.?resources.?limits.orValue({})"
    return f"{limits}.exists(r, {test} && c.resources.limits[r] != '0')"


def policy(options: Options) -> Iterator[Json]:
    """Refuses what a manifest itself says. What an image says, only the webhook can undo."""
    devices = f"c.?env.orValue([]).filter(e, e.name == '{variables.DEVICES}')"
    hiding = cel.strings(visibility.HIDING_VALUES)
    anothers = (
        f"r.matches('{visibility.GPU_RESOURCE}') && !r.matches('{visibility.NOT_ANOTHERS_GPU}')"
    )
    earlier = "oldObject.spec.?ephemeralContainers.orValue([])"
    old_value = "oldObject.metadata.?annotations[?k].orValue('')"
    label = f"An administrator can exempt a namespace with {installation.SEE_GPUS_LABEL}=true"

    def none_of(variable: str, words: str) -> Json:
        message = f"{words}. {label}".replace("NAME", f"' + variables.{variable}[0] + '")
        return cel.forbid(f"size(variables.{variable}) == 0", worded_by=f"'{message}'")

    yield from cel.policy(
        installation.CARD_GUARD,
        [*RULES, cel.rule("UPDATE", "pods")],
        IS_GUARDED,
        namespaces=namespaces(options),
        variables={
            "isGpuPod": IS_GPU_POD,
            # Those that exist cannot be changed, and their pods must still be editable.
            "added": f"oldObject == null ? dyn({cel.containers_of('object')}) : "
            "dyn(object.spec.?ephemeralContainers.orValue([])"
            f".filter(c, !{earlier}.exists(o, o.name == c.name)))",
            "unbooked": f"variables.added.filter(c, !{_limited(f'r == {names.GPU!r}')} && "
            f"(variables.isGpuPod || !{_limited(anothers)}))",
            "byVariable": f"variables.unbooked.filter(c, {devices}.exists(e, has(e.valueFrom) || "
            f"!(e.?value.orValue('') in {hiding}))).map(c, c.name)",
            "byImage": f"variables.unbooked.filter(c, variables.isGpuPod && size({devices}) == 0)"
            ".map(c, c.name)",
            "byMount": "variables.added.filter(c, c.?volumeMounts.orValue([]).exists(m, "
            f"m.mountPath.contains('{visibility.MOUNT_FOLDER}'))).map(c, c.name)",
            "byAnnotation": f"{_ANNOTATIONS}.filter(k, k.matches('{visibility.CDI_KEY}') && "
            f"object.metadata.annotations[k].matches('{visibility.CDI_VALUE}') && "
            f"(oldObject == null || {old_value} != object.metadata.annotations[k]))",
        },
        validations=[
            none_of(
                "byVariable",
                f"container NAME sets {variables.DEVICES} but asks for no GPU; "
                f"remove it, or add {names.GPU}: 1",
            ),
            none_of(
                "byImage",
                "container NAME asks for no GPU, and could see every card; "
                f"set {variables.DEVICES} to {variables.NO_DEVICES} in it",
            ),
            none_of(
                "byMount",
                f"container NAME asks for cards by a mount under {visibility.MOUNT_FOLDER}; "
                f"remove it, and ask with {names.GPU}",
            ),
            none_of(
                "byAnnotation",
                f"the annotation NAME asks for cards; remove it, and ask with {names.GPU}",
            ),
        ],
    )
