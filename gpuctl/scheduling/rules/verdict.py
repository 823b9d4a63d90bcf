"""What the rules say of one pod."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct

from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code, Refusal


class Unknown(Struct, frozen=True):
    """A rule that the input cannot settle, and the command whose output would."""

    rule: str
    command: str
    """Blank for a field, or another scheduler's term, that gpuctl does not follow."""


class Verdict(Struct, frozen=True):
    """The outcome of the rules that could be judged, and a list of the others."""

    excluded: Exclusions | None = None
    """The nodes that are closed to the pod. It holds until the ledger next changes."""
    refusal: Refusal | None = None
    """A reason that holds on every node, and that no eviction lifts."""
    unknown: tuple[Unknown, ...] = ()


UNTOUCHED = Verdict()


class Findings:
    """Collects what each rule finds, to make a `Verdict`."""

    def __init__(self) -> None:
        self._barred: list[tuple[Code, Bools, str | Callable[[int], str]]] = []
        self._refusal: Refusal | None = None
        self._unknown: dict[Unknown, None] = {}

    def bar(self, code: Code, rows: Bools, why: str | Callable[[int], str]) -> None:
        """Close some rows. A function words the reason for one row, if that is ever wanted."""
        if np.count_nonzero(rows):
            self._barred.append((code, rows, why))

    def refuse(self, code: Code, why: str) -> None:
        self._refusal = self._refusal or Refusal(code=code, subject=why)

    def doubt(self, unknown: Unknown) -> None:
        self._unknown[unknown] = None

    def verdict(self) -> Verdict:
        by_code: dict[Code, Bools] = {}
        for code, rows, _ in self._barred:
            by_code[code] = by_code[code] | rows if code in by_code else rows
        excluded = Exclusions(by_code, self._subject) if by_code else None
        return Verdict(excluded, self._refusal, tuple(self._unknown))

    def _subject(self, code: Code, row: int) -> str:
        for each, rows, why in self._barred:
            if each is code and rows[row]:
                return why if isinstance(why, str) else why(row)
        return ""
