"""What each agent kill of a fault run costs, by the order of the API server's writes."""

import math

from tests.testbed import auditor

HEADER = ("Bound at the kill", "Bound at the first failure", "Failed", "Of those, bound later")


def rows(run):
    """A row of `HEADER` for each kill. It counts until the next fault that strikes its node."""
    history = [each for each in run.witness.history() if each.raw["kind"] == "Pod"]
    for killed_s, fault, number in run.strikes:
        if fault == "kill_agent":
            later = (at_s for at_s, _, other in run.strikes if other == number and at_s > killed_s)
            there = [c for c in history if c.raw["spec"].get("nodeName") == f"node-{number}"]
            yield _row(there, killed_s, min(later, default=math.inf))


def _row(changes, killed_s, until_s):
    live, bound, failed = set(), {}, {}  # by UID, the first such change
    for change in changes:
        uid = change.raw["metadata"]["uid"]
        bound.setdefault(uid, change)
        if change.raw["status"].get("reason") == "UnexpectedAdmissionError":
            failed.setdefault(uid, change)
        if change.at_s <= killed_s and auditor.is_live(change.raw) and not change.is_gone:
            live.add(uid)
        elif change.at_s <= killed_s:
            live.discard(uid)
    failed = {uid: each for uid, each in failed.items() if killed_s < each.at_s <= until_s}
    first = min((each.version for each in failed.values()), default=0)
    since = sum(killed_s < each.at_s and each.version < first for each in bound.values())
    late = sum(bound[uid].version > first for uid in failed)
    return len(live), len(live) + since, len(failed), late
