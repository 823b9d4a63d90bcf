"""`explain` and `status` say "fits" only of what can run, and name the likeliest mistakes."""

import asyncio
import csv
import json

import pytest

from gpuctl.diagnose.explain import explain as diagnose
from gpuctl.diagnose.explain import find_pod
from gpuctl.diagnose.uncreated import explain_uncreated
from gpuctl.inputs.live import read_cluster
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.kube.access import Access
from gpuctl.kube.client import ApiError, Client
from gpuctl.objects.installation import SCHEDULER_LABELS
from gpuctl.planner.main import PlanOptions, plan
from gpuctl.report import explanation
from tests import fleets
from tests.fleets import bind, machine, replica
from tests.running import as_stdin, run
from tests.testbed import specs


def explain(objects, *arguments, name="app0-0"):
    result = run("explain", name, "--from", "-", *arguments, stdin=as_stdin(objects))
    return " ".join(result.stdout.split())


def status(*arguments):
    return run("status", *(f"--from={path}" for path in fleets.DUMPS), *arguments).stdout


def refused(pod, message="0/1 nodes are available"):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return pod | {"status": {"conditions": [condition | {"message": message}]}}


def test_only_as_many_fit_as_there_is_room_for():
    pods = json.loads(status("-o", "json"))["pods"]
    reasons = [pod["reason"] for pod in pods if pod["name"].startswith("sft-16")]
    assert [sum(words in each for each in reasons) for words in ("fits now", "ahead")] == [6, 10]


def test_what_is_held_is_told_from_what_is_asked_for():
    def rows(by):
        table = list(csv.DictReader(status("--by", by, "-o", "csv").splitlines()))
        return {next(iter(row.values())): row for row in table}

    training, notebooks = map(rows("namespace").get, ("training", "jhub"))
    assert (training["cards"], training["held"], training["waited_for"]) == ("115", "35.0", "80")
    assert notebooks["held"] == "8.75"
    for by in ("pool", "zone", "model", "owner", "label:team", "label:karpenter.sh/capacity-type"):
        held = sum(float(row["cards_held"]) for row in rows(by).values())
        assert held == pytest.approx(119.03, abs=0.03)
    assert [rows("pool")[pool]["idle_nodes"] for pool in ("t4", "a100")] == ["2", "0"]
    assert "search/Deployment/embed-triton" in rows("owner")


def test_a_namespace_that_is_not_translated_is_named():
    node, gpunode = machine("n", "small")
    node["metadata"]["uid"] = "n"
    pod = refused(replica("app0", 0, "plain"), "1 Insufficient nvidia.com/gpu")
    pod["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": 1}}
    text = explain([node, gpunode, pod])
    assert "waits" in text and "Insufficient nvidia.com/gpu" in text
    assert "kubectl label namespace default gpuctl.io/translate=true" in text


def test_a_node_that_is_not_adopted_is_named():
    files = fleets.DUMPS[0], fleets.EXAMPLE / "next-quarter-shares.yaml"
    text = run("explain", "agent-llm-0", *(f"--from={path}" for path in files)).stdout
    assert "gpuctl node adopt ip-" in " ".join(text.split())


def test_a_taint_is_answered_with_its_toleration():
    taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]
    text = explain([*machine("n", "small", taints=taints), replica("app0", 0, "plain")])
    assert "toleration {key: nvidia.com/gpu, operator: Exists}: it then fits on n" in text


@pytest.mark.parametrize(
    ("annotations", "memory", "remedy"),
    [({"gpuctl.io/mig": "1g.5gb"}, None, "ask for a 1g.10gb slice"), ({}, "8Gi", "mig: auto")],
)
def test_the_right_slice_is_suggested(annotations, memory, remedy):
    cards = specs.devices("n", 1, 81100, "NVIDIA A100-SXM4-80GB")
    profiles = [
        {"name": "1g.10gb", "memoryMiB": 9728, "computeSlices": 1, "size": 1, "max": 7},
        {"name": "7g.80gb", "memoryMiB": 80896, "computeSlices": 7, "size": 8, "max": 1},
    ]
    cards[0]["mig"] = {"profiles": [each | {"starts": [0]} for each in profiles]}
    pod = specs.pod("app0-0", memory=memory, annotations=annotations)
    assert remedy in explain([specs.node("n", cards), specs.gpunode("n", cards), pod])


def test_a_pod_that_must_stay_is_never_the_remedy():
    tenants = [bind(replica("x", n, "marked", memory="4Gi"), "n", n) for n in range(2)]
    text = explain([*machine("n", "medium"), *tenants, replica("app0", 0, "plain")])
    assert "they must stay" in text and "move 1 pod" not in text


