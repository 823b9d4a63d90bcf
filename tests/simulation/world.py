"""Playing a story: the cluster's parts on the virtual clock, with the oracle looking on."""

import asyncio
import contextlib
import json
import logging
import traceback
from collections import Counter
from unittest import mock

from gpuctl.config.serve import ServeSettings
from tests import virtual_time
from tests.running import as_stdin, run
from tests.server.autoscaler import Autoscaler
from tests.server.rig import GPUNODES, GPUQUEUES, NODES
from tests.simulation import workloads
from tests.simulation.api_server import (
    EPOCH_S,
    ApiServer,
    has_ended,
    is_ready,
    is_stopping,
    phase,
    pod_path,
)
from tests.simulation.claims import make_claim
from tests.simulation.dead_cards import CardFaults
from tests.simulation.kubelets import Kubelets
from tests.simulation.oracle import Oracle
from tests.simulation.replica import Replica
from tests.simulation.story import LONGEST_JOB_S, STORY_S
from tests.testbed import auditor, specs
from tests.virtual_time import now_s

_SETTLE_S, _ANSWER_S, _FINISH_S = 1900, 200, 30_000
_COPY_OF = "gpuctl.io/recreated-from"
_COPIES = "/api/v1/namespaces/gpuctl-system/configmaps"
_REACT_S = 0.01  # for a watch event, a read and a write
_GATED = {"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}
_PROFILES = [
    dict(zip(("name", "memoryMiB", "computeSlices", "size", "starts", "max"), row, strict=True))
    for row in (
        ("1g.10gb", 9984, 1, 1, list(range(7)), 7),
        ("2g.20gb", 20096, 2, 2, [0, 2, 4], 3),
        ("3g.40gb", 40448, 3, 4, [0, 4], 2),
        ("7g.80gb", 81152, 7, 8, [0], 1),
    )
]


def play(story):
    """The finished `World`. Its `oracle.violations` has the promises that were broken."""

    async def main():
        has_standby = any(step.what == "fail_over" for step in story.steps)
        async with World(story.settings).running(has_standby) as world:
            await world.play(story.steps)
        return world

    return virtual_time.run(main())


@contextlib.asynccontextmanager
async def staged(settings=None, has_standby=False, **cards_by_node):
    """A world for a test that takes the steps itself. It fails if a promise is broken."""
    async with World(settings or {}, longest_job_s=3000).running(has_standby) as world:
        for name, cards in cards_by_node.items():
            world.add_node(name, cards, "x")
        yield world
    assert not world.oracle.violations, world.oracle.violations


class World:
    """Its public methods from `add_node` on are the steps of a story."""

    def __init__(self, settings, longest_job_s=LONGEST_JOB_S):
        pools = (specs.pool("t4", maxNodes=2),) if settings.get("pools") else ()
        self.settings = ServeSettings(**settings | {"pools": pools})
        self.api = api = ApiServer()
        self.oracle, self.counts, self.log = Oracle(longest_job_s), Counter(), []
        self.evicted, self.workloads = [], {}
        self.kubelets, self._owners = Kubelets(self), {}
        self._card_faults = CardFaults(self)
        self._due, self._wake, self._is_stale = {}, asyncio.Event(), True
        self._removed, self._blameless, self._drained = {}, set(), set()
        api.listeners.append(self._see)
        self._lost, api.admit = {}, self._admit_copy
        api.on_removal, api.on_event = self._see_removal, self._see_event
        api.on_fault = lambda: self.oracle.outage(now_s(), now_s() + 70)

    @contextlib.asynccontextmanager
    async def running(self, has_standby=False):
        handler = _Crashes(self.oracle)
        logging.getLogger("gpuctl").addHandler(handler)
        self._tasks = []
        try:
            async with asyncio.TaskGroup() as self._group:
                self._replicas = [Replica(self) for _ in range(2 if has_standby else 1)]
                self._replicas[0].lead()
                self.spawn(self._control())
                self.spawn(self._card_faults.run())
                if self.settings.pools:
                    self.autoscaler = Autoscaler(self, t4=(2,))
                    self.spawn(self.autoscaler.run())
                yield self
                for task in self._tasks:
                    task.cancel()
                self.api.listeners.clear()
                for replica in self._replicas:
                    replica.watches.close()
        finally:
            logging.getLogger("gpuctl").removeHandler(handler)

    def spawn(self, coroutine):
        self._tasks.append(task := self._group.create_task(coroutine))
        return task

    async def play(self, steps):
        for step in steps:
            await asyncio.sleep(step.at_s - now_s())
            self.oracle.changed(now_s())
            getattr(self, step.what)(**step.arguments)
        await asyncio.sleep(STORY_S + _SETTLE_S - now_s())
        await self._compare_answers()
        await self._find_lost()
        await self._finish()

    async def wait(self, for_s):
        """For a test that has just taken some steps, and will take more."""
        self.oracle.changed(now_s())
        await asyncio.sleep(for_s)
        self.oracle.changed(now_s())

    @property
    def leader(self):
        return self._replicas[0]

    def ready(self, prefix=""):
        """By name, the node of each pod that is ready and is not being deleted."""
        pods = (p for name, p in self.api.pods.items() if name.startswith(prefix) and is_ready(p))
        return {p["metadata"]["name"]: p["spec"]["nodeName"] for p in pods if not is_stopping(p)}

    def ask(self, *arguments):
        """What a command prints as JSON, on a dump of this moment."""
        policy = "--policy", self.settings.chosen_policy or "lookahead"
        with mock.patch("time.time", return_value=EPOCH_S + now_s()):
            result = run(*arguments, *policy, "-o", "json", stdin=as_stdin(self._dump()))
        return json.loads(result.stdout)

    async def _compare_answers(self):
        dump, refused = self._dump(), self.api.refused_claims
        waiting = [p for p in dump if p["kind"] == "Pod" and not p["spec"].get("nodeName")]
        if waiting and not refused:
            report = self.ask("simulate", "-", "--preempt")
            placed = [pod["name"] for pod in report["pods"] if pod["state"] == "placed"]
            self.oracle.predicted(now_s(), placed)
            await asyncio.sleep(_ANSWER_S)
            self.observe()
            self.oracle.judge(now_s())

    async def _find_lost(self):
        lost = dict(self._lost)
        await asyncio.sleep(_ANSWER_S if lost else 0)
        if names := [o.name for uid, o in lost.items() if uid in self._lost and not o.is_removed]:
            self.oracle.broken(6, now_s(), f"{names} lost a race for CPU, and stayed lost")

    async def _finish(self):
        """All else goes, and then every Job that the nodes can hold must end, leaving nothing."""
        self.oracle.changed(now_s())
        self.api.heal()
        self.kubelets.releases_hung = True
        for name in sorted(self.kubelets.dead):
            self.kubelets.revive(name)
        self.kubelets.catch_up()
        self._card_faults.mend_all()
        for name in sorted(self._drained):
            self._uncordon(name)
        for name, workload in self.workloads.items():
            if not workload.runs_s:
                self.remove(name)
        await asyncio.sleep(60)
        while (late := self.oracle.unfinished()) and now_s() < _FINISH_S:
            await asyncio.sleep(60)
        if late:
            self.oracle.broken(6, now_s(), f"{late} never ran to the end")
        for job in (each for each in self.workloads.values() if each.runs_s):
            if counted := job.failed & self._blameless:
                self.oracle.broken(4, now_s(), f"{sorted(counted)} used up a backoffLimit")
        self._compare_ledgers()
        self.oracle.changed(now_s())
        for name in self.workloads:
            self.remove(name)
        await asyncio.sleep(700 if self.settings.consolidate else 100)
        left = [each.name for each in self._replicas[0].state.ledger.bookings()]
        left += [n["metadata"]["name"] for n in self.all(NODES) if "gpuctl.io/repack" in str(n)]
        left += [each["metadata"]["name"] for each in self.all(_COPIES)]
        if left:
            self.oracle.broken(6, now_s(), f"{left} are still held, with no pod left")

    def _compare_ledgers(self):
        self._replicas[0].resync()
        bound = (pod.bound for pod in self._replicas[0].state.pods.values() if pod.bound)
        held = {b.key: sorted((g.uuid, g.memory_mib) for g in b.grants) for b in bound if b.grants}
        stored = auditor.books(self.api.pods.values())
        if held != {key: sorted(each[1:3] for each in books) for key, books in stored.items()}:
            self.oracle.broken(1, now_s(), "the ledger is not what the records say")

    # The cluster's own doings.

    def all(self, collection):
        return [raw for path, raw in self.api.objects.items() if path.startswith(f"{collection}/")]

    def nodes(self):
        return [raw["metadata"]["name"] for raw in self.all(NODES)]

    def change(self, name, **patch):
        self.api.change(pod_path(self.api.pods[name]), patch)

    def delete(self, *names):
        for name in names:
            self.api.remove(pod_path(self.api.pods[name]))

    def owner_of(self, pod):
        return self._owners.get(pod["metadata"]["name"])

    async def create(self, pod, workload):
        await self._admit(pod)
        self._owners[pod["metadata"]["name"]] = workload
        self.api.create_pod(pod)

    async def _admit(self, pod):
        await self._replicas[-1].admit(pod)
        if pod["spec"].get("schedulingGates"):
            pod["status"] = {"conditions": [_GATED]}

    async def _admit_copy(self, pod):
        if self.owner_of(pod):  # and is no placeholder
            self.oracle.changed(now_s())
            await self._admit(pod)

    def turned_away(self, pod):
        """A Job must not count it if `serve` is there to see it, and a bare pod must come back."""
        owner, uid = self.owner_of(pod), pod["metadata"]["uid"]
        self.counts["lost races"] += 1
        self.oracle.changed(now_s())
        if owner.kind is None:
            self._lost[uid] = owner
        else:
            self.spawn(self._excuse_if_up(owner, uid))

    async def _excuse_if_up(self, owner, uid):
        await asyncio.sleep(_REACT_S)
        is_counted_first = owner.runs_s and uid in owner.failed
        await asyncio.sleep(1)
        if not (is_counted_first or self.oracle.was_out(now_s() - 1, now_s())):
            self._blameless.add(uid)

    def preempted(self, pod):
        self._see_removal(pod, "deleted")
        self._see_event({"involvedObject": pod["metadata"], "reason": "Preempted"})

    def _see(self, plural, raw, gone):
        self._is_stale = True
        self._wake.set()
        if plural == "pods":
            if owner := self.owner_of(raw):
                is_new = raw["metadata"]["name"] not in owner.pods
                if is_new and owner.terms.get("claims"):
                    self.spawn(make_claim(self.api, raw))
                owner.see(raw, gone)
                self._due[owner.name] = owner
            if not gone:
                self._lost.pop(raw["metadata"].get("annotations", {}).get(_COPY_OF), None)
                self.kubelets.see(raw)
                self._card_faults.see(raw)
            where = raw["spec"].get("nodeName", "")
            said = "gone" if gone else "stopping" if is_stopping(raw) else phase(raw)
            self._note(raw["metadata"]["name"], f"{said} {where}")
        elif plural == "gpunodes":
            self.oracle.changed(now_s())

    def _note(self, name, words):
        if self._removed.get(name) != words:
            self._removed[name] = words
            self.log.append(f"{now_s():9.3f} {name} {words}")

    def _see_removal(self, pod, how):
        if self.owner_of(pod) and not (is_stopping(pod) or has_ended(pod)):
            self.observe()
            self._blameless.add(pod["metadata"]["uid"])
            self.counts["evictions"] += 1
            self.evicted.append(pod["metadata"]["name"])
            self.oracle.evicted(now_s(), pod, is_forced=not self.api.may_evict(pod))

    def _see_event(self, event):
        about = event["involvedObject"]
        self.log.append(f"{now_s():9.3f} {about['name']} event {event['reason']}")
        self.oracle.event(now_s(), about["uid"], event["reason"])

    def _dump(self):
        kinds = ("Node", "GpuNode", "GpuQueue", "Pod", "PodDisruptionBudget", "Namespace", "GpuPod")
        return [raw for _, raw in sorted(self.api.objects.items()) if raw.get("kind") in kinds]

    def observe(self):
        if self._is_stale:
            self._is_stale = False
            self.oracle.observe(now_s(), self._dump())

    async def _control(self):
        """The workloads' controllers react a moment after each change."""
        self.spawn(self._judge())
        while True:
            await self._wake.wait()
            await asyncio.sleep(0.2)
            self._wake.clear()
            due, self._due = self._due, {}
            for workload in due.values():
                if not workload.is_removed:
                    await workload.sync()
            self.observe()

    async def _judge(self):
        while True:
            await asyncio.sleep(60)
            self.observe()
            self.oracle.judge(now_s())

    def _after(self, for_s, action, *arguments):
        async def later():
            await asyncio.sleep(for_s)
            self.oracle.changed(now_s())
            action(*arguments)

        if for_s is not None:
            self.spawn(later())

    def _add(self, kind, name, **terms):
        self.workloads[name] = self._due[name] = kind(self, name, **terms)
        self._wake.set()

    # Steps. One that names something which a shrunken story lacks does nothing.

    def add_node(self, name, cards, rack, sliced=False, labels=None):
        devices = specs.devices(name, cards)
        if sliced:
            devices = specs.devices(name, cards, 81559, "NVIDIA H100 80GB HBM3")
            devices = [each | {"mig": {"profiles": _PROFILES}} for each in devices]
        self.api.store(NODES, specs.node(name, devices, labels={"rack": rack, **(labels or {})}))
        self.api.store(GPUNODES, specs.gpunode(name, devices, handOff=self.settings.hand_off))

    def add_queue(self, name, guaranteed=None, limit=None, min_runtime_s=0, **spec):
        quota = {k: v for k, v in (("guaranteed", guaranteed), ("limit", limit)) if v is not None}
        made = specs.gpuqueue(name, quota, minRuntimeSeconds=min_runtime_s)
        made["spec"] |= spec
        self.api.store(GPUQUEUES, made)

    def exempt(self, namespace):
        metadata = {"name": namespace, "labels": {"gpuctl.io/reclaim-exempt": "true"}}
        made = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.api.store("/api/v1/namespaces", made)

    def add_pod(self, **terms):
        self._add(workloads.Workload, **terms)

    def add_deployment(self, **terms):
        self._add(workloads.Deployment, **terms)

    def add_stateful_set(self, **terms):
        self._add(workloads.StatefulSet, **terms)

    def add_job(self, **terms):
        self._add(workloads.Job, **terms)

    def roll(self, name):
        if workload := self.workloads.get(name):
            workload.version += 1
            self._due[name] = workload
            self._wake.set()

    def break_image(self, name):
        """Its new pods never become ready."""
        if workload := self.workloads.get(name):
            workload.starts = False

    def remove(self, name):
        if (workload := self.workloads.get(name)) and not workload.is_removed:
            workload.remove()

    def wake_up(self, name):
        """Its pods work again."""
        for pod in self.workloads[name].live() if name in self.workloads else ():
            if pod["spec"].get("nodeName"):
                self.kubelets.report_idle(pod, is_idle=False)

    def delete_a_pod(self, name):
        for pod in self.workloads[name].live()[:1] if name in self.workloads else ():
            self.api.terminate(pod)

    def take_cpu(self, name, times=1):
        """Another scheduler's pods get to the nodes just before its next ones do."""
        self.kubelets.crowded[name] += times

    def kill_node(self, name, for_s=None):
        if name in self.nodes():
            self.counts["dead nodes"] += 1
            self.kubelets.kill(name)
            self._after(for_s, self.kubelets.revive, name)

    def kill_card(self, name, index, for_s=None):
        if uuid := self._card_faults.kill(name, index):
            self.counts["dead cards"] += 1
            self._after(for_s, self._card_faults.mend, name, uuid)

    def drain(self, name, for_s=None):
        """As `kubectl drain` does, with one try for each pod."""
        if name in self.nodes():
            self.counts["drains"] += 1
            self._drained.add(name)
            self.api.change(f"{NODES}/{name}", {"spec": {"unschedulable": True}})
            for pod in list(self.api.pods.values()):
                is_there = pod["spec"].get("nodeName") == name and not has_ended(pod)
                if is_there and self.api.may_evict(pod):
                    self.api.terminate(pod)
            self._after(for_s, self._uncordon, name)

    def _uncordon(self, name):
        self.api.change(f"{NODES}/{name}", {"spec": {"unschedulable": None}})

    def refuse_claims(self, namespace, for_s):
        if self.settings.hand_off == "dra":
            self.api.refused_claims.add(namespace)
            self.oracle.hinder(namespace, now_s(), now_s() + for_s + 70)
            self._after(for_s, self.api.refused_claims.discard, namespace)
            self._after(for_s + 70, self._wake.set)  # by then each claim has been tried again

    def fail(self, method, part, how, times):
        self.api.fail(method, part, how, times)

    def lag(self, for_s):
        watches = self._replicas[0].watches
        watches.lagging = True
        self.oracle.outage(now_s(), now_s() + for_s)

        def catch_up():
            watches.lagging = False
            watches.deliver()

        self._after(for_s, catch_up)

    def crash(self, for_s):
        self.counts["crashes"] += 1
        self._replicas[0].kill()
        self._replicas[0] = Replica(self)
        self._lead_in(for_s)

    def fail_over(self, for_s):
        self.counts["failovers"] += 1
        self._replicas[0].stand_by()
        self._replicas.reverse()
        self._lead_in(for_s)

    def _lead_in(self, for_s):
        self._term = term = object()
        self.oracle.outage(now_s(), now_s() + for_s + 15)
        self._after(for_s, lambda: self._term is term and self._replicas[0].lead())


class _Crashes(logging.Handler):
    """`serve` logs an unexpected exception and goes on, which must not hide it."""

    def __init__(self, oracle):
        super().__init__()
        self._oracle = oracle

    def emit(self, record):
        if record.exc_info:
            where = traceback.format_tb(record.exc_info[2])[-3:]
            self._oracle.broken(0, now_s(), f"{record.exc_info[1]!r:.200}\n{''.join(where)}")
