"""GpuQueue: the cards that a team is guaranteed, and how many more it may borrow."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from fractions import Fraction
from typing import Any

from msgspec import Struct, ValidationError, convert

from gpuctl.core.model.request import model_matches
from gpuctl.errors import InputError
from gpuctl.objects.meta import Json, Loose, epoch_s
from gpuctl.text import quoted

KIND = "GpuQueue"
CARD = 1_000_000
"""Amounts are millionths of a card, so that sums are exact."""
MAX_CARDS = 1_000_000
MAX_QUOTAS = 32
MAX_NAMESPACES = 1024
MAX_RUNTIME_S = 366 * 86400
MAX_WEIGHT = 1000
NAMESPACE_PATTERN = "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"
LABEL_KEY_PATTERN = (
    "^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"
)
GUARANTEE, FAIR_SHARE = "Guarantee", "FairShare"
RECLAIM, WARN = "Reclaim", "Warn"
_FIELDS = (
    "namespaces",
    "minRuntimeSeconds",
    "quotas",
    "parent",
    "weight",
    "reclaim",
    "users",
    "idle",
)
_MOST_REMEMBERED = 256  # namespaces and users in one queue's status


class Quota(Struct, frozen=True):
    """One line of a queue. With no model, it covers the cards that no other line does."""

    model: str = ""
    guaranteed: int = 0
    limit: int | None = None


class Users(Struct, frozen=True):
    """The values of a pod label take equal turns in a queue, and each may have a limit."""

    label: str
    limit: int | None = None


class Idle(Struct, frozen=True):
    """What becomes of a queue's pods that have been idle for so long."""

    after_s: int
    reclaims: bool
    """They give way to whoever waits. Otherwise they are only warned."""


class PastUse(Struct, frozen=True):
    """One entry of a queue's `status.history`."""

    below: tuple[str, ...]
    """Blank for the queue itself; else ``/NAMESPACE``, ``@USER``, or both."""
    mean: float
    amount: int
    at_s: float
    """When `mean` was the decayed mean. It goes on towards `amount`."""


class GpuQueue(Struct, frozen=True, cache_hash=True):
    """A queue's spec."""

    name: str
    namespaces: tuple[str, ...]
    quotas: tuple[Quota, ...]
    """The last has no model, whether or not it was written."""
    min_runtime_s: int = 0
    created: str = ""
    parent: str = ""
    weight: int = 1
    reclaims_share: bool = False
    users: Users | None = None
    states_guarantee: bool = False
    idle: Idle | None = None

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
        _only(spec, "spec", _FIELDS)
        return GpuQueue(
            name,
            _namespaces(spec.get("namespaces")),
            _quotas(spec.get("quotas")),
            _runtime_s(spec.get("minRuntimeSeconds")),
            raw.metadata.creation_timestamp or "",
            _parent(spec.get("parent")),
            _weight(spec.get("weight")),
            _reclaim(spec.get("reclaim")) == FAIR_SHARE,
            _users(spec.get("users")),
            any("guaranteed" in line for line in spec.get("quotas") or ()),
            _idle(spec.get("idle")),
        )
    except InputError as error:
        raise InputError(f"{KIND} {name}: {error}") from error


class _StoredUse(Struct):
    mean: float
    cards: float
    of: tuple[str, ...] = ()


class _History(Struct):
    time: str
    entries: list[_StoredUse]


def read_history(raw: Loose) -> list[PastUse]:
    """Nothing, if the status has none that can be read."""
    try:
        history = convert(raw.status.get("history"), _History)
    except ValidationError:
        return []
    at_s = epoch_s(history.time)
    return [
        PastUse(each.of, each.mean * CARD, round(each.cards * CARD), at_s)
        for each in history.entries
        if at_s is not None and 0 <= each.mean <= MAX_CARDS and 0 <= each.cards <= MAX_CARDS
    ]


