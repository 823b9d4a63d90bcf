"""The agent's rules, in the cases that a real kubelet cannot be steered into."""

import asyncio

import pytest

from gpuctl.agent.deviceplugin import podresources_pb2 as pb
from gpuctl.agent.deviceplugin.conflicts import conflicts
from gpuctl.agent.deviceplugin.identify import identify
from gpuctl.agent.gpu.cgroups import container_in, find_cgroup
from gpuctl.agent.status.gpunode import totals
from gpuctl.errors import RunError
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from tests.making import node
from tests.testbed.specs import container, pod

STARTED = {"startTime": "2026-01-01T00:00:00Z"}


def made(name, *containers, status=None, **written):
    return typed(pod(name, *containers, **written) | {"status": status or {}}, Pod, "")


def whose(pods, served=(), count=1, gone=()):
    async def reread(each):
        return None if each.metadata.name in gone else each

    keys = {(f"default/{name}", part) for name, part in served}
    found, name = asyncio.run(identify(pods, keys, count, reread))
    return found.metadata.name, name


def test_the_call_is_for_the_first_container_without_an_entry():
    two = made(
        "two", container(), container("idle", gpu=None), container("last"), init=[container("init")]
    )
    assert whose([two]) == ("two", "init")
    assert whose([two], [("two", "init"), ("two", "main")]) == ("two", "last")
    assert whose([two, made("next")], [("two", "init")], gone=["two"]) == ("next", "main")
    assert whose([made("rejected", status={"phase": "Failed"}), made("next")]) == ("next", "main")
    assert whose([made("unserved", status=STARTED), made("next")]) == ("next", "main")


@pytest.mark.parametrize(
    "pods",
    [
        [],
        [made("a"), made("b")],
        [made("a", gpu=2)],
        [made("a", status=STARTED), made("b", status=STARTED)],
    ],
)
def test_without_exactly_one_match_there_is_no_guess(pods):
    with pytest.raises(RunError):
        whose(pods)


UID, RUN = "24d2e42d-27ba-4f14-acb1-1df7d54a8e03", "5e" * 32


@pytest.mark.parametrize(
    "line",
    [
        f"4:memory:/kubepods/besteffort/pod{UID}/{RUN}",
        f"0::/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{RUN}.scope",
        f"0::/../../kubepods-pod{UID.replace('-', '_')}.slice/crio-{RUN}.scope/{'0' * 64}",
    ],
)
def test_a_process_is_traced_to_its_container_in_either_cgroup_version(line):
    assert container_in(f"9:cpuset:/\n{line}\n") == (UID, RUN)
    assert container_in("0::/system.slice/gdm.service") is None


@pytest.mark.parametrize(
    "path",
    [
        f"memory/kubepods/besteffort/pod{UID}/{RUN}",
        f"kubepods.slice/kubepods-burstable.slice/kubepods-pod{UID}.slice/crio-{RUN}.scope",
    ],
)
def test_a_containers_cgroup_is_found_in_either_cgroup_version(path, tmp_path):
    (tmp_path / path).with_name(f"crio-conmon-{RUN}.scope").mkdir(parents=True)
    assert find_cgroup(tmp_path, RUN) is None
    (tmp_path / path).mkdir()
    assert find_cgroup(tmp_path, RUN) == tmp_path / path


@pytest.mark.parametrize(
    ("children", "processes", "own"),
    [
        pytest.param(["container"], "", "container", id="crun"),
        pytest.param(["container"], "42", "", id="a group that the workload has made"),
        pytest.param(["init.scope"], "", "", id="systemd in the container"),
    ],
)
def test_the_cgroup_is_the_one_that_the_runtime_put_the_process_in(
    children, processes, own, tmp_path
):
    scope = tmp_path / f"crio-{RUN}.scope"
    for child in children:
        (scope / child).mkdir(parents=True)
    (scope / "cgroup.procs").write_text(processes)
    assert find_cgroup(tmp_path, RUN) == scope / own


def test_a_card_that_another_plugin_offers_or_holds_is_not_offered():
    def offered(resource, *ids):
        return pb.Allocatable(devices=[pb.Devices(resource_name=resource, ids=ids)])

    cards, nobody = ["GPU-a", "GPU-b"], pb.PodList()
    assert conflicts(cards, offered("gpuctl.io/gpu", "slot-0"), nobody, ()) == {}
    assert list(conflicts(cards, offered("nvidia.com/gpu", "GPU-b::1"), nobody, ())) == ["GPU-b"]
    assert list(conflicts(cards, offered("tencent.com/vcuda-core", "core-1"), nobody, ())) == cards
    holder = pb.Container(devices=offered("nvidia.com/gpu", "GPU-a").devices)
    held = pb.PodList(pods=[pb.Pod(namespace="ml", name="old", containers=[holder])])
    assert conflicts(cards, pb.Allocatable(), held, {"ml/old"}) == {
        "GPU-a": "a pod holds it as nvidia.com/gpu"
    }
    assert conflicts(cards, pb.Allocatable(), held, ()) == {}


def test_totals_never_fall_below_what_bound_pods_request():
    pods = [made(name, memory="10Gi", compute=80, status=STARTED) for name in "ab"]
    assert totals(node("n", 16384).cards, pods) == {
        "gpuctl.io/memory": 20 * 2**30,
        "gpuctl.io/compute": 160,
    }
    assert totals(node("n", 16384, 16384).cards, pods) == {
        "gpuctl.io/memory": 32 * 2**30,
        "gpuctl.io/compute": 200,
    }
