"""Other schedulers' terms for gangs mean the same, or are named."""

import json

import pytest

from tests.running import as_stdin, run, simulate
from tests.simulator.test_roles import HOST, INDEX, nodes_of, placed_by_role, reason
from tests.simulator.test_sharing import codes, pod_group, racks
from tests.testbed.specs import pod

KAI, VOLCANO = "scheduling.run.ai/v2alpha2", "scheduling.volcano.sh/v1beta1"
KUEUE, LWS = "kueue.x-k8s.io/", "leaderworkerset.sigs.k8s.io/"
IN_VOLCANO = {"scheduling.k8s.io/group-name": "g"}


def members(name, size, annotations, labels=lambda n: {}, **written):
    return [
        pod(f"{name}-{n}", annotations=annotations, labels=labels(n), **written)
        for n in range(size)
    ]


def subgroup(name, size, **written):
    labels = {"kai.scheduler/subgroup-name": name}
    return members(name, size, {"pod-group-name": "g"}, lambda n: labels, **written)


def task(name, size, **written):
    def labels(n):
        return {"volcano.sh/task-spec": name, "volcano.sh/partition-id": str(n // 2)}

    return members(name, size, IN_VOLCANO, labels, **written)


def unfollowed(report):
    return {
        u["rule"] for each in report["pods"] for u in each.get("unknown", ()) if not u["command"]
    }


@pytest.mark.parametrize(("cards", "placed"), [(4, 0), (5, 5), (6, 5), (7, 7)])
def test_kai_needs_so_many_subgroups_and_each_whole(cards, placed):
    replicas = [{"name": f"p{n}", "parent": "prefill", "minMember": 2} for n in range(3)]
    tree = [{"name": "prefill", "minSubGroup": 2}, *replicas, {"name": "decode", "minMember": 1}]
    pods = [each for n in range(3) for each in subgroup(f"p{n}", 2)] + subgroup("decode", 1)
    report = simulate(objects=[*racks(a=cards), pod_group(KAI, subGroups=tree), *pods])
    assert len(nodes_of(report)) == placed
    assert not unfollowed(report)


@pytest.mark.parametrize(("cards", "placed"), [({"a": 4, "b": 2}, 6), ({"a": 3, "b": 3}, 0)])
def test_kai_keeps_a_parent_of_subgroups_in_one_domain(cards, placed):
    rack = {"topology": "t", "requiredTopologyLevel": "rack"}
    tree = [{"name": "both", "topologyConstraint": rack}, {"name": "z", "minMember": 2}]
    tree += [{"name": name, "parent": "both", "minMember": 2} for name in "xy"]
    pods = [each for name in "zxy" for each in subgroup(name, 2)]
    report = simulate(objects=[*racks(**cards), pod_group(KAI, subGroups=tree), *pods])
    assert len(nodes_of(report)) == placed


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ([{"name": "x", "parent": "y"}, {"name": "y", "parent": "x"}], "form a cycle"),
        ([{"name": "x", "parent": "gone"}], "the parent 'gone' is not among its subGroups"),
        ([{"name": "x"}, {"name": "x"}], "two subGroups have one name"),
        ([{"name": "x", "minMember": "two"}], "subGroups[0].minMember"),
        ("x", "subGroups"),
    ],
)
def test_a_tree_that_cannot_be_meant_is_named(tree, words):
    report = simulate(objects=[*racks(a=2), pod_group(KAI, subGroups=tree), *subgroup("x", 2)])
    assert codes(report) == ["group"] * 2 and words in reason(report)


@pytest.mark.parametrize(("minimum", "placed"), [(4, {}), (3, {"a": 4})])
def test_volcanos_tasks_count_only_if_min_member_covers_them(minimum, placed):
    stated = pod_group(VOLCANO, minMember=minimum, minTaskMember={"a": 2, "b": 2})
    pods = *task("a", 4), *task("b", 2, gpu=8)
    assert placed_by_role(simulate(objects=[*racks(a=4), stated, *pods])) == placed


@pytest.mark.parametrize("selector", [{"volcano.sh/task-spec": "w"}, {}])
@pytest.mark.parametrize(("cards", "placed"), [(3, 0), (5, 4), (6, 6)])
def test_volcanos_subgroups_start_whole(selector, cards, placed):
    policy = {"name": "w", "subGroupSize": 2, "minSubGroups": 2}
    policy |= {"labelSelector": {"matchLabels": selector}}
    policy |= {"matchLabelKeys": ["volcano.sh/partition-id"]}
    stated = pod_group(VOLCANO, minMember=1, subGroupPolicy=[policy])
    assert len(nodes_of(simulate(objects=[*racks(a=cards), stated, *task("w", 6)]))) == placed