def most_used(past: Sequence[PastUse]) -> list[PastUse]:
    """Those that a status has room for."""
    ordered = sorted(past, key=lambda each: (len(each.below), -each.mean - each.amount, each.below))
    return ordered[:_MOST_REMEMBERED]


def encode_history(past: Sequence[PastUse]) -> Json | None:
    if not past:
        return None
    return {
        "time": datetime.fromtimestamp(past[0].at_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "entries": [
            {
                "of": list(each.below),
                "mean": round(each.mean / CARD, 6),
                "cards": each.amount / CARD,
            }
            for each in past
        ],
    }


def _words(model: str) -> list[str]:
    return re.findall(r"[^\s\-_]+", model.casefold())


def _only(written: Json, place: str, known: Iterable[str]) -> None:
    """A misspelt `limit` must not mean "no limit"."""
    for key in written.keys() - set(known):
        close = difflib.get_close_matches(str(key), known, 1, 0.5)
        fix = f"write {close[0]}" if close else f"use {', '.join(known)}"
        raise InputError(f"{place} has no field {quoted(key)}; {fix}")


def _namespaces(written: Any) -> tuple[str, ...]:
    written = [] if written is None else written
    if not isinstance(written, list) or len(written) > MAX_NAMESPACES:
        fix = f"list 1 to {MAX_NAMESPACES:,} namespaces, as in [research, research-dev]"
        raise InputError(f"spec.namespaces is {quoted(written)}; {fix}")
    for each in written:
        if not isinstance(each, str) or not re.fullmatch(NAMESPACE_PATTERN, each):
            raise InputError(f"spec.namespaces has {quoted(each)}; write one namespace's name")
    return tuple(dict.fromkeys(written))


def _parent(written: Any) -> str:
    if written is not None and not isinstance(written, str):
        raise InputError(f"spec.parent is {quoted(written)}; write the name of one GpuQueue")
    return written or ""


def _weight(written: Any) -> int:
    if isinstance(written, str) and re.fullmatch("[0-9]{1,4}", written):
        written = int(written)
    if written is not None and (type(written) is not int or not 1 <= written <= MAX_WEIGHT):
        fix = f"write a whole number from 1 to {MAX_WEIGHT}"
        raise InputError(f"spec.weight is {quoted(written)}; {fix}")
    return written or 1


def _reclaim(written: Any) -> str:
    if written not in (None, GUARANTEE, FAIR_SHARE):
        raise InputError(f"spec.reclaim is {quoted(written)}; write {GUARANTEE} or {FAIR_SHARE}")
    return written or GUARANTEE


def _users(written: Any) -> Users | None:
    if written is None:
        return None
    if not isinstance(written, dict):
        raise InputError(f"spec.users is {quoted(written)}; write it as {{label: user, limit: 1}}")
    _only(written, "spec.users", ("label", "limit"))
    label = written.get("label")
    if not isinstance(label, str) or not re.fullmatch(LABEL_KEY_PATTERN, label):
        fix = "write the key of one pod label, such as hub.jupyter.org/username"
        raise InputError(f"spec.users.label is {quoted(label)}; {fix}")
    return Users(label, _amount(written.get("limit"), "spec.users.limit"))


def _idle(written: Any) -> Idle | None:
    if written is None:
        return None
    if not isinstance(written, dict):
        fix = "write it as {afterSeconds: 3600, action: Reclaim}"
        raise InputError(f"spec.idle is {quoted(written)}; {fix}")
    _only(written, "spec.idle", ("afterSeconds", "action"))
    after_s, action = written.get("afterSeconds"), written.get("action", WARN)
    if type(after_s) is not int or not 1 <= after_s <= MAX_RUNTIME_S:
        fix = f"write a whole number of seconds from 1 to {MAX_RUNTIME_S}, such as 3600"
        raise InputError(f"spec.idle.afterSeconds is {quoted(after_s)}; {fix}")
    if action not in (RECLAIM, WARN):
        raise InputError(f"spec.idle.action is {quoted(action)}; write {RECLAIM} or {WARN}")
    return Idle(after_s, action == RECLAIM)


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
