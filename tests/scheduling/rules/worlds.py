"""Seeded clusters that use every hard rule, and the pods that are tried on them.

Names and values are drawn from small sets, so that rules meet often. An object's `status` is what
its controller or kubelet would write, and a pod's `later` is what happens to it once it exists.
"""

import random
from dataclasses import dataclass

from tests.scheduling.rules import guards, volumes
from tests.scheduling.rules.drawing import FPGA, HOST, ZONE, ZONES, Draw, thing

NODES, BOUND, SETTLERS, TRIED = 10, 24, 8, 120
BARE_NODE = "bare"
"""It has no labels and no taints, so it is open to any pod that has no rules of its own."""
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_APPS = ("web", "db", "cache")
_NOT_READY = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_CORDON = "node.kubernetes.io/unschedulable"
_TURNS = [f"turn-{number}" for number in range(SETTLERS)]


def _priority(name, value, **more):
    return thing("PriorityClass", name, value=value, **more)


LASTING = [
    _priority("first", 1000),
    *(_priority(name, 900 - number) for number, name in enumerate(_TURNS)),
    _priority("usual", 20, globalDefault=True),
    _priority("batch", 10),
    _priority("last", 0),
    volumes.DEFAULT_CLASS,
]
"""The objects that all worlds share."""


@dataclass
class World:
    seed: int
    guards: list
    """Namespaces, and the objects that admission reads."""
    objects: list
    """Nodes, storage and bound pods."""
    tried: list
    """The first `SETTLERS` have falling priorities and get a node. The others get none."""


def world(seed):
    return _Maker(seed).world()


