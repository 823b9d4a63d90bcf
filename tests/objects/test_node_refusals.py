"""A pod that kube-scheduler would bind, and its node would then fail, is not shown as placed."""

import pytest

from tests.inputs.written import GPU, made, node, outcomes, pod, warnings

GKE = "cloud.google.com/gke-"
TWO = pod("p", {GPU: 2})


def fits(*objects):
    return isinstance(outcomes(*objects)["p"], list)


def twice(limits):
    containers = [{"name": name, "resources": {"limits": limits}} for name in "ab"]
    return pod("p", containers=containers)


def plugin_config(**files):
    text = "sharing:\n  {}:\n    failRequestsGreaterThanOne: {}\n    resources: [{{replicas: 4}}]\n"
    return made("v1", "ConfigMap", "c", data={k: text.format(*v) for k, v in files.items()})


def shared(strategy="time-slicing", **labels):
    own = {f"{GPU}.count": "1", f"{GPU}.replicas": "4", f"{GPU}.sharing-strategy": strategy}
    return node({GPU: 4}, own | {f"{GPU}.product": "Tesla-T4"} | labels)


@pytest.mark.parametrize(
    ("strategy", "cards", "allowed"),
    [("time-sharing", 1, False), ("time-sharing", 2, False), ("mps", 1, True), ("mps", 2, False)],
)
def test_gke_gives_several_replicas_only_of_a_lone_mps_card(strategy, cards, allowed):
    labels = {f"{GKE}gpu-sharing-strategy": strategy, f"{GKE}max-shared-clients-per-gpu": "4"}
    host = node({GPU: 4 * cards}, labels | {f"{GKE}accelerator": "nvidia-l4"})
    assert fits(host, TWO) == allowed
    assert fits(host, pod("p", {GPU: 1}))


def test_nvidias_plugin_follows_its_config_map():
    assert not fits(shared(), plugin_config(any=("timeSlicing", "true")), TWO)
    assert fits(shared(), plugin_config(any=("timeSlicing", "false")), TWO)
    assert not fits(shared("mps"), TWO)
    assert fits(shared("mps"), plugin_config(any=("mps", "false")), TWO)
    both = plugin_config(strict=("timeSlicing", "true"), lax=("timeSlicing", "false"))
    chosen = (shared(**{"nvidia.com/device-plugin.config": name}) for name in ("strict", "lax"))
    assert [fits(host, both, TWO) for host in chosen] == [False, True]


def test_without_it_a_pod_that_may_go_there_is_warned():
    assert "failRequestsGreaterThanOne" in warnings(shared(), TWO)
    assert warnings(shared(), pod("p", {GPU: 2}, nodeSelector={"pool": "whole"})) == ""
    assert warnings(shared(), plugin_config(any=("timeSlicing", "false")), TWO) == ""


def test_the_limit_holds_for_replicas_of_a_slice():
    resource = "nvidia.com/mig-1g.5gb"
    host, asking = node({resource: 4}, {f"{resource}.replicas": "2"}), pod("p", {resource: 2})
    assert fits(host, asking)
    assert not fits(host, plugin_config(any=("timeSlicing", "true")), asking)


@pytest.mark.parametrize(("cards", "allowed"), [(1, True), (2, False)])
def test_gpushare_serves_several_containers_only_on_a_lone_card(cards, allowed):
    host = node({"aliyun.com/gpu-mem": 16 * cards, "aliyun.com/gpu-count": cards})
    assert fits(host, twice({"aliyun.com/gpu-mem": 2})) == allowed
    assert outcomes(host, pod("p", {"aliyun.com/gpu-mem": 2})) == {"p": [2048]}


def test_volcanos_older_plugin_serves_one_container():
    host = node({"volcano.sh/gpu-number": 1, "volcano.sh/gpu-memory": 16000})
    assert outcomes(host, twice({"volcano.sh/gpu-memory": 100})) == {"p": "invalid-request"}


def test_kai_refuses_a_fraction_of_one():
    assert outcomes(node({GPU: 1}), pod("p", {}, {"gpu-fraction": "1"})) == {"p": "invalid-request"}
