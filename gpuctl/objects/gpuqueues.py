"""GpuQueue: the cards that a team is guaranteed, and how many more it may borrow."""

import difflib
import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from msgspec import Struct

from gpuctl.core.model.request import model_matches
from gpuctl.errors import InputError
from gpuctl.objects.meta import Json, Loose
from gpuctl.text import quoted

KIND = "GpuQueue"
CARD = 1_000_000
"""Amounts are millionths of a card, so that sums are exact."""
MAX_CARDS = 1_000_000
MAX_QUOTAS = 32
MAX_NAMESPACES = 1024
MAX_RUNTIME_S = 366 * 86400
NAMESPACE_PATTERN = "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"


class Quota(Struct, frozen=True):
    """One line of a queue. With no model, it covers the cards that no other line does."""

    model: str = ""
    guaranteed: int = 0
    limit: int | None = None


class GpuQueue(Struct, frozen=True, cache_hash=True):
    """A queue's spec."""

    name: str
    namespaces: tuple[str, ...]
    quotas: tuple[Quota, ...]
    """The last has no model, whether or not it was written."""
    min_runtime_s: int = 0
    created: str = ""

    def quota_of(self, model: str) -> int:
        """The position of the line that covers such a card. The most specific name wins."""
        lines = [i for i, q in enumerate(self.quotas[:-1]) if model_matches(q.model, model)]
        return max(lines, key=lambda i: len(_words(self.quotas[i].model)), default=-1) % len(
            self.quotas
        )


def cards(amount: int) -> float:
    """An amount as reports and statuses give it: whole, or to three decimals."""
    rounded = round(amount / CARD, 3)
    return int(rounded) if rounded == int(rounded) else rounded


def parse_gpuqueue(raw: Loose) -> GpuQueue:
    """Raises `InputError` with the queue, the field, the value and the fix."""
    name, spec = raw.metadata.name, raw.spec
    try:
        _only(spec, "spec", ("namespaces", "minRuntimeSeconds", "quotas"))
        return GpuQueue(
            name,
            _namespaces(spec.get("namespaces")),
            _quotas(spec.get("quotas")),
            _runtime_s(spec.get("minRuntimeSeconds")),
            raw.metadata.creation_timestamp or "",
        )
    except InputError as error:
        raise InputError(f"{KIND} {name}: {error}") from error


def claimed_twice(namespace: str, first: str, second: str) -> str:
    return (
        f"the namespace {namespace} is in the GpuQueues {first} and {second}; "
        "remove it from one of them"
    )


def _words(model: str) -> list[str]:
    return re.findall(r"[^\s\-_]+", model.casefold())


def _only(written: Json, place: str, known: Iterable[str]) -> None:
    """A misspelt `limit` must not mean "no limit"."""
    for key in written.keys() - set(known):
        close = difflib.get_close_matches(str(key), known, 1, 0.5)
        fix = f"write {close[0]}" if close else f"use {', '.join(known)}"
        raise InputError(f"{place} has no field {quoted(key)}; {fix}")


def _namespaces(written: Any) -> tuple[str, ...]:
    if not isinstance(written, list) or not 0 < len(written) <= MAX_NAMESPACES:
        fix = f"list 1 to {MAX_NAMESPACES:,} namespaces, as in [research, research-dev]"
        raise InputError(f"spec.namespaces is {quoted(written)}; {fix}")
    for each in written:
        if not isinstance(each, str) or not re.fullmatch(NAMESPACE_PATTERN, each):
            raise InputError(f"spec.namespaces has {quoted(each)}; write one namespace's name")
    return tuple(dict.fromkeys(written))


def _runtime_s(written: Any) -> int:
    if written is not None and (type(written) is not int or not 0 <= written <= MAX_RUNTIME_S):
        fix = f"write a whole number of seconds from 0 to {MAX_RUNTIME_S}, such as 300"
        raise InputError(f"spec.minRuntimeSeconds is {quoted(written)}; {fix}")
    return written or 0


def _quotas(written: Any) -> tuple[Quota, ...]:
    written = [] if written is None else written
    if not isinstance(written, list) or len(written) > MAX_QUOTAS:
        fix = f"list at most {MAX_QUOTAS} entries, as in [{{model: H100, guaranteed: 16}}]"
        raise InputError(f"spec.quotas is {quoted(written)}; {fix}")
    by_words: dict[tuple[str, ...], Quota] = {}
    for number, line in enumerate(written):
        quota = _quota(line, f"spec.quotas[{number}]")
        if by_words.setdefault(tuple(_words(quota.model)), quota) is not quota:
            what = f"the model {quoted(quota.model)}" if quota.model else "no model"
            raise InputError(f"spec.quotas has two entries with {what}; keep one")
    others = by_words.pop((), Quota())
    return (*by_words.values(), others)


def _quota(line: Any, place: str) -> Quota:
    if not isinstance(line, dict):
        raise InputError(f"{place} is {quoted(line)}; write it as {{model: H100, guaranteed: 16}}")
    _only(line, place, ("model", "guaranteed", "limit"))
    model = line.get("model")
    model = str(model) if type(model) is int else model  # YAML reads 4090 as a number
    if model is not None and (not isinstance(model, str) or not _words(model) or "," in model):
        fix = "name one model, such as H100, or leave it out for all other cards"
        raise InputError(f"{place}.model is {quoted(model)}; {fix}")
    guaranteed, limit = (
        _amount(line.get(key), f"{place}.{key}") for key in ("guaranteed", "limit")
    )
    if limit is not None and limit < (guaranteed or 0):
        raise InputError(
            f"{place}.limit is {line['limit']}, below its guarantee of {line['guaranteed']}; "
            "raise the limit or lower `guaranteed`"
        )
    return Quota(model or "", guaranteed or 0, limit)


def _amount(written: Any, place: str) -> int | None:
    if written is None:
        return None
    is_number = type(written) in (int, float) or (
        isinstance(written, str) and re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,18})?", written)
    )
    if not is_number or not float(min(written, 1e18) if type(written) is int else written) >= 0:
        raise InputError(f"{place} is {quoted(written)}; write a number of cards, such as 4 or 0.5")
    if Fraction(written if written != math.inf else MAX_CARDS + 1) > MAX_CARDS:
        raise InputError(f"{place} is {quoted(written)}; write at most {MAX_CARDS:,} cards")
    return round(Fraction(written) * CARD)
