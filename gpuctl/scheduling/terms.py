"""What a group's members, and its PodGroup, agree on."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.booking import peak
from gpuctl.core.model.request import Request
from gpuctl.objects import names
from gpuctl.objects.foreign_roles import KUEUE_INDEX, Resources, Tree
from gpuctl.objects.groups import KAI, MAX_MEMBERS, VOLCANO, Membership, PodGroup
from gpuctl.objects.roles import Role, indivisible
from gpuctl.scheduling.rules import Unknown
from gpuctl.text import listed

POD_GROUPS = Unknown("pod group", "kubectl get podgroups -A -o json")


class Terms(Struct, frozen=True):
    """When a group may start, and where."""

    minimum: int = 1
    within: str = ""
    near: str = ""
    problem: str = ""
    """Why no member can be placed until somebody acts, with the fix."""
    unknown: tuple[Unknown, ...] = ()
    """With no command, a term that gpuctl does not follow."""
    roles: tuple[Role, ...] = ()
    least_parts: int | None = None
    """How many of the outermost roles must have their minimum. None means all."""
    is_nested: bool = False
    """Whether members beyond the minimum still depend on each other, as those of a segment do."""

    @property
    def has_parts(self) -> bool:
        return bool(self.roles) or self.is_nested

    @property
    def unfollowed(self) -> list[str]:
        return [each.rule for each in self.unknown if not each.command]


@functools.lru_cache(maxsize=4096)
def agree(
    said: tuple[Membership, ...],
    stated: PodGroup | None,
    *,
    complete: bool,
    alone: bool,
    huge: bool,
    is_new: bool,
    for_resources: tuple[float, float],
) -> Terms:
    """gpuctl's own annotations outrank a PodGroup. `for_resources` is from `members_for`."""
    if huge:
        return Terms(problem=f"it has more than {2 * MAX_MEMBERS:,} pods; split it")
    for key, values in disagreements(said):
        problem = f"its members disagree on {key} ({listed(values, 4)}); give all one value"
        return Terms(problem=problem)
    first = said[0] if said else Membership("")
    minimum = next((each.minimum for each in said if each.minimum), None)
    roles = {role.name: role for each in said for role in each.roles}
    terms = Terms(
        minimum or 1,
        max((each.within for each in said), default=""),
        max((each.near for each in said), default=""),
        unknown=_named(term for each in said for term in each.unfollowed),
        roles=tuple(roles[name] for name in sorted(roles)),
        is_nested=any(each.cut for each in said),
    )
    if first.api_group and stated is not None:
        if stated.problem and not (minimum or roles):
            return Terms(problem=f"in its PodGroup, {stated.problem}")
        terms = _with_pod_group(terms, stated, minimum, for_resources, is_new)
    elif not (minimum or roles):
        if first.api_group:
            return _without_pod_group(terms, said, complete, alone)
        if said and not (terms.within or terms.near or terms.is_nested):
            fix = f"give each a {first.minimum_key}"
            return Terms(problem=f"no member says how many must start together; {fix}")
    return _finished(terms, said, is_new)


def disagreements(said: Iterable[Membership]) -> Iterator[tuple[str, list[str]]]:
    """Each term to which these members give several values, and those."""
    values = defaultdict[str, set[str]](set)
    minimum_key = ""
    for each in said:
        minimum_key = minimum_key or each.minimum_key
        values[minimum_key].add(str(each.minimum or ""))
        values[names.GROUP_WITHIN].add(each.within)
        values[names.GROUP_NEAR].add(each.near)
        values[f"{names.ROLE_SEGMENTS}{_of(each.role)}"].add(str(each.cut or ""))
        for role in each.roles:
            values[f"{names.ROLE_MIN}{_of(role.name)}"].add(str(role.minimum))
    for key, found in values.items():
        if len(given := found - {""}) > 1:
            yield key, sorted(given, key=lambda each: (each.isdigit() and int(each), each))


def least_members(roles: Sequence[Role], least_parts: int | None) -> dict[str, int]:
    """The fewest members with which each role has its minimum. The blank name is the group's."""
    children, least = defaultdict[str, list[Role]](list), dict[str, int]()
    for role in roles:
        children[role.parent].append(role)

    def visit(role: Role) -> int:
        own = sorted(map(visit, children[role.name]))[: role.least_parts]
        subgroups = role.subgroup_size * (role.least_parts or 0)
        least[role.name] = max(role.minimum, sum(own), subgroups)
        return least[role.name]

    visit(Role("", least_parts=least_parts))
    return least


def resources_of(request: Request) -> Resources:
    """What a member adds to a PodGroup's `minResources`."""
    shape = request.shape
    asks = shape.asks or next((asks for _, asks in shape.foreign), ())
    cards = peak([(ask.role, ask.count) for ask in asks])
    return cards, shape.host.cpu_milli, shape.host.memory_bytes


