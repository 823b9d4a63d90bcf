"""A program that uses what docs/library.rst shows keeps working."""

import inspect

import pytest

import gpuctl
from gpuctl.core.model.refusal import Code
from tests.making import node, request
from tests.running import ROOT

MEMBERS = {
    "Booking": "uid namespace name node grants host priority unsettled key of",
    "InputError": "",
    "Ledger": "book booking bookings books fork node nodes release remove_node set_node table",
    "Offer": "ask free_compute free_cpu_milli free_host_memory_bytes free_memory_mib free_percent "
    "memory_mib rows shape tenants usable wanted_compute wanted_levels wanted_memory_mib",
    "Placement": "node grants",
    "Policy": "card_costs epoch foresee node_costs observe packs prepare prices",
    "Refused": "nearest node_counts",
    "Request": "uid namespace name shape constraints priority policy key",
}
PARAMETERS = {
    "describe": "refused",
    "load": "paths",
    "make_policy": "name",
    "place": "ledger request candidates policy",
    "read_request": "pod",
    "register_policy": "policy",
    "Booking.of": "request placement",
    "Ledger": "nodes",
    "Ledger.book": "self booking",
    "Ledger.booking": "self uid",
    "Ledger.books": "self name",
    "Ledger.fork": "self names",
    "Ledger.node": "self name",
    "Ledger.release": "self uid",
    "Ledger.remove_node": "self name",
    "Ledger.set_node": "self node",
    "Policy.card_costs": "self offer",
    "Policy.foresee": "self requests",
    "Policy.node_costs": "self offer",
    "Policy.observe": "self ledger request",
    "Policy.prices": "self offer",
}
LABELS = (
    "no-nodes gated no-gpu node-selector taint too-few-cards model card-excluded mig-only "
    "mig-profile hard-limit too-large no-nvlink cordoned node-not-ready unsettled unhealthy "
    "no-free-card gpu-slots gpu-memory gpu-compute mig-full mig-fragmented nvlink-busy containers "
    "pod-limit other-resource host-memory host-cpu fits search-limit"
)


def test_the_names_stay_and_are_documented():
    assert set(gpuctl.__all__) >= {name.split(".")[0] for name in MEMBERS | PARAMETERS}
    page = (ROOT / "docs/library.rst").read_text()
    for name in gpuctl.__all__:
        members = MEMBERS.get(name, "").split()
        assert [each for each in members if not hasattr(getattr(gpuctl, name), each)] == []
        assert [each for each in (name, *members) if f"``{each}" not in page] == []


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_keep_their_names_and_order_and_new_ones_are_optional(name):
    released, found = PARAMETERS[name].split(), gpuctl
    for part in name.split("."):
        found = getattr(found, part)
    parameters = list(inspect.signature(found).parameters.values())
    assert [each.name for each in parameters[: len(released)]] == released
    assert all(each.default is not each.empty for each in parameters[len(released) :])


def test_refusal_codes_keep_the_labels_that_reports_and_metrics_show():
    assert {code.label for code in Code} >= set(LABELS.split())


def test_without_a_policy_place_uses_the_default_one_and_lets_it_learn():
    def run(policy):
        ledger = gpuctl.Ledger(node(f"n{n}", 16000, 16000, cpu_milli=8000) for n in range(12))
        for number in range(60):
            wanted = request(name=f"p{number}", compute=(30, 45, 70)[number % 3], cpu="1500m")
            if policy:
                policy.observe(ledger, wanted)
            outcome = gpuctl.place(ledger, wanted, None, policy)
            if isinstance(outcome, gpuctl.Placement):
                ledger.book(gpuctl.Booking.of(wanted, outcome))
        return list(ledger.bookings())

    assert run(None) == run(gpuctl.make_policy()) != run(gpuctl.make_policy("binpack"))
