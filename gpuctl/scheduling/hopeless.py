"""Remembering where a search found no plan, so that it is not run again until something changes."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, repeat

import numpy as np

from gpuctl.core.ledger.arrays import Bools, Ints, Table

_KINDS_REMEMBERED = 8192  # a byte for each node and kind: 40 MB at 5,000 nodes


@dataclass(slots=True)
class _Memo:
    rows: Bools
    """The nodes where no plan exists, and a last entry for names that have no row."""
    changes_seen: int
    ran_out: bool = False


class Hopeless:
    """For each kind of pod, the nodes that were searched in vain and have not changed since.

    A kind is anything hashable that is equal for pods that any search treats alike.
    """

    def __init__(self) -> None:
        self._memos: OrderedDict[Hashable, _Memo] = OrderedDict()
        self._changes = 0
        self._changed: dict[str, int] = {}  # each node's latest change, oldest first

    def node_changed(self, name: str) -> None:
        self._changes += 1
        if self._memos:
            self._changed.pop(name, None)
            self._changed[name] = self._changes

    def untried(
        self, kind: Hashable, table: Table, names: Iterable[str] | None, *, local: bool
    ) -> list[str]:
        """Of these nodes (default: all), those worth a search.

        `local` says that a node's verdict depends on that node alone, as it does unless a rule
        such as zone spread applies. Otherwise any change anywhere voids the memo.
        """
        memo = self._memos.get(kind)
        if memo is not None and memo.changes_seen < self._changes:
            if memo.ran_out or not local or len(memo.rows) != table.capacity + 1:
                del self._memos[kind]
                memo = None
            else:
                memo.rows[_rows(table, self._changed_since(memo.changes_seen))] = False
                memo.changes_seen = self._changes
        if memo is None:
            return list(table.rows if names is None else names)
        self._memos.move_to_end(kind)
        if names is None:
            rows = (~memo.rows[: len(table.names)]).nonzero()[0].tolist()
            return [name for row in rows if table.rows.get(name := table.names[row]) == row]
        names = list(names)
        return list(compress(names, (~memo.rows[_rows(table, names)]).tobytes()))

    def ran_out(self, kind: Hashable) -> bool:
        """Whether the search that is remembered was cut short, and so proved nothing."""
        return kind in self._memos and self._memos[kind].ran_out

    def remember(self, kind: Hashable, table: Table, names: list[str], *, ran_out: bool) -> None:
        """Note that a search of these nodes, which `untried` has just returned, found no plan."""
        memo = self._memos.get(kind)
        if memo is None:
            memo = self._memos[kind] = _Memo(np.zeros(table.capacity + 1, np.bool_), self._changes)
            if len(self._memos) > _KINDS_REMEMBERED:
                self._memos.popitem(last=False)
        memo.rows[_rows(table, names)] = True
        memo.ran_out |= ran_out
        if len(self._changed) > 2 * table.capacity:  # the names of nodes that are long gone
            self._changed = {n: at for n, at in self._changed.items() if n in table.rows}

    def _changed_since(self, change: int) -> Iterator[str]:
        for name in reversed(self._changed):
            if self._changed[name] <= change:
                return
            yield name


def _rows(table: Table, names: Iterable[str]) -> Ints:
    return np.fromiter(map(table.rows.get, names, repeat(-1)), np.int64)
