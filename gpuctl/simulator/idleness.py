"""Idle pods in a replay: when each is reported idle, and what giving way costs its owner.

A pod that is evicted while it is idle loses nothing. It is made again when its use resumes, and
ends when it would have.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.errors import InputError
from gpuctl.inputs.activity import Spell
from gpuctl.objects.meta import Json
from gpuctl.scheduling.pods import PodState
from gpuctl.simulator.timeline import GRACE_S, Timeline

_REPORTED_S = 60  # the agent says so after a minute


class Idleness:
    """A pod's use keeps its place in the pod's life, however late the pod first starts."""

    def __init__(
        self, run: Timeline, arrivals: Sequence[PodState], spells: Mapping[str, Sequence[Spell]]
    ) -> None:
        self._run, self._spells = run, dict[str, list[Spell]]()
        for pod in arrivals:
            if (own := spells.get(pod.name, spells.get(pod.key))) is not None:
                self._spells[pod.uid] = list(own)
        if not self._spells:
            raise InputError(
                f"--activity names no pod of the trace: it has {next(iter(spells))}, and the trace "
                f"has {arrivals[0].name}; give both the same names"
            )
        self._ends_s: dict[str, float] = {}
        self._idle_until_s: dict[str, int] = {}
        self._back_s: dict[str, int] = {}  # by UID, when its use resumed
        self._waits_s: list[float] = []
        self._booked_s = self._freed_s = 0.0
        self._cards: dict[str, float] = {}
        self._evictions = 0
        run.state.start_listeners.append(self._started)
        run.rests_until_s = self._gives_way

    def _started(self, pod: PodState) -> None:
        run, uid = self._run, pod.uid
        if uid not in self._spells or pod.held is None:
            return
        outcome = run.outcomes[uid]
        if uid not in self._ends_s:
            late_s = run.now_s - (outcome.created_s or 0)
            self._spells[uid] = [(a + late_s, b + late_s) for a, b in self._spells[uid]]
            self._cards[uid] = sum(grant.compute for grant in pod.held.grants) / FULL_COMPUTE
            last_s = max((until_s for _, until_s in self._spells[uid]), default=run.now_s)
            lifetime_s = outcome.lifetime_s
            self._ends_s[uid] = math.inf if lifetime_s is None else run.now_s + lifetime_s
            for_s = last_s - run.now_s if lifetime_s is None else lifetime_s
            self._booked_s += self._cards[uid] * for_s
        if (back_s := self._back_s.pop(uid, None)) is not None:
            self._waits_s.append(run.now_s - back_s)
            if self._ends_s[uid] < math.inf:
                outcome.lifetime_s = max(int(self._ends_s[uid]) - run.now_s, 0)
        for from_s, until_s in self._spells[uid]:
            if (since_s := max(from_s, run.now_s)) + _REPORTED_S < until_s:
                report = partial(self._report, pod, pod.first_seen)
                run.at(since_s + _REPORTED_S, partial(report, since_s, until_s))
                run.at(until_s, partial(report, None, until_s))

    def _report(self, pod: PodState, arrival: int, since_s: int | None, until_s: int) -> None:
        state = self._run.state
        if pod.first_seen != arrival:
            return
        if since_s is not None and state.pods.get(pod.uid) is pod and pod.runs:
            self._idle_until_s[pod.uid] = until_s
            state.set_idle(pod.uid, since_s)
        else:
            self._idle_until_s.pop(pod.uid, None)
            state.set_idle(pod.uid, None)

    def _gives_way(self, pod: PodState) -> float | None:
        if (until_s := self._idle_until_s.pop(pod.uid, None)) is None:
            return None
        gone_s, ends_s = self._run.now_s + GRACE_S, self._ends_s[pod.uid]
        self._run.state.set_idle(pod.uid, None)
        self._evictions += 1
        self._freed_s += self._cards[pod.uid] * max(min(until_s, ends_s) - gone_s, 0)
        if until_s >= ends_s:
            return math.inf
        self._back_s[pod.uid] = until_s
        return until_s

    def figures(self) -> Json:
        """The report's `replay.idle`. A pod that never got a card again waited to the end."""
        now_s = self._run.now_s
        waits_s = [*self._waits_s, *(max(now_s - at_s, 0) for at_s in self._back_s.values())]
        return {
            "pods": len(self._spells),
            "bookedGpuHours": round(self._booked_s / 3600, 2),
            "freedGpuHours": round(self._freed_s / 3600, 2),
            "evictions": self._evictions,
            "restarts": len(waits_s),
            "meanWaitSeconds": round(sum(waits_s) / max(len(waits_s), 1), 1),
            "maxWaitSeconds": int(max(waits_s, default=0)),
        }
