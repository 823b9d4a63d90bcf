"""Filter and bind under shuffled, repeated and lost events."""

import asyncio
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.errors import InputError, RunError
from gpuctl.kube.client import ApiError
from tests import virtual_time
from tests.server.rig import GPUNODES, NODES, SOFT, serving
from tests.testbed import auditor, specs
from tests.virtual_time import on_virtual_time

RECORD = auditor.RECORD


@on_virtual_time
async def test_of_three_pods_that_passed_filter_only_two_bind():
    async with serving(a=(1, 24576), b=(1, 24576)) as rig:
        pods = [rig.create(f"p{n}", memory="12Gi", **SOFT) for n in range(3)]
        assert [sorted(rig.filter(pod).nodes) for pod in pods] == [["a", "b"]] * 3
        assert [await rig.bind(pod, "a") is None for pod in pods] == [True, True, False]
        assert rig.filter(pods[2]).nodes == ["b"]


@on_virtual_time
async def test_filter_writes_nothing_and_a_failed_bind_leaves_nothing_behind():
    async with serving(a=(1,)) as rig:
        rig.filter(rig.create("p", memory="10Gi"))
        assert rig.writes() == 0
        rig.api.fail("POST", "binding", 403, times=1)
        assert await rig.bind("p", "a")
        assert await rig.schedule(rig.create("q", memory="10Gi"))
        assert not await rig.schedule("p")


