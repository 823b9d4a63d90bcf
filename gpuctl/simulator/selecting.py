"""The nodes that a flag names, by name or by a label selector as `kubectl -l` takes it."""

import difflib
import re

from gpuctl.core.model.constraints import Requirement
from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.objects.selectors import Selector
from gpuctl.text import listed, quoted

_KEY = r"(?P<key>[\w./-]+)"
_EQUALITY = re.compile(rf"{_KEY}\s*(?P<operator>==?|!=)\s*(?P<values>[\w.-]*)")
_SET = re.compile(rf"{_KEY}\s+(?P<operator>in|notin)\s*\((?P<values>[\w.,\s-]+)\)")
_PRESENCE = re.compile(rf"(?P<operator>!?)\s*{_KEY}")
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn"}
_MOST_NAMED = 8


def select(nodes: list[Node], written: str, flag: str) -> list[Node]:
    """At least one node. Raises `InputError`, with what the input does have, if there is none."""
    if named := [node for node in nodes if node.name == written]:
        return named
    what = f"{flag} {quoted(written)}"
    parts = re.findall(r"(?:[^,(]|\([^()]*\)?)+", written)
    selector = Selector(tuple(_requirement(part.strip(), what) for part in parts or [""]))
    if found := [node for node in nodes if selector.matches(node.labels)]:
        return found
    if re.fullmatch(_KEY, written):
        known = listed(sorted(node.name for node in nodes), _MOST_NAMED) or "none"
        raise InputError(f"{what}: the input has no such node; it has {known}")
    hints = (label_hint(nodes, each.key) for each in selector.requirements)
    raise InputError(f"{what} selects no node; {'; '.join(hints)}")


def _requirement(text: str, what: str) -> Requirement:
    if found := _EQUALITY.fullmatch(text) or _SET.fullmatch(text):
        values = tuple(value.strip() for value in found["values"].split(","))
        return Requirement(found["key"], _OPERATORS[found["operator"]], values)
    if found := _PRESENCE.fullmatch(text):
        return Requirement(found["key"], "DoesNotExist" if found["operator"] else "Exists")
    raise InputError(
        f"{what}: the input has no such node, and it is not a label selector; write one such as "
        "topology.kubernetes.io/zone=us-east-1a"
    )


def label_hint(nodes: list[Node], key: str) -> str:
    if values := sorted({node.labels[key] for node in nodes if key in node.labels}):
        return f"the values of {key} are {listed(values, _MOST_NAMED)}"
    keys = sorted({each for node in nodes for each in node.labels})
    near = [each for each in keys if each.endswith(key)] or difflib.get_close_matches(key, keys, 1)
    return f"none has the label {key}" + (f" (did you mean {near[0]}?)" if near else "")
