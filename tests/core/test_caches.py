"""What a ledger has worked out for earlier pods never changes its answer to a later one."""

import random

import pytest
from msgspec.structs import replace

from gpuctl import Booking, Ledger, Placement, make_policy, place
from gpuctl.core import feasibility
from gpuctl.core.allocator import scoring
from gpuctl.core.allocator.placement import rank
from gpuctl.core.model.request import CardFilter
from tests.making import machine, request
from tests.testbed.specs import container

PRESETS = ("4xt4", "dgx1-v100", "2xa100-mig")


def random_request(draw):
    cpu = str(draw.choice((1, 6, 20)))
    return draw.choice(
        (
            lambda: request(memory=draw.choice(("6Gi", "14Gi", "99Gi")), cpu=cpu),
            lambda: request(gpu=draw.choice((1, 3, 4, 8)), cpu=cpu),
            lambda: request(gpu=2, memory="20Gi", compute=120, cpu=cpu),
            lambda: request(container(memory="9Gi"), container("b", gpu=3)),
            lambda: request(annotations={"gpuctl.io/mig": "3g.40gb"}, cpu=cpu),
            lambda: request(gpu=None, cpu=cpu),
        )
    )()


def local(outcome):
    """A refusal also lists the models and profiles of the whole cluster."""
    if isinstance(outcome, Placement):
        return outcome
    return replace(outcome, nearest=replace(outcome.nearest, known=()))


@pytest.mark.parametrize(
    ("policy_name", "count"), [("binpack", 9), ("spread", 9), ("binpack", 120)]
)
def test_the_answer_is_that_of_a_ledger_of_the_candidates_alone(policy_name, count):
    draw, policy = random.Random(count), make_policy(policy_name)
    names = [f"n{number}" for number in range(count)]
    ledger = Ledger(
        replace(machine(PRESETS[number % 3], name), cpu_milli=24_000)
        for number, name in enumerate(names)
    )
    held, seen = [], set()
    for _ in range(200):
        if held and draw.random() < 0.15:
            ledger.release(held.pop(draw.randrange(len(held))))
        if draw.random() < 0.05:
            changed = ledger.node(draw.choice(names))
            ledger.set_node(replace(changed, cards_ready=not changed.cards_ready))
        wanted = random_request(draw)
        some = draw.choice((None, sorted(draw.sample(names, 4), key=names.index)))
        outcome = place(ledger, wanted, some and iter([*some, "unknown"]), policy)
        assert local(outcome) == local(place(ledger.fork(some), wanted, None, policy))
        seen.add(type(outcome))
        if isinstance(outcome, Placement):
            ledger.book(Booking.of(wanted, outcome))
            held.append(wanted.uid)
    assert len(seen) == 2


@pytest.mark.parametrize("policy_name", ["lookahead", "fgd", "binpack"])
def test_a_cluster_screened_in_batches_gets_the_same_answers(policy_name, monkeypatch):
    def answers():
        draw, policy = random.Random(7), make_policy(policy_name)
        ledger = Ledger(machine(PRESETS[number % 3], f"n{number}") for number in range(11))
        for _ in range(60):
            wanted = random_request(draw)
            policy.observe(ledger, wanted)
            outcome = place(ledger, wanted, None, policy)
            if isinstance(outcome, Placement):
                ledger.book(Booking.of(wanted, outcome))
            yield outcome

    at_once = list(answers())
    monkeypatch.setattr(feasibility, "_BATCH_ROWS", 4)
    assert list(answers()) == at_once
    assert len({type(outcome) for outcome in at_once}) == 2


@pytest.mark.parametrize("policy_name", ["lookahead", "fgd"])
def test_pricing_like_nodes_once_changes_no_rank(policy_name, monkeypatch):
    """The nodes also differ in what the arrays do not show: their labels and their cards' UUIDs."""
    names = [f"n{number}" for number in range(45)]

    def ranks():
        draw, policy, held = random.Random(3), make_policy(policy_name), []
        ledger = Ledger(
            replace(machine(PRESETS[number % 3], name), labels={"rack": str(number % 2)})
            for number, name in enumerate(names)
        )
        for _ in range(150):
            uuid, share = ledger.node(draw.choice(names)).cards[0].uuid, request(memory="6Gi")
            wanted = draw.choice(
                (
                    *(random_request(draw) for _ in range(3)),
                    request(memory="6Gi", nodeSelector={"rack": "1"}),
                    replace(share, shape=replace(share.shape, cards=CardFilter(uuids=(uuid,)))),
                )
            )
            policy.observe(ledger, wanted)
            yield rank(ledger, wanted, names, policy)
            if isinstance(outcome := place(ledger, wanted, None, policy), Placement):
                ledger.book(Booking.of(wanted, outcome))
                held.append(wanted.uid)
                yield outcome
            if held and draw.random() < 0.2:
                ledger.release(held.pop(draw.randrange(len(held))))

    each_alone = list(ranks())
    monkeypatch.setattr(scoring, "_TWINNED_FROM_ROWS", 2)
    assert list(ranks()) == each_alone