def test_fits_is_never_said_without_its_condition():
    objects = [*machine("n", "small"), replica("app0", 0, "volume")]
    assert "fits now, on n GPU 0, if the rules on volume zone allow it" in explain(objects)
    report = json.loads(run("status", "--from", "-", "-o", "json", stdin=as_stdin(objects)).stdout)
    assert "if the rules on volume zone" in report["pods"][0]["reason"]


class Cluster(Client):
    """Answers the paths that it is given, and refuses every other with one status."""

    def __init__(self, lists, otherwise, **objects):
        super().__init__(Access("https://cluster.invalid"))
        self.answers = {path: {"metadata": {}, "items": items} for path, items in lists.items()}
        self.answers |= {f"/{path}": each for path, each in objects.items()}
        self.otherwise = otherwise

    async def request(self, method, path, body=None, **_):
        if path not in self.answers:
            raise ApiError(self.otherwise, "no")
        return json.dumps(self.answers[path]).encode()

    def explain(self):
        snapshot = snapshot_of(asyncio.run(read_cluster(self, own_namespace="default")))
        answer = diagnose(snapshot, find_pod(snapshot, "app0-0", None), "binpack")
        return " ".join(explanation.render(answer).split()), answer


def live(*pods):
    node, gpunode = machine("n", "small")
    lists = {"/api/v1/nodes": [node], "/apis/gpuctl.io/v1alpha1/gpunodes": [gpunode]}
    return lists | {"/api/v1/pods": list(pods), "/api/v1/namespaces/gpuctl-system/pods": []}


def test_a_live_cluster_with_no_claims_lacks_the_claim():
    lists = live(replica("app0", 0, "volume"))
    assert Cluster(lists, 403).explain()[1]["unknown"]
    lists["/api/v1/persistentvolumeclaims"] = []
    assert Cluster(lists, 403).explain()[1]["code"] == "volume-claim"


def test_a_live_cluster_is_planned_only_if_all_of_it_can_be_read():
    lists = live(replica("app0", 0, "plain"), replica("app0", 1, "plain"))
    report = plan(asyncio.run(read_cluster(Cluster(lists, 404))), PlanOptions())
    assert [(each["like"], each["count"]) for each in report["plan"]["add"]] == [("n", 1)]
    with pytest.raises(ApiError):
        asyncio.run(read_cluster(Cluster({}, 403)))


def test_a_developer_gets_the_schedulers_reason():
    pod = refused(replica("app0", 0, "plain"), "2048 MiB short")
    text, answer = Cluster({"/api/v1/namespaces/default/pods": [pod]}, 403).explain()
    assert "waits: its scheduler says: 2048 MiB short" in text
    assert len(answer["warnings"]) == 1 and "gpuctl-viewer" in answer["warnings"][0]


REFUSAL = "gpuctl.io/memory is '8', which is 8 bytes"


@pytest.mark.parametrize("name", ["llm/typo", "llm/deploy/typo", "typo"])
@pytest.mark.parametrize("kind", ["Deployment", "Job"])
def test_a_workload_whose_pods_are_refused_gets_the_refusal(name, kind):
    about, scope = {"name": "typo", "namespace": "llm"}, "/namespaces/llm" if "/" in name else ""
    condition = {"type": "ReplicaFailure", "status": "True", "message": REFUSAL}
    path, item = {
        "Deployment": (
            f"/apis/apps/v1{scope}/deployments",
            {"metadata": about, "status": {"conditions": [condition]}},
        ),
        "Job": (
            f"/api/v1{scope}/events",
            {"involvedObject": about | {"kind": "Job"}, "message": REFUSAL},
        ),
    }[kind]
    answer = asyncio.run(explain_uncreated(Cluster({path: [item]}, 403), name, None))
    text = " ".join(explanation.render_job(answer).split())
    assert text == f"{kind} llm/typo has invalid pods: none could be created: {REFUSAL}"
    assert asyncio.run(explain_uncreated(Cluster({}, 403), name, None)) is None


def test_a_scheduler_that_does_not_run_is_the_answer():
    container = {"name": "kube-scheduler", "image": "kube-scheduler:v1.34.1"}
    scheduler = specs.pod("s", container, namespace="gpuctl-system", labels=SCHEDULER_LABELS)
    lists = live(replica("app0", 0, "plain"))
    lists["/api/v1/namespaces/gpuctl-system/pods"] = [scheduler]
    text, _ = Cluster(lists, 404, version={"gitVersion": "v1.31.4"}).explain()
    assert "fits now" not in text and "newer than the API server's v1.31.4" in text
