"""YAML as kubectl reads it: JSON's types only, and bounded however the aliases nest.

It builds values from PyYAML's events, because PyYAML's own loader has no limits, recurses, and
makes dates and sexagesimal numbers of plain text.
"""

from collections.abc import Iterator
from typing import Any

import yaml

from gpuctl.errors import InputError
from gpuctl.text import printable

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PREFIX = "tag:yaml.org,2002:"
_NO_KEY = object()


class _Open:
    """A mapping or sequence whose end has not been read yet."""

    __slots__ = ("anchor", "key", "size", "value", "written")

    def __init__(self, value: Any, anchor: str | None) -> None:
        self.value, self.anchor, self.size = value, anchor, 1
        self.key: Any = _NO_KEY
        self.written: set[str] = set()  # not the keys that `<<` merged in


def yaml_value(text: bytes, label: str) -> Any:
    """The one document of a file that a person writes; None if it is empty.

    A key that is given twice is refused, since YAML would silently keep the last.
    """
    documents = list(yaml_documents(text, label, unique_keys=True))
    if len(documents) > 1:
        raise InputError(f"{label}, line {documents[1][0]}: a second document begins; keep one")
    return documents[0][1] if documents else None


def yaml_documents(
    text: bytes, label: str, *, unique_keys: bool = False
) -> Iterator[tuple[int, Any]]:
    """Each document that is not empty, with its first line. What is too deep becomes null."""
    try:
        yield from _documents(_Loader(text), label, unique_keys)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        fix = "correct it there, or save the file again if it was cut off"
        if "nesting depth" in str(error.problem):  # libyaml's own limit, of 1,000 levels
            fix = "save it with `-o json`, which has no such limit"
        raise InputError(f"{label}{place}: not valid YAML ({error.problem}); {fix}") from error
    except yaml.YAMLError as error:
        raise InputError(
            f"{label} has control characters, so it is not YAML; save it again as UTF-8 text"
        ) from error


def _documents(loader: Any, label: str, unique_keys: bool) -> Iterator[tuple[int, Any]]:
    stack: list[_Open] = []
    anchors: dict[str, tuple[Any, int]] = {}
    aliased = first_line = 0

    def refuse(problem: str) -> InputError:
        return InputError(f"{label}, line {event.start_mark.line + 1}: {problem}")

    while (event := loader.get_event()) is not None:
        kind, size = type(event), 1
        if kind is yaml.ScalarEvent:
            is_key = bool(stack) and stack[-1].key is _NO_KEY and isinstance(stack[-1].value, dict)
            value, anchor = event.value if is_key else _scalar(loader, event), event.anchor
            size += len(event.value) // 100
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            if len(stack) < MAX_DEPTH:
                first_line = first_line if stack else event.start_mark.line + 1
                stack.append(_Open({} if kind is yaml.MappingStartEvent else [], event.anchor))
                continue
            if not _skip(loader, event):
                raise refuse(f"nested deeper than the limit of {MAX_DEPTH} levels; flatten it")
            value, anchor = None, None
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            done = stack.pop()
            value, anchor, size = done.value, done.anchor, done.size
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise refuse(f"the alias *{event.anchor} has no complete anchor; define it above")
            (value, size), anchor = anchors[event.anchor], None
            aliased += size
            if aliased > MAX_ALIASED_VALUES:
                raise refuse(
                    f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values; use fewer"
                )
        else:
            continue
        if anchor:
            anchors[anchor] = value, size
        if stack:
            stack[-1].size += size
            if problem := _add(stack[-1], value, unique_keys):
                raise refuse(problem)
        elif value is not None:
            yield (event.start_mark.line + 1 if kind is yaml.ScalarEvent else first_line), value


def _skip(loader: Any, event: Any) -> bool:
    """Pass over a collection that lies too deep, as one tenant's object in a dump may.

    False at brackets that hold something. kubectl writes none, and the parser is slow in them.
    """
    depth = 0
    while True:
        if isinstance(event, yaml.CollectionStartEvent):
            if event.flow_style and not isinstance(loader.peek_event(), yaml.CollectionEndEvent):
                return False
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if not depth:
            return True
        event = loader.get_event()


def _add(parent: _Open, value: Any, unique_keys: bool) -> str | None:
    """Put a finished value into its mapping or sequence, or say why it cannot go there."""
    if isinstance(parent.value, list):
        parent.value.append(value)
    elif parent.key is _NO_KEY:
        if not isinstance(value, str):
            return "a key is not a string; if this is a template, render it first"
        if value in ("kind", "items") and value in parent.value:
            return f"{value} appears twice; put a line with --- between objects"
        if unique_keys and value in parent.written:
            return f"{printable(value)} is given twice; keep one"
        if unique_keys:
            parent.written.add(value)
        parent.key = value
    else:
        merged = value if isinstance(value, list) else [value]
        if parent.key == "<<" and all(isinstance(each, dict) for each in merged):
            for each in merged:
                parent.value.update({k: v for k, v in each.items() if k not in parent.value})
        else:
            parent.value[parent.key] = value
        parent.key = _NO_KEY
    return None


def _scalar(loader: Any, event: Any) -> Any:
    """A scalar's value. Times stay text, and so does any number that JSON cannot hold."""
    text = event.value
    tag = event.tag or loader.resolve(yaml.ScalarNode, text, event.implicit)
    kind = tag.removeprefix(_PREFIX)
    if kind == "null":
        return None
    if kind == "bool":
        return text.lower() in ("true", "yes", "on")
    if kind in ("int", "float") and ":" not in text and len(text) < 19:
        try:
            number = getattr(loader, f"construct_yaml_{kind}")(yaml.ScalarNode(tag, text))
        except (ValueError, IndexError):
            return text
        return number if abs(number) < 2**63 else text
    return text
