"""Hiding the cards from containers that ask for none."""

import copy

import pytest

from gpuctl.errors import InputError
from gpuctl.objects.visibility import hide
from tests.objects.sight import CASES, DEVICES, sighted

VOID = {"name": DEVICES, "value": "void"}


def changed(pod, earlier=None, offered=None):
    before = copy.deepcopy(pod["spec"])
    hide(pod, earlier, offered)
    kinds = ("initContainers", "containers", "ephemeralContainers")
    edited = [c for kind in kinds for c in pod["spec"].get(kind, ()) if c not in before[kind]]
    assert all(each["env"][-1] == VOID for each in edited)
    return tuple(each["name"] for each in edited)


@pytest.mark.parametrize("case", [name for name, c in CASES.items() if c.hidden or not c.refused])
def test_just_the_containers_with_no_gpu_are_changed_and_only_once(case):
    pod = sighted(case)
    assert (changed(pod), changed(pod)) == (CASES[case].hidden, ())


@pytest.mark.parametrize(
    "case", ["the variable", "the variable, by reference", "an init container"]
)
def test_a_container_that_names_cards_is_refused(case):
    with pytest.raises(InputError, match=r"asks for no GPU; remove it, or add gpuctl\.io/gpu: 1"):
        hide(sighted(case), None, None)


def test_a_resource_that_the_named_node_lacks_is_no_gpu():
    assert changed(sighted("a renamed resource"), offered={"nvidia.com/a100"}) == ()
    assert changed(sighted("a renamed resource"), offered={"gpuctl.io/gpu"}) == ("main",)
    with pytest.raises(InputError):
        hide(sighted("KAI's fraction"), None, {"gpuctl.io/gpu"})


def test_only_the_new_ephemeral_container_is_changed():
    earlier = sighted("the variable")
    earlier["spec"]["ephemeralContainers"] = [{"name": "first"}]
    pod = copy.deepcopy(earlier)
    pod["spec"]["ephemeralContainers"].append({"name": "second"})
    assert changed(pod, earlier) == ("second",)
