"""Pods come and go on real kubelets while things break, for a test and for `benchmarks.faults`.

The seed fixes the pods and the order of the faults, though not the moments at which they strike.
"""

import contextlib
import itertools
import json
import random
import time
from collections import Counter, defaultdict

from gpuctl.kube import paths
from tests.cluster.services import Service
from tests.cluster.witness import Witness
from tests.testbed import auditor, specs
from tests.testbed.cluster import ApiFailure
from tests.testbed.proxy import FaultyApi
from tests.testbed.replicas import Replica
from tests.testbed.waiting import eventually
from tests.testbed.world import QUICK_AGENT, check_invariants

OWNER, LIMIT, CARD_MIB = "owner", 3, 14972  # a team with a queue
SHOP = "shop"  # another, with a service; the pods of no team only borrow
IN_FLIGHT = 30  # more than the cards hold, so that some always wait
# A container reports what it saw through its termination message, which outlasts its log.
REPORT = f"{specs.SHOW_DEVICES} >/dev/termination-log; sleep {{}}"
_LONGEST_JOB_S = 30  # with the time that a busy kubelet takes to start and stop it
_TAKEOVER_S = 15


class Run:
    def __init__(self, cluster, api, witness, seed, hand_off):
        self.cluster, self.api, self.random = cluster, api, random.Random(seed)
        self.witness, self.strikes = witness, []  # each strike's time, fault and node
        self._seed, self.dead, self.cordoned, self._out_since_s = seed, None, None, None
        self.outcomes, self.struck, self.violations = Counter(), Counter(), set()
        self.paused, self.by_dra, flags = None, hand_off == "dra", ("--hand-off", hand_off)
        for name in ("gpuctl-system", OWNER, SHOP):
            cluster.add_namespace(name)
        cluster.post(paths.gpuqueues(), specs.gpuqueue(OWNER, {"guaranteed": 2, "limit": LIMIT}))
        cluster.post(paths.gpuqueues(), specs.gpuqueue(SHOP, {"guaranteed": 1, "limit": 2}))
        urgent = {"metadata": {"name": "urgent"}, "value": 100}
        cluster.post("/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
        self.agents = [
            cluster.agent(
                n, "4xt4", *QUICK_AGENT, *flags, "--state-dir", cluster.state / f"agent-{n}"
            )
            for n in (1, 2)
        ]
        self.controllers = [
            cluster.controller("--grace-seconds", 10, "--leader-lease-seconds", 4) for _ in range(2)
        ]
        self.replicas = [
            Replica(cluster, name, "--kubeconfig", api.kubeconfig, *flags, dra=self.by_dra)
            for name in ("one", "two")
        ]
        # Under DRA each pod needs a claim of its own, and there is no webhook here to name one.
        self.web = None
        if not self.by_dra:
            self.web = Service(cluster, SHOP, "web", 2, may_lose=1, memory="4000Mi")

    def active(self):
        def find():
            self.revive()
            return next((r for r in self.replicas if r is not self.paused and r.is_active()), None)

        return eventually(find, "an active replica")

    def revive(self):
        for replica in self.replicas:
            replica.revive()
        agents = (each for number, each in enumerate(self.agents, 1) if number != self.dead)
        for process in (*agents, *self.controllers):
            if not process.running:
                process.start()

    # Faults. Each is undone, if it needs undoing, when the next one strikes.

    def kill_serve(self):
        self.active().serve.kill()

    def kill_replica(self):
        replica = self.active()
        replica.scheduler.kill()
        replica.serve.kill()

    def pause_leader(self):
        self.paused = self.active()
        self.paused.pause()

    def late_bindings(self):
        self.api.fail("/binding", "held", times=2)
        self.api.fail("/binding", "lands", times=2)

    def api_errors(self):
        for status in (409, 429, 500, 503):
            self.api.fail("/binding", status)

    def deaf_watches(self):
        self.api.deaf = True

    def restart_api_server(self):
        self.cluster.sh("stop", "apiserver")
        self.cluster.sh("start", "apiserver")

    def kill_agent(self):
        self.agents[(number := self.random.choice((1, 2))) - 1].kill()
        return number

    def delete_preemptors(self):
        """They are gone by about the time that kube-scheduler asks about them."""
        for pause_s in (0, 0.02, 0.1, 0.3):
            pod = specs.pod("ghost", memory="14000Mi", priorityClassName="urgent")
            with contextlib.suppress(ApiFailure):
                self.cluster.create_pod(specs.with_claim(pod) if self.by_dra else pod)
                time.sleep(pause_s)
            eventually(lambda: not self.cluster.delete(paths.pods("default", "ghost")))

    def restart_kubelet(self):
        self.cluster.restart_kubelet(number := self.random.choice((1, 2)))
        return number

    def kill_node(self, number=None):
        """A power cut."""
        self.dead = number or self.random.choice((1, 2))
        self.agents[self.dead - 1].kill()
        self.cluster.sh("stop", f"node-{self.dead}")
        return self.dead

    def drain(self, number=None):
        """As `kubectl drain` does, with one try for each pod."""
        self.cordoned = f"node-{number or self.random.choice((1, 2))}"
        self.cluster.patch(paths.nodes(self.cordoned), {"spec": {"unschedulable": True}})
        there = self.cluster.items(f"{paths.pods()}?fieldSelector=spec.nodeName={self.cordoned}")
        for metadata in (pod["metadata"] for pod in filter(auditor.is_live, there)):
            self.witness.drained.add(metadata["uid"])
            about = {key: metadata[key] for key in ("namespace", "name")}
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": about}
            with contextlib.suppress(ApiFailure):  # its budget forbids it, or it has gone
                self.cluster.post(f"{paths.pods(**about)}/eviction", eviction)

    def roll_out(self):
        if self.web:
            self.web.roll()

    def kill_controllers(self):
        for controller in self.controllers:
            controller.kill()

    def card_fault(self):
        path = self.cluster.state / f"agent-{self.random.choice((1, 2))}/emulator/faults.json"
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"cards": {self.random.randrange(4): {"lost": True}}}))
        draft.replace(path)

    OUTAGES = (
        *(kill_serve, kill_replica, pause_leader, late_bindings, api_errors, deaf_watches),
        restart_api_server,
    )
    """While these last, `serve` may be down or behind."""
    FAULTS = (
        *OUTAGES,
        *(kill_agent, restart_kubelet, kill_controllers, card_fault, delete_preemptors),
        *(kill_node, drain, roll_out),
    )

    def strike(self, fault, *arguments):
        self.struck[fault.__name__] += 1
        self.witness.changed()
        began_s = self.witness.now_s()
        if fault in self.OUTAGES:
            self._out_since_s = began_s
        self.strikes.append((began_s, fault.__name__, fault(self, *arguments)))

    def heal(self):
        if self._out_since_s is not None:
            self.witness.outage(self._out_since_s, self.witness.now_s() + _TAKEOVER_S)
        if self.dead:
            self.cluster.sh("start", f"node-{self.dead}")
        if self.cordoned:
            self.cluster.patch(paths.nodes(self.cordoned), {"spec": {"unschedulable": None}})
        self.dead = self.cordoned = self._out_since_s = None
        if self.paused:
            self.paused.resume()
        if self.api.deaf:
            self.api.expire_watches()
        self.paused, self.api.deaf = None, False
        self.api.release_held()
        for path in self.cluster.state.glob("agent-*/emulator/faults.json"):
            path.unlink()

    def pod(self, number):
        draw = random.Random(f"{self._seed} {number}")

        def container(name, seconds):
            limits = draw.choice(
                [{"memory": f"{draw.randrange(1000, 9000)}Mi"}] * 4 + [{"compute": 30}, {}]
            )
            return specs.container(name, **limits, command=["sh", "-c", REPORT.format(seconds)])

        # The oracle adds up a pod's containers, so none in a queue has an init container.
        inits = [container("init", 0)] if number % 5 == 4 else []
        # Of every twenty pods, four are the owner's, and three of each team are a group.
        written = {"namespace": OWNER} if number % 20 < 4 else {}
        if number % 10 < 3:
            written |= specs.member(f"g{number // 10}", 3)
        if number % 3:  # a group has members on both paths
            written["schedulerName"] = "gpuctl-direct"
        made = specs.pod(
            f"p{number}",
            container("main", draw.choice((0, 1, 2))),
            init=inits,
            restartPolicy="Never",
            **written,
        )
        return specs.with_claim(made) if self.by_dra else made

    def inspect(self):
        """Audit, and clear away the pods that have ended. Returns the names of those that will."""
        cluster = self.cluster
        gpupods = cluster.items(paths.gpupods())  # first, so that their pods' records are there
        pods = cluster.items(paths.pods())
        described = [each for each in cluster.items(paths.gpunodes()) if "status" in each]
        self.violations.update(auditor.overbooked(pods, described))
        self.violations.update(auditor.mishanded(pods, gpupods))
        pods = [pod for pod in pods if "ownerReferences" not in pod["metadata"]]
        for pod in itertools.filterfalse(auditor.is_live, pods):
            status, record = pod["status"], auditor.record_of(pod)
            for each in (
                *status.get("initContainerStatuses", ()),
                *status.get("containerStatuses", ()),
            ):
                ended = each["state"].get("terminated", {})
                if ended.get("exitCode") and "reason" not in status:
                    why = f"{ended.get('reason')}: {ended.get('message', '').strip()}"
                    print(f"{auditor.key(pod)}/{each['name']} failed: {why}", flush=True)
                wanted = "".join(
                    f"{d['uuid']}/{d['memoryMiB']}\n" for d in record.get(each["name"], ())
                )
                if ended.get("exitCode") == 0 and ended.get("message") != wanted:
                    self.violations.add(
                        f"{auditor.key(pod)} saw {ended.get('message')!r}, not {wanted!r}"
                    )
            self.delete(pod)
            self.outcomes[status.get("reason", status["phase"])] += 1
            if self.by_dra and status["phase"] == "Failed" and "reason" in status:
                self.violations.add(f"{auditor.key(pod)} was turned away: {status.get('message')}")
        live = list(filter(auditor.is_live, pods))
        if (held := auditor.cards_held(live, OWNER, CARD_MIB)) > LIMIT + 1e-6:
            self.violations.add(f"the queue {OWNER} holds {held} cards")
        self.tend_groups(live)
        return [pod["metadata"]["name"] for pod in live]

    def tend_groups(self, pods):
        """Give up a group that has lost a member before it could start, as its controller would."""
        groups = defaultdict(list)
        for pod in pods:
            groups[pod["metadata"].get("labels", {}).get("gpuctl.io/group")].append(pod)
        for name, members in groups.items():
            waiting = [pod for pod in members if not pod["spec"].get("nodeName")]
            if name and len(members) == len(waiting) < 3 and int(name[1:]) * 10 + 3 <= self.created:
                self.outcomes["GroupGivenUp"] += len(waiting)
                for pod in waiting:
                    self.delete(pod)

    def delete(self, pod):
        self.cluster.delete(paths.pods(pod["metadata"]["namespace"], pod["metadata"]["name"]))

    def churn(self, pod_count, fault_count, only=None):
        order = random.Random(self._seed)
        kinds = [each for each in self.FAULTS if only in (None, each.__name__)]
        rounds = (order.sample(kinds, len(kinds)) for _ in itertools.count())
        faults = itertools.islice(itertools.chain.from_iterable(rounds), fault_count)
        created, moved_at, live = 0, time.monotonic(), ["unknown"]
        self.active()
        while created < pod_count or live or self.struck.total() < fault_count:
            self.revive()
            with contextlib.suppress(ApiFailure):
                self.created = created
                live = self.inspect()
                for _ in range(min(IN_FLIGHT - len(live), pod_count - created)):
                    self.cluster.create_pod(self.pod(created))
                    created, moved_at, live = created + 1, time.monotonic(), ["new"]
            # A fault that stops all progress, such as a deaf watch, ends after ten seconds.
            idle_s = time.monotonic() - moved_at
            if created * fault_count > self.struck.total() * pod_count:
                self.heal()
                self.strike(next(faults))
                moved_at = time.monotonic()
            elif idle_s > 180:
                self.violations.add(f"these never ended: {live}")
                return
            elif idle_s > 10:
                self.heal()
            time.sleep(0.3)
        self.heal()
        self.api.heal()
        self.revive()
        if self.web:
            eventually(self.web.is_whole, "the service's last rollout")

    def finish(self):
        check_invariants(self.cluster, serve := self.active().serve)
        if self.web:
            self.web.remove()
        eventually(lambda: serve.metric("gpuctl_card_pods") == 0, "every card to be free")


@contextlib.contextmanager
def fault_run(cluster, seed, hand_off="device-plugin"):
    """A `Run`. When the block has ended, its `violations` include the oracle's."""
    cluster.install_crds()
    with FaultyApi(cluster) as api, Witness(cluster, _LONGEST_JOB_S) as witness:
        yield (run := Run(cluster, api, witness, seed, hand_off))
        run.finish()
    run.violations.update(witness.verdict())
