"""A trace's pods come and go, so a fleet need only hold those that run together."""

from gpuctl.inputs.model import Snapshot


def events(snapshot: Snapshot) -> list[tuple[int, bool, str]]:
    """Each pod's start and end: the time, whether it starts, and its UID. Ends come first."""
    found = []
    for uid, outcome in snapshot.outcomes.items():
        pod = snapshot.state.pods.get(uid)
        if outcome.created_s is not None and pod and pod.request:
            found.append((outcome.created_s, True, uid))
            if outcome.lifetime_s is not None:
                found.append((outcome.created_s + max(outcome.lifetime_s, 1), False, uid))
    return sorted(found)


def outside_the_peak(snapshot: Snapshot) -> set[str]:
    """The UIDs of the pods that do not run when the most GPU is asked for."""
    timeline, load, highest, last = events(snapshot), 0, -1, 0
    for number, (_, starts, uid) in enumerate(timeline, 1):
        request = snapshot.state.pods[uid].request
        assert request is not None
        size = 1 + sum(ask.count * ask.memory_on(2**17) for ask in request.shape.asks)
        load += size if starts else -size
        if load > highest:
            highest, last = load, number
    running = {uid for _, starts, uid in timeline[:last] if starts}
    running -= {uid for _, starts, uid in timeline[:last] if not starts}
    return {uid for *_, uid in timeline} - running
