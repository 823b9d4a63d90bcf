"""Draining several nodes: all at once, or a few at a time while the operator works on each."""

import asyncio
import functools
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.objects.cordons import read_cordons
from gpuctl.objects.gpunodes import read_gpunode
from gpuctl.objects.meta import Loose
from gpuctl.operations import drain
from gpuctl.operations.cordon import cordon
from gpuctl.operations.membership import Batch
from gpuctl.operations.progress import GaveUp, Say
from gpuctl.text import listed

_AT_ONCE = 16
_POLL_S = 2.0


class Turns(Struct, frozen=True):
    """How many nodes may be out of service at once, and how long to wait for one's return."""

    max_unavailable: int
    patience_s: float


async def drain_nodes(
    client: Client,
    nodes: Sequence[str],
    reason: str,
    allowed: drain.Allowed,
    timeout_s: float,
    turns: Turns | None,
    say: Say,
) -> None:
    """Without `turns`, all are cordoned first, so that no pod moves to one that is drained next."""
    nodes, now = await _in_order(client, nodes, say), asyncio.get_running_loop().time
    batch, say = Batch(len(nodes), say), functools.cache(say)
    jobs_until_s, one_at_a_time, started = now() + allowed.wait_for_jobs_s, asyncio.Lock(), set()

    async def with_all(name: str) -> None:
        left = replace(allowed, wait_for_jobs_s=max(0.0, jobs_until_s - now()))
        await drain.drain(client, name, (), reason, left, timeout_s, say)

    async def in_turn(turns: Turns, name: str) -> None:
        async with one_at_a_time:
            deadline_s = now() + turns.patience_s
            while not batch.failures:
                out = await _unavailable(client, nodes)
                if name in out or len(out) < turns.max_unavailable:
                    break
                waiting = (
                    f"{listed(sorted(out), 10)} to be back in service, after `gpuctl uncordon`"
                )
                if now() >= deadline_s:
                    raise GaveUp(f"{name} waited {turns.patience_s:g} s for {waiting}")
                say(f"{name} waits for {waiting}")
                await asyncio.sleep(_POLL_S)
            if batch.failures:
                return
            started.add(name)
            await cordon(client, name, (), reason, say)
        await drain.drain(client, name, (), reason, allowed, timeout_s, say)

    if turns is None:
        for name in nodes:
            await cordon(client, name, (), reason, say)
        await batch.run(with_all, nodes, _AT_ONCE)
    else:
        await batch.run(functools.partial(in_turn, turns), nodes, turns.max_unavailable)
        if untouched := [name for name in nodes if name not in started]:
            say(f"not begun: {listed(untouched, 10)}")
    batch.conclude()


async def rehearse_nodes(
    client: Client, nodes: Sequence[str], allowed: drain.Allowed, turns: Turns | None, say: Say
) -> None:
    """Say what `drain_nodes` would do. Each turn is judged by where the pods are now."""
    nodes = await _in_order(client, nodes, say)
    size, tenants = turns.max_unavailable if turns else len(nodes), []
    for number, start in enumerate(range(0, len(nodes), size), 1):
        together = nodes[start : start + size]
        if size < len(nodes):
            say(f"turn {number}: {listed(together, 10)}")
        tenants += await drain.foretell(client, together, (), allowed, say)
    drain.require_none_refused(tenants, allowed, "nothing was changed")


async def _in_order(client: Client, nodes: Sequence[str], say: Say) -> list[str]:
    """Those that gpuctl serves. One that is out of service already costs nothing, and is first."""
    served = {each.metadata.name for each in await client.items(paths.gpunodes(), Loose)}
    others = [name for name in nodes if name not in served]
    if len(others) == len(nodes):
        raise InputError(
            f"there is no GpuNode for {listed(others, 10)}; see `kubectl get gpunodes`"
        )
    if others:
        say(f"left out, as gpuctl has no cards there: {listed(others, 10)}")
    out = await _unavailable(client, nodes)
    return sorted(served.intersection(nodes), key=lambda name: (name not in out, name))


async def _unavailable(client: Client, nodes: Sequence[str]) -> set[str]:
    """Those that are cordoned or not ready, or have no healthy card, as after a failed upgrade."""
    chosen, out = set(nodes), set()
    for gpunode in await client.items(paths.gpunodes(), Loose):
        if gpunode.metadata.name in chosen:
            found = read_gpunode(gpunode)
            works = found.ready is not False and any(card.healthy for card in found.cards)
            if read_cordons(gpunode).node is not None or not works:
                out.add(gpunode.metadata.name)
    return out
