"""When a replica may bind: only in its own term, and only on a watch that is alive."""

import asyncio

import pytest

from gpuctl.kube.client import ApiError
from gpuctl.objects.meta import Loose
from gpuctl.objects.records import encode_record
from gpuctl.runtime.health import Health
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.informers import Informers
from gpuctl.server.leadership import Leadership, Tenure
from tests.kube.fakes import ScriptedClient, pod, pod_list
from tests.server.rig import serving
from tests.virtual_time import now_s, on_virtual_time, running

LEASES = "/apis/coordination.k8s.io/v1/namespaces/own/leases"


def lease(holder, renewed):
    return {"holderIdentity": holder, "renewTime": renewed, "leaseDurationSeconds": 15}


@pytest.mark.parametrize(("holder", "active"), [("me_1", True), ("me-too_1", False), ("", False)])
def test_a_replica_is_active_only_while_no_other_can_have_the_lease(holder, active):
    tenure = Tenure("me")
    tenure.see(Loose(spec=lease(holder, "first")), 100)
    assert tenure.until < 100  # that may have been written long ago
    tenure.see(Loose(spec=lease(holder, "second")), 102)
    tenure.see(Loose(spec=lease(holder, "second")), 200)
    assert tenure.until == (110 if active else float("-inf"))


class Listed:
    """A watch that is always in step."""

    def __init__(self):
        self.synced, self.lists = asyncio.Event(), 0
        self.synced.set()

    def resync(self):
        self.lists += 1


@on_virtual_time
async def test_a_term_begins_by_voiding_bindings_in_flight_and_ends_without_renewal():
    async with serving(a=(1,)) as rig:
        rig.create("p")
        rig.api.fail("POST", "binding", "late", times=1)
        assert await rig.schedule("p") is None
        await rig.start()
        leadership = Leadership(rig.api, rig.state, pods := Listed(), "own", "me")
        async with running(leadership.run()):
            for second in range(6):
                assert (leadership.problem() is None) == (second > 3)
                spec = lease("me_1" if second > 2 else "other_1", second)
                rig.api.store(LEASES, {"metadata": {"name": "gpuctl-scheduler"}, "spec": spec})
                await asyncio.sleep(1)
            assert pods.lists == 1
            with pytest.raises(ApiError, match="version conflict"):
                rig.api.land()
            await asyncio.sleep(10)
            assert leadership.problem() == "this replica is a standby"


@on_virtual_time
async def test_a_dead_watch_stops_binding_at_once_and_fails_liveness_later():
    client, health = ScriptedClient([pod_list()], [[60]]), Health()
    informers = Informers(client, ClusterState(clock=now_s), "own")
    health.watches = informers.vital
    async with running(*(watch.run() for watch in informers.vital)):
        await asyncio.sleep(590)
        assert (informers.problem(), health.problem()) == (None, None)
        client.streams = [ApiError(500, "down")]
        await asyncio.sleep(30)
        assert ("is down" in informers.problem(), health.problem()) == (True, None)
        await asyncio.sleep(300)
        assert "has been dead" in health.problem()


@pytest.mark.parametrize(("failures", "is_down"), [(4, False), (100, True)])
@on_virtual_time
async def test_a_call_waits_for_a_broken_pod_watch_until_it_resumes_or_is_down(failures, is_down):
    client = ScriptedClient([pod_list()], [*[ApiError(503, "restarting")] * failures, [60]])
    informers = Informers(client, ClusterState(clock=now_s), "own")
    await informers.until_resumed()
    assert now_s() == 0
    async with running(informers.pods.run()):
        await asyncio.sleep(0.1)
        await informers.until_resumed()
        assert (bool(informers.problem()), bool(informers.pods.broken_s())) == (is_down, is_down)
        assert 10 < now_s() < 10.1 if is_down else 2.5 <= now_s() < 4.1


@on_virtual_time
async def test_a_cluster_that_serves_no_queues_is_scheduled_all_the_same():
    informers = Informers(ScriptedClient([ApiError(404, "no")], [[60]]), ClusterState(), "own")
    async with running(informers.sharing.gpuqueues.run()):
        await asyncio.sleep(600)
        assert (informers.sharing.gpuqueues.synced.is_set(), informers.problem()) == (True, None)


@on_virtual_time
async def test_an_unreadable_pod_is_skipped_and_keeps_the_cards_of_its_record():
    async with serving(n1=(1,)) as rig:
        await rig.run("p")
        (booking,) = rig.bookings().values()
    record = encode_record(booking).replace(booking.uid, "uid-odd").replace('"', '\\"')
    annotations = f'"annotations":{{"gpuctl.io/allocation":"{record}"}},"uid"'.encode()
    odd = pod("odd", priority='"high"').replace(b'"uid"', annotations)
    state = ClusterState()
    informers = Informers(ScriptedClient([pod_list(odd, pod("fine"))], [[60]]), state, "own")
    async with running(informers.pods.run()):
        await informers.pods.synced.wait()
    assert (list(informers.pods.unreadable), len(state.pods)) == (["uid-odd"], 2)
    assert state.ledger.booking("uid-odd").grants == booking.grants
