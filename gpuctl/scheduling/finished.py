"""Counting the members of a group that have succeeded, which the state does not hold."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.groups import Membership, read_membership
from gpuctl.objects.meta import epoch_s
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.groups import Group, Key
from gpuctl.scheduling.parts import Seat

_JOB_SET = "jobset.sigs.k8s.io/jobset-uid"
_STAGE_GAP_S = 600.0


def count_finished(groups: Mapping[Key, Group], succeeded: Iterable[Pod]) -> None:
    """Tell groups how many of these pods were their members, and not those of an earlier run."""
    ended = defaultdict[Key, list[Pod]](list)
    for pod in succeeded:
        with contextlib.suppress(InputError):
            if membership := read_membership(pod):
                ended[pod.namespace, membership.name].append(pod)
    for key, group in groups.items():
        own = _own(group, ended[key]) if group.members else []
        group.set_ended(tuple(map(_seat_of, own)))


def _seat_of(pod: Pod) -> Seat:
    owner = next((each.name for each in pod.metadata.owner_references), "")
    return Seat(read_membership(pod) or Membership(""), pod.metadata.labels, owner)


def _own(group: Group, ended: list[Pod]) -> list[Pod]:
    members = group.members.values()
    owners, job_sets = {p.owner_name for p in members}, {p.labels.get(_JOB_SET) for p in members}
    oldest_s = min(epoch_s(pod.created) or 0 for pod in members)

    def is_own(pod: Pod) -> bool:
        return (
            _created_s(pod) >= oldest_s
            or any(owner.name in owners for owner in pod.metadata.owner_references)
            or pod.metadata.labels.get(_JOB_SET, "") in job_sets
        )

    # A stage with no GPU, such as one that fetches data, may end before the workers are made.
    others = [pod for pod in ended if not is_own(pod)]
    last_run_s = max((_finished_s(pod) for pod in others if _names_gpu(pod)), default=-1)
    stated_s = epoch_s(group.stated.created) if group.stated else None

    def is_earlier_stage(pod: Pod) -> bool:
        if _names_gpu(pod) or _created_s(pod) <= last_run_s:
            return False
        if _JOB_SET in pod.metadata.labels:
            return False
        if stated_s is not None:
            return _created_s(pod) >= stated_s
        return oldest_s - _finished_s(pod) <= _STAGE_GAP_S

    return [pod for pod in ended if is_own(pod) or is_earlier_stage(pod)]


def _names_gpu(pod: Pod) -> bool:
    limits = (name for _, each in pod.containers() for name in each.resources.limits)
    return any(name.startswith(names.GPU_RESOURCE_PREFIXES) for name in limits)


def _created_s(pod: Pod) -> float:
    return epoch_s(pod.metadata.creation_timestamp) or 0


def _finished_s(pod: Pod) -> float:
    ends = (each.state.terminated for each in pod.status.container_statuses)
    return max([_created_s(pod), *(epoch_s(end.finished_at) or 0 for end in ends if end)])
