"""A plan places waiting pods as the scheduler would, and buys no node that it already has."""

import random

import pytest

from tests import checker, fleets
from tests.fleets import bind, machine, replica
from tests.running import as_stdin, plan, run, simulate, states
from tests.testbed import specs


def tight(seed):
    """Shares of compute that fill two cards exactly."""
    rng, shares = random.Random(seed), []
    for _ in range(2):
        first, second = rng.randint(25, 45), rng.randint(20, 35)
        shares += [first, second, 100 - first - second]
    rng.shuffle(shares)
    return shares


def swapped(objects, found):
    kinds = {
        each["metadata"]["name"]: tuple(map(checker.labels(each).get, (fleets.TYPE, fleets.ZONE)))
        for each in objects
        if each["kind"] == "Node"
    }
    return {kinds[name] for name in found["remove"]} & {
        (a["type"], a["zone"]) for a in found["add"]
    }


@pytest.mark.parametrize("grouped", [True, False], ids=["a group", "single pods"])
def test_pods_that_just_fit_a_node_need_no_other(grouped):
    for shares in [[45, 45, 30, 30, 25, 25], *map(tight, range(20))]:
        marks = specs.member("g", 6) if grouped else {}
        pods = [specs.pod(f"p{n}", compute=share, **marks) for n, share in enumerate(shares)]
        objects = [*machine("a", "medium"), *pods]
        report = plan(objects=objects)
        checker.check_plan(objects, report)
        assert (report["plan"]["remove"], report["plan"]["add"]) == ([], []), shares
        assert set(states(report).values()) == {"placed"}


@pytest.mark.parametrize("seed", range(6))
def test_no_node_is_removed_and_its_like_bought(seed):
    objects = fleets.generated(seed, nodes=6, apps=12)
    objects += [
        specs.pod(f"m{n}", compute=share, **specs.member("g", 6))
        for n, share in enumerate(tight(seed))
    ]
    report = plan(objects=objects)
    checker.check_plan(objects, report)
    assert not swapped(objects, report["plan"])


def test_a_guarantee_goes_before_a_borrower_of_higher_priority():
    objects = [
        *machine("a", "small"),
        specs.gpuqueue("red", {"guaranteed": 0}),
        specs.gpuqueue("blue", {"guaranteed": 1}),
        specs.pod("borrower", namespace="red", priority=10),
        specs.pod("entitled", namespace="blue"),
    ]
    expected = {"borrower": "pending", "entitled": "placed"}
    assert states(plan("--no-buy", objects=objects)) == expected
    assert states(simulate(objects=objects)) == expected


def test_of_two_equal_claims_the_older_is_served():
    pods = [specs.pod("older", memory="9Gi"), specs.pod("larger", memory="12Gi")]
    report = plan("--no-buy", objects=[*machine("a", "small"), *pods])
    assert states(report) == {"older": "placed", "larger": "pending"}


def test_a_group_of_two_sizes_gets_a_node_for_each():
    marks = specs.member("g", 3)
    pods = [specs.pod("big", gpu=4, **marks), *(specs.pod(f"w{n}", **marks) for n in range(2))]
    busy = [bind(replica("a", n, "job"), name) for n, name in enumerate("ab")]
    objects = [*machine("a", "large"), *machine("b", "small"), *busy, *pods]
    found = plan(objects=objects)["plan"]
    assert [(each["type"], each["count"]) for each in found["add"]] == [("large", 1)]


def test_an_effort_that_is_no_number_is_refused():
    result = run("plan", "-", "--effort", "nan", stdin=as_stdin(machine("a", "small")))
    assert (result.exit_code, "nan is not a number" in result.stderr) == (2, True)


def test_a_guarantee_is_used_up_by_the_pods_that_are_ahead():
    queues = [specs.gpuqueue(name, {"guaranteed": 1}) for name in ("red", "blue")]
    pods = [specs.pod(f"red-{n}", namespace="red", priority=10) for n in range(2)]
    objects = [*machine("a", "medium"), *queues, *pods, specs.pod("blue", namespace="blue")]
    expected = {"red-0": "placed", "red-1": "pending", "blue": "placed"}
    assert (
        states(plan("--no-buy", objects=objects)) == states(simulate(objects=objects)) == expected
    )
