"""Checking a new member against its group, as far as this replica has seen the group."""

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.groups import read_membership
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.groups import Groups
from gpuctl.scheduling.terms import disagreements
from gpuctl.text import listed


def check_member(groups: Groups, namespace: str, pod: Pod) -> list[str]:
    """Raises `InputError` if it contradicts the others. Returns warnings for what may yet come."""
    new = read_membership(pod) if pod.names_gpuctl else None
    if new is None:
        return []
    group = groups.by_key.get((namespace, new.name))
    others = [each for each, count in group.said.items() if count] if group else []
    for other in others:
        for key, theirs, own in (
            (new.minimum_key, other.minimum, new.minimum),
            (names.GROUP_WITHIN, other.within, new.within),
            (names.GROUP_NEAR, other.near, new.near),
        ):
            if theirs and own and theirs != own:
                raise InputError(
                    f'{key} is "{own}", but other members of the group {new.name} have "{theirs}"; '
                    "give all one value, or give this group another name"
                )
        for key, values in disagreements((other, new)) if new.roles or new.cut else ():
            raise InputError(
                f"it and other members of the group {new.name} disagree on {key} "
                f"({listed(values, 4)}); give all one value, or give this group another name"
            )
    if new.unfollowed:
        return [f"gpuctl does not follow {', '.join(new.unfollowed)}"]
    if any(e.minimum or e.within or e.near or e.roles or e.cut for e in (new, *others)):
        return []
    if not new.api_group:
        return [f"it waits until a member of the group {new.name} has a {new.minimum_key}"]
    if (namespace, new.name) not in groups.pod_groups and group is not None:
        return [f"it waits until the PodGroup {new.name} exists"]
    return []
