"""All of gpuctl on a cluster with real kubelets."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

from gpuctl.kube import paths
from tests.testbed import auditor
from tests.testbed.specs import container, pod
from tests.testbed.waiting import eventually

QUICK_AGENT = ("--heartbeat-seconds", 1, "--sample-seconds", 0.3, "--recheck-seconds", 1)


class World:
    def __init__(self, cluster, machines, *agent_flags, grace_s=20, serve=None):
        """`serve` is one that kube-scheduler already calls."""
        self.cluster = cluster
        cluster.install_crds()
        self.agents = {
            number: cluster.agent(
                number, machine, *QUICK_AGENT, "--state-dir", self.state(number), *agent_flags
            )
            for number, machine in enumerate(machines, 1)
        }
        self.controller = cluster.controller("--grace-seconds", grace_s)
        self.serve = serve or cluster.schedule_with(cluster.serve())
        for number in self.agents:
            self.await_node(number)

    @contextlib.contextmanager
    def agent_with(self, node, *flags):
        """Restart the node's agent with these flags too. It is down when the block ends."""
        agent, command = self.agents[node], self.agents[node].command
        agent.kill()
        agent.command = [*command, *flags]
        try:
            yield agent.start()
        finally:
            agent.kill()
            agent.command = command

    def state(self, node):
        return self.cluster.state / f"agent-{node}"

    def await_node(self, node):
        def offering():
            allocatable = self.cluster.get(paths.nodes(f"node-{node}"))["status"].get(
                "allocatable", {}
            )
            offered = all(allocatable.get(f"gpuctl.io/{r}", "0") != "0" for r in ("gpu", "memory"))
            return offered and self.is_ready(node) and self.agents[node].is_ready()

        eventually(offering, f"node {node} to offer its cards")

    def status(self, node):
        return self.cluster.get(paths.gpunodes(f"node-{node}")).get("status", {})

    def cards(self, node):
        return self.status(node)["devices"]

    def is_ready(self, node):
        return any(each["status"] == "True" for each in self.status(node).get("conditions", ()))

    def inject(self, node, cards=None, **faults):
        """Replace the emulator's faults and workloads. `cards` is by index."""
        path = self.state(node) / "emulator/faults.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(json.dumps({"cards": cards or {}, **faults}))
        path.with_suffix(".new").replace(path)

    def create(self, pods):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(self.cluster.create_pod, pods))

    def check_served(self, name):
        """Every GPU container prints exactly what its record says."""
        for each, devices in self.cluster.record(name)["containers"].items():
            uuids = ",".join(device["uuid"] for device in devices)
            assert self.cluster.output(name, each) == f"{uuids}/{devices[0]['memoryMiB']}"

    def process_in(self, node, name, namespace="default"):
        """A real process of the pod's first container, by the PID that the agent sees."""
        cluster = self.cluster

        def run():
            statuses = cluster.pod(name, namespace)["status"].get("containerStatuses", [{}])
            return statuses[0].get("containerID")

        script = f"grep -l {eventually(run).rpartition('/')[2]} /proc/[0-9]*/cgroup"
        found = eventually(
            lambda: cluster.sh("exec", "--node", node, "sh", "-c", script, check=False).stdout
        )
        return int(found.split("/")[2])

    def gpupod(self, name):
        return self.cluster.get(paths.gpupods("default", name)).get("status", {})

    def phase(self, name):
        return self.cluster.pod(name)["status"]["phase"]

    def audit(self):
        check_invariants(self.cluster, self.serve)

    def clear(self):
        self.cluster.delete(paths.pods("default"))
        eventually(lambda: not self.cluster.items(paths.gpupods()), "every GpuPod to go")
        self.audit()


def check_invariants(cluster, serve):
    gpupods = cluster.items(paths.gpupods())  # first, so that their pods' records are there
    pods = cluster.items(paths.pods())
    assert auditor.overbooked(pods, cluster.items(paths.gpunodes())) == []
    assert auditor.mishanded(pods, gpupods) == []

    def agree():
        ledger = auditor.ledger_books(serve.http("GET", "/ledger").json()["pods"])
        assert ledger == auditor.books(cluster.items(paths.pods()))
        return True

    eventually(agree)


def mixed(number, **spec):
    """Five shapes of pod. Each container has its own size, so that any mix-up shows."""
    one, two = f"{500 + number}Mi", f"{700 + number}Mi"
    init = container("init", memory=two, exits=True)
    containers, inits = [
        ([container(memory=one)], []),
        ([container(memory=one), container("second", memory=two)], []),
        ([container(memory=one)], [init]),
        ([container(gpu=None)], [init]),
        (
            [container(gpu=None)],
            [
                container("first", memory=one, exits=True),
                container("sidecar", memory=f"{900 + number}Mi", restartPolicy="Always"),
                init,
            ],
        ),
    ][number % 5]
    return pod(f"mixed-{number}", *containers, init=inits, **spec)


def runs(cluster, names):
    statuses = {name: cluster.pod(name)["status"] for name in names}
    return {
        n: (s["phase"], s["containerStatuses"][0].get("containerID")) for n, s in statuses.items()
    }


def on_node(node):
    return {"nodeSelector": {"kubernetes.io/hostname": f"node-{node}"}}
