import json

import pytest

from gpuctl.core.policies import policy_names
from tests.running import ROOT, cards, simulate, states

DUMPS = ROOT / "tests/dumps"
EXPECTED = json.loads((DUMPS / "expected.json").read_text())
GFD, GKE, OPEN = "nvidia.com/gpu.", "cloud.google.com/gke-", "alibabacloud.com/gpu-"
TYPE = "node.kubernetes.io/instance-type"


@pytest.mark.parametrize("policy", policy_names())
@pytest.mark.parametrize("name", EXPECTED)
def test_real_dumps_give_their_expected_answers(name, policy):
    report, expected = simulate(DUMPS / name, "--policy", policy), EXPECTED[name]
    used = {
        f"{n['name']}/{c['index']}": c["usedMemoryMiB"]
        for n in report["nodes"]
        for c in n["devices"]
    }
    assert report["summary"]["gpus"] == expected["gpus"]
    assert {f"{p['namespace']}/{p['name']}": p["state"] for p in report["pods"]} == expected[
        "states"
    ]
    assert used.items() >= expected["usedMemoryMiB"].items()
    assert report["warnings"] == []


def node(capacity, labels=None, annotations=None, **status):
    metadata = {"name": "n", "labels": labels or {}, "annotations": annotations or {}}
    return {"kind": "Node", "metadata": metadata, "status": {"capacity": capacity, **status}}


def pod(name, limits=None, annotations=None, **spec):
    containers = [{"name": "main", "resources": {"limits": limits or {}}}]
    metadata = {"name": name, "uid": name, "annotations": annotations or {}}
    return {"kind": "Pod", "metadata": metadata, "spec": {"containers": containers, **spec}}


def how_many_fit(host, limits, annotations=None, others=()):
    report = simulate(
        objects=[host, *others, *(pod(f"p{n}", limits, annotations) for n in range(40))]
    )
    return report["summary"]["gpus"], report["summary"]["placed"]


WHOLE = {"nvidia.com/gpu": 1}
HAMI_JSON = json.dumps(
    [
        {
            "id": "GPU-a",
            "count": 10,
            "devmem": 16000,
            "devcore": 100,
            "type": "NVIDIA A10",
            "health": True,
        },
        {
            "id": "GPU-b",
            "index": 1,
            "count": 10,
            "devmem": 16000,
            "devcore": 100,
            "type": "NVIDIA A10",
        },
    ]
)
HAMI = node({"nvidia.com/gpu": 20}, None, {"hami.io/node-nvidia-register": HAMI_JSON})
MIG_SINGLE = {
    f"{GFD}product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb",
    f"{GFD}count": "14",
    f"{GFD}memory": "4864",
}
T4 = node({"nvidia.com/gpu": 2}, {f"{GFD}product": "Tesla-T4"})


