"""The full fault run on real kubelets: ``python -m benchmarks.faults``.

Pods come and go while faults strike. Then scenes follow in which only one thing happens, for as
long as it takes, since the oracle can judge a wait only while nothing else changes.
"""

import argparse
import time
from collections import Counter

from tabulate import tabulate

from benchmarks import agent_kills
from gpuctl.kube import paths
from tests.cluster.fault_run import OWNER, SHOP, Run, fault_run
from tests.cluster.services import Service, add_job, running
from tests.simulation.oracle import GUARANTEE_S
from tests.testbed import specs
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

LAB = "lab"  # a team with a queue and no guarantee


class Scenes:
    """Each method from `reclaim` to `budgets` is a scene, and returns what it waits for."""

    def __init__(self, run):
        self._run, self._cluster, self._web = run, run.cluster, run.web
        self._cluster.add_namespace(LAB)
        self._cluster.post(paths.gpuqueues(), specs.gpuqueue(LAB, {"guaranteed": 0}))

    def play(self):
        """Yields each scene's description, and the seconds that its wait took."""
        run = self._run
        for scene in (self.reclaim, self.rollout, self.drain, self.dead_node, self.budgets):
            is_over, began_s = scene(), time.monotonic()
            run.witness.changed()
            eventually(is_over, scene.__name__, limit_s=GUARANTEE_S + 300, every_s=1)
            yield scene.__doc__, round(time.monotonic() - began_s)
            run.heal()
            run.revive()
            eventually(self._is_open, "both nodes", every_s=1)
        self._check_ends()

    def _is_open(self):
        for number in (1, 2):
            node = self._cluster.get(paths.nodes(f"node-{number}"))
            status = self._cluster.get(paths.gpunodes(f"node-{number}"))["status"]
            assert not node["spec"].get("taints")
            assert node["status"]["allocatable"]["gpuctl.io/gpu"] != "0"
            assert status["conditions"][0]["status"] == "True"
        return True

    def _runs(self, namespace, name, count):
        return lambda: len(running(self._cluster, namespace, name)) == count

    def _free_cards(self):
        samples = self._run.active().serve.samples()
        return sum(each.name == "gpuctl_card_pods" and not each.value for each in samples)

    def _node_of_the_service(self):
        return int(self._web.nodes()[0].removeprefix("node-"))

    def reclaim(self):
        """A guaranteed group starts on cards that a Job had borrowed"""
        free = self._free_cards()
        self._borrower = add_job(self._cluster, LAB, "sweep", free)
        eventually(self._runs(LAB, "sweep", free))
        self._trainer = add_job(self._cluster, OWNER, "train", 2)
        return self._runs(OWNER, "train", 2)

    def rollout(self):
        """A service rolls out, with every card taken"""
        self._trained = {p["metadata"]["uid"] for p in running(self._cluster, OWNER, "train")}
        free = self._free_cards()
        self._filler = Service(self._cluster, LAB, "fill", free, may_lose="100%", compute=100)
        eventually(self._filler.is_whole)
        self._run.strike(Run.roll_out)
        return self._web.is_whole

    def drain(self):
        """Its node is drained, within its budget"""
        now = {pod["metadata"]["uid"] for pod in running(self._cluster, OWNER, "train")}
        if now != self._trained:
            self._run.violations.add("a rollout cost another queue its guaranteed group")
        self._end_job(self._borrower)
        self._end_job(self._trainer)
        number = self._node_of_the_service()

        def is_drained():
            self._run.drain(number)
            return self._web.is_whole(without_node=f"node-{number}")

        self._run.strike(Run.drain, number)
        return is_drained

    def dead_node(self):
        """Its node loses power, and it runs on the other"""
        self._run.strike(Run.kill_node, number := self._node_of_the_service())
        return lambda: self._web.is_whole(without_node=f"node-{number}")

    def budgets(self):
        """A guaranteed group starts, although the borrowers' budgets allow no eviction"""
        self._filler.remove()
        eventually(lambda: not self._cluster.items(paths.pods(LAB)), every_s=1)
        self._outsider = Service(self._cluster, "default", "outsider", 2, may_lose=0, compute=100)
        eventually(self._outsider.is_whole)
        self._holder = Service(
            self._cluster, LAB, "hold", self._free_cards(), may_lose=0, compute=100
        )
        eventually(self._holder.is_whole)
        self._trainer = add_job(self._cluster, OWNER, "train-again", 2)
        return self._runs(OWNER, "train-again", 2)

    def _check_ends(self):
        events = self._cluster.items(paths.path("/api/v1", "events", LAB))
        if not any(each["reason"] == "ReclaimScheduled" for each in events):
            self._run.violations.add("no borrower was told that its budget would be overridden")
        if not self._web.is_whole():
            self._run.violations.add(f"the queue {SHOP} lost a pod within its guarantee")
        self._end_job(self._trainer)
        self._holder.remove()
        self._outsider.remove()

    def _end_job(self, path):
        if failed := self._cluster.get(path)["status"].get("failed"):
            self._run.violations.add(f"{path} has counted {failed} failures")
        self._run.witness.changed()
        self._cluster.call("DELETE", path, {"propagationPolicy": "Background"})


def main(seed, pods, faults, hand_off, only, scenes):
    with Cluster(kubelets=2) as cluster, fault_run(cluster, seed, hand_off) as run:
        run.churn(pods, faults, only)
        print(f"Faults: {dict(run.struck)}\nPods: {dict(run.outcomes)}", flush=True)
        for scene, took_s in Scenes(run).play() if scenes and run.web else ():
            print(f"{scene}: {took_s} s", flush=True)
    print(f"Agent kills:\n{tabulate(agent_kills.rows(run), agent_kills.HEADER, tablefmt='rst')}")
    print(f"Evictions: {dict(Counter(run.witness.evictions))}")
    print(f"Violations: {sorted(run.violations)}")
    return bool(run.violations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pods", type=int, default=600)
    parser.add_argument("--faults", type=int, default=75)
    parser.add_argument("--hand-off", choices=["device-plugin", "dra"], default="device-plugin")
    parser.add_argument("--only", choices=[each.__name__ for each in Run.FAULTS])
    parser.add_argument("--no-scenes", dest="scenes", action="store_false")
    raise SystemExit(main(**vars(parser.parse_args())))
