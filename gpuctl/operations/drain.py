"""Emptying cards, within their tenants' disruption budgets, of the pods that kubectl would evict.

The refusals follow https://github.com/kubernetes/kubectl/blob/v0.34.1/pkg/drain/filters.go.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence

from msgspec import Struct

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.eviction import JOB_TRACKING, disrupt, evict
from gpuctl.kube.groups import read_minimum, running_groups
from gpuctl.objects.budgets import Budget, Budgets
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_record
from gpuctl.operations.cordon import cordon, find_cards
from gpuctl.operations.progress import POLL_S, Say
from gpuctl.operations.tenants import NodePod, has_cards, live_pods
from gpuctl.text import counted, listed

_PER_NODE = ("DaemonSet", "Node")
_JOB_POLL_S = 5.0


class Allowed(Struct, frozen=True, kw_only=True):
    """kubectl's three flags, each of which accepts a loss or a pod that stays, and a respite."""

    force: bool = False
    delete_emptydir_data: bool = False
    ignore_daemonsets: bool = False
    wait_for_jobs_s: float = 0.0
    """For how long pods that end by themselves may go on. The timeout begins after that."""


async def drain(
    client: Client,
    node: str,
    gpus: Sequence[str],
    reason: str,
    allowed: Allowed,
    timeout_s: float,
    say: Say,
) -> None:
    """Cordon the cards, and evict until they are empty. No `gpus` means the whole node."""
    uuids = await cordon(client, node, gpus, reason, say)
    now = asyncio.get_running_loop().time
    jobs_until, deadline, told = now() + allowed.wait_for_jobs_s, now() + timeout_s, set()

    def say_once(line: str) -> None:
        if line not in told:
            told.add(line)
            say(line)

    await asyncio.sleep(min(POLL_S, timeout_s))  # a Binding that was on its way may still land
    while True:
        tenants, going = await _tenants(client, node, uuids if gpus else None), []
        finishing = {pod.key for pod in tenants if _is_job(pod) and now() < jobs_until}
        for pod in tenants:
            if pod.key in finishing:
                say_once(f"{pod.key} is given time to finish")
                continue
            if why := _why_it_stays(pod, allowed):
                say_once(f"{pod.key} stays: {why}")
                continue
            going.append(pod.key)
            if not pod.metadata.deletion_timestamp:
                say_once(f"{pod.key} {await _evict(client, pod)}")
        if finishing:
            pause_s = POLL_S if going else min(_JOB_POLL_S, max(0.0, jobs_until - now()))
            await asyncio.sleep(pause_s)
            deadline = now() + timeout_s
            continue
        if not going:
            break
        if now() >= deadline:
            raise RunError(
                f"still there after {timeout_s:g} s: {', '.join(going)}; "
                "the cards stay cordoned, so run the command again"
            )
        await asyncio.sleep(POLL_S)
    require_none_refused(tenants, allowed, "the cards stay cordoned")
    done = f"{node} GPU {', '.join(gpus)} drained" if gpus else f"{node} drained"
    say(f"{done}, but for {counted(len(tenants), 'pod')}" if tenants else done)


async def rehearse(
    client: Client, node: str, gpus: Sequence[str], allowed: Allowed, say: Say
) -> None:
    """Say what `drain` would do, and change nothing."""
    tenants = await foretell(client, [node], gpus, allowed, say)
    require_none_refused(tenants, allowed, "nothing was changed")


async def foretell(
    client: Client, nodes: list[str], gpus: Sequence[str], allowed: Allowed, say: Say
) -> list[NodePod]:
    """Say what draining these nodes together would do. Returns their tenants."""
    tenants = []
    for node in nodes:
        _, cards = await find_cards(client, node, gpus)
        for card in cards:
            say(f"{node} GPU {card.index} {'is' if card.disabled else 'would be'} cordoned")
        tenants += await _tenants(client, node, [card.uuid for card in cards] if gpus else None)
    if not tenants:
        say("no pod would be evicted")
        return []
    try:
        budgets = Budgets(await client.items(paths.budgets(), Budget))
    except ApiError as error:
        budgets = Budgets()
        say(f"disruption budgets are not considered: {error}")
    spent: Counter[str] = Counter()
    for pod in tenants:
        later = ", unless it ends in time" if allowed.wait_for_jobs_s and _is_job(pod) else ""
        if why := _why_it_stays(pod, allowed):
            say(f"{pod.key} would stay{later}: {why}")
        else:
            covering = budgets.covering(pod.namespace, pod.metadata.labels)
            say(f"{pod.key} {await _fate(client, pod, covering, spent)}{later}")
    try:
        for line in await _broken_groups(
            client, [p for p in tenants if not _why_it_stays(p, allowed)]
        ):
            say(line)
    except ApiError as error:
        say(f"groups are not considered: {error}")
    return tenants


