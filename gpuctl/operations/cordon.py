"""Taking cards out of service, and putting them back."""

import json
from collections.abc import Sequence

from gpuctl.core.model.inventory import Card
from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.objects import names
from gpuctl.objects.gpunodes import cordon_reasons, read_gpunode
from gpuctl.objects.meta import Loose
from gpuctl.operations.progress import Say
from gpuctl.text import quoted


async def set_cordon(
    client: Client, node: str, gpus: Sequence[str], reason: str | None, say: Say
) -> list[str]:
    """Cordon the cards, or with a reason of None uncordon them. Returns their UUIDs."""
    while True:
        gpunode, cards = await find_cards(client, node, gpus)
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


async def find_cards(client: Client, node: str, gpus: Sequence[str]) -> tuple[Loose, list[Card]]:
    """A node's GpuNode, and the cards with these indexes or UUIDs. No `gpus` means all."""
    if not node or (gpunode := await client.find(paths.gpunodes(node), Loose)) is None:
        raise InputError(f"there is no GpuNode {quoted(node)}; see `kubectl get gpunodes`")
    cards = read_gpunode(gpunode).cards
    for gpu in gpus:
        if not any(gpu in (str(card.index), card.uuid) for card in cards):
            known = ", ".join(str(card.index) for card in cards) or "none"
            raise InputError(f"{node} has no GPU {quoted(gpu)}; it has {known}")
    return gpunode, [c for c in cards if not gpus or str(c.index) in gpus or c.uuid in gpus]
