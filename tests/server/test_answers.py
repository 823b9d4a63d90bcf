"""What a tenant can read with namespace rights alone: on its pods and groups, and of its queue."""

import json
from asyncio import sleep

from gpuctl.kube import paths
from gpuctl.objects import names
from gpuctl.objects.meta import Loose, typed
from gpuctl.server.usage_api.queue_views import QueueViews, cells
from tests.server.crowd import crowded
from tests.testbed.specs import member
from tests.virtual_time import on_virtual_time

DIRECT = {"schedulerName": "gpuctl-direct"}


def answers(rig):
    notes = {name: raw["metadata"].get("annotations", {}) for name, raw in rig.api.pods.items()}
    return {name: each[names.WAITING] for name, each in notes.items() if each.get(names.WAITING)}


def place(number, queue="red"):
    return f"It is number {number} in the line of the queue {queue}."


@on_virtual_time
async def test_the_first_ten_carry_their_place_which_changes_at_most_once_a_minute():
    async with crowded(a=(1,)) as (rig, crowd):
        rig.add_queue("red")
        for number in range(30):
            rig.create(f"p{number}", namespace="red", **DIRECT)
            await sleep(0.01)
        await sleep(10)
        first = {f"p{n}": place(n) for n in range(1, 11)}
        assert answers(rig) == first
        crowd.delete("p0")
        await sleep(20)
        del first["p1"]
        assert (list(crowd.bound()), answers(rig)) == (["p1"], first)
        await sleep(60)
        assert answers(rig) == {f"p{n + 1}": place(n) for n in range(1, 11)}
        touches = sum(map(rig.touches, rig.api.pods))
        await sleep(600)
        assert sum(map(rig.touches, rig.api.pods)) == touches


@on_virtual_time
async def test_a_group_has_one_place_and_a_pod_that_can_never_fit_has_none():
    async with crowded(a=(2,)) as (rig, crowd):
        rig.add_queue("red")
        await rig.run("tenant", gpu=2)
        rig.create("huge", gpu=3, namespace="red", **DIRECT)
        crowd.job("g", 2, namespace="red", **member("g", 2), **DIRECT)
        await sleep(1)
        rig.create("last", namespace="red", **DIRECT)
        await sleep(10)
        assert answers(rig) == {"g-0": place(1), "last": place(2)}


@on_virtual_time
async def test_a_pod_for_which_room_is_made_is_told_when_and_not_at_whose_cost():
    async with crowded(a=(1,)) as (rig, crowd):
        crowd.grace_s = 100
        rig.add_queue("red", {"guaranteed": 1})
        rig.add_queue("blue", minRuntimeSeconds=0)
        await rig.run("secret", namespace="blue", terminationGracePeriodSeconds=100)
        rig.create("mine", namespace="red", **DIRECT)
        await sleep(30)
        assert answers(rig)["mine"].startswith("Room is being made for it, and it is due by ")
        shown = json.dumps(rig.api.pods["mine"])
        assert "secret" not in shown and "blue" not in shown


@on_virtual_time
async def test_kubernetes_own_pod_group_is_told_once_that_it_waits_and_once_that_it_has_started():
    prefix = "/apis/scheduling.k8s.io/v1alpha2"
    path = paths.path(prefix, "podgroups", "default", "g")

    async def said():
        for _ in range(20):  # as its watch would
            rig.informers.sharing.set_pod_group(typed(rig.api.objects[path], Loose, ""), prefix)
            await sleep(1)
        (condition,) = rig.api.objects[path]["status"]["conditions"]
        return condition["status"], condition["reason"]

    async with crowded(a=(2,)) as (rig, crowd):
        await rig.run("tenant")
        spec = {"schedulingPolicy": {"gang": {"minCount": 2}}}
        made = {"apiVersion": prefix.removeprefix("/apis/"), "kind": "PodGroup", "spec": spec}
        made["metadata"] = {"name": "g", "namespace": "default"}
        rig.api.store(path.removesuffix("/g"), made)
        crowd.job("g", 2, schedulingGroup={"podGroupName": "g"})
        assert await said() == await said() == ("False", "Unschedulable")
        crowd.delete("tenant")
        assert await said() == ("True", "Scheduled")
        assert rig.api.calls.count(("PATCH", f"{path}/status")) == 2


@on_virtual_time
async def test_a_namespaces_view_has_its_own_queue_and_names_no_other():
    async with crowded(a=(4,)) as (rig, crowd):
        rig.add_queue("science", namespaces=[])
        rig.add_queue("red", {"guaranteed": 1, "limit": 3}, parent="science")
        rig.add_queue("blue", parent="science")
        crowd.job("r", 5, namespace="red", **DIRECT)
        await sleep(10)
        views = QueueViews(rig.state)
        (view,) = views.items("red")
        assert cells(view) == ["red", 1, 3, 3, 2, "3", 2, 2]
        assert "blue" not in json.dumps(view) and "science" not in json.dumps(view)
        assert views.items("default") == []
