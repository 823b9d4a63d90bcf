"""Where groups, queues, new nodes and replays meet, offline."""

import random

import pytest

from gpuctl.scheduling.victims import Clearing
from gpuctl.simulator import timeline
from tests.running import as_stdin, plan, run, simulate, states
from tests.simulator.test_questions import bound, cluster, workload
from tests.simulator.test_sharing import TRACE, job
from tests.testbed import specs
from tests.testbed.specs import gpuqueue, member, pod


def replay(tmp_path, rows, *objects):
    """Each row is a name, a namespace, a group and its minimum, cards, a start and an end."""
    lines = [f"{n},1,1,{c},1000,{t0},{t1},{ns},{g},{m}" for n, ns, g, m, c, t0, t1 in rows]
    (path := tmp_path / "trace.csv").write_text(
        "\n".join([f"{TRACE},namespace,group,group_min", *lines])
    )
    return run("simulate", "-", path, "--replay", "-o", "json", stdin=as_stdin(objects))


def two_teams():
    return [*cluster(a=(8,)), *(gpuqueue(team, {"guaranteed": 4}) for team in ("red", "blue"))]


def elastic_rows():
    teams = enumerate(("red", "blue"))
    return [(f"{t}-{n}", t, t, 4, 1, at, 9000) for at, t in teams for n in range(8)]


def test_a_replay_of_two_elastic_groups_ends_with_four_evictions(tmp_path):
    assert '"evictions": 4,' in replay(tmp_path, elastic_rows(), *two_teams()).stdout


def test_a_replay_that_cannot_end_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_EVICTIONS", 0)
    result = replay(tmp_path, elastic_rows(), *two_teams())
    assert result.exit_code == 1 and "the replay cannot end" in result.stderr


@pytest.mark.parametrize("seed", range(20))
def test_every_pod_of_a_random_trace_with_groups_and_queues_runs(seed, tmp_path):
    rng, rows = random.Random(seed), []
    for number in range(14):
        size, team, at_s = rng.choice([1, 1, 2, 4]), rng.choice(["red", "blue"]), rng.randrange(900)
        terms = (f"g{number}", rng.choice([size, 2])) if size > 1 else ("", "")
        cards, end_s = rng.choice([1, 1, 2]), at_s + rng.randrange(60, 900)
        rows += [(f"j{number}-{n}", team, *terms, cards, at_s, end_s) for n in range(size)]
    assert '"neverStarted": 0,' in replay(tmp_path, rows, *two_teams()).stdout


@pytest.mark.parametrize(
    "key", ["gpuctl.io/repack", "startup-taint.cluster-autoscaler.kubernetes.io/gpuctl"]
)
def test_a_copy_of_a_node_has_none_of_gpuctls_passing_taints(key):
    cards = specs.devices("a")
    node = specs.node("a", cards, taints=[{"key": key, "effect": "NoSchedule"}])
    objects = [node, specs.gpunode("a", cards), pod("p")]
    assert states(simulate("--nodes", "like:a:1", objects=objects)) == {"p": "placed"}
    assert states(plan(objects=objects)) == {"p": "placed"}


def test_plan_packs_a_tight_group_on_the_node_that_is_there():
    sizes = enumerate((45, 45, 30, 30, 25, 25))
    members = [pod(f"p{n}", compute=c, memory="1Gi", **member("g", 6)) for n, c in sizes]
    found = plan(objects=[*cluster(a=(2,)), *members])["plan"]
    assert (found["add"], found["remove"]) == ([], [])


def borrowers(cards_by_node, **written):
    for node, count in cards_by_node.items():
        for index in range(count):
            yield bound(f"{node}-{index}", node, index, **written)


@pytest.mark.parametrize("claim", ["kueue", "daemonset"])
def test_no_pod_can_exempt_itself_from_reclaim(claim):
    (borrower,) = borrowers({"a": 1})
    if claim == "kueue":
        borrower["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "none"
    else:
        borrower["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "mine"}]
    objects = [*cluster(a=(1,)), gpuqueue("red", {"guaranteed": 1}), borrower]
    report = simulate("--preempt", objects=[*objects, pod("owner", namespace="red")])
    assert states(report)["owner"] == "placed"


def test_reclaim_rates_a_few_victims_for_each_claimant_however_large_the_cluster(monkeypatch):
    rated, harm = [], Clearing.harm
    monkeypatch.setattr(Clearing, "harm", lambda *each: rated.append(1) or harm(*each))
    counts = []
    for size in (4, 40):
        nodes = {f"n{number}": 4 for number in range(size)}
        objects = [*cluster(**dict.fromkeys(nodes, (4,))), *borrowers(nodes)]
        objects += [gpuqueue("red", {"guaranteed": size}), *job("owner", size, namespace="red")]
        rated.clear()
        assert simulate("--preempt", objects=objects)["summary"]["placed"] == size
        counts.append(len(rated))
    assert counts[1] <= 12 * counts[0]


def explained(name, *objects):
    return " ".join(run("explain", name, "--from", "-", stdin=as_stdin(objects)).stdout.split())


def test_a_workload_that_a_rule_blocks_is_not_said_to_need_cards():
    term = {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "kubernetes.io/hostname"}
    shuns = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    made = workload("Deployment", "web", replicas=2)
    made["spec"]["template"]["spec"]["affinity"] = shuns
    made["spec"]["template"].setdefault("metadata", {})["labels"] = {"app": "x"}
    said = explained("web", *cluster(a=(6,)), made)
    assert "1 of 2 fit" in said and "anti-affinity" in said and "more" not in said


def test_a_group_above_its_limit_is_told_what_its_queue_really_uses():
    queue = gpuqueue("llm", {"guaranteed": 2, "limit": 4})
    said = explained("g", *cluster(a=(8,)), queue, *job("p", 6, namespace="llm", **member("g", 6)))
    assert "llm uses 0 of its 4 cards" in said and "larger than the limit" in said


def test_pods_that_are_being_deleted_are_not_counted_among_a_workloads():
    old = [bound(f"old-{n}", "a", n) for n in range(2)]
    for each in old:
        each["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    pods = [*old, *job("new", 2)]
    for each in pods:
        each["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "name": "web"}]
    said = explained("web", *cluster(a=(2,)), *pods)
    assert "0 of 2 fit" in said and "has not stopped" in said


def test_an_effort_that_is_no_number_is_refused():
    result = run("plan", "-", "--effort", "nan", stdin=as_stdin(cluster(a=(1,))))
    assert result.exit_code == 2 and "--effort" in result.stderr
