"""Groups, queues, replicas and pools, offline."""

import itertools
import json
import random

import pytest

from gpuctl.objects.groups import MAX_MEMBERS
from tests.running import as_stdin, run, simulate, states
from tests.simulator.test_questions import bound, cluster, explain, workload
from tests.testbed import specs
from tests.testbed.specs import gpuqueue, member, pod

TRACE = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time"


def job(name, members, **written):
    return [pod(f"{name}-{number}", **written) for number in range(members)]


def racks(**cards_by_node):
    """A node's rack is the first letter of its name."""
    for name, count in cards_by_node.items():
        cards = specs.devices(name, count)
        yield from (specs.node(name, cards, labels={"rack": name[0]}), specs.gpunode(name, cards))


def codes(report):
    return [each["code"] or each["state"] for each in report["pods"]]


def pod_group(api_version, **spec):
    return {"apiVersion": api_version, "kind": "PodGroup", "metadata": {"name": "g"}, "spec": spec}


MARKED = {
    "gpuctl": (member("g", 3), None),
    "scheduler-plugins": (
        {"labels": {"scheduling.x-k8s.io/pod-group": "g"}},
        pod_group("scheduling.x-k8s.io/v1alpha1", minMember=3),
    ),
    "Volcano": (
        {"annotations": {"scheduling.k8s.io/group-name": "g"}},
        pod_group("scheduling.volcano.sh/v1beta1", minMember=3),
    ),
    "KAI": (
        {"annotations": {"pod-group-name": "g"}},
        pod_group("scheduling.run.ai/v2alpha2", minMember=3),
    ),
    "Kueue": (
        {
            "labels": {"kueue.x-k8s.io/pod-group-name": "g"},
            "annotations": {"kueue.x-k8s.io/pod-group-total-count": "3"},
        },
        None,
    ),
    "Kubernetes": (
        {"schedulingGroup": {"podGroupName": "g"}},
        pod_group("scheduling.k8s.io/v1alpha2", schedulingPolicy={"gang": {"minCount": 3}}),
    ),
}


@pytest.mark.parametrize("system", MARKED)
@pytest.mark.parametrize(("cards", "code"), [(2, "group"), (3, "placed")])
def test_every_marker_makes_a_group(system, cards, code):
    written, stated = MARKED[system]
    objects = [*cluster(a=(cards,)), *job("p", 3, **written), *filter(None, [stated])]
    assert codes(simulate(objects=objects)) == [code] * 3


def test_an_owner_makes_no_group_and_a_minimum_lets_the_rest_follow():
    assert (
        codes(simulate(objects=[*cluster(a=(1,)), workload("StatefulSet", "s", replicas=3)])).count(
            "placed"
        )
        == 2
    )
    found = codes(simulate(objects=[*cluster(a=(3,)), *job("p", 4, **member("g", 2))]))
    assert found == ["placed"] * 3 + ["no-free-card"]


@pytest.mark.parametrize(
    ("members", "state", "words"),
    [
        ([member("g", "many")], "invalid", "group-min is 'many'; write how many"),
        ([member("g", 0)], "invalid", "group-min is '0'"),
        ([member("g", MAX_MEMBERS + 1)], "invalid", "past the limit of 4,096"),
        ([member("g", 1, within="a rack")], "invalid", "write the key of one node label"),
        ([{"annotations": {"gpuctl.io/group-min": "2"}}], "invalid", "add the label"),
        ([member("g", 2), member("g", 3)], "pending", "disagree on gpuctl.io/group-min (2, 3)"),
        ([{"labels": {"gpuctl.io/group": "g"}}], "pending", "give each a gpuctl.io/group-min"),
        ([MARKED["Volcano"][0]] * 2, "pending", "PodGroup is missing"),
        ([member("g", 3)] * 2, "pending", "2 of 3 members exist"),
        ([member("g", 5)] * 5, "pending", "it can never fit"),
    ],
)
def test_a_mistake_gets_its_cause_and_its_fix(members, state, words):
    pods = [pod(f"p{number}", **written) for number, written in enumerate(members)]
    first = simulate(objects=[*cluster(a=(4,)), *pods])["pods"][0]
    assert (first["state"], words in first["reason"]) == (state, True), first


