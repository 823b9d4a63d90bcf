import numpy as np
import pytest

from gpuctl import Ledger, make_policy
from gpuctl.core.model.request import Ask, Shape
from gpuctl.core.policies.demand import History
from gpuctl.core.policies.lookahead.cutting_stock import worth_by_level
from tests.core import generated
from tests.making import node, offer, request


def finish(steps):
    with pytest.raises(StopIteration) as stop:
        while True:
            next(steps)
    return stop.value.value


def test_the_default_policy_strands_less_than_binpack():
    def unallocated(policy):
        return sum(
            100 - generated.fill(*generated.shares_and_cards(seed), make_policy(policy))
            for seed in range(3)
        )

    assert unallocated("lookahead") < 0.9 * unallocated("binpack")


def test_room_is_worth_what_the_sizes_seen_can_make_of_it():
    demand = np.zeros(201)
    demand[[160, 120, 80]] = 5, 1, 3  # 80%, 60% and 40% of a card
    worth, prices = finish(worth_by_level(demand))
    assert prices[[160, 120, 80]] == pytest.approx([200, 100, 100])
    assert worth[[40, 80, 200]] == pytest.approx([0, 100, 200])


def test_fgd_leaves_room_that_the_typical_pod_can_use():
    ledger, policy = Ledger([node("a", 100), node("b", 100)]), make_policy("fgd")
    offer(ledger, request(compute=50))
    policy.foresee([request(compute=50)] * 99)
    assert offer(ledger, request(compute=20), policy).node == "b"


def test_what_is_remembered_is_bounded():
    history, ledger, policy = History(), Ledger([node("n", 10**6)]), make_policy()
    for size in range(1, 5000):
        history.add(Shape(asks=(Ask(memory_mib=size, compute=0),)))
        if size < 4500:
            ledger.table().derived(size, list)
    offer(ledger, request(memory="1Gi"), policy)
    assert len(history.counts) <= 1024
    assert len(ledger.table()._derived) <= 4096
