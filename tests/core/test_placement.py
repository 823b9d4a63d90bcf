import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuctl import InputError, Ledger, Placement, Policy, describe, make_policy, place
from gpuctl.core.policies import policy_names
from tests.making import code, indexes, node, offer, request
from tests.testbed.specs import container

GIB = 1024


def used_mib(ledger, name="n"):
    return [ledger.books(name).use(card.uuid).memory_mib for card in ledger.node(name).cards]


def test_accounting_is_exact():
    ledger = Ledger([node("n", 23068)])
    assert [code(offer(ledger, request(memory="1000Mi"))) for _ in range(24)] == ["fits"] * 23 + [
        "gpu-memory"
    ]
    assert used_mib(ledger) == [23000]


def test_each_container_takes_a_slot():
    ledger = Ledger([node("n", 16 * GIB, slots=2)])
    assert (
        code(offer(ledger, request(container(memory="1Gi"), container("b", memory="1Gi"))))
        == "fits"
    )
    assert code(offer(ledger, request(memory="1Gi"))) == "gpu-slots"


@pytest.mark.parametrize(
    ("order", "peak_gib"), [(("sidecar", "init"), 10), (("init", "sidecar"), 8)]
)
def test_a_pod_is_charged_its_peak(order, peak_gib):
    inits = {
        "sidecar": container("sidecar", memory="4Gi", restartPolicy="Always"),
        "init": container("init", memory="6Gi"),
    }
    ledger = Ledger([node("n", 16 * GIB)])
    offer(ledger, request(memory="4Gi", init=[inits[name] for name in order]))
    assert used_mib(ledger) == [peak_gib * GIB]


def test_an_init_container_shares_the_apps_room():
    ledger = Ledger([node("n", 16 * GIB)])
    offer(ledger, request(memory="10Gi", init=[container("init", memory="10Gi")]))
    assert used_mib(ledger) == [10 * GIB]


