"""Sets of booked pods, kept by node, and their counts in each topology domain."""

from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np

from gpuctl.core.ledger.arrays import Bools, Ints
from gpuctl.scheduling.rules.nodes import Nodes

K = TypeVar("K", bound=Hashable)
_FEW_NODES = 24  # up to here, counting afresh is about as quick as keeping an array


class Domains:
    """A grouping of rows by one label. Domain 0 takes the rows whose pods do not count."""

    __slots__ = ("epoch", "numbers", "size", "used")

    def __init__(self, nodes: Nodes, key: str, counted: Bools | None = None) -> None:
        column = nodes.label(key)
        self.epoch, self.size = nodes.epoch, len(column.values)
        self.numbers: Ints = column.numbers.copy() if counted is None else column.numbers * counted
        used = np.bincount(self.numbers, minlength=1).nonzero()[0]
        self.used: Ints = used[used > 0]
        """The domains that have a row."""

    @staticmethod
    def of(nodes: Nodes, key: str) -> "Domains":
        return nodes.memo((Domains, key), lambda: Domains(nodes, key))


class Tally:
    """Some of the booked pods."""

    __slots__ = ("_counts", "_nodes", "by_node")

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.by_node: dict[str, list[str]] = {}
        """Their UIDs."""
        self._counts: dict[Domains, Ints] = {}

    def change(self, uid: str, node: str, step: int) -> None:
        """A pod came (1) or went (-1)."""
        if step > 0:
            self.by_node.setdefault(node, []).append(uid)
        else:
            self.by_node[node].remove(uid)
            if not self.by_node[node]:
                del self.by_node[node]
        if self._counts:
            table = self._nodes.table
            row = table.rows.get(node)
            for domains, counts in list(self._counts.items()):
                if domains.epoch != table.last_node_change:
                    del self._counts[domains]
                elif row is not None and (number := domains.numbers.item(row)):
                    counts[number] += step

    def counts(self, domains: Domains) -> Ints:
        """How many are in each domain; none in domain 0. Do not change the array."""
        counts = self._counts.get(domains)
        if counts is None:
            counts, row_of = np.zeros(domains.size, np.int64), self._nodes.table.rows
            for node, uids in self.by_node.items():
                if (row := row_of.get(node)) is not None:
                    counts[domains.numbers.item(row)] += len(uids)
            counts[0] = 0
            if len(self.by_node) > _FEW_NODES:
                if len(self._counts) >= 4:  # a selector is seldom used with more groupings
                    del self._counts[next(iter(self._counts))]
                self._counts[domains] = counts
        return counts

    def beside(self, key: str) -> Bools:
        """The rows that share their value of a label with the node of one of the pods."""
        domains = Domains.of(self._nodes, key)
        rows: Bools = (self.counts(domains) > 0).take(domains.numbers)
        return rows

    def one_beside(self, key: str, row: int) -> str:
        """The name of a pod that puts the row among those `beside`."""
        table, numbers = self._nodes.table, self._nodes.label(key).numbers
        name = table.names[row]
        for node in [name] if name in self.by_node else self.by_node:
            if (other := table.rows.get(node)) is not None and numbers[other] == numbers[row]:
                return table.books[other].bookings[self.by_node[node][0]].key
        return ""


class Holders(Generic[K]):
    """For each key, such as a port, the booked pods that hold it."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.tallies: dict[K, Tally] = {}
        """None of them is empty."""

    def change(self, key: K, uid: str, node: str, step: int) -> bool:
        """Returns whether that was the key's first holder to come, or its last to go."""
        tally = self.tallies.get(key)
        first = tally is None
        if tally is None:
            tally = self.tallies[key] = Tally(self._nodes)
        tally.change(uid, node, step)
        if not tally.by_node:
            del self.tallies[key]
        return first or not tally.by_node
