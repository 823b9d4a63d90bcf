"""Each rule's plainest case, and what a dump leaves unknown. These need no cluster."""

import pytest

from tests.scheduling.rules.drawing import HOST, ZONE, thing
from tests.scheduling.rules.model import Model
from tests.scheduling.rules.worlds import REQUIRED

BOUND = {"pv.kubernetes.io/bind-completed": "yes"}
EVERYWHERE = ["a1", "a2", "b1"]


def node(name, ready=True, **spec):
    status = {
        "allocatable": {"cpu": "8", "memory": "8Gi", "pods": "9"},
        "conditions": [{"type": "Ready", "status": str(ready)}],
    }
    return thing("Node", name, labels={HOST: name, ZONE: name[0]}, spec=spec, status=status)


NODES = [node(name) for name in EVERYWHERE]


def pod(name, namespace="default", labels=None, main=None, **spec):
    containers = [{"name": "main"} | (main or {})]
    return thing("Pod", name, namespace, labels=labels, spec={"containers": containers} | spec)


def web(name, **more):
    return pod(name, labels={"app": "web"} | more.pop("labels", {}), **more)


def term(kind, key, **more):
    written = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": "web"}}} | more
    return {kind: {REQUIRED: [written]}}


def spread(**more):
    rule = {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    return [rule | {"labelSelector": {"matchLabels": {"app": "web"}}} | more]


def cpu(amount):
    return {"resources": {"requests": {"cpu": amount}}}


def port(**more):
    return {"ports": [{"containerPort": 80, "hostPort": 80} | more]}


def mounting(name, claim="data", **more):
    return pod(name, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": claim}}], **more)


def claim(name="data", **spec):
    annotations = BOUND if "volumeName" in spec else {}
    return thing("PersistentVolumeClaim", name, "default", annotations=annotations, spec=spec)


def volume(name="disk", zone="b"):
    terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
    spec = {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}
    return thing(
        "PersistentVolume", name, spec=spec | {"csi": {"driver": "d", "volumeHandle": name}}
    )


def resized(condition):
    running = pod("old", main=cpu("1" if condition is None else "500"), nodeName="a1")
    running["metadata"]["uid"] = "old"
    held = {"cpu": "8" if condition is None else "1"}
    status = {"name": "main", "allocatedResources": held, "resources": {"requests": held}}
    conditions = [{"type": "PodResizePending", "status": "True", "reason": condition}]
    return running | {
        "status": {"containerStatuses": [status], "conditions": conditions * bool(condition)}
    }


TEAM = thing("Namespace", "other", labels={"team": "x"})
LIMITED = thing(
    "CSINode", "b1", spec={"drivers": [{"name": "d", "nodeID": "b1", "allocatable": {"count": 0}}]}
)
CASES = {
    "affinity": ([web("w", nodeName="a1")], pod("p", affinity=term("podAffinity", ZONE)), "a1 a2"),
    "affinity to nothing": ([], pod("p", affinity=term("podAffinity", ZONE)), ""),
    "the first of its own kind": ([], web("p", affinity=term("podAffinity", ZONE)), "a1 a2 b1"),
    "anti-affinity": (
        [web("w", nodeName="a1")],
        pod("p", affinity=term("podAntiAffinity", HOST)),
        "a2 b1",
    ),
    "a running pod's anti-affinity": (
        [pod("w", nodeName="a1", affinity=term("podAntiAffinity", ZONE))],
        web("p"),
        "b1",
    ),
    "another namespace": (
        [web("w", namespace="other", nodeName="a1")],
        pod("p", affinity=term("podAntiAffinity", ZONE)),
        "a1 a2 b1",
    ),
    "a namespace selector": (
        [TEAM, web("w", namespace="other", nodeName="a1")],
        pod(
            "p",
            affinity=term(
                "podAntiAffinity", ZONE, namespaceSelector={"matchLabels": {"team": "x"}}
            ),
        ),
        "b1",
    ),
    "label keys": (
        [web("w", labels={"v": "1"}, nodeName="a1"), web("x", labels={"v": "2"}, nodeName="a2")],
        web("p", labels={"v": "2"}, affinity=term("podAntiAffinity", HOST, matchLabelKeys=["v"])),
        "a1 b1",
    ),
    "spread": ([web("w", nodeName="a1")], web("p", topologySpreadConstraints=spread()), "b1"),
    "a soft spread": (
        [web("w", nodeName="a1")],
        web("p", topologySpreadConstraints=spread(whenUnsatisfiable="ScheduleAnyway")),
        "a1 a2 b1",
    ),
    "too few domains": (
        [web("w", nodeName="a1"), web("x", nodeName="b1")],
        web("p", topologySpreadConstraints=spread(minDomains=3)),
        "",
    ),
    "a port": ([pod("w", main=port(), nodeName="a1")], pod("p", main=port()), "a2 b1"),
    "another protocol": (
        [pod("w", main=port(), nodeName="a1")],
        pod("p", main=port(protocol="UDP")),
        "a1 a2 b1",
    ),
    "a volume's zone": ([claim(volumeName="disk"), volume()], mounting("p"), "b1"),
    "a volume limit": ([claim(volumeName="disk"), volume(), LIMITED], mounting("p"), ""),
    "a missing claim": ([claim("other")], mounting("p"), ""),
    "an unbound claim": (
        [claim(storageClassName="gone"), thing("StorageClass", "s", provisioner="d"), volume()],
        mounting("p"),
        "",
    ),
    "overhead": (
        [thing("RuntimeClass", "kata", overhead={"podFixed": {"cpu": "1"}})],
        pod("p", main=cpu("8"), runtimeClassName="kata"),
        "",
    ),
    "a class's selector": (
        [thing("RuntimeClass", "kata", scheduling={"nodeSelector": {ZONE: "b"}})],
        pod("p", runtimeClassName="kata"),
        "b1",
    ),
    "a shrink that is not done": ([resized(None)], pod("p", main=cpu("1")), "a2 b1"),
    "an infeasible resize": ([resized("Infeasible")], pod("p", main=cpu("1")), "a1 a2 b1"),
    "pod-level limits": ([], pod("p", resources={"limits": {"cpu": "9"}}), ""),
    "a gate": ([], pod("p", schedulingGates=[{"name": "queue"}]), ""),
    "a toleration that compares": (
        [node("a1", taints=[{"key": "k", "value": "5", "effect": "NoSchedule"}])],
        pod("p", tolerations=[{"key": "k", "operator": "Gt", "value": "3"}]),
        "a1 a2 b1",
    ),
    "a node that is not ready": ([node("a1", ready=False)], pod("p"), "a2 b1"),
    "a pod that tolerates that": (
        [node("a1", ready=False)],
        pod("p", tolerations=[{"operator": "Exists"}]),
        "a1 a2 b1",
    ),
    "a quota": (
        [thing("ResourceQuota", "q", "default", spec={"hard": {"requests.cpu": "1"}})],
        pod("p", main=cpu("2")),
        "",
    ),
    "a default request": (
        [
            thing(
                "LimitRange",
                "r",
                "default",
                spec={"limits": [{"type": "Container", "defaultRequest": {"cpu": "9"}}]},
            )
        ],
        pod("p"),
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_nodes_that_are_open_to_a_pod(case):
    objects, tried, expected = CASES[case]
    model = Model(*NODES, *objects)
    uid = model.add(tried)
    assert (model.open_nodes(uid), model.rules.judge(uid).unknown) == (expected.split(), ())


@pytest.mark.parametrize(
    ("objects", "tried", "kinds"),
    [
        ([], mounting("p"), "pv,pvc"),
        ([claim(volumeName="disk")], mounting("p"), "pv,pvc"),
        ([claim(storageClassName="fast")], mounting("p"), "storageclasses"),
        ([], pod("p", runtimeClassName="kata"), "runtimeclass"),
        (
            [web("w", namespace="other", nodeName="a1")],
            pod(
                "p",
                affinity=term(
                    "podAntiAffinity", ZONE, namespaceSelector={"matchLabels": {"team": "x"}}
                ),
            ),
            "namespaces",
        ),
    ],
)
def test_a_rule_whose_objects_are_absent_is_unknown_and_bars_nothing(objects, tried, kinds):
    model = Model(*NODES, *objects)
    uid = model.add(tried)
    (unknown,) = model.rules.judge(uid).unknown
    assert f"kubectl get {kinds}" in unknown.command
    assert model.open_nodes(uid) == EVERYWHERE


def test_a_trial_that_is_undone_leaves_the_indexes_as_they_were():
    model = Model(*NODES, web("w", nodeName="a1"))
    uid, ledger = model.add(web("p", topologySpreadConstraints=spread())), model.state.ledger
    assert model.open_nodes(uid) == ["b1"]
    with ledger.trial():
        ledger.release("default/w")
        assert model.open_nodes(uid) == EVERYWHERE
    assert model.open_nodes(uid) == ["b1"]
    assert Model(state=model.state.fork()).open_nodes(uid) == ["b1"]
