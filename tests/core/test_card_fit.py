"""The arrays answer for all cards at once what `card_fits` answers for one."""

import inspect
import random
import re
from collections import Counter

import numpy as np
from msgspec.structs import replace

from gpuctl import Ledger, Placement, Request, make_policy, place
from gpuctl.core.allocator import stranded
from gpuctl.core.feasibility import AskFit, Rows
from gpuctl.core.ledger import card_fit
from gpuctl.core.ledger.card_fit import card_fits
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, CardFilter, Shape
from tests.core import brute_force

SEEDS = range(120)


def question(draw, ledger, mig):
    ask = replace(brute_force.random_ask(draw, mig=draw.random() < (0.9 if mig else 0.1)), count=1)
    if ask.memory_mib:
        ask = replace(ask, memory_mib=draw.randint(1, 17) * brute_force.GIB)
    uuid = draw.choice([card.uuid for node in ledger.nodes() for card in node.cards])
    filters = [
        CardFilter(models=("T4",)),
        CardFilter(excluded_uuids=(uuid,)),
        CardFilter(hard_limit=True),
        CardFilter(no_claim=True),
    ]
    return ask, draw.choice([CardFilter()] * 5 + filters)


def test_the_arrays_and_the_rule_agree_on_every_card_and_on_the_reason():
    seen = Counter()
    for seed in SEEDS:
        draw, mig = random.Random(seed), seed % 2 == 0
        ledger = brute_force.random_cluster(draw, 3, draw.randint(2, 20), mig=mig)
        first = next(iter(ledger.nodes()))
        ledger.set_node(replace(first, cards=tuple(replace(c, by_dra=True) for c in first.cards)))
        policy = make_policy("binpack")
        for _ in range(6):
            for pod in list(ledger.bookings()):  # a slice that leaves may leave a gap
                if draw.random() < 0.1:
                    ledger.release(pod.uid)
            table, (ask, accepted) = ledger.table(), question(draw, ledger, mig)
            for name, row in table.rows.items():
                state = ledger.books(name)
                codes = [card_fits(c, state.use(c.uuid), ask, accepted) for c in state.node.cards]
                fitting = AskFit.of(table, ask, accepted).fitting(Rows(table, np.array([row])))[0]
                assert fitting.nonzero()[0].tolist() == [
                    position for position, code in enumerate(codes) if code is Code.FITS
                ], seed
                request = Request(uid="u", name="u", shape=Shape(asks=(ask,), cards=accepted))
                outcome = place(ledger, request, [name], policy)
                code = Code.FITS if isinstance(outcome, Placement) else outcome.nearest.code
                if code is not Code.POD_LIMIT:
                    assert code is max(codes), seed
                seen.update(codes)
    rule = inspect.getsource(card_fit)
    assert seen.keys() == {code for code in Code if re.search(rf"Code\.{code.name}\b", rule)}


def test_the_largest_request_that_status_offers_fits_and_one_mib_more_does_not():
    for seed in SEEDS:
        draw = random.Random(seed)
        ledger = brute_force.random_cluster(draw, 2, draw.randint(0, 8))
        ledger = with_endless_hosts(ledger)
        found = stranded.largest(ledger)

        def fits(ledger=ledger, **amounts):
            request = Request(uid="u", name="u", shape=Shape(asks=(Ask(**amounts),)))
            return isinstance(place(ledger, request, None, make_policy("binpack")), Placement)

        assert not found.whole_cards or fits(count=found.whole_cards), seed
        assert not fits(count=found.whole_cards + 1), seed
        assert not found.memory_mib or fits(memory_mib=found.memory_mib, compute=0), seed
        assert not fits(memory_mib=found.memory_mib + 1, compute=0), seed
        assert not found.compute or fits(compute=found.compute, memory_percent=found.compute), seed


def with_endless_hosts(ledger: Ledger):
    for node in list(ledger.nodes()):
        ledger.set_node(replace(node, cpu_milli=10**9, memory_bytes=10**9, max_pods=10**9))
    return ledger
