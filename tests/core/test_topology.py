import itertools
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuctl import Booking, Ledger, describe, place
from gpuctl.core.model.booking import Grant
from gpuctl.hardware.matrix import parse_matrix
from tests.making import code, indexes, machine, node, offer, request

CLOSENESS = {"SYS": 0, "NODE": 1, "PHB": 2, "PXB": 3, "PIX": 4}
# Output of `nvidia-smi topo -m` from real machines, which the project cannot redistribute.
CAPTURED = sorted(Path(os.environ.get("GPUCTL_TEST_MATRICES", "/nonexistent")).glob("topo-*.txt"))


def occupied(host, busy):
    ledger = Ledger([host])
    for index in busy:
        grants = (Grant("main", host.cards[index].uuid, 1, 100),)
        ledger.book(Booking(uid=f"busy-{index}", name="busy", node=host.name, grants=grants))
    return ledger


def quality(host, chosen):
    words = [host.links[a][b] for a, b in itertools.combinations(chosen, 2)]
    nvlinks = sum(int(word[2:]) for word in words if word.startswith("NV"))
    return nvlinks, sum(CLOSENESS.get(word, 4) for word in words)


@pytest.mark.parametrize(
    "source", ["dgx1-v100", "4xa100-pairs", "8xh100", "8xl40s", "4xt4", *CAPTURED], ids=str
)
def test_the_chosen_set_is_as_good_as_brute_force_finds(source):
    if isinstance(source, str):
        host = machine(source)
    else:
        links = parse_matrix(source.read_text()).links
        host = node("n", *[1] * len(links), links=links)
    cards = range(len(host.cards))
    wanted = {count: request(gpu=count) for count in range(2, len(cards) + 1)}
    for free in (c for size in wanted for c in itertools.combinations(cards, size)):
        ledger = occupied(host, set(cards) - set(free))
        for count in range(2, len(free) + 1):
            best = max(quality(host, each) for each in itertools.combinations(free, count))
            assert quality(host, indexes(ledger, place(ledger, wanted[count]))) == best


def test_a_job_goes_to_the_node_whose_free_cards_are_linked():
    ledger = occupied(machine("4xa100-pairs", "broken"), [])
    linked = next(
        b for b, word in enumerate(ledger.node("broken").links[0]) if word.startswith("NV")
    )
    ledger = occupied(machine("4xa100-pairs", "broken"), [0, min({1, 2, 3} - {linked})])
    must_link = request(gpu=2, annotations={"gpuctl.io/nvlink": "true"})
    assert code(place(ledger, request(gpu=2))) == "fits"
    assert "NVLink" in describe(place(ledger, must_link))
    ledger.set_node(machine("4xa100-pairs", "whole"))
    assert place(ledger, request(gpu=2)).node == place(ledger, must_link).node == "whole"


@pytest.mark.parametrize("policy", ["binpack", "lookahead"])
@pytest.mark.parametrize("small", [{}, {"memory": "60Gi"}])
def test_single_cards_come_out_of_the_group_that_is_already_broken(policy, small):
    ledger = Ledger([machine("4xa100-pairs", "a"), machine("4xa100-pairs", "b")])
    for _ in range(2):
        offer(ledger, request(**small), policy)
    pair = {"gpu": 2, "annotations": {"gpuctl.io/nvlink": "true"}}
    assert [code(offer(ledger, request(**pair), policy)) for _ in range(3)] == ["fits"] * 3


def test_sixteen_cards_are_searched_exactly():
    def word(a, b):
        return "X" if a == b else "NV4" if a % 4 == b % 4 else "SYS"

    links = tuple(tuple(word(a, b) for b in range(16)) for a in range(16))
    ledger = occupied(node("n", *[1] * 16, links=links), [0, 5, 10])
    assert indexes(ledger, place(ledger, request(gpu=4))) == [3, 7, 11, 15]


def test_links_that_differ_by_direction_count_as_the_weaker():
    links = (("X", "NV4", "NV2"), ("NV1", "X", "SYS"), ("NV2", "SYS", "X"))
    ledger = Ledger([replace(node("n", 1, 1, 1), links=links)])
    assert indexes(ledger, place(ledger, request(gpu=2))) == [0, 2]
