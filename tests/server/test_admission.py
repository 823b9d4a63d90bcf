import copy

import pytest

from gpuctl import InputError, read_request
from gpuctl.server.webhook import mutation
from tests.testbed.specs import container, pod

MODELS = {"Tesla T4", "NVIDIA A10", "NVIDIA A100-SXM4-80GB"}
OPEN = "alibabacloud.com/gpu-"


def foreign(*limits, **annotations):
    containers = [
        container(f"c{n}", gpu=None) | {"resources": {"limits": dict(each)}}
        for n, each in enumerate(limits)
    ]
    return pod("p", *containers, annotations=annotations)


def admitted(spec):
    mutation.rewrite(spec, MODELS)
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
        (pod("p", container(envFrom=[{}]), annotations={"gpuctl.io/mig": "auto"}), "prefix"),
    ],
)
def test_what_cannot_be_meant_is_refused_with_the_fix(spec, fix):
    with pytest.raises(InputError, match=fix):
        admitted(spec)
