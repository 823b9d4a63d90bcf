import csv
import json
import re

import pytest

from tests.running import EXAMPLE, as_stdin, cards, run, simulate, states
from tests.testbed import specs
from tests.testbed.specs import pod


def cluster(**shapes):
    """By node: how many cards, and their MiB."""
    for name, shape in shapes.items():
        devices = specs.devices(name, *shape)
        yield from (specs.node(name, devices, cpu="8"), specs.gpunode(name, devices))


def bound(name, node, index, memory_mib=None, **written):
    made = pod(
        name, nodeName=node, **({"memory": f"{memory_mib}Mi"} if memory_mib else {}), **written
    )
    device = {
        "uuid": f"GPU-{node}-{index}",
        "memoryMiB": memory_mib or 16384,
        "compute": 0 if memory_mib else 100,
    }
    record = {"version": 1, "podUID": name, "node": node, "containers": {"main": [device]}}
    made["metadata"] |= {"uid": name, "annotations": {"gpuctl.io/allocation": json.dumps(record)}}
    made["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": name, "controller": True}]
    return made


def workload(kind, name, **spec):
    template = {"metadata": {"labels": {"app": name}}, "spec": pod("", memory="8Gi")["spec"]}
    spec |= {"selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def explain(name, objects):
    return json.loads(
        run("explain", name, "--from", "-", "-o", "json", stdin=as_stdin(objects)).stdout
    )


def test_pods_go_by_priority_then_age_then_input_order():
    def made(name, at=None, **spec):
        return (p := pod(name, **spec)) | {"metadata": p["metadata"] | {"creationTimestamp": at}}

    pods = [
        made("z"),
        made("y"),
        made("young", "2026-01-02T00:00:00Z"),
        made("old", "2026-01-01T00:00:00Z"),
        made("urgent", priority=1),
    ]
    for room in range(1, 5):
        placed = {
            n
            for n, state in states(simulate(objects=[*cluster(a=(room,)), *pods])).items()
            if state == "placed"
        }
        assert placed == set(["urgent", "old", "young", "z"][:room])


def test_the_rules_that_kube_scheduler_checks_are_modelled():
    host, gpunode = cluster(a=(8,))
    host["spec"]["taints"] = [{"key": "gpu", "effect": "NoSchedule"}]
    ok = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
    term = {"labelSelector": {}, "topologyKey": "kubernetes.io/hostname"}
    beside = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    term["namespaces"] = ["empty"]
    pods = [
        pod("taint"),
        pod("node-selector", nodeSelector={"zone": "b"}, **ok),
        pod("host-cpu", cpu="9", **ok),
        pod("gated", schedulingGates=[{"name": "x"}], **ok),
        pod("pod-affinity", affinity=beside, **ok),
    ]
    report = simulate(objects=[host, gpunode, *pods])
    assert all(p["code"] == p["name"] for p in report["pods"])


def test_pods_alone_show_their_records_their_demand_and_what_is_missing():
    objects = [bound("a", "n", 3, 4096), pod("b", gpu=2, namespace="ml")]
    report = simulate(objects=objects)
    assert [(c["uuid"], c["memoryMiB"], c["usedMemoryMiB"]) for c in cards(report)] == [
        ("GPU-n-3", None, 4096)
    ]
    assert [(n["name"], n["wholeCards"], n["shareMemoryMiB"]) for n in report["namespaces"]] == [
        ("default", 0, 4096),
        ("ml", 2, 0),
    ]
    assert "kubectl get nodes" in report["warnings"][0]
    assert "Demand by namespace" in run("simulate", "-", stdin=as_stdin(objects)).stdout
    assert states(simulate("--nodes", "4xt4:1", objects=objects)) == {"a": "bound", "b": "placed"}


def test_workloads_expand_unless_their_pods_are_there():
    running = bound("web-abc-1", "a", 0, 8192, labels={"pod-template-hash": "abc"})
    running["metadata"]["ownerReferences"] = [
        {"kind": "ReplicaSet", "name": "web-abc", "controller": True}
    ]
    objects = [
        *cluster(a=(2,)),
        running,
        workload("Deployment", "web"),
        workload("StatefulSet", "db", replicas=2),
        workload("Job", "batch", parallelism=5, completions=2),
        workload("Job", "paused", suspend=True),
        workload("DaemonSet", "everywhere"),
    ]
    expected = {
        "web-abc-1": "bound",
        "db-0": "placed",
        "db-1": "placed",
        "batch-0": "placed",
        "batch-1": "pending",
        "paused-0": "pending",
        "everywhere-a-0": "pending",
    }
    assert states(simulate(objects=objects)) == expected
    scaled = simulate("--scale", "web=0", "--scale", "default/sts/db=1", objects=objects[:-2])
    assert states(scaled) == dict.fromkeys(["db-0", "batch-0", "batch-1"], "placed")
    assert states(simulate("--scale", "web=2", objects=objects[:3])) == {
        "web-abc-1": "bound",
        "web-0": "placed",
    }


def test_stranded_capacity_is_told_by_cause():
    other = specs.devices("c", model="NVIDIA A10")
    t4 = {"annotations": {"gpuctl.io/model": "T4"}}
    pods = [
        bound("x", "a", 0, 12288, cpu="1"),
        bound("y", "b", 0, cpu="8"),
        pod("w", memory="8Gi", cpu="1", **t4),
    ]
    for each in pods[:2]:
        each["metadata"]["annotations"] |= t4["annotations"]
    report = simulate(
        objects=[*cluster(a=(1,), b=(2,)), specs.node("c", other), specs.gpunode("c", other), *pods]
    )
    assert report["summary"]["strandedBy"] == {"fragments": 0.25, "host": 1, "model": 1}
    assert report["largestFit"] == {
        "wholeCards": 1,
        "memoryMiB": 16384,
        "compute": 100,
        "migProfile": None,
    }


def test_explain_finds_the_fewest_moves_and_only_real_ones():
    tenants = [bound("a1", "a", 0, 3000), bound("a2", "a", 0, 3000), bound("b1", "a", 1, 7000)]
    answer = explain("big", [*cluster(a=(2,)), *tenants, pod("big", memory="14000Mi")])
    assert (answer["nearest"]["index"], answer["nearest"]["free"]) == (0, 10384)
    assert [holder["pod"] for holder in answer["nearest"]["holders"]] == [
        "default/a1",
        "default/a2",
    ]
    assert answer["smaller"][0]["limits"]["gpuctl.io/memory"] == "10384Mi"
    assert answer["moves"] == [
        {"pod": "default/b1", "from": {"node": "a", "gpus": [1]}, "to": {"node": "a", "gpus": [0]}}
    ]
    stuck = [bound("a1", "a", 0, 9000), bound("b1", "a", 1, 9000)]
    assert explain("big", [*cluster(a=(2,)), *stuck, pod("big", memory="14000Mi")])["moves"] is None
    assert (
        "did you mean search/rerank-0" in run("explain", "search/rerank-", "--from", EXAMPLE).stderr
    )


def test_a_drain_places_the_nodes_pods_again():
    report = simulate(
        "--drain",
        "a",
        objects=[*cluster(a=(2,), b=(1,)), bound("x", "a", 0), bound("y", "a", 1), pod("new")],
    )
    assert [(p["node"], p.get("movedFrom")) for p in report["pods"]] == [
        (None, None),
        ("b", "a"),
        (None, "a"),
    ]


def test_preemption_shows_who_would_be_evicted():
    tenants = [bound(f"low-{n}", "a", n, 12000, priority=n) for n in range(3)]
    objects = [*cluster(a=(3, 22500)), *tenants, pod("urgent", memory="20000Mi", priority=9)]
    assert states(simulate(objects=objects))["urgent"] == "pending"
    assert simulate("--preempt", objects=objects)["pods"][-1]["victims"] == ["default/low-0"]
    objects[-1]["spec"]["preemptionPolicy"] = "Never"
    assert states(simulate("--preempt", objects=objects))["urgent"] == "pending"


def test_a_repack_frees_cards_and_nodes():
    tenants = [
        bound("x", "a", 0, 4000),
        bound("y", "a", 1, 4000),
        bound("z", "b", 0, 4000),
        bound("w", "c", 0),
    ]
    repack = simulate("--repack", objects=[*cluster(a=(2,), b=(1,), c=(1,)), *tenants])["repack"]
    assert (repack["cardsFreed"], repack["nodesFreed"], len(repack["moves"])) == (2, 1, 2)


@pytest.mark.parametrize(
    "peaks",
    [
        "namespace,pod,peak_mib\ndefault,p0,4000\ndefault,p1,4000\ndefault,p2,15000\n",
        "Pod;Peak memory\r\np0;4000Mi\r\np1;3.90625Gi\r\n",
        json.dumps(
            {
                "data": {
                    "result": [
                        {"metric": {"exported_pod": f"p{n}", "pod": "dcgm"}, "value": [0, "4000"]}
                        for n in (0, 1)
                    ]
                }
            }
        ),
    ],
)
def test_usage_sizes_whole_card_pods_first(peaks, tmp_path):
    (tmp_path / "peaks").write_text(peaks)
    host = {
        "kind": "Node",
        "metadata": {"name": "n", "labels": {"nvidia.com/gpu.product": "Tesla-T4"}},
        "status": {"capacity": {"nvidia.com/gpu": 3}},
    }
    whole = specs.container(gpu=None) | {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    objects = [host, *(pod(f"p{n}", whole, nodeName="n") for n in range(3))]
    assert simulate("--repack", objects=objects)["repack"]["cardsFreed"] == 0
    repack = simulate("--usage", tmp_path / "peaks", objects=objects)["repack"]
    assert ([each["toMiB"] for each in repack["resized"]], repack["cardsFreed"]) == (
        [4800, 4800],
        1,
    )


def test_a_comparison_has_each_policys_own_result():
    objects = [*cluster(a=(2,)), pod("x", memory="1Gi"), pod("y", memory="1Gi"), pod("z")]
    rows = simulate("--compare", objects=objects)["comparison"]
    assert {row["policy"]: row["pending"] for row in rows}.items() >= {
        "binpack": 0,
        "lookahead": 0,
        "spread": 1,
    }.items()


HOSTILE = "=<img src=x onerror=alert(1)>\x1b[2J\n" + "long" * 40


def test_names_stay_text_in_every_output():
    objects = [
        *cluster(**{HOSTILE: (1,)}),
        pod(HOSTILE, namespace=HOSTILE),
        pod(HOSTILE + "2", gpu=5),
    ]

    def output(*arguments):
        return run(*arguments, stdin=as_stdin(objects)).stdout

    text = output("simulate", "-", "-o", "wide")
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= 100
    assert "<img" not in output("simulate", "-", "-o", "html")
    rows = list(csv.reader(output("status", "--from", "-", "-o", "csv").splitlines()))
    assert len(rows) == 2 and rows[1][0].startswith("'=")


def test_colour_is_for_terminals_only_and_big_clusters_are_summarised():
    assert (
        "\x1b["
        in run("simulate", EXAMPLE, color=True, env={"NO_COLOR": None, "TERM": "xterm"}).stdout
    )
    assert "\x1b[" not in run("simulate", EXAMPLE, color=True, env={"NO_COLOR": "1"}).stdout
    big = run("simulate", EXAMPLE, "--nodes", "8xh100:200").stdout
    assert len(big.splitlines()) < 40 and re.search(r"H100 80GB HBM3 +1,600", big)


def test_audit_reads_a_dump():
    objects = [*cluster(a=(1,)), bound("x", "a", 0, 9000)]
    assert run("audit", "--from", "-", stdin=as_stdin(objects)).exit_code == 0
    result = run("audit", "--from", "-", stdin=as_stdin([*objects, bound("y", "a", 0, 9000)]))
    assert (result.exit_code, "default/x, default/y" in result.stdout) == (1, True)
