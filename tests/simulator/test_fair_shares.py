"""Weights, trees and users offline: the order, the mistakes, the answers and the replay."""

import json
from collections import Counter

import pytest

from benchmarks import fairness
from gpuctl.objects import queue_tree
from tests.running import as_stdin, run, simulate, states
from tests.simulator.test_questions import bound, cluster, explain
from tests.simulator.test_sharing import TRACE, job
from tests.testbed.specs import gpuqueue, pod


def parent(name, *quotas, **spec):
    return gpuqueue(name, *quotas, namespaces=[], **spec)


def backlog(*teams, **written):
    return [each for team in teams for each in job(team, 24, namespace=team, **written)]


def placed(*objects):
    pods = simulate(objects=objects)["pods"]
    return Counter(each["namespace"] for each in pods if each["state"] == "placed")


TREE = (
    parent("science", weight=3),
    gpuqueue("red", parent="science", weight=2),
    gpuqueue("blue", parent="science"),
    gpuqueue("green"),
)


def test_idle_cards_go_by_weight_down_the_tree_and_the_table_says_so():
    objects = [*cluster(a=(12,)), *TREE, *backlog("green", "blue", "red")]
    assert placed(*objects) == {"red": 6, "blue": 3, "green": 3}
    text = run("simulate", "-", stdin=as_stdin(objects)).stdout.partition("Fair shares")[2]
    assert [line.split()[:4] for line in text.splitlines()[2:6]] == [
        ["green", "1", "0", "3"],
        ["science", "3", "0", "9"],
        ["science/blue", "1", "0", "3"],
        ["science/red", "2", "0", "6"],
    ]


def test_a_share_is_priced_by_its_part_of_a_card_and_a_pod_by_all_its_cards():
    teams = [*job("s", 40, namespace="red", memory="4Gi"), *job("w", 9, namespace="blue", gpu=2)]
    found = placed(*cluster(a=(8,)), gpuqueue("red"), gpuqueue("blue"), *teams)
    assert found == {"red": 16, "blue": 2}


def test_guarantees_above_capacity_leave_shares_that_add_up():
    queues = [gpuqueue("red", {"guaranteed": 12}), gpuqueue("blue", {"guaranteed": 4}, weight=9)]
    report = simulate(objects=[*cluster(a=(8,)), *queues, *backlog("red", "blue")])
    assert {each["name"]: each["fairShare"] for each in report["queues"]} == {"red": 6, "blue": 2}


def test_a_priority_jumps_the_fair_order_only_if_it_could_preempt():
    start = [*cluster(a=(4,)), gpuqueue("red"), gpuqueue("blue"), *backlog("blue")]
    assert placed(*start, *backlog("red", priority=9)) == {"red": 4}
    polite = backlog("red", priority=9, preemptionPolicy="Never")
    assert placed(*start, *polite) == {"red": 2, "blue": 2}


def with_past(queue, mean):
    history = {"time": "2999-01-01T00:00:00Z", "entries": [{"mean": mean, "cards": 0}]}
    return queue | {"status": {"history": history}}


def test_a_stored_past_orders_a_dump_and_explain_gives_both_figures():
    queues = [with_past(gpuqueue("red"), 4), with_past(gpuqueue("blue", weight=2), 1)]
    waiting = [pod("r", namespace="red"), *job("b", 2, namespace="blue")]
    assert placed(*cluster(a=(2,)), *queues, *waiting) == {"blue": 2}
    full = [*cluster(a=(1,)), bound("tenant", "a", 0), *queues, *waiting]
    line = explain("r", full)["line"]
    assert (line["place"], line["of"], line["startsWithinSeconds"]) == (3, 3, None)
    said = " ".join(run("explain", "r", "--from", "-", stdin=as_stdin(full)).stdout.split())
    assert "the queue blue, whose recent use for its weight is 0.514 cards, against 4.03" in said


def test_past_use_alone_evicts_nobody():
    queues = [with_past(gpuqueue("red"), 99), gpuqueue("blue", reclaim="FairShare")]
    objects = [*cluster(a=(1,)), bound("r", "a", 0, namespace="red"), pod("b", namespace="blue")]
    report = simulate("--preempt", objects=[*objects, *queues])
    assert states(report) == {"r": "bound", "b": "pending"}


LEVELS = [parent("q0"), *(parent(f"q{n}", parent=f"q{n - 1}") for n in range(1, 5))]