@functools.lru_cache(maxsize=1024)
def members_for(wanted: Resources, sizes: tuple[tuple[Resources, int], ...]) -> tuple[float, float]:
    """How many of these members add up to so much, at best and at worst; infinity if all do not.

    Those with no card come first in both, since they count as soon as they exist.
    """
    hosts = [(size, count) for size, count in sizes if not size[0]]
    others = [(size, count) for size, count in sizes if size[0]]

    def count(position: int, largest_first: bool) -> float:
        left, members = wanted[position], 0
        ordered = sorted(others, key=lambda each: each[0][position], reverse=largest_first)
        for size, number in (*hosts, *ordered):
            if left > 0:
                taken = min(number, -(-left // size[position])) if size[position] else number
                left, members = left - taken * size[position], members + taken
        return math.inf if left > 0 else members

    best, worst = (max(count(n, order) for n in range(len(wanted))) for order in (True, False))
    return best, worst


def _with_pod_group(
    terms: Terms,
    stated: PodGroup,
    own_minimum: int | None,
    for_resources: tuple[float, float],
    is_new: bool,
) -> Terms:
    tree, minimum = stated.tree, own_minimum or stated.minimum
    unfollowed = [f"terms ({stated.problem})"] if stated.problem else list(tree.unfollowed)
    implied = least_members(tree.roles, tree.least_parts)[""]
    if tree.roles and (terms.roles or (own_minimum and implied > own_minimum)):
        unfollowed.append("roles, which gpuctl's annotations outrank")
        tree = Tree(within=tree.within, near=tree.near)
    best, worst = (0, 0) if own_minimum else for_resources
    fewest = int(best) if best < math.inf else 0
    if is_new:  # as in Volcano, it is a condition for starting, and not for going on
        minimum = max(minimum, fewest)
    # Pods that do not exist yet, or a choice among pods of several sizes, decide whether it is met.
    if worst > max(minimum, implied, fewest):
        unfollowed.append("minResources")
    return replace(
        terms,
        minimum=minimum,
        within=terms.within or tree.within,
        near=terms.near or tree.near,
        unknown=terms.unknown + _named(f"its PodGroup's {each}" for each in unfollowed),
        roles=terms.roles or tree.roles,
        least_parts=tree.least_parts,
    )


def _without_pod_group(
    terms: Terms, said: tuple[Membership, ...], complete: bool, alone: bool
) -> Terms:
    if complete:
        fix = f'create it, or add the annotation {names.GROUP_MIN}: "N" to each member'
        return Terms(problem=f"its PodGroup does not exist; {fix}")
    if alone and said[0].api_group in (VOLCANO, KAI):  # these give every pod a group
        return replace(terms, unknown=(POD_GROUPS, *terms.unknown))
    problem = f"its PodGroup is missing from the input; add `{POD_GROUPS.command}`"
    return Terms(problem=problem, unknown=(POD_GROUPS,))


def _finished(terms: Terms, said: tuple[Membership, ...], is_new: bool) -> Terms:
    """Draw the consequences of its roles and segments."""
    roles, cuts = terms.roles, {each.cut for each in said}
    minimum = max(terms.minimum, least_members(roles, terms.least_parts)[""])
    if minimum > MAX_MEMBERS:
        fix = f"past the limit of {MAX_MEMBERS:,}; split the group"
        return Terms(problem=f"its roles' minimums add up to {minimum:,} pods, {fix}")
    outer = cut.levels[0] if len(cuts) == 1 and (cut := cuts.pop()) else None
    is_in_doubt = is_new and minimum > 1 and outer and outer.is_whole
    if outer and is_in_doubt and (why := indivisible("its minimum", minimum, outer.size)):
        return Terms(problem=f"{why}, or create its members that have no segments")
    is_nested = terms.is_nested or terms.least_parts is not None
    for role in roles:
        is_nested |= bool(role.within or role.near or role.subgroup_size)
        is_nested |= role.least_parts is not None
    said_roles = {each.role for each in said}
    if not is_nested and len(roles) == 1 and said_roles == {roles[0].name}:
        roles = ()  # the group's own minimum says it all
    if len(said_roles) > 1 and any(e.cut and e.cut.index_label == KUEUE_INDEX for e in said):
        unknown = _named(["where Kueue's slices begin, in a group of several pod sets"])
        terms = replace(terms, unknown=terms.unknown + unknown)
    return replace(terms, minimum=minimum, roles=roles, is_nested=is_nested)


def _named(unfollowed: Iterable[str]) -> tuple[Unknown, ...]:
    return tuple(Unknown(each, "") for each in dict.fromkeys(unfollowed))


def _of(role: str) -> str:
    return f" of the role {role}" if role else ""
