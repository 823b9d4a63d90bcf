"""Whether each agent is alive, by this process's own clock. No I/O.

The times inside a Lease come from another machine, so only their changing counts.
"""

from collections.abc import Callable, Mapping

_LONGEST_SUSPICION = 10  # grace periods; after that, most agents really are down


class Liveness:
    """Decides from the agents' Leases which GpuNodes are Ready."""

    def __init__(self, grace_s: float, clock: Callable[[], float]) -> None:
        self.suspects_api_server = False
        self.stopped: set[str] = set()
        """Nodes whose agent has said goodbye. Seeing its Lease again takes a node out."""
        self._grace_s, self._clock = grace_s, clock
        self._seen: dict[str, object] = {}
        self._heard_at: dict[str, float] = {}
        self._doubted_at: dict[str, float] = {}
        self._stalled_at: float | None = None

    def see(self, node: str, renewal: object, *, news: bool) -> None:
        """Note a Lease's `renewTime`. Without `news`, a first sight of it may be of any age."""
        if self._seen.get(node, None if news else renewal) != renewal:
            self._heard_at[node] = self._clock()
        self._seen[node] = renewal
        self.stopped.discard(node)

    def forget(self, node: str) -> None:
        """Drop all that is kept for a node that is gone."""
        for table in (self._seen, self._heard_at, self._doubted_at):
            table.pop(node, None)
        self.stopped.discard(node)

    def judge(self, ready: Mapping[str, bool | None], *, connected: bool) -> dict[str, bool]:
        """Given each node's present condition, the ones that must change."""
        now = self._clock()
        self._doubted_at = {node: self._doubted_at.get(node, now) for node in ready}
        silent_s = {n: now - self._heard_at.get(n, self._doubted_at[n]) for n in ready}
        serving = [node for node in ready if ready[node]]
        # Agents renew at different moments, so a stall is noticed before the first grace ends.
        stalled = sum(silent_s[node] > self._grace_s / 2 for node in serving)
        if not connected or (stalled > 1 and stalled * 2 > len(serving)):
            if self._stalled_at is None or not connected:
                self._stalled_at = now
        elif self._stalled_at is not None:
            self._stalled_at = None
            if self.suspects_api_server:  # the rest get a whole grace period to find it again
                self._heard_at |= dict.fromkeys(serving, now)
                silent_s |= dict.fromkeys(serving, 0.0)
        self.suspects_api_server = (
            self._stalled_at is not None
            and now - self._stalled_at < _LONGEST_SUSPICION * self._grace_s
        )

        changes = {}
        for node, condition in ready.items():
            if (stopped := node in self.stopped) or silent_s[node] > self._grace_s:
                if condition is not False and (stopped or not self.suspects_api_server):
                    changes[node] = False
            elif not condition and (
                node in self._heard_at or (condition is None and node in self._seen)
            ):
                changes[node] = True
        return changes
