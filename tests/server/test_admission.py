import copy

import pytest

from gpuctl import InputError, Ledger, read_request
from gpuctl.objects.meta import Metadata
from gpuctl.server.webhook import mutation
from gpuctl.server.webhook.catalogue import Catalogue
from gpuctl.server.webhook.translation import default_memory_mib
from tests.making import machine, node
from tests.testbed.specs import container, pod

MODELS = {"Tesla T4", "NVIDIA A10", "NVIDIA A100-SXM4-80GB"}
OPEN = "alibabacloud.com/gpu-"


def foreign(*limits, **annotations):
    containers = [
        container(f"c{n}", gpu=None) | {"resources": {"limits": dict(each)}}
        for n, each in enumerate(limits)
    ]
    return pod("p", *containers, annotations=annotations)


def admitted(spec, default_mib=None):
    mutation.rewrite(spec, MODELS, default_mib)
    mutation.admit(spec, {"1g.10gb": 9728})
    again = copy.deepcopy(spec)
    assert mutation.rewrite(again, MODELS) + mutation.admit(again, {"1g.10gb": 9728}) == []
    assert again == spec
    assert read_request(spec).shape.foreign == ()
    limits = [each["resources"]["limits"] for each in spec["spec"]["containers"]]
    short = [
        {name.removeprefix("gpuctl.io/"): value for name, value in each.items()} for each in limits
    ]
    return short, {
        key.removeprefix("gpuctl.io/"): v
        for key, v in spec["metadata"]["annotations"].items()
        if "gpuctl" in key
    }


@pytest.mark.parametrize(
    ("spec", "limits", "annotations"),
    [
        (foreign({"nvidia.com/gpu": "2"}), [{"gpu": "2", "compute": "200"}], {}),
        (
            foreign(
                {"nvidia.com/gpu": "2", "nvidia.com/gpumem": "7k", "nvidia.com/gpucores": "30"}
            ),
            [{"gpu": "2", "memory": "14000Mi", "compute": "60"}],
            {},
        ),
        (foreign({"nvidia.com/gpumem-percentage": "40"}), [{"gpu": "1", "compute": "40"}], {}),
        (
            foreign({"nvidia.com/gpumem": "1"}, **{"nvidia.com/use-gputype": "a10"}),
            [{"gpu": "1", "memory": "1Mi"}],
            {"model": "NVIDIA A10,NVIDIA A100-SXM4-80GB"},
        ),
        (
            foreign({"aliyun.com/gpu-mem": "3"}, {}, {"aliyun.com/gpu-mem": "2"}),
            [{"gpu": "1", "memory": "3072Mi"}, {}, {"gpu": "1", "memory": "2048Mi"}],
            {},
        ),
        (
            foreign({"tencent.com/vcuda-core": "30", "tencent.com/vcuda-memory": "10"}),
            [{"gpu": "1", "memory": "2560Mi", "compute": "30"}],
            {},
        ),
        (
            foreign({"nvidia.com/mig-1g.10gb": "2"}),
            [{"gpu": "2", "memory": "19456Mi"}],
            {"mig": "1g.10gb"},
        ),
        (
            foreign({"instaslice.redhat.com/mig-1g.5gb.me": "1"}),
            [{"gpu": "1"}],
            {"mig": "1g.5gb+me"},
        ),
        (
            foreign({}, **{f"{OPEN}milli": "460", f"{OPEN}count": "1"}),
            [{"gpu": "1", "compute": "46"}],
            {},
        ),
    ],
)
def test_translation_keeps_the_meaning_and_can_be_repeated(spec, limits, annotations):
    assert admitted(spec) == (limits, annotations)


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        (foreign({"nvidia.com/gpu": "1"}, **{"nvidia.com/use-gpuuuid": "GPU-1"}), "nodeSelector"),
        (foreign({"nvidia.com/mig-1g.10gb": "1"}, {"nvidia.com/mig-2g.20gb": "1"}), "split"),
        (foreign({"nvidia.com/gpu": "1"}, {"gpuctl.io/gpu": "1"}), "keep one"),
        (foreign({"nvidia.com/gpu": "1"}, **{"gpuctl.io/memory": "4Gi"}), "resources.limits"),
        (pod("p", labels={"gpuctl.io/model": "A100"}), "write it as an annotation"),
        (pod("p", labels={"gpuctl.io/memory": "4Gi"}), "resources.limits"),
        (pod("p", annotations={"gpuctl.io/gpu": "2"}), "resources.limits"),
        (pod("p", annotations={"gpuctl.io/memory": "8"}), "as in 8Gi"),
        (pod("p", compute="500m"), "write gpuctl.io/compute: 50"),
        (pod("p", gpu="0.25"), "write gpuctl.io/compute: 25"),
    ],
)
def test_what_cannot_be_meant_is_refused_with_the_fix(spec, fix):
    with pytest.raises(InputError, match=fix):
        admitted(spec)


