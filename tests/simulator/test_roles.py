"""Roles and segments, offline."""

import itertools
import json
import random
from collections import Counter

import pytest

from tests.running import as_stdin, run, simulate
from tests.simulator.test_sharing import codes, racks
from tests.testbed.specs import pod

INDEX, HOST = "apps.kubernetes.io/pod-index", "kubernetes.io/hostname"


def role(name, size, minimum=None, *, group_min=None, segments=None, first=0, **written):
    """The pods of one role of the group g."""
    terms = {"role-min": minimum, "group-min": group_min, "role-segments": segments}
    annotations = {f"gpuctl.io/{key}": str(v) for key, v in terms.items() if v is not None}
    labels = {"gpuctl.io/group": "g", "gpuctl.io/group-role": name}
    return [
        pod(f"{name}-{n}", labels=labels | {INDEX: str(n)}, annotations=annotations, **written)
        for n in range(first, first + size)
    ]


def nodes_of(report):
    return {each["name"]: each["node"] for each in report["pods"] if each["state"] == "placed"}


def placed_by_role(report):
    return Counter(name.rpartition("-")[0] for name in nodes_of(report))


def reason(report):
    return report["pods"][-1]["reason"]


@pytest.mark.parametrize(
    ("cards", "placed"),
    [(6, {}), (7, {"loader": 3, "trainer": 2}), (9, {"loader": 5, "trainer": 2})],
)
def test_a_group_starts_only_with_the_minimum_of_each_role(cards, placed):
    pods = *role("loader", 6, 2, group_min=5), *role("trainer", 2, 2, group_min=5, gpu=2)
    report = simulate(objects=[*racks(a=cards), *pods])
    assert placed_by_role(report) == placed
    assert placed or "it must have 2 of the role loader, 2 of the role trainer" in reason(report)


def test_a_role_that_is_named_is_waited_for_before_its_pods_exist():
    report = simulate(objects=[*racks(a=8), *role("loader", 6, "loader=2, trainer=2")])
    assert codes(report) == ["group"] * 6
    assert "0 of 2 members of the role trainer exist" in reason(report)


def test_a_member_that_has_succeeded_counts_for_its_own_role_alone():
    pods = [*role("a", 2, 2), *role("b", 2, 2)]
    pods[0]["status"] = {"phase": "Succeeded"}
    assert placed_by_role(simulate(objects=[*racks(a=3), *pods])) == {"a": 1, "b": 2}
    assert placed_by_role(simulate(objects=[*racks(a=3), *pods[:3]])) == {}


def test_nested_segments_take_the_tightest_domains():
    cluster = racks(a1=3, a2=1, b1=2, b2=2, c1=4, c2=4, d1=2, d2=3)
    found = nodes_of(simulate(objects=[*cluster, *role("w", 8, 8, segments=f"rack=4,{HOST}=2")]))
    assert [found[f"w-{n}"] for n in range(8)] == ["b1", "b1", "b2", "b2", "d1", "d1", "d2", "d2"]


def test_an_elastic_job_grows_by_whole_segments():
    report = simulate(objects=[*racks(a=3, b=3, c=1), *role("w", 7, 2, segments="rack=2")])
    assert sorted(nodes_of(report)) == ["w-0", "w-1", "w-2", "w-3"]
    assert codes(report)[4:] == ["group"] * 3
    assert "its segments start whole" in reason(report)


def test_a_segment_that_no_domain_holds_is_named():
    report = simulate(objects=[*racks(a=3, b=3, c=3), *role("w", 8, 8, segments="rack=4")])
    assert "no rack holds more than 3 pods of the segment 0-3 of the role w" in reason(report)


def test_each_job_numbers_its_own_segments():
    pods = [*role("w", 2, 4, segments="rack=2"), *role("w", 2, 4, segments="rack=2")]
    for number, each in enumerate(pods):
        each["metadata"]["name"] = f"w-{number}"
        each["metadata"]["labels"]["batch.kubernetes.io/job-name"] = f"job{number // 2}"
    assert codes(simulate(objects=[*racks(a=2, b=2), *pods])) == ["placed"] * 4


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"segments": "rack=4,host=3"}, "3 does not divide 4; begin with the largest"),
        ({"segments": "host=2,rack=4"}, "4 does not divide 2"),
        ({"segments": "a=8,b=4,c=2,d=1"}, "at most 3 levels"),
        ({"segments": "rack"}, 'as in "rack=16,host=2"'),
        ({"segments": "rack=4,rack=2"}, "name each once"),
        ({"segments": "rack=0"}, "how many pods a segment has"),
        ({"segments": "my rack=2"}, "the key of one node label"),
        ({"segments": "rack=4", "minimum": 6}, 'segments of 4; write "4" or "8"'),
        ({"segments": "rack=4", "group_min": 6}, 'segments of 4; write "4" or "8"'),
        ({"minimum": "two"}, "gpuctl.io/role-min is 'two'; write how many"),
        ({"minimum": 5000}, "past the limit of 4,096"),
    ],
)
def test_a_mistake_gets_its_cause_and_the_fix(terms, words):
    report = simulate(objects=[*racks(a=8), *role("w", 8, **terms)])
    assert not nodes_of(report) and words in reason(report)


