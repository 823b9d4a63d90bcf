"""Each case of `cases.json` gets its right answer."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.running import cards, run

FOLDER = Path(__file__).parent
CASES = {each["id"]: each["args"] for each in json.loads((FOLDER / "cases.json").read_text())}

# The physical cards, how many pods have each state or code, and words of a warning.
RIGHT = {
    "ray-a": (2, {"placed": 2, "no-free-card": 1}, ""),
    "kubeflow-job-a": (4, {"placed": 3}, ""),
    "leaderworkerset-a": (24, {"placed": 3, "no-free-card": 1}, ""),
    "kserve-a": (1, {"placed": 1, "no-free-card": 1}, ""),
    "daemonset-a": (3, {"placed": 2}, ""),
    "suspended-job-a": (2, {"placed": 2, "no-free-card": 1}, "team-a/sweep: it is suspended"),
    "other-kind-a": (1, {"placed": 1}, "CronJob audio/nightly-digest"),
    "rollout-a": (2, {"bound": 1, "no-free-card": 1}, "differs from its running pods"),
    "manifest-folder-a": (4, {"placed": 2}, "cloudbuild.yaml"),
    "mig-card-count-a": (8, {"placed": 1}, ""),
    "fractional-card-a": (3, {"bound": 3}, ""),
    "mixed-models-a": (3, {"bound": 1, "placed": 1}, "tower-1"),
    "mig-invalid-a": (0, {"no-gpu": 1}, "dgx-3 is labelled MIG-INVALID"),
    "replica-limit-a": (2, {"no-gpu": 1}, "asks for 10 replicas"),
    "mps-memory-a": (2, {"bound": 1}, ""),
    "hami-rule-a": (4, {"bound": 2, "containers": 1}, ""),
    "hami-card-rule-a": (2, {"bound": 1, "gpu-memory": 1}, ""),
    "hami-memory-scaling-a": (2, {"placed": 1}, "h20-1: HAMi oversubscribes memory"),
    "hami-core-scaling-a": (1, {"bound": 1, "placed": 1}, "500 cores"),
    "hami-renamed-a": (4, {"placed": 1}, ""),
    "hami-full-cores-a": (1, {"bound": 2, "no-free-card": 1}, ""),
    "pod-affinity-a": (8, {"placed": 2, "topology-spread": 1}, ""),
    "bound-anti-affinity-a": (8, {"bound": 1, "pod-anti-affinity": 1}, ""),
    "move-anti-affinity-a": (8, {"bound": 1, "pod-anti-affinity": 1}, ""),
    "gang-a": (2, {"group": 3}, ""),
    "runtimeclass-a": (8, {"node-selector": 1}, ""),
    "quota-a": (4, {"placed": 1, "quota": 2}, ""),
    "auto-toleration-a": (1, {"taint": 1}, ""),
    "non-gpu-claim-a": (4, {"bound": 1, "placed": 1}, ""),
    "unread-cards-a": (2, {"placed": 1}, ""),
    "dra-a": (3, {"bound": 1, "placed": 1}, ""),
    "kai-a": (4, {"bound": 3, "placed": 2}, ""),
    "volcano-a": (1, {"placed": 1, "too-few-cards": 1}, ""),
    "koordinator-a": (2, {"bound": 1, "placed": 2}, ""),
    "kubevirt-a": (0, {"placed": 1}, "plain resource"),
    "dcgm-old-labels-a": (2, {"bound": 2}, ""),
    "stale-replicas-label": (1, {"placed": 4}, ""),
    "huge-claim-a": (2, {"placed": 1, "invalid-request": 1}, ""),
    "dra-shares-a": (1, {"placed": 3, "gpu-slots": 1}, ""),
    "taint-rule-a": (2, {"placed": 1, "no-free-card": 1}, ""),
    "update-needs-room-a": (16, {"bound": 4, "no-free-card": 2}, "needs spare cards"),
    "elastic-victim-a": (8, {"bound": 7, "placed": 1, "no-free-card": 1}, ""),
    "head-cannot-start-a": (8, {"group": 2, "host-cpu": 1}, ""),
    "starving-pod-a": (8, {"placed": 73}, ""),
    "hidden-request-a": (8, {"placed": 3}, "Model ml/chat-8b"),
    "role-minimum-a": (6, {"group": 8}, ""),
    "other-minimum-a": (12, {"group": 4}, ""),
    "gang-topology-a": (16, {"bound": 2, "group": 2}, ""),
    "declared-gang-a": (8, {"group": 3}, ""),
    "gang-marker-a": (6, {"placed": 1, "group": 4}, ""),
}

# For `plan`: the cost an hour now and planned, and the nodes that it removes.
PLANNED = {
    "reserved-a": (195, 195, 0),
    "group-of-one-a": (12, 4, 2),
    "idle-peak-a": (1, 1, 0),
    "type-hides-cards-a": (14, 14, 0),
    "other-arch-a": (1.472, 1.472, 0),
}


@pytest.fixture(autouse=True)
def in_the_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)


def answer(case):
    return json.loads(run(*CASES[case]).stdout)


@pytest.mark.parametrize(
    "case", sorted(CASES.keys() - PLANNED.keys() - {"describe-paste-a", "elastic-explained-a"})
)
def test_cards_pods_and_warnings(case):
    report, (gpus, outcomes, warned) = answer(case), RIGHT[case]
    assert report["summary"]["gpus"] == gpus
    assert Counter(pod["code"] or pod["state"] for pod in report["pods"]) == outcomes
    assert warned in "\n".join(report["warnings"])
    assert warned or not report["warnings"]


@pytest.mark.parametrize(
    ("case", "held"),
    [
        ("mps-memory-a", [[(0, 4545)]]),
        ("hami-renamed-a", [[(0, 10000), (1, 10000)]]),
        ("dra-a", [[(0, 46068)], [(1, 46068)]]),
        ("taint-rule-a", [[(1, 23034)], []]),
        ("kai-a", [[(0, 20170)], [(0, 20170)], [(1, 20170)], [(1, 20170)], [(2, 40340)]]),
        ("koordinator-a", [[(0, 7680)], [(0, 7680)], [(1, 15360)]]),
    ],
)
def test_what_each_pod_holds(case, held):
    pods = answer(case)["pods"]
    assert [[(d["index"], d["memoryMiB"]) for d in pod["devices"]] for pod in pods] == held


@pytest.mark.parametrize(("case", "freed"), [("fractional-card-a", 0), ("dcgm-old-labels-a", 1)])
def test_what_sharing_frees(case, freed):
    report = answer(case)
    assert len(report["repack"]["resized"]) == len(report["pods"])
    assert report["repack"]["cardsFreed"] == freed


@pytest.mark.parametrize("case", PLANNED)
def test_what_a_plan_saves(case):
    plan = answer(case)["plan"]
    cost = plan["hourlyCost"]
    assert (cost["now"], cost["planned"], len(plan["remove"])) == PLANNED[case]
    assert (plan["add"], plan["resize"]) == ([], [])


def test_a_peak_that_shows_no_use_is_no_measurement():
    told = {each["workload"]: each for each in answer("idle-peak-a")["plan"]["heldBack"]}
    chat = told["ml/Deployment/chat"]
    assert (chat["code"], chat["memoryMiB"]) == ("not-measured", None)


def test_a_large_pod_starts_within_one_job_of_its_keeping_cards():
    (large,) = (pod for pod in answer("starving-pod-a")["pods"] if len(pod["devices"]) == 8)
    assert 0 < large["waitedSeconds"] <= 300 + 1800


def test_a_group_that_has_its_minimum_is_said_to_start():
    said = answer("elastic-explained-a")
    assert (said["state"], said["members"]["placed"], said["members"]["pending"]) == (
        "placed",
        4,
        2,
    )
    assert said["reason"].startswith("it has its minimum, and 4 of 6 fit")


def test_slices_add_up_to_real_cards():
    assert max(card["memoryMiB"] for card in cards(answer("mig-card-count-a"))) <= 96 * 1024


def test_pasted_prose_is_answered_with_the_command_for_a_dump():
    result = run(*CASES["describe-paste-a"])
    assert result.exit_code == 2
    assert "kubectl describe" in result.stderr and "-o json" in result.stderr
