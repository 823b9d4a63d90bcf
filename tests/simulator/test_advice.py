"""Advice can be acted on: an independent checker replays it."""

import copy
import json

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
    objects, allow = fleets.generated(seed, mixed=seed > 12), ("spread", "model")[: seed % 3]
    report = simulate("--repack", "--allow", ",".join(allow), objects=objects)
    checker.check_repack(objects, report, allow)
    assert report["repack"]["nodesFreed"]


def test_advice_on_the_example_fleet_breaks_no_rule_and_is_worth_having():
    objects = fleets.example()
    checker.check_repack(objects, simulate(*fleets.DUMPS, "--repack"))
    report = simulate(*fleets.DUMPS, "--usage", fleets.EXAMPLE / "peaks.json")
    checker.check_repack(objects, report)
    assert report["repack"]["nodesFreed"] >= 15
    held_back = {each.get("heldBack") for each in report["repack"]["resized"]}
    assert held_back == {None, "job", "disruption-budget", "do-not-disrupt", "no-saving"}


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
    report = simulate("--repack", "--allow", "spread", objects=objects)
    assert (report["repack"]["moves"], {e["code"] for e in report["repack"]["left"]}) == (
        [],
        {code},
    )

    wrong = copy.deepcopy(report)
    places = {"from": {"node": "n0", "gpus": [0]}, "to": {"node": "n1", "gpus": [0]}}
    wrong["repack"]["moves"] = [{"pod": "default/app0-0", **places}]
    with pytest.raises(AssertionError):
        checker.check_repack([*objects, *fleets.volume("app0", "a")], wrong, ["spread"])


def test_moves_are_doubted_while_the_dump_has_no_budgets():
    flags = "--repack", "--allow", "spread"
    advice = simulate(*flags, objects=pair("plain"))["repack"]
    assert (len(advice["moves"]), advice["unknown"][0]["rule"]) == (1, "disruption budget")
    assert "unknown" not in simulate(*flags, objects=[*pair("plain"), budget("x", 0)])["repack"]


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


@pytest.mark.parametrize(("risk", "objects"), fleets.one_risky_move())
def test_repack_and_simulate_name_a_risk_and_take_it_only_if_it_is_allowed(risk, objects):
    def repacked(*flags):
        result = run("repack", "--from", "-", "-o", "json", *flags, stdin=as_stdin(objects))
        return json.loads(result.stdout)

    for ask in (repacked, lambda *flags: simulate("--repack", *flags, objects=objects)["repack"]):
        safe = ask()
        assert (safe["moves"], safe["left"][0]["code"]) == ([], risk)
        assert ask("--allow", risk)["freedNodes"] == ["n0"]


def test_a_node_that_is_paid_for_is_filled_and_not_emptied():
    nodes = [*fleets.mixed_machine("paid", "t4-4", "a", "reserved"), *machine("n0", "large")]
    pods = [bind(replica("a", n, "plain"), "n0", n) for n in range(3)]
    for more in ([], [bind(replica("b", 0, "plain"), "paid")]):
        assert simulate("--repack", objects=[*nodes, *pods, *more])["repack"]["freedNodes"] == [
            "n0"
        ]


@pytest.mark.parametrize(
    ("rows", "held_back", "unproven"),
    [
        (("2000,,", "2000,,"), [None, None], True),
        (("2000,25,7", "2000,40,30"), [None, None], False),
        (("2000,40,", "2000,40,"), ["no-saving"] * 2, None),
        (("9000,,", "9000,,"), ["no-saving"] * 2, None),
        (("2000,95,", "2000,5,"), ["busy", "no-saving"], None),
        (("0,,", "2000,,"), ["not-measured", "no-saving"], None),
        (("2000,,2", "2000,,"), ["too-little-data", "no-saving"], None),
    ],
)
def test_a_size_is_proposed_only_if_it_is_sound_and_frees_a_card(
    rows, held_back, unproven, tmp_path
):
    lines = (f"a-{n},{row}\n" for n, row in enumerate(rows))
    (path := tmp_path / "use.csv").write_text("pod,peak_mib,gpu_util,days\n" + "".join(lines))
    objects = [*machine("n", "large"), *(bind(replica("a", n, "plain"), "n", n) for n in range(2))]
    advice = simulate("--usage", path, objects=objects)["repack"]
    assert [each.get("heldBack") for each in advice["resized"]] == held_back
    assert advice["resized"][0].get("unproven") is unproven
    assert advice["cardsFreed"] == (0 if any(held_back) else 1)
