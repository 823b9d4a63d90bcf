"""Emptying cards, within their tenants' disruption budgets."""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.eviction import evict
from gpuctl.objects.budgets import Budget, Budgets
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_record
from gpuctl.operations.cordon import find_cards, set_cordon
from gpuctl.operations.progress import POLL_S, Say
from gpuctl.operations.tenants import has_cards, live_pods


async def drain(
    client: Client, node: str, gpus: Sequence[str], reason: str, timeout_s: float, say: Say
) -> None:
    """Cordon the cards, and evict until they are empty. No `gpus` means all."""
    uuids = await set_cordon(client, node, gpus, reason, say)
    now = asyncio.get_running_loop().time
    deadline, told = now() + timeout_s, set()
    await asyncio.sleep(min(POLL_S, timeout_s))  # a Binding that was on its way may still land
    while tenants := await _tenants(client, node, uuids if gpus else None):
        for pod in tenants:
            if not pod.metadata.deletion_timestamp:
                line = f"{pod.key} {await _evict(client, pod)}"
                if line not in told:
                    told.add(line)
                    say(line)
        if now() >= deadline:
            raise RunError(
                f"still there after {timeout_s:g} s: {', '.join(pod.key for pod in tenants)}; "
                "the cards stay cordoned, so run the command again"
            )
        await asyncio.sleep(POLL_S)
    say(f"{node} GPU {', '.join(gpus)} drained" if gpus else f"{node} drained")


async def rehearse(client: Client, node: str, gpus: Sequence[str], say: Say) -> None:
    """Say what `drain` would do, and change nothing."""
    _, cards = await find_cards(client, node, gpus)
    for card in cards:
        say(f"{node} GPU {card.index} {'is' if card.disabled else 'would be'} cordoned")
    tenants = await _tenants(client, node, [card.uuid for card in cards] if gpus else None)
    if not tenants:
        say("no pod would be evicted")
        return
    try:
        budgets = Budgets(await client.items(paths.budgets(), Budget))
    except ApiError as error:
        budgets = Budgets()
        say(f"disruption budgets are not considered: {error}")
    spent: Counter[str] = Counter()
    for pod in tenants:
        covering = budgets.covering(pod.namespace, pod.metadata.labels)
        say(f"{pod.key} {await _fate(client, pod, covering, spent)}")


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
    has_controller = any(owner.controller for owner in pod.metadata.owner_references)
    return "would be evicted" + ("" if has_controller else ", and nothing would replace it")


async def _ask_to_leave(client: Client, pod: Pod, *, dry_run: bool = False) -> bool:
    name = pod.metadata.name
    return await evict(client, namespace=pod.namespace, name=name, uid=pod.uid, dry_run=dry_run)


async def _evict(client: Client, pod: Pod) -> str:
    """What came of it, in words. One pod that cannot be evicted does not keep the others."""
    try:
        left = await _ask_to_leave(client, pod)
    except ApiError as error:
        if error.status not in (409, 500):  # a race for its budget, or several budgets
            raise
        return f"cannot be evicted: {error}"
    return "evicted" if left else "waits for its disruption budget"


async def _tenants(client: Client, node: str, uuids: Collection[str] | None) -> list[Pod]:
    """The pods on these cards, or with None all that ask for one."""

    def holds(pod: Pod) -> bool:
        try:
            return uuids is None or any(grant.uuid in uuids for grant in read_record(pod) or ())
        except InputError:
            return True  # an unreadable record may name any card

    return [pod for pod in await live_pods(client, node) if has_cards(pod) and holds(pod)]