@pytest.mark.parametrize(
    ("share", "limits"),
    [
        ({"memory": " 4Gi"}, {"memory": "4Gi"}),
        ({"compute": "30"}, {"compute": "30"}),
        ({"memory": "4Gi", "compute": "30"}, {"memory": "4Gi", "compute": "30"}),
    ],
)
def test_a_share_that_is_an_annotation_becomes_the_limit(share, limits):
    annotations = {f"gpuctl.io/{name}": value for name, value in share.items()}
    spec = foreign({"gpuctl.io/gpu": "1"}, {"cpu": "1"}, **annotations)
    assert admitted(spec)[0] == [{"gpu": "1", **limits}, {"cpu": "1"}]


@pytest.mark.parametrize(
    ("own", "added"),
    [
        ([], 1),
        ([{"key": "nvidia.com/gpu", "value": "present"}], 1),
        ([{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoExecute"}], 1),
        ([{"key": "nvidia.com/gpu", "operator": "Exists"}], 0),
        ([{"operator": "Exists"}], 0),
    ],
)
def test_a_gpu_pod_tolerates_the_gpu_taint_whatever_its_value(own, added):
    spec = pod("p", tolerations=list(own))
    for _ in range(2):
        mutation.admit(spec, {}, taints=["nvidia.com/gpu"])
    toleration = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    assert spec["spec"]["tolerations"] == own + [toleration] * added


def test_only_a_gpu_pod_that_names_no_runtime_class_gets_one():
    pods = [pod("a"), pod("b", runtimeClassName="kata"), pod("c", gpu=0)]
    for each in pods:
        mutation.admit(each, {}, taints=["nvidia.com/gpu"], runtime_class="nvidia")
    assert [each["spec"].get("runtimeClassName") for each in pods] == ["nvidia", "kata", None]
    assert "tolerations" not in pods[2]["spec"]


def test_a_slices_pod_may_use_env_from_which_cannot_name_its_devices():
    spec = pod("p", container(envFrom=[{}]), annotations={"gpuctl.io/mig": "1g.10gb"})
    admitted(spec)
    assert spec["spec"]["containers"][0]["env"][0]["name"] == "NVIDIA_VISIBLE_DEVICES"
    assert spec["metadata"]["annotations"]["devices.gpuctl.io/main"] == "void"


@pytest.mark.parametrize(
    ("written", "limits"),
    [
        ({"nvidia.com/gpu": "1"}, {"gpu": "1", "memory": "4096Mi"}),
        ({"nvidia.com/gpu.shared": "1"}, {"gpu": "1", "memory": "4096Mi"}),
        ({"nvidia.com/gpu": "2"}, {"gpu": "2", "compute": "200"}),
        ({"nvidia.com/gpu": "1", "nvidia.com/gpumem": "100"}, {"gpu": "1", "memory": "100Mi"}),
        ({"nvidia.com/mig-1g.10gb": "1"}, {"gpu": "1", "memory": "9728Mi"}),
    ],
)
def test_a_namespaces_default_size_goes_to_requests_that_state_none(written, limits):
    size_mib = default_memory_mib(Metadata(annotations={"gpuctl.io/default-memory": "4Gi"}))
    assert admitted(foreign(written), size_mib)[0] == [limits]


@pytest.mark.parametrize("size", ["4", "", "four", "-1Gi"])
def test_a_default_size_that_cannot_be_meant_names_its_namespace(size):
    with pytest.raises(InputError, match=r"of namespace ml is .*such as 4Gi"):
        default_memory_mib(Metadata(name="ml", annotations={"gpuctl.io/default-memory": size}))


def test_the_catalogue_follows_the_nodes():
    ledger = Ledger()
    ledger.set_node(node("a", 1000))
    catalogue = Catalogue(ledger)
    ledger.set_node(node("b", 1000))
    ledger.set_node(machine("2xa100-mig", "c"))
    assert len(catalogue.models()) == 2
    ledger.remove_node("a")
    ledger.remove_node("c")
    assert catalogue.models() == {"Tesla T4"}
