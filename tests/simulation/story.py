"""What happens in one simulated world, as plain values that a seed gives and that can be cut."""

import random
from dataclasses import dataclass, replace

TEAMS = ("red", "blue", "green")
STORY_S = 1500
"""The last step is no later than this."""
LONGEST_JOB_S = 400
_WORKLOADS = ("add_deployment", "add_job", "add_stateful_set", "add_pod")


@dataclass(frozen=True)
class Step:
    at_s: float
    what: str
    """A method of `World`."""
    arguments: dict

    def __str__(self):
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{self.at_s:7.1f} s  {self.what}({arguments})"


@dataclass(frozen=True)
class Story:
    settings: dict
    steps: tuple[Step, ...]

    def __str__(self):
        return "\n".join([f"settings: {self.settings}", *map(str, self.steps)])


def tell(seed):
    """A small cluster, more demand than it holds, and things that go wrong."""
    draw = _Draw(seed)
    draw.cluster()
    for _ in range(draw.rng.randint(5, 11)):
        draw.workload()
    for _ in range(draw.rng.randint(1, 7)):
        draw.trouble()
    if policy := draw.maybe(0.6, "binpack", "binpack", "spread"):
        draw.settings["policy"] = policy
    if draw.rng.random() < 0.5:
        draw.sharing()
    if draw.rng.random() < 0.3:
        draw.backfill()
    if draw.rng.random() < 0.15:
        draw.broken_group()
    if draw.rng.random() < 0.25:
        draw.idleness()
    draw.parts(random.Random(f"parts {seed}"))
    draw.paths(random.Random(f"paths {seed}"))
    draw.claims(random.Random(f"claims {seed}"))
    draw.dead_cards(random.Random(f"cards {seed}"))
    draw.races(random.Random(f"races {seed}"))
    return Story(draw.settings, tuple(sorted(draw.steps, key=lambda step: step.at_s)))


def shrink(story, fails):
    """A story that still `fails`, from which no step, optional argument or setting can be cut."""
    while (shorter := next(filter(fails, _shorter(story)), None)) is not None:
        story = shorter
    return story


