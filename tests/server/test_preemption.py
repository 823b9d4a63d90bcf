"""`serve` evicts only for a pod that then runs."""

import asyncio

import pytest

from gpuctl.config.serve import ServeSettings
from gpuctl.scheduling.actions import preempt
from tests.server.rig import serving
from tests.virtual_time import on_virtual_time

URGENT = {"memory": "10Gi", "priority": 100}
DELETING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


async def fragment(rig, node="a", **written):
    """One tenant on each of the node's two cards: its totals have 14Gi free, and no card 10Gi."""
    for number in range(2):
        name = f"{node}{number}"
        await rig.run(name, node, memory="9Gi", labels={"app": name}, **written)


@on_virtual_time
async def test_one_victim_goes_and_its_room_is_kept_for_the_urgent_pod():
    async with serving(a=(2,)) as rig:
        await fragment(rig, terminationGracePeriodSeconds=400)
        assert not rig.filter(rig.create("urgent", **URGENT)).nodes
        await asyncio.sleep(300)  # longer than a nomination, and the victim is slow to stop
        (victim,) = rig.api.evicted
        assert rig.api.events(victim) == ["Preempted"]
        rig.delete(victim)
        assert not await rig.schedule(rig.create("replacement", memory="9Gi"))
        await asyncio.sleep(1)
        assert rig.touches("urgent") == 3  # its room was noted, it was told when, and is woken
        assert await rig.schedule("urgent") == "a"
        assert (rig.api.evicted, rig.overbooked()) == ([victim], [])


@on_virtual_time
async def test_a_pod_that_kube_scheduler_stops_asking_about_evicts_only_once():
    async with serving(a=(2,)) as rig:
        await fragment(rig)
        rig.filter(rig.create("urgent", **URGENT))
        for number in range(20):
            await asyncio.sleep(1)
            rig.delete(*rig.api.evicted)
            await asyncio.sleep(40)
            await rig.schedule(rig.create(f"replacement{number}", memory="9Gi"))
        assert (len(rig.api.evicted), "urgent" in rig.assumed()) == (1, False)


@pytest.mark.parametrize("how", ["gone before", "gone after", "unseen", "terminating", "never"])
@on_virtual_time
async def test_a_pod_that_will_not_run_or_may_not_preempt_evicts_nobody(how):
    async with serving(a=(2,)) as rig:
        await fragment(rig)
        policy = {"preemptionPolicy": "Never"} if how == "never" else {}
        sent = rig.create("urgent", **URGENT, **policy)
        rig.api.lagging = how == "unseen"  # only the API server knows that it is gone
        if how in ("gone before", "unseen"):
            rig.delete("urgent")
        rig.filter(sent)
        if how == "gone after":
            rig.delete("urgent")
        elif how == "terminating":
            rig.change("urgent", metadata=DELETING)
        await asyncio.sleep(3600)
        kept = {"urgent": "kept"} if how == "never" else {}
        assert (rig.api.evicted, rig.assumed()) == ([], kept)
        assert (sent.uid in rig.state.pods) == (how in ("terminating", "never"))


@on_virtual_time
async def test_the_setting_turns_preemption_off():
    async with serving(ServeSettings(preemption=False), a=(2,)) as rig:
        await fragment(rig)
        rig.filter(rig.create("urgent", **URGENT))
        await asyncio.sleep(60)
        assert rig.api.evicted == []


@on_virtual_time
async def test_nobody_is_evicted_where_a_terminating_pod_will_free_a_card():
    async with serving(a=(2,)) as rig:
        await fragment(rig)
        rig.change("a1", metadata=DELETING)
        rig.filter(rig.create("urgent", **URGENT))
        await asyncio.sleep(60)
        assert (rig.api.evicted, rig.assumed()) == ([], {"urgent": "nominated"})


