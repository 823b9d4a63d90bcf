"""Taking cards out of service, and emptying them."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Collection, Sequence

from gpuctl.core.model.inventory import Card
from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.eviction import evict
from gpuctl.objects import names
from gpuctl.objects.gpunodes import cordon_reasons, read_gpunode
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_record
from gpuctl.text import quoted

Say = Callable[[str], object]

POLL_S = 1.0


async def live_pods(client: Client, node: str) -> list[Pod]:
    pods = await client.items(paths.pods(), Pod, {"fieldSelector": f"spec.nodeName={node}"})
    return sorted((pod for pod in pods if not pod.terminal), key=lambda pod: pod.key)


async def set_cordon(
    client: Client, node: str, gpus: Sequence[str], reason: str | None, say: Say
) -> list[str]:
    """A reason of None lifts it. No `gpus` means all. Returns the cards' UUIDs."""
    while True:
        gpunode = await client.find(paths.gpunodes(node), Loose)
        if gpunode is None:
            raise InputError(f"there is no GpuNode {quoted(node)}; see `kubectl get gpunodes`")
        cards = _chosen(node, read_gpunode(gpunode).cards, gpus)
        uuids = [card.uuid for card in cards]
        disabled, reasons = set(gpunode.spec.get("disabledDevices") or ()), cordon_reasons(gpunode)
        if reason is None:
            disabled = disabled.difference(uuids) if gpus else set()
        else:
            disabled.update(uuids)
            reasons |= dict.fromkeys(uuids if reason else (), reason)
        reasons = {uuid: text for uuid, text in reasons.items() if uuid in disabled}
        patch = {
            "metadata": {
                "resourceVersion": gpunode.metadata.resource_version,
                "annotations": {names.CORDON_REASONS: json.dumps(reasons) if reasons else None},
            },
            "spec": {"disabledDevices": sorted(disabled)},
        }
        with tolerate(409):
            await client.patch(paths.gpunodes(node), patch)
            for card in cards:
                say(f"{node} GPU {card.index} {'uncordoned' if reason is None else 'cordoned'}")
            return uuids


def _chosen(node: str, cards: Sequence[Card], gpus: Sequence[str]) -> list[Card]:
    for gpu in gpus:
        if not any(gpu in (str(card.index), card.uuid) for card in cards):
            known = ", ".join(str(card.index) for card in cards) or "none"
            raise InputError(f"{node} has no GPU {quoted(gpu)}; it has {known}")
    return [card for card in cards if not gpus or str(card.index) in gpus or card.uuid in gpus]


async def drain(
    client: Client, node: str, gpus: Sequence[str], reason: str, timeout_s: float, say: Say
) -> None:
    uuids = await set_cordon(client, node, gpus, reason, say)
    deadline, told = time.monotonic() + timeout_s, set()
    # One more look after the first: a Binding that was on its way may still land.
    await asyncio.sleep(min(POLL_S, timeout_s))
    while tenants := [pod for pod in await live_pods(client, node) if _holds(pod, uuids)]:
        for pod in tenants:
            if not pod.metadata.deletion_timestamp:
                left = await evict(
                    client, namespace=pod.namespace, name=pod.metadata.name, uid=pod.uid
                )
                line = f"{pod.key} " + ("evicted" if left else "waits for its disruption budget")
                if line not in told:
                    told.add(line)
                    say(line)
        if time.monotonic() >= deadline:
            raise RunError(
                f"still there after {timeout_s:g} s: {', '.join(pod.key for pod in tenants)}; "
                "the cards stay cordoned, so run the command again"
            )
        await asyncio.sleep(POLL_S)
    say(f"{node} GPU {', '.join(gpus)} drained" if gpus else f"{node} drained")


def _holds(pod: Pod, uuids: Collection[str]) -> bool:
    with contextlib.suppress(InputError):
        return any(grant.uuid in uuids for grant in read_record(pod) or ())
    return True  # an unreadable record may name any card
