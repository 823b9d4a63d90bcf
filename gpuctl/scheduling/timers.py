"""What is to happen at a later time. There is no clock here: the caller says what time it is."""

import heapq
import itertools
import math
from collections.abc import Callable


class Timers:
    """Actions run in the order of their times, and then of their setting. None can be cancelled."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count()
        self.on_sooner: Callable[[], object] = lambda: None
        """Called when `next_s` has become earlier."""

    @property
    def next_s(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        if time_s < self.next_s:
            self.on_sooner()
        heapq.heappush(self._heap, (time_s, next(self._numbers), action))

    def run_next(self) -> None:
        heapq.heappop(self._heap)[2]()

    def run_until(self, now_s: float) -> None:
        while self._heap and self._heap[0][0] <= now_s:
            self.run_next()
