"""How GpuQueues hang together by `spec.parent`, and the mistakes that only several of them show."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuctl.objects.gpuqueues import GpuQueue, cards
from gpuctl.text import listed, quoted

MAX_DEPTH = 5
MAX_QUEUES = 10_000
_AT_THE_TOP = "it has no parent"


class Mistake(NamedTuple):
    """What is wrong and how to mend it, and what holds until then."""

    problem: str
    meanwhile: str


class QueueTree:
    """A queue whose parent cannot be stands at the top, so that it keeps its guarantee."""

    def __init__(self, queues: Iterable[GpuQueue] = ()) -> None:
        ordered = sorted(queues, key=lambda each: (each.created, each.name))
        self.by_name = {each.name: each for each in ordered[:MAX_QUEUES]}
        self.by_namespace: dict[str, GpuQueue] = {}
        self.mistakes: dict[str, Mistake] = {}
        """By the name of the queue that is to be changed."""
        for each in ordered[MAX_QUEUES:]:
            problem = f"there are more than {MAX_QUEUES:,} GpuQueues; merge some, and use `users`"
            self.mistakes[each.name] = Mistake(problem, "it is ignored")
        self._parents = {name: self._parent_of(each) for name, each in self.by_name.items()}
        self._break_cycles()
        self.lineages = {name: self._lineage(name) for name in self.by_name}
        """By name: the queue, its parent, and so on to the top."""
        self.children: dict[str, list[GpuQueue]] = defaultdict(list)
        """By the parent's name, which is blank for the queues at the top."""
        for name, lineage in self.lineages.items():
            self.children[lineage[1].name if lineage[1:] else ""].append(self.by_name[name])
        for each in self.by_name.values():
            self._claim_namespaces(each)
            self._check_children(each)
        self.has_claims_beyond_leaves = any(
            each.reclaims_share or (each.states_guarantee and not each.namespaces)
            for each in self.by_name.values()
        )
        """Whether a workload may reclaim for more than its own queue's guarantee."""

    def leaves(self, name: str) -> list[GpuQueue]:
        """The queues with namespaces at or below this one."""
        below = self.children.get(name, ())
        return [leaf for each in below for leaf in self.leaves(each.name)] or [self.by_name[name]]

    def guaranteed(self, queue: GpuQueue) -> Mapping[int, int]:
        """By quota. A parent that states no guarantee has those of its children."""
        if queue.namespaces or queue.states_guarantee:
            return dict(enumerate(quota.guaranteed for quota in queue.quotas))
        return self._of_children(queue)

    def _of_children(self, queue: GpuQueue) -> Counter[int]:
        sums = Counter[int]()
        for child in self.children.get(queue.name, ()):
            for position, amount in self.guaranteed(child).items():
                sums[queue.quota_of(child.quotas[position].model)] += amount
        return sums

    def _note(self, queue: GpuQueue, problem: str, meanwhile: str) -> None:
        self.mistakes.setdefault(
            queue.name, Mistake(f"GpuQueue {queue.name}: {problem}", meanwhile)
        )

    def _parent_of(self, queue: GpuQueue) -> str:
        parent = self.by_name.get(queue.parent)
        if queue.parent and parent is None:
            fix = "create that GpuQueue, or correct the name"
            self._note(
                queue, f"its parent {quoted(queue.parent)} does not exist; {fix}", _AT_THE_TOP
            )
        elif parent is not None and parent is not queue and parent.namespaces:
            fix = "move them to a child of their own"
            self._note(queue, f"its parent {parent.name} has namespaces; {fix}", _AT_THE_TOP)
        else:
            return queue.parent
        return ""

    def _break_cycles(self) -> None:
        seen: set[str] = set()
        for name in self.by_name:
            path: dict[str, None] = {}
            while name and name not in seen:
                seen.add(name)
                path[name] = None
                name = self._parents[name]
            ring = list(path)[list(path).index(name) :] if name in path else []
            for each in ring:
                problem = f"its parents form a cycle ({listed(ring, 6)}); remove `parent` from one"
                self._note(self.by_name[each], problem, _AT_THE_TOP)
                self._parents[each] = ""

    def _lineage(self, name: str) -> tuple[GpuQueue, ...]:
        lineage = [self.by_name[name]]
        while parent := self._parents[lineage[-1].name]:
            if len(lineage) == MAX_DEPTH:
                problem = f"it is more than {MAX_DEPTH} levels deep; give it a higher parent"
                self._note(lineage[0], problem, _AT_THE_TOP)
                return (lineage[0],)
            lineage.append(self.by_name[parent])
        return tuple(lineage)

    def _claim_namespaces(self, queue: GpuQueue) -> None:
        for namespace in queue.namespaces:
            if (first := self.by_namespace.setdefault(namespace, queue)) is not queue:
                self.mistakes[queue.name] = Mistake(
                    f"the namespace {namespace} is in the GpuQueues {first.name} and {queue.name}; "
                    "remove it from one of them",
                    "it counts for the first",
                )

    def _check_children(self, queue: GpuQueue) -> None:
        if not queue.namespaces and not self.children.get(queue.name):
            fix = "list some, as in [research, research-dev], or make it another queue's parent"
            self._note(queue, f"spec.namespaces is empty; {fix}", "it does nothing")
        for position, amount in self._of_children(queue).items():
            quota = queue.quotas[position]
            most = quota.guaranteed if queue.states_guarantee else quota.limit
            if most is not None and amount > most:
                kind = f"{quota.model} cards" if quota.model else "cards"
                bound = "guarantee" if queue.states_guarantee else "limit"
                self._note(
                    queue,
                    f"its children are guaranteed {cards(amount):,} {kind}, more than its own "
                    f"{bound} of {cards(most):,}; raise that, or lower theirs",
                    "its children keep their guarantees, as far as its limit allows",
                )