@pytest.mark.parametrize("seed", range(25))
def test_members_of_different_sizes_start_whenever_some_arrangement_fits(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(3, 9) for _ in range(7)]
    fits = any(
        all(sum(s for s, on in zip(sizes, where, strict=True) if on == c) <= 14 for c in range(3))
        for where in itertools.product(range(3), repeat=len(sizes))
    )
    pods = [pod(f"p{n}", memory=f"{size}Gi", **member("g", 7)) for n, size in enumerate(sizes)]
    report = simulate(objects=[*cluster(a=(2, 14336), b=(1, 14336)), *pods])
    assert codes(report) == ["placed" if fits else "group"] * 7


@pytest.mark.parametrize(
    ("terms", "members", "expected"),
    [
        ({"within": "rack"}, 4, {"b"}),
        ({"within": "rack"}, 7, set()),
        ({"near": "rack"}, 6, {"c"}),
        ({"near": "rack"}, 9, {"a", "c"}),
        ({"within": "row"}, 1, set()),
    ],
)
def test_a_group_takes_the_fewest_and_tightest_racks(terms, members, expected):
    pods = job("p", members, **member("g", members, **terms))
    report = simulate(objects=[*racks(a1=3, b1=2, b2=2, c1=4, c2=2), *pods])
    assert {each["node"][0] for each in report["pods"] if each["node"]} == expected