def _shorter(story):
    steps = story.steps
    for size in sorted({len(steps) // 2, len(steps) // 4, 1} - {0}, reverse=True):
        for start in reversed(range(0, len(steps), size)):
            yield replace(story, steps=steps[:start] + steps[start + size :])
    for key in story.settings:
        yield replace(story, settings={k: v for k, v in story.settings.items() if k != key})
    for number, step in enumerate(steps):
        for key in sorted(step.arguments.keys() & _OPTIONAL):
            plainer = replace(step, arguments={k: v for k, v in step.arguments.items() if k != key})
            yield replace(story, steps=(*steps[:number], plainer, *steps[number + 1 :]))


_OPTIONAL = {"priority", "budget", "grace_s", "hangs", "within", "never", "min_runtime_s", "limit"}
_OPTIONAL |= {"roles", "segments", "direct", "claims"}
_OPTIONAL |= {"weight", "reclaim", "users", "user", "guest", "deadline", "idle", "idle_after_s"}


class _Draw:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.steps, self.nodes, self.workloads, self.has_slices = [], [], [], False
        chances = {
            "consolidate": (0.35, True),
            "pools": (0.25, True),
            "hand_off": (0.2, "dra"),
            "gate_after_pods": (0.3, rng.choice([1, 3])),
        }
        self.settings = {k: value for k, (p, value) in chances.items() if rng.random() < p}

    def add(self, at_s, what, **arguments):
        given = {key: value for key, value in arguments.items() if value is not None}
        self.steps.append(Step(round(at_s, 1), what, given))

    def maybe(self, chance, *values):
        return self.rng.choice(values) if self.rng.random() < chance else None

    def cluster(self):
        rng, cards = self.rng, 0
        for name in "abcd"[: rng.randint(2, 4)]:
            cards += (count := rng.choice([1, 2, 2, 4, 4]))
            self.nodes.append(name)
            self.add(0, "add_node", name=name, cards=count, rack=rng.choice("xy"))
        if rng.random() < 0.2:
            self.has_slices = True
            self.add(0, "add_node", name="m", cards=1, rack="x", sliced=True)
        for team in TEAMS if rng.random() < 0.8 else ():
            guaranteed = rng.randint(0, min(cards, 4))
            cards -= guaranteed
            self.add(
                0,
                "add_queue",
                name=team,
                guaranteed=guaranteed,
                limit=self.maybe(0.35, guaranteed or 1, guaranteed + 2, guaranteed + 4),
                min_runtime_s=self.maybe(0.35, 60, 300, 900),
            )
        self.unclaimed = cards
        if rng.random() < 0.1:
            self.add(0, "exempt", namespace="default")

    def workload(self):
        rng, name = self.rng, f"w{len(self.workloads)}"
        kind = rng.choice(["deployment"] * 3 + ["job", "job", "group", "group", "set", "pod"])
        sizes = [{"gpu": 1}] * 4 + [{"memory": "5Gi"}, {"memory": "9Gi"}, {"compute": 50}]
        ask = rng.choice([*sizes, {"gpu": 2}, *([{"gpu": 4}] if kind in ("job", "pod") else ())])
        if self.has_slices and rng.random() < 0.35:
            ask = {"mig": rng.choice(["1g.10gb", "2g.20gb", "3g.40gb"])}
        common = {
            "name": name,
            "namespace": rng.choice([*TEAMS, "default"]),
            "ask": ask,
            "priority": self.maybe(0.4, 5, 9),
            "never": self.maybe(0.08, True),
            "grace_s": self.maybe(0.5, 1, 1, 45, 3000),
            "hangs": self.maybe(0.08, True),
            "budget": self.maybe(0.2, 0, 0, 1),
        }
        at_s = rng.choice([rng.uniform(1, 20), rng.uniform(1, 400), rng.uniform(1, STORY_S)])
        runs_s = rng.choice([60, 150, LONGEST_JOB_S])
        self.workloads.append((kind, name, at_s))
        if kind == "deployment":
            surge = rng.choice([0, 0, 1])
            self.add(at_s, "add_deployment", replicas=rng.randint(1, 5), surge=surge, **common)
        elif kind == "job":
            size = rng.choice([1, 1, 3])
            waves = 8 if size > 1 and rng.random() < 0.4 else 1  # a stream of small pods
            self.add(at_s, "add_job", size=size, completions=size * waves, runs_s=runs_s, **common)
        elif kind == "group":
            size = rng.choice([2, 3, 4, 6])
            terms = {"minimum": size, "within": self.maybe(0.15, "rack")}
            self.add(at_s, "add_job", size=size, completions=size, runs_s=runs_s, **terms, **common)
        elif kind == "set":
            size = rng.choice([1, 2, 4, 6])
            minimum = rng.choice([size, max(size // 2, 2)]) if size > 1 else None
            self.add(at_s, "add_stateful_set", replicas=size, minimum=minimum, **common)
        else:
            self.add(at_s, "add_pod", **common)

    def parts(self, rng):
        """Give some of the groups roles or segments, from a stream of chance of their own."""
        for terms in (step.arguments for step in self.steps):
            minimum, size = terms.get("minimum"), terms.get("size") or terms.get("replicas")
            if not minimum or "within" in terms or rng.random() < 0.8:
                continue
            steps = [each for each in (2, 3) if not (minimum % each or size % each)]
            if steps and (minimum == size or rng.random() < 0.6):
                label = rng.choice(["rack", "rack", "kubernetes.io/hostname"])
                terms["segments"] = f"{label}={rng.choice(steps)}"
            elif minimum < size:
                terms["roles"] = rng.choice([{"a": 1, "b": 1}, {"a": 0, "b": 2}])

    def paths(self, rng):
        """No workload is bound directly, all are, or each goes either way or both."""
        ways = rng.choice([[None], [True], [None, True, "some"]])
        for workload in self.given(*_WORKLOADS):
            if way := rng.choice(ways):
                workload["direct"] = way

    def claims(self, rng):
        """Under DRA, some workloads ask with a claim template of their own."""
        for workload in self.given(*_WORKLOADS) if "hand_off" in self.settings else ():
            if rng.random() < 0.4 and "mig" not in workload["ask"]:
                workload["claims"] = True

    def dead_cards(self, rng):
        for _ in range(rng.choice([0, 0, 0, 0, 1, 2])):
            where = {"name": rng.choice(self.nodes), "index": rng.randrange(4)}
            self.add(rng.uniform(1, STORY_S), "kill_card", **where, for_s=rng.choice([None, 300]))

    def races(self, rng):
        """One workload loses races for CPU, and `serve` may fail while it makes a pod again."""
        if rng.random() < 0.2:
            bare = [each for each in self.workloads if each[0] == "pod"]
            _, name, at_s = rng.choice([*self.workloads, *bare * 5])
            self.add(max(at_s - 1, 0), "take_cpu", name=name, times=rng.randint(1, 3))
            if rng.random() < 0.3:
                call = rng.choice(
                    [("DELETE", "pods"), ("POST", "configmaps"), ("GET", "configmaps")]
                )
                how = rng.choice([500, "landed", "late"])
                self.add(at_s, "fail", method=call[0], part=call[1], how=how, times=2)
                self.add(at_s + rng.uniform(10, 12), rng.choice(["crash", "fail_over"]), for_s=1)

    def given(self, *whats):
        """The arguments of these steps, to add to."""
        return [step.arguments for step in self.steps if step.what in whats]

    def sharing(self):
        """Weights, fair reclaim, a parent, users and a second namespace."""
        rng, queues = self.rng, self.given("add_queue")
        for queue in queues:
            terms = {"weight": self.maybe(0.5, 2, 3, 1000), "reclaim": self.maybe(0.4, "FairShare")}
            terms["users"] = self.maybe(0.3, {"label": "user"}, {"label": "user", "limit": 2})
            queue |= {key: value for key, value in terms.items() if value}
        for workload in self.given(*_WORKLOADS):
            workload["user"] = rng.choice(["ann", "bob"])
            if workload["namespace"] == "red" and queues and rng.random() < 0.4:
                workload["namespace"], queues[0]["namespaces"] = "pink", ["red", "pink"]
        if queues and rng.random() < 0.6:
            least = sum(queue["guaranteed"] for queue in queues[:2])
            guaranteed = self.maybe(0.7, least, least + min(self.unclaimed, 2))
            limit = self.maybe(0.5, (guaranteed or least or 1), (guaranteed or least) + 2)
            self.add(0, "add_queue", name="org", namespaces=[], guaranteed=guaranteed, limit=limit)
            self.steps.insert(0, self.steps.pop())
            for queue in queues[:2]:
                queue["parent"] = "org"

    def backfill(self):
        for workload in self.given(*_WORKLOADS):
            if self.rng.random() < 0.35:
                workload["guest"] = True
            elif "runs_s" in workload and "minimum" not in workload:
                workload["deadline"] = True

    def idleness(self):
        rng = self.rng
        for queue in self.given("add_queue"):
            action = rng.choice(["Reclaim", "Reclaim", "Warn"])
            queue["idle"] = {"afterSeconds": rng.choice([1, 120, 600]), "action": action}
        for workload in self.given("add_deployment", "add_stateful_set", "add_pod"):
            if rng.random() < 0.5:
                workload["idle_after_s"] = rng.choice([0, 200])
                if rng.random() < 0.3:
                    self.add(rng.uniform(1, STORY_S), "wake_up", name=workload["name"])

    def broken_group(self):
        """A group that spans the first nodes, of which one then goes for good."""
        size = sum(node["cards"] for node in self.given("add_node") if node["name"] in "ab")
        terms = {"namespace": self.rng.choice([*TEAMS, "default"]), "ask": {"gpu": 1}}
        self.add(0.5, "add_stateful_set", name="wide", replicas=size, minimum=size, **terms)
        self.add(self.rng.uniform(30, 600), self.rng.choice(["drain", "kill_node"]), name="a")

    def trouble(self):
        rng = self.rng
        _, name, created_s = rng.choice(self.workloads)
        near = rng.choice([created_s + rng.choice([0, 0.1, 1, 30]), rng.uniform(1, STORY_S)])
        later_s = rng.uniform(created_s, max(STORY_S, created_s))
        what = rng.choice(
            [
                *("roll", "roll", "break_image", "remove", "kill_node", "drain", "refuse_claims"),
                *("crash", "fail_over", "lag", "fail", "fail", "delete_a_pod"),
            ]
        )
        if what in ("roll", "break_image", "remove", "delete_a_pod"):
            self.add(later_s, what, name=name)
        elif what in ("kill_node", "drain"):
            self.add(later_s, what, name=rng.choice(self.nodes), for_s=self.maybe(0.4, 100, 900))
        elif what == "refuse_claims":
            self.add(max(created_s - 1, 0), what, namespace=rng.choice(TEAMS), for_s=1200)
        elif what == "fail":
            calls = [("POST", "binding"), ("POST", "eviction"), ("PATCH", "pods"), ("GET", "pods")]
            method, part = rng.choice([*calls, ("PATCH", "nodes"), ("POST", "resourceclaims")])
            how = rng.choice([429, 500, "landed", "late"])
            self.add(near, what, method=method, part=part, how=how, times=rng.randint(1, 3))
        else:
            self.add(near, what, for_s=rng.choice([1, 3, 8] if what == "lag" else [1, 15]))
