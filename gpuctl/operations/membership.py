"""Handing a node to gpuctl, and taking it back."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.objects import names
from gpuctl.objects.installation import AGENT_LABELS, ENABLED_LABEL
from gpuctl.objects.meta import Loose
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.operations.cordon import POLL_S, Say, live_pods, set_cordon
from gpuctl.text import counted, quoted

_WAIT_S = 120.0
# The label with which NVIDIA's GPU Operator takes its device plugin off one node.
_OPERATOR_LABEL = "nvidia.com/gpu.deploy.device-plugin"


async def adopt(client: Client, name: str, say: Say, *, dry_run: bool) -> None:
    node = await _node(client, name)
    rivals = [
        n for n, v in node.status.allocatable.items() if names.is_foreign_gpu(n) and str(v) != "0"
    ]
    fix = "stop that plugin on this node"
    if node.metadata.labels.get(_OPERATOR_LABEL) == "true":
        fix = f"run `kubectl label node {name} {_OPERATOR_LABEL}=false --overwrite`"
    blockers = [f"another device plugin advertises {', '.join(rivals)}; {fix}"] if rivals else []
    for pod in await live_pods(client, name):
        if held := [each for each in _resources(pod) if names.is_foreign_gpu(each)]:
            blockers.append(f"{pod.key} holds {held[0]} and must restart")
    _report(f"{name} cannot be adopted yet", blockers, say)
    if not dry_run:
        await client.patch(paths.nodes(name), {"metadata": {"labels": {ENABLED_LABEL: "true"}}})
    tense = "would be" if dry_run and node.metadata.labels.get(ENABLED_LABEL) != "true" else "is"
    say(f"{name} {tense} labelled {ENABLED_LABEL}=true, to run the agent")


async def release(client: Client, name: str, namespace: str, say: Say, *, dry_run: bool) -> None:
    """It can be run again after any interruption."""

    async def check() -> None:
        holders = [pod for pod in await live_pods(client, name) if pod.names_gpuctl]
        blockers = [
            f"{pod.key} holds a card and must restart; run `gpuctl drain {name}`" for pod in holders
        ]
        _report(f"{name} cannot be released yet", blockers, say)

    async def slices_are_gone() -> bool:
        gpunode = await client.find(paths.gpunodes(name), Loose)
        return not (gpunode and gpunode.status.get("ownSlices"))

    async def agent_is_gone() -> bool:
        pods = await live_pods(client, name)
        return not any(AGENT_LABELS.items() <= pod.metadata.labels.items() for pod in pods)

    await _node(client, name)
    await check()
    if dry_run:
        say(f"{name} would lose its agent, gpuctl's capacity, its slices and its GpuNode")
        return
    if await client.find(paths.gpunodes(name), Loose):
        await set_cordon(client, name, (), "the node is being released", lambda line: None)
        await asyncio.sleep(POLL_S)  # a Binding that was on its way may still land
        await check()
    await _wait(slices_are_gone, f"the agent on {name} to destroy its slices; check that it runs")
    await client.patch(paths.nodes(name), {"metadata": {"labels": {ENABLED_LABEL: None}}})
    await _wait(agent_is_gone, f"the agent on {name} to stop; check its DaemonSet's node selector")
    gone = dict.fromkeys(names.RESOURCES)
    await client.patch(
        f"{paths.nodes(name)}/status", {"status": {"capacity": gone, "allocatable": gone}}
    )
    await client.delete(paths.gpunodes(name))
    await client.delete(paths.leases(namespace, names.heartbeat_lease(name)))
    say(f"{name} is released; another device plugin may now serve its cards")


async def _node(client: Client, name: str) -> NodeObject:
    node = await client.find(paths.nodes(name), NodeObject)
    if node is None:
        raise InputError(f"there is no node {quoted(name)}; see `kubectl get nodes`")
    return node


def _resources(pod: Pod) -> list[str]:
    limits = (container.resources.limits for _, container in pod.containers())
    return [name for each in limits for name, value in each.items() if str(value) != "0"]


def _report(verdict: str, blockers: list[str], say: Say) -> None:
    for blocker in blockers:
        say(blocker)
    if blockers:
        raise RunError(f"{verdict}: {counted(len(blockers), 'thing')} in the way")


async def _wait(done: Callable[[], Awaitable[bool]], what: str) -> None:
    deadline = time.monotonic() + _WAIT_S
    while not await done():
        if time.monotonic() > deadline:
            raise RunError(f"waited {_WAIT_S:g} s for {what}")
        await asyncio.sleep(POLL_S)
