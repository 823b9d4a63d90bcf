"""What only a real GPU can settle. Run it as root on the host: ``pytest tests/gpu -k real_host``.

It needs no cluster, network or CUDA toolkit, and never changes a card's mode or settings. It takes
up to 4 GiB of one card for a minute. Each test also runs on stand-ins, so that its own logic is
known to work before it meets a GPU.
"""

import asyncio
import contextlib
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuctl.agent.enforcement import library_contract
from gpuctl.agent.enforcement.usage import Usage
from gpuctl.agent.enforcement.watchdog import LIBRARY_MARGIN_MIB
from gpuctl.agent.gpu import cgroups
from gpuctl.agent.gpu.base import DriverError
from gpuctl.hardware.matrix import parse_matrix
from tests import virtual_time
from tests.agent.tenancy import FakeCluster, tenant
from tests.gpu import doubles
from tests.gpu.hosts import Host, StandIn
from tests.testbed.waiting import eventually

NEEDED_MIB, SLACK_MIB, WAIT_S = 4096, 64, 20


@pytest.fixture(scope="module", params=["real_host", "stand_in"])
def host(request, tmp_path_factory):
    if request.param == "stand_in":
        host = StandIn(tmp_path_factory.mktemp("host"))
    elif reason := (host := Host()).why_no_gpu():
        pytest.skip(f"NOT RUN ON A REAL GPU: {reason}")
    before = host.smi_cards()
    yield host
    assert host.smi_cards() == before, "a card's mode has changed"


@pytest.fixture(scope="module")
def driver(host):
    with host.driver() as driver:
        driver.cards()
        yield driver


@pytest.fixture(scope="module")
def card(driver):
    """The card with the most room for a CUDA process."""

    def room_mib(card):
        sample = driver.sample(card.uuid)
        if card.mig or not card.healthy or (card.whole_only and sample.processes):
            return 0
        return card.memory_mib - sample.used_mib if card.memory_mib else NEEDED_MIB

    if room_mib(best := max(driver.cards(), key=room_mib)) < NEEDED_MIB:
        pytest.skip(f"no card outside MIG mode has {NEEDED_MIB} MiB free")
    return best


def processes(driver, card):
    return {each.pid: each for each in driver.sample(card.uuid).processes}


@pytest.fixture
def cuda(host, driver, card):
    """A CUDA process. Its `listed_pid` is what the driver calls it."""
    if not driver.sample(card.uuid).processes_known:
        pytest.skip(f"driver {driver.report().version} does not list processes")
    before = processes(driver, card)
    with host.cuda(card.uuid) as cuda:
        new = processes(driver, card).keys() - before.keys()
        if host.has_host_pids or cuda.pid in new:
            assert cuda.pid in new
            cuda.listed_pid = cuda.pid
        elif len(new) == 1:
            cuda.listed_pid = new.pop()
        else:
            pytest.skip("the driver hides this PID namespace's processes; use the host's")
        yield cuda
    eventually(lambda: cuda.listed_pid not in processes(driver, card), limit_s=WAIT_S)


def test_the_inventory_is_nvidia_smis(host, driver):
    cards, rows = driver.cards(), host.smi_cards()
    assert driver.report().silent == {}
    assert [(c.uuid, c.index, c.model, bool(c.mig)) for c in cards] == [
        (uuid, int(row["index"]), row["name"], row["mig.mode.current"] == "Enabled")
        for uuid, row in rows.items()
    ]
    for card, row in zip(cards, rows.values(), strict=True):
        assert driver.report().version == row["driver_version"]
        total_mib = card.memory_mib + card.reserved_mib
        if row["memory.total"] or not card.mig:  # it may deny a MIG card's figures
            assert total_mib == pytest.approx(int(row["memory.total"] or 0), abs=1)
        if row["memory.reserved"]:
            assert card.reserved_mib == pytest.approx(int(row["memory.reserved"]), abs=2)
        if row["compute_mode"] == "Exclusive_Process" and not card.mig:
            assert card.whole_only


