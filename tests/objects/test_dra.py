"""Claims on NVIDIA's DRA driver get the cards that kube-scheduler would give them."""

import subprocess
import sys

import pytest

from tests.inputs.written import GPU, made, outcomes, pod, warnings
from tests.objects.dra import (
    A40,
    ATTRIBUTE,
    CAPACITY,
    DRIVER,
    L4,
    card,
    claim,
    claiming,
    running,
    served,
    waiting,
)
from tests.running import EXAMPLE, simulate

MIXED = served(card(0), card(1, A40))
TAINT = {"key": "example.com/repair", "value": "ecc", "effect": "NoSchedule"}


def several(number, **request):
    return [each for n in range(number) for each in waiting(f"p{n}", **request)]


def placed(*objects):
    return simulate(objects=objects)["summary"]["placed"]


def rule(selector, **taint):
    spec = {"deviceSelector": selector, "taint": TAINT | taint}
    return made("resource.k8s.io/v1alpha3", "DeviceTaintRule", "rule", spec)


@pytest.mark.parametrize(
    ("request_", "outcome"),
    [
        ({"count": 2}, [L4, A40]),
        ({"count": 3}, "too-few-cards"),
        ({"count": 33}, "invalid-request"),
        ({"allocationMode": "All"}, [L4, A40]),
        ({"takes": {"memory": "30Gi"}}, [A40]),
        ({"takes": {"shares": "1"}}, "card-excluded"),
    ],
)
def test_a_request_gets_whole_cards(request_, outcome):
    assert outcomes(*MIXED, *waiting("p", **request_)) == {"p": outcome}


@pytest.mark.parametrize(
    "expression",
    [
        f"{ATTRIBUTE}.productName.lowerAscii().matches('^.*a40.*$')",
        f"{ATTRIBUTE}.productName.matches('[[:alpha:]]40')",
        f"{CAPACITY}.memory.compareTo(quantity('30Gi')) > 0",
        f"{CAPACITY}.memory.sub(quantity('44Gi')).sign() == 1",
        f"{CAPACITY}['memory'] == quantity('{A40}Mi') // it's the A40",
        f"!({ATTRIBUTE}.type == 'gpu') || {ATTRIBUTE}.index in [1, 5]",
        f"{ATTRIBUTE}.index % 2 == 1 ? true : false",
        f"['A40', 'H100'].exists(m, {ATTRIBUTE}.productName.contains(m))",
        f"cel.bind(g, {ATTRIBUTE}, cel.bind(n, g.index, n > 0 && [1].all(i, i == g.index)))",
        f"{ATTRIBUTE}['in' + 'dex'] == 1",
        f"!has(device.attributes['other.io'].x) && 'uuid' in {ATTRIBUTE} && {ATTRIBUTE}.index == 1",
        f"({ATTRIBUTE}.absent || true) && {ATTRIBUTE}.index == 1",
        f"{ATTRIBUTE}.driverVersion.isGreaterThan(semver('570.9.0')) && {ATTRIBUTE}.index == 1",
        f"semver('1.0.0-rc.10').compareTo(semver('1.0.0-rc.9')) == {ATTRIBUTE}.index",
        f"!device.allowMultipleAllocations && {ATTRIBUTE}.index == 1",
    ],
)
def test_a_selector_picks_the_a40(expression):
    assert outcomes(*MIXED, *waiting("p", expression)) == {"p": [A40]}


def test_a_pattern_that_would_backtrack_for_ever_is_answered():
    pattern = f"{ATTRIBUTE}.uuid.matches('^(GPU-)?([0-9a-f]+-?)*-mig$')"
    assert outcomes(*MIXED, *waiting("p", pattern)) == {"p": "card-excluded"}


TEN = "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]"


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        (f"{ATTRIBUTE}.absent == 1", "fails on the device gpu-0: no such member"),
        (f"{ATTRIBUTE}.uuid.matches('(?<=a)b')", "is not an RE2 pattern"),
        (f"{ATTRIBUTE}.index.matches('0')", "fails on the device"),
        ("__import__('os').getpid() > 0", "undeclared reference"),
        (f"{ATTRIBUTE}.index", "is not a condition"),
        ("device.driver ==", "cannot parse"),
        ("'" + "\\\\" * 200, "string with no end"),
        (f"{TEN}.all(a, " * 9 + "true" + ")" * 9, "takes too long"),
        ("cel.bind(s, 'ab', " + "cel.bind(s, s + s, " * 40 + "true" + ")" * 41, "takes too long"),
        ("!" * 5000 + "true", "fails on the device"),
    ],
    ids=range(10),
)
def test_a_selector_that_cannot_be_judged_stops_only_its_pod(expression, said, capfd):
    first, second = simulate(objects=[*MIXED, *waiting("odd", expression), *waiting("p")])["pods"]
    assert (first["code"], second["state"]) == ("unsupported-request", "placed")
    assert said in first["reason"]
    assert capfd.readouterr().err == ""


def test_cel_is_loaded_only_for_a_selector():
    program = f"import gpuctl, sys; gpuctl.load({str(EXAMPLE)!r}); print('celpy' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\n"


def test_pods_that_share_a_claim_take_one_card():
    report = simulate(objects=[*MIXED, claim("c"), claiming("p", "c"), claiming("q", "c")])
    assert (report["summary"]["placed"], report["summary"]["emptyGpus"]) == (2, 1)


def test_a_claim_with_no_pod_is_named():
    assert "default/c: no pod in the input uses" in warnings(*MIXED, claim("c"))