@pytest.mark.parametrize(
    ("without", "words"),
    [
        (INDEX, "this pod has none; use a Job with completionMode: Indexed"),
        ("gpuctl.io/group-role", "needs a role; add the label gpuctl.io/group-role"),
        ("gpuctl.io/group", "needs a group; add the label gpuctl.io/group"),
    ],
)
def test_a_missing_label_is_named(without, words):
    (member,) = role("w", 1, 2, segments="rack=2")
    del member["metadata"]["labels"][without]
    report = simulate(objects=[*racks(a=8), member])
    assert codes(report) == ["invalid-request"] and words in reason(report)


def test_members_that_disagree_on_their_role_wait():
    report = simulate(objects=[*racks(a=8), *role("w", 2, 2), *role("w", 2, 4, first=2)])
    assert "disagree on gpuctl.io/role-min of the role w (2, 4)" in reason(report)


def test_explain_says_that_an_elastic_group_has_its_minimum():
    objects = as_stdin([*racks(a=3), *role("w", 4, 2, segments="rack=2")])
    said = json.loads(run("explain", "g", "--from", "-", "-o", "json", stdin=objects).stdout)
    assert (said["state"], said["members"]["placed"]) == ("placed", 2)


def is_valid(where, cards, roles, group_min):
    """`where` has the node of each (role, index) that is placed."""
    used = Counter()
    for (name, _), node in where.items():
        used[node] += roles[name][2]
    if any(used[node] > cards[node] for node in used) or len(where) < group_min:
        return False
    for name, (_, minimum, _, levels) in roles.items():
        own = {index: node for (each, index), node in where.items() if each == name}
        for (label, size), index in itertools.product(levels, own):
            fellows = [own.get(index // size * size + n) for n in range(size)]
            if None in fellows or len({n if label == HOST else n[0] for n in fellows}) > 1:
                return False
        if len(own) < minimum:
            return False
    return True


def can_start(cards, roles, group_min):
    """By trying every node, and none, for every pod."""
    members = [(name, index) for name, each in roles.items() for index in range(each[0])]

    def tries(where, left, free):
        if not left:
            return is_valid(where, cards, roles, group_min)
        size = roles[left[0][0]][2]
        return any(
            tries(where | {left[0]: node}, left[1:], free | {node: free[node] - size})
            for node in free
            if free[node] >= size
        ) or tries(where, left[1:], free)

    return tries({}, members, cards)


def small_case(seed):
    rng, roles = random.Random(seed), {}
    cards = {f"{rng.choice('ab')}{n}": rng.randint(1, 4) for n in range(rng.randint(2, 4))}
    cuts = [], [("rack", 2)], [("rack", 3)], [(HOST, 2)], [("rack", 4), (HOST, 2)]
    for name in "xyz":
        levels = rng.choice(cuts)
        step = levels[0][1] if levels else 1
        size = step * rng.randint(1, 2)
        if sum(each[0] for each in roles.values()) + size <= 8:
            roles[name] = size, step * rng.randint(0, size // step), rng.choice([1, 1, 2]), levels
    total, (_, _, _, levels) = sum(each[0] for each in roles.values()), roles["x"]
    step = levels[0][1] if levels else 1
    return cards, roles, step * rng.randint(1, total // step)


@pytest.mark.parametrize("seeds", [range(first, first + 50) for first in (0, 50)])
def test_it_starts_just_when_brute_force_finds_a_way(seeds):
    started = 0
    for seed in seeds:
        cards, roles, group_min = small_case(seed)
        pods = []
        for name, (size, minimum, gpus, levels) in roles.items():
            segments = ",".join(f"{label}={n}" for label, n in levels) or None
            pods += role(name, size, minimum, group_min=group_min, segments=segments, gpu=gpus)
        found = nodes_of(simulate(objects=[*racks(**cards), *pods]))
        where = {(name[0], int(name[2:])): node for name, node in found.items()}
        assert is_valid(where, cards, roles, group_min) if where else True, seed
        assert where or not can_start(cards, roles, group_min), seed
        started += bool(where)
    assert 10 < started < 45
