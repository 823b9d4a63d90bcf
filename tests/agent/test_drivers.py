"""The contract that the NVML adapter and the emulator both keep."""

import os

import pytest

from gpuctl.agent.gpu.base import CardEvent, CardLost, DriverError, InUse, Process, Sample
from gpuctl.agent.gpu.emulator import Workload
from gpuctl.core.model.inventory import MigSlice
from gpuctl.hardware.presets import PRESETS
from tests.agent.rigs import cgroup_tree


def opened(rig):
    driver = rig.driver()
    driver.cards()
    return driver


def make_slice(driver, uuid, place):
    instance_id = driver.create_instance(uuid, place)
    driver.create_compute_instance(uuid, instance_id)
    return instance_id


def comparable(card):
    profiles = set(card.mig.profiles) if card.mig else None
    identity = (card.uuid, card.index, card.model, card.numa_node)
    return identity, card.memory_mib, card.reserved_mib, card.enforcement, profiles


@pytest.mark.parametrize("preset", PRESETS)
def test_discovery_finds_the_machine(make_rig, preset):
    rig = make_rig(preset)
    driver = rig.driver()
    assert [comparable(c) for c in driver.cards()] == [comparable(c) for c in rig.machine.cards]
    assert driver.links(rig.uuids) == rig.machine.links


def test_a_lost_card_does_not_hide_the_others(make_rig):
    rig = make_rig("4xa100-pairs")
    driver = opened(rig)
    rig.set_lost(1, True)
    assert [card.index for card in driver.cards()] == [0, 2, 3]
    assert list(driver.report().silent) == [1]
    assert [row[3] for row in driver.links(rig.uuids)] == ["SYS", "SYS", "NV12", "X"]
    assert driver.links(rig.uuids)[0][1] == "SYS"
    with pytest.raises(CardLost):
        driver.sample(rig.uuids[1])
    with pytest.raises(CardLost):
        driver.sample("GPU-of-another-node")


def test_a_driver_that_was_down_is_opened_later(make_rig):
    rig = make_rig("1xt4")
    rig.set_down(True)
    driver = rig.driver()
    with pytest.raises(DriverError):
        driver.cards()
    rig.set_down(False)
    assert len(driver.cards()) == 1


def test_a_sample_lists_each_process_once(make_rig):
    rig = make_rig("1xt4")
    driver = opened(rig)
    rig.set_idle(0, 211)
    assert driver.sample(rig.uuids[0]) == Sample(211, 0, activity_known=True)
    rig.run(0, Workload(5000, os.getpid(), 30), Workload(700, 1, 5, graphics=True))
    rig.fail_remap(0)
    rig.ask_for_recovery(0, 4)
    processes = (
        Process(os.getpid(), 5000, 30, active=True),
        Process(1, 700, 5, compute=False, active=True),
    )
    assert driver.sample(rig.uuids[0]) == Sample(
        5911, 35, processes, remap_failed=True, recovery_action=4, activity_known=True
    )


def test_utilisation_is_unknown_in_mig_mode(make_rig):
    rig = make_rig("2xa100-mig")
    rig.set_idle(0, 37)
    rig.run(0, Workload(900, 1, 30))
    assert opened(rig).sample(rig.uuids[0]) == Sample(937, None, (Process(1, 900, None),))


def test_events_arrive_once_and_only_after_opening(make_rig):
    rig = make_rig("4xt4")
    rig.emit(0, 48)
    driver = opened(rig)
    rig.emit(2, 79)
    rig.emit(2, "double-bit-ecc")
    rig.set_lost(2, True)
    assert [driver.next_event(0) for _ in range(2)] == [
        CardEvent(rig.uuids[2], "xid", 79),
        CardEvent(rig.uuids[2], "double-bit-ecc"),
    ]
    rig.set_lost(2, False)
    assert driver.next_event(0) is None


