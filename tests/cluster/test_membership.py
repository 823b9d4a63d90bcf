"""`gpuctl node adopt`, on a node that another device plugin still serves."""

from gpuctl.kube import paths
from tests.testbed import specs


def test_adopt_names_what_is_in_the_way_until_nothing_is(new_cluster):
    cluster, node = new_cluster(), paths.nodes("old")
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
    assert "kubectl label node old nvidia.com/gpu.deploy.device-plugin=false" in said
    assert "default/trainer holds nvidia.com/gpu and must restart" in said

    advertise("0")
    assert adopt() == (1, None, "default/trainer holds nvidia.com/gpu and must restart\n")
    cluster.delete(paths.pods("default", "trainer"))
    assert adopt("--dry-run")[:2] == (0, None)
    assert adopt()[:2] == (0, "true")
    assert adopt("--dry-run")[2].startswith("old is labelled")
