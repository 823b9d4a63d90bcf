"""What `status` and `explain` say of idle pods and failed cards."""

import csv
import json

from freezegun import freeze_time

from tests.running import as_stdin, run, simulate
from tests.simulator.test_questions import bound, explain
from tests.testbed import specs


def node(**first_card):
    cards = specs.devices("a", 4)
    cards[0] |= first_card
    labels = {"node.kubernetes.io/instance-type": "g4dn.12xlarge"}
    return [specs.node("a", cards, labels=labels), specs.gpunode("a", cards)]


def idle_since(name, time):
    return {
        "apiVersion": "gpuctl.io/v1alpha1",
        "kind": "GpuPod",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"podUID": name, "nodeName": "a"},
        "status": {"state": "Allocated", "idleSince": f"2026-03-02T{time}:00Z"},
    }


@freeze_time("2026-03-02T12:00:00Z")
def test_status_lists_the_pods_that_have_been_idle_for_so_long_with_their_cost(tmp_path):
    pods = [bound(name, "a", index) for index, name in enumerate(("long", "lately", "busy"))]
    objects = [*node(), *pods, idle_since("long", "09:30"), idle_since("lately", "11:50")]
    (prices := tmp_path / "prices.csv").write_text("type,hourly\ng4dn.12xlarge,4\n")

    def status(*arguments):
        return run("status", "--from", "-", *arguments, stdin=as_stdin(objects)).output

    found = {
        each["name"]: each.get("idleSeconds") for each in json.loads(status("-o", "json"))["pods"]
    }
    assert found == {"long": 9000, "lately": 600, "busy": None}
    _, *rows = csv.reader(status("--idle", "1h", "--prices", prices, "-o", "csv").splitlines())
    assert rows == [["default", "long", "a", "1", "2.5", "1.0", "2.5"]]
    assert status("--idle", "3h") == "No pod is idle so long.\n"


def test_explain_names_the_fault_of_a_pods_card():
    objects = [*node(healthy=False, fault="Xid 79"), bound("p", "a", 0), bound("q", "a", 1)]
    assert explain("p", objects)["reason"] == "GPU 0 has failed: Xid 79."
    assert explain("q", objects)["reason"] is None


@freeze_time("2026-03-02T12:00:00Z")
def test_the_replacement_of_an_idle_pod_is_not_idle():
    """Else two idle replicas would take each other's card for ever."""
    queue = specs.gpuqueue("default", idle={"afterSeconds": 60, "action": "Reclaim"})
    owner = {"ownerReferences": [{"kind": "ReplicaSet", "name": "nb", "controller": True}]}
    pods = [bound(f"nb-{index}", "a", index) for index in range(4)]
    for pod in pods:
        pod["metadata"] |= owner
    idle = [idle_since(f"nb-{index}", "09:00") for index in range(2)]
    report = simulate("--preempt", objects=[*node(), queue, *pods, *idle, specs.pod("new")])
    states = {each["name"]: each["state"] for each in report["pods"]}
    assert states["new"] == "placed" and list(states.values()).count("bound") == 3
