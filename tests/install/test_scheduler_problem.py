"""Wording what is wrong with the installed scheduler."""

from datetime import UTC, datetime

import pytest

from gpuctl.objects.installation import scheduler_problem

NOW = datetime(2026, 1, 2, 12, tzinfo=UTC)
IMAGE = "registry.k8s.io/kube-scheduler:"


def lease(renewed="11:59:58", holder="a_1"):
    spec = {"holderIdentity": holder, "renewTime": f"2026-01-02T{renewed}.000000Z"}
    return {"metadata": {"namespace": "sharing"}, "spec": spec | {"leaseDurationSeconds": 15}}


def pod(image=f"{IMAGE}v1.34.3", ready=True):
    containers = [{"name": "serve", "image": "a:1.99"}, {"name": "kube-scheduler", "image": image}]
    return {
        "metadata": {"namespace": "sharing"},
        "spec": {"containers": containers},
        "status": {"conditions": [{"type": "Ready", "status": str(ready)}]},
    }


@pytest.mark.parametrize(
    ("held", "pods", "server"),
    [
        pytest.param(lease(), [pod()], "v1.34.1-gke.1", id="the same minor"),
        pytest.param(lease(), [pod()], "v1.35.0", id="one minor older"),
        pytest.param(lease(), [pod()], "", id="an unknown server"),
        pytest.param(lease(), [pod("example.com:5000/mine")], "v1.31.0", id="an unknown image"),
        pytest.param(lease("11:59:00"), [pod()], "v1.34.3", id="a clock a minute ahead"),
        pytest.param(None, [], "v1.34.3", id="plain processes"),
    ],
)
def test_nothing_is_wrong(held, pods, server):
    assert scheduler_problem(held, pods, server, NOW) is None


@pytest.mark.parametrize(
    ("held", "pods", "server", "stops", "words"),
    [
        (None, [pod(ready=False)], "v1.33.4", True, "v1.34.3, newer than the API server's v1.33.4"),
        (None, [pod(f"{IMAGE}v1.34.3@sha256:0")], "v1.31.4", True, "for Kubernetes 1.31"),
        (lease(), [pod()], "v1.36.0", False, "more than one minor version older"),
        (lease(), [pod(), pod(f"{IMAGE}v1.35.4")], "v1.34.3", False, "v1.35.4, newer"),
        (None, [pod("mine", ready=False)], "v1.33.4", True, "not ready. See `kubectl -n sharing"),
        (lease("11:00:00"), [], "v1.34.3", True, "no pods. See `kubectl -n sharing"),
        (lease(holder=""), [pod()], "v1.34.3", True, "if that lasts"),
    ],
)
def test_a_problem_has_its_cause_and_fix(held, pods, server, stops, words):
    problem = scheduler_problem(held, pods, server, NOW)
    assert (problem.stops_scheduling, "nobody holds" in problem.message) == (stops, stops)
    assert words in problem.message


def test_the_age_of_a_lease_in_a_dump_is_not_judged():
    assert scheduler_problem(lease("01:00:00"), [pod()], "v1.34.3") is None