def test_the_links_are_nvidia_smis(host, driver):
    if len(cards := [card for card in driver.cards() if not card.mig]) < 2:
        pytest.skip("links need two cards outside MIG mode")
    printed = parse_matrix(host.smi("topo", "-m")).links
    expected = tuple(tuple(printed[a.index][b.index] for b in cards) for a in cards)
    assert driver.links([card.uuid for card in cards]) == expected


def test_existing_slices_are_nvidia_smis(host, driver):
    if not (cards := [card for card in driver.cards() if card.mig and card.healthy]):
        pytest.skip("no card is in MIG mode, and these tests never change it")
    found = [c for card in cards for each in driver.instances(card.uuid) for c in each.compute]
    printed = re.findall(r"MIG +(\S+) +Device +\d+: \(UUID: (MIG-[^)]+)\)", host.smi("-L"))
    assert sorted((each.name, each.uuid) for each in found) == sorted(printed)


def test_every_card_answers_and_asks_for_no_recovery(driver):
    for card in driver.cards():
        sample = driver.sample(card.uuid)
        assert (sample.recovery_action or 0, sample.remap_failed) == (0, False)
        assert (sample.used_mib is None) == (card.memory_mib == 0)


def test_a_quiet_wait_for_events_ends_in_time(driver):
    event = driver.next_event(100)
    assert event is None or event.uuid in {card.uuid for card in driver.cards()}


def test_the_memory_of_a_process_is_measured(driver, card, cuda):
    before = processes(driver, card)[cuda.listed_pid]
    assert before.compute and before.memory_mib > 0  # its context
    assert cuda.ask("allocate 1024") == "ok"
    after = processes(driver, card)[cuda.listed_pid]
    assert after.memory_mib - before.memory_mib == pytest.approx(1024, abs=SLACK_MIB)


def test_the_utilisation_of_a_process_is_measured(driver, card, cuda):
    cuda.ask("spin")
    readings, deadline = [], time.monotonic() + WAIT_S
    while max(filter(None, readings), default=0) < 10 and time.monotonic() < deadline:
        time.sleep(0.25)  # the driver samples about six times a second
        readings.append(processes(driver, card)[cuda.listed_pid].utilization)
    if set(readings) == {None}:
        pytest.skip("this driver or card does not measure a process's utilisation")
    assert max(filter(None, readings), default=0) >= 10, readings


def test_a_process_is_seen_as_busy_at_light_load_too_and_then_as_idle(host, driver, card, cuda):
    def seems_idle():
        time.sleep(host.sample_s)
        sample = driver.sample(card.uuid)
        (own,) = [each for each in sample.processes if each.pid == cuda.listed_pid]
        return sample.activity_known and own.active is False

    if processes(driver, card)[cuda.listed_pid].active is None:
        pytest.skip("this driver or card does not log a process's use, so it is always busy")
    for load in ("spin", "trickle"):
        cuda.ask(load)
        eventually(lambda: not seems_idle(), limit_s=WAIT_S)
        # A pod is reported idle only after 30 such samples in a row.
        assert not all(seems_idle() for _ in range(5)), load
        cuda.ask("rest")
        eventually(lambda: all(seems_idle() for _ in range(5)), limit_s=3 * WAIT_S)


@pytest.mark.parametrize(("booked_mib", "evictions"), [(1024, 1), (NEEDED_MIB, 0)])
def test_the_watchdogs_verdict(driver, card, cuda, booked_mib, evictions):
    assert cuda.ask("allocate 1536") == "ok"
    usage = Usage({cuda.listed_pid: ("uid-job", "id-job")}.get)
    pod = tenant("job", uuid=card.uuid, memory_mib=booked_mib)

    async def watch():
        cluster = FakeCluster()
        for _ in range(4):
            usage.measure({card.uuid: driver.sample(card.uuid)}, [pod])
            measured = usage.added_to(pod, lambda _: "watchdog")
            assert measured.containers[0].devices[0].used_memory_mib > 1536
            await cluster.check([measured])
            await asyncio.sleep(10)
        return len(cluster.watchdog.verdicts)

    assert virtual_time.run(watch()) == evictions


