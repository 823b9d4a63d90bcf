"""The controller's loops, on a virtual clock."""

import asyncio
import contextlib

from gpuctl.config.controller import ControllerSettings
from gpuctl.controller.metrics import Metrics
from gpuctl.controller.node_lifecycle import NodeLifecycle
from gpuctl.controller.retries import Retries
from gpuctl.controller.terminate import Terminator
from gpuctl.kube.events import Events
from gpuctl.objects.gpunodes import readiness
from gpuctl.objects.gpupods import HOLDING, REFUSED, GpuPod
from gpuctl.objects.meta import Loose, Object, typed
from gpuctl.runtime.health import Health
from tests.fake_api import FakeApi
from tests.testbed import specs
from tests.virtual_time import on_virtual_time, running

GPUNODES = "/apis/gpuctl.io/v1alpha1/gpunodes"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/gpuctl-system/leases"


@contextlib.asynccontextmanager
async def fleet(*names):
    api = FakeApi()
    nodes = NodeLifecycle(ControllerSettings(), api, Events(api, "test"), Metrics(), lambda: True)
    api.follow("nodes", Object, nodes.set_node, lambda o: nodes.remove_node(o.metadata.name))
    api.follow(
        "gpunodes", Loose, nodes.set_gpunode, lambda o: nodes.remove_gpunode(o.metadata.name)
    )
    api.follow("leases", Loose, lambda lease: nodes.set_lease(lease, news=True), lambda _: None)
    for name in names:
        api.store("/api/v1/nodes", {"metadata": {"name": name}})
        api.store(GPUNODES, {"metadata": {"name": name}})
    async with running(*(queue.run() for queue in nodes.queues)):
        yield api


async def beat(api, names, seconds):
    for _ in range(seconds // 10):
        for name in names:
            spec = {"renewTime": str(api.version)}
            api.store(LEASES, {"metadata": {"name": f"node.{name}"}, "spec": spec})
        await asyncio.sleep(10)


def ready(api, names):
    return [readiness(typed(api.objects[f"{GPUNODES}/{name}"], Loose, "")) for name in names]


@on_virtual_time
async def test_a_silent_agent_closes_its_node_alone_even_if_another_cannot_be_written():
    async with fleet(*"abcd") as api:
        api.fail("PATCH", "gpunodes/a/", 403)
        await beat(api, "abcd", 20)
        assert ready(api, "abcd") == [None, True, True, True]
        await beat(api, "abc", 60)
        assert ready(api, "abcd") == [None, True, True, False]
        assert api.events("d") == ["GpuAgentSilent"]
        assert api.count("PATCH", "gpunodes/a/") < 25  # and not one for each of the 160 verdicts
        api.heal()
        await beat(api, "abcd", 10)
        assert ready(api, "abcd") == [True] * 4


@on_virtual_time
async def test_a_deleted_node_leaves_nothing_even_through_an_outage():
    async with fleet("a", "b") as api:
        await beat(api, "ab", 10)
        api.fail("DELETE", "gpunodes/a", 500, times=3)
        api.remove("/api/v1/nodes/a")
        await asyncio.sleep(10)
        assert sorted(path.rpartition("/")[2] for path in api.objects) == ["b", "b", "node.b"]


@on_virtual_time
async def test_a_refused_pod_is_ended_once_and_one_that_cannot_be_does_not_stop_the_rest():
    api, ended = FakeApi(), []
    terminator = Terminator(api, Events(api, "test"), lambda: ended.append(1))
    api.fail("PATCH", "pods/stuck", 403)
    async with running(terminator.queue.run()):
        for name, state in {"stuck": REFUSED, "refused": REFUSED, "fine": HOLDING}.items():
            uid = api.create_pod(specs.pod(name, nodeName="a"))["metadata"]["uid"]
            report = GpuPod(namespace="default", name=name, pod_uid=uid, node="a", state=state)
            for _ in range(3):
                terminator.set_report(name, report)
                await asyncio.sleep(1)
    deadlines = {n: pod["spec"].get("activeDeadlineSeconds") for n, pod in api.pods.items()}
    assert (deadlines, ended) == ({"stuck": None, "refused": 1, "fine": None}, [1])


@on_virtual_time
async def test_liveness_fails_once_work_has_hung():
    api, health = FakeApi(), Health()
    terminator = Terminator(api, Events(api, "test"), lambda: None)
    health.queues = [terminator.queue]
    api.fail("GET", "pods/p", "hang")
    report = GpuPod(namespace="default", name="p", pod_uid="u", node="a", state=REFUSED)
    async with running(terminator.queue.run()):
        terminator.set_report("u", report)
        await asyncio.sleep(200)
        assert health.problem() is None
        await asyncio.sleep(200)
        assert health.problem() == "the work queue terminate has hung for 400 s"


@on_virtual_time
async def test_a_pod_is_touched_a_few_times_whenever_its_gpupod_asks():
    api = FakeApi()
    retries, path = Retries(api), "/api/v1/namespaces/default/pods/a"
    uid = api.create_pod(specs.pod("a", nodeName="n"))["metadata"]["uid"]
    api.fail("PATCH", path, 500, times=1)
    async with running(retries.queue.run()):
        for retry, touches in ((False, 0), (True, 4), (True, 4), (False, 4), (True, 7)):
            report = GpuPod(namespace="default", name="a", pod_uid=uid, node="n", retry=retry)
            retries.set_report("u", report)
            await asyncio.sleep(60)
            assert api.count("PATCH", path) == touches
