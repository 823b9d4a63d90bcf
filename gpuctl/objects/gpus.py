"""The Gpu object of the usage API: one card, as `serve`'s ledger has it."""

from collections.abc import Callable, Iterator

import msgspec
from msgspec import Struct, field

from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.inventory import Card, Node
from gpuctl.objects.installation import USAGE_GROUP, USAGE_VERSION
from gpuctl.objects.meta import Json, Loose, Wire, typed

API_VERSION = f"{USAGE_GROUP}/{USAGE_VERSION}"


class Tenant(Struct, rename="camel"):
    namespace: str
    name: str
    uid: str
    memory_mib: int = field(name="memoryMiB")
    compute: int
    tentative: bool = False
    """The cards are kept for the pod, but its record has not been seen yet."""


class _Spec(Wire):
    node_name: str
    uuid: str


class _Status(Wire):
    pods: list[Tenant] = []


def _health(node: Node, card: Card) -> str:
    problems = {
        "Cordoned": card.disabled or node.cordoned,
        "Unhealthy": not card.healthy,
        "NotReady": not (node.ready and node.cards_ready),
    }
    return next((word for word, holds in problems.items() if holds), "Healthy")


def encode_gpus(books: NodeState, is_tentative: Callable[[str], bool]) -> Iterator[Json]:
    node = books.node
    indexes = [card.index for card in node.cards] if node else []
    for card in node.cards if node else ():
        assert node is not None
        use = books.use(card.uuid)
        tenants = [
            Tenant(b.namespace, b.name, uid, charge.memory_mib, charge.compute, is_tentative(uid))
            for uid, charge in use.charges.items()
            if (b := books.bookings[uid])
        ]
        # A lost card keeps its number, which a surviving one may have taken.
        number = card.index if indexes.count(card.index) == 1 else card.uuid.lower()
        yield {
            "apiVersion": API_VERSION,
            "kind": "Gpu",
            "metadata": {
                "name": f"{node.name}-gpu{number}",
                "labels": {"kubernetes.io/hostname": node.name},
            },
            "spec": {
                "nodeName": node.name,
                "index": card.index,
                "uuid": card.uuid,
                "model": card.model,
            },
            "status": {
                "health": _health(node, card),
                "fault": card.fault,
                "enforcement": card.enforcement,
                "memoryMiB": card.memory_mib,
                "bookedMemoryMiB": use.memory_mib,
                "bookedCompute": use.compute,
                "pods": msgspec.to_builtins(sorted(tenants, key=lambda t: (t.namespace, t.name))),
            },
        }


def read_tenants(gpu: Loose) -> Iterator[tuple[str, str, Tenant]]:
    """Each with its node's name and its card's UUID."""
    spec = typed(gpu.spec, _Spec, f"Gpu {gpu.metadata.name}, spec")
    for tenant in typed(gpu.status, _Status, f"Gpu {gpu.metadata.name}, status").pods:
        yield spec.node_name, spec.uuid, tenant