def test_cuda_opens_no_device_node_that_a_container_would_lack(host, driver, card, cuda):
    opened = {str(each.readlink()) for each in Path(f"/proc/{cuda.pid}/fd").iterdir()}
    given = {node.path for node in driver.device_nodes(card.uuid, None)}
    assert "/dev/nvidia-uvm" in given
    # With several cards in sight it opens each, which it cannot in a container.
    needed = {path for path in opened if re.fullmatch(r"/dev/nvidia[a-z-]+", path)}
    assert needed <= given


@pytest.fixture
def limits(host, driver, card):
    """Skips unless the driver can limit a scratch cgroup."""
    version = driver.report().version
    if int(version.partition(".")[0]) < 615 or not card.memory_mib:
        with pytest.raises(DriverError):
            driver.probe_memory_limits(card.uuid, host.cgroup_root)
        pytest.skip(f"driver {version} has no memory limits for this card, and gpuctl claims none")
    if not (host.may_make_cgroups and (host.cgroup_root / "cgroup.controllers").exists()):
        pytest.skip("memory limits need root and a writable cgroup v2")
    try:
        driver.probe_memory_limits(card.uuid, host.cgroup_root)
    except DriverError as error:
        if error.fix:  # a known lack of this host. Anything else is gpuctl's mistake.
            pytest.skip(f"memory limits cannot be set here: {error}")
        raise
    with host.scratch_cgroup() as cgroup:
        if advice := cgroups.why_unaccounted(host.cgroup_root, cgroup):
            pytest.skip(f"memory limits cannot be set here: {advice}")


def test_the_drivers_memory_limit_holds(host, driver, card, limits):
    with host.scratch_cgroup() as cgroup:
        assert driver.memory_limit_mib(card.uuid, cgroup) is None
        driver.set_memory_limit(card.uuid, cgroup, 2048)
        try:
            assert driver.memory_limit_mib(card.uuid, cgroup) == 2048
            with host.cuda(card.uuid, cgroup) as cuda:
                assert cuda.ask("allocate 256") == "ok"
                assert cuda.ask("allocate 2048") == "out of memory"
                assert int(cuda.ask("total")) <= 2048
                driver.set_memory_limit(card.uuid, cgroup, None)
                assert cuda.ask("allocate 2048") == "ok"
        finally:
            driver.set_memory_limit(card.uuid, cgroup, None)


@pytest.mark.parametrize("passed_down", [True, False])
def test_a_limit_holds_in_a_child_cgroup_just_when_gpuctl_says_so(
    host, driver, card, limits, passed_down
):
    """crun runs a container in such a child, with or without the driver's controller."""
    with host.scratch_cgroup() as scope, host.scratch_cgroup(scope, passed_down) as own:
        try:
            driver.set_memory_limit(card.uuid, own, 2048)
        except DriverError:
            holds = False
        else:
            try:
                with host.cuda(card.uuid, own) as cuda:
                    holds = cuda.ask("allocate 2048") == "out of memory"
            finally:
                driver.set_memory_limit(card.uuid, own, None)
        assert holds == passed_down == (cgroups.why_unaccounted(host.cgroup_root, own) is None)


def test_a_limit_that_outlives_its_cgroup_can_be_seen_and_cleared(
    host, driver, card, limits, capsys
):
    """Whether one does is printed. On a driver that keeps it, a later cgroup may inherit it."""
    with host.scratch_cgroup() as cgroup:
        driver.set_memory_limit(card.uuid, cgroup, 2048)
    time.sleep(host.contest_s / 10)  # the kernel frees a removed cgroup a little later
    with contextlib.ExitStack() as stack:
        later = [stack.enter_context(host.scratch_cgroup()) for _ in range(64)]
        heirs = [each for each in later if driver.memory_limit_mib(card.uuid, each) is not None]
        for each in heirs:
            driver.set_memory_limit(card.uuid, each, None)
        assert [driver.memory_limit_mib(card.uuid, each) for each in later] == [None] * 64
    if not isinstance(host, StandIn):
        with capsys.disabled():
            print(f"\n{len(heirs)} of 64 new cgroups inherited a removed one's limit")


