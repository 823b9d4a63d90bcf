"""Groups through all of `serve`: they start whole, preempt whole, and are finished or undone."""

import asyncio
from asyncio import sleep

import pytest

from gpuctl.objects.meta import Loose, typed
from tests.server.crowd import crowded
from tests.server.rig import serving
from tests.testbed import specs
from tests.testbed.specs import member
from tests.virtual_time import on_virtual_time


@on_virtual_time
async def test_interleaved_groups_run_one_after_the_other():
    async with crowded(a=(4,), b=(4,)) as (rig, crowd):
        for number in range(6):
            for name in "xy":
                rig.create(f"{name}-{number}", **member(name, 6))
                await sleep(0.6)
        await sleep(5)
        assert (len(crowd.bound("x")), crowd.bound("y"), rig.assumed()) == (6, {}, {})
        assert "2 of 6 fit; it needs 4 more Tesla T4 cards" in crowd.reasons["y-5"]
        rig.create("small")
        await sleep(1)
        assert crowd.bound("small")
        crowd.delete(*crowd.bound("x"))
        await sleep(5)
        assert len(crowd.bound("y")) == 6


@on_virtual_time
async def test_members_with_no_gpu_count_and_gated_ones_do_not():
    async with crowded(a=(4,)) as (rig, crowd):
        crowd.job("w", 2, **member("g", 3))
        rig.create("gated", schedulingGates=[{"name": "x"}], **member("g", 3))
        await sleep(5)
        assert not crowd.bound("w")
        assert "2 of 3 members exist, without gated" in crowd.reasons["w-1"]
        crowd.vetoes["launcher"] = ["a"]
        rig.create("launcher", gpu=None, labels={"gpuctl.io/group": "g"})
        await sleep(5)
        assert sorted(crowd.bound()) == ["w-0", "w-1"]


@on_virtual_time
async def test_no_binding_is_written_until_enough_members_have_passed_kube_scheduler():
    async with serving(a=(3,)) as rig:
        for name in "pqr":
            rig.create(name, **member("g", 3))
        assert [rig.filter(name).nodes for name in "pq"] == [["a"], ["a"]]
        refusals = await asyncio.gather(rig.bind("p", "a"), rig.bind("q", "a"))
        assert all("waits for its group" in each for each in refusals)
        assert rig.api.count("POST", "binding") == 0
        await sleep(60)
        assert rig.assumed() == {}
        assert "waits for its group" in await rig.bind("r", "a")


@on_virtual_time
async def test_a_member_that_kube_scheduler_keeps_off_its_planned_node_is_planned_elsewhere():
    async with crowded(a=(2,), b=(2,)) as (_, crowd):
        crowd.vetoes = {"g-0": ["a"], "g-1": ["a"], "g-3": ["b"]}
        crowd.job("g", 4, **member("g", 4))
        await sleep(10)
        assert crowd.bound() == {"g-0": "b", "g-1": "b", "g-2": "a", "g-3": "a"}


@on_virtual_time
async def test_a_group_that_kube_scheduler_never_passes_does_not_keep_its_cards():
    async with crowded(a=(2,)) as (rig, crowd):
        crowd.vetoes = {"g-1": ["a"]}
        crowd.job("g", 2, **member("g", 2))
        await sleep(2)
        rig.create("other", gpu=2)
        await sleep(45)
        assert list(crowd.bound()) == ["other"]


@on_virtual_time
async def test_a_refused_binding_is_made_good_before_anybody_else_gets_the_card():
    async with crowded(a=(3,)) as (rig, crowd):
        rig.api.fail("POST", "g-2/binding", 403, times=2)
        crowd.job("g", 3, **member("g", 3))
        rig.create("rival", priority=9, preemptionPolicy="Never")
        await sleep(10)
        assert sorted(crowd.bound()) == ["g-0", "g-1", "g-2"]


async def cut_short(rig, crowd):
    rig.api.fail("POST", "g-2/binding", "hang", times=1)
    crowd.job("g", 3, **member("g", 3))
    await sleep(2)
    assert sorted(crowd.bound()) == ["g-0", "g-1"]


@on_virtual_time
async def test_a_group_that_a_crash_cut_short_is_finished_first():
    async with crowded(a=(3,)) as (rig, crowd):
        rig.create("rival", schedulingGates=[{"name": "x"}])
        await cut_short(rig, crowd)
        rig.change("rival", spec={"schedulingGates": None})
        await crowd.crash()
        await sleep(100)
        assert sorted(crowd.bound()) == ["g-0", "g-1", "g-2"]


@on_virtual_time
async def test_one_that_cannot_be_finished_is_undone_after_a_minute():
    async with crowded(a=(3,)) as (rig, crowd):
        await cut_short(rig, crowd)
        await crowd.crash()
        rig.add_node("a", specs.devices("a", 2))
        await sleep(55)
        assert rig.api.evicted == []
        await sleep(15)
        assert (crowd.bound(), rig.api.events("g-0")) == ({}, ["GroupIncomplete"])


@on_virtual_time
async def test_a_group_that_has_run_outlives_a_member_and_gets_its_replacement():
    async with crowded(a=(3,)) as (rig, crowd):
        crowd.job("g", 3, **member("g", 3))
        await sleep(5)
        crowd.delete("g-0", "g-1")
        await crowd.crash()
        await sleep(200)
        rig.create("g-3", **member("g", 3))
        await sleep(5)
        assert (sorted(crowd.bound()), rig.api.evicted) == (["g-2", "g-3"], [])


