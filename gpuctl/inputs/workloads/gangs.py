"""Warnings for pods that their scheduler places all together or not at all."""

from collections import Counter
from collections.abc import Iterator

from gpuctl.inputs.dump import Dump
from gpuctl.objects import names
from gpuctl.objects.pods import Pod

_MARKERS = (
    f"{names.PREFIX}group",
    "scheduling.x-k8s.io/pod-group",
    "pod-group.scheduling.sigs.k8s.io",
    "scheduling.k8s.io/group-name",
    "scheduling.volcano.sh/group-name",
    "kueue.x-k8s.io/pod-group-name",
    "gang.scheduling.koordinator.sh/name",
    "pod-group-name",
)


def gang_warnings(dump: Dump) -> Iterator[str]:
    """One for each gang with a waiting pod. Volcano and KAI also give a lone pod a group."""
    waiting = Counter(
        (pod.namespace, group)
        for pod in dump.pods.values()
        if not pod.spec.node_name and not pod.terminal and (group := _group_of(pod))
    )
    for (namespace, group), count in sorted(waiting.items()):
        stated = dump.referred.get((namespace, "PodGroup", group))
        least = stated.spec.get("minMember") if stated else None
        if (least if isinstance(least, int) else count) > 1:
            yield (
                f"the pod group {namespace}/{group} is a gang, which starts whole or not at all; "
                "its pods are placed one by one here, so if one waits, all may"
            )


def _group_of(pod: Pod) -> str | None:
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    return next((v for key in _MARKERS if (v := labels.get(key) or annotations.get(key))), None)
