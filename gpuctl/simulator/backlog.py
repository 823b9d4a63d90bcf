"""The pods that wait in a replay, and which of them to try when a node gains room."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from gpuctl.core.ledger.arrays import Ints, free_on_host
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.request import Shape, leading
from gpuctl.scheduling.pods import PodState

_OLDEST, _CPU, _BYTES, _CARDS, _COMPUTE, _GPU_PART = range(6)
_NOBODY = np.iinfo(np.int64).max


class Backlog:
    """Pods of one shape fail together, so they stand in a line, and only its first is tried.

    A trace can have as many shapes as pods, so the lines are screened as arrays.
    """

    def __init__(self) -> None:
        self._numbers: dict[Shape, int] = {}
        self._lines: list[deque[tuple[int, PodState]]] = []
        self._vacant: list[int] = []
        self._gpu_parts: dict[Hashable, int] = {}
        self._facts: Ints = np.zeros((_GPU_PART + 1, 0), np.int64)
        self._added = self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[PodState]:
        """Oldest first."""
        return (pod for _, pod in sorted(each for line in self._lines for each in line))

    def add(self, pod: PodState) -> None:
        assert pod.request is not None
        shape = pod.request.shape
        if shape not in self._numbers:
            self._open_line(shape)
        self._lines[self._numbers[shape]].append((self._added, pod))
        self._added, self._count = self._added + 1, self._count + 1

    def retry(self, books: NodeState, start: Callable[[PodState], bool]) -> None:
        """Offer the pods that may fit this node, oldest first. Those that `start` takes leave."""
        if (node := books.node) is None:
            return
        hopeful = (self._facts[_OLDEST] < _NOBODY).nonzero()[0]
        while len(hopeful):
            cpu_milli, memory_bytes, _ = free_on_host(node, books)
            rooms = sorted((books.use(c.uuid).compute_room(c) for c in node.cards), reverse=True)
            nth_roomiest = np.array([0, *rooms, -1])
            facts = self._facts[:, hopeful]
            fits = (facts[_CPU] <= cpu_milli) & (facts[_BYTES] <= memory_bytes)
            fits &= facts[_COMPUTE] <= nth_roomiest.take(facts[_CARDS], mode="clip")
            fits &= facts[_OLDEST] < _NOBODY
            if not len(hopeful := hopeful[fits]):
                return
            number = int(hopeful[self._facts[_OLDEST, hopeful].argmin()])
            if start(self._lines[number][0][1]):
                self._pop(number)
            else:  # the host has room, so it is the cards that refuse
                hopeful = hopeful[self._facts[_GPU_PART, hopeful] != self._facts[_GPU_PART, number]]

    def _open_line(self, shape: Shape) -> None:
        if not self._vacant:
            size, more = len(self._lines), len(self._lines) // 2 + 8
            self._facts = np.pad(self._facts, ((0, 0), (0, more)), constant_values=_NOBODY)
            self._lines += [deque() for _ in range(more)]
            self._vacant += range(size, size + more)
        number = self._numbers[shape] = self._vacant.pop()
        ask = leading(shape.asks) if shape.asks else None
        gpu_part = self._gpu_parts.setdefault((shape.asks, shape.cards), len(self._gpu_parts))
        self._facts[:, number] = (
            *(self._added, shape.host.cpu_milli, shape.host.memory_bytes),
            *((ask.count, ask.compute) if ask else (0, 0)),
            gpu_part,
        )

    def _pop(self, number: int) -> None:
        line = self._lines[number]
        _, pod = line.popleft()
        self._count -= 1
        self._facts[_OLDEST, number] = line[0][0] if line else _NOBODY
        if not line and pod.request is not None:
            self._vacant.append(self._numbers.pop(pod.request.shape))
