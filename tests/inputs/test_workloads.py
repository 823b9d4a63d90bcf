import json

import pytest
import yaml

from gpuctl.inputs.dump import read_dump
from gpuctl.inputs.kinds import KINDS
from gpuctl.inputs.workloads import expand, workload_of
from tests.inputs.written import GPU, made, node, outcomes, pod, template, warnings
from tests.running import as_stdin, run, simulate, states

ONE, TWO, NONE = template(1), template(2), template(0)
ROOM = ("--nodes", "8xh100:4")
SERVING, RAY, VIRT = "serving.kserve.io/v1beta1", "ray.io/v1", "kubevirt.io/v1"
TRAINER, LWS = "trainer.kubeflow.org/v1alpha1", "leaderworkerset.x-k8s.io/v1"
RAY_CLUSTER = {
    "headGroupSpec": {"template": NONE},
    "workerGroupSpecs": [
        {"groupName": "g", "replicas": 1, "minReplicas": 2, "template": ONE},
        {"groupName": "big", "replicas": 1, "numOfHosts": 2, "template": TWO},
    ],
}
ROLES = {"Master": {"template": ONE}, "Worker": {"replicas": 2, "template": TWO}}
MODEL = {"model": {"resources": {"limits": {GPU: 1}}}}
MACHINE = {"domain": {"devices": {"gpus": [{"deviceName": GPU}]}}}
DYNAMO, GROVE, AIBRIX = (
    "nvidia.com/v1alpha1",
    "grove.io/v1alpha1",
    "orchestration.aibrix.ai/v1alpha1",
)
SERVICES = {
    "Frontend": {},
    "Decode": {"replicas": 2, "multinode": {"nodeCount": 2}, "resources": {"limits": {"gpu": "2"}}},
}
CLIQUES = {
    "cliques": [
        {"name": "router", "spec": {"podSpec": NONE["spec"]}},
        {"name": "worker", "spec": {"replicas": 2, "podSpec": ONE["spec"]}},
    ],
    "podCliqueScalingGroups": [{"name": "g", "cliqueNames": ["worker"], "replicas": 2}],
}
STORM_ROLES = [
    {"name": "prefill", "replicas": 1, "podGroupSize": 2, "template": TWO},
    {"name": "decode", "replicas": 1, "template": ONE},
]
JOB = {"spec": {"parallelism": 2, "template": ONE}}


def workload(api_version, kind, **spec):
    return made(api_version, kind, "w", spec)


# Each workload, with the GPUs of each of its pods.
WORKLOADS = [
    (workload("apps/v1", "Deployment", replicas=2, template=ONE), [1, 1]),
    (workload("apps/v1", "StatefulSet", template=TWO), [2]),
    (workload("apps/v1", "ReplicaSet", template=ONE), [1]),
    (workload("v1", "ReplicationController", template=ONE), [1]),
    (workload("apps/v1", "DaemonSet", template=ONE), [1] * 4),
    (workload("batch/v1", "Job", parallelism=5, completions=2, template=ONE), [1, 1]),
    (workload("batch/v1", "CronJob", jobTemplate=JOB), [1, 1]),
    (workload("argoproj.io/v1alpha1", "Rollout", replicas=3, template=ONE), [1] * 3),
    *(
        (workload("kubeflow.org/v1", f"{kind}Job", **{f"{field}ReplicaSpecs": ROLES}), [1, 2, 2])
        for kind in ("PyTorch", "TF", "MPI", "XGBoost", "Paddle", "JAX", "MX")
        for field in [kind.lower().replace("oost", "")]
    ),
    (
        workload(
            TRAINER, "TrainJob", trainer={"numNodes": 3, "resourcesPerNode": {"limits": {GPU: 4}}}
        ),
        [4] * 3,
    ),
    (
        workload(
            "jobset.x-k8s.io/v1alpha2",
            "JobSet",
            replicatedJobs=[{"name": "a", "replicas": 3, "template": JOB}],
        ),
        [1] * 6,
    ),
    (
        workload(
            LWS,
            "LeaderWorkerSet",
            replicas=2,
            leaderWorkerTemplate={"size": 3, "leaderTemplate": ONE, "workerTemplate": TWO},
        ),
        [1, 1, 2, 2, 2, 2],
    ),
    (workload(RAY, "RayCluster", **RAY_CLUSTER), [0, 1, 1, 2, 2]),
    (workload(RAY, "RayJob", rayClusterSpec=RAY_CLUSTER), [0, 1, 1, 2, 2]),
    (workload(RAY, "RayService", rayClusterConfig=RAY_CLUSTER), [0, 1, 1, 2, 2]),
    (workload(SERVING, "InferenceService", predictor=MODEL | {"minReplicas": 0}), [1]),
    (
        workload(
            SERVING,
            "LLMInferenceService",
            replicas=2,
            template=ONE["spec"],
            prefill={
                "parallelism": {"data": 4, "dataLocal": 2},
                "template": TWO["spec"],
                "worker": TWO["spec"],
            },
        ),
        [1, 1, 2, 2],
    ),
    (
        workload(
            "batch.volcano.sh/v1alpha1",
            "Job",
            tasks=[{"replicas": 1, "template": NONE}, {"replicas": 2, "template": TWO}],
        ),
        [0, 2, 2],
    ),
    (workload(DYNAMO, "DynamoGraphDeployment", services=SERVICES), [0, 2, 2, 2, 2]),
    (workload(DYNAMO, "DynamoComponentDeployment", replicas=2, podTemplate=ONE), [1, 1]),
    (workload(GROVE, "PodCliqueSet", replicas=2, template=CLIQUES), [0, 0, *[1] * 8]),
    (workload(GROVE, "PodGangSet", replicas=1, template=CLIQUES), [0, 1, 1, 1, 1]),
    (
        workload(AIBRIX, "StormService", replicas=2, template={"spec": {"roles": STORM_ROLES}}),
        [1, 1, 2, 2, 2, 2],
    ),
    (
        workload(AIBRIX, "RayClusterFleet", replicas=2, template={"spec": RAY_CLUSTER}),
        [0, 0, 1, 1, 1, 1, 2, 2, 2, 2],
    ),
    (workload("kubeai.org/v1", "Model", minReplicas=2, resourceProfile="nvidia-gpu-l4:2"), [2, 2]),
    (workload("apps.nvidia.com/v1alpha1", "NIMService", resources={"limits": {GPU: 2}}), [2]),
    (workload(VIRT, "VirtualMachine", running=True, template={"spec": MACHINE}), [1]),
    (workload(VIRT, "VirtualMachineInstance", **MACHINE), [1]),
]
BY_KIND = {each["kind"]: each for each, _ in reversed(WORKLOADS)}
EVERY_WORKLOAD = pytest.mark.parametrize(
    ("written", "gpus"), WORKLOADS, ids=[each["kind"] for each, _ in WORKLOADS]
)


