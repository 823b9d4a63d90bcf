"""The agent's own check of an allocation record. A Lease does not fence, so it trusts none."""

from collections.abc import Iterable

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Card, Node
from gpuctl.errors import RunError
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_booking, read_record


def checked_grants(pod: Pod, neighbours: Iterable[Pod], cards: Iterable[Card]) -> tuple[Grant, ...]:
    """The pod's grants, if they fit these cards beside those of the pods that are already served.

    `RunError` means that the answer may yet change, and `InputError` that it cannot.
    """
    record = read_record(pod)
    if record is None:
        raise RunError(
            f"{pod.key} has no allocation record; if it sets nodeName, use a nodeSelector "
            "and schedulerName: gpuctl instead"
        )
    node = pod.spec.node_name
    ledger = Ledger([Node(name=node, cards=tuple(cards))])
    for each in (pod, *neighbours):
        ledger.book(read_booking(each)[0])
    for found in overbookings(ledger.books(node)):
        if pod.key in found.pods:
            raise RunError(f"its record cannot be served on {found.uuid}: {found.problem}")
    return record
