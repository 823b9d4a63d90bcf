"""A cluster at one moment: the scheduler's state, and what a report says beside it."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from msgspec import structs

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import GPUCTL
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Request
from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.installation import TRANSLATE_LABEL, SchedulerProblem
from gpuctl.objects.ties import Tie
from gpuctl.scheduling.pods import INVALID_REQUEST, PodState, Problem
from gpuctl.scheduling.rules import Unknown
from gpuctl.scheduling.state import ClusterState
from gpuctl.text import listed

BOUND, PLACED, PENDING, INVALID = "bound", "placed", "pending", "invalid"
_NO_CARDS = {code.label for code in (Code.NO_GPU, Code.NODE_SELECTOR, Code.NO_FREE_CARD)}
_BUDGETS = Unknown("disruption budget", "kubectl get pdb -A -o json")


@dataclass(slots=True)
class Outcome:
    """What became of one pod in a run, and what was guessed about it."""

    refusal: Problem | None = None
    """Why it waits, although it could be placed in principle."""
    unknown: tuple[Unknown, ...] = ()
    inferred: bool = False
    """Nothing recorded which of its node's cards it has."""
    moved_from: str | None = None
    despite: Tie | None = None
    """What spoke against the eviction that a what-if made."""
    victims: tuple[str, ...] = ()
    """The pods that would be evicted to make room for it."""
    created_s: int | None = None
    lifetime_s: int | None = None
    max_wait_s: int | None = None
    """The last three come from a trace."""
    waited_s: int | None = None
    last_booking: Booking | None = None
    """In a replay, what it held before it ended."""


_NOTHING = Outcome()


@dataclass
class Origin:
    """What the input says of itself, for the head of a page."""

    cluster: str = ""
    newest_day: str = ""
    """When its newest pod or node was created, as YYYY-MM-DD."""


@dataclass
class Snapshot:
    """Waiting pods are in `state.pods` in the order in which they are to be placed."""

    state: ClusterState = field(default_factory=ClusterState)
    outcomes: defaultdict[str, Outcome] = field(default_factory=lambda: defaultdict(Outcome))
    """By pod UID. Read one with `outcome`, which makes no entry."""
    unseen_nodes: set[str] = field(default_factory=set)
    """Known only from their pods' records. They take no new pods."""
    gpupods: dict[str, GpuPod] = field(default_factory=dict)
    """By pod UID."""
    warnings: list[str] = field(default_factory=list)
    untranslated: dict[str, list[str]] = field(default_factory=dict)
    """By the name of a system whose requests the webhook does not rewrite, waiting pods' UIDs."""
    kept_nodes: dict[str, str] = field(default_factory=dict)
    """Those that are marked not to be emptied, each with its mark."""
    budgets_listed: bool = False
    """Whether a pod with no disruption budget in the input is known to have none."""
    installed: bool = False
    """Whether gpuctl's agent really serves some node."""
    translates: dict[str, bool] = field(default_factory=dict)
    """By namespace, where that is known: whether the webhook rewrites its new pods."""
    origin: Origin = field(default_factory=Origin)
    only_namespace: str | None = None
    scheduler_problem: SchedulerProblem | None = None
    """The last two come from a live cluster; see `Listing`."""

    @property
    def ledger(self) -> Ledger:
        return self.state.ledger

    def outcome(self, pod: PodState) -> Outcome:
        return self.outcomes.get(pod.uid, _NOTHING)

    def booking_of(self, pod: PodState) -> Booking | None:
        return pod.booking or self.outcome(pod).last_booking

    def state_of(self, pod: PodState) -> str:
        """The pod's `state` in a report."""
        if pod.problem is not None and pod.problem.code == INVALID_REQUEST:
            return INVALID
        return BOUND if pod.bound else PLACED if self.booking_of(pod) else PENDING

    def problem_of(self, pod: PodState) -> Problem | None:
        """The pod's `code` and `reason` in a report."""
        return pod.problem or self.outcome(pod).refusal

    def unbind(self, pod: PodState, reason: str) -> None:
        """Make a pod wait again, as its replacement would."""
        outcome = self.outcomes[pod.uid]
        outcome.moved_from = pod.bound.node if pod.bound else outcome.moved_from
        outcome.refusal, outcome.inferred = Problem("evicted", reason), False
        self.state.set_binding(pod.uid, None)

    def doubts_about_evicting(self, uids: Iterable[str]) -> tuple[Unknown, ...]:
        """A real cluster may have budgets that were left out of its dump."""
        real = (self.state.pods[uid].key != uid for uid in uids)
        return (_BUDGETS,) if not self.budgets_listed and any(real) else ()

    def keep_untranslated(self) -> dict[str, Request]:
        """Close gpuctl's nodes to real pods that ask another system for their GPUs.

        The webhook rewrites only new pods, so one that exists keeps its request, and a bound one's
        replacement does unless its namespace is translated. Returns the requests as they would be
        translated, by UID.
        """
        translated = {}
        for uid, pod in self.state.pods.items() if self.installed else ():
            request = pod.request
            if request is None or not request.shape.foreign or uid == pod.key:
                continue
            if not (pod.bound and self.translates.get(pod.namespace)):
                translated[uid] = request
                pod.request = structs.replace(
                    request, shape=structs.replace(request.shape, asks=())
                )
        return translated

    def warn_of_mistakes(self, untranslated: Iterable[str]) -> None:
        """Name the pods that wait for the wrong system. The argument is `keep_untranslated`'s."""
        pods = self.state.pods
        if keys := sorted(pods[uid].key for uid in untranslated if self._lacks_cards(uid)):
            self.warnings.append(
                f"{listed(keys, 3)}: gpuctl's nodes do not offer the resource that it asks for; "
                f"label its namespace {TRANSLATE_LABEL}=true, and create it again"
            )
        if any(node.cards and node.system not in (GPUCTL, "") for node in self.ledger.nodes()):
            own = (p for p in self.waiting() if p.request and not p.request.shape.foreign)
            if keys := sorted(pod.key for pod in own if self._lacks_cards(pod.uid)):
                self.warnings.append(
                    f"{listed(keys, 3)}: it asks gpuctl for its GPUs, and other systems serve some "
                    "of the nodes; `simulate --adopt all` shows it as if gpuctl served them"
                )

    def _lacks_cards(self, uid: str) -> bool:
        pod = self.state.pods.get(uid)
        refusal = self.outcome(pod).refusal if pod and pod.waiting and pod.uses_gpu else None
        return refusal is not None and refusal.code in _NO_CARDS

    def fork(self) -> "Snapshot":
        outcomes = defaultdict(Outcome, {uid: copy.copy(o) for uid, o in self.outcomes.items()})
        return replace(
            self, state=self.state.fork(), outcomes=outcomes, warnings=list(self.warnings)
        )

    def candidates(self) -> Candidates | None:
        """The nodes that may take pods, in the form that `place` wants."""
        if not self.unseen_nodes:
            return None
        return Candidates(n.name for n in self.ledger.nodes() if n.name not in self.unseen_nodes)

    def waiting(self) -> list[PodState]:
        pods = self.state.pods.values()
        return [pod for pod in pods if pod.waiting and not self.outcome(pod).last_booking]
