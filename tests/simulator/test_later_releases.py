"""What Kubernetes has gained since the model of the rules was written."""

import pytest

from tests.running import simulate, states
from tests.simulator.test_questions import cluster, workload
from tests.testbed.specs import container, pod

RULE = {"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [1]}}


def test_a_pod_goes_only_to_a_node_that_declares_the_feature_that_it_needs():
    a, of_a, b, of_b = cluster(a=(2,), b=(1,))
    a["status"]["declaredFeatures"] = ["Another"]
    b["status"]["declaredFeatures"] = ["RestartAllContainersOnContainerExits"]
    needy = container(restartPolicy="Never", restartPolicyRules=[RULE])
    first, second = simulate(objects=[a, of_a, b, of_b, pod("p", needy), pod("q", needy)])["pods"]
    assert (first["node"], second["state"]) == ("b", "pending")
    refused = simulate(objects=[a, of_a, pod("p", needy)])["pods"][0]
    assert refused["code"] == "node-feature" and "RestartAllContainers" in refused["reason"]


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ({"nodeSelecter": {"a": "b"}}, "spec.nodeSelecter"),
        ({"tolerations": [{"key": "a", "expression": "x"}]}, "spec.tolerations.expression"),
        ({"affinity": {"rackAffinity": {"a": 1}}}, "spec.affinity.rackAffinity"),
    ],
)
def test_a_scheduling_field_that_was_never_seen_is_named(written, named):
    deployment = workload("Deployment", "d", replicas=1)
    deployment["spec"]["template"]["spec"] |= written
    for each in (pod("p", **written), deployment):
        assert named in str(simulate(objects=[*cluster(a=(1,)), each]))


def test_a_field_that_bears_on_no_node_is_not():
    plain = pod("p", container(newFangled=True), dnsPolicy="None")
    report = simulate(objects=[*cluster(a=(1,)), plain])
    assert states(report) == {"p": "placed"} and "never seen" not in str(report)


def test_an_extended_resource_that_stands_for_devices_is_not_looked_for_on_the_node():
    selector = {"cel": {"expression": "device.driver == 'nic.example.com'"}}
    spec = {"extendedResourceName": "example.com/nic", "selectors": [selector]}
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass"}
    (made := pod("p"))["spec"]["containers"][0]["resources"]["limits"]["example.com/nic"] = "1"
    assert states(simulate(objects=[*cluster(a=(1,)), made])) == {"p": "pending"}
    nic = head | {"metadata": {"name": "nic"}, "spec": spec}
    report = simulate(objects=[*cluster(a=(1,)), nic, made])
    assert states(report) == {"p": "placed"} and "other devices" in str(report)
