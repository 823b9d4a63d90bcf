"""Grove's PodCliqueSet, which early releases call a PodGangSet.

https://github.com/ai-dynamo/grove/tree/main/operator/api/core/v1alpha1
"""

from collections.abc import Iterator

from gpuctl.inputs.kinds.base import Field, Gang, Replicas, Workload, merged

GROUP = "grove.io"
NAME, CLIQUE = "app.kubernetes.io/part-of", f"{GROUP}/podclique"
MANAGED = ("app.kubernetes.io/managed-by", "grove-operator")
TOPOLOGY_NOTE = "asks to be packed into one topology domain, which is not modelled"


def clique_set(workload: Workload) -> Iterator[Replicas]:
    """The pods of each clique, in each replica of the set and of its scaling groups."""
    template = workload.spec["template"]
    cliques = {each["name"].text(): each for each in template["cliques"].elements()}
    groups = template["podCliqueScalingGroups"].elements()
    parts = (template, *cliques.values(), *groups)
    if any(each["topologyConstraint"] for each in parts):
        workload.notes.append(TOPOLOGY_NOTE)
    if any(each["resourceSharing"] for each in parts):
        workload.notes.append("is shown without the DRA claims of its `resourceSharing`")
    replicas = workload.size(workload.spec["replicas"].number(0))
    if not replicas:
        workload.notes.append("has 0 replicas, so its pods are not shown")
    for index in range(replicas if cliques else 0):
        yield from _replica(workload, f"{workload.name}-{index}", cliques, groups)


def _replica(
    workload: Workload, stem: str, cliques: dict[str, Field], groups: list[Field]
) -> Iterator[Replicas]:
    """One replica's pods. Its base starts whole, as does each further replica of a group."""
    members = [
        {
            name: cliques[name]
            for name in map(Field.text, group["cliqueNames"].elements())
            if name in cliques
        }
        for group in groups
    ]
    alone = {name: each for name, each in cliques.items() if not any(name in m for m in members)}
    base = _minimum(alone) + sum(
        _minimum(own) * min(group["minAvailable"].number(1), group["replicas"].number(1))
        for group, own in zip(groups, members, strict=True)
    )
    yield from _pods(workload, stem, alone, stem, base)
    for group, own in zip(groups, members, strict=True):
        for index in range(group["replicas"].number(1) if own else 0):
            prefix = f"{stem}-{group['name'].text()}-{index}"
            if index < group["minAvailable"].number(1):
                yield from _pods(workload, prefix, own, stem, base)
            else:
                yield from _pods(workload, prefix, own, prefix, _minimum(own))


def _size(clique: Field) -> int:
    return clique["spec"]["replicas"].number(1) or 1


def _minimum(cliques: dict[str, Field]) -> int:
    return sum(each["spec"]["minAvailable"].number(_size(each)) for each in cliques.values())


def _pods(
    workload: Workload, prefix: str, cliques: dict[str, Field], gang: str, minimum: int
) -> Iterator[Replicas]:
    defaults = {"priorityClassName": workload.spec["template"]["priorityClassName"].value}
    for name, clique in cliques.items():
        template = {
            "metadata": {key: clique[key].labels() for key in ("labels", "annotations")},
            "spec": merged(defaults, clique["spec"]["podSpec"].mapping()),
        }
        labels, stem = dict([MANAGED, (NAME, workload.name)]), f"{prefix}-{name}"
        pods = Replicas(stem, _size(clique), template, labels, {CLIQUE: stem})
        pods.gang = Gang(gang, minimum)
        if clique["spec"]["minAvailable"].number(pods.count) < min(pods.count, minimum):
            workload.notes.append("has a minimum for each clique, of which only the sum is judged")
        yield pods
