"""Taking cards out of service, and putting them back."""

from collections.abc import Callable, Sequence

from gpuctl.core.model.inventory import Card
from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.objects.cordons import Cordons, encode_cordons, read_cordons
from gpuctl.objects.gpunodes import fatal_faults, read_gpunode
from gpuctl.objects.meta import Loose
from gpuctl.operations.progress import Say
from gpuctl.text import quoted

_Edit = Callable[[Cordons, Loose, list[Card]], None]


async def cordon(
    client: Client, node: str, gpus: Sequence[str], reason: str, say: Say
) -> list[str]:
    """Mark these cards, or with no `gpus` the node. Returns the UUIDs of the cards concerned."""

    def edit(cordons: Cordons, _: Loose, cards: list[Card]) -> None:
        if gpus:
            cordons.cards |= {c.uuid: reason or cordons.cards.get(c.uuid, "") for c in cards}
        else:
            cordons.node = reason or cordons.node or ""

    _, _, cards = await _change(client, node, gpus, edit)
    for card in cards:
        say(f"{node} GPU {card.index} cordoned")
    return [card.uuid for card in cards]


async def uncordon(client: Client, node: str, gpus: Sequence[str], say: Say) -> None:
    """Lift these cards' own marks and fatal faults, or with no `gpus` the node's mark alone."""

    def edit(cordons: Cordons, gpunode: Loose, cards: list[Card]) -> None:
        if not gpus:
            cordons.node = None
            return
        uuids = {card.uuid for card in cards} | set(gpus)
        cordons.cards = {uuid: why for uuid, why in cordons.cards.items() if uuid not in uuids}
        faults = fatal_faults(gpunode).items()
        cordons.cleared_faults |= {uuid: fault.since for uuid, fault in faults if uuid in uuids}

    cordons, gpunode, cards = await _change(client, node, gpus, edit)
    faults = fatal_faults(gpunode)
    for card in cards:
        name, fault = f"{node} GPU {card.index}", faults.get(card.uuid)
        fix = f"`gpuctl uncordon {node} --gpu {card.index}`"
        if cordons.node is not None:
            say(f"{name} stays out until `gpuctl uncordon {node}`, as the whole node is cordoned")
        elif card.uuid in cordons.cards:
            why = f" ({reason})" if (reason := cordons.cards[card.uuid]) else ""
            say(f"{name} stays out: it has a cordon of its own{why}; to lift that, run {fix}")
        elif fault and cordons.cleared_faults.get(card.uuid) != fault.since:
            say(f"{name} stays out: it has a fatal fault ({fault.text}); after a reset, run {fix}")
        else:
            say(f"{name} uncordoned")


async def find_cards(client: Client, node: str, gpus: Sequence[str]) -> tuple[Loose, list[Card]]:
    """A node's GpuNode, and the cards with these indexes or UUIDs. No `gpus` means all."""
    if not node or (gpunode := await client.find(paths.gpunodes(node), Loose)) is None:
        raise InputError(f"there is no GpuNode {quoted(node)}; see `kubectl get gpunodes`")
    cards = read_gpunode(gpunode).cards
    marked = read_cordons(gpunode).cards  # a card that has been taken out keeps its mark
    for gpu in gpus:
        if gpu not in marked and not any(gpu in (str(card.index), card.uuid) for card in cards):
            known = ", ".join(str(card.index) for card in cards) or "none"
            raise InputError(f"{node} has no GPU {quoted(gpu)}; it has {known}")
    return gpunode, [c for c in cards if not gpus or str(c.index) in gpus or c.uuid in gpus]


async def _change(
    client: Client, node: str, gpus: Sequence[str], edit: _Edit
) -> tuple[Cordons, Loose, list[Card]]:
    """Apply an edit to the marks, and start again if somebody else has written meanwhile."""
    while True:
        gpunode, cards = await find_cards(client, node, gpus)
        cordons = read_cordons(gpunode)
        edit(cordons, gpunode, cards)
        patch = encode_cordons(cordons, (card.uuid for card in read_gpunode(gpunode).cards))
        patch["metadata"]["resourceVersion"] = gpunode.metadata.resource_version
        with tolerate(409):
            await client.patch(paths.gpunodes(node), patch)
            return cordons, gpunode, cards
