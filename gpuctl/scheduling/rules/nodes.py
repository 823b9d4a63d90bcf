"""Nodes' labels and taints as arrays over the ledger's rows, so that no rule walks the nodes."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from gpuctl.core.ledger.arrays import Bools, Ints, Table
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.constraints import (
    BARRING_EFFECTS,
    NODE_NAME_FIELD,
    Constraints,
    Requirement,
)
from gpuctl.core.model.inventory import Node, Taint

T = TypeVar("T")
Terms = tuple[tuple[Requirement, ...], ...]
_MEMO_ENTRIES = 2048


class Column(Generic[T]):
    """One property of every node. Each distinct value has a number; 0 is for rows with none."""

    def __init__(self, table: Table, read: Callable[[Node], T | None]) -> None:
        self._read = read
        self._version = 0
        self.numbers: Ints = np.zeros(table.capacity, np.int64)
        self.absent: Bools = self.numbers == 0
        self._by_value: dict[T, int] = {}
        self.values: list[T | None] = [None]

    def catch_up(self, table: Table) -> None:
        """Read again the nodes that have changed."""
        if self._version >= table.last_node_change:
            return
        if len(self.values) > 2 * table.capacity + 64:  # mostly the values of nodes long gone
            self._version, self._by_value, self.values = 0, {}, [None]
        for row in (table.node_stamps > self._version).nonzero()[0].tolist():
            node = table.books[row].node
            value = self._read(node) if node else None
            if value is not None and value not in self._by_value:
                self._by_value[value] = len(self.values)
                self.values.append(value)
            self.numbers[row] = 0 if value is None else self._by_value[value]
        self._version, self.absent = table.version, self.numbers == 0

    def among(self, values: Iterable[T]) -> Bools:
        """The rows that have one of these values."""
        chosen = np.zeros(len(self.values), np.bool_)
        chosen[[self._by_value[each] for each in values if each in self._by_value]] = True
        return chosen.take(self.numbers)

    def where(self, test: Callable[[T | None], bool]) -> Bools:
        """The rows whose value passes a test, which is called once for each distinct value."""
        return np.array([test(each) for each in self.values], np.bool_).take(self.numbers)


class Nodes:
    """Answers "which rows?". Call `catch_up` first, and change no array that it returns."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.table = ledger.table()
        self.epoch = -1
        """Whatever is derived from nodes and rows holds while this stays the same."""
        self._memo: dict[Hashable, Any] = {}

    def catch_up(self) -> None:
        self.table = self._ledger.table()
        if self.epoch != self.table.last_node_change or len(self._memo) > _MEMO_ENTRIES:
            self.epoch = self.table.last_node_change
            self._memo.clear()

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """A value that is kept until a node changes."""
        value: T | None = self._memo.get(key)
        if value is None:
            value = self._memo[key] = make()
        return value

    def label(self, key: str) -> Column[str]:
        column: Column[str] | None = self._memo.get(key)
        if column is None:
            column = self._memo[key] = self._column(
                ("label", key), lambda n: n.name if key == NODE_NAME_FIELD else n.labels.get(key)
            )
        return column

    def _column(self, key: Hashable, read: Callable[[Node], T | None]) -> Column[T]:
        column = self.table.derived((Column, key), lambda: Column(self.table, read))
        column.catch_up(self.table)
        return column

    def filled(self, value: bool) -> Bools:
        """A new array with one value for all rows."""
        return np.full(self.table.capacity, value, np.bool_)

    def named(self, names: Iterable[str]) -> Bools:
        rows, row_of = self.filled(False), self.table.rows
        rows[[row_of[name] for name in names if name in row_of]] = True
        return rows

    def meeting_all(self, requirements: Iterable[Requirement]) -> Bools:
        rows = self.filled(True)
        for each in requirements:
            column = self.label(each.key)
            match each.operator:
                case "In":
                    rows &= column.among(each.values)
                case "NotIn":
                    rows &= ~column.among(each.values)
                case _:
                    rows &= column.where(each.accepts)
        return rows

    def meeting_any(self, terms: Terms) -> Bools:
        """As in Kubernetes, an empty term matches no node."""
        rows = self.filled(False)
        for term in filter(None, terms):
            rows |= self.meeting_all(term)
        return rows

    def selected(self, constraints: Constraints) -> Bools:
        """The rows that meet a pod's node selector and required node affinity."""
        rows = self.meeting_all(Requirement(k, "In", (v,)) for k, v in constraints.selector)
        if constraints.affinity is not None:
            rows &= self.meeting_any(constraints.affinity)
        return rows

    def lacking(self, feature: str) -> Bools:
        """The rows that do not declare it. Where none declares anything, nothing is checked."""
        column = self._column("features", lambda node: node.features or None)
        if column.absent.all():
            return self.filled(False)
        return column.where(lambda declared: feature not in (declared or ()))

    def tolerated(self, constraints: Constraints) -> Bools:
        """The rows with no taint that keeps the pod off."""

        def passes(taints: tuple[Taint, ...] | None) -> bool:
            barring = (each for each in taints or () if each.effect in BARRING_EFFECTS)
            return all(map(constraints.tolerates, barring))

        return self._column("taints", lambda node: node.taints).where(passes)