def gpus_of(*objects, flags=()):
    return sorted(map(len, outcomes(*objects, flags=(*ROOM, *flags)).values()))


def expanded(tmp_path, *objects):
    (tmp_path / "dump").write_text(as_stdin(objects))
    dump = read_dump([str(tmp_path / "dump")])
    expand(dump, {})
    return dump


def test_every_row_of_the_table_has_an_example():
    shown = {(each["apiVersion"].rpartition("/")[0], each["kind"]) for each, _ in WORKLOADS}
    assert shown == {(row.group, row.kind) for row in KINDS}


@EVERY_WORKLOAD
def test_a_workload_makes_its_controllers_pods(written, gpus):
    assert gpus_of(written) == gpus


@EVERY_WORKLOAD
def test_pods_keep_their_owner_and_their_group(written, gpus, tmp_path):
    marked = json.dumps(written).replace('"metadata": {}', '"metadata": {"labels": {"g": "x"}}')
    dump = expanded(tmp_path, json.loads(marked), node())
    assert {workload_of(each, dump.workloads) for each in dump.pods.values()} == {*dump.workloads}
    for each in dump.pods.values():
        (owner,) = each.metadata.owner_references
        assert (owner.kind, owner.name) == (written["kind"], "w")
        assert ("g" in each.metadata.labels) == ('"g": "x"' in marked) or "LLM" in owner.kind


@EVERY_WORKLOAD
def test_a_field_of_the_wrong_type_gives_no_traceback(written, gpus):
    for key in written["spec"]:
        for value in ("text", [1], {"a": [None]}, -1):
            broken = written | {"spec": written["spec"] | {key: value}}
            assert run("simulate", "-", stdin=as_stdin([broken])).exit_code in (0, 2)


@pytest.mark.parametrize(
    ("kind", "change", "said"),
    [
        ("Job", {"suspend": True}, "is suspended"),
        ("PyTorchJob", {"runPolicy": {"suspend": True}}, "is suspended"),
        ("JobSet", {"suspend": True}, "is suspended"),
        ("RayJob", {"suspend": True}, "is suspended"),
        ("TrainJob", {"suspend": True}, "is suspended"),
        ("CronJob", {}, "runs on a schedule"),
        ("VirtualMachine", {"running": False}, "is stopped"),
    ],
)
def test_a_workload_that_does_not_run_yet_shows_its_pods_and_says_so(kind, change, said):
    idle = BY_KIND[kind] | {"spec": BY_KIND[kind]["spec"] | change}
    assert gpus_of(idle) == gpus_of(BY_KIND[kind])
    assert f"{kind} default/w: it {said}" in warnings(idle, flags=ROOM)


def test_a_finished_job_asks_for_nothing():
    done = {"status": {"conditions": [{"type": "Succeeded", "status": "True"}]}}
    assert gpus_of(BY_KIND["PyTorchJob"] | done) == []


def test_no_replicas_is_named():
    assert "at 0 replicas" in warnings(workload("apps/v1", "Deployment", replicas=0, template=ONE))


