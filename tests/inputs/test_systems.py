"""KAI, Volcano, Koordinator and HAMi's settings, each with its own meaning."""

import json

import pytest

from tests.inputs.written import GPU, made, node, outcomes, pod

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
