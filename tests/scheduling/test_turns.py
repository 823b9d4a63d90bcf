"""`Turns` keeps bids between turns, and must choose as if it made them all afresh."""

import random

import pytest

from gpuctl.objects.gpuqueues import CARD
from gpuctl.scheduling.reservations import Level
from gpuctl.scheduling.shares import Shares
from gpuctl.scheduling.turns import Order, Turns

ACCOUNTS = [("a",), ("b",), ("c", "d"), ("c", "e"), ("c", "e", "@x"), ("c", "e", "@y"), ()]


def whose_turn(shares, entries, above=()):
    """From the top down, by the rule that `Turns` states."""
    own = sorted(each for each in entries if each[0].account == above)[:1]
    bids = [(*each[0][:2], 0.0, each) for each in own]
    for account in {each[0].account[: len(above) + 1] for each in entries} - {above}:
        below = [each for each in entries if each[0].account[: len(account)] == account]
        first = whose_turn(shares, below, account)
        is_owed = first[0].level is Level.GUARANTEE and not account[-1].startswith("@")
        bids.append((*first[0][:2], 0.0 if is_owed else shares.figure(account), first))
    best = min(bids)
    rivals = [bid[3][0] for bid in bids if bid[:2] == best[:2] and bid[3][0].preempts]
    urgent = min(each.place for each in (best[3][0], *rivals))
    return min(bid for bid in bids if bid[3][0].place <= urgent)[3]


@pytest.mark.parametrize("seed", range(20))
def test_each_turn_follows_the_figures_of_that_moment(seed):
    rng, clock_s, waiting = random.Random(seed), [0], []
    shares = Shares(lambda: clock_s[0])
    turns = Turns(shares)
    for number in range(300):
        if rng.random() < 0.6:
            level = rng.choice([Level.GUARANTEE, Level.ORDINARY, Level.ORDINARY])
            place, account = rng.choice([0, 0, -5, -9]), rng.choice(ACCOUNTS)
            order = Order(True, level, place, (rng.random(), ""), account, rng.random() < 0.7)
            waiting.append((order, number, None))
            turns.push(waiting[-1])
        held = {"T4": CARD * rng.randint(1, 4)} if rng.random() < 0.7 else {}
        shares.hold(str(rng.randrange(12)), rng.choice(ACCOUNTS), held, False)
        clock_s[0] += 50_000 if rng.random() < 0.05 else 0
        assert bool(turns) == bool(waiting)
        if waiting:
            first = turns.first()
            assert first == whose_turn(shares, waiting)
            if rng.random() < 0.5:
                turns.pop(first)
                waiting.remove(first)


def test_a_turn_among_a_thousand_queues_works_out_few_figures(monkeypatch):
    shares, asked = Shares(lambda: 0), []
    turns, figure = Turns(shares), shares.figure
    for number in range(2000):
        order = Order(True, Level.ORDINARY, 0, (number, ""), (f"q{number % 1000}",))
        turns.push((order, number, None))
    monkeypatch.setattr(shares, "figure", lambda account: asked.append(account) or figure(account))
    for number in range(2000):
        turns.pop(first := turns.first())
        assert first[1] == number
        shares.hold(str(number), first[0].account, {"T4": CARD}, False)
    assert len(asked) <= 3000
