"""The agent as a pod on cgroup v2, under systemd and containerd 2.

Set `TESTBED_VIRTUAL=1` to run it.
`serve` and the controller run outside the virtual node, with the shipped rights.
"""

import json
import re

import pytest
import yaml

from gpuctl.kube import paths
from tests.testbed import guest, installed
from tests.testbed.admission import apply_without_pods, kubeconfig_of, replica
from tests.testbed.installed import NAMESPACE, plain, served
from tests.testbed.virtual import PATIENCE_S, VirtualCluster
from tests.testbed.waiting import eventually

pytestmark = pytest.mark.timeout(3 * PATIENCE_S)
EMULATOR = "/run/gpuctl/emulator"


def patiently(check):
    return eventually(check, limit_s=PATIENCE_S, every_s=2)


def inject(cluster, cards):
    text = json.dumps({"memoryLimits": True, "cards": cards})
    script = f"mkdir -p {EMULATOR}; cd {EMULATOR}; echo '{text}' >draft; mv draft faults.json"
    cluster.on_node(script)


@pytest.fixture(scope="module")
def cluster():
    if reason := guest.why_not():
        pytest.skip(reason)
    folder = installed.executable().parent / "unpacked/gpuctl"
    with VirtualCluster() as made:
        installed.import_gpuctl(made, folder, installed.IMAGE)
        made.boot()
        inject(made, {})
        (settings := made.state / "settings.yaml").write_text("usageReportSeconds: 1")
        apply_without_pods(made)
        objects = installed.manifests(made, "--emulate", "4xt4", "--config", settings)
        own = [o for o in yaml.safe_load_all(objects) if o["kind"] in ("ConfigMap", "DaemonSet")]
        made.kubectl("apply", "-f", "-", text=yaml.safe_dump_all(own))
        made.controller("--kubeconfig", kubeconfig_of(made, "controller"))
        made.schedule_with(replica(made, "a"))
        made.gpuctl("node", "adopt", "node-1")
        patiently(lambda: "Healthy" in made.kubectl("get", "gpus").stdout)
        yield made


def test_the_node_is_what_most_clusters_have(cluster):
    runtime = cluster.get(paths.nodes("node-1"))["status"]["nodeInfo"]["containerRuntimeVersion"]
    assert runtime.startswith("containerd://2.")
    assert cluster.on_node("stat -fc %T /sys/fs/cgroup; cat /proc/1/comm").split() == [
        "cgroup2fs",
        "systemd",
    ]


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_the_readmes_pod_is_served_limited_measured_and_evicted_for_overuse(cluster, runtime):
    def held():
        status = cluster.get(paths.gpupods("default", runtime)).get("status", {})
        return status.get("containers", [{"devices": [{}]}])[0]["devices"][0]

    runtime_class = {"metadata": {"name": runtime}, "handler": runtime}
    cluster.post("/apis/node.k8s.io/v1/runtimeclasses", runtime_class)
    pod = plain(runtime, {"gpuctl.io/memory": "4Gi"})
    pod["spec"]["runtimeClassName"] = runtime
    eventually(lambda: cluster.create_pod(pod))
    cluster.await_running(runtime)
    assert served(cluster, runtime) == [(4096, 0)]

    run = cluster.pod(runtime)["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    found = cluster.on_node(f"busybox grep -s {run} /proc/[0-9]*/cgroup; true")
    pid, cgroup = re.match(r"/proc/(\d+)/cgroup:0::(.*)", found).groups()
    cgroup = f"/sys/fs/cgroup{cgroup}"
    assert cgroup.endswith({"runc": ".scope", "crun": ".scope/container"}[runtime])
    logs = ("-n", NAMESPACE, "logs", "daemonset/gpuctl-agent")
    patiently(lambda: f"cgroup={cgroup}\n" in cluster.kubectl(*logs).stdout)
    offered, reaching = (
        cluster.on_node(f"cat {folder}/cgroup.controllers").split()
        for folder in ("/sys/fs/cgroup", cgroup)
    )
    print(f"{runtime}: the kernel has {offered}, and the container {reaching}")
    if ("dmem" if "dmem" in offered else "misc") in reaching:
        patiently(lambda: held().get("enforcement") == "cgroup")
    else:
        assert "does not reach" in patiently(lambda: cluster.events(runtime, "GpuLimitNotSet"))[0]
        assert held()["enforcement"] == "watchdog"

    cards = cluster.get(paths.gpunodes("node-1"))["status"]["devices"]
    index = next(card["index"] for card in cards if card["uuid"] == held()["uuid"])
    inject(cluster, {index: {"processes": [{"pid": int(pid), "memoryMiB": 900}]}})
    patiently(lambda: held().get("usedMemoryMiB") == 900)
    inject(cluster, {index: {"processes": [{"pid": int(pid), "memoryMiB": 9000}]}})
    patiently(lambda: cluster.find(paths.pods("default", runtime)) is None)
    assert "uses 9000 MiB" in cluster.events(runtime, "GpuMemoryEviction")[0]
