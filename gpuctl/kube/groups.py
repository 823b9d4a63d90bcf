"""Reading a running group from the API server, for programs that keep no ledger."""

import contextlib
from collections.abc import Iterable

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.objects.groups import POD_GROUP_VERSIONS, Membership, read_membership, read_pod_group
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod


class RunningGroup(Struct, eq=False):
    """The members of one group that have a node and are not leaving."""

    namespace: str
    name: str
    members: list[Pod] = []
    said: set[Membership] = set()


async def running_groups(client: Client, pods: Iterable[Pod]) -> dict[str, RunningGroup]:
    """By UID, the group of each of these pods that is a running member of one."""
    grouped = [pod for pod in pods if _membership(pod)]
    groups: dict[tuple[str, str], RunningGroup] = {}
    for namespace in sorted({pod.namespace for pod in grouped}):
        for pod in await client.items(paths.pods(namespace), Pod):
            is_running = pod.spec.node_name and not (
                pod.terminal or pod.metadata.deletion_timestamp
            )
            if is_running and pod.namespace == namespace and (said := _membership(pod)):
                group = groups.setdefault(
                    (namespace, said.name), RunningGroup(namespace, said.name)
                )
                group.members.append(pod)
                group.said.add(said)
    group_of = {pod.uid: group for group in groups.values() for pod in group.members}
    return {pod.uid: group_of[pod.uid] for pod in grouped if pod.uid in group_of}


async def read_minimum(client: Client, group: RunningGroup) -> int:
    """As its members state it, or else its PodGroup. It is 1 if nothing does."""
    if stated := [each.minimum for each in group.said if each.minimum]:
        return max(stated)
    for api_group in sorted({each.api_group for each in group.said if each.api_group}):
        for version in POD_GROUP_VERSIONS[api_group]:
            prefix = f"/apis/{api_group}/{version}"
            path = paths.path(prefix, "podgroups", group.namespace, group.name)
            if found := await client.find(path, Loose):
                return read_pod_group(found).minimum
    return 1


def _membership(pod: Pod) -> Membership | None:
    with contextlib.suppress(InputError):  # `serve` reports it
        return read_membership(pod)
    return None
