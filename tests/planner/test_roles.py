"""A plan buys nodes for whole roles and whole segments."""

from tests.fleets import machine
from tests.running import plan
from tests.simulator.test_roles import HOST, role


def nodes_by_pod(report):
    return {each["name"]: each["node"] for each in report["pods"] if each["node"]}


def test_each_segment_gets_a_node_that_holds_all_of_it():
    fleet = [*machine("a", "small"), *machine("b", "small"), *machine("c", "medium")]
    found = nodes_by_pod(plan(objects=[*fleet, *role("w", 6, 2, segments=f"{HOST}=2")]))
    assert len(found) == 6
    assert all(found[f"w-{n}"] == found[f"w-{n + 1}"] for n in (0, 2, 4))


def test_nothing_is_bought_for_one_role_if_another_fits_no_node():
    pods = *role("loader", 6, 2, group_min=4), *role("trainer", 2, 2, group_min=4, gpu=8)
    report = plan(objects=[*machine("a", "medium"), *pods])
    assert (nodes_by_pod(report), report["plan"]["add"]) == ({}, [])
