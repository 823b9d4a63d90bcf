"""`cluster.sh` from Python.

::

    with Cluster(kubelets=1) as cluster:    # in tests: the `new_cluster` fixture
        cluster.install_crds()
        cluster.agent(1, "4xt4"); cluster.controller(); cluster.schedule_with(cluster.serve())
        cluster.create_pod(specs.pod("a", memory="4Gi"))
        assert cluster.output("a") == ...

With kubelets, the cluster has a private network, which the calling thread joins until the block
ends; so do the threads and processes that it starts. Only one such cluster can be open at a time.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import urllib3
import yaml

from gpuctl.kube import paths
from tests.testbed import specs, tools
from tests.testbed.processes import Process, free_port
from tests.testbed.waiting import eventually

GPUCTL = [sys.executable, "-m", "gpuctl"]
_CLONE_NEWNET = 0x40000000


class ApiFailure(AssertionError):
    """An `AssertionError`, so that inside `eventually` it means "not yet"."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Cluster:
    """A control plane of that release of Kubernetes, with that many real nodes."""

    def __init__(
        self, kubelets=0, version=tools.KUBERNETES_VERSION, *, has_own_network=False, gates=()
    ):
        self.kubelets, self.version, self._gates = kubelets, version, gates
        self._has_own_network = has_own_network or bool(kubelets)
        self.processes = []
        self._exit = contextlib.ExitStack()

    def __enter__(self):
        # Not under pytest's folder: a Unix socket's path is limited to 107 bytes.
        self.state = Path(tempfile.mkdtemp(prefix="gpuctl-"))
        self.kubeconfig = self.state / "admin.kubeconfig"
        self.tools = tools.fetch(self.version)
        if self.kubelets:
            tools.helm()  # the private network has no route to fetch it by
        ambient = ("GPUCTL_", "KUBERNETES_")
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(ambient) and not name.lower().endswith("_proxy")
        } | {
            "TESTBED_TOOLS": str(self.tools),
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.state / "kubectl-cache"),
            "HELM_CACHE_HOME": str(self.state / "helm-cache"),
            "PATH": f"{self.tools}/bin:{os.environ['PATH']}",
        }
        if self._gates:
            self.env["TESTBED_FEATURE_GATES"] = ",".join(f"{each}=true" for each in self._gates)
        if not self._has_own_network:
            self.env["TESTBED_CONTROLLERS"] = "*,-node-lifecycle-controller"
        self.sh("up", *(("--kubelet", self.kubelets) if self._has_own_network else ()))
        with self._exit as stack:
            stack.callback(self.sh, "down")
            if self._has_own_network:
                stack.enter_context(_in_network_of(self.pid_of("network")))
            stack.callback(self.kill_programs)
            config = yaml.safe_load(self.kubeconfig.read_text())
            self.server = config["clusters"][0]["cluster"]["server"]
            self._pool = stack.enter_context(
                urllib3.PoolManager(
                    maxsize=32,
                    ca_certs=str(self.state / "pki/ca.crt"),
                    cert_file=str(self.state / "pki/admin.crt"),
                    key_file=str(self.state / "pki/admin.key"),
                )
            )
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit.close()
        if not os.environ.get("TESTBED_KEEP"):  # set it to read the logs afterwards
            shutil.rmtree(self.state, ignore_errors=True)

    def _run(self, command, text=None, check=True):
        command = [str(word) for word in command]
        done = subprocess.run(command, env=self.env, input=text, capture_output=True, text=True)
        assert not (check and done.returncode), f"{command} failed:\n{done.stdout}{done.stderr}"
        return done

    def sh(self, verb, *arguments, check=True):
        """``sh("stop", "apiserver")``, ``sh("exec", "--node", 1, "ls")``."""
        return self._run(["bash", tools.CLUSTER_SH, verb, self.state, *arguments], check=check)

    def kubectl(self, *arguments, text=None, check=True):
        return self._run([self.tools / "bin/kubectl", *arguments], text, check)

    def shell(self, line):
        return self._run(["bash", "-o", "pipefail", "-c", line])

    def helm(self, *arguments, text=None, check=True):
        return self._run([tools.helm(), *arguments], text, check)

    def gpuctl(self, *arguments, text=None, check=True):
        return self._run([*GPUCTL, *arguments], text, check)

    def pid_of(self, name):
        return int((self.state / "pids" / name).read_text().split()[0])

    def kubelet_folder(self, node):
        """Node number `node`'s /var/lib/kubelet."""
        return self.state / f"node-{node}/lib/kubelet"

    def root_of(self, node):
        """That node's file system."""
        return Path(f"/proc/{self.pid_of(f'node-{node}.init')}/root")

    def import_archive(self, archive):
        """Give every node the images in that file."""
        for node in range(1, self.kubelets + 1):
            self.sh("exec", "--node", node, "ctr", "-n", "k8s.io", "images", "import", archive)

    def forget_device_plugins(self, node):
        """Spares a test the five minutes for which the kubelet remembers a plugin that stopped."""
        self.sh("exec", "--node", node, "sh", "-c", "kill -STOP $(cat /run/kubelet.pid)")
        (self.kubelet_folder(node) / "device-plugins/kubelet_internal_checkpoint").unlink()
        self.sh("exec", "--node", node, "sh", "-c", "kill -9 $(cat /run/kubelet.pid)")

    def restart_kubelet(self, node):
        """Kills it. It is back about a second later."""
        self.sh("exec", "--node", node, "sh", "-c", "kill $(cat /run/kubelet.pid)")

    # Programs.

    def start(self, name, command, *, node=None, port=None, env=None):
        """Run a command until the cluster ends; with `node`, inside that node."""
        if node:
            command = ["bash", tools.CLUSTER_SH, "exec", self.state, "--node", node, *command]
        log_file = self.state / f"logs/{name}.{len(self.processes)}.log"
        process = Process(command, self.env | (env or {}), log_file, port=port, on_node=bool(node))
        self.processes.append(process)
        return process

    def kill_programs(self):
        for process in self.processes:
            process.kill()

    def serve(self, *flags):
        port = free_port()
        command = [*GPUCTL, "serve", "--listen", f"127.0.0.1:{port}", *flags]
        return self.start("serve", command, port=port).ready()

    def controller(self, *flags):
        port = free_port()
        command = [*GPUCTL, "controller", "--metrics-listen", f"127.0.0.1:{port}", *flags]
        return self.start("controller", command, port=port)

    def agent(self, node, machine, *flags, env=None):
        port = free_port()
        command = [*GPUCTL, "agent", "--node-name", f"node-{node}", "--emulate", machine]
        command += ["--metrics-listen", f"127.0.0.1:{port}", *flags]
        return self.start(f"agent-{node}", command, node=node, port=port, env=env)

    def scheduler_config(self, extender_url, *flags):
        flags = ("--only", "scheduler-config", "--extender-url", extender_url, *flags)
        return yaml.safe_load(self.gpuctl("manifests", *flags).stdout)

    def schedule_with(self, serve, *flags):
        """Restart kube-scheduler with the shipped configuration, beside the default profile."""
        config = self.scheduler_config(serve.url, *flags)
        config["profiles"].append({"schedulerName": "default-scheduler"})
        self.restart_scheduler(config)
        return serve

    def restart_scheduler(self, config):
        given = ("apiVersion", "kind", "leaderElection", "clientConnection")  # by cluster.sh
        rest = {key: value for key, value in config.items() if key not in given}
        (self.state / "extra.yaml").write_text(yaml.safe_dump(rest) if rest else "")
        self.sh("scheduler", self.state / "extra.yaml")

    def install_crds(self):
        self.kubectl("apply", "-f", "-", text=self.gpuctl("manifests", "--only", "crds").stdout)
        eventually(lambda: self.get(paths.gpunodes()) and self.get(paths.gpupods()))

    # The API, as the administrator. `gpuctl.kube.paths` makes the paths.

    def call(self, method, path, body=None, content_type="application/json", user=None):
        """With a `user`, as that one."""
        try:
            reply = self._pool.request(
                method,
                self.server + path,
                body=None if body is None else json.dumps(body),
                headers={"Content-Type": content_type}
                | ({"Impersonate-User": user} if user else {}),
                retries=False,
                timeout=60,
            )
        except urllib3.exceptions.HTTPError as error:
            raise ApiFailure(0, f"{method} {path}: {error}") from error
        if reply.status >= 300:
            raise ApiFailure(reply.status, f"{method} {path}: {reply.data.decode()}")
        is_json = reply.headers.get("Content-Type") == "application/json"
        return reply.json() if is_json else reply.data.decode()

    def get(self, path):
        return self.call("GET", path)

    def lines(self, path):
        """The lines of a streamed reply, such as a watch."""
        with self._pool.request("GET", self.server + path, preload_content=False) as reply:
            yield from reply

    def find(self, path):
        """None if there is no such object."""
        return self._unless_missing("GET", path)

    def items(self, path):
        return self.get(path)["items"]

    def post(self, path, body):
        return self.call("POST", path, body)

    def patch(self, path, body):
        return self.call("PATCH", path, body, "application/merge-patch+json")

    def delete(self, path, grace_s=0):
        """An object, or a whole collection."""
        self._unless_missing("DELETE", path, {"gracePeriodSeconds": grace_s})

    def _unless_missing(self, method, path, body=None):
        try:
            return self.call(method, path, body)
        except ApiFailure as error:
            if error.status != 404:
                raise
        return None

    def add_namespace(self, name, labels=None):
        self.post(paths.namespaces(), {"metadata": {"name": name, "labels": labels or {}}})
        eventually(lambda: self.find(paths.path("/api/v1", "serviceaccounts", name, "default")))

    def add_node(self, name, cards, **node):
        """A Ready Node and GpuNode with no kubelet behind them. See `specs.devices`."""
        self.post(paths.nodes(), specs.node(name, cards, **node))
        self.patch(paths.nodes(name), {"spec": {"taints": node.get("taints")}})
        gpunode = specs.gpunode(name, cards)
        self.post(paths.gpunodes(), gpunode)
        self.patch(f"{paths.gpunodes(name)}/status", {"status": gpunode["status"]})

    def create_pod(self, pod):
        return self.post(paths.pods(pod["metadata"]["namespace"]), pod)

    def pod(self, name, namespace="default"):
        return self.get(paths.pods(namespace, name))

    def record(self, name, namespace="default"):
        """The pod's allocation record, once it is bound and has one."""

        def written():
            pod = self.pod(name, namespace)
            annotations = pod["metadata"].get("annotations", {})
            record = json.loads(annotations.get("gpuctl.io/allocation", "{}"))
            assert record.get("podUID") == pod["metadata"]["uid"], f"{name}: {pod['status']}"
            return record

        return eventually(written)

    def output(self, name, container="main", namespace="default"):
        """What the container has printed, once it has printed something."""
        path = f"{paths.pods(namespace, name)}/log?container={container}"

        def printed():
            said = self.get(path).strip()
            # The kubelet answers so, with 200, while a status names a container that has gone.
            return "" if said.startswith("unable to retrieve container logs") else said

        return eventually(printed, f"output of {name}", every_s=0.25)

    def events(self, name, reason=None):
        """The messages of the events about the object of this name."""
        found = self.items(f"/api/v1/events?fieldSelector=involvedObject.name={name}")
        return [event["message"] for event in found if reason in (None, event["reason"])]

    def why_waiting(self, name):
        """The scheduler's latest refusal of the pod, once there is one."""
        return eventually(lambda: self.events(name, "FailedScheduling"))[-1]


@contextlib.contextmanager
def _in_network_of(pid):
    def enter(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot change network namespace")

    with Path("/proc/thread-self/ns/net").open() as home, Path(f"/proc/{pid}/ns/net").open() as its:
        enter(its)
        try:
            yield
        finally:
            enter(home)
