"""Pods come and go on real kubelets while things break: ``python -m benchmarks.faults``.

The seed fixes the pods and the order of the faults, though not the moments at which they strike.
"""

import argparse
import contextlib
import itertools
import json
import random
import time
from collections import Counter, defaultdict

from tabulate import tabulate

from benchmarks.agent_kills import HEADER, AgentKills
from gpuctl.kube import paths
from tests.testbed import auditor, specs
from tests.testbed.cluster import ApiFailure, Cluster
from tests.testbed.proxy import FaultyApi
from tests.testbed.replicas import Replica
from tests.testbed.waiting import eventually
from tests.testbed.world import QUICK_AGENT, check_invariants

OWNER, LIMIT, CARD_MIB = "owner", 3, 14972  # a team with a queue; all other pods only borrow
IN_FLIGHT = 30  # more than the cards hold, so that some always wait
# A container reports what it saw through its termination message, which outlasts its log.
REPORT = f"{specs.SHOW_DEVICES} >/dev/termination-log; sleep {{}}"


class Run:
    def __init__(self, cluster, api, seed, hand_off):
        self.cluster, self.api, self.random = cluster, api, random.Random(seed)
        self.outcomes, self.struck, self.violations = Counter(), Counter(), set()
        self.paused, self.by_dra, flags = None, hand_off == "dra", ("--hand-off", hand_off)
        cluster.install_crds()
        self.kills = AgentKills(cluster)
        for name in ("gpuctl-system", OWNER):
            cluster.add_namespace(name)
        cluster.post(paths.gpuqueues(), specs.gpuqueue(OWNER, {"guaranteed": 2, "limit": LIMIT}))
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

    def active(self):
        def find():
            self.revive()
            return next((r for r in self.replicas if r is not self.paused and r.is_active()), None)

        return eventually(find, "an active replica")

    def revive(self):
        for replica in self.replicas:
            replica.revive()
        for process in (*self.agents, *self.controllers):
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
        self.kills.killed(f"node-{number}")

    def delete_preemptors(self):
        """They are gone by about the time that kube-scheduler asks about them."""
        for pause_s in (0, 0.02, 0.1, 0.3):
            pod = specs.pod("ghost", memory="14000Mi", priorityClassName="urgent")
            with contextlib.suppress(ApiFailure):
                self.cluster.create_pod(specs.with_claim(pod) if self.by_dra else pod)
                time.sleep(pause_s)
            eventually(lambda: not self.cluster.delete(paths.pods("default", "ghost")))

    def restart_kubelet(self):
        number = self.random.choice((1, 2))
        # A new kubelet turns pods away too, until the agent has registered with it.
        self.kills.other_cause(f"node-{number}")
        self.cluster.restart_kubelet(number)

    def kill_controllers(self):
        for controller in self.controllers:
            controller.kill()

    def card_fault(self):
        path = self.cluster.state / f"agent-{self.random.choice((1, 2))}/emulator/faults.json"
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"cards": {self.random.randrange(4): {"lost": True}}}))
        draft.replace(path)

    FAULTS = (
        *(kill_serve, kill_replica, pause_leader, late_bindings, api_errors, deaf_watches),
        *(restart_api_server, kill_agent, restart_kubelet, kill_controllers, card_fault),
        delete_preemptors,
    )

    def heal(self):
        if self.paused:
            self.paused.resume()
        if self.api.deaf:
            self.api.expire_watches()
        self.paused, self.api.deaf = None, False
        self.api.release_held()
        for path in self.cluster.state.glob("agent-*/emulator/faults.json"):
            path.unlink()

    def pod(self, number, seed):
        draw = random.Random(f"{seed} {number}")

        def container(name, seconds):
            limits = draw.choice(
                [{"memory": f"{draw.randrange(1000, 9000)}Mi"}] * 4 + [{"compute": 30}, {}]
            )
            return specs.container(name, **limits, command=["sh", "-c", REPORT.format(seconds)])

        inits = [container("init", 0)] if number % 5 == 0 else []
        # Of every twenty pods, four are the owner's, and three of each team are a group.
        written = {"namespace": OWNER} if number % 20 < 4 else {}
        if number % 10 < 3:
            written |= specs.member(f"g{number // 10}", 3)
        made = specs.pod(
            f"p{number}",
            container("main", draw.choice((0, 1, 2))),
            init=inits,
            restartPolicy="Never",
            **written,
        )
        return specs.with_claim(made) if self.by_dra else made

    def inspect(self):
        """Audit, and clear away the pods that have ended. Returns the others' names."""
        cluster = self.cluster
        gpupods = cluster.items(paths.gpupods())  # first, so that their pods' records are there
        pods = cluster.items(paths.pods())
        described = [each for each in cluster.items(paths.gpunodes()) if "status" in each]
        self.violations.update(auditor.overbooked(pods, described))
        self.violations.update(auditor.mishanded(pods, gpupods))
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

    def run(self, seed, pod_count, fault_count, only):
        order = random.Random(seed)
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
                    self.cluster.create_pod(self.pod(created, seed))
                    created, moved_at, live = created + 1, time.monotonic(), ["new"]
            # A fault that stops all progress, such as a deaf watch, ends after ten seconds.
            idle_s = time.monotonic() - moved_at
            if created * fault_count > self.struck.total() * pod_count:
                self.heal()
                fault = next(faults)
                self.struck[fault.__name__] += 1
                fault(self)
                moved_at = time.monotonic()
            elif idle_s > 180:
                self.violations.add(f"these never ended: {live}")
                return
            elif idle_s > 10:
                self.heal()
            time.sleep(0.3)
        self.heal()
        self.api.heal()
        check_invariants(self.cluster, serve := self.active().serve)
        eventually(lambda: serve.metric("gpuctl_card_pods") == 0, "every card to be free")


def fault_run(cluster, seed, pods, faults, hand_off="device-plugin", only=None):
    with FaultyApi(cluster) as api:
        run = Run(cluster, api, seed, hand_off)
        with run.kills:
            run.run(seed, pods, faults, only)
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=204)
    parser.add_argument("--hand-off", choices=["device-plugin", "dra"], default="device-plugin")
    parser.add_argument("--only", choices=[each.__name__ for each in Run.FAULTS])
    with Cluster(kubelets=2) as testbed:
        done = fault_run(testbed, **vars(parser.parse_args()))
    print(f"Faults: {dict(done.struck)}\nPods: {dict(done.outcomes)}")
    print(f"Agent kills:\n{tabulate(done.kills.rows(), HEADER, tablefmt='rst')}")
    print(f"Violations: {sorted(done.violations)}")
    raise SystemExit(bool(done.violations))