@pytest.mark.parametrize("position", range(3))
def test_containers_without_a_gpu_change_nothing(position):
    containers = [container("a", memory="10Gi"), container("b", memory="9Gi")]
    ledger = Ledger([node("n", 16 * GIB, 16 * GIB)])
    plain = place(ledger, request(*containers))
    containers.insert(position, container("idle", gpu=None))
    assert place(ledger, request(*containers)) == plain


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"memory": "16Gi"}, (16384, 0)),
        ({"memory": "1500Mi"}, (1500, 0)),
        ({"memory": "1G"}, (954, 0)),
        ({"gpu": 2, "memory": "8Gi", "compute": 60}, (4096, 30)),
        ({"compute": 30}, (43315, 30)),
        ({}, (144384, 100)),
        ({"memory": "5k"}, "less than 1Mi"),
        ({"memory": "1e3"}, "less than 1Mi"),
        ({"memory": "0"}, "less than 1Mi"),
        ({"memory": "500m"}, "500Mi"),
        ({"memory": "-1"}, "negative"),
        ({"memory": "8GB"}, "8G"),
        ({"compute": 150}, "1 to 100"),
        ({"gpu": 2, "compute": 31}, "multiple of 2"),
        ({"gpu": "0.5"}, "whole"),
    ],
)
def test_an_amount_has_one_meaning_or_is_refused_with_the_fix(written, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            request(**written)
    else:
        grant = place(Ledger([node("n", *[141 * GIB] * 8)]), request(**written)).grants[0]
        assert (grant.memory_mib, grant.compute) == expected


def test_a_whole_card_is_never_shared():
    ledger = Ledger([node("n", 16 * GIB)])
    offer(ledger, request(memory="1Mi"))
    assert code(offer(ledger, request())) == "no-free-card"
    ledger = Ledger([node("n", 16 * GIB)])
    offer(ledger, request(memory="1Gi", compute=100))
    assert code(offer(ledger, request(memory="1Mi"))) != "fits"


def test_mixed_cards():
    ledger = Ledger([node("n", 12 * GIB, 16 * GIB)])
    assert code(place(ledger, request(memory="20Gi"))) == "too-large"
    assert indexes(ledger, place(ledger, request(memory="14Gi"))) == [1]


@pytest.mark.parametrize(
    ("wanted", "present"), [("A10", "A100-SXM4-80GB"), ("H20", "H200"), ("L4", "L40S")]
)
def test_a_model_is_matched_by_whole_words(wanted, present):
    ledger = Ledger([node("n", 16 * GIB, model=f"NVIDIA {present}")])
    refused = place(ledger, request(annotations={"gpuctl.io/model": wanted}))
    assert f"NVIDIA {present}" in describe(refused)
    either = f"{wanted}, {present.lower().replace('-', ' ')}"
    assert code(place(ledger, request(annotations={"gpuctl.io/model": either}))) == "fits"


def test_shares_of_two_cards_need_two_cards():
    ledger = Ledger([node("n", 16 * GIB, 16 * GIB)])
    offer(ledger, request(memory="16Gi"))
    assert code(offer(ledger, request(gpu=2, memory="2Gi"))) != "fits"


def test_the_drivers_reserve_is_not_offered_and_is_explained():
    card = replace(node("n", 14910).cards[0], reserved_mib=450)
    for size, second in (("7680Mi", "gpu-memory"), ("7455Mi", "fits")):
        ledger = Ledger([replace(node("n"), cards=(card,))])
        offer(ledger, request(memory=size))
        assert code(outcome := offer(ledger, request(memory=size))) == second
        assert second == "fits" or "450 MiB short; the driver reserves 450 MiB" in describe(outcome)
    for order in itertools.permutations((7000, 5000, 2900, 10)):
        ledger = Ledger([replace(node("n"), cards=(card,))])
        assert {code(offer(ledger, request(memory=f"{size}Mi"))) for size in order} == {"fits"}


def test_faulty_and_borrowed_cards_are_avoided():
    one, other = node("n", 16 * GIB, 16 * GIB).cards
    cards = (
        replace(one, foreign_memory_mib=8 * GIB),
        replace(other, healthy=False, fault="Xid 79"),
    )
    ledger = Ledger([replace(node("n"), cards=cards)])
    assert code(place(ledger, request(memory="12Gi"))) != "fits"
    assert indexes(ledger, place(ledger, request(memory="8Gi"))) == [0]
    ledger.set_node(replace(node("n"), cards=cards[1:]))
    assert "Xid 79" in describe(place(ledger, request(memory="1Gi")))


def test_a_hard_limit_can_be_required():
    one, other = node("n", 16 * GIB, 16 * GIB).cards
    wanted = request(memory="1Gi", annotations={"gpuctl.io/hard-limit": "true"})
    assert code(place(Ledger([node("n", 16 * GIB)]), wanted)) == "hard-limit"
    ledger = Ledger([replace(node("n"), cards=(one, replace(other, enforcement="cgroup")))])
    assert indexes(ledger, place(ledger, wanted)) == [1]


def test_binpack_takes_the_tightest_card_and_spread_the_emptiest():
    ledger = Ledger([node("n", 16 * GIB, 16 * GIB, 16 * GIB)])
    offer(ledger, request(memory="6Gi"))
    offer(ledger, request(memory="11Gi"))
    wanted = request(memory="4Gi")
    assert indexes(ledger, place(ledger, wanted, None, make_policy("binpack"))) == [1]
    assert indexes(
        ledger, place(ledger, request(memory="4Gi", annotations={"gpuctl.io/policy": "spread"}))
    ) == [2]


def test_a_users_policy_orders_the_places_but_cannot_refuse_one():
    class Largest(Policy):
        name = "largest"

        def card_costs(self, offer):
            return -offer.memory_mib * 1.0

        def node_costs(self, offer):
            return offer.free_cpu_milli * float("nan")

    ledger = Ledger([node("n", 8 * GIB, 32 * GIB, 16 * GIB)])
    assert indexes(ledger, place(ledger, request(memory="1Gi"), None, Largest())) == [1]


_shares = st.tuples(
    st.integers(1, 2), st.integers(1, 12), st.sampled_from([0, 20, 50, 100]), st.integers(0, 6)
)


@given(st.sampled_from(policy_names()), st.lists(_shares | st.integers(0, 30), max_size=30))
def test_every_policy_places_exactly_the_pods_that_fit(policy_name, steps):
    sizes = {"a": [8, 16], "b": [16, 16, 12], "c": [24]}
    ledger = Ledger(
        node(name, *(s * GIB for s in each), cpu_milli=10_000) for name, each in sizes.items()
    )
    policy, held = make_policy(policy_name), []

    def room(name, index, gib, compute):
        here = [(g, c) for _, n, cards, g, c, _ in held if n == name and index in cards]
        alone = not here or 100 not in (compute, *(c for _, c in here))
        memory = sum(g for g, _ in here) + gib <= sizes[name][index]
        return alone and memory and sum(c for _, c in here) + compute <= 100

    for step in steps:
        if isinstance(step, int):
            if held:
                ledger.release(held.pop(step % len(held))[0])
            continue
        count, gib, compute, cpu = step
        possible = {
            name: {i for i in range(len(each)) if room(name, i, gib, compute)}
            for name, each in sizes.items()
            if sum(c for _, n, *_, c in held if n == name) + cpu <= 10
        }
        wanted = request(
            gpu=count, memory=f"{gib * count}Gi", compute=compute * count, cpu=str(cpu)
        )
        outcome = offer(ledger, wanted, policy)
        assert isinstance(outcome, Placement) == any(
            len(cards) >= count for cards in possible.values()
        )
        if isinstance(outcome, Placement):
            chosen = set(indexes(ledger, outcome))
            assert len(chosen) == count and chosen <= possible[outcome.node]
            held.append((wanted.uid, outcome.node, chosen, gib, compute, cpu))