@pytest.mark.parametrize("wanted", [{"nvidia.com/gpu": "6"}, {"cpu": "2500m"}])
@pytest.mark.parametrize(("cards", "placed"), [(4, 0), (6, 3)])
def test_min_resources_are_a_minimum(wanted, cards, placed):
    stated = pod_group(VOLCANO, minMember=1, minResources=wanted)
    report = simulate(objects=[*racks(a=cards), stated, *task("w", 4, gpu=2, cpu="1")])
    assert (len(nodes_of(report)), unfollowed(report)) == (placed, set())


@pytest.mark.parametrize(
    ("marks", "spec", "named"),
    [
        (IN_VOLCANO, {"networkTopology": {"mode": "hard"}}, "its PodGroup's networkTopology"),
        (IN_VOLCANO, {"minResources": {"nvidia.com/gpu": 64}}, "its PodGroup's minResources"),
        (IN_VOLCANO, {"someNewTerm": 3}, "its PodGroup's someNewTerm"),
        ({"grove.io/podgang": "g"}, {}, "grove.io/podgang"),
        ({"godel.bytedance.com/pod-group-name": "g"}, {}, "godel.bytedance.com/pod-group-name"),
    ],
)
def test_a_term_that_is_not_followed_is_in_each_pods_answer(marks, spec, named):
    objects = [*racks(a=1), pod_group(VOLCANO, minMember=1, **spec), *members("w", 2, marks)]
    report = simulate(objects=objects)
    assert codes(report) == ["placed", "no-free-card"]
    assert [each["unknown"] for each in report["pods"]] == [[{"rule": named, "command": ""}]] * 2
    assert named in " ".join(
        run("explain", "g", "--from", "-", stdin=as_stdin(objects)).stdout.split()
    )


def test_the_reference_of_kubernetes_1_35_is_named():
    pods = members("w", 2, {}, workloadRef={"name": "g", "podGroup": "workers"})
    assert unfollowed(simulate(objects=[*racks(a=1), *pods])) == {"spec.workloadRef"}


def test_kueue_keeps_each_pod_set_and_each_slice_in_a_domain():
    marks = {f"{KUEUE}pod-group-name": "g", f"{KUEUE}pod-group-total-count": "6"}
    marks[f"{KUEUE}podset-required-topology"] = "rack"
    slices = json.dumps([{"topology": HOST, "size": 2}])
    sliced = {
        f"{KUEUE}role-hash": "w",
        f"{KUEUE}podset-slice-required-topology-constraints": slices,
    }
    pods = members("w", 4, marks | sliced, lambda n: {INDEX: str(n)})
    pods += members("x", 2, marks | {f"{KUEUE}role-hash": "x"})
    found = nodes_of(simulate(objects=[*racks(a1=3, a2=1, b1=2, b2=2), *pods]))
    assert [found[f"w-{n}"] for n in range(4)] == ["b1", "b1", "b2", "b2"]
    assert found["x-0"][0] == found["x-1"][0] == "a"


@pytest.mark.parametrize(("cards", "code"), [({"a": 1, "b": 1}, "group"), ({"a": 2}, "placed")])
def test_armadas_gang(cards, code):
    terms = {"gangId": "g", "gangCardinality": "2", "gangNodeUniformityLabel": "rack"}
    marks = {f"armadaproject.io/{key}": value for key, value in terms.items()}
    assert codes(simulate(objects=[*racks(**cards), *members("w", 2, marks)])) == [code] * 2


def test_yunikorn_does_not_wait_for_a_submitter_that_comes_later():
    groups = [
        {"name": "w", "minMember": 2, "minResource": {"gpuctl.io/gpu": 1}},
        {"name": "submitter", "minMember": 1, "minResource": {"cpu": "1"}},
    ]
    marks = {"task-group-name": "w", "task-groups": json.dumps(groups), "app-id": "g"}
    pods = members("w", 2, {f"yunikorn.apache.org/{key}": value for key, value in marks.items()})
    assert codes(simulate(objects=[*racks(a=2), *pods])) == ["placed"] * 2
    assert codes(simulate(objects=[*racks(a=1), *pods])) == ["group"] * 2


def template(annotations=None, **spec):
    written = pod("", annotations=annotations)
    return {"metadata": {"annotations": annotations or {}}, "spec": written["spec"] | spec}


def manifest(api_version, kind, metadata=None, **spec):
    metadata = {"name": "m", **(metadata or {})}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def ray(labels, **spec):
    workers = {"groupName": "w", "replicas": 2, "minReplicas": 2, "template": template()}
    spec |= {"headGroupSpec": {"template": template()}, "workerGroupSpecs": [workers]}
    return manifest("ray.io/v1", "RayCluster", {"labels": labels}, **spec)


