"""What the operators for serving and training make of their own fields."""

import pytest
import yaml

from tests.inputs.test_workloads import (
    AIBRIX,
    BY_KIND,
    DYNAMO,
    RAY,
    STORM_ROLES,
    TRAINER,
    TWO,
    gpus_of,
    workload,
)
from tests.inputs.written import GPU, made, node, outcomes, pod, warnings
from tests.objects import dra
from tests.running import run, simulate, states

NIM, KUBEAI = "apps.nvidia.com/v1alpha1", "kubeai.org/v1"


def placed_on(cards, *objects):
    report = simulate(objects=[node({GPU: cards}), *objects])
    return sum(len(each["devices"]) for each in report["pods"])


def test_dynamo_reads_alike_in_both_versions():
    decode = {"name": "Decode", "replicas": 2, "multinode": {"nodeCount": 2}, "podTemplate": TWO}
    graph = workload("nvidia.com/v1beta1", "DynamoGraphDeployment", components=[decode])
    assert gpus_of(graph) == gpus_of(BY_KIND["DynamoGraphDeployment"])[1:]


def test_dynamo_takes_another_resource_for_its_gpu():
    limits = {"gpu": "1", "gpuType": "gpuctl.io/gpu", "custom": {"gpuctl.io/memory": "2Gi"}}
    component = workload(DYNAMO, "DynamoComponentDeployment", resources={"limits": limits})
    assert outcomes(component, flags=("--nodes", "4xt4")) == {"w-0": [2048]}


def test_a_replica_of_several_pods_starts_whole_or_not_at_all():
    gang = {"volcanoSchedulingStrategy": {"minMember": 3}}
    role_set = {"spec": {"roles": STORM_ROLES, "schedulingStrategy": gang}}
    assert placed_on(9, workload(AIBRIX, "StormService", replicas=2, template=role_set)) == 5
    assert placed_on(7, BY_KIND["DynamoGraphDeployment"]) == 4
    assert [placed_on(cards, BY_KIND["PodGangSet"]) for cards in (1, 3, 4)] == [0, 2, 4]


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("DynamoGraphDeployment", {"nvidia.com/dynamo-graph-deployment-name": "w"}),
        (
            "PodCliqueSet",
            {"app.kubernetes.io/part-of": "w", "app.kubernetes.io/managed-by": "grove-operator"},
        ),
        ("StormService", {"storm-service-name": "w"}),
        ("RayClusterFleet", {"orchestration.aibrix.ai/raycluster-fleet-name": "w"}),
        ("Model", {"model": "w", "app.kubernetes.io/managed-by": "kubeai"}),
        (
            "NIMService",
            {"app.kubernetes.io/instance": "w", "app.kubernetes.io/managed-by": "k8s-nim-operator"},
        ),
    ],
)
def test_a_clusters_pods_are_not_counted_twice(kind, labels):
    stored = BY_KIND[kind] | {"metadata": {"name": "w", "uid": "u"}}
    assert gpus_of(stored, pod("running", {GPU: 1}, labels=labels)) == [1]


def test_kubeai_takes_its_profile_from_its_config_map():
    profile = {"limits": {GPU: "1"}, "requests": {"cpu": "1500m"}, "nodeSelector": {"card": "big"}}
    text = yaml.safe_dump({"resourceProfiles": {"ours": profile}})
    config = made("v1", "ConfigMap", "kubeai-config", data={"system.yaml": text})
    model = workload(KUBEAI, "Model", minReplicas=3, resourceProfile="ours:2")
    hosts = [node({GPU: 8}, name="small"), node({GPU: 8, "cpu": 7}, {"card": "big"})]
    assert sorted(states(simulate(objects=[*hosts, config, model])).values()) == [
        "pending",
        "placed",
        "placed",
    ]
    assert "its profile ours is unknown" in warnings(model)


