"""Replays advice on the raw objects, and fails at the first rule that it breaks.

It shares no code with gpuctl, and is written for plainness: every question is a loop over all pods.
It knows what `tests.fleets` and the example fleet contain.
"""

import copy
import re
from collections import Counter, defaultdict

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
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


def capacity_type(node):
    found = labels(node)
    written = found.get(CAPACITY_TYPE) or found.get("eks.amazonaws.com/capacityType", "on-demand")
    return written.lower().replace("_", "-")


def workload(pod):
    """Its namespace, and its owner's kind and name. None for a pod with no owner."""
    for owner in pod["metadata"].get("ownerReferences", ()):
        return key(pod).partition("/")[0], owner["kind"], owner["name"]
    return None


def asks_to_spread(pod):
    apart = pod["spec"].get("affinity", {}).get("podAntiAffinity", {})
    preferred = apart.get("preferredDuringSchedulingIgnoredDuringExecution", ())
    shunned = (*apart.get(REQUIRED, ()), *(each["podAffinityTerm"] for each in preferred))
    itself = any(selects(term["labelSelector"], pod) for term in shunned)
    return itself or "topologySpreadConstraints" in pod["spec"]


class SafeMoves:
    """What advice keeps, from the world as it is before the first move, unless it is allowed."""

    def __init__(self, world, allow):
        self.world, self.allow, self.replicas = world, set(allow), defaultdict(list)
        for name in world.where:
            if (owner := workload(world.pods[name])) and owner[1] in ("ReplicaSet", "StatefulSet"):
                self.replicas[owner].append(name)
        self.before = {name: self._traits(name) for name in world.where}
        self.spreads = {owner: self._spread(owner) for owner in self.replicas}

    def _traits(self, name):
        world, node = self.world, self.world.nodes[self.world.where[name]]
        has_card = any("gpu" in each or "mig" in each for each in requests(world.pods[name]))
        return {
            "model": world.models.get(world.where[name]) if has_card else None,
            "arch": labels(node).get("kubernetes.io/arch", "amd64"),
            "spot": capacity_type(node) == "spot",
        }

    def _spread(self, owner):
        nodes = {self.world.where[name] for name in self.replicas[owner]}
        return len({labels(self.world.nodes[node]).get(ZONE) for node in nodes}), len(nodes)

    def _kept(self, name, others):
        """Fails unless the pod is where one of these was."""
        now, marks = self._traits(name), self.world.pods[name]["metadata"].get("annotations", {})
        for risk in now.keys() - self.allow:
            had = {self.before[each][risk] for each in others}
            if risk == "model" and now[risk] and (listed := marks.get("gpuctl.io/model")):
                assert any(each in now[risk] for each in listed.split(",")), f"{name}: wrong model"
            elif risk != "spot" or now[risk]:
                assert now[risk] in had, f"{name} changes its {risk}"

    def moved(self, name):
        self._kept(name, [name])
        if (owner := workload(self.world.pods[name])) not in self.replicas:
            return
        is_alone = owner[1] == "StatefulSet" and len(self.replicas[owner]) == 1
        assert "stateful" in self.allow or not is_alone, f"{name} is a StatefulSet's only pod"
        if "spread" not in self.allow:
            (zones, nodes), now = self.spreads[owner], self._spread(owner)
            if not asks_to_spread(self.world.pods[name]):
                zones, nodes = min(zones, 2), 1
            assert now[0] >= zones and now[1] >= nodes, f"{name} narrows its service's spread"

    def placed(self, name):
        """A pod that asks for more than its running replicas may need other nodes."""
        pods = self.world.pods
        running = self.replicas.get(workload(pods[name]), ())
        if any(requests(pods[each]) == requests(pods[name]) for each in running):
            self._kept(name, running)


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
        self.models = {n: labels(e).get("nvidia.com/gpu.product") for n, e in self.nodes.items()}
        for each in self.by_kind["GpuNode"].values():
            self.models[each["metadata"]["name"]] = each["status"]["devices"][0]["model"]
        self.resized = {}
        self.shunning = [name for name, pod in self.pods.items() if terms(pod, "podAntiAffinity")]

    def on(self, node):
        return [name for name, where in self.where.items() if where == node]

    def tenants(self, node):
        return [name for name in self.on(node) if owner_kind(self.pods[name]) != "DaemonSet"]

    def copy_node(self, name, like, bought_as):
        node = self.nodes[name] = copy.deepcopy(self.nodes[like])
        self.models[name] = self.models[like]
        if capacity_type(node) != bought_as:
            node["metadata"]["labels"][CAPACITY_TYPE] = bought_as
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