@on_virtual_time
async def test_two_replicas_that_shun_each_other_are_not_nominated_to_one_node():
    term = {"labelSelector": {"matchLabels": {"app": "u"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    async with serving(a=(2,)) as rig:
        await fragment(rig)
        for name in ("u0", "u1"):
            rig.filter(rig.create(name, **URGENT, labels={"app": "u"}, affinity=apart))
        await asyncio.sleep(10)
        assert (len(rig.api.evicted), rig.assumed()) == (1, {"u0": "nominated"})


@pytest.mark.parametrize("protected", ["a0", "a1"])
@pytest.mark.parametrize("budgets", [[0], [1, 1]])
@on_virtual_time
async def test_a_victim_that_its_budgets_protect_is_passed_over(protected, budgets):
    async with serving(a=(2,)) as rig:
        await fragment(rig)
        for number, allowed in enumerate(budgets):
            rig.add_budget(f"budget{number}", {"app": protected}, allowed)
        rig.filter(rig.create("urgent", **URGENT))
        await asyncio.sleep(1)
        assert rig.api.evicted == list({"a0", "a1"} - {protected})


@pytest.mark.parametrize("status", [403, 429, 500])
@on_virtual_time
async def test_a_victim_whose_eviction_fails_is_passed_over(status):
    async with serving(a=(2,)) as rig:
        await rig.run("stubborn", memory="9Gi", priority=0)
        await rig.run("other", memory="9Gi", priority=1)
        rig.api.fail("POST", "stubborn/eviction", status)
        rig.filter(rig.create("urgent", **URGENT))
        await asyncio.sleep(1)
        assert (rig.assumed(), rig.touches("urgent")) == ({}, 2)  # its room, and a wake
        rig.filter("urgent")
        await asyncio.sleep(1)
        assert rig.api.evicted == ["other"]


@on_virtual_time
async def test_nobody_goes_in_vain_because_a_later_victim_cannot():
    async with serving(a=(1,)) as rig:
        for name in ("first", "second"):
            await rig.run(name, memory="8Gi")
        rig.api.fail("POST", "second/eviction", 429)
        rig.filter(rig.create("urgent", **URGENT))
        await asyncio.sleep(1)
        assert rig.api.evicted == []


@on_virtual_time
async def test_pods_that_nothing_can_help_share_their_searches_and_cost_no_write(monkeypatch):
    searched, search = [], preempt.plan_preemption

    def counting(ledger, request, policy, nodes, **more):
        searched.append(request.name)
        return search(ledger, request, policy, nodes, **more)

    monkeypatch.setattr(preempt, "plan_preemption", counting)
    async with serving(a=(2,), b=(2,)) as rig:
        for node in "ab":
            await fragment(rig, node, priority=100)
            await rig.run(f"small-{node}", node, memory="1Gi")
        before = rig.writes()
        names = [rig.create(f"p{number}", **URGENT).metadata.name for number in range(100)]
        for _ in range(3):  # kube-scheduler's own sweep
            verdicts = [rig.filter(name) for name in names]
            await asyncio.sleep(300)
        # The second search comes when the first pod starts to keep cards.
        assert (searched, rig.writes()) == (["p0"] * 2, before)
        # Its own preemption would report an error in a new order each time, and requeue the pod.
        assert not any(verdict.failed for verdict in verdicts)
        rig.delete("small-b")
        await asyncio.sleep(60)
        assert (searched, rig.writes()) == (["p0"] * 3, before)


@on_virtual_time
async def test_the_verb_replaces_victims_that_would_free_no_card():
    async with serving(a=(2,)) as rig:
        await rig.run("large", memory="16Gi", priority=2)
        await rig.run("half", memory="8Gi", priority=1)
        await rig.run("peer", memory="7Gi", priority=100)
        rig.create("urgent", **URGENT)
        assert rig.propose("urgent", a=["half"]) == {"a": ["large"]}
        assert rig.assumed() == {"urgent": "nominated"}
        assert rig.propose("urgent", a=["half"]) == {}  # its first victims are still there


@on_virtual_time
async def test_the_verb_leaves_it_to_a_cheaper_plan_elsewhere():
    async with serving(a=(2,), b=(1,)) as rig:
        await fragment(rig)
        await rig.run("dear", "b", priority=50)
        rig.filter(rig.create("urgent", **URGENT), ["a"])
        assert rig.propose("urgent", b=["dear"]) == {}
        await asyncio.sleep(1)
        assert rig.api.evicted in (["a0"], ["a1"])


@on_virtual_time
async def test_the_verb_keeps_a_victim_whose_anti_affinity_bars_the_pod():
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "u"}}}
    shuns = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    async with serving(a=(1,)) as rig:
        await rig.run("holder")
        rig.create("hermit", gpu=None, nodeName="a", affinity=shuns)
        rig.create("urgent", labels={"app": "u"}, **URGENT)
        assert rig.propose("urgent", a=["hermit", "holder"]) == {"a": ["hermit", "holder"]}
