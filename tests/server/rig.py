"""All of `serve` but its sockets, over `FakeApi` and on the virtual clock.

::

    async with serving(a=(2,)) as rig:  # a node with two cards
        rig.create("p", memory="4Gi")
        assert await rig.schedule("p") == "a"
"""

import asyncio
import contextlib
from typing import NamedTuple

import msgspec

from gpuctl.config.serve import ServeSettings
from gpuctl.errors import InputError, RunError
from gpuctl.objects.activity import Activity
from gpuctl.objects.budgets import Budget
from gpuctl.objects.meta import Loose, Object, typed
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.controllers.mirror import StoredSlice
from gpuctl.server.informers import Informers
from gpuctl.server.metrics import Metrics
from gpuctl.server.scheduler import Scheduler
from tests.fake_api import FakeApi
from tests.testbed import auditor, specs
from tests.virtual_time import now_s

NODES, GPUNODES = "/api/v1/nodes", "/apis/gpuctl.io/v1alpha1/gpunodes"
GPUQUEUES = "/apis/gpuctl.io/v1alpha1/gpuqueues"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
SOFT = {
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
    ]
}


class Wired(NamedTuple):
    scheduler: Scheduler
    informers: Informers
    metrics: Metrics

    def loops(self):
        queues = (*self.scheduler.queues, *self.informers.queues)
        return [*(queue.run() for queue in queues), self.scheduler.repacker.run()]


def wire(settings, api, watches, state, why_not, until_active=None):
    """The parts of `serve`, which have seen all that exists. `watches.follow` feeds them."""
    informers, metrics = Informers(api, state, "gpuctl-system"), Metrics(state, why_not)
    serve = Scheduler(settings, api, state, informers, metrics, why_not, until_active)
    follow, budgets, sharing = watches.follow, state.disruptions, informers.sharing
    follow("nodes", NodeObject, informers.set_node, _by_name(informers.remove_node))
    follow("gpunodes", Loose, informers.set_gpunode, _by_name(informers.remove_gpunode))
    follow(
        "poddisruptionbudgets",
        Budget,
        budgets.set_budget,
        lambda budget: budgets.remove_budget(budget.key),
    )
    follow("gpuqueues", Loose, sharing.set_gpuqueue, _by_name(sharing.remove_gpuqueue))
    follow(
        "namespaces",
        Object,
        lambda each: state.rules.set_object("Namespace", msgspec.to_builtins(each)),
        lambda _: None,
    )
    follow(
        "gpupods",
        Activity,
        informers.set_activity,
        lambda each: state.set_idle(each.spec.pod_uid, None),
    )
    follow("pods", Pod, informers.set_pod, lambda pod: informers.remove_pod(pod.uid))
    follow(
        "leases",
        Loose,
        lambda each: each.metadata.name != "gpuctl-repack" or serve.repacker.set_lease(each),
        lambda _: None,
    )
    if mirror := serve.mirror:
        follow("resourceslices", StoredSlice, mirror.set_slice, _by_name(mirror.remove_slice))
        mirror.watch.synced.set()
    state.mark_synced()
    return Wired(serve, informers, metrics)