@pytest.mark.parametrize(
    ("sharing", "takes", "fitting"),
    [
        (3, {}, 3),
        (15, {}, 15),
        (7, {"shares": "2"}, 3),
        (4, {"shares": "4"}, 1),
        (4, {"shares": "5"}, 0),
        (4, {"memory": "10Gi"}, 2),
        ("memory", {}, 1),
        ("memory", {"memory": "4Gi"}, 5),
        ("memory", {"memory": "24Gi"}, 0),
        ("unlimited", {}, 40),
    ],
)
def test_a_shared_card_takes_as_many_as_its_capacities_allow(sharing, takes, fitting):
    report = simulate(objects=[*served(card(0, sharing=sharing)), *several(40, takes=takes)])
    assert (report["summary"]["placed"], report["warnings"]) == (fitting, [])
    assert not any(each.get("unknown") for each in report["pods"])


def test_a_request_is_raised_to_what_the_policy_allows():
    device = card(0, sharing="memory")
    policy = {"default": "4Gi", "validValues": ["4Gi", "8Gi"]}
    device["capacity"]["memory"]["requestPolicy"] = policy
    asking = {"a": {}, "b": {"memory": "5Gi"}, "c": {"memory": "9Gi"}}
    pods = [each for name, takes in asking.items() for each in waiting(name, takes=takes)]
    assert outcomes(*served(device), *pods) == {"a": [4096], "b": [8192], "c": "card-excluded"}


def test_shares_that_percents_cannot_hold_are_named_as_unknown():
    objects = [*served(card(0, sharing=15)), *waiting("p", takes={"shares": "2"})]
    assert "device capacity" in str(simulate(objects=objects)["pods"][0]["unknown"])


def test_running_pods_and_unused_claims_keep_their_shares():
    host, held = served(card(0, sharing=4)), running("a", shares="2", memory="8Gi")
    for objects in (held, held[:1]):
        assert placed(*host, *objects, *several(4)) == 2
        assert placed(*host, *objects, *several(4, takes={"memory": "8Gi"})) == 1
    assert warnings(*host, *held, *running("b", shares="1", memory="0")) == ""
    assert placed(*host, *running("a"), *several(1)) == 0  # it had the card before it was shared


def test_each_node_shares_on_its_own_terms():
    hosts = [*served(card(0, sharing=3)), *served(card(1), name="whole")[:2]]
    assert placed(*hosts, *served(card(2, sharing=2), name="two")[:2], *several(9)) == 6


def test_a_limit_that_a_class_serves_takes_a_share():
    host = served(card(0, sharing=2), extendedResourceName=GPU)
    assert placed(*host, *(pod(name, {GPU: 1}) for name in "abc")) == 2


def test_the_driver_fails_mps_on_a_shared_card():
    written, own = waiting("p")
    opaque = {"driver": DRIVER, "parameters": {"sharing": {"strategy": "MPS"}}}
    written["spec"]["devices"]["config"] = [{"opaque": opaque}]
    assert outcomes(*served(card(0)), written, own) == {"p": [L4]}
    assert outcomes(*served(card(0, sharing=2)), written, own) == {"p": "no-gpu"}


def test_a_shared_slice_takes_several_pods():
    def cut(index):
        device = card(index, 9728, 2, name=f"gpu-0-mig-{index}")
        device["attributes"] |= {
            "type": {"string": "mig"},
            "profile": {"string": "1g.10gb"},
            "parentUUID": {"string": "GPU-0"},
        }
        return device

    held = [each for name in "ab" for each in running(name, "gpu-0-mig-1", shares="1")]
    report = simulate(objects=[*served(cut(0), cut(1)), *held, *several(4)])
    assert (report["summary"]["placed"], report["warnings"]) == (2, [])


@pytest.mark.parametrize(
    ("selector", "fitting"),
    [
        ({"driver": DRIVER, "pool": "n", "device": "gpu-0"}, 1),
        ({"device": "gpu-1"}, 1),
        ({"pool": "n"}, 0),
        ({}, 0),
        (None, 0),
        ({"pool": "other"}, 2),
        ({"driver": "net.example.com"}, 2),
        ({"deviceClassName": DRIVER}, 0),
        ({"selectors": [{"cel": {"expression": f"{ATTRIBUTE}.index == 0"}}]}, 1),
    ],
)
def test_a_rule_takes_the_cards_that_it_selects_out_of_service(selector, fitting):
    assert placed(*MIXED, rule(selector), *several(2)) == fitting


@pytest.mark.parametrize(("effect", "fitting"), [("NoExecute", 0), ("None", 2)])
def test_only_a_barring_effect_bars(effect, fitting):
    assert placed(*MIXED, rule({}, effect=effect), *several(2)) == fitting


@pytest.mark.parametrize(
    "host",
    [
        [*served(card(0), extendedResourceName=GPU), rule({})],
        served(card(0, taints=[TAINT]), extendedResourceName=GPU),
    ],
    ids=["rule", "slice"],
)
def test_a_tainted_card_serves_only_a_request_that_tolerates_it(host):
    pods = [
        pod("limit", {GPU: 1}),
        *waiting("plain"),
        *waiting("wrong", tolerations=[{"key": TAINT["key"], "value": "xid"}]),
        *waiting("repair", tolerations=[{"key": TAINT["key"], "operator": "Exists"}]),
    ]
    barred = dict.fromkeys(("limit", "plain", "wrong"), "card-excluded")
    assert outcomes(*host, *pods) == barred | {"repair": [L4]}


def test_a_pod_that_a_taint_will_evict_is_named():
    said = warnings(*MIXED, rule({}, effect="NoExecute"), *running("p"))
    assert "default/p: its device gpu-0 has the NoExecute taint" in said