@on_virtual_time
async def test_a_pod_holds_its_share_until_it_is_terminal():
    async with serving(a=(1,)) as rig:
        await rig.run("old", memory="12Gi")
        rig.change("old", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
        await rig.start()
        assert not await rig.schedule(rig.create("new", memory="12Gi"))
        rig.change("old", status={"phase": "Succeeded"})
        assert await rig.schedule("new")
        rig.delete("old")
        assert rig.state.ledger.books("a").use("GPU-a-0").memory_mib == 12288


@on_virtual_time
async def test_bind_books_the_node_that_it_is_given():
    async with serving(a=(1,), b=(1,)) as rig:
        other = {"a": "b", "b": "a"}[rig.filter(rig.create("p", memory="1Gi")).nodes[0]]
        assert await rig.bind("p", other) is None
        assert auditor.record_of(rig.api.pods["p"])["main"][0]["uuid"] == f"GPU-{other}-0"


@on_virtual_time
async def test_ownership_is_by_uid_and_events_count_once():
    async with serving(a=(1,)) as rig:
        rig.api.lagging = True
        rig.create("web-0", memory="4Gi")
        assert await rig.schedule(rig.create("web-0", memory="5Gi"))
        rig.api.deliver(times=3)
        assert rig.state.ledger.books("a").use("GPU-a-0").memory_mib == 5120


@on_virtual_time
async def test_a_card_that_vanishes_keeps_its_tenant_and_frees_nothing():
    async with serving(a=(2,)) as rig:
        for name in "pq":
            await rig.run(name)
        rig.add_node("a", [specs.devices("a", 2)[1] | {"index": 0}])
        assert not await rig.schedule(rig.create("r", memory="1Mi"))
        found = overbookings(rig.state.ledger.books("a"))
        assert [(each.uuid, len(each.pods)) for each in found] == [("GPU-a-0", 1)]
        rig.api.remove(f"{NODES}/a")
        assert list(rig.state.ledger.nodes()) == []


@on_virtual_time
async def test_a_running_gpu_pod_without_a_record_of_its_own_blocks_its_node():
    async with serving(a=(2,)) as rig:
        await rig.run("original", memory="1Gi")
        copied = dict(rig.api.pods["original"]["metadata"]["annotations"])
        rig.create("copy", memory="1Gi", nodeName="a", annotations=copied)
        rig.change("copy", status={"phase": "Running"})
        assert rig.filter(rig.create("p", memory="1Gi")).outcome == "unsettled"


@pytest.mark.parametrize(
    "written",
    [
        {"gpu": None, "annotations": {RECORD: ""}},
        {"gpu": None, "annotations": {RECORD: "{"}},
        {"gpu": 0, "annotations": {"gpuctl.io/mig": "none"}},
        {"gpu": None, "memory": "4Gi"},
    ],
)
@on_virtual_time
async def test_a_running_pod_that_can_hold_no_card_does_not_close_its_node(written):
    async with serving(a=(1,)) as rig:
        rig.create("odd", nodeName="a", **written)
        rig.change("odd", status={"phase": "Running"})
        assert await rig.schedule(rig.create("p")) == "a"


@on_virtual_time
async def test_a_node_with_unreadable_cards_is_not_offered_until_it_is_mended():
    async with serving(a=(1,)) as rig:
        with pytest.raises(InputError, match="GpuNode a"):  # which a watch counts
            rig.api.change(f"{GPUNODES}/a", {"status": {"devices": [{"uuid": 7}]}})
        assert not rig.filter(rig.create("p")).nodes
        rig.api.store(GPUNODES, specs.gpunode("a", specs.devices("a")))
        assert await rig.schedule("p") == "a"


@on_virtual_time
async def test_a_replica_that_may_not_write_binds_nothing():
    async with serving(a=(1,)) as rig:
        rig.filter(rig.create("p"))
        rig.why_not = "its watch of /api/v1/pods is down"
        assert rig.why_not in await rig.bind("p", "a")
        assert (rig.writes(), rig.assumed()) == (0, {})


@on_virtual_time
async def test_a_hold_expires_and_the_pod_that_it_kept_out_is_woken():
    async with serving(a=(1,)) as rig:
        assert rig.filter(rig.create("first")).nodes
        assert not rig.filter(rig.create("second")).nodes
        await asyncio.sleep(rig.settings.hold_seconds + 1)
        assert (rig.assumed(), rig.touches("second")) == ({"second": "nominated"}, 1)


@on_virtual_time
async def test_a_binding_that_timed_out_keeps_its_cards_until_it_cannot_land():
    async with serving(a=(1,)) as rig:
        rig.api.fail("POST", "binding", "late", times=1)
        rig.api.fail("PATCH", "pods/p", 503)
        assert not await rig.schedule(rig.create("p"))
        await asyncio.sleep(600)
        assert rig.assumed() == {"p": "reserved"}
        rig.api.heal()
        await asyncio.sleep(5)
        assert rig.assumed() == {}
        with pytest.raises(ApiError, match="conflict"):
            rig.api.land()


_ACTIONS = "create create filter bind bind delete end deliver relist land tick"
_STEPS = st.tuples(
    st.sampled_from(_ACTIONS.split()),
    st.integers(0, 5),
    st.sampled_from([None, None, 403, "late", "landed"]),
)


@given(st.lists(_STEPS, max_size=60))
def test_the_invariants_hold_under_any_order_of_events(steps):
    virtual_time.run(_play(steps))


async def _play(steps):
    async with serving(a=(2,), b=(1,)) as rig:
        api = rig.api
        api.lagging = True
        for action, number, fault in steps:
            name = f"p{number}"
            raw = api.pods.get(name)
            waiting = raw and "nodeName" not in raw["spec"] and "status" not in raw
            if action == "create":
                rig.create(name, memory=f"{5 + 2 * number}Gi")
            elif action == "filter" and waiting:
                with contextlib.suppress(RunError):
                    rig.filter(name)
            elif action == "bind" and waiting:
                api.fail("POST", "binding", fault, times=bool(fault))
                await rig.bind(name, "ab"[number % 2])
                api.heal()
            elif action == "delete":
                rig.delete(name)
            elif action == "end" and raw:
                rig.change(name, status={"phase": "Failed"})
            elif action == "deliver":
                api.deliver(number, times=2)
            elif action == "relist":
                _relist(rig)
            elif action == "land" and api.late:
                with contextlib.suppress(ApiError):
                    api.land(number % len(api.late))
            elif action == "tick":
                await asyncio.sleep(11)
            assert rig.overbooked() == []

        api.lagging = False
        api.deliver()
        await asyncio.sleep(200)  # every wait ends
        assert rig.assumed() == {}
        known, bookings = set(rig.state.pods), rig.bookings()
        await rig.start()
        assert (known, bookings) == (set(rig.state.pods), rig.bookings())


def _relist(rig):
    """The events in the gap are lost, and a watch infers deletions from what it has shown."""
    live = {raw["metadata"]["uid"] for raw in rig.api.pods.values()}
    for uid in [uid for uid, pod in rig.state.pods.items() if pod.watched and uid not in live]:
        rig.state.remove_pod(uid)
    rig.api.backlog = [("pods", False, raw) for raw in rig.api.pods.values()]
    rig.api.deliver()


@pytest.mark.parametrize(
    "volume", [{"persistentVolumeClaim": {"claimName": "data"}}, {"ephemeral": {}}], ids=str
)
@on_virtual_time
async def test_a_pod_keeps_its_card_while_its_volume_is_made(volume):
    async with serving(a=(1,)) as rig:
        assert rig.filter(rig.create("p", memory="10Gi", volumes=[{"name": "v"} | volume])).nodes
        await asyncio.sleep(590)
        assert not await rig.schedule(rig.create("later", memory="10Gi"))
        assert await rig.bind("p", "a") is None