class Rig:
    """The test plays kube-scheduler, one call at a time. `why_not` makes `serve` a standby."""

    def __init__(self, settings):
        self.api, self.settings, self.why_not = FakeApi(), settings, None
        self._tasks = []

    async def start(self):
        """Start `serve`, which lists all that exists. One that runs is killed first."""
        await self.stop()
        self.state = ClusterState(clock=now_s)
        self.api.backlog.clear()
        wired = wire(self.settings, self.api, self.api, self.state, lambda: self.why_not)
        self.serve, self.informers, self.metrics = wired
        self.queues = (*self.serve.queues, *self.informers.queues)
        self._tasks = [asyncio.create_task(each) for each in wired.loops()]

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    # What the cluster does.

    def add_node(self, name, cards, hand_off="device-plugin", **written):
        self.api.store(NODES, specs.node(name, cards, **written))
        self.api.store(GPUNODES, specs.gpunode(name, cards, handOff=hand_off))

    def add_budget(self, name, labels, allowed):
        metadata = {"name": name, "namespace": "default"}
        spec, status = {"selector": {"matchLabels": labels}}, {"disruptionsAllowed": allowed}
        self.api.store(BUDGETS, {"metadata": metadata, "spec": spec, "status": status})

    def add_queue(self, name, *quotas, **spec):
        self.api.store(GPUQUEUES, specs.gpuqueue(name, *quotas, **spec))

    def create(self, name, *containers, **written):
        return typed(self.api.create_pod(specs.pod(name, *containers, **written)), Pod, "")

    def change(self, name, **patch):
        self.api.change(self.api.path_of(name), patch)

    def delete(self, *names):
        for name in names:
            self.api.remove(self.api.path_of(name))

    # What kube-scheduler does. A pod is given by its name, or as the version that it sends.

    def filter(self, pod, nodes=None):
        return self.serve.filter.filter(self.manifest(pod), nodes or self.nodes())

    async def bind(self, pod, node):
        """The reason for a refusal, or None."""
        pod = self.manifest(pod)
        try:
            await self.serve.binder.bind(pod.namespace, pod.metadata.name, pod.uid, node)
        except (InputError, RunError) as error:
            return str(error)
        return None

    async def schedule(self, pod, nodes=None):
        """Filter and bind. The pod's node, or None."""
        passed = self.filter(pod, nodes).nodes
        return passed[0] if passed and await self.bind(pod, passed[0]) is None else None

    async def run(self, name, node=None, **written):
        """Create a pod, and see it started."""
        self.create(name, **written)
        assert await self.schedule(name, node and [node]), name
        self.change(name, status={"phase": "Running"})

    def propose(self, pod, **victims_by_node):
        """The preempt verb, with victims by name."""
        uids = {name: raw["metadata"]["uid"] for name, raw in self.api.pods.items()}
        names = {uid: name for name, uid in uids.items()}
        proposals = {node: [uids[name] for name in each] for node, each in victims_by_node.items()}
        kept = self.serve.preempt.revise(self.manifest(pod), proposals)
        return {node: sorted(names[uid] for uid in each) for node, each in kept.items()}

    # What a test looks at.

    def all(self, collection):
        return [raw for path, raw in self.api.objects.items() if path.startswith(f"{collection}/")]

    def nodes(self):
        return [raw["metadata"]["name"] for raw in self.all(NODES)]

    def touches(self, name):
        return self.api.calls.count(("PATCH", self.api.path_of(name)))

    def writes(self):
        return sum(method != "GET" for method, _ in self.api.calls)

    def assumed(self):
        """By the name of each pod that has cards and no record yet, why it has them."""
        pods = (pod for pod in self.state.pods.values() if pod.manifest)
        return {
            pod.name: pod.reservation.reason.value if pod.reservation else "reserved"
            for pod in pods
            if pod.reservation or pod.assumed
        }

    def bookings(self):
        return {booking.uid: booking for booking in self.state.ledger.bookings()}

    def overbooked(self):
        return auditor.overbooked(list(self.api.pods.values()), self.all(GPUNODES))

    def manifest(self, pod):
        return typed(self.api.pods[pod], Pod, "") if isinstance(pod, str) else pod


@contextlib.asynccontextmanager
async def serving(settings=None, **cards_by_node):
    """Each node is given as the arguments of `specs.devices`: a count, and optionally a size."""
    rig = Rig(settings or ServeSettings())
    for name, shape in cards_by_node.items():
        rig.add_node(name, specs.devices(name, *shape))
    await rig.start()
    try:
        yield rig
    finally:
        await rig.stop()


def _by_name(remove):
    return lambda item: remove(item.metadata.name)