@pytest.mark.parametrize(("gap_s", "started"), [(2, 2), (86_400, 0)])
@on_virtual_time
async def test_a_stage_with_no_gpu_counts_unless_it_was_an_earlier_runs(gap_s, started):
    def create(name, owner, at_s, **written):
        made = specs.pod(name, **written, **member("job", 3))
        made["metadata"] |= {
            "creationTimestamp": f"2026-01-{1 + at_s // 86_400:02}T00:00:{at_s % 60:02}Z",
            "ownerReferences": [{"kind": "Job", "name": owner, "controller": True}],
        }
        rig.api.create_pod(made)

    async with crowded(a=(2,)) as (rig, crowd):
        create("fetch", "initializer", 0, gpu=None, nodeName="a")
        rig.change("fetch", status={"phase": "Succeeded"})
        for number in range(2):
            create(f"worker-{number}", "node", gap_s)
        await sleep(30)
        assert len(crowd.bound("worker")) == started


@on_virtual_time
async def test_the_last_wave_of_a_job_starts_because_those_that_succeeded_count():
    async with crowded(a=(3,)) as (rig, crowd):
        crowd.job("done", 2, **member("g", 3))
        for name in ("done-0", "done-1"):
            rig.change(name, status={"phase": "Succeeded"})
        rig.create("last", **member("g", 3))
        await sleep(5)
        assert list(crowd.bound()) == ["last"]


@pytest.mark.parametrize(("members", "evicted"), [(3, ["low-0", "low-1"]), (4, [])])
@on_virtual_time
async def test_a_group_preempts_whole_or_not_at_all(members, evicted):
    async with crowded(a=(2,), b=(2,)) as (rig, crowd):
        crowd.job("low", 2, compute=100)
        rig.create("high", priority=20, compute=100)
        await sleep(2)
        crowd.job("g", members, priority=10, compute=100, **member("g", members))
        await sleep(30)
        assert sorted(rig.api.evicted) == evicted
        assert len(crowd.bound("g")) == (members if evicted else 0)


@on_virtual_time
async def test_a_group_is_evicted_whole_but_only_if_no_single_pod_would_do():
    async with crowded(a=(2,), b=(2,)) as (rig, crowd):
        crowd.job("g", 3, **member("g", 3))
        await sleep(2)
        rig.create("single")
        await sleep(2)
        rig.create("first", priority=5)
        await sleep(20)
        assert rig.api.evicted == ["single"]
        rig.create("second", priority=5)
        await sleep(20)
        assert sorted(crowd.bound()) == ["first", "second"]


@on_virtual_time
async def test_kube_schedulers_own_preemption_leaves_a_gang_to_serve():
    async with crowded(a=(1,), b=(1,)) as (rig, crowd):
        crowd.job("g", 2, compute=100, **member("g", 2))
        await sleep(3)
        rig.create("urgent", priority=5, compute=100)
        assert rig.propose("urgent", **{crowd.bound()["g-0"]: ["g-0"]}) == {}
        await sleep(20)
        assert list(crowd.bound()) == ["urgent"]


@on_virtual_time
async def test_an_eviction_that_a_crash_cut_short_is_finished():
    async with crowded(a=(3,)) as (rig, crowd):
        crowd.job("g", 3, **member("g", 3))
        await sleep(3)
        rig.api.fail("POST", "events", "hang")
        rig.create("urgent", priority=5)
        await sleep(2)
        assert 0 < len(rig.api.evicted) < 3
        rig.api.heal()
        await crowd.crash()
        await sleep(20)
        assert list(crowd.bound()) == ["urgent"]


@on_virtual_time
async def test_small_pods_pass_a_waiting_group_but_cannot_starve_it():
    async with crowded(a=(2,), b=(2,)) as (rig, crowd):
        for number in range(40):
            crowd.lifetimes_s[f"small-{number}"] = 50
            rig.create(f"small-{number}")
            if number == 3:
                crowd.job("g", 2, gpu=2, **member("g", 2))
            await sleep(15)
            assert number != 15 or "small-15" in crowd.bound()
        assert len(crowd.bound("g")) == 2
        assert rig.api.evicted == []


@on_virtual_time
async def test_a_group_that_can_never_fit_says_so_and_holds_nothing():
    async with crowded(a=(2,)) as (rig, crowd):
        crowd.job("g", 3, **member("g", 3))
        await sleep(400)
        writes = rig.writes()
        await sleep(400)
        assert (rig.assumed(), rig.writes()) == ({}, writes)
        assert "it can never fit" in crowd.reasons["g-2"]


@on_virtual_time
async def test_a_group_stays_within_one_rack_and_so_does_a_replacement():
    async with crowded() as (rig, crowd):
        for name, cards in {"a1": 2, "b1": 2, "b2": 2, "c1": 8}.items():
            rig.add_node(name, specs.devices(name, cards), labels={"rack": name[0]})
        crowd.job("g", 4, **member("g", 4, within="rack"))
        await sleep(3)
        assert set(crowd.bound().values()) == {"b1", "b2"}
        rig.create("g-4", **member("g", 4, within="rack"))
        await sleep(3)
        assert "g-4" not in crowd.bound()
        crowd.delete("g-0")
        await sleep(3)
        assert crowd.bound()["g-4"] in ("b1", "b2")


@on_virtual_time
async def test_a_member_waits_for_its_pod_group():
    async with crowded(a=(2,)) as (rig, crowd):
        crowd.job("g", 2, labels={"scheduling.x-k8s.io/pod-group": "g"})
        await sleep(3)
        assert "its PodGroup does not exist" in crowd.reasons["g-0"]
        raw = {"metadata": {"name": "g", "namespace": "default"}, "spec": {"minMember": 2}}
        rig.informers.sharing.set_pod_group(typed(raw, Loose, ""))
        await sleep(3)
        assert len(crowd.bound()) == 2
