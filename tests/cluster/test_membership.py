"""`gpuctl node adopt` and `release`, on nodes that other systems still serve."""

import pytest

from gpuctl.kube import paths
from tests.testbed import specs


@pytest.fixture(scope="module")
def cluster(new_cluster):
    return new_cluster()


def test_adopt_names_what_is_in_the_way_until_nothing_is(cluster):
    node = paths.nodes("old")
    operated = {"nvidia.com/gpu.deploy.device-plugin": "true"}
    cluster.post(paths.nodes(), specs.node("old", [], labels=operated))

    def advertise(count):
        amounts = {"nvidia.com/gpu": count}
        cluster.patch(f"{node}/status", {"status": {"capacity": amounts, "allocatable": amounts}})

    def adopt(*flags):
        done = cluster.gpuctl("node", "adopt", "old", *flags, check=False)
        label = cluster.get(node)["metadata"]["labels"].get("gpuctl.io/enabled")
        return done.returncode, label, done.stdout

    advertise("4")
    holder = specs.container(gpu=None) | {"resources": {"limits": {"nvidia.com/gpu": "1"}}}
    cluster.create_pod(specs.pod("trainer", holder, nodeName="old"))
    code, label, said = adopt()
    assert (code, label) == (1, None)
    assert "set devicePlugin.enabled=false in the GPU Operator" in said
    assert "default/trainer holds nvidia.com/gpu and must restart" in said

    advertise("0")
    assert adopt() == (1, None, "default/trainer holds nvidia.com/gpu and must restart\n")
    cluster.delete(paths.pods("default", "trainer"))
    assert adopt("--dry-run")[:2] == (0, None)
    assert adopt()[:2] == (0, "true")
    assert adopt("--dry-run")[2].startswith("old is labelled")


def test_a_pool_is_chosen_as_kubectl_would_and_its_rivals_are_named(cluster):
    for name, pool in {"t4-a": "t4", "t4-b": "t4", "l4-a": "l4"}.items():
        cluster.post(paths.nodes(), specs.node(name, [], labels={"pool": pool}))
    pool = {"name": "t4-b", "generation": 1, "resourceSliceCount": 1}
    spec = {
        "driver": "gpu.nvidia.com",
        "nodeName": "t4-b",
        "pool": pool,
        "devices": [{"name": "a"}],
    }
    version = cluster.get("/apis/resource.k8s.io")["preferredVersion"]["groupVersion"]
    cluster.post(f"/apis/{version}/resourceslices", {"metadata": {"name": "b"}, "spec": spec})

    def adopted():
        nodes = cluster.items(f"{paths.nodes()}?labelSelector=pool,gpuctl.io/enabled")
        return [node["metadata"]["name"] for node in nodes]

    done = cluster.gpuctl("node", "adopt", "-l", "pool in (t4,a10)", check=False)
    assert (done.returncode, adopted()) == (1, ["t4-a"])
    assert done.stderr.startswith("using context ")
    assert "t4-b: NVIDIA's DRA driver" in done.stdout and "t4-a" not in done.stderr
    wrong = cluster.gpuctl("node", "release", "-l", "pool in t4", check=False)
    assert (wrong.returncode, "is not a label selector" in wrong.stderr) == (2, True)
    assert wrong.stderr.startswith("using context ")
    cluster.gpuctl("node", "release", "t4-a", "t4-b")
    assert adopted() == []
