"""The nodes of a dump, from the best evidence that it has for each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import DEFAULT_SLOTS, FULL_COMPUTE, GPUCTL, Card, Node
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.objects import names
from gpuctl.objects.dialects import Context, Held, foreign_node, prepare
from gpuctl.objects.dialects.base import MAX_MIB, capacity, count, numbered
from gpuctl.objects.dialects.labels import describe
from gpuctl.objects.meta import Metadata
from gpuctl.objects.nodes import NodeObject, read_host, read_node
from gpuctl.objects.quantity import LARGEST, MIB


def read_nodes(dump: Dump, context: Context, recorded: Mapping[str, list[str]]) -> Iterator[Node]:
    """Every node that can be read. `recorded` has the card UUIDs in gpuctl's records, by node.

    An unreadable node of a cluster is left out, as `serve` leaves it out.
    """
    prepare(context)
    gpunodes = dump.custom[names.GROUP, "GpuNode"]
    for name in sorted({*dump.nodes, *gpunodes}):
        raw = dump.nodes.get(name)
        if ("Node", name) in dump.unreadable or ("GpuNode", name) in dump.unreadable:
            continue
        if raw is None:
            context.warnings.append(
                f"GpuNode {name} has no Node in the input, so its CPU, memory, labels and taints "
                "are unknown; add `kubectl get nodes -o json`"
            )
            raw = NodeObject(metadata=Metadata(name=name))
        try:
            if name in gpunodes:
                yield read_node(raw, gpunodes[name])
            else:
                host = read_host(raw)
                own = _from_totals(host, raw, recorded.get(name, []), context)
                yield own or foreign_node(host, raw, context) or host
        except InputError as error:
            kind = "GpuNode" if str(error).startswith("GpuNode") else "Node"
            named = (
                str(error) if str(error).startswith(f"{kind} {name}") else f"Node {name}: {error}"
            )
            parts = (dump.nodes.get(name), *(table.get(name) for table in dump.custom.values()))
            if not all(each.metadata.stored for each in parts if each):
                source = dump.sources.get((kind, name), "the cluster")
                raise InputError(f"{source}: {named}") from error
            dump.warnings.append(f"Node {name} cannot be read, so it takes no pods ({named})")
    yield from (node for name, node in dump.trace.nodes.items() if name not in dump.nodes)


def _from_totals(host: Node, raw: NodeObject, uuids: list[str], context: Context) -> Node | None:
    number = capacity(raw, names.COMPUTE) // FULL_COMPUTE
    if not number:
        return None
    context.warnings.append(
        f"Node {host.name} has no GpuNode in the input, so its cards are taken to be alike and "
        "healthy; add `kubectl get gpunodes -o json`"
    )
    total_mib = count(raw.status.allocatable | raw.status.capacity, names.MEMORY, LARGEST) // MIB
    described = replace(
        describe(host),
        memory_mib=min(total_mib // number, MAX_MIB),
        memory_source=f"{names.MEMORY} over the cards",
    )
    slots = min(capacity(raw, names.GPU) // number, 4096) or DEFAULT_SLOTS
    cards = described.cards(host.name, number, slots)
    named = [
        replace(card, uuid=uuid) for card, uuid in zip(cards, sorted(set(uuids)), strict=False)
    ]
    return replace(host, cards=(*named, *cards[len(named) :]))


def unseen_node(name: str, bookings: Iterable[Held]) -> Node:
    """A node that is not in the input, with the cards that its pods' records name."""
    sizes = {grant.uuid: held.card_mib for held in bookings for grant in held.grants}
    cards = []
    for position, uuid in enumerate(sorted(sizes, key=lambda each: (len(each), each))):
        index = uuid.removeprefix(f"{name}/")
        cards.append(
            Card(
                uuid=uuid,
                index=int(index) if index != uuid and index.isdecimal() else position,
                model="",
                memory_mib=sizes[uuid],
                memory_source="its pods' annotations" if sizes[uuid] else "",
                slots=4096,
                enforcement="",
                inferred=True,
            )
        )
    return Node(name=name, cards=tuple(cards), system="", ready=False)


def with_new_cards(grants: Sequence[Grant], node: str, taken: set[str]) -> tuple[Grant, ...]:
    """Give grants that name no card a number each that is not yet used on the node."""
    result = []
    for grant in grants:
        uuid = next(u for n in range(len(taken) + 1) if (u := numbered(node, n)) not in taken)
        taken.add(uuid)
        result.append(replace(grant, uuid=uuid))
    return tuple(result)


def adopted(ledger: Ledger, node: Node) -> Node:
    """The node as gpuctl would serve it, with its pods still on their cards.

    A card takes no newcomer while it has a time-sliced tenant, whose memory nothing states. A card
    in MIG mode keeps the slices that it is cut into.
    """

    def served(card: Card) -> Card:
        use = ledger.books(node.name).use(card.uuid)
        unsized = use.charges and not use.memory_mib and not use.compute
        return card if card.mig else replace(card, slots=use.slots if unsized else DEFAULT_SLOTS)

    return replace(node, cards=tuple(map(served, node.cards)), system=GPUCTL)
