"""Waking refused pods.

kube-scheduler cannot see a hold lapse or a card recover, and it may retry a pod just before our
watch shows the room. Left alone, such a pod would wait for its five-minute sweep.
"""

import asyncio
import logging
from dataclasses import dataclass

from msgspec import structs

from gpuctl.core.allocator.placement import place
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.request import Request
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.kube.requeue import touch
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_constraints
from gpuctl.server.view import ClusterView

log = logging.getLogger(__name__)

_TOUCHES_PER_ROUND = 64
_NODES_PER_ROUND = 100
_PODS_PER_BREATH = 500


@dataclass(slots=True)
class _Refused:
    request: Request
    gains_seen: int


class Retries:
    """A pod is touched only if it now fits, and at most once for each gain after its refusal."""

    def __init__(self, client: Client, view: ClusterView) -> None:
        self._client, self._view = client, view
        self._refused: dict[str, _Refused] = {}
        self._gains = 0
        self._gained: dict[str, int] = {}  # node to its latest gain, oldest first
        view.gain_listeners.append(self.gain)

    def gain(self, node: str) -> None:
        self._gains += 1
        if self._refused:
            self._gained.pop(node, None)
            self._gained[node] = self._gains

    def refused(self, pod: Pod, request: Request) -> None:
        offline = structs.replace(request, constraints=read_constraints(pod))
        self._refused[pod.uid] = _Refused(offline, self._gains)

    async def wake(self) -> int:
        """One round. Returns how many pods it touched."""
        gained = dict(list(self._gained.items())[:_NODES_PER_ROUND])
        if not gained:
            return 0
        due = await self._due(gained)
        if not due:  # else look again, in case those that were woken leave the room unused
            for node, gain in gained.items():
                if self._gained.get(node) == gain:
                    del self._gained[node]
        return sum(await asyncio.gather(*map(self._wake, due)))

    async def _due(self, gained: dict[str, int]) -> list[_Refused]:
        view, latest = self._view, max(gained.values())
        trial = view.ledger.fork(gained)
        unfit: set[object] = set()
        due: list[_Refused] = []
        queue = sorted(self._refused.values(), key=lambda each: -each.request.priority)
        for number, refused in enumerate(queue):
            if number % _PODS_PER_BREATH == 0:
                await asyncio.sleep(0)
            request = refused.request
            entry = view.unplaced.get(request.uid)
            nomination = view.nominations.get(request.uid)
            kind = (request.shape, request.constraints)
            if entry is None or entry.pod.spec.node_name:
                self._refused.pop(request.uid, None)
            elif refused.gains_seen >= latest or len(due) >= _TOUCHES_PER_ROUND:
                continue
            elif nomination is not None:
                if not any(map(view.is_bound, nomination.victims)):
                    due.append(refused)
            elif request.uid not in view.claims and kind not in unfit:
                outcome = place(trial, request, None, view.policies.for_request(request))
                if isinstance(outcome, Placement):
                    trial.book(Booking.of(request, outcome))
                    due.append(refused)
                else:
                    unfit.add(kind)
        return due

    async def _wake(self, refused: _Refused) -> bool:
        uid = refused.request.uid
        if (entry := self._view.unplaced.get(uid)) is None or self._refused.get(uid) is not refused:
            return False
        try:
            with tolerate(404):
                await touch(self._client, entry.pod)
        except ApiError as error:
            log.warning("cannot wake pod=%s error=%s", entry.pod.key, error)
            return False
        refused.gains_seen = self._gains
        return True