@pytest.mark.parametrize(
    ("host", "limits", "annotations", "gpus", "fitting"),
    [
        (node({"nvidia.com/gpu": 14}, MIG_SINGLE), WHOLE, None, 2, 14),
        (
            node({"nvidia.com/gpu": 14}, MIG_SINGLE, allocatable={"nvidia.com/gpu": 12}),
            WHOLE,
            None,
            2,
            12,
        ),
        (node({"nvidia.com/gpu": 28}, MIG_SINGLE | {f"{GFD}replicas": "2"}), WHOLE, None, 2, 28),
        (
            node(
                {"nvidia.com/gpu": 6},
                {f"{GKE}accelerator": "nvidia-l4", f"{GKE}max-shared-clients-per-gpu": "3"},
            ),
            WHOLE,
            None,
            2,
            6,
        ),
        (
            node(
                {"nvidia.com/gpu": 3},
                {f"{GKE}accelerator": "nvidia-tesla-a100", f"{GKE}gpu-partition-size": "2g.10gb"},
            ),
            WHOLE,
            None,
            1,
            3,
        ),
        (node({"nvidia.com/gpu": 10}, {TYPE: "g5.xlarge"}), WHOLE, None, 1, 10),
        (node({"nvidia.com/gpu": 7}, {f"{GFD}count": "8"}), WHOLE, None, 8, 7),
        (node({"cpu": 4}, {TYPE: "g4dn.xlarge"}), WHOLE, None, 1, 0),
        (node({"nvidia.com/gpu.shared": 4}, {f"{GFD}count": "1"}), WHOLE, None, 1, 0),
        (
            node({"nvidia.com/mig-1g.5gb.me": 2}, {f"{GFD}count": "2"}),
            {"nvidia.com/mig-1g.5gb.me": 1},
            None,
            2,
            2,
        ),
        (T4, WHOLE, {"nvidia-gpu-scheduler/gpu.model": " tesla t4"}, 2, 2),
        (T4, WHOLE, {"nvidia-gpu-scheduler/gpu.model": "t4"}, 2, 0),
        (T4, {"nvidia.com/gpumem": 10}, None, 2, 0),
        (T4, {"gpuctl.io/gpu": 1}, None, 2, 0),
        (HAMI, {"nvidia.com/gpumem": 10}, None, 2, 10),
        (HAMI, {"nvidia.com/gpumem-percentage": 30}, {"nvidia.com/use-gputype": "a1"}, 2, 3),
        (HAMI, {"nvidia.com/gpumem": 10}, {"nvidia.com/nouse-gpuuuid": "GPU-a"}, 2, 0),
        (
            node({"aliyun.com/gpu-mem": "32k", "aliyun.com/gpu-count": 2}),
            {"aliyun.com/gpu-mem": "6k"},
            None,
            2,
            4,
        ),
        (
            node({"aliyun.com/gpu-mem": 280, "aliyun.com/gpu-count": 2}),
            {"aliyun.com/gpu-mem": 70},
            None,
            2,
            4,
        ),
        (
            node({f"{OPEN}mem": "16Gi", f"{OPEN}count": 1}),
            None,
            {f"{OPEN}mem": "4Gi", f"{OPEN}count": "2"},
            1,
            2,
        ),
        (
            node({f"{OPEN}milli": "2k", f"{OPEN}count": 2}),
            None,
            {f"{OPEN}milli": "460", f"{OPEN}count": "1"},
            2,
            4,
        ),
        (
            node({"tencent.com/vcuda-core": 200, "tencent.com/vcuda-memory": 120}),
            {"tencent.com/vcuda-core": 30, "tencent.com/vcuda-memory": 25},
            None,
            2,
            4,
        ),
    ],
)
def test_each_system_keeps_its_meaning(host, limits, annotations, gpus, fitting):
    assert how_many_fit(host, limits, annotations) == (gpus, fitting)


def test_gpu_managers_bookings_count_even_before_the_bind():
    host = node({"tencent.com/vcuda-core": 200, "tencent.com/vcuda-memory": 120})
    share = {"tencent.com/vcuda-core": 60, "tencent.com/vcuda-memory": 4}
    bound = pod("bound", share, {"tencent.com/predicate-gpu-idx-0": "1"}, nodeName="n")
    promised = pod(
        "promised",
        share,
        {"tencent.com/predicate-gpu-idx-0": "0", "tencent.com/predicate-node": "n"},
    )
    report = simulate(objects=[host, pod("first", share), bound, promised])
    assert states(report) == {"bound": "bound", "promised": "placed", "first": "pending"}
    assert [(c["usedMemoryMiB"], c["pods"]) for c in cards(report)] == [
        (1024, ["default/promised"]),
        (1024, ["default/bound"]),
    ]


PLACES = {
    "1g.5gb": [{"start": n, "size": 1} for n in range(7)],
    "3g.20gb": [{"start": 0, "size": 4}, {"start": 4, "size": 4}],
}
OLD_LAYOUT = {
    "spec": {
        "MigGPUUUID": {"GPU-a": "NVIDIA A100-PCIE-40GB"},
        "migplacement": [
            {"profile": name, "placements": places} for name, places in PLACES.items()
        ],
        "allocations": {"old": {"profile": "1g.5gb", "start": 2, "size": 1, "gpuUUID": "GPU-a"}},
    }
}
NEW_LAYOUT = {
    "spec": {"podAllocationRequests": {"old": {"profile": "1g.5gb"}}},
    "status": {
        "podAllocationResults": {
            "old": {"migPlacement": {"start": 2, "size": 1}, "gpuUUID": "GPU-a"}
        },
        "nodeResources": {
            "nodeGpus": [{"gpuUuid": "GPU-a", "gpuName": "NVIDIA A100-PCIE-40GB"}],
            "migPlacement": {name: {"placements": places} for name, places in PLACES.items()},
        },
    },
}


