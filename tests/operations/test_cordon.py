"""A node's cordon and a card's are two marks."""

from gpuctl.kube import paths
from gpuctl.objects.gpunodes import read_gpunode
from gpuctl.objects.meta import Loose, typed
from gpuctl.operations.cordon import cordon, uncordon
from tests.operations.fleet import Fleet
from tests.testbed import specs
from tests.virtual_time import on_virtual_time


def three_cards():
    fleet = Fleet()
    fleet.add_node("n", cards=specs.devices("n", 3))
    return fleet


def out(fleet):
    """By index, the reason of each card that is out."""
    cards = read_gpunode(typed(fleet.objects[paths.gpunodes("n")], Loose, "")).cards
    return {card.index: card.fault for card in cards if card.disabled}


@on_virtual_time
async def test_a_bad_card_and_its_reason_outlast_the_nodes_maintenance():
    fleet = three_cards()
    await cordon(fleet, "n", ["1"], "RMA 1234", fleet.said.append)
    await cordon(fleet, "n", [], "driver upgrade", fleet.said.append)
    assert out(fleet) == {0: "driver upgrade", 1: "RMA 1234", 2: "driver upgrade"}
    assert len(fleet.objects[paths.gpunodes("n")]["spec"]["disabledDevices"]) == 3
    await uncordon(fleet, "n", [], fleet.said.append)
    assert out(fleet) == {1: "RMA 1234"}
    assert fleet.said[-3:] == [
        "n GPU 0 uncordoned",
        "n GPU 1 stays out: it has a cordon of its own (RMA 1234); to lift that, run "
        "`gpuctl uncordon n --gpu 1`",
        "n GPU 2 uncordoned",
    ]


@on_virtual_time
async def test_a_cards_mark_can_be_set_and_lifted_under_the_nodes():
    fleet = three_cards()
    await cordon(fleet, "n", ["0"], "", fleet.said.append)
    await cordon(fleet, "n", [], "", fleet.said.append)
    await cordon(fleet, "n", ["2"], "found loose", fleet.said.append)
    await uncordon(fleet, "n", ["0"], fleet.said.append)
    assert len(out(fleet)) == 3 and "the whole node is cordoned" in fleet.said[-1]
    await uncordon(fleet, "n", [], fleet.said.append)
    assert out(fleet) == {2: "found loose"}


@on_virtual_time
async def test_a_card_that_is_fitted_during_maintenance_is_out_until_it_ends():
    fleet = three_cards()
    await cordon(fleet, "n", ["1"], "RMA", fleet.said.append)
    await cordon(fleet, "n", [], "repair", fleet.said.append)
    cards = specs.devices("n", 3)
    cards[1]["uuid"] = "GPU-new"
    fleet.change(paths.gpunodes("n"), {"status": {"devices": cards}})
    assert out(fleet)[1] == "repair"
    await uncordon(fleet, "n", [], fleet.said.append)
    assert out(fleet) == {}
    await uncordon(fleet, "n", ["GPU-n-1"], fleet.said.append)
    assert fleet.objects[paths.gpunodes("n")]["spec"] == {"disabledDevices": []}
