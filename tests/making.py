"""Core values for tests, made from what a user would write."""

import itertools

from gpuctl import Booking, Ledger, Placement, make_policy, place, read_request
from gpuctl.core.model.inventory import Card, Node
from gpuctl.hardware.machine import load_machine
from tests.testbed import specs

_numbers = itertools.count()


def node(name, *sizes_mib, model="Tesla T4", slots=32, **fields):
    cards = tuple(
        Card(uuid=f"{name}-{index}", index=index, model=model, memory_mib=size, slots=slots)
        for index, size in enumerate(sizes_mib)
    )
    return Node(name=name, cards=cards, **fields)


def machine(preset, name="n"):
    return load_machine(preset).node(name)


def request(*containers, name=None, **written):
    return read_request(specs.pod(name or f"pod-{next(_numbers)}", *containers, **written))


def offer(ledger: Ledger, wanted, policy="binpack"):
    """Book it if it fits. Returns the outcome."""
    policy = make_policy(policy) if isinstance(policy, str) else policy
    policy.observe(ledger, wanted)
    outcome = place(ledger, wanted, None, policy)
    if isinstance(outcome, Placement):
        ledger.book(Booking.of(wanted, outcome))
    return outcome


def code(outcome):
    return "fits" if isinstance(outcome, Placement) else outcome.nearest.code.label


def indexes(ledger, placement):
    cards = {card.uuid: card.index for card in ledger.node(placement.node).cards}
    return [cards[grant.uuid] for grant in placement.grants]
