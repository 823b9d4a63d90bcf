"""Making pods from a template, with the names, labels and claims that a controller gives them."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.inputs import new_fields
from gpuctl.inputs.dump import BrokenPod, Dump
from gpuctl.inputs.kinds import BY_NAME
from gpuctl.inputs.kinds.base import Replicas
from gpuctl.inputs.workloads.owners import Key
from gpuctl.objects import names
from gpuctl.objects.meta import Metadata, Owner, typed
from gpuctl.objects.pods import Pod, PodStatus, with_claim_templates
from gpuctl.objects.storage import Claim

_REVISION_LABELS = (
    "pod-template-hash",
    "rollouts-pod-template-hash",
    "controller-revision-hash",
    "leaderworkerset.sigs.k8s.io/template-revision-hash",
    "batch.kubernetes.io/controller-uid",
    "controller-uid",
    "ray.io/cluster",
)


def template_of(replicas: Replicas, what: str) -> Pod:
    """The pod that a part's template describes. A malformed one is reported as invalid."""
    try:
        pod = typed(replicas.template, Pod, f"{what}, template")
    except InputError as error:
        return BrokenPod(problem=str(error))
    pod.spec.unseen_fields = new_fields.in_template(replicas.template)
    return pod


def template_like(pod: Pod) -> Pod:
    """A template made from a pod, without its booking, for a workload that the input lacks."""
    annotations = {k: v for k, v in pod.metadata.annotations.items() if "predicate" not in k}
    metadata = replace(pod.metadata, annotations=annotations)
    return replace(pod, metadata=metadata, spec=replace(pod.spec, node_name=""))


def add_pods(
    dump: Dump, key: Key, replicas: Replicas, template: Pod, number: int, peers: Sequence[Pod] = ()
) -> None:
    """Add so many pods under free names. `peers` run the same template, and lend their hashes."""
    namespace, kind, name = key
    labels = {**template.metadata.labels, **replicas.labels, **replicas.role}
    for peer in peers[:1]:
        labels |= {k: v for k, v in peer.metadata.labels.items() if k in _REVISION_LABELS}
    owners = (Owner(BY_NAME[kind].kind if kind in BY_NAME else kind, name, controller=True),)
    position, ordinal = dump.arrival.setdefault(key, len(dump.arrival)), replicas.first_ordinal
    claims = [typed(each.value, Claim, each.path) for each in replicas.claim_templates]
    gang = replicas.gang if replicas.gang and replicas.gang.binds else None
    annotations = template.metadata.annotations
    if gang:
        annotations = gang.annotations | annotations
        labels = {names.GROUP_ROLE: gang.role} | labels if gang.role else labels
    for _ in range(number):
        stem = f"{namespace}/{replicas.stem}"
        while (taken := dump.pods.get(f"{stem}-{ordinal}")) and not taken.terminal:
            ordinal += 1
        if gang:
            name = f"{gang.name}-{ordinal // gang.size}" if gang.size else gang.name
            labels = labels | {names.GROUP_LABEL: name}
        own = replicas.ordinal_labels
        metadata = Metadata(
            name=f"{replicas.stem}-{ordinal}",
            namespace=namespace,
            labels={**labels, **own(ordinal)} if own else labels,
            annotations=annotations,
            owner_references=owners,
        )
        pod = replace(template, metadata=metadata, status=PodStatus())
        if claims:
            pod = with_claim_templates(pod, claims)
        dump.pods[pod.key], dump.arrival[pod.key] = pod, position
        ordinal += 1