def test_a_slice_is_made_in_two_steps_and_outlives_the_client(make_rig):
    rig = make_rig("2xa100-mig")
    driver, card, place = opened(rig), rig.uuids[1], MigSlice("3g.40gb", 4, 4)
    instance_id = driver.create_instance(card, place)
    assert [(each.place, each.compute) for each in driver.instances(card)] == [(place, ())]
    driver.create_compute_instance(card, instance_id)

    driver = opened(rig)
    [instance] = driver.instances(card)
    assert [(c.name, c.uuid[:4]) for c in instance.compute] == [("3g.40gb", "MIG-")]
    assert driver.instances(rig.uuids[0]) == []
    caps = [node for node in driver.device_nodes(card, instance) if "nvidia-caps" in node.path]
    assert len({node.path for node in caps}) == 2

    with pytest.raises(InUse):
        driver.destroy_instance(card, instance_id)
    rig.run(1, Workload(100, 1, slice_start=4))
    with pytest.raises(InUse):
        driver.destroy_compute_instances(card, instance_id)
    rig.run(1)
    driver.destroy_compute_instances(card, instance_id)
    driver.destroy_instance(card, instance_id)
    assert driver.instances(card) == []


@pytest.mark.parametrize(
    "place",
    [
        pytest.param(MigSlice("2g.20gb", 0, 2), id="overlaps"),
        pytest.param(MigSlice("1g.10gb", 5, 1), id="inside another"),
        pytest.param(MigSlice("1g.10gb+me", 2, 1), id="more than max"),
        pytest.param(MigSlice("1g.10gb", 7, 1), id="illegal start"),
        pytest.param(MigSlice("1g.10gb", 2, 2), id="wrong size"),
        pytest.param(MigSlice("1g.5gb", 2, 1), id="another model's profile"),
    ],
)
def test_an_impossible_slice_is_refused(make_rig, place):
    rig = make_rig("2xa100-mig")
    driver, card = opened(rig), rig.uuids[0]
    make_slice(driver, card, MigSlice("1g.10gb+me", 1, 1))
    make_slice(driver, card, MigSlice("2g.20gb", 4, 2))
    with pytest.raises(DriverError):
        driver.create_instance(card, place)
    assert len(driver.instances(card)) == 2


@pytest.mark.parametrize("preset", ["2xa30-mig", "2xa100-mig", "8xh100-mig"])
def test_every_published_placement_can_be_made(make_rig, preset):
    rig = make_rig(preset)
    driver = rig.driver()
    card = driver.cards()[0]
    for profile in card.mig.profiles:
        for start in profile.starts:
            place = MigSlice(profile.name, start, profile.size)
            instance_id = make_slice(driver, card.uuid, place)
            [made] = driver.instances(card.uuid)
            assert (made.place, made.compute[0].name) == (place, profile.name)
            driver.destroy_compute_instances(card.uuid, instance_id)
            driver.destroy_instance(card.uuid, instance_id)


def test_memory_limits_read_back_where_the_driver_has_them(make_rig, tmp_path):
    rig, root = make_rig("4xt4"), cgroup_tree(tmp_path)
    (inner := root / "container/inner").mkdir(parents=True)
    driver, card, container = opened(rig), rig.uuids[0], inner.parent
    with pytest.raises(DriverError):
        driver.probe_memory_limits(card, root)
    rig.offer_limits()
    driver.probe_memory_limits(card, root)
    assert driver.memory_limit_mib(card, container) is None
    driver.set_memory_limit(card, container, 5000)
    assert [driver.memory_limit_mib(card, each) for each in (root, container, inner)] == [
        None,
        5000,
        5000,
    ]
    assert driver.memory_limit_mib(rig.uuids[1], container) is None
    driver.set_memory_limit(card, container, None)
    assert driver.memory_limit_mib(card, container) is None
    with pytest.raises(DriverError):
        driver.set_memory_limit(card, root / "gone", 5000)


def test_compute_mode_decides_how_a_card_is_offered(make_rig):
    """An MPS daemon that crashes leaves its card in exclusive mode."""
    rig = make_rig("4xt4")
    rig.set_compute_mode(1, "exclusive")
    rig.set_compute_mode(2, "prohibited")
    driver = rig.driver()
    assert [(card.healthy, card.whole_only) for card in driver.cards()] == [
        (True, False),
        (True, True),
        (False, False),
        (True, False),
    ]
    assert list(driver.report().restricted) == rig.uuids[1:3]


def test_a_closed_driver_answers_nothing_until_it_is_opened_again(make_rig):
    rig = make_rig("1xt4")
    driver = opened(rig)
    for _ in range(2):
        driver.close(0)
    for call in (lambda: driver.sample(rig.uuids[0]), lambda: driver.next_event(0)):
        with pytest.raises(DriverError, match="not open"):
            call()
    driver.cards()
    rig.emit(0, 48)
    assert driver.next_event(0) == CardEvent(rig.uuids[0], "xid", 48)
