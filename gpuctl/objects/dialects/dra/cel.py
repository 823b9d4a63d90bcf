"""The part of CEL that device selectors use. Anything else raises `Unreadable`, and is not guessed.

That part is also a Python expression once its three logical operators are respelt, so Python's
parser reads it. Nothing is ever executed: the tree is walked here.

https://github.com/kubernetes/dynamic-resource-allocation/blob/v0.34.1/cel/compile.go
"""

import ast
import functools
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from gpuctl.errors import InputError
from gpuctl.objects import quantity

_LONGEST = 10 * 1024  # the API server's limit
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|//.*|&&|\|\||!(?!=)""")
_RESPELT = {"&&": " and ", "||": " or ", "!": " ~"}  # `~` binds as tightly as CEL's `!`
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, within: item in within,
}


class Unreadable(Exception):
    """An expression that cannot be judged here."""


def version(text: str) -> tuple[int, ...]:
    """A semantic version, without what follows its numbers."""
    return tuple(int(part) for part in re.findall("[0-9]{1,9}", re.split("[-+]", text)[0]))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": quantity.unbounded,
    "semver": version,
    "size": len,
    "lowerAscii": str.lower,
    "upperAscii": str.upper,
    "startsWith": str.startswith,
    "endsWith": str.endswith,
    "contains": str.__contains__,
    "matches": lambda text, pattern: re.search(pattern, text) is not None,
    "compareTo": lambda one, other: (one > other) - (one < other),
    "isGreaterThan": operator.gt,
    "isLessThan": operator.lt,
    "asInteger": int,
    "major": operator.itemgetter(0),
    "minor": operator.itemgetter(1),
    "patch": operator.itemgetter(2),
}


def selects(expression: str, device: Mapping[str, Any]) -> bool:
    """`device` has `driver`, and `attributes` and `capacity` by domain and name."""
    try:
        outcome = _value(_parsed(expression), {"device": device, "true": True, "false": False})
    except KeyError as error:  # kube-scheduler stops at such an error too
        raise Unreadable(f"a device has no {error}") from error
    except (TypeError, ValueError, IndexError, RecursionError, re.error, InputError) as error:
        raise Unreadable(str(error)) from error
    if not isinstance(outcome, bool):
        raise Unreadable("it is not a condition")
    return outcome


@functools.lru_cache(maxsize=1024)
def _parsed(expression: str) -> ast.expr:
    def respelt(token: re.Match[str]) -> str:
        return "" if token[0].startswith("//") else _RESPELT.get(token[0], token[0])

    if len(expression) > _LONGEST:
        raise Unreadable("it is too long")
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in a pattern
            return ast.parse(f"({_TOKEN.sub(respelt, expression)}\n)", mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise Unreadable("gpuctl reads only part of CEL") from error


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() as constant):
            return constant
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.List(elts=items):
            return [_value(each, names) for each in items]
        case ast.Attribute(value=owner, attr=name):
            return _value(owner, names)[name]
        case ast.Subscript(value=owner, slice=key):
            return _value(owner, names)[_value(key, names)]
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            return not _value(operand, names)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, names)
        case ast.BoolOp(op=op, values=operands):
            return _logic(operands, names, decisive=isinstance(op, ast.Or))
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
            return _COMPARISONS[type(op)](_value(left, names), _value(right, names))
        case ast.Call(func=ast.Name(id="has"), args=[ast.Attribute(value=owner, attr=name)]):
            return name in _value(owner, names)
        case ast.Call(func=ast.Attribute(attr="bind"), args=[ast.Name(id=name), bound, body]):
            return _value(body, names | {name: _value(bound, names)})
        case ast.Call(func=ast.Name(id=name), args=arguments) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_value(each, names) for each in arguments))
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=rest) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_value(each, names) for each in (owner, *rest)))
    raise Unreadable("gpuctl reads only part of CEL")


def _logic(operands: list[ast.expr], names: dict[str, Any], *, decisive: bool) -> bool:
    """An operand that decides the outcome outweighs a missing field in another, in any order."""
    missing = None
    for operand in operands:
        try:
            value: object = _value(operand, names)
            if value is decisive:
                return decisive
        except KeyError as error:
            missing = error
    if missing:
        raise missing
    return not decisive