async def _broken_groups(client: Client, going: Sequence[Pod]) -> list[str]:
    """In words, the groups that have their minimum now, and would not without these pods."""
    lines = []
    for group, lost in Counter((await running_groups(client, going)).values()).items():
        size, minimum = len(group.members), await read_minimum(client, group)
        if size - lost < minimum <= size and minimum > 1:
            lines.append(
                f"the group {group.namespace}/{group.name} would break: it needs {minimum} "
                f"members, and would lose {lost} of {size}"
            )
    return lines


def _is_job(pod: NodePod) -> bool:
    """Whether it is running, and will end by itself."""
    return pod.spec.restart_policy != "Always" and not pod.metadata.deletion_timestamp


def _controller_kind(pod: Pod) -> str | None:
    return next((each.kind for each in pod.metadata.owner_references if each.controller), None)


def _why_it_stays(pod: Pod, allowed: Allowed) -> str:
    """With the flag that would change that. Empty for a pod that may go."""
    kind, losses = _controller_kind(pod), {}
    if pod.metadata.deletion_timestamp:
        return ""
    if kind in _PER_NODE:
        why = f"it belongs to a {kind}, which would make it again"
        if allowed.ignore_daemonsets:
            return why
        return f"{why}; delete it yourself, or pass --ignore-daemonsets to leave it"
    if kind is None and not allowed.force:
        losses["--force"] = "nothing would replace it"
    if any(each.empty_dir for each in pod.spec.volumes) and not allowed.delete_emptydir_data:
        losses["--delete-emptydir-data"] = "its emptyDir would be lost"
    if not losses:
        return ""
    return f"{' and '.join(losses.values())}; to evict it, pass {' '.join(losses)}"


def require_none_refused(tenants: Sequence[Pod], allowed: Allowed, outcome: str) -> None:
    refused = [
        pod.key
        for pod in tenants
        if _why_it_stays(pod, allowed)
        and not (allowed.ignore_daemonsets and _controller_kind(pod) in _PER_NODE)
    ]
    if refused:
        raise RunError(f"refusing to evict {listed(refused, 10)}; {outcome}")


async def _fate(client: Client, pod: Pod, budgets: list[Budget], spent: Counter[str]) -> str:
    """See https://kubernetes.io/docs/concepts/scheduling-eviction/api-eviction/."""
    if pod.metadata.deletion_timestamp:
        return "is leaving already"
    if pod.status.phase == "Pending":  # the API server then looks at no budget
        budgets = []
    if len(budgets) > 1:
        several = ", ".join(each.metadata.name for each in budgets)
        return f"could not be evicted, since it is under several disruption budgets: {several}"
    for budget in budgets:
        if any((each.type, each.status) == ("Ready", "True") for each in pod.status.conditions):
            spent[budget.key] += 1
            allowed = spent[budget.key] <= budget.status.disruptions_allowed
        else:  # it spends none of the budget, whose policy for unhealthy pods decides
            allowed = await _ask_to_leave(client, pod, dry_run=True)
        if not allowed:
            return f"would wait for its disruption budget {budget.metadata.name}"
    if _controller_kind(pod) is None:
        return "would be evicted, and nothing would replace it"
    return "would be evicted"


async def _ask_to_leave(client: Client, pod: Pod, *, dry_run: bool = False) -> bool:
    name = pod.metadata.name
    return await evict(client, namespace=pod.namespace, name=name, uid=pod.uid, dry_run=dry_run)


async def _evict(client: Client, pod: Pod) -> str:
    """What came of it, in words. One pod that cannot be evicted does not keep the others."""
    try:
        if JOB_TRACKING in pod.metadata.finalizers:
            # The dry run spares a pod that must wait from being edited every second.
            left = await _ask_to_leave(client, pod, dry_run=True) and await disrupt(
                client, namespace=pod.namespace, name=pod.metadata.name, uid=pod.uid
            )
        else:
            left = await _ask_to_leave(client, pod)
    except ApiError as error:
        if error.status not in (409, 500):  # a race for its budget, or several budgets
            raise
        return f"cannot be evicted: {error}"
    return "evicted" if left else "waits for its disruption budget"


async def _tenants(client: Client, node: str, uuids: Collection[str] | None) -> list[NodePod]:
    """The pods on these cards, or with None all that ask for one."""

    def holds(pod: Pod) -> bool:
        try:
            return uuids is None or any(grant.uuid in uuids for grant in read_record(pod) or ())
        except InputError:
            return True  # an unreadable record may name any card

    return [pod for pod in await live_pods(client, node) if has_cards(pod) and holds(pod)]
