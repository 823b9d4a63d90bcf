"""One moment of a cluster, from the API server's JSON alone. It shares no code with gpuctl.

It knows pods of one container, and groups of equal pods with roles or one level of
segments. Where it says that something fits, it has found the cards. It may miss an arrangement, but
never invents one.
"""

import functools
from collections import Counter, defaultdict
from datetime import datetime

from tests.testbed import auditor

_UNITS = {"Gi": 1024, "Mi": 1, "m": 0.001, "k": 1000}
EPSILON = 1e-4
_INDEXES = "apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index"


@functools.cache
def amount(written):
    """Memory is in MiB."""
    number = written.rstrip("GiMmk")
    return float(number) * _UNITS.get(written[len(number) :], 1)


@functools.cache
def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def _remembered(method):
    """A moment never changes, and the oracle asks it the same things many times."""

    @functools.wraps(method)
    def wrapper(self, *arguments):
        if (key := (method, *arguments)) not in self.answers:
            self.answers[key] = method(self, *arguments)
        return self.answers[key]

    return wrapper


class Tenant:
    """A GPU pod that has not ended."""

    def __init__(self, raw):
        metadata, spec = raw["metadata"], raw["spec"]
        self.uid, self.name, self.namespace = (metadata[k] for k in ("uid", "name", "namespace"))
        self.labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
        self.node, self.priority = spec.get("nodeName"), spec.get("priority", 0)
        self.preempts = spec.get("preemptionPolicy") != "Never"
        self.is_guest = annotations.get("gpuctl.io/guest") == "true"
        self.preempts &= not self.is_guest
        self.is_on_kept_cards = "gpuctl.io/on-kept-cards" in annotations
        self.behind = annotations.get("gpuctl.io/waits-behind")
        self.account = self.namespace, self.labels.get("user")
        self.grace_s = spec.get("terminationGracePeriodSeconds", 30)
        self.created_s = seconds(metadata["creationTimestamp"])
        ends = metadata.get("deletionTimestamp")
        self.ends_s = ends and seconds(ends)
        self.owner = next(iter(metadata.get("ownerReferences", ())), {"kind": "", "name": ""})
        status = raw.get("status", {})
        self.started_s = status.get("startTime") and seconds(status["startTime"])
        conditions = status.get("conditions", ())
        self.is_ready = any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)
        group = self.labels.get("gpuctl.io/group")
        self.group = group and (self.namespace, group)
        self.minimum = int(annotations.get("gpuctl.io/group-min", 1))
        self.within = annotations.get("gpuctl.io/group-within")
        self.role = self.labels.get("gpuctl.io/group-role")
        pairs = (each.split("=") for each in annotations.get("gpuctl.io/role-min", "").split(","))
        self.roles = {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2}
        self.segment, self.segment_size = None, 1
        if segments := annotations.get("gpuctl.io/role-segments"):
            self.segment_label, _, size = segments.split(",")[0].partition("=")
            index = next(int(self.labels[key]) for key in _INDEXES if key in self.labels)
            self.segment, self.segment_size = (self.group, self.role, index // int(size)), int(size)
        self.devices = [d for devices in auditor.record_of(raw).values() for d in devices]
        limits = {k: amount(v) for k, v in spec["containers"][0]["resources"]["limits"].items()}
        self.cards, self.profile = int(limits["gpuctl.io/gpu"]), annotations.get("gpuctl.io/mig")
        self.memory_mib = limits.get("gpuctl.io/memory", 0) / self.cards
        self.compute = limits.get("gpuctl.io/compute", 0 if self.memory_mib else 100 * self.cards)
        self.compute /= self.cards
        self.is_plain = len(spec["containers"]) == 1 and not spec.get("initContainers")
        self.is_plain &= not spec.get("nodeSelector")

    def share_of(self, card, others):
        """What it would take of a card that has these devices on it. None if it does not fit."""
        if self.profile or "mig" in card:
            return self._slice_of(card, others) if self.profile and "mig" in card else None
        memory_mib = self.memory_mib or card["memoryMiB"] * self.compute // 100
        compute = [self.compute, *(each["compute"] for each in others)]
        if memory_mib + sum(each["memoryMiB"] for each in others) > card["memoryMiB"]:
            return None
        if sum(compute) > 100 or (100 in compute and others):
            return None
        return {"uuid": card["uuid"], "memoryMiB": memory_mib, "compute": self.compute}

    def _slice_of(self, card, others):
        taken = {slot for d in others for slot in range(d["mig"]["start"], sum(_span(d["mig"])))}
        for profile in (p for p in card["mig"]["profiles"] if p["name"] == self.profile):
            for start in profile["starts"]:
                if taken.isdisjoint(range(start, start + profile["size"])):
                    return {
                        "uuid": card["uuid"],
                        "memoryMiB": profile["memoryMiB"],
                        "compute": -(-100 * profile["computeSlices"] // 7),
                        "mig": {"start": start, "size": profile["size"]},
                    }
        return None


def _span(piece):
    return piece["start"], piece["size"]


class Need:
    """A waiting pod, or the members that a group lacks."""

    def __init__(self, key, pods, count, beside=(), segments=()):
        self.segments = segments
        """The waiting pods of each segment that it is to make whole."""
        self.key, self.pods, self.count, self.beside = key, pods, count, beside
        self.first = pods[0]
        self.since_s = sorted(pod.created_s for pod in pods)[count - 1]

    def __str__(self):
        return f"the group {self.key[1]}" if isinstance(self.key, tuple) else self.first.name


def _has_gpu(raw):
    limits = raw["spec"]["containers"][0].get("resources", {}).get("limits")
    return "gpuctl.io/gpu" in (limits or ())


def _whole(members):
    """Without those whose segment is short."""
    sizes = Counter(pod.segment for pod in members)
    return [pod for pod in members if sizes[pod.segment] >= pod.segment_size]


def _lacking(pod, counted):
    """How many more its group needs, if these members count."""
    by_role = Counter(each.role for each in _whole(counted))
    for_roles = sum(max(minimum - by_role[role], 0) for role, minimum in pod.roles.items())
    return max(pod.minimum - by_role.total(), for_roles)


def _segments_needed(key, pods, counted, beside):
    """The segments that bring a group to its minimum, or else its next one. Begun ones first."""
    by_segment, present = defaultdict(list), Counter(pod.segment for pod in counted)
    for pod in pods:
        by_segment[pod.segment].append(pod)
    size, lacking = pods[0].segment_size, _lacking(pods[0], counted)
    ready = [own for each, own in by_segment.items() if present[each] + len(own) == size]
    wanted = max(-(-lacking // size), 1)
    if len(chosen := sorted(ready, key=len)[:wanted]) < wanted:
        return None
    members = [pod for own in chosen for pod in own]
    return Need(key if lacking > 0 else members[0].uid, members, len(members), beside, chosen)


class Moment:
    """`read` turns a pod into a `Tenant`, and may remember it."""

    def __init__(self, objects, read=Tenant):
        self.objects, self._read, self.answers = objects, read, {}

    @functools.cached_property
    def by_kind(self):
        found = defaultdict(list)
        for raw in self.objects:
            found[raw["kind"]].append(raw)
        return found

    @functools.cached_property
    def pods(self):
        return [self._read(p) for p in self.by_kind["Pod"] if auditor.is_live(p) and _has_gpu(p)]

    @functools.cached_property
    def nodes(self):
        return {node["metadata"]["name"]: node for node in self.by_kind["Node"]}

    @functools.cached_property
    def cards(self):
        """By node."""
        described = self.by_kind["GpuNode"]
        return {n["metadata"]["name"]: n.get("status", {}).get("devices", []) for n in described}

    @functools.cached_property
    def open_cards(self):
        """By node, those that take new pods."""
        found = {}
        for each in self.by_kind["GpuNode"]:
            name, status = each["metadata"]["name"], each.get("status", {})
            spec = self.nodes[name]["spec"] if name in self.nodes else {"unschedulable": True}
            ready = [c["status"] for c in status.get("conditions", ()) if c["type"] == "Ready"]
            if ready == ["True"] and not (spec.get("unschedulable") or spec.get("taints")):
                found[name] = [card for card in status["devices"] if card["healthy"]]
        return found

    @functools.cached_property
    def lineages(self):
        """By namespace: its queue, that one's parent and so on, each with all namespaces below."""
        defaults = {"guaranteed": 0, "limit": float("inf"), "minRuntimeSeconds": 0}
        by_name, found = {}, {}
        for each in self.by_kind["GpuQueue"]:
            spec = each["spec"]
            quota = next(iter(spec.get("quotas", ())), {})
            by_name[each["metadata"]["name"]] = defaults | spec | quota | {"below": set()}
        for leaf in by_name.values():
            for namespace in leaf.get("namespaces", ()):
                queue = leaf
                while queue:
                    queue["below"].add(namespace)
                    found.setdefault(namespace, []).append(queue)
                    queue = by_name.get(queue.get("parent"))
        return found

    @functools.cached_property
    def queues(self):
        """By namespace."""
        return {namespace: lineage[0] for namespace, lineage in self.lineages.items()}

    @functools.cached_property
    def running(self):
        return [p for p in self.pods if p.node and not p.ends_s and not self.is_lost(p)]

    @functools.cached_property
    def members(self):
        """By group, those that run."""
        found = defaultdict(list)
        for pod in self.running:
            if pod.group:
                found[pod.group].append(pod)
        return found

    @functools.cached_property
    def succeeded(self):
        """By group."""
        found = defaultdict(list)
        for raw in self.by_kind["Pod"]:
            is_member = "gpuctl.io/group" in raw["metadata"].get("labels", {})
            if is_member and raw.get("status", {}).get("phase") == "Succeeded" and _has_gpu(raw):
                found[self._read(raw).group].append(self._read(raw))
        return found

    @functools.cached_property
    def needs(self):
        """By a pod's UID, or by a group's namespace and name."""
        found, groups = {}, defaultdict(list)
        for pod in self.pods:
            if not pod.node and pod.is_plain and not pod.ends_s:
                groups[pod.group or pod.uid].append(pod)
        for key, pods in groups.items():
            beside = self.members.get(key, [])
            counted = [*beside, *self.succeeded[key]]
            if pods[0].segment:
                need = _segments_needed(key, pods, counted, beside)
                found |= {need.key: need} if need else {}
                continue
            lacking = _lacking(pods[0], counted)
            if pods[0].group and lacking <= 0:
                found |= {pod.uid: Need(pod.uid, [pod], 1, beside) for pod in pods[:1]}
            elif _lacking(pods[0], [*counted, *pods]) <= 0:
                found[key] = Need(key, pods, lacking, beside)
        return found

    def is_lost(self, pod):
        taints = self.nodes.get(pod.node, {}).get("spec", {}).get("taints") or ()
        return any(taint["key"] == "node.kubernetes.io/unreachable" for taint in taints)

    @functools.cached_property
    def idle_since_s(self):
        """By UID."""
        said = ((g["spec"]["podUID"], g["status"].get("idleSince")) for g in self.by_kind["GpuPod"])
        return {uid: seconds(since) for uid, since in said if since}

    def may_give_way(self, pod, now_s):
        """Whether it, and all of its group, has been idle for its queue's time and a minute."""
        idle = self.queues.get(pod.namespace, {}).get("idle", {})
        since_s = max(
            self.idle_since_s.get(p.uid, now_s) for p in (pod, *self.members.get(pod.group, ()))
        )
        return idle.get("action") == "Reclaim" and since_s + idle["afterSeconds"] + 60 <= now_s

    def is_behind(self, need):
        """Whether it replaces an idle pod that gave way to one which is still there."""
        return any(pod.uid == each.behind for each in need.pods if each.behind for pod in self.pods)

    def old_replicas(self, pod):
        app, others = pod.labels.get("app"), self.pods if pod.owner["kind"] == "ReplicaSet" else ()
        return [p for p in others if p.labels.get("app") == app and p.owner != pod.owner]

    def is_short(self, group):
        running = self.members.get(group)
        return bool(running) and _lacking(running[0], [*running, *self.succeeded[group]]) > 0

    def is_useful(self, pod):
        """Whether it runs, with its group at its minimum and its segment whole."""
        counted = [*self.members.get(pod.group, ()), *self.succeeded[pod.group]]
        return pod.uid in {each.uid for each in _whole(counted)} and not self.is_short(pod.group)

    def has_budget(self, pod):
        return any(
            budget["metadata"]["namespace"] == pod.namespace
            and budget["spec"]["selector"]["matchLabels"].items() <= pod.labels.items()
            for budget in self.by_kind["PodDisruptionBudget"]
        )

    def is_exempt(self, pod):
        return any(
            each["metadata"]["name"] == pod.namespace
            and each["metadata"].get("labels", {}).get("gpuctl.io/reclaim-exempt") == "true"
            for each in self.by_kind["Namespace"]
        )

    @_remembered
    def _sizes(self, node):
        return {card["uuid"]: card["memoryMiB"] for card in self.cards.get(node, ())}

    def cost(self, node, devices):
        sizes = self._sizes(node)
        return sum(
            max(d["memoryMiB"] / sizes.get(d["uuid"], 1e9), d["compute"] / 100) for d in devices
        )

    def held(self, pods):
        return sum(self.cost(pod.node, pod.devices) for pod in pods)

    @_remembered
    def counted(self, now_s=None):
        """The running pods; given the time, also those within their grace period."""
        if now_s is None:
            return self.running
        bound = (pod for pod in self.pods if pod.node and not self.is_lost(pod))
        return [pod for pod in bound if not pod.ends_s or pod.ends_s > now_s]

    def used(self, queue, now_s=None, without=()):
        """Of its guarantee, which guests leave alone."""
        own = (pod for pod in self.counted(now_s) if pod.namespace in queue["below"])
        return self.held(pod for pod in own if not pod.is_guest and pod not in without)

    def under_limits(self, pod, now_s=None, without=()):
        """The least that any of the limits on a pod has left: a queue's, or its user's."""
        lineage = self.lineages.get(pod.namespace, ())
        pods = [each for each in self.counted(now_s) if each not in without]
        left = [
            queue["limit"] - self.held(each for each in pods if each.namespace in queue["below"])
            for queue in lineage
            if queue["limit"] < float("inf")
        ]
        return min([*left, self._under_users_limit(pod, pods)])

    def _under_users_limit(self, pod, pods):
        queue, user = self.queues.get(pod.namespace, {}), pod.account[1]
        if not user or "limit" not in queue.get("users", ()):
            return float("inf")
        own = (p for p in pods if p.namespace in queue["below"] and p.account[1] == user)
        return queue["users"]["limit"] - self.held(own)

    @_remembered
    def costs(self, need):
        """What it would cost on each kind of card that it could have."""
        cards = ((node, card) for node, cards in self.cards.items() for card in cards)
        shares = ((node, need.first.share_of(card, [])) for node, card in cards)
        total = need.count * need.first.cards
        return [total * self.cost(node, [share]) for node, share in shares if share]

    def is_within(self, need, bound, now_s=None, *, surely=True, without=()):
        """Whether it stays within a bound: on any cards, or on some.

        The bound is its `limit`s, what its queue is `guaranteed`, or what is `inherited` from any.
        """
        if not (lineage := self.lineages.get(need.first.namespace)):
            return bound == "limit"
        cost = (max if surely else min)(self.costs(need), default=float("inf"))
        cost -= -EPSILON if surely and cost % 1 else EPSILON
        if bound == "limit":
            return cost <= self.under_limits(need.first, now_s, without)
        others = [pod for pod in self.counted(now_s) if not pod.is_guest]
        if need.first.is_guest or (surely and self.is_behind(need)):
            return False
        if cost > self._under_users_limit(need.first, others):
            return False
        queues = lineage if bound == "inherited" else lineage[:1]
        return any(self.used(each, now_s) + cost <= each["guaranteed"] for each in queues)

    def fits(self, need, without=()):
        """Whether it fits on the cards that would be free without these pods."""
        return self._fits(need, frozenset(each.uid for each in without))

    @_remembered
    def _fits(self, need, gone):
        on_card, pod = defaultdict(list), need.first
        for other in self.pods:
            for device in other.devices if other.uid not in gone else ():
                on_card[device["uuid"]].append(device)
        room = Counter()
        for node, cards in self.open_cards.items():
            while len(shares := [s for c in cards if (s := pod.share_of(c, on_card[c["uuid"]]))]):
                if len(shares) < pod.cards or room[self._domain(pod, node)] >= need.count:
                    break
                room[self._domain(pod, node)] += 1
                for share in shares[: pod.cards]:
                    on_card[share["uuid"]].append(share)
        if need.segments:
            return self._holds_segments(need, room)
        fixed = {self._domain(pod, each.node) for each in need.beside}
        fixed |= {self._domain(pod, p.node) for p in self.pods if p.node and p.group == pod.group}
        domains = [d for d in room if not pod.within or (d and fixed <= {d})]
        return any(room[domain] >= need.count for domain in domains)

    def _holds_segments(self, need, room):
        for pods in need.segments:
            fellows = [p for p in self.pods if p.node and p.segment == pods[0].segment]
            fixed = {self._domain(pods[0], each.node) for each in fellows}
            domains = [d for d in room if d and fixed <= {d} and room[d] >= len(pods)]
            if not domains:
                return False
            room[domains[0]] -= len(pods)
        return True

    def _domain(self, pod, node):
        label = pod.segment_label if pod.segment else pod.within
        return self.nodes.get(node, {}).get("metadata", {}).get("labels", {}).get(label)

    def is_astray(self, pod):
        """Whether the rest of its segment runs in another domain."""
        fellows = (each for each in self.members[pod.group] if each.segment == pod.segment)
        return len({self._domain(pod, each.node) for each in fellows} - {None}) > 1

    def fits_by_evicting(self, need, may_go):
        """Whether it fits without some pods that `may_go`, with no other queue's guarantee cut."""
        for first in self.open_cards:
            gone = []
            for pod in sorted(self.running, key=lambda pod: (pod.node != first, pod.node)):
                if pod in gone or (pod.group and pod.group == need.first.group):
                    continue
                left = [each for each in self.members.get(pod.group, ()) if each not in gone]
                unit = [e for e in left if e.segment == pod.segment] if pod.segment else [pod]
                if left and _lacking(pod, [each for each in left if each not in unit]) > 0:
                    unit = left
                if all(map(may_go, unit)) and self._spares(need, [*gone, *unit], pod):
                    gone += unit
            if self.fits(need, gone) and self.is_within(need, "limit", without=gone):
                return True
        return False

    def _spares(self, need, gone, pod):
        for queue in () if pod.is_guest else self.lineages.get(pod.namespace, ()):
            left = self.used(queue, without=gone)
            is_cut = left < queue["guaranteed"] + (EPSILON if left % 1 else 0)
            if is_cut and need.first.namespace not in queue["below"]:
                return False
        return True