@pytest.mark.parametrize(
    ("queues", "words"),
    [
        ([gpuqueue("a", parent="typo")], "its parent 'typo' does not exist; create"),
        ([gpuqueue("a", parent="a")], "its parents form a cycle (a)"),
        ([parent("a", parent="b"), parent("b", parent="a")], "form a cycle (a, b); remove"),
        ([gpuqueue("a"), gpuqueue("b", parent="a")], "its parent a has namespaces; move"),
        ([*LEVELS, gpuqueue("a", parent="q4")], "more than 5 levels deep"),
        (
            [parent("p", {"guaranteed": 3}), gpuqueue("a", {"guaranteed": 4}, parent="p")],
            "its children are guaranteed 4 cards, more than its own guarantee of 3",
        ),
        (
            [parent("p", {"limit": 3}), gpuqueue("a", {"guaranteed": 4}, parent="p")],
            "more than its own limit of 3",
        ),
        ([gpuqueue("a", weight=0)], "spec.weight is 0; write a whole number from 1 to 1000"),
        ([gpuqueue("a", weight=1.5)], "spec.weight is 1.5"),
        ([gpuqueue("a", reclaim="fairshare")], "write Guarantee or FairShare"),
        ([gpuqueue("a", users={"label": "a user"})], "write the key of one pod label"),
        ([gpuqueue("a", users={"label": "u", "limt": 1})], "has no field 'limt'; write limit"),
    ],
)
def test_a_mistake_in_a_tree_gets_its_cause_and_its_fix(queues, words):
    result = run("simulate", "-", stdin=as_stdin([*cluster(a=(1,)), *queues]))
    assert result.exit_code == 2 and words in " ".join(result.stderr.split())


def test_a_stored_queue_whose_parent_has_gone_keeps_its_guarantee():
    orphan = gpuqueue("red", {"guaranteed": 1}, parent="gone")
    orphan["metadata"]["uid"] = "u"
    report = simulate(objects=[*cluster(a=(1,)), orphan, pod("x"), pod("r", namespace="red")])
    assert [each["name"] for each in report["pods"] if each["state"] == "placed"] == ["r"]
    assert "until then it has no parent" in report["warnings"][0]


def test_too_many_queues_are_refused(monkeypatch):
    monkeypatch.setattr(queue_tree, "MAX_QUEUES", 2)
    result = run("simulate", "-", stdin=as_stdin(map(gpuqueue, "abc")))
    assert result.exit_code == 2 and "more than 2 GpuQueues" in result.stderr


def test_two_sets_of_queues_are_compared_on_one_trace(tmp_path):
    teams = (("red", 0), ("blue", 1))
    rows = [f"{t}{n},1,1,1,1000,{at},{at + 3600},{t},14400" for t, at in teams for n in range(40)]
    (trace := tmp_path / "trace.csv").write_text("\n".join([f"{TRACE},namespace,max_wait", *rows]))
    (other := tmp_path / "<b>.json").write_text(as_stdin([gpuqueue("red"), gpuqueue("blue")]))
    given = as_stdin(cluster(a=(4,)))
    asked = ("simulate", "-", trace, "--replay", "--against", other, "-o")
    blue, red = json.loads(run(*asked, "json", stdin=given).stdout)["replay"]["against"]["teams"]
    assert (red["given"]["gpuHours"], blue["given"]["gpuHours"]) == (16, 4)
    assert (red["other"]["gpuHours"], blue["other"]["gpuHours"]) == (8, 12)
    page = run(*asked, "html", stdin=given).stdout
    assert "Card-hours by team" in page and "&lt;b&gt;.json" in page
    assert "add --replay" in run("simulate", trace, "--against", other).stderr


def test_a_guest_in_a_trace_runs_on_kept_cards_and_starts_again(tmp_path):
    rows = ["long,1,1,1,1000,0,5000,", "large,1,1,2,1000,1,101,", "g,1,1,1,1000,400,9400,true"]
    (trace := tmp_path / "trace.csv").write_text("\n".join([f"{TRACE},guest", *rows]))
    report = simulate(trace, "--replay", objects=list(cluster(a=(2,))))
    assert [each["waitedSeconds"] for each in report["pods"]] == [0, 5029, 0]
    assert (report["replay"]["evictions"], report["replay"]["lostGpuHours"]) == (1, 1.28)


def test_a_team_of_large_jobs_gains_its_share_from_one_of_small_jobs():
    """The small jobs begin with every card, and would take each back as it falls free."""
    teams = {"a": (1, 50), "b": (8, 50)}
    got, used = fairness.weights({"a": ("", 1), "b": ("", 1)}, teams, days=1.5, mean_h=2)
    assert got["b"] > 25 and used > 85