def pytorch(pods, **spec):
    workers = {"Worker": {"replicas": 3, "template": pods}}
    return manifest("kubeflow.org/v1", "PyTorchJob", pytorchReplicaSpecs=workers, **spec)


def lws(annotations=None, **group):
    metadata = {"annotations": annotations or {}}
    return manifest(
        "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", metadata, leaderWorkerTemplate=group
    )


def volcano_job(**written):
    tasks = [{"name": "w", "template": template(), **written}]
    return manifest("batch.volcano.sh/v1alpha1", "Job", tasks=tasks)


IN_A_RACK = {f"{KUEUE}podset-required-topology": "rack"}
GANGS_OF_THREE = {
    "a scheduling policy": pytorch(template(), runPolicy={"schedulingPolicy": {"minAvailable": 3}}),
    "a gang scheduler": pytorch(template(schedulerName="volcano")),
    "KubeRay's switch": ray({"ray.io/gang-scheduling-enabled": "true"}),
    "KubeRay and Volcano": ray({"ray.io/scheduler-name": "volcano"}),
    "KubeRay and KAI": ray({"kai.scheduler/queue": "q"}),
    "LeaderWorkerSet": lws(size=3, workerTemplate=template(schedulerName="volcano")),
    "Kueue's topology": manifest("batch/v1", "Job", parallelism=3, template=template(IN_A_RACK)),
    "Volcano's annotation": manifest(
        "apps/v1",
        "Deployment",
        {"annotations": {"scheduling.volcano.sh/group-min-member": "3"}},
        replicas=3,
        template=template(),
    ),
}


@pytest.mark.parametrize("how", GANGS_OF_THREE)
@pytest.mark.parametrize(("cards", "code"), [(2, "group"), (3, "placed")])
def test_a_manifest_that_declares_a_gang_is_one(how, cards, code):
    assert codes(simulate(objects=[*racks(a=cards), GANGS_OF_THREE[how]])) == [code] * 3


def test_a_manifests_topology_holds():
    by_kai = {"kai.scheduler/topology-required-placement": "rack"}
    job = pytorch(template(schedulerName="kai-scheduler"))
    job["metadata"]["annotations"] = by_kai
    for each in (job, GANGS_OF_THREE["Kueue's topology"]):
        assert codes(simulate(objects=[*racks(a=2, b=2), each])) == ["group"] * 3


def test_a_deployments_replicas_need_not_share_a_domain():
    metadata = {"annotations": {"kai.scheduler/topology-required-placement": "rack"}}
    written = manifest("apps/v1", "Deployment", metadata, replicas=3, template=template(IN_A_RACK))
    assert codes(simulate(objects=[*racks(a=1, b=1), written])).count("placed") == 2


def test_groves_cliques_each_keep_their_minimum():
    def clique(name, gpus):
        spec = {"replicas": 3, "minAvailable": 1, "podSpec": pod("", gpu=gpus)["spec"]}
        return {"name": name, "spec": spec}

    cliques = {"cliques": [clique("small", 1), clique("large", 4)]}
    written = manifest("grove.io/v1alpha1", "PodCliqueSet", replicas=1, template=cliques)
    assert placed_by_role(simulate(objects=[*racks(a=4), written])) == {}
    placed = placed_by_role(simulate(objects=[*racks(a=5), written]))
    assert placed == {"m-0-small": 1, "m-0-large": 1}


def test_a_volcano_jobs_partitions_start_whole_and_its_topology_is_named():
    policy = {"partitionSize": 2, "minPartitions": 1, "networkTopology": {"mode": "hard"}}
    report = simulate(objects=[*racks(a=5), volcano_job(replicas=6, partitionPolicy=policy)])
    assert len(nodes_of(report)) == 4
    assert unfollowed(report) == {"volcano.sh/network-topology-mode"}


@pytest.mark.parametrize(
    ("size", "policy", "subgroups"),
    [(4, "LeaderWorker", [[0, 1], [2, 3]]), (5, "LeaderWorker", [[0, 1, 2], [3, 4]])],
)
def test_each_subgroup_of_a_leader_worker_set_has_a_domain_to_itself(size, policy, subgroups):
    written = lws(
        {f"{LWS}subgroup-exclusive-topology": "rack"},
        size=size,
        workerTemplate=template(),
        subGroupPolicy={"subGroupSize": 2, "subGroupPolicyType": policy},
    )
    found = nodes_of(simulate(objects=[*racks(a=8, b=8), written]))
    where = [found["m-0"], *(found[f"m-0-{n}"] for n in range(1, size))]
    assert sorted([n for n in range(size) if where[n] == node] for node in "ab") == subgroups
