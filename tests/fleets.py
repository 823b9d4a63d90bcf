"""Seeded clusters whose pods have every kind of rule and tie, as plain JSON."""

import gzip
import json
import random

from tests import checker
from tests.running import ROOT
from tests.testbed import specs

EXAMPLE = ROOT / "examples/fleet"
DUMPS = (EXAMPLE / "cluster.json.gz", EXAMPLE / "extras.json.gz")
ZONE, TYPE = "topology.kubernetes.io/zone", "node.kubernetes.io/instance-type"
TYPES = {"small": (1, "8"), "medium": (2, "16"), "large": (4, "24")}
TRAITS = ("plain", "apart", "zones-apart", "spread", "near", "port", "volume", "zoned", "tolerant")
TIES = ("bare", "marked", "job", "local", "budget")

# By type: the size that it has, its model and architecture, and its price on demand.
MIXED = {
    "t4-1": ("small", "Tesla T4", "amd64", 1.0),
    "t4-4": ("large", "Tesla T4", "amd64", 3.6),
    "t4-arm": ("medium", "Tesla T4", "arm64", 1.2),
    "l4-1": ("small", "NVIDIA L4", "amd64", 1.9),
    "l4-4": ("large", "NVIDIA L4", "amd64", 7.0),
}
DISCOUNTS = {"on-demand": 1, "spot": 0.3, "reserved": 0.6}


def example():
    return [
        item for path in DUMPS for item in json.loads(gzip.decompress(path.read_bytes()))["items"]
    ]


def machine(name, kind, zone="a", **spec):
    cards = specs.devices(name, TYPES[kind][0])
    labels = {ZONE: zone, TYPE: kind}
    return [
        specs.node(name, cards, cpu=TYPES[kind][1], labels=labels, **spec),
        specs.gpunode(name, cards),
    ]


def owned(pod, kind="ReplicaSet", name="app"):
    owner = {"kind": kind, "name": name, "controller": True}
    pod["metadata"] |= {"uid": f"uid-{pod['metadata']['name']}", "ownerReferences": [owner]}
    return pod


def bind(pod, node, index=0, card_mib=16384):
    """Gives a pod of one container its node, and its record if it has a GPU."""
    pod["spec"]["nodeName"], asked = node, checker.requests(pod)
    if asked["gpuctl.io/gpu"]:
        mib = int(asked["gpuctl.io/memory"]) >> 20
        card = {
            "uuid": f"GPU-{node}-{index}",
            "memoryMiB": mib or card_mib,
            "compute": 0 if mib else 100,
        }
        record = {"version": 1, "podUID": pod["metadata"]["uid"], "node": node}
        record["containers"] = {"main": [card]}
        pod["metadata"]["annotations"]["gpuctl.io/allocation"] = json.dumps(record)
    return pod


def rule(kind, app, topology_key):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": topology_key}
    return {kind: {checker.REQUIRED: [term]}}


def volume(name, zone):
    zones = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
    done = {"pv.kubernetes.io/bind-completed": "yes"}
    return [
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name},
            "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": zones}}},
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name, "annotations": done},
            "spec": {"volumeName": name},
            "status": {"phase": "Bound"},
        },
    ]


def budget(app, allowed):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": app},
        "spec": {"selector": {"matchLabels": {"app": app}}},
        "status": {"disruptionsAllowed": allowed},
    }


