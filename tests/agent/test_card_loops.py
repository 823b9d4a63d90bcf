"""`Cards`' three loops (survey, sample and events) on the virtual clock, over both drivers."""

import asyncio
import contextlib
import json
import shutil

import pynvml
import pytest

from gpuctl.agent.devices.uvm import load_uvm
from gpuctl.agent.gpu.base import InUse
from gpuctl.agent.gpu.cards import RESTING, Cards
from gpuctl.config.agent import AgentSettings
from gpuctl.config.driver import DriverSettings
from gpuctl.errors import RunError
from tests.agent.rigs import InlineWorkers, NvmlRig, cgroup_tree
from tests.running import ROOT
from tests.testbed import hosts
from tests.virtual_time import on_virtual_time, running

SURVEY_S = 31


def new_cards(rig, driver=None, **settings):
    settings = {"cgroup_root": str(rig.directory / "cgroup")} | settings
    state = str(rig.directory / "state")
    return Cards(
        DriverSettings(state_dir=state, **settings), driver or rig.driver(), InlineWorkers()
    )


@contextlib.asynccontextmanager
async def agent(rig, driver=None, **settings):
    cards = new_cards(rig, driver, **settings)
    await cards.open()
    async with running(cards.run()):
        await asyncio.sleep(0.1)
        yield cards


def faults(cards):
    return [cards.fault(uuid) for uuid in cards.known]


@on_virtual_time
async def test_the_hard_limit_switches_on_with_a_driver_that_has_it(make_rig):
    rig = make_rig("4xt4")
    cgroup_tree(rig.directory)
    async with agent(rig) as cards:
        assert {card.enforcement for card in cards.known.values()} == {"watchdog"}
        rig.offer_limits()
        await asyncio.sleep(SURVEY_S)
        assert {card.enforcement for card in cards.known.values()} == {"cgroup"}


@on_virtual_time
async def test_links_follow_the_driver_at_each_survey_and_start(make_rig):
    rig = make_rig("8xh100")
    rig.set_fabric(False)
    async with agent(rig) as cards:
        assert not cards.links[0][7].startswith("NV")
        rig.set_fabric(True)
        await asyncio.sleep(SURVEY_S)
        assert cards.links[0][7] == "NV18"
    rig.set_fabric(False)
    async with agent(rig) as cards:
        assert not cards.links[0][7].startswith("NV")


@on_virtual_time
async def test_a_card_stays_out_while_the_driver_asks_for_a_reset(make_rig):
    rig = make_rig("1xt4")
    rig.ask_for_recovery(0, 1)  # while no agent ran
    async with agent(rig) as cards:
        await asyncio.sleep(100)
        assert faults(cards) == ["the driver asks for a reset of the card"]
        rig.ask_for_recovery(0, 0)
        await asyncio.sleep(2)
        assert faults(cards) == [""]


@on_virtual_time
async def test_events_reach_health_and_listeners_beside_a_lost_card(make_rig):
    rig, heard = make_rig("4xt4"), []
    async with agent(rig) as cards:
        cards.event_listeners.append(heard.append)
        rig.set_lost(0, True)
        await asyncio.sleep(5)
        rig.emit(1, 110)
        rig.emit(2, 94)
        await asyncio.sleep(1)
        assert [event.xid for event in heard] == [110, 94]
        assert [bool(fault) for fault in faults(cards)] == [True, True, True, False]
        rig.set_lost(0, False)
        await asyncio.sleep(63)
        assert faults(cards) == ["", "Xid 110: security fault", "", ""]


@on_virtual_time
async def test_a_disk_that_cannot_be_written_does_not_end_the_agent(make_rig):
    rig = make_rig("4xt4")
    (blocker := rig.directory / "state").mkdir()
    for name in (".cards.json.draft", ".faults.json.draft"):
        (blocker / name).mkdir()
    async with agent(rig) as cards:
        rig.fail_remap(0)
        await asyncio.sleep(3)
        assert faults(cards) == ["memory could not be remapped", "", "", ""]
        shutil.rmtree(blocker)
        await asyncio.sleep(SURVEY_S)
    assert faults(new_cards(rig)) == ["memory could not be remapped", "", "", ""]


@on_virtual_time
async def test_an_unexpected_exception_counts_against_the_card(make_rig):
    rig = make_rig("1xt4")
    driver = rig.driver()
    driver.sample = lambda uuid: [][0]
    async with agent(rig, driver) as cards:
        assert "IndexError" in faults(cards)[0]


@on_virtual_time
async def test_a_rest_lets_go_of_the_driver_and_ends_with_the_cards_as_they_now_are(tmp_path):
    rig = NvmlRig(tmp_path, "2xa100-mig")
    rig.poke(0, "mig", 0)
    async with agent(rig) as cards:
        first = cards.known[rig.uuids[0]]
        assert (await cards.device_nodes(first, None))[0].path == "/dev/nvidia1"
        for _ in range(2):
            await cards.rest(True)
        rig.set_down(True)  # the module is unloaded
        await asyncio.sleep(600)
        assert rig.ints(0, "clients")[0] == 0
        assert (faults(cards), cards.samples) == ([RESTING] * 2, {})

        rig.set_down(False)
        rig.poke(0, "mig", 1)
        rig.poke(0, "minor", 5)
        await cards.rest(False)
        assert faults(cards) == ["", ""] and cards.known[first.uuid].mig
        assert (await cards.device_nodes(first, None))[0].path == "/dev/nvidia5"
        rig.emit(1, 79)
        await asyncio.sleep(3)
        assert len(cards.samples) == 2 and "Xid 79" in faults(cards)[1]