@pytest.mark.parametrize("layout", [OLD_LAYOUT, NEW_LAYOUT])
def test_instaslices_own_object_says_where_slices_are(layout):
    own = {
        "apiVersion": "inference.redhat.com/v1alpha1",
        "kind": "Instaslice",
        "metadata": {"name": "n"},
        **layout,
    }
    bound = pod("old", {"instaslice.redhat.com/mig-1g.5gb": 1}, nodeName="n")
    gate = {"schedulingGates": [{"name": "instaslice.redhat.com/accelerator"}]}
    waiting = [pod(name, {"instaslice.redhat.com/mig-3g.20gb": 1}, **gate) for name in "ab"]
    report = simulate(objects=[node({"instaslice.redhat.com/mig-1g.5gb": 7}), own, bound, *waiting])
    assert [[d["mig"]["start"] for d in p["devices"]] for p in report["pods"]] == [[4], [], [2]]


def test_nvidia_gpu_schedulers_objects_name_the_cards():
    group = {"apiVersion": "resources.scheduler.caden2016.github.io/v1"}
    infos = {
        u: {"device_id": u, "device_model": "Tesla T4", "device_busid": u}
        for u in ("GPU-a", "GPU-b")
    }
    held = [{"container_name": "main", "device_info": [infos["GPU-b"]]}]
    objects = [
        node({"nvidia.com/gpu": 2}),
        group | {"kind": "GpuNode", "metadata": {"name": "n"}, "spec": {"device_infos": infos}},
        group
        | {
            "kind": "GpuPod",
            "metadata": {"name": "default-p"},
            "spec": {"node_name": "n", "containers_device": held},
        },
        pod("p", WHOLE, nodeName="n"),
    ]
    assert [(c["uuid"], c["pods"]) for c in cards(simulate(objects=objects))] == [
        ("GPU-a", []),
        ("GPU-b", ["default/p"]),
    ]


def test_other_systems_pods_can_go_on_gpuctls_nodes():
    asked = [{"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000}, {"aliyun.com/gpu-mem": 4}, WHOLE]
    report = simulate(
        "--nodes", "4xt4", objects=[pod(f"p{n}", each) for n, each in enumerate(asked)]
    )
    assert [[d["memoryMiB"] for d in p["devices"]] for p in report["pods"]] == [
        [3000, 3000],
        [4096],
        [14972],
    ]


@pytest.mark.parametrize(
    "written",
    [
        {"resourceClaims": [{"name": "gpu"}]},
        {"limits": {"example.com/vgpu": 1}},
        {"limits": {"nvidia.com/GA102GL_A10": 1}},
        {"annotations": {"run.ai/mig-device": "1g.5gb"}},
    ],
)
def test_a_request_that_is_not_understood_is_never_an_idle_card(written):
    report = simulate(
        objects=[
            T4,
            pod("holder", **written, nodeName="n"),
            pod("odd", **written),
            pod("plain", WHOLE),
        ]
    )
    assert states(report) == {"holder": "bound", "odd": "pending", "plain": "pending"}
    assert report["summary"]["emptyGpus"] == 0
    assert any("does not understand" in warning for warning in report["warnings"])


def test_an_overbooked_card_is_reported_and_a_guess_is_marked():
    report = simulate(objects=[T4, *(pod(name, WHOLE, nodeName="n") for name in "abc")])
    assert "overbooked" in report["warnings"][0]
    assert all(device["inferred"] for p in report["pods"] for device in p["devices"])
    assert "table of models" in cards(report)[0]["memorySource"]
    (unknown,) = cards(simulate(objects=[node({"nvidia.com/gpu": 1})]))
    assert (unknown["memoryMiB"], unknown["model"], unknown["uuid"]) == (None, None, None)
