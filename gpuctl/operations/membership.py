"""Handing nodes to gpuctl, and taking them back. One node's trouble does not stop the others."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import STRATEGIC_PATCH, ApiError, Client
from gpuctl.objects import names
from gpuctl.objects.cordons import read_cordons
from gpuctl.objects.installation import ENABLED_LABEL
from gpuctl.objects.meta import Loose
from gpuctl.objects.nodes import NodeObject
from gpuctl.operations import conflicts
from gpuctl.operations.cordon import cordon
from gpuctl.operations.probe import ProbeOptions, probe
from gpuctl.operations.progress import POLL_S, Say, wait_for
from gpuctl.operations.tenants import has_cards, is_agent, live_pods
from gpuctl.text import counted, listed, quoted

_WAIT_S = 120.0
_AT_ONCE = 32


async def select_nodes(client: Client, named: Sequence[str], selector: str) -> list[NodeObject]:
    """The named nodes, or else those that match. A wrong name is found before anything changes."""
    nodes = []
    for name in dict.fromkeys(named):
        if not name or (node := await client.find(paths.nodes(name), NodeObject)) is None:
            raise InputError(f"there is no node {quoted(name)}; see `kubectl get nodes`")
        nodes.append(node)
    if named:
        return nodes
    try:
        nodes = await client.items(paths.nodes(), NodeObject, {"labelSelector": selector})
    except ApiError as error:
        if error.status == 400:
            raise InputError(f"{quoted(selector)} is not a label selector: {error}") from error
        raise
    if not nodes:
        fix = "see `kubectl get nodes --show-labels`"
        raise InputError(f"no node matches {quoted(selector)}; {fix}")
    return nodes


async def adopt(
    client: Client,
    nodes: Sequence[NodeObject],
    namespace: str,
    say: Say,
    warn: Say,
    *,
    dry_run: bool,
    probing: ProbeOptions | None = None,
) -> None:
    """Label each node on which nothing is in the way, and then probe those if asked to."""
    by_name, batch = {node.metadata.name: node for node in nodes}, Batch(len(nodes), say)
    around = await conflicts.read_surroundings(client, namespace, warn)

    async def label(name: str) -> None:
        node = by_name[name]
        for warning in conflicts.warnings(node, around):
            warn(f"{name}: {warning}")
        batch.require_none(
            name, "adopted", [*conflicts.blockers(node, await live_pods(client, name), around)]
        )
        if not dry_run:
            await client.patch(paths.nodes(name), {"metadata": {"labels": {ENABLED_LABEL: "true"}}})
        tense = (
            "would be" if dry_run and node.metadata.labels.get(ENABLED_LABEL) != "true" else "is"
        )
        say(f"{name} {tense} labelled {ENABLED_LABEL}=true, to run the agent")

    async def prove(name: str) -> None:
        assert probing is not None
        say(f"{name} would get a probe pod" if dry_run else await probe(client, name, probing))

    await batch.run(label, list(by_name), at_once=1)
    if probing:
        await batch.run(prove, [name for name in by_name if name not in batch.failures], _AT_ONCE)
    batch.conclude()


async def release(
    client: Client, nodes: Sequence[NodeObject], namespace: str, say: Say, *, dry_run: bool
) -> None:
    """Take gpuctl off each node that has no tenants. It can be run again after any interruption."""
    batch = Batch(len(nodes), say)

    async def check(name: str) -> None:
        fix = f"must restart; run `gpuctl drain {name}`"
        holders = filter(has_cards, await live_pods(client, name))
        batch.require_none(name, "released", [f"{p.key} holds a card and {fix}" for p in holders])

    async def let_go(name: str) -> None:
        await check(name)
        if dry_run:
            say(f"{name} would lose its agent, gpuctl's capacity, its slices and its GpuNode")
            return
        if await client.find(paths.gpunodes(name), Loose):
            await cordon(client, name, (), "the node is being released", lambda line: None)
            say(f"{name} is cordoned")
            await asyncio.sleep(POLL_S)  # a Binding that was on its way may still land
            await check(name)
            await _keep_cordons(client, name, say)
        await _remove_agent(client, name, namespace)
        say(f"{name} is released; another device plugin may now serve its cards")

    await batch.run(let_go, [node.metadata.name for node in nodes], 1 if dry_run else _AT_ONCE)
    batch.conclude()


async def _keep_cordons(client: Client, name: str, say: Say) -> None:
    """Note the bad cards on the Node, so that they stay out if it is adopted again."""
    bad = read_cordons(await client.get(paths.gpunodes(name), Loose)).cards
    annotations = {names.CORDONED_CARDS: json.dumps(bad) if bad else None}
    await client.patch(paths.nodes(name), {"metadata": {"annotations": annotations}})
    for uuid, reason in bad.items():
        why = f" ({reason})" if reason else ""
        say(f"{name} keeps the cordon of {uuid}{why}, but another device plugin would offer it")


async def _remove_agent(client: Client, name: str, namespace: str) -> None:
    async def slices_are_gone() -> bool:
        gpunode = await client.find(paths.gpunodes(name), Loose)
        return not (gpunode and gpunode.status.get("ownSlices"))

    async def agent_is_gone() -> bool:
        return not any(map(is_agent, await live_pods(client, name)))

    agent = f"the agent on {name}"
    await wait_for(slices_are_gone, _WAIT_S, f"{agent} to destroy its slices; check that it runs")
    await client.patch(
        paths.nodes(name), {"metadata": {"labels": dict.fromkeys((ENABLED_LABEL, names.HAND_OFF))}}
    )
    await wait_for(agent_is_gone, _WAIT_S, f"{agent} to stop; check its DaemonSet's node selector")
    gone = dict.fromkeys(names.RESOURCES)
    condition = {"type": names.NODE_CONDITION, "$patch": "delete"}
    status = {"capacity": gone, "allocatable": gone, "conditions": [condition]}
    await client.patch(f"{paths.nodes(name)}/status", {"status": status}, STRATEGIC_PATCH)
    await client.delete(paths.gpunodes(name))
    await client.delete(paths.leases(namespace, names.heartbeat_lease(name)))


class Batch:
    """Work on each of several nodes, whose failures are reported as they come and at the end."""

    def __init__(self, size: int, say: Say) -> None:
        self.failures: dict[str, InputError | RunError] = {}
        self._size, self._say = size, say

    async def run(
        self, work: Callable[[str], Awaitable[None]], nodes: list[str], at_once: int
    ) -> None:
        turns = asyncio.Semaphore(at_once)

        async def attempt(node: str) -> None:
            async with turns:
                try:
                    await work(node)
                except (InputError, RunError) as error:
                    self.failures[node] = error
                    if self._size > 1:
                        self._say(str(error) if node in str(error) else f"{node}: {error}")

        await asyncio.gather(*map(attempt, nodes))

    def require_none(self, node: str, done: str, blockers: list[str]) -> None:
        for blocker in blockers:
            self._say(f"{node}: {blocker}" if self._size > 1 else blocker)
        if blockers:
            things = counted(len(blockers), "thing")
            raise RunError(f"{node} cannot be {done} yet: {things} in the way")

    def conclude(self) -> None:
        if self.failures and self._size == 1:
            raise next(iter(self.failures.values()))
        if self.failures:
            failed = listed(sorted(self.failures), 10)
            raise RunError(f"{len(self.failures)} of {self._size} nodes are not done: {failed}")
