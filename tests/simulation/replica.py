"""One replica: the real `serve`, but for its sockets, and a kube-scheduler while it leads."""

import asyncio
from collections import Counter

from gpuctl.errors import RunError
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.leadership import Leadership
from gpuctl.server.webhook.review import Admission
from gpuctl.server.webhook.steps import Webhook
from tests.server.rig import wire
from tests.simulation.api_server import EPOCH_S, Watches
from tests.simulation.kube_scheduler import KubeScheduler
from tests.virtual_time import now_s

_MOST_STEPS = 2000  # in one second


class Replica:
    def __init__(self, world):
        self._world, self._api, self.watches = world, world.api, Watches(world.api)
        self.state = ClusterState(world.settings.chosen_policy or "lookahead", now_s)
        self.state.epoch_s = EPOCH_S
        self._leadership, self._scheduler, self._leads = None, None, asyncio.Event()
        self.serve = wire(
            world.settings, self._api, self.watches, self.state, self.why_not, self._leads.wait
        )
        cycle = self.serve.scheduler.driver.cycle
        self._step, cycle.step, self._steps = cycle.step, self._counted_step, Counter()
        self._is_restless = False
        self._webhooks = Webhook(world.settings, self._api, self.state).steps()
        self._api.listeners.append(self._see)
        self.synced = asyncio.Event()
        self.synced.set()
        self._tasks, self._term = [world.spawn(each) for each in self.serve.loops()], None

    def _counted_step(self, before=None):
        """The clock stands still while the cycle runs, so one that never rests must be stopped."""
        self._steps[second := int(now_s())] += 1
        if self._steps[second] == _MOST_STEPS:
            self._world.oracle.broken(0, now_s(), "the cycle does not come to rest")
            self._is_restless = True
        if not self._is_restless:
            return self._step(before)
        self.state.timers.run_until(self.state.wall_s())
        return None

    def why_not(self):
        return self._leadership.problem() if self._leadership else "this replica is a standby"

    def lead(self):
        self.resync()
        self._leads.set()
        self._leadership = Leadership(self._api, self.state, self, "gpuctl-system", "")
        self._scheduler = KubeScheduler(self._api, self, self._world.preempted)
        self._term = [self._world.spawn(self._leadership.run())]
        self._term.append(self._world.spawn(self._scheduler.run()))

    def stand_by(self):
        """Its kube-scheduler loses the Lease and exits, and `serve` runs on."""
        for task in self._term or ():
            task.cancel()
        self._leadership = self._scheduler = self._term = None
        self._leads.clear()

    def kill(self):
        self.stand_by()
        self._api.listeners.remove(self._see)
        self.watches.close()
        for task in self._tasks:
            task.cancel()

    def resync(self):
        """As the pod watch, for `Leadership`."""
        self.watches.deliver()

    def _see(self, plural, raw, gone):
        self.watches.tell(plural, raw, gone)
        if self._scheduler:
            self._scheduler.see(plural, raw, gone)

    # What the API server and kube-scheduler call.

    async def admit(self, pod):
        asked = Admission("uid", pod, pod["metadata"]["namespace"])
        for path in ("/claims", "/admit") if "resourceClaims" in pod["spec"] else ("/admit",):
            await self._webhooks[path](asked)

    def filter(self, pod, nodes):
        if problem := self.why_not():
            raise RunError(problem)
        return self.serve.scheduler.filter.filter(pod, nodes).nodes

    def preempt(self, pod, proposals):
        return {} if self.why_not() else self.serve.scheduler.preempt.revise(pod, proposals)

    async def bind(self, pod, node):
        await self.serve.scheduler.binder.bind(pod.namespace, pod.metadata.name, pod.uid, node)
