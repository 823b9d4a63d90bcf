"""Moves that are carried out: on the command's order, and under `consolidate`."""

import asyncio
import contextlib
import itertools
from asyncio import sleep

import pytest

from gpuctl.config.serve import ServeSettings
from gpuctl.errors import RunError
from gpuctl.operations.repack import apply
from gpuctl.scheduling.repack import repack
from tests.server.crowd import crowded
from tests.server.rig import NODES
from tests.testbed import specs
from tests.testbed.specs import member
from tests.virtual_time import now_s, on_virtual_time, running

OWNER = [{"kind": "ReplicaSet", "name": "web", "controller": True}]
REVISION = "pod-template-hash"
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


class Service:
    """A ReplicaSet of 5Gi pods that are ready 20 s after they are bound."""

    def __init__(self, rig, crowd):
        self._rig, self._crowd, self._numbers = rig, crowd, itertools.count()
        self.replicas, self.least_ready, self.starts = 0, 99, True

    def add(self, **written):
        name = f"web-{next(self._numbers)}"
        made = specs.pod(name, memory="5Gi", labels={REVISION: "1"}, **written)
        made["metadata"]["ownerReferences"] = OWNER
        self._rig.api.create_pod(made)
        return name

    async def spread_over(self, nodes):
        for node in nodes:
            name = self.add()
            assert await self._rig.schedule(name, [node])
            self._rig.change(name, status=READY)
            self.replicas += 1

    async def run(self):
        while True:
            await sleep(1)
            pods = {n: p for n, p in self._rig.api.pods.items() if n.startswith("web")}
            live = {n: p for n, p in pods.items() if "deletionTimestamp" not in p["metadata"]}
            own = [n for n, p in live.items() if REVISION in p["metadata"]["labels"]]
            own.sort(key=lambda name: live[name].get("status") != READY)
            for name in own[self.replicas :] if self.replicas else ():
                self._crowd.delete(name)
                del live[name]
            for _ in range(self.replicas - len(own)):
                self.add(annotations={"gpuctl.io/policy": "spread"})
            for name, raw in live.items():
                bound_s = self._crowd.bound_at_s.get(raw["metadata"]["uid"], now_s())
                if self.starts and now_s() - bound_s > 20 and raw.get("status") != READY:
                    self._rig.change(name, status=READY)
            ready = sum(raw.get("status") == READY for raw in live.values())
            self.least_ready = min(self.least_ready, ready)


@contextlib.asynccontextmanager
async def scattered(nodes="aabb", **settings):
    """One replica on each of four cards."""
    async with crowded(ServeSettings(**settings), a=(2,), b=(2,)) as (rig, crowd):
        service = Service(rig, crowd)
        await service.spread_over(nodes)
        async with running(service.run()):
            yield rig, crowd, service


def command(rig, said=None, **options):
    steps = repack(rig.state, cards=False).steps
    say = [].append if said is None else said.append
    return apply(rig.api, "gpuctl-system", steps, 120, say, **options)


def tainted(rig):
    return [raw["metadata"]["name"] for raw in rig.all(NODES) if raw["spec"].get("taints")]


@on_virtual_time
async def test_apply_empties_a_node_one_ready_replacement_at_a_time_whatever_the_policy():
    async with scattered() as (rig, crowd, service):
        await command(rig, said := [])
        assert (set(crowd.bound().values()), service.least_ready) == ({"b"}, 3)
        assert (said[0], said[-1]) == ("emptying a (1 of 1): 2 moves", "a is empty")
        await sleep(5)
        assert (tainted(rig), rig.assumed()) == ([], {})


@on_virtual_time
async def test_nobody_else_gets_the_destination_while_the_replacement_is_awaited():
    async with scattered("abb") as (rig, crowd, service):
        service.replicas = 0
        task = asyncio.create_task(command(rig))
        await sleep(10)
        crowd.job("rival", 2, memory="11Gi", priority=9, preemptionPolicy="Never")
        await sleep(10)
        service.replicas = 3
        await task
        assert (len(crowd.bound("web")), "a" in crowd.bound("web").values()) == (3, False)


@pytest.mark.parametrize("ending", ["interrupted", "killed", "serve crashes"])
@on_virtual_time
async def test_nothing_stays_closed_or_reserved_however_it_ends(ending):
    async with scattered() as (rig, crowd, _):
        task = asyncio.create_task(command(rig))
        await sleep(4)
        assert (tainted(rig), len(rig.api.evicted)) == (["a"], 1)
        if ending == "serve crashes":
            await crowd.crash()
            with pytest.raises(RunError, match="the scheduler was restarted"):
                await task
        else:
            rig.api.fail("GET", "leases", 500, times=int(ending == "killed"))
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        await sleep(60)
        assert (tainted(rig), rig.assumed()) == ([], {})
        assert (len(rig.api.evicted), len(crowd.bound())) == (1, 4)


@on_virtual_time
async def test_it_stops_before_evicting_a_pod_whose_destination_has_been_taken():
    async with scattered() as (rig, _, _):
        planned = command(rig)
        for name in "xy":
            await rig.run(name, "b", memory="11Gi")
        with pytest.raises(RunError, match=r"the cluster has changed: .* no longer fits on b"):
            await planned
        assert rig.api.evicted == []