def replica(app, number, trait, **size):
    pod = owned(specs.pod(f"{app}-{number}", labels={"app": app}, **size), name=app)
    spec, metadata = pod["spec"], pod["metadata"]
    spread = {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    spec |= {
        "apart": {"affinity": rule("podAntiAffinity", app, checker.HOSTNAME)},
        "zones-apart": {"affinity": rule("podAntiAffinity", app, ZONE)},
        "near": {"affinity": rule("podAffinity", "app0", ZONE)},
        "spread": {
            "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": {"app": app}}}]
        },
        "volume": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": app}}]},
        "soft": {"topologySpreadConstraints": [spread | {"whenUnsatisfiable": "ScheduleAnyway"}]},
        "zoned": {"nodeSelector": {ZONE: "b"}},
        "tolerant": {"tolerations": [{"key": "reserved", "operator": "Exists"}]},
        "local": {"volumes": [{"name": "v", "emptyDir": {}}]},
    }.get(trait, {})
    if trait == "port":
        spec["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    elif trait == "bare":
        del metadata["ownerReferences"]
    elif trait == "marked":
        metadata["annotations"]["karpenter.sh/do-not-disrupt"] = "true"
    elif trait == "job":
        owned(pod, "Job", app)
    elif trait == "stateful":
        owned(pod, "StatefulSet", app)
    elif trait == "any-model":
        metadata["annotations"]["gpuctl.io/model"] = "T4,L4"
    return pod


def mixed_machine(name, kind, zone="a", capacity_type="on-demand", **spec):
    size, model, arch, _ = MIXED[kind]
    node, gpunode = machine(name, size, zone, **spec)
    marks = {TYPE: kind, "kubernetes.io/arch": arch, checker.CAPACITY_TYPE: capacity_type}
    node["metadata"]["labels"] |= marks
    for card in gpunode["status"]["devices"]:
        card["model"] = model
    return [node, gpunode]


def mixed_prices(path):
    rows = (
        f"{kind},{capacity_type},{each[3] * part:.2f}\n"
        for kind, each in MIXED.items()
        for capacity_type, part in DISCOUNTS.items()
    )
    path.write_text("type,capacity_type,hourly\n" + "".join(rows))
    return path


def one_risky_move():
    """Each risk, with a cluster whose node n0 can be emptied only by taking it."""
    cases = []
    for risk, trait, other in (
        ("model", "plain", ("l4-4", "a")),
        ("arch", "plain", ("t4-arm", "a")),
        ("spot", "plain", ("t4-4", "a", "spot")),
        ("stateful", "stateful", ("t4-4", "a")),
        ("spread", "plain", ("t4-4", "b")),
        ("spread", "soft", ("t4-4", "a")),
    ):
        there = replica("a", 1, trait) if risk == "spread" else replica("b", 0, "plain")
        there["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] = "true"
        nodes = [*mixed_machine("n0", "t4-1"), *mixed_machine("n1", *other)]
        cases.append((risk, [*nodes, bind(replica("a", 0, trait), "n0"), bind(there, "n1")]))
    return cases


def generated(seed, nodes=18, apps=14, *, mixed=False):
    """Pods are scattered wherever the checker allows. Some of those that find no place wait.

    A `mixed` fleet has several models, architectures and capacity types.
    """
    traits = (*TRAITS, "soft", "stateful", "stateful", "any-model", "plain") if mixed else TRAITS
    rng, objects, pods = random.Random(seed), [], []
    for n in range(nodes):
        taints = [{"key": "reserved", "effect": "NoSchedule"}] * (rng.random() < 0.1)
        if mixed:
            kind, (bought_as,) = rng.choice(list(MIXED)), rng.choices(list(DISCOUNTS), (7, 2, 1))
            objects += mixed_machine(f"n{n}", kind, "abc"[n % 3], bought_as, taints=taints)
        else:
            objects += machine(f"n{n}", rng.choice(list(TYPES)), "abc"[n % 3], taints=taints)
        daemon = owned(specs.pod(f"agent-{n}", gpu=None, cpu="500m"), "DaemonSet", "agent")
        objects.append(bind(daemon, f"n{n}"))
    for app in (f"app{n}" for n in range(apps)):
        trait = rng.choice(TIES if rng.random() < 0.2 else traits)
        gpu = rng.choice([{}, {"gpu": None}, *({"memory": f"{n}Gi"} for n in (2, 3, 4, 6, 8))])
        size = gpu | {"cpu": rng.choice(["500m", "1", "3"])}
        objects += [*volume(app, rng.choice("abc")), budget(app, int(trait != "budget"))]
        pods += [
            replica(app, n, trait, **size) for n in range(rng.randint(1, 4 - 2 * (trait in TIES)))
        ]
    described = [
        {"name": each["metadata"]["name"], "devices": each["status"]["devices"]}
        for each in objects
        if each["kind"] == "GpuNode"
    ]
    world = checker.World([*objects, *pods], {"nodes": described, "pods": []})
    for pod in pods:
        for node, index in rng.sample(list(world.sizes), min(6, nodes) * (rng.random() < 0.9)):
            try:
                world.place(checker.key(pod), node, [index])
            except AssertionError:
                world.where.pop(checker.key(pod), None)
            else:
                bind(pod, node, index)
                break
    return [*objects, *pods]
