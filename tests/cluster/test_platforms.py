"""The README's pod, with default settings, on nodes laid out as the usual platforms leave them.

gpuctl runs from its manifests, every node's runtime is runc, and only the cards are emulated.
"""

import shutil
from pathlib import Path

import pytest

from gpuctl.kube import paths
from tests.gpu import doubles
from tests.testbed import hosts, installed
from tests.testbed.waiting import eventually
from tests.testbed.world import on_node

MACHINE = "/run/gpuctl/machine.yaml"  # in the one folder that an agent's pod may be left files in
LIBRARY = "/run/gpuctl/libvgpu.so"
PLAIN_IMAGE = "localhost/plain:testbed"
LAYOUTS = {1: hosts.operator, 2: hosts.gke, 3: hosts.toolkit}
REPORT = (
    f"echo $(cat {hosts.LIBRARIES}/libcuda.so.{hosts.VERSION} /usr/local/nvidia/lib64/libcuda.so.1"
    " 2>&- | uniq), $GPUCTL_MEMORY_MIB MiB, $(find /dev -type c -name 'nvidia*' | sort);"
    " exec sleep 9999"
)
on_each_platform = pytest.mark.parametrize(
    "node, route, origin",
    [(1, "cdi", "the Operator"), (2, "driver-folder", "GKE"), (3, "cdi", "the host")],
    ids=["operator", "gke", "toolkit"],
)


def private_root(cluster, node):
    """The node's root, with /usr and /home under overlays so that the host's are not written."""
    script = """for name in usr home; do
        mkdir -p /run/overlay/$name/upper /run/overlay/$name/work && cd /run/overlay/$name &&
        mount -t overlay overlay -o lowerdir=/$name,upperdir=upper,workdir=work /$name || exit
    done"""
    cluster.sh("exec", "--node", node, "sh", "-c", script)
    return cluster.root_of(node)


def apply(cluster, *flags):
    (settings := cluster.state / "settings.yaml").write_text(f"limitLibrary: {LIBRARY}")
    flags = ("--emulate", "4xt4", "--replicas", 1, "--config", settings, *flags)
    manifests = installed.manifests(cluster, *flags)
    cluster.kubectl("apply", "-f", "-", text=manifests.replace("4xt4", MACHINE))


@pytest.fixture(scope="module")
def nodes(new_cluster):
    cluster = new_cluster(kubelets=len(LAYOUTS))
    installed.import_images(cluster)
    installed.import_image(
        cluster,
        [PLAIN_IMAGE],
        installed.libraries_of("/bin/sh") | {"/bin/sh": Path("/bin/sh").resolve()},
    )
    for node, lay_out in LAYOUTS.items():
        lay_out(root := private_root(cluster, node))
        hosts.write(root, MACHINE, "cards: [{model: T4, count: 2}, {model: A100 80GB, mig: true}]")
    cluster.kubectl("taint", "node", "node-1", "node-2", "nvidia.com/gpu=present:NoSchedule")
    apply(cluster)
    for node in LAYOUTS:
        cluster.gpuctl("node", "adopt", f"node-{node}")
    installed.rolled_out(cluster)
    return cluster


@pytest.fixture(scope="module", params=["device-plugin", "dra"])
def cluster(nodes, request):
    """First with the default hand-off. Then the one setting moves every node to the other."""

    def status(node):
        return nodes.get(paths.gpunodes(f"node-{node}"))["status"]

    if request.param == "dra":
        nodes.kubectl("delete", "pods,configmaps", "--all")
        apply(nodes, "--hand-off", "dra")
        installed.rolled_out(nodes)
        for node in LAYOUTS:
            eventually(lambda node=node: status(node)["handOff"] == "dra")
            nodes.forget_device_plugins(node)
    return nodes


def run(cluster, name, node, limits, annotations=None, **fields):
    """What the pod's container found, and the index of the card in its record."""
    command = ["sh", "-c", REPORT]
    pod = installed.plain(name, limits, annotations=annotations, command=command, **fields)
    pod["spec"] |= on_node(node)
    eventually(lambda: cluster.create_pod(pod))
    (device,) = cluster.record(name)["containers"]["main"]
    cards = cluster.get(paths.gpunodes(f"node-{node}"))["status"]["devices"]
    return cluster.output(name), next(c["index"] for c in cards if c["uuid"] == device["uuid"])


@on_each_platform
def test_the_readmes_pod_gets_the_library_its_size_and_one_card(cluster, node, route, origin):
    found, index = run(cluster, f"share-{node}", node, {"gpuctl.io/memory": "4Gi"})
    assert (
        found
        == f"libcuda.so of {origin}, 4096 MiB, /dev/nvidia-uvm /dev/nvidia{index} /dev/nvidiactl"
    )
    assert cluster.get(paths.gpunodes(f"node-{node}"))["status"]["delivery"] == route


@on_each_platform
def test_so_does_a_mig_pod_whatever_its_env_from_says(cluster, node, route, origin):
    name, wishes = f"slice-{node}", {"NVIDIA_VISIBLE_DEVICES": "all", "GPUCTL_MEMORY_MIB": "1"}
    cluster.kubectl(
        "create", "configmap", name, *(f"--from-literal={k}={v}" for k, v in wishes.items())
    )
    sources = [{"configMapRef": {"name": name}}]
    mig = {"gpuctl.io/mig": "1g.10gb"}
    found, index = run(cluster, name, node, {"gpuctl.io/gpu": "1"}, mig, envFrom=sources)
    library, size, nodes = found.split(", ")
    assert (library, size) == (f"libcuda.so of {origin}", "9728 MiB")
    assert [path.rstrip("0123456789") for path in nodes.split()[:2]] == [
        "/dev/nvidia-caps/nvidia-cap"
    ] * 2
    assert nodes.split()[2:] == ["/dev/nvidia-uvm", f"/dev/nvidia{index}", "/dev/nvidiactl"]


def test_on_gke_the_limit_library_lets_a_plain_images_shell_start(cluster):
    """Its loader knows nothing of /usr/local/nvidia, and the library links the driver's."""
    root, built = cluster.root_of(2), doubles.limit_library()
    folder = root / f"{hosts.GKE_DRIVER[1:]}/lib64"
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        shutil.copy(doubles.cuda_library().with_name(name), folder / name)
    shutil.copy(built, root / LIBRARY[1:])
    try:
        script = (
            "while read line; do case $line in *libvgpu*) echo loaded;; esac; done </proc/self/maps"
        )
        pod = installed.plain("shell", {"gpuctl.io/memory": "1Gi"}, image=PLAIN_IMAGE)
        pod["spec"]["containers"][0]["command"] = ["/bin/sh", "-c", script]
        pod["spec"] |= on_node(2) | {"restartPolicy": "Never"}
        cluster.create_pod(pod)
        assert cluster.output("shell").startswith("loaded")
    finally:
        (root / LIBRARY[1:]).unlink()
        hosts.gke(root)


def test_the_manuals_probe_proves_a_node(cluster):
    said = cluster.gpuctl("node", "adopt", "node-1", "--probe").stdout
    assert "node-1 works: a pod got 64 MiB" in said