def test_pods_in_the_input_are_not_made_again_where_the_link_is_missing():
    running = pod("w-0", {GPU: 1}, labels={"leaderworkerset.sigs.k8s.io/name": "w"})
    running["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "name": "w"}]
    stored = BY_KIND["LeaderWorkerSet"] | {"metadata": {"name": "w", "uid": "u"}}
    assert gpus_of(stored, running) == [1]


def test_scale_sets_the_workers():
    assert gpus_of(BY_KIND["PyTorchJob"], flags=("--scale", "w=4")) == [1, 2, 2, 2, 2]


def test_a_train_job_takes_what_it_leaves_out_from_its_runtime():
    step = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    pods = {"spec": {"containers": [{"name": "node", "resources": {"limits": {GPU: 2}}}]}}
    jobs = [{"name": "node", "template": {"metadata": step, "spec": {"template": pods}}}]
    spec = {"mlPolicy": {"numNodes": 2}, "template": {"spec": {"replicatedJobs": jobs}}}
    job = workload(TRAINER, "TrainJob", runtimeRef={"name": "torch"})
    assert gpus_of(job, made(TRAINER, "ClusterTrainingRuntime", "torch", spec)) == [2, 2]
    assert "kubectl get clustertrainingruntimes" in warnings(job)


def test_a_daemon_set_skips_the_nodes_that_it_does_not_tolerate():
    tainted = node({GPU: 1}, name="b") | {"spec": {"taints": [{"key": "k", "effect": "NoExecute"}]}}
    assert list(outcomes(BY_KIND["DaemonSet"], node({GPU: 1}, name="a"), tainted)) == ["w-a-0"]


def test_groups_that_want_a_domain_to_themselves_get_one():
    key = "leaderworkerset.sigs.k8s.io/exclusive-topology"
    exclusive = BY_KIND["LeaderWorkerSet"] | {"metadata": {"name": "w", "annotations": {key: "r"}}}
    report = simulate(objects=[exclusive, node({GPU: 16}, {"r": "one"})])
    assert sorted(states(report).values()) == ["pending"] * 3 + ["placed"] * 3


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (workload("kubeflow.org/v1", "Notebook", template=ONE), f"Notebook default/w: its {GPU}"),
        (workload("apps/v1", "Deploymnet", template=ONE), "if it is a Deployment"),
        (workload("spark.io/v1", "App", executor={"gpu": {"name": GPU}}), "App default/w"),
        (workload("x.io/v1", "A", conf={"spark.executor.resource.gpu.amount": "1"}), "A default/w"),
        (workload("x.io/v1", "A", profile="nvidia-gpu-l4:2"), "its request 'nvidia-gpu-l4:2'"),
        (workload("x.io/v1", "A", accelerators="H100:8"), "its request 'H100:8'"),
        (workload("x.io/v1", "A", gres="gpu:a100:4"), "A default/w"),
        (workload("x.io/v1", "A", args=["train", "--gpus", "4"]), "its request '--gpus 4'"),
        (workload("x.io/v1", "A", script="#SBATCH --gres=gpu:2"), "A default/w"),
        (workload("x.io/v1", "A", patch=json.dumps(ONE)), "A default/w"),
        (workload("x.io/v1", "A", values=f"limits:\n  {GPU}: '{{{{ n }}}}'"), "A default/w"),
        (workload(SERVING, "ServingRuntime", **ONE["spec"]), "no workload in the input names it"),
    ],
)
def test_any_other_object_that_asks_for_a_gpu_is_named(written, said):
    assert said in warnings(written)


def test_objects_that_only_name_the_resource_are_not_warned_of():
    quota = workload("kueue.x-k8s.io/v1beta1", "ClusterQueue", resources=[{"name": GPU}])
    assert warnings(quota, workload("x.io/v1", "Thing", nodeSelector={f"{GPU}.count": "8"})) == ""


@pytest.mark.parametrize(
    "spec",
    [
        {"image": "tensorflow-gpu:2"},
        {"version": "nvidia-gpu:2.1"},
        {"expr": f'sum(requests{{resource="{GPU}"}}) > 4'},
        {"args": ["--num-gpus=0", "--gpu-memory-utilization=0.9"]},
        {"endpoint": "gpu-exporter:9400"},
    ],
)
def test_text_that_only_names_gpus_is_no_request(spec):
    assert warnings(workload("x.io/v1", "Thing", **spec)) == ""


def test_a_folder_may_hold_other_files_but_no_damaged_manifest(tmp_path):
    files = {
        "app.yaml": yaml.safe_dump(BY_KIND["Deployment"]),
        "README.md": "# App\n\nRun it, then wait.\n",
        "values.yaml": "replicas: 2\n",
        "chart.yaml": "kind: Deployment\nspec: {{ toYaml .Values | indent 2 }}\n{{- end }}\n",
        "package.json": '{"name": "app"}',
        "results.csv": "step,loss\n1,0.5\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    report = simulate(tmp_path, *ROOM)
    assert states(report) == {"w-0": "placed", "w-1": "placed"}
    assert all(name in "".join(report["warnings"]) for name in list(files)[1:])
    (tmp_path / "cut.yaml").write_text("kind: Deployment\nspec: {replicas: 2,\n")
    assert run("simulate", tmp_path).exit_code == 2
