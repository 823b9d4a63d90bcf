from asyncio import sleep

import pytest

from gpuctl.kube.client import ApiError
from gpuctl.kube.watch import Mirror, Watch
from gpuctl.objects.pods import Pod
from tests.kube.fakes import DEEP, ScriptedClient, event, pod, pod_list
from tests.virtual_time import on_virtual_time, running

# As kube-apiserver 1.34 sends it.
BOOKMARK = event(
    "BOOKMARK",
    b'{"kind":"Pod","apiVersion":"v1","metadata":{"resourceVersion":"9"},'
    b'"spec":{"containers":null},"status":{}}',
)
IDLE = [60]
DOWN = ApiError(0, "cannot reach the cluster")


def failure(code, message):
    return event("ERROR", b'{"code":%d,"message":"%s"}' % (code, message.encode()))


@on_virtual_time
async def test_an_idle_watch_lists_once_and_resumes_from_its_bookmarks():
    client = ScriptedClient(
        [pod_list(pod("a"))], [[58, BOOKMARK, 2], DOWN, ApiError(504, ""), IDLE]
    )
    mirror = Mirror(client, "/pods", Pod)
    async with running(mirror.run()):
        await sleep(3600)
        assert mirror.silent_s() <= 61 and mirror.broken_s() == 0
    assert (client.listed, set(client.watched_from)) == (1, {"1", "9"})
    assert (list(mirror.items), mirror.unreadable) == (["uid-a"], {})


@pytest.mark.parametrize(
    "line", [failure(410, "too old"), failure(504, "Too large resource version: 9"), b"<html>"]
)
@on_virtual_time
async def test_after_a_gap_it_lists_again_and_infers_deletions(line):
    lists = [pod_list(pod("a"), token="more"), pod_list(pod("b")), pod_list(pod("b"), pod("c"))]
    mirror = Mirror(ScriptedClient(lists, [[5, line], IDLE]), "/pods", Pod)
    async with running(mirror.run()):
        await sleep(1)
        assert list(mirror.items) == ["uid-a", "uid-b"]
        await sleep(10)
        assert list(mirror.items) == ["uid-b", "uid-c"]


@on_virtual_time
async def test_deep_pods_are_delivered_from_lists_and_events():
    stream = [event("ADDED", pod("b", 2, fields=DEEP)), 60]
    client = ScriptedClient([pod_list(pod("a", fields=DEEP))], [stream, IDLE])
    mirror = Mirror(client, "/pods", Pod)
    async with running(mirror.run()):
        await sleep(100)
    assert (list(mirror.items), client.listed, client.watched_from) == (
        ["uid-a", "uid-b"],
        1,
        ["1", "2"],
    )


@on_virtual_time
async def test_an_unreadable_pod_is_named_once_and_exists_until_it_is_deleted(caplog):
    def bad(name, version):
        return pod(name, version, priority='"high"')

    stream = [
        *(1, event("MODIFIED", bad("a", 2)), event("MODIFIED", bad("a", 3))),
        *(1, event("MODIFIED", pod("b", 4)), event("DELETED", bad("a", 5)), 60),
    ]
    client, skipped = ScriptedClient([pod_list(pod("a"), bad("b", 1))], [stream, IDLE]), []
    mirror = Mirror(client, "/pods", Pod, skipped=skipped.append)
    async with running(mirror.run()):
        await sleep(1.5)
        assert (list(mirror.items), list(mirror.unreadable)) == (["uid-a"], ["uid-b", "uid-a"])
        await sleep(100)
    assert (list(mirror.items), mirror.unreadable, client.listed) == (["uid-b"], {}, 1)
    assert [(each.name, each.node_name) for each in skipped] == [("ml/b", "n1")] + 2 * [
        ("ml/a", "n1")
    ]
    assert ["name=ml/a" in line for line in caplog.messages] == [False, True]


@on_virtual_time
async def test_a_callback_that_fails_for_one_pod_spares_the_others():
    seen = []

    def changed(item):
        seen.append(1 / (item.metadata.name != "odd") and item.metadata.name)

    stream = [event("DELETED", pod("a", 2)), event("ADDED", pod("b", 3)), 60]
    client = ScriptedClient([pod_list(pod("odd"), pod("a"))], [stream, IDLE])
    watch = Watch(client, "/pods", Pod, changed=changed, deleted={}.pop, skipped=lambda _: 1 / 0)
    async with running(watch.run()):
        await sleep(100)
    assert (seen, client.listed) == (["a", "b"], 1)
    assert [(each.name, each.node_name) for each in watch.unreadable.values()] == [("ml/odd", "n1")]


@pytest.mark.parametrize("outage", [DOWN, [failure(500, "etcd is down")]])
@on_virtual_time
async def test_it_says_how_long_it_has_been_broken_and_backs_off(outage, caplog):
    client = ScriptedClient([pod_list()], [[10, DOWN], outage])
    mirror = Mirror(client, "/pods", Pod)
    async with running(mirror.run()):
        await sleep(310)
        assert (mirror.broken_s(), mirror.silent_s()) == pytest.approx((300, 310))
        assert len(client.watched_from) < 210 and len(caplog.messages) <= 2
        client.streams = [IDLE]
        await sleep(5)
        assert mirror.broken_s() == 0


@pytest.mark.parametrize("stream", [[], [70, DOWN]], ids=["ended at once", "never answered"])
@on_virtual_time
async def test_streams_that_bring_nothing_count_as_silence(stream):
    mirror = Mirror(ScriptedClient([pod_list()], [stream]), "/pods", Pod)
    async with running(mirror.run()):
        await sleep(200)
        assert mirror.silent_s() == pytest.approx(200)


@on_virtual_time
async def test_a_resync_is_complete_only_after_a_new_list():
    client = ScriptedClient([pod_list(pod("a")), DOWN, pod_list(pod("b"))], [IDLE])
    mirror = Mirror(client, "/pods", Pod)
    async with running(mirror.run()):
        await mirror.synced.wait()
        mirror.resync()
        await mirror.synced.wait()
        assert list(mirror.items) == ["uid-b"]