@on_virtual_time
async def test_a_rest_that_a_hung_call_prevents_is_not_announced(make_rig):
    rig = make_rig("1xt4")
    driver = rig.driver()

    def hung(wait_s):
        raise InUse("a call hangs")

    driver.close = hung
    async with agent(rig, driver) as cards:
        with pytest.raises(InUse):
            await cards.rest(True)
        assert not cards.resting
        await cards.rest(False)
        await asyncio.sleep(3)
        assert (faults(cards), len(cards.samples)) == ([""], 1)


@pytest.mark.parametrize(
    ("code", "fatal"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "is missing"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "differ in version"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, None),
    ],
)
@on_virtual_time
async def test_only_a_library_that_stays_unusable_calls_for_a_restart(tmp_path, code, fatal):
    rig = NvmlRig(tmp_path, "1xt4")
    await new_cards(rig).open()
    rig.poke(0, "init_code", code)
    async with agent(rig) as cards:
        await asyncio.sleep(55)
        assert faults(cards)[0] and cards.fatal_problem() is None
        await asyncio.sleep(10)
        assert fatal in cards.fatal_problem() if fatal else cards.fatal_problem() is None
        rig.poke(0, "init_code", 0)
        await asyncio.sleep(70)
        assert (faults(cards), cards.fatal_problem()) == ([""], None)


@on_virtual_time
async def test_a_first_start_without_a_driver_ends(make_rig):
    rig = make_rig("1xt4")
    rig.set_down(True)
    with pytest.raises(RunError):
        await new_cards(rig).open()


@on_virtual_time
async def test_the_size_setting_is_only_for_a_card_that_reports_none(tmp_path):
    rig = NvmlRig(tmp_path, "4xt4")
    rig.poke(0, "total_mib", 0)
    async with agent(rig, unified_memory_mib=100_000) as cards:
        assert [card.memory_mib for card in cards.known.values()][:2] == [100_000, 14972]


@on_virtual_time
async def test_the_released_cards_file_opens_and_keeps_its_field_names(tmp_path):
    rig, frozen = NvmlRig(tmp_path, "2xa100-mig"), ROOT / "tests/formats/cards-1.json"
    released = json.loads(frozen.read_text())
    (tmp_path / "state").mkdir()
    shutil.copy(frozen, tmp_path / "state/cards.json")
    cards = new_cards(rig, emulate=released["emulated"])
    assert list(cards.known) == [card["uuid"] for card in released["cards"]]
    (tmp_path / "state/cards.json").unlink()
    await new_cards(rig).open()
    written = json.loads((tmp_path / "state/cards.json").read_text())
    assert written.keys() >= released.keys()
    assert written["cards"][0].keys() >= released["cards"][0].keys()


@on_virtual_time
async def test_no_card_is_offered_while_cuda_could_not_start(tmp_path):
    rig = NvmlRig(tmp_path, "1xt4")
    rig.set_uvm(None)

    async def uvm_major():
        nodes = await cards.device_nodes(cards.known[rig.uuids[0]], None)
        return next(node.major for node in nodes if node.path == "/dev/nvidia-uvm")

    async with agent(rig) as cards:
        assert "nvidia-uvm is not loaded" in faults(cards)[0]
        with pytest.raises(RunError, match="modprobe nvidia-uvm"):
            await uvm_major()
        for major in (509, 511):
            rig.set_uvm(major)
            await asyncio.sleep(SURVEY_S)
            assert (faults(cards), await uvm_major()) == ([""], major)


@pytest.mark.parametrize("root", ["", hosts.OPERATOR_DRIVER])
@on_virtual_time
async def test_the_agent_loads_the_module_where_the_driver_is(tmp_path, monkeypatch, root):
    rig, host = NvmlRig(tmp_path, "1xt4"), tmp_path / "host"
    rig.set_uvm(None)
    hosts.driver(host, root + hosts.LIBRARIES, "anywhere")
    hosts.write(host, f"{root}/sbin/modprobe")
    script = f'#!/bin/sh\necho "$@" >{tmp_path}/ran; echo 509 nvidia-uvm >>{tmp_path}/proc/devices'
    hosts.write(tmp_path, "bin/chroot", script, 0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    driver = rig.driver(load_uvm=lambda: load_uvm(AgentSettings(host_root=str(host))))
    async with agent(rig, driver) as cards:
        assert faults(cards) == [""]
    assert (tmp_path / "ran").read_text() == f"{host}{root} /sbin/modprobe nvidia-uvm\n"
