"""Replays advice on the raw objects, and fails at the first rule that it breaks.

It shares no code with gpuctl, and is written for plainness: every question is a loop over all pods.
It knows what `tests.fleets` and the example fleet contain.
"""

import copy
import re
from collections import Counter, defaultdict

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
HOSTNAME = "kubernetes.io/hostname"
_UNITS = {"": 1, "m": 0.001, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


def amount(text):
    number, unit = re.fullmatch(r"([0-9.]+)(\D*)", str(text)).groups()
    return float(number) * _UNITS[unit]


def key(item):
    return f"{item['metadata'].get('namespace', 'default')}/{item['metadata']['name']}"


def labels(item):
    return item["metadata"].get("labels", {})


def holds(expressions, found):
    tests = {
        "In": lambda e: found.get(e["key"]) in e["values"],
        "NotIn": lambda e: found.get(e["key"]) not in e["values"],
        "Exists": lambda e: e["key"] in found,
        "DoesNotExist": lambda e: e["key"] not in found,
    }
    return all(tests[each["operator"]](each) for each in expressions)


def selects(selector, item):
    exact = selector.get("matchLabels", {}).items() <= labels(item).items()
    return exact and holds(selector.get("matchExpressions", ()), labels(item))


def within(terms, node):
    return any(holds(t["matchExpressions"], labels(node)) for t in terms["nodeSelectorTerms"])


def requests(pod):
    total = Counter(pods=1)
    for container in pod["spec"]["containers"]:
        written = container.get("resources", {})
        for name, value in (written.get("limits", {}) | written.get("requests", {})).items():
            total[name] += amount(value)
    return total


def owner_kind(pod):
    return (pod["metadata"].get("ownerReferences") or [{}])[0].get("kind")


def terms(pod, kind):
    return pod["spec"].get("affinity", {}).get(kind, {}).get(REQUIRED, ())


class World:
    def __init__(self, objects, report):
        self.by_kind = defaultdict(dict)
        for each in copy.deepcopy(list(objects)):
            scoped = each["kind"] not in ("Node", "PersistentVolume")
            self.by_kind[each["kind"]][key(each) if scoped else each["metadata"]["name"]] = each
        self.nodes = self.by_kind["Node"]
        self.pods = {
            name: pod
            for name, pod in self.by_kind["Pod"].items()
            if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        }
        self.where = {
            n: p["spec"]["nodeName"] for n, p in self.pods.items() if "nodeName" in p["spec"]
        }
        self.entries = {f"{p['namespace']}/{p['name']}": p for p in report["pods"]}
        self.cards = {n: {d["index"] for d in p["devices"]} for n, p in self.entries.items()}
        self.sizes = {
            (node["name"], card["index"]): card["memoryMiB"]
            for node in report["nodes"]
            for card in node["devices"]
        }
        self.resized = {}
        self.shunning = [name for name, pod in self.pods.items() if terms(pod, "podAntiAffinity")]

    def on(self, node):
        return [name for name, where in self.where.items() if where == node]

    def tenants(self, node):
        return [name for name in self.on(node) if owner_kind(self.pods[name]) != "DaemonSet"]

    def copy_node(self, name, like):
        node = self.nodes[name] = copy.deepcopy(self.nodes[like])
        node["metadata"]["name"] = node["metadata"]["labels"][HOSTNAME] = name
        for each in set(self.on(like)) - set(self.tenants(like)):
            self.pods[f"{each}@{name}"], self.where[f"{each}@{name}"] = self.pods[each], name

    def may_disturb(self, name):
        pod = self.pods[name]
        marks = pod["metadata"].get("annotations", {})
        owners = ("ReplicaSet", "StatefulSet") + (() if "uid" in pod["metadata"] else (None,))
        assert owner_kind(pod) in owners, f"{name} has no owner that replaces it alone"
        assert marks.get("karpenter.sh/do-not-disrupt") != "true", f"{name} is marked"
        assert marks.get("cluster-autoscaler.kubernetes.io/safe-to-evict") != "false", name
        assert "gpuctl.io/group" not in labels(pod), f"{name} is a member of a group"
        for volume in pod["spec"].get("volumes", ()):
            assert not {"hostPath", "emptyDir"} & volume.keys(), f"{name} has local data"
        for budget in self.by_kind["PodDisruptionBudget"].values():
            if self._peers({"labelSelector": budget["spec"]["selector"]}, budget, [name]):
                assert budget["status"]["disruptionsAllowed"], f"{name} is under {key(budget)}"

    def move(self, move):
        name = move["pod"]
        if self.pods[name]["spec"].get("nodeName"):
            self.may_disturb(name)
        assert self.where.pop(name) == move["from"]["node"], f"{name} is not where its move begins"
        self.place(name, move["to"]["node"], move["to"]["gpus"])

    def place(self, name, target, cards):
        pod, node = self.pods[name], self.nodes[target]
        self._node_rules(name, pod, node)
        self._peer_rules(name, pod, node)
        self.where[name], self.cards[name] = target, set(cards)
        self._room(target)

    def _eligible(self, pod, node):
        affinity = terms(pod, "nodeAffinity")
        chosen = pod["spec"].get("nodeSelector", {}).items() <= labels(node).items()
        return chosen and (not affinity or within(affinity, node))

    def _node_rules(self, name, pod, node):
        spec = node.get("spec", {})
        assert self._eligible(pod, node) and not spec.get("unschedulable"), f"{name}: wrong node"
        for taint in spec.get("taints", ()):
            keys = [each.get("key") for each in pod["spec"].get("tolerations", ())]
            assert taint["key"] in keys, f"{name} does not tolerate {taint}"
        for volume in pod["spec"].get("volumes", ()):
            if claim := volume.get("persistentVolumeClaim"):
                path = f"{name.partition('/')[0]}/{claim['claimName']}"
                bound = self.by_kind["PersistentVolumeClaim"][path]["spec"]["volumeName"]
                zones = self.by_kind["PersistentVolume"][bound]["spec"]["nodeAffinity"]["required"]
                assert within(zones, node), f"{name} is away from its volume"

    def _peers(self, term, subject, among=None):
        namespace = key(subject).partition("/")[0]
        return [
            name
            for name in (self.where if among is None else among)
            if name.startswith(f"{namespace}/") and selects(term["labelSelector"], self.pods[name])
        ]

    def _peer_rules(self, name, pod, node):
        def domain(other, term):
            return labels(self.nodes[self.where[other]]).get(term["topologyKey"])

        def beside(others, term):
            return [o for o in others if domain(o, term) == labels(node)[term["topologyKey"]]]

        for term in terms(pod, "podAntiAffinity"):
            assert not beside(self._peers(term, pod), term), f"{name} is beside one that it shuns"
        for other in filter(self.where.__contains__, self.shunning):
            for term in terms(self.pods[other], "podAntiAffinity"):
                if self._peers(term, self.pods[other], [name]):
                    assert not beside([other], term), f"{name} is beside {other}, which shuns it"
        for term in terms(pod, "podAffinity"):
            peers = self._peers(term, pod)
            first = not peers and selects(term["labelSelector"], pod)
            assert first or beside(peers, term), f"{name} is away from those that it needs"
        for rule in pod["spec"].get("topologySpreadConstraints", ()):
            if rule["whenUnsatisfiable"] == "DoNotSchedule":
                counted = {n for n, each in self.nodes.items() if self._eligible(pod, each)}
                counts = {labels(self.nodes[n])[rule["topologyKey"]]: 0 for n in counted}
                for other in self._peers(rule, pod):
                    if self.where[other] in counted:
                        counts[domain(other, rule)] += 1
                skew = counts[labels(node)[rule["topologyKey"]]] + 1 - min(counts.values())
                assert skew <= rule["maxSkew"], f"{name} makes a skew of {skew}"

    def _room(self, target):
        here, offered = self.on(target), self.nodes[target]["status"]["allocatable"]
        ports = [
            port["hostPort"]
            for name in here
            for container in self.pods[name]["spec"]["containers"]
            for port in container.get("ports", ())
        ]
        assert len(ports) == len(set(ports)), f"a port of {target} is taken twice"
        total, tenants = Counter(), defaultdict(list)
        sliced = amount(offered.get("nvidia.com/gpu", 0)) > sum(n == target for n, _ in self.sizes)
        for name in here:
            asked = requests(self.pods[name])
            if name in self.resized:
                asked["gpuctl.io/gpu"], asked["nvidia.com/gpu"] = 1, 0
                asked["gpuctl.io/memory"] = self.resized[name] * 2**20
            total += Counter({k: v for k, v in asked.items() if not k.startswith("gpuctl.io/")})
            if count := asked["gpuctl.io/gpu"] + asked["nvidia.com/gpu"] * (not sliced):
                assert len(self.cards[name]) == count, f"{name} has the wrong number of cards"
                for index in self.cards[name]:
                    mib, percent = asked["gpuctl.io/memory"] / 2**20, asked["gpuctl.io/compute"]
                    percent = percent / count if percent or mib else 100
                    mib = mib / count or self.sizes[target, index] * percent // 100
                    tenants[index].append((mib, percent))
        for resource, wanted in total.items():
            assert wanted <= amount(offered.get(resource, 0)) + 1e-6, f"{target} lacks {resource}"
        for index, shares in tenants.items():
            mib, percent = map(sum, zip(*shares, strict=True))
            assert mib <= self.sizes[target, index] and percent <= 100, (
                f"{target} GPU {index} is full"
            )
            assert len(shares) == 1 or all(each < 100 for _, each in shares), (
                f"{target} GPU {index}"
            )

    def place_waiting(self, elsewhere=None):
        """In any order that works. `elsewhere` has the first places of those that then move."""
        left = {
            name: (elsewhere or {}).get(name, {"node": each["node"], "gpus": self.cards[name]})
            for name, each in self.entries.items()
            if each["state"] == "placed" and name not in self.where and name in self.pods
        }
        while left:
            errors, before = [], len(left)
            for name, place in list(left.items()):
                try:
                    self.place(name, place["node"], place["gpus"])
                    del left[name]
                except AssertionError as error:
                    self.where.pop(name, None)
                    errors.append(error)
            assert len(left) < before, errors[0]


def check_repack(objects, report):
    """For `simulate --repack` and `--usage`."""
    world, advice = World(objects, report), report["repack"]
    world.place_waiting()
    for each in advice["resized"]:
        if "heldBack" not in each:
            world.may_disturb(each["pod"])
            world.resized[each["pod"]] = each["toMiB"]
    for move in advice["moves"]:
        world.move(move)
    assert [name for node in advice["freedNodes"] for name in world.tenants(node)] == []


def check_plan(objects, report):
    """For `gpuctl plan`: nodes are added, pods move, nodes go, and the waiting pods come in."""
    world, plan = World(objects, report), report["plan"]
    for each in plan["add"]:
        for name in each["nodes"]:
            world.copy_node(name, each["like"])
    for each in plan["resize"]:
        namespace, kind, stem = each["workload"].split("/")
        for name in world.pods:
            if re.fullmatch(f"{namespace}/{stem}" + r"(-\w+){1,2}" * (kind != "Pod"), name):
                if name in world.where:
                    world.may_disturb(name)
                world.resized[name] = each["memoryMiB"]
    for move in plan["moves"]:  # the report has where it ends
        world.cards[move["pod"]] = set(move["from"]["gpus"])
    assert len({move["pod"] for move in plan["moves"]}) == len(plan["moves"]), "a pod moves twice"
    for move in plan["moves"]:
        world.move(move)
    for node in plan["remove"]:
        assert world.tenants(node) == [], f"{node} is not empty"
        for name in world.on(node):
            del world.where[name]
        del world.nodes[node]
    world.place_waiting()
    assert world.nodes.keys() == {node["name"] for node in report["nodes"]}
    assert all(
        world.where.get(name) == each["node"]
        for name, each in world.entries.items()
        if name in world.pods
    )
    cost = plan["hourlyCost"]
    assert abs(sum(node["hourly"] for node in report["nodes"]) - cost["planned"]) < 1e-4
    assert cost["lowerBound"] <= cost["planned"]