def check_repack(objects, report, allow=()):
    """For `simulate --repack` and `--usage`."""
    world, advice = World(objects, report), report["repack"]
    world.place_waiting()
    for each in advice["resized"]:
        if "heldBack" not in each:
            world.may_disturb(each["pod"])
            world.resized[each["pod"]] = each["toMiB"]
    safe = SafeMoves(world, allow)
    for move in advice["moves"]:
        world.move(move)
        safe.moved(move["pod"])
    assert [name for node in advice["freedNodes"] for name in world.tenants(node)] == []


def check_plan(objects, report):
    """For `gpuctl plan`: nodes are added, pods move, nodes go, and the waiting pods come in."""
    world, plan = World(objects, report), report["plan"]
    safe, running = SafeMoves(world, plan["assumptions"]["allow"]), set(world.where)
    for each in plan["add"]:
        for name in each["nodes"]:
            assert each["capacityType"] in ("on-demand", "spot"), f"{name} is a new commitment"
            world.copy_node(name, each["like"], each["capacityType"])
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
        safe.moved(move["pod"])
    for node in plan["remove"]:
        assert capacity_type(world.nodes[node]) != "reserved", f"{node} is paid for anyway"
        assert world.tenants(node) == [], f"{node} is not empty"
        for name in world.on(node):
            del world.where[name]
        del world.nodes[node]
    world.place_waiting()
    for name in world.where.keys() & world.entries.keys() - running:
        safe.placed(name)
    assert world.nodes.keys() == {node["name"] for node in report["nodes"]}
    assert all(
        world.where.get(name) == each["node"]
        for name, each in world.entries.items()
        if name in world.pods
    )
    cost = plan["hourlyCost"]
    assert abs(sum(node["hourly"] for node in report["nodes"]) - cost["planned"]) < 1e-4
    assert cost["lowerBound"] <= cost["planned"]
    _check_sums(plan)


def _check_sums(plan):
    cost, actions = plan["hourlyCost"], plan["actions"]
    saved = sum(each["hourlySaving"] for each in actions)
    assert abs(cost["now"] - saved - cost["planned"]) < 1e-4, "the actions do not add up"
    idle = sum(each["hourly"] for each in plan["idle"])
    assert abs(idle - plan["byTeam"]["idle"]["planned"]) < 1e-3, "some idle money has no cause"
    assert sorted(name for each in actions for name in each["remove"]) == plan["remove"]
    moved = sorted(name for each in actions for name in each["pods"])
    assert moved == sorted(move["pod"] for move in plan["moves"])


def check_actions(objects, report):
    """The same plan, action by action in the order that they are given."""
    plan = report["plan"]
    moves = {move["pod"]: move for move in plan["moves"]}
    in_order = [moves[name] for each in plan["actions"] for name in each["pods"]]
    check_plan(objects, report | {"plan": plan | {"moves": in_order}})
    absent = {name for each in plan["add"] for name in each["nodes"]}
    for action in plan["actions"]:
        absent -= set(action["add"])
        places = {moves[name][end]["node"] for name in action["pods"] for end in ("from", "to")}
        assert places.isdisjoint(absent), f"{action['title']} needs a node that is not there"
        absent |= set(action["remove"])