def test_members_on_one_node_get_linked_cards():
    report = simulate("--nodes", "dgx1-v100:1", objects=job("p", 4, **member("g", 4)))
    assert len({each["devices"][0]["index"] // 4 for each in report["pods"]}) == 1


def test_replicas_prefer_different_cards_unless_told_not_to():
    def cards_used(nodes, replicas, **annotations):
        made = workload("Deployment", "web", replicas=replicas)
        made["spec"]["template"]["metadata"]["annotations"] = annotations
        pods = simulate(objects=[*cluster(a=(nodes,)), made])["pods"]
        return len({each["devices"][0]["uuid"] for each in pods})

    assert (cards_used(4, 3), cards_used(1, 2)) == (3, 1)
    assert cards_used(4, 2, **{"gpuctl.io/replicas-apart": "false"}) == 1


def lent():
    borrowers = [bound(f"b{n}", "a", n, namespace="blue") for n in range(4)]
    queues = [gpuqueue(name, {"model": "T4", "guaranteed": 2}) for name in ("red", "blue")]
    return [*cluster(a=(4,)), *borrowers, *queues]


def test_a_guarantee_is_taken_back_only_with_preempt_and_is_announced_without():
    objects = [*lent(), *job("r", 3, namespace="red")]
    report = simulate(objects=objects)
    assert "within the guarantee of red, so gpuctl evicts blue/b" in report["pods"][4]["reason"]
    assert [(q["name"], q["borrowed"], q["waiting"]) for q in report["queues"]] == [
        ("blue", 2, 0),
        ("red", 0, 3),
    ]
    found = list(states(simulate("--preempt", objects=objects)).values())
    assert (found.count("bound"), found.count("placed")) == (2, 2)


def test_a_guarantee_goes_before_a_borrower_that_came_first_and_a_limit_holds():
    queues = [gpuqueue("red", {"guaranteed": 1}), gpuqueue("blue", {"limit": 1})]
    pods = [*job("b", 2, namespace="blue", priority=9), *job("d", 1), *job("r", 1, namespace="red")]
    found = codes(simulate(objects=[*cluster(a=(2,)), *queues, *pods]))
    assert found == ["placed", "queue", "no-free-card", "placed"]


def test_explain_takes_a_group_or_a_workload():
    objects = [*lent(), *job("r", 3, namespace="red", **member("train", 3))]
    assert explain("train", objects)["reason"].startswith(
        "waits for its group red/train: 0 of 3 fit; it needs 3 more Tesla T4 cards"
    )
    assert "blue is 2 T4 cards over its guarantee" in explain("red/r-0", objects)["reason"]
    answer = explain("deploy/web", [*cluster(a=(1,)), workload("Deployment", "web", replicas=5)])
    assert answer["reason"].startswith("2 of 5 fit; it needs 1.5 more Tesla T4 cards")


@pytest.mark.parametrize(
    ("queues", "words"),
    [
        ([gpuqueue("q", {"guaranteed": 2, "limit": 1})], "limit is 1, below its guarantee of 2"),
        ([gpuqueue("q", {"limt": 1})], "has no field 'limt'; write limit"),
        ([gpuqueue("q", {"guaranteed": "lots"})], "write a number of cards"),
        ([gpuqueue("q", {"guaranteed": -1})], "write a number of cards"),
        ([gpuqueue("q", {"guaranteed": 1e30})], "at most 1,000,000 cards"),
        ([gpuqueue("q", {"model": "t4"}, {"model": "T4"})], "two entries with the model"),
        ([gpuqueue("q", namespaces="a,b")], "spec.namespaces is 'a,b'"),
        ([gpuqueue("q", minRuntimeSeconds="5m")], "whole number of seconds"),
        ([gpuqueue("q"), gpuqueue("r", namespaces=["q"])], "q is in the GpuQueues q and r"),
    ],
)
def test_a_queue_that_cannot_be_meant_is_refused(queues, words):
    result = run("simulate", "-", stdin=as_stdin([*cluster(a=(1,)), *queues]))
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_guarantees_above_capacity_are_a_warning():
    report = simulate(objects=[*cluster(a=(2,)), gpuqueue("q", {"guaranteed": 3})])
    assert "add up to 3 and the cluster has 2" in report["warnings"][0]


def test_a_replay_starts_groups_whole_and_takes_guarantees_back(tmp_path):
    rows = ["guest,0,0,2,1000,0,1000,,,", "owner,0,0,1,1000,100,200,red,,"]
    rows += [f"m{n},0,0,1,1000,{2000 + 50 * n},3000,,g,2" for n in range(2)]
    (tmp_path / "pods.csv").write_text("\n".join([f"{TRACE},namespace,group,group_min", *rows]))
    objects = [*cluster(a=(2,)), gpuqueue("red", {"guaranteed": 1})]
    report = simulate(tmp_path, "--replay", objects=objects)
    waits = {each["name"]: each["waitedSeconds"] for each in report["pods"]}
    assert waits == {"guest": 0, "owner": 30, "m0": 50, "m1": 0}
    assert (report["replay"]["evictions"], report["replay"]["lostGpuHours"]) == (1, 0.06)


@pytest.mark.parametrize(("guaranteed", "within"), [(3, 2), (5, 3)])
def test_a_replay_owes_the_rest_of_a_guarantee_to_one_waiting_job(guaranteed, within, tmp_path):
    """No borrower is in the way of the two large jobs: the free cards are on different nodes."""
    rows = ["first,0,0,1,1000,0,9000,red,T4"]
    rows += [f"large-{n},0,0,2,1000,{n},{n + 10},red," for n in (10, 20)]
    (tmp_path / "pods.csv").write_text("\n".join([f"{TRACE},namespace,gpu_spec", *rows]))
    nodes = ["sn,cpu_milli,memory_mib,gpu,model", "a,1,1,2,T4", *(f"{n},1,1,1,P100" for n in "bcd")]
    (tmp_path / "nodes.csv").write_text("\n".join(nodes))
    queue = gpuqueue("red", {"guaranteed": guaranteed})
    (found,) = simulate(tmp_path, "--replay", objects=[queue])["replay"]["queues"]
    assert (found["withinGuarantee"], found["onTime"], found["started"]) == (within, 1, 3)


@pytest.mark.parametrize(("consolidate", "hours", "evictions"), [(False, 8.53, 0), (True, 5.55, 1)])
def test_a_replay_with_pools_bills_from_purchase_until_ten_idle_minutes(
    consolidate, hours, evictions, tmp_path
):
    rows = [f"p{n},0,0,1,1000,0,{3600 * (1, 4)[n % 2]}" for n in range(4)]
    (trace := tmp_path / "pods.csv").write_text("\n".join([TRACE, *rows]))
    settings = {"pools": [specs.pool("t4")], "consolidate": consolidate}
    (config := tmp_path / "config.yaml").write_text(json.dumps(settings))
    found = simulate(trace, "--replay", "--config", config, "--node-start", 360)["replay"]
    assert (found["nodeHours"], found["evictions"]) == (hours, evictions)
    assert (found["waitSeconds"]["max"], found["peakNodes"]) == (370, 2)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({"machine": "4xt5"}, "the machine '4xt5' is not known; use one of"),
        ({"maxNodes": "ten"}, "maxNodes"),
        ({"nodeSelector": {}}, "its nodeSelector is empty"),
        ({"machine": {"count": 1, "labels": {"pool": "b"}}}, "make them agree"),
        ({"maxnodes": 1}, "unknown field"),
    ],
)
def test_a_bad_pool_is_named_with_the_fix(written, words):
    result = run("dump-config", "--pools", json.dumps([specs.pool("a", **written)]))
    assert (result.exit_code, "pool 'a'" in result.stderr, words in result.stderr) == (
        2,
        True,
        True,
    )