def test_a_model_that_scales_from_zero_counts_until_it_is_in_a_cluster():
    model = workload(KUBEAI, "Model", minReplicas=0, resourceProfile="nvidia-gpu-h100:8")
    assert gpus_of(model) == [8]
    assert gpus_of(model | {"metadata": {"name": "w", "uid": "u"}}) == []


def test_a_profile_needs_its_multiple():
    text = yaml.safe_dump(workload(KUBEAI, "Model", resourceProfile="nvidia-gpu-l4"))
    result = run("simulate", "-", stdin=text)
    assert (result.exit_code, "such as nvidia-gpu-l4:2" in result.stderr) == (2, True)


def test_a_nim_pipeline_makes_its_enabled_services():
    spec = BY_KIND["NIMService"]["spec"]
    services = [
        {"name": name, "enabled": name != "off", "spec": spec} for name in ("a", "b", "off")
    ]
    pipeline = workload(NIM, "NIMPipeline", services=services)
    assert gpus_of(pipeline, flags=("--scale", "a=2")) == [2, 2, 2]


def test_a_nim_service_takes_its_gpus_from_its_profile_or_its_parallelism():
    storage = {"nimCache": {"name": "c", "profile": "p"}}
    status = {"profiles": [{"name": "p", "config": {"tp": "4"}}]}
    service = workload(NIM, "NIMService", storage=storage)
    assert gpus_of(service, made(NIM, "NIMCache", "c", {}, status=status)) == [4]
    assert "kubectl get nimcaches" in warnings(service)
    multi = {"parallelism": {"pipeline": 2, "tensor": 8}}
    assert gpus_of(workload(NIM, "NIMService", storage=storage, multiNode=multi)) == [8, 8]


def test_a_nim_service_makes_its_own_claims():
    device = {
        "name": "gpu",
        "attributeSelectors": [{"key": "type", "value": {"stringValue": "gpu"}}],
        "capacitySelectors": [{"key": "memory", "op": "GreaterThan", "value": "40Gi"}],
    }
    service = workload(
        NIM, "NIMService", draResources=[{"claimCreationSpec": {"devices": [device]}}]
    )
    assert outcomes(*dra.served(dra.card(0), dra.card(1, dra.A40)), service) == {"w-0": [dra.A40]}


def train_job(limits, **trainer):
    trainer["resourcesPerNode"] = {"limits": limits}
    return workload(TRAINER, "TrainJob", runtimeRef={"name": "r"}, trainer=trainer)


@pytest.mark.parametrize(
    ("policy", "trainer", "warned"),
    [
        ({"mpi": {}}, {}, True),
        ({"mpi": {}}, {"numProcPerNode": 2}, False),
        ({"xgboost": {}}, {}, True),
        ({"flux": {}}, {}, True),
        ({"torch": {}}, {}, False),
        (None, {}, True),
    ],
)
def test_a_limit_that_trainer_takes_for_a_count_is_named(policy, trainer, warned):
    runtime = made(
        TRAINER, "ClusterTrainingRuntime", "r" if policy else "other", {"mlPolicy": policy}
    )
    said = warnings(train_job({"gpuctl.io/memory": "1Gi"}, **trainer), runtime)
    assert ("write gpuctl.io/memory as an annotation" in said) == warned


def test_a_train_job_gets_its_share_by_annotation():
    job = train_job({"gpuctl.io/gpu": 1})
    metadata = {"annotations": {"gpuctl.io/memory": "1Gi"}}
    job["spec"]["podTemplateOverrides"] = [{"targetJobs": [{"name": "node"}], "metadata": metadata}]
    report = simulate("--nodes", "4xt4", objects=[job])
    assert [device["memoryMiB"] for device in report["pods"][0]["devices"]] == [1024]
    assert "annotation" not in str(report["warnings"])


def test_a_share_that_ray_is_not_told_of_is_named():
    head = {"template": pod("p", {"gpuctl.io/memory": "1Gi"})}
    assert "Ray is not told" in warnings(workload(RAY, "RayCluster", headGroupSpec=head))