@on_virtual_time
async def test_it_stops_at_a_budget_and_at_a_replacement_that_is_never_ready():
    async with scattered() as (rig, _, service):
        planned = command(rig)
        rig.add_budget("all", {}, 0)
        with pytest.raises(RunError, match="disruption budget"):
            await planned
        rig.add_budget("all", {}, 1)
        service.starts = False
        with pytest.raises(RunError, match="is not ready after 120 s"):
            await command(rig)
        assert len(rig.api.evicted) == 1


@on_virtual_time
async def test_a_second_command_is_refused_and_one_with_no_scheduler_says_so():
    async with scattered() as (rig, _, _):
        rig.why_not = "it is a standby"
        first = asyncio.create_task(command(rig))
        await sleep(2)
        with pytest.raises(RunError, match="another `gpuctl repack --apply` is running"):
            await command(rig)
        with pytest.raises(RunError, match="does not answer"):
            await first


@on_virtual_time
async def test_consolidate_empties_a_node_and_then_leaves_the_pods_alone():
    async with scattered(consolidate=True) as (rig, crowd, _):
        await sleep(200)
        assert (len(set(crowd.bound().values())), tainted(rig)) == (1, [])
        writes = rig.writes()
        await sleep(1200)
        assert (len(rig.api.evicted), rig.writes()) == (2, writes)


@on_virtual_time
async def test_consolidate_keeps_to_its_limit_and_to_other_peoples_marks():
    async with scattered(consolidate=True, max_disruptions_per_hour=1) as (rig, _, _):
        await sleep(600)
        assert rig.api.evicted == []
    async with scattered(consolidate=True) as (rig, _, _):
        for name in "ab":
            mark = {"karpenter.sh/do-not-disrupt": "true"}
            rig.api.change(f"{NODES}/{name}", {"metadata": {"annotations": mark}})
        await sleep(600)
        assert rig.api.evicted == []


@on_virtual_time
async def test_the_hours_count_outlasts_a_restart():
    async with scattered(consolidate=True, max_disruptions_per_hour=2) as (rig, crowd, service):
        await sleep(200)
        await crowd.crash()
        await service.spread_over(set("ab") - set(crowd.bound().values()))
        await sleep(3000)
        assert len(rig.api.evicted) == 2
        await sleep(600)
        assert len(rig.api.evicted) == 3


@pytest.mark.parametrize("members", [1, 2])
@on_virtual_time
async def test_consolidate_makes_way_for_a_pod_or_a_group(members):
    async with scattered(consolidate=True) as (rig, crowd, _):
        for name in "ab":
            mark = {"karpenter.sh/do-not-disrupt": "true"}
            rig.api.change(f"{NODES}/{name}", {"metadata": {"annotations": mark}})
        crowd.job("whole", members, **(member("g", members) if members > 1 else {}))
        await sleep(200)
        assert (len(crowd.bound("whole")), len(rig.api.evicted)) == (members, members)
        assert len(crowd.bound("web")) == 4


@pytest.mark.parametrize(
    "label", ["topology.kubernetes.io/zone", "kubernetes.io/arch", "kubernetes.io/os"]
)
@on_virtual_time
async def test_consolidate_keeps_the_rules_for_a_safe_move(label):
    async with scattered(consolidate=True) as (rig, _, _):
        for name in "ab":
            rig.api.change(f"{NODES}/{name}", {"metadata": {"labels": {label: name}}})
        await sleep(300)
        assert len(rig.api.evicted) == (2 if label.endswith("/os") else 0)


@on_virtual_time
async def test_apply_takes_a_risk_that_the_command_has_allowed():
    async with scattered() as (rig, crowd, _):
        for name in "ab":
            labels = {"topology.kubernetes.io/zone": name}
            rig.api.change(f"{NODES}/{name}", {"metadata": {"labels": labels}})
        await sleep(5)
        assert repack(rig.state, cards=False).steps == ()
        steps = repack(rig.state, allow=["spread"], cards=False).steps
        await apply(rig.api, "gpuctl-system", steps, 120, [].append)
        assert set(crowd.bound().values()) == {"b"}


@on_virtual_time
async def test_with_a_surge_the_service_never_has_fewer_ready_replicas():
    async with scattered() as (rig, crowd, service):
        await command(rig, surge=True)
        assert (list(crowd.bound().values()), service.least_ready) == (["b"] * 4, 4)


@pytest.mark.parametrize("ending", ["never ready", "serve crashes"])
@on_virtual_time
async def test_a_surge_that_fails_evicts_nobody_and_gives_the_pod_back_to_its_owner(ending):
    async with scattered() as (rig, crowd, service):
        before, service.starts = crowd.bound(), False
        task = asyncio.create_task(command(rig, surge=True))
        await sleep(10)
        assert len(crowd.bound()) == 5
        if ending == "serve crashes":
            await crowd.crash()
        with pytest.raises(RunError, match=r"no replacement was ready|was restarted"):
            await task
        await sleep(60)
        assert (crowd.bound(), rig.api.evicted, tainted(rig)) == (before, [], [])
        assert all(raw["metadata"]["labels"] == {REVISION: "1"} for raw in rig.api.pods.values())


@on_virtual_time
async def test_a_surge_keeps_to_the_queues_limit():
    async with scattered() as (rig, _, _):
        rig.add_queue("default", {"limit": 1.25})
        with pytest.raises(RunError, match="has no room for one more pod; run it without --surge"):
            await command(rig, surge=True)
        assert rig.api.evicted == []
