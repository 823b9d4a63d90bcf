"""The agent's answers to the kubelet's readiness and liveness probes."""

from collections.abc import Iterable
from typing import Any

from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.status.offer import Offer
from gpuctl.kube.workqueue import WorkQueue

_STUCK_S = 600.0  # every call has a timeout, and a few of them in a row are far shorter


def why_not_ready(offer: Offer, cards: Cards, *, registered: bool, published: bool) -> str | None:
    """Ready means that a pod sent here would be served, if a card is free."""
    if offer.hand_off.switching_to:  # or a rollout would wait five minutes for each node
        return None
    if problem := offer.node_problem():
        return problem
    if not registered:
        return "it is not registered with the kubelet"
    if not cards.samples and not cards.resting:
        return "no card answers"
    return None if published else "its GpuNode is not published yet"


def why_not_alive(cards: Cards, queues: Iterable[WorkQueue[Any]], call_s: float) -> str | None:
    """Only what a restart can cure, as the kubelet fails the pods that it admits meanwhile.

    `call_s` is how long a driver call may take.
    """
    for queue in queues:
        if (run_s := queue.longest_run_s()) > max(_STUCK_S, 20 * call_s):
            return f"its {queue.name} work has been stuck for {run_s:.0f} s"
    return cards.fatal_problem()
