"""DRA, KAI, Volcano, Koordinator and HAMi's settings, each with its own meaning."""

import json

import pytest

from tests.inputs.written import GPU, made, node, outcomes, pod, warnings
from tests.running import simulate

API, DRIVER = "resource.k8s.io/v1", "gpu.nvidia.com"
ATTRIBUTE = f"device.attributes['{DRIVER}']"


def dra(*cards):
    devices = [
        {
            "name": f"gpu-{index}",
            "attributes": {
                "type": {"string": "gpu"},
                "productName": {"string": model},
                "uuid": {"string": f"GPU-{index}"},
            },
            "capacity": {"memory": {"value": f"{size_mib}Mi"}},
        }
        for index, (model, size_mib) in enumerate(cards)
    ]
    spec = {"driver": DRIVER, "nodeName": "n", "pool": {"name": "n"}, "devices": devices}
    selectors = [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]
    return [
        node(),
        made(API, "ResourceSlice", "n-gpus", spec),
        made(API, "DeviceClass", DRIVER, {"selectors": selectors}),
    ]


def claim(expression=None, **more):
    selectors = [{"cel": {"expression": expression}}] if expression else []
    request = {"name": "r", "exactly": {"deviceClassName": DRIVER, "selectors": selectors, **more}}
    return made(API, "ResourceClaim", "c", {"devices": {"requests": [request]}})


def claiming(name):
    return pod(name, resourceClaims=[{"name": "gpu", "resourceClaimName": "c"}])


MIXED = dra(("NVIDIA L4", 23034), ("NVIDIA A40", 46068))


@pytest.mark.parametrize(
    ("written", "outcome"),
    [
        (claim(count=2), [23034, 46068]),
        (claim(count=3), "too-few-cards"),
        (claim(allocationMode="All"), [23034, 46068]),
        (claim(f"{ATTRIBUTE}.productName.lowerAscii().matches('^.*a40.*$')"), [46068]),
        (claim(f"device.capacity['{DRIVER}'].memory.compareTo(quantity('30Gi')) < 0"), [23034]),
        (claim(f"!({ATTRIBUTE}.type == 'gpu') || {ATTRIBUTE}.uuid in ['GPU-1']"), [46068]),
        (claim(f"{ATTRIBUTE}.uuid == 'GPU-1' ? true : false"), "unsupported-request"),
        (claim("__import__('os').getpid() > 0"), "unsupported-request"),
    ],
)
def test_a_claims_selector_is_tried_on_the_devices(written, outcome):
    assert outcomes(*MIXED, written, claiming("p")) == {"p": outcome}


def test_pods_that_share_a_claim_take_one_card():
    report = simulate(objects=[*MIXED, claim(), claiming("p"), claiming("q")])
    assert (report["summary"]["placed"], report["summary"]["emptyGpus"]) == (2, 1)


def test_a_claim_with_no_pod_is_named():
    assert "default/c: no pod in the input uses" in warnings(*MIXED, claim())


T4 = node({GPU: 2}, {f"{GPU}.product": "Tesla-T4", f"{GPU}.memory": "15360"})
VOLCANO = node(
    {"volcano.sh/vgpu-number": 10},
    annotations={"volcano.sh/node-vgpu-register": "GPU-0,10,15360,NVIDIA-Tesla T4,true,hami-core:"},
)
KOORDINATOR = node({"koordinator.sh/gpu-core": 200, "koordinator.sh/gpu-memory": "32Gi"})


@pytest.mark.parametrize(
    ("host", "limits", "annotations", "outcome"),
    [
        (T4, {}, {"gpu-memory": "2000"}, [2000]),
        (T4, {}, {"gpu-memory": "2000", "gpu-fraction-num-devices": "2"}, [2000, 2000]),
        (T4, {}, {"gpu-fraction": "1.5"}, "invalid-request"),
        (VOLCANO, {"volcano.sh/vgpu-number": 1}, {}, [15360]),
        (
            VOLCANO,
            {"volcano.sh/vgpu-memory": 100, "volcano.sh/vgpu-memory-percentage": 50},
            {},
            [7680],
        ),
        (KOORDINATOR, {"koordinator.sh/gpu": 200}, {}, [16384, 16384]),
        (KOORDINATOR, {"koordinator.sh/gpu": 150}, {}, "invalid-request"),
        (
            KOORDINATOR,
            {"koordinator.sh/gpu.shared": 2, "koordinator.sh/gpu-memory": "4Gi"},
            {},
            [2048, 2048],
        ),
    ],
)
def test_a_request_keeps_its_systems_units(host, limits, annotations, outcome):
    assert outcomes(host, pod("p", limits, annotations)) == {"p": outcome}


def test_hamis_config_map_renames_and_scales_its_resources():
    card = {"id": "GPU-0", "count": 10, "devmem": 15360, "devcore": 100, "health": True}
    host = node({"a.io/gpu": 10}, annotations={"hami.io/node-nvidia-register": json.dumps([card])})
    text = "nvidia: {resourceCountName: a.io/gpu, resourceMemoryName: a.io/mem, memoryFactor: 1024}"
    settings = made("v1", "ConfigMap", "hami", data={"device-config.yaml": text})
    assert outcomes(host, settings, pod("p", {"a.io/gpu": 1, "a.io/mem": 3})) == {"p": [3072]}
