"""Showing text that came from a user."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object, limit: int = 60) -> str:
    """A value as an error message shows it: quoted, escaped and of bounded length."""
    shown = repr(value)
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def counted(number: int, noun: str) -> str:
    """``1 card``, ``1,200 cards``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int | None) -> str:
    """``a, b and 7 more``; with no limit, all of them."""
    more = f" and {len(names) - most:,} more" if most and len(names) > most else ""
    return ", ".join(names[:most]) + more
