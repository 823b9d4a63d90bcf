"""Emptying a node: the one loop that `repack`, `consolidate` and `plan` share."""

from collections import deque
from collections.abc import Callable, Iterable

from gpuctl.scheduling.state import ClusterState


def empty_node(state: ClusterState, uids: Iterable[str], move: Callable[[str], bool]) -> str | None:
    """Have `move` take each of a node's pods elsewhere. Returns the UID of one that cannot go.

    The moves made until then are not undone, so call it inside a trial of the ledger.
    """
    waiting, failures = deque(uids), 0
    while waiting:
        uid = waiting.popleft()
        if move(uid):
            failures = 0
            continue
        waiting.append(uid)
        failures += 1
        # Only a rule about other pods can be lifted by moving those first.
        if failures >= len(waiting) or state.rules.signature(uid) is None:
            return uid
    return None
