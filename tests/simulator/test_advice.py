"""Advice can be acted on: an independent checker replays it."""

import copy

import pytest

from tests import checker, fleets
from tests.fleets import bind, budget, machine, replica
from tests.running import as_stdin, run, simulate, states


def pair(trait, **size):
    """Two replicas, each alone on a node that could hold both."""
    pods = [bind(replica("app0", n, trait, memory="2Gi", **size), f"n{n}") for n in range(2)]
    return [*machine("n0", "small"), *machine("n1", "small", "b"), *pods]


@pytest.mark.parametrize("seed", range(25))
def test_a_repack_of_a_generated_fleet_breaks_no_rule(seed):
    objects = fleets.generated(seed)
    report = simulate("--repack", objects=objects)
    checker.check_repack(objects, report)
    assert report["repack"]["nodesFreed"]


def test_advice_on_the_example_fleet_breaks_no_rule_and_is_worth_having():
    objects = fleets.example()
    checker.check_repack(objects, simulate(*fleets.DUMPS, "--repack"))
    report = simulate(*fleets.DUMPS, "--usage", fleets.EXAMPLE / "peaks.json")
    checker.check_repack(objects, report)
    assert report["repack"]["nodesFreed"] >= 15
    held_back = {each.get("heldBack") for each in report["repack"]["resized"]}
    assert held_back == {None, "job", "disruption-budget", "do-not-disrupt"}


@pytest.mark.parametrize(
    ("trait", "code"),
    [
        ("bare", "no-owner"),
        ("marked", "do-not-disrupt"),
        ("job", "job"),
        ("local", "local-data"),
        ("budget", "disruption-budget"),
        ("volume", "unknown"),
        ("apart", "no-room"),
        ("port", "no-room"),
    ],
)
def test_what_must_stay_is_listed_with_why_and_the_checker_would_notice(trait, code):
    objects = [*pair(trait), budget("app0", int(trait != "budget"))]
    report = simulate("--repack", objects=objects)
    assert (report["repack"]["moves"], {e["code"] for e in report["repack"]["left"]}) == (
        [],
        {code},
    )

    wrong = copy.deepcopy(report)
    places = {"from": {"node": "n0", "gpus": [0]}, "to": {"node": "n1", "gpus": [0]}}
    wrong["repack"]["moves"] = [{"pod": "default/app0-0", **places}]
    with pytest.raises(AssertionError):
        checker.check_repack([*objects, *fleets.volume("app0", "a")], wrong)


def test_moves_are_doubted_while_the_dump_has_no_budgets():
    advice = simulate("--repack", objects=pair("plain"))["repack"]
    assert (len(advice["moves"]), advice["unknown"][0]["rule"]) == (1, "disruption budget")
    assert "unknown" not in simulate("--repack", objects=[*pair("plain"), budget("x", 0)])["repack"]


def test_a_drain_obeys_the_rules_and_says_what_it_cannot_know():
    assert states(simulate("--drain", "n1", objects=pair("apart")))["app0-1"] == "pending"
    zone = f"{fleets.ZONE}=b"
    known = [*pair("volume"), *fleets.volume("app0", "b")]
    stranded = simulate("--drain", zone, objects=known)["pods"][1]
    assert stranded["state"] == "pending" and "volume" in stranded["reason"]

    entry = simulate("--drain", zone, objects=pair("volume"))["pods"][1]
    assert (entry["state"], entry["unknown"][0]["rule"]) == ("placed", "volume zone")
    for form in ("table", "html"):
        text = run(
            "simulate", "-", "--drain", zone, "-o", form, stdin=as_stdin(pair("volume"))
        ).stdout
        assert "only if" in text and "kubectl get pv,pvc" in text
    wrong = run("simulate", "-", "--drain", "zone=b", stdin=as_stdin(known))
    assert (wrong.exit_code, f"did you mean {fleets.ZONE}" in wrong.stderr) == (2, True)


def test_shares_fit_the_fleets_own_nodes_once_they_are_adopted():
    files = *fleets.DUMPS, fleets.EXAMPLE / "next-quarter-shares.yaml"
    before, after = simulate(*files), simulate(*files, "--adopt", "karpenter.sh/nodepool=l4")
    assert any("--adopt all" in each for each in before["warnings"])
    assert after["summary"]["placed"] - before["summary"]["placed"] == 30


def test_a_copy_of_a_node_has_its_labels_taints_and_daemons():
    daemon = bind(fleets.owned(replica("agent", 0, "plain", gpu=None, cpu="7"), "DaemonSet"), "n")
    taints = [{"key": "reserved", "effect": "NoSchedule"}]
    pods = [
        replica(name, 0, trait, cpu=cpu)
        for name, trait, cpu in (
            ("a", "plain", "1"),
            ("b", "tolerant", "2"),
            ("c", "tolerant", "1"),
        )
    ]
    objects = [*machine("n", "small", taints=taints, unschedulable=True), daemon, *pods]
    report = simulate("--nodes", "like:n:2", objects=objects)
    assert [pod["state"] for pod in report["pods"]] == ["pending", "pending", "placed"]
    assert [node["zone"] for node in report["nodes"]] == ["a"] * 3
