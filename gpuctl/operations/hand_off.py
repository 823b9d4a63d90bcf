"""Moving nodes between the device plugin and DRA.

A label says what is wanted, and the node's agent makes the change when no pod can be harmed by it.
So an interruption at any point is safe, and the command can be run again.
"""

from collections.abc import Sequence

from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.objects import names
from gpuctl.objects.gpunodes import readiness
from gpuctl.objects.meta import Loose
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.resource_claims import DEVICE_PLUGIN, DRA
from gpuctl.operations.membership import Batch
from gpuctl.operations.progress import Say, wait_for
from gpuctl.operations.tenants import has_cards, live_pods


async def switch(
    client: Client,
    nodes: Sequence[NodeObject],
    wanted: str,
    say: Say,
    *,
    dry_run: bool,
    timeout_s: float,
) -> None:
    """Give each node that has no tenants the `wanted` hand-off. One that has it keeps its pods."""
    by_name, batch = {node.metadata.name: node for node in nodes}, Batch(len(nodes), say)

    async def label(name: str, value: str | None) -> None:
        await client.patch(paths.nodes(name), {"metadata": {"labels": {names.HAND_OFF: value}}})

    async def move(name: str) -> None:
        gpunode = await client.find(paths.gpunodes(name), Loose)
        if gpunode is None or not readiness(gpunode):
            raise RunError(f"{name} has no agent that is Ready; see `kubectl get gpunodes`")
        stays = gpunode.status.get("handOff", DEVICE_PLUGIN) == wanted
        if not stays:
            fix = f"must restart; run `gpuctl drain {name}`"
            holders = filter(has_cards, await live_pods(client, name))
            batch.require_none(
                name, "switched", [f"{p.key} holds a card and {fix}" for p in holders]
            )
        if dry_run:
            say(f"{name} would {'keep' if stays else 'switch to'} {wanted}")
            return
        await label(name, wanted)
        if not stays:
            line = f"{name} is switching to {wanted}"
            if wanted == DRA:
                line += "; its kubelet takes five minutes to forget the device plugin"
            say(line)
        if (not stays or gpunode.status.get("switchingTo")) and (
            refusal := await _outcome(client, name, wanted, timeout_s)
        ):
            await label(name, by_name[name].metadata.labels.get(names.HAND_OFF))
            raise RunError(f"{name} cannot use {wanted}: {refusal}")
        say(f"{name} hands its cards over by {wanted}")

    await batch.run(move, list(by_name), at_once=1 if dry_run else len(by_name))
    batch.conclude()


async def _outcome(client: Client, name: str, wanted: str, timeout_s: float) -> str:
    """Wait for the agent's answer. Returns its refusal, if it refuses."""

    async def answered() -> Loose | None:
        gpunode = await client.get(paths.gpunodes(name), Loose)
        if gpunode.status.get("handOff") == wanted:
            return None if gpunode.status.get("switchingTo") else gpunode
        return gpunode if wanted == DRA and gpunode.status.get("handOffRefusal") else None

    what = f"{name} to switch, which it still will once it has no GPU pod; see `gpuctl status`"
    status = (await wait_for(answered, timeout_s, what)).status
    return "" if status.get("handOff") == wanted else str(status["handOffRefusal"])
