"""A share may be written as a pod's annotations, beside a limit of cards alone."""

import pytest

import gpuctl
from tests.testbed.specs import container, pod

MEMORY, COMPUTE = "gpuctl.io/memory", "gpuctl.io/compute"


def asks(*containers, annotations=None, **limits):
    written = pod("p", *containers, annotations=annotations, **limits)
    return gpuctl.read_request(written).shape.asks


@pytest.mark.parametrize(
    "share", [{"memory": "8Gi"}, {"compute": "50"}, {"memory": "8Gi", "compute": "50"}]
)
def test_annotations_mean_what_the_limits_mean(share):
    annotations = {f"gpuctl.io/{name}": value for name, value in share.items()}
    assert asks(annotations=annotations, gpu=2) == asks(gpu=2, **share)
    assert asks(annotations=annotations, gpu=2, **share) == asks(gpu=2, **share)


def test_they_size_only_containers_that_have_cards_and_no_size():
    containers = container("a"), container("b", memory="2Gi"), container("c", gpu=None)
    found = asks(*containers, container("d", gpu=0), annotations={MEMORY: "1Gi"})
    assert [(each.container, each.memory_mib) for each in found] == [("a", 1024), ("b", 2048)]
    assert asks(annotations={MEMORY: "1Gi"}, gpu=None) == ()


@pytest.mark.parametrize(
    ("annotations", "limits", "said"),
    [
        ({MEMORY: "8"}, {}, "write a unit, as in 8Gi"),
        ({COMPUTE: "0.5"}, {}, "gpuctl.io/compute: 50"),
        ({MEMORY: "1Gi"}, {"memory": "2Gi"}, "either as annotations or"),
        ({COMPUTE: "50"}, {"memory": "2Gi"}, "either as annotations or"),
        ({"gpuctl.io/memroy": "1Gi"}, {}, "write gpuctl.io/memory"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(annotations, limits, said):
    with pytest.raises(gpuctl.InputError, match=said):
        asks(annotations=annotations, **limits)


def test_an_existing_pods_limits_outrank_a_later_annotation():
    written = pod("p", annotations={MEMORY: "1Gi"}, memory="2Gi")
    written["metadata"]["resourceVersion"] = "7"
    assert gpuctl.read_request(written).shape.asks[0].memory_mib == 2048