@pytest.fixture
def limited(host, card):
    """Starts a CUDA process under the limit library. Those with one cache are one container."""
    if not host.limit_library:
        pytest.skip("set TESTBED_LIMIT_LIBRARY to the path of HAMi-core's libvgpu.so")
    if doubles.REAL_LIMIT_LIBRARY:
        Path(library_contract.LOCK_FOLDER).mkdir(exist_ok=True)
    preload = dict.fromkeys(("LD_PRELOAD", "CUDA_REDIRECT"), host.limit_library)
    with contextlib.ExitStack() as stack:

        def start(cache, memory_mib, compute):
            limits = library_contract.variables(1, memory_mib, compute, str(cache))
            return stack.enter_context(host.cuda(card.uuid, variables=preload | limits))

        yield start


@pytest.mark.parametrize("count", [1, 4])
def test_the_library_holds_a_containers_processes_to_one_share(
    driver, card, limited, tmp_path, count
):
    before, cache, step_mib = processes(driver, card), tmp_path / library_contract.CACHE, 128
    started = [limited(cache, NEEDED_MIB, 0) for _ in range(count)]
    answers = [
        started[n % count].ask(f"allocate {step_mib}") for n in range(NEEDED_MIB // step_mib)
    ]
    assert (answers[0], answers[-1]) == ("ok", "out of memory")
    assert int(started[0].ask("total")) == NEEDED_MIB
    assert library_contract.stated_limits_mib(cache)[0] == NEEDED_MIB
    assert all(library_contract.is_counted(each.pid, cache) for each in started)
    peak_mib = sum(p.memory_mib for pid, p in processes(driver, card).items() if pid not in before)
    assert NEEDED_MIB - 4 * step_mib <= peak_mib
    # Each process has loaded a module, which the library does not count.
    assert peak_mib <= NEEDED_MIB + LIBRARY_MARGIN_MIB, "the watchdog evicts above that"


def test_two_containers_that_start_at_once_each_keep_their_own_limit(limited, tmp_path):
    """HAMi-core guesses which of the driver's processes is its own."""
    caches = [tmp_path / name for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        started = list(pool.map(lambda cache: limited(cache, 2048, 0), caches))
    for each in started:
        assert [each.ask("allocate 1024") for _ in range(2)] == ["ok", "out of memory"]


def test_the_librarys_compute_shares_are_recorded(host, limited, tmp_path, capsys):
    """Its throttle is known to be loose, so the shares are printed and not judged."""
    if isinstance(host, StandIn) and doubles.REAL_LIMIT_LIBRARY:
        pytest.skip("HAMi-core would wait for ever for the stand-in's utilisation to fall")
    rivals = {compute: limited(tmp_path / str(compute), 1024, compute) for compute in (30, 70)}
    for each in rivals.values():
        each.ask("multiply")
    time.sleep(host.contest_s)
    done = {compute: int(each.ask("products")) for compute, each in rivals.items()}
    assert all(done.values()), done
    if not isinstance(host, StandIn):
        with capsys.disabled():
            for compute, count in done.items():
                print(f"\n{compute} compute: {count} products, {count / sum(done.values()):.0%}")


def test_letting_go_closes_the_device_files(host):
    def held(driver):
        targets = [str(each.readlink()) for each in Path(f"/proc/{driver.pid}/fd").iterdir()]
        return [each for each in targets if "/dev/nvidia" in each]

    with host.driver() as driver:
        cards = driver.cards()
        driver.sample(cards[0].uuid)
        assert held(driver)
        driver.close(5)
        assert held(driver) == []
        assert driver.cards() == cards


def test_the_doctor_sees_the_same_cards(host, driver, tmp_path):
    """Its route is not judged here: that needs the node's container runtime."""
    folders = ["--host-root", tmp_path, "--state-dir", tmp_path, "--cgroup-root", host.cgroup_root]
    done = host.run(sys.executable, "-m", "gpuctl", "doctor", "-o", "json", *folders)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert [card["uuid"] for card in report["cards"]] == [card.uuid for card in driver.cards()]
    assert [c for c in report["checks"] if c["status"] == "fail" and c["name"] != "route"] == []
