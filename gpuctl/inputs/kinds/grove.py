"""Grove's PodCliqueSet, which early releases call a PodGangSet.

https://github.com/ai-dynamo/grove/tree/main/operator/api/core/v1alpha1
"""

from collections.abc import Iterator

from gpuctl.errors import InputError
from gpuctl.inputs.kinds.base import Field, Gang, Replicas, Workload, merged
from gpuctl.objects.roles import MAX_MEMBERS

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
    based = [(stem, alone)]
    for group, own in zip(groups, members, strict=True):
        least = min(group["minAvailable"].number(1), group["replicas"].number(1)) if own else 0
        if len(based) + least > MAX_MEMBERS:
            limit = f"past the limit of {MAX_MEMBERS:,} pods; split it"
            raise InputError(f"{group['minAvailable'].path} is {least:,}, {limit}")
        based += [(f"{stem}-{group['name'].text()}-{index}", own) for index in range(least)]
    base = _gang(stem, based)
    yield from _pods(workload, stem, alone, base)
    for group, own in zip(groups, members, strict=True):
        for index in range(group["replicas"].number(1) if own else 0):
            prefix = f"{stem}-{group['name'].text()}-{index}"
            is_based = index < group["minAvailable"].number(1)
            yield from _pods(
                workload, prefix, own, base if is_based else _gang(prefix, [(prefix, own)])
            )


def _size(clique: Field) -> int:
    return clique["spec"]["replicas"].number(1) or 1


def _gang(name: str, sets: list[tuple[str, dict[str, Field]]]) -> Gang:
    """Each clique is a role, unless all of every one is needed anyway."""
    cliques = {f"{prefix}-{own}": each for prefix, found in sets for own, each in found.items()}
    least = {
        role: each["spec"]["minAvailable"].number(_size(each)) for role, each in cliques.items()
    }
    is_elastic = any(least[role] < _size(each) for role, each in cliques.items())
    return Gang(name, sum(least.values()), minimums=least if is_elastic else {})


def _pods(
    workload: Workload, prefix: str, cliques: dict[str, Field], gang: Gang
) -> Iterator[Replicas]:
    defaults = {"priorityClassName": workload.spec["template"]["priorityClassName"].value}
    for name, clique in cliques.items():
        template = {
            "metadata": {key: clique[key].labels() for key in ("labels", "annotations")},
            "spec": merged(defaults, clique["spec"]["podSpec"].mapping()),
        }
        labels, stem = dict([MANAGED, (NAME, workload.name)]), f"{prefix}-{name}"
        pods = Replicas(stem, _size(clique), template, labels, {CLIQUE: stem})
        pods.gang = gang._replace(role=stem if gang.minimums else "")
        yield pods