class _Maker:
    def __init__(self, seed):
        self.seed, self.draw = seed, Draw(random.Random(seed))
        self.spaces = [f"w{seed}-{letter}" for letter in "abc"]
        self.guarded = [f"w{seed}-{letter}" for letter in "pqr"]
        self.nodes = [f"n{number}" for number in range(NODES)]
        self.runtimes = [f"w{seed}-{name}" for name in ("kata", "plain")]
        self.storage = volumes.Storage(self.draw, self.spaces, self.nodes)

    def world(self):
        draw = self.draw
        first = [
            thing("Namespace", name, labels=draw.some(0.7, team=draw.of("x", "y"), env="prod"))
            for name in self.spaces + self.guarded
        ]
        first += guards.runtime_classes(draw, self.runtimes)
        first += [each for name in self.guarded for each in guards.of_namespace(draw, name)]
        objects = [*map(self.node, self.nodes), _node(BARE_NODE, {}, {}, {"pods": "110"})]
        objects += self.storage.objects()
        objects += [self.bound(number) for number in range(BOUND)]
        return World(self.seed, first, objects, [self.tried(number) for number in range(TRIED)])

    def node(self, name):
        draw, zone = self.draw, self.draw.of(*ZONES)
        labels = {HOST: name, "cloud.google.com/gke-nodepool": "pool"}
        labels |= draw.some(0.85, **{ZONE: zone}) | draw.some(0.2, **{volumes.OLD_ZONE: zone})
        labels |= draw.some(
            0.75, rack=draw.of("r0", "r1", "r2", ""), gen=draw.of("1", "2", "3", "x")
        )
        labels |= draw.some(0.75, **dict.fromkeys(volumes.DRIVER_ZONES, zone))
        labels |= draw.some(0.6, sandbox=draw.of("kata", "kata", "gvisor"))
        taints, cordoned, ready = [], draw.chance(0.07), True
        if draw.chance(0.25):
            effect = draw.of("NoSchedule", "NoExecute", "PreferNoSchedule")
            taints.append({"key": "dedicated", "value": draw.of("a", "b"), "effect": effect})
        if draw.chance(0.12):
            taints.append({"key": FPGA, "value": "present", "effect": "NoSchedule"})
        if cordoned and draw.chance(0.5):
            taints.append({"key": _CORDON, "effect": "NoSchedule"})
        if draw.chance(0.15):
            # A node that has just recovered keeps the second taint a little longer.
            key, ready = draw.of(*_NOT_READY), draw.chance(0.5)
            effects = ["NoExecute"] if ready else ["NoSchedule", "NoExecute"]
            taints += [{"key": key, "effect": effect} for effect in effects]
        room = {"pods": draw.of("110", "110", "110", "3"), FPGA: draw.of("0", "1", "2", "2")}
        return _node(name, labels, {"taints": taints, "unschedulable": cordoned}, room, ready)

    # Pods.

    def pod(self, name, namespace):
        draw = self.draw
        labels = draw.some(0.9, app=draw.of(*_APPS), version=draw.of("1", "2"))
        labels |= draw.some(0.4, tier=draw.of("front", "back"))
        spec = {"containers": [{"name": "main", "image": "none"}]}
        return thing("Pod", name, namespace, labels=labels, spec=spec)

    def bound(self, number):
        draw = self.draw
        guarded = draw.chance(0.12)
        pod = self.pod(f"bound-{number}", draw.of(*self.guarded) if guarded else self.space())
        spec = pod["spec"]
        spec["nodeName"] = "gone" if draw.chance(0.03) else draw.of(*self.nodes)
        if guarded:
            guards.add_resources(draw, pod)
            return pod
        for chance, add in [
            (0.12, self.add_anti_affinity),
            (0.1, self.add_affinity),
            (0.3, self.add_ports),
            (0.45, self.storage.add_held),
            (0.1, self.add_runtime),
            (0.5, self.add_resources),
        ]:
            if draw.chance(chance):
                add(pod)
        pod["status"] = {"phase": "Succeeded"} if draw.chance(0.05) else self.resize(spec)
        pod["later"] = draw.some(0.12, deleted=True, labels={"version": draw.of("1", "2")})
        return pod

    def resize(self, spec):
        draw, status = self.draw, {}
        if "resources" in spec["containers"][0] and "resources" not in spec and draw.chance(0.6):
            for kind in ("container", "initContainer"):
                status[f"{kind}Statuses"] = [
                    {"name": each["name"], "image": "none", "imageID": ""}
                    | draw.some(0.9, resources={"requests": guards.amounts(draw)})
                    | draw.some(0.7, allocatedResources=guards.amounts(draw))
                    for each in spec.get(f"{kind}s", ())
                ]
            if reason := draw.of("", "Deferred", "Infeasible", "Infeasible"):
                pending = {"type": "PodResizePending", "status": "True", "reason": reason}
                status["conditions"] = [pending]
        return status

    def tried(self, number):
        draw, settles = self.draw, number < SETTLERS
        guarded = not settles and draw.chance(0.17)
        pod = self.pod(f"pod-{number}", draw.of(*self.guarded) if guarded else self.space())
        rules = [self.add_affinity, self.add_anti_affinity, self.add_runtime]
        if guarded:
            guards.add_resources(draw, pod)
            pod["spec"] |= draw.some(0.3, activeDeadlineSeconds=60, priorityClassName="batch")
            chosen = draw.sample(rules, 0, 0, 1)
        else:
            rules += [self.add_ports, self.add_resources, self.add_node_rules]
            rules += [self.add_spread] * 2 + [self.storage.add_wanted] * 3 + rules[:2]
            chosen = dict.fromkeys(draw.sample(rules, 1, 1, 2, 2, 3))
        if self.add_spread in chosen and draw.chance(0.4):
            self.add_node_rules(pod)
        if draw.chance(0.45):
            pod["spec"]["tolerations"] = draw.sample(_TOLERATIONS, 1, 2, 3)
        if settles:
            pod["spec"]["priorityClassName"] = _TURNS[number]
        for add in chosen:
            add(pod)
        if settles:
            if "volumes" not in pod["spec"] and draw.chance(0.5):
                self.storage.add_wanted(pod)
        elif draw.chance(0.015):
            pod["spec"]["schedulingGates"] = [{"name": "example.com/queue"}]
        return pod

    def space(self):
        return self.draw.of(*self.spaces, *self.spaces[:1] * 2)

    # Rules.

    def selector(self):
        draw = self.draw
        app = {"matchLabels": {"app": draw.of(*_APPS)}}
        expression = draw.of(
            _expression("app", "In", *draw.sample(_APPS, 1, 2)),
            _expression("app", "NotIn", *draw.sample(_APPS, 1, 2)),
            _expression("tier", draw.of("Exists", "DoesNotExist")),
        )
        other = {"matchExpressions": [expression]}
        return draw.of(*[app] * 9, *[other] * 5, *[app | other] * 2, {}, None)

    def term(self, *keys):
        draw, selector = self.draw, self.selector()
        term = {"topologyKey": draw.of(*keys), "labelSelector": selector}
        by_label = draw.of(
            {},
            {"matchLabels": {"team": draw.of("x", "y")}},
            {"matchLabels": {"kubernetes.io/metadata.name": self.space()}},
            {"matchExpressions": [_expression("team", "NotIn", "x")]},
            {"matchExpressions": [_expression("env", draw.of("Exists", "DoesNotExist"))]},
        )
        term |= draw.some(
            0.3, namespaces=draw.sample(self.spaces, 1, 2), namespaceSelector=by_label
        )
        if selector is not None and draw.chance(0.35):
            term[draw.of("matchLabelKeys", "mismatchLabelKeys")] = draw.of(
                ["version"], ["version", "none"]
            )
        return term

    def add_peer_rule(self, pod, kind, *keys):
        terms = [self.term(*keys) for _ in range(self.draw.of(1, 1, 1, 2))]
        soft = {PREFERRED: [{"weight": 1, "podAffinityTerm": term} for term in terms]}
        rule = soft if self.draw.chance(0.08) else {REQUIRED: terms}
        pod["spec"].setdefault("affinity", {})[kind] = rule

    def add_affinity(self, pod):
        self.add_peer_rule(pod, "podAffinity", HOST, ZONE, "rack")

    def add_anti_affinity(self, pod):
        self.add_peer_rule(pod, "podAntiAffinity", HOST, HOST, ZONE, "rack")

    def add_spread(self, pod):
        draw, rules = self.draw, []
        for key in draw.sample([HOST, ZONE, "rack"], 1, 1, 2):
            own = {"matchLabels": {"app": pod["metadata"]["labels"].get("app", "web")}}
            selector = draw.of(own, self.selector())
            rule = {"topologyKey": key, "maxSkew": draw.of(1, 1, 1, 2), "labelSelector": selector}
            if draw.chance(0.08):
                rules.append(rule | {"whenUnsatisfiable": "ScheduleAnyway"})
                continue
            rule |= draw.some(
                0.45,
                minDomains=draw.of(2, 3, 4, 5),
                nodeAffinityPolicy=draw.of("Honor", "Ignore", "Ignore"),
                nodeTaintsPolicy=draw.of("Honor", "Honor", "Ignore"),
            )
            if selector is not None:
                rule |= draw.some(0.25, matchLabelKeys=["version"])
            rules.append(rule | {"whenUnsatisfiable": "DoNotSchedule"})
        pod["spec"]["topologySpreadConstraints"] = rules

    def add_ports(self, pod):
        draw, spec = self.draw, pod["spec"]
        number = draw.of(80, 80, 81)
        port = {"containerPort": number} | draw.some(0.25, protocol=draw.of("TCP", "UDP"))
        if draw.chance(0.2):
            spec["hostNetwork"] = True
        elif draw.chance(0.9):
            address = draw.of("0.0.0.0", "192.0.2.1", "192.0.2.2")
            port |= {"hostPort": number} | draw.some(0.6, hostIP=address)
        if draw.chance(0.25):
            init = {"name": "ports", "image": "none"} | draw.some(0.5, restartPolicy="Always")
            spec.setdefault("initContainers", []).append(init | {"ports": [port]})
        else:
            spec["containers"][0]["ports"] = [port]

    def add_resources(self, pod):
        guards.add_resources(self.draw, pod)

    def add_runtime(self, pod):
        draw, spec = self.draw, pod["spec"]
        spec["runtimeClassName"] = draw.of(*self.runtimes * 6, self.runtimes[0], "absent")
        spec |= draw.some(0.06, overhead={"cpu": "1"}, nodeSelector={"sandbox": "gvisor"})

    def add_node_rules(self, pod):
        draw, spec = self.draw, pod["spec"]
        if draw.chance(0.3):
            spec["nodeSelector"] = draw.of({ZONE: draw.of(*ZONES)}, {"rack": draw.of("r0", "")})
            return
        expressions = [
            _expression(ZONE, draw.of("In", "NotIn"), *draw.sample(ZONES, 1, 2)),
            _expression("rack", draw.of("Exists", "DoesNotExist")),
            _expression("gen", draw.of("Gt", "Lt"), draw.of("1", "2", "3")),
        ]
        terms = [
            draw.some(0.9, matchExpressions=draw.sample(expressions, 1, 1, 2))
            | draw.some(0.2, matchFields=[_by_name(draw.of("In", "NotIn"), draw.of(*self.nodes))])
            for _ in range(draw.of(1, 1, 2))
        ]
        spec.setdefault("affinity", {})["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": terms}}


def _node(name, labels, spec, room, ready=True):
    room = {"cpu": "4", "memory": "8Gi", "ephemeral-storage": "4Gi"} | room
    conditions = [{"type": "Ready", "status": str(ready)}]
    status = {"capacity": room | {"cpu": "6"}, "allocatable": room, "conditions": conditions}
    return thing("Node", name, labels=labels, spec=spec, status=status)


def _expression(key, operator, *values):
    return {"key": key, "operator": operator, "values": list(values)}


def _by_name(operator, node):
    return _expression("metadata.name", operator, node)


_TOLERATIONS = [
    {"operator": "Exists"},
    {"operator": "Exists", "effect": "NoSchedule"},
    {"key": "dedicated", "operator": "Exists"},
    {"key": "dedicated", "value": "a"},
    {"key": "dedicated", "value": "b", "effect": "NoExecute"},
    {"key": _CORDON, "operator": "Exists", "effect": "NoSchedule"},
    {"key": _NOT_READY[0], "operator": "Exists", "effect": "NoSchedule"},
    {"key": _NOT_READY[1], "operator": "Exists"},
    {"key": _NOT_READY[1], "value": "other"},
]
