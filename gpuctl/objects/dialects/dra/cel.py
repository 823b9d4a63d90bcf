"""CEL by cel-python, with what Kubernetes adds for device selectors. It is slow to import.

https://github.com/kubernetes/dynamic-resource-allocation/blob/v0.34.1/cel/compile.go
https://kubernetes.io/docs/reference/using-api/cel/
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import re2  # type: ignore[import-untyped]
from celpy.celparser import CELParseError, CELParser
from celpy.celtypes import BoolType, DoubleType, IntType, ListType, MapType, StringType
from celpy.evaluation import Activation, CELEvalError, Evaluator

from gpuctl.objects import quantity
from gpuctl.objects.dialects.dra.objects import Device, Unreadable
from gpuctl.text import printable, quoted

_LONGEST = 10 * 1024  # the API server's limit
_SPARE_STEPS = 20_000
_LARGEST_VALUE = 100_000
_STRING_OR_COMMENT = re.compile(
    r"'''(?s:.*?)'''|\"\"\"(?s:.*?)\"\"\"|'(?:[^'\\\n]|\\.)*'|\"(?:[^\"\\\n]|\\.)*\"|//.*"
)
_VERSION = re.compile(r"([0-9]{1,18})\.([0-9]{1,18})\.([0-9]{1,18})(?:-([\w.-]+))?(?:\+[\w.-]+)?")
_WRAPPERS = frozenset(
    {"expr", "conditionalor", "conditionaland", "relation"}
    | {"addition", "multiplication", "unary", "member"}
)
_QUIET = re2.Options()
_QUIET.log_errors = False


@dataclass(frozen=True, order=True)
class _Quantity:
    amount: Fraction


@dataclass(frozen=True, order=True)
class _Version:
    numbers: tuple[int, ...]
    is_release: bool
    prerelease: tuple[tuple[bool, int, str], ...]


def _quantity(text: quantity.Quantity) -> _Quantity:
    return _Quantity(quantity.unbounded(str(text)))


def _version(text: str, lenient: bool = False) -> _Version:
    """A semantic version. A `lenient` one may begin with a v, and lack its last numbers."""
    if lenient:
        text = text.removeprefix("v") + ".0" * (2 - text.count("."))
    if (found := _VERSION.fullmatch(text)) is None:
        raise ValueError(f"{quoted(str(text))} is not a semantic version")
    words = found[4].split(".") if found[4] else []
    ranked = ((False, int(word), "") if word.isdecimal() else (True, 0, word) for word in words)
    return _Version(tuple(map(int, found.groups()[:3])), not words, tuple(ranked))


def _parses(parse: Callable[..., object], *arguments: object) -> BoolType:
    try:
        parse(*arguments)
    except ValueError:
        return BoolType(False)
    return BoolType(True)


def _amount(value: _Quantity | int) -> Fraction:
    return value.amount if isinstance(value, _Quantity) else Fraction(int(value))


def _matches(text: str, pattern: str) -> BoolType:
    """CEL's `matches`, by RE2. The library's own prints a bad pattern on standard error."""
    try:
        return BoolType(re2.search(str(pattern), str.__str__(text), _QUIET) is not None)
    except re2.error as error:
        raise ValueError(f"{quoted(str(pattern))} is not an RE2 pattern") from error


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "matches": _matches,
    "lowerAscii": lambda text: StringType(text.lower()),
    "upperAscii": lambda text: StringType(text.upper()),
    "trim": lambda text: StringType(text.strip()),
    "split": lambda text, at: ListType(map(StringType, text.split(at))),
    "replace": lambda text, old, new, most=-1: StringType(text.replace(old, new, most)),
    "substring": lambda text, start, end=None: StringType(text[start:end]),
    "indexOf": lambda text, part, start=0: IntType(text.find(part, start)),
    "includes": lambda one, item: BoolType(item in (one if isinstance(one, list) else [one])),
    "quantity": _quantity,
    "isQuantity": functools.partial(_parses, _quantity),
    "add": lambda one, other: _Quantity(one.amount + _amount(other)),
    "sub": lambda one, other: _Quantity(one.amount - _amount(other)),
    "sign": lambda one: IntType((one.amount > 0) - (one.amount < 0)),
    "isInteger": lambda one: BoolType(one.amount.denominator == 1),
    "asInteger": lambda one: IntType(quantity.whole(str(one.amount))),
    "asApproximateFloat": lambda one: DoubleType(float(one.amount)),
    "semver": _version,
    "isSemver": functools.partial(_parses, _version),
    "major": lambda version: IntType(version.numbers[0]),
    "minor": lambda version: IntType(version.numbers[1]),
    "patch": lambda version: IntType(version.numbers[2]),
    "compareTo": lambda one, other: IntType((one > other) - (one < other)),
    "isGreaterThan": lambda one, other: BoolType(one > other),
    "isLessThan": lambda one, other: BoolType(one < other),
}
_ATTRIBUTE_TYPES: dict[str, Callable[[Any], Any]] = {
    "int": IntType,
    "bool": BoolType,
    "string": StringType,
    "version": _version,
}


class Program:
    """One expression, parsed, to be tried on many devices. Both raise `Unreadable`."""

    def __init__(self, expression: str) -> None:
        if len(expression) > _LONGEST:
            raise Unreadable(f"its selector is longer than {_LONGEST:,} characters")
        # The library's lexer takes exponential time to give up on an open string.
        if re.search("['\"]", _STRING_OR_COMMENT.sub("", expression)):
            raise Unreadable("its selector has a string with no end")
        try:
            self._tree = CELParser().parse(expression)
        except CELParseError as error:
            place = f"line {error.line}, column {error.column}"
            raise Unreadable(f"gpuctl cannot parse its selector, at {place}") from error
        self._size = _unwrap(self._tree)
        self._steps_left = _SPARE_STEPS

    def selects(self, device: Device) -> bool:
        self._steps_left += 2 * self._size
        try:
            activation = Activation(vars={"device": _variable(device)}, functions=_FUNCTIONS)
            outcome = _Evaluator(self._tree, activation, self._spend).evaluate()
        except Unreadable:
            raise
        except Exception as error:  # the library passes on whatever an odd operand causes
            # kube-scheduler stops at an error too, and does not try the next device.
            why = f"its selector fails on the device {device.name}: {_reason(error)}"
            raise Unreadable(why) from error
        if not isinstance(outcome, BoolType):
            raise Unreadable("its selector is not a condition")
        return bool(outcome)

    def _spend(self, value: object) -> None:
        """Count a step. Any tenant can store loops within loops, which would take minutes."""
        self._steps_left -= 1
        is_huge = isinstance(value, str | bytes | list) and len(value) > _LARGEST_VALUE
        if self._steps_left < 0 or is_huge:
            raise Unreadable("its selector takes too long to evaluate")


class _Evaluator(Evaluator):
    """Adds `cel.bind`, and reports each step."""

    def __init__(self, tree: Any, activation: Activation, spend: Callable[[object], None]) -> None:
        super().__init__(tree, activation)
        self._spend = spend

    def sub_evaluator(self, ast: Any) -> "_Evaluator":
        return _Evaluator(ast, self.activation, self._spend)

    def _visit_tree(self, tree: Any) -> Any:
        value = super()._visit_tree(tree)
        self._spend(value)
        return value

    def member_dot_arg(self, tree: Any) -> Any:
        if tree.children[1] != "bind":
            return super().member_dot_arg(tree)
        variable, bound, body = tree.children[2].children
        (name,) = next(variable.find_data("ident")).children
        values: Any = {str(name): self.visit(bound)}
        return self.sub_evaluator(body).set_activation(values).visit(body)


def _unwrap(tree: Any) -> int:
    """Drop the nodes that only pass a value up, which are most. Returns how many are left."""
    for node in tree.iter_subtrees():  # from the leaves up
        for place, child in enumerate(node.children):
            if getattr(child, "data", None) in _WRAPPERS and len(child.children) == 1:
                node.children[place] = child.children[0]
    return sum(1 for _ in tree.iter_subtrees())


class _Domains(MapType):
    """Attributes or capacities by domain. A domain that the device lacks is empty."""

    def __missing__(self, domain: str) -> MapType:
        return MapType()


def _variable(device: Device) -> MapType:
    """What a selector sees as `device`."""

    def by_domain(values: dict[str, Any]) -> _Domains:
        domains = _Domains()
        for key, value in values.items():
            domain, _, name = key.rpartition("/")
            within: Any = domains.setdefault(StringType(domain or device.driver), MapType())
            within[StringType(name)] = value
        return domains

    attributes = {
        key: _attribute(kind, value)
        for key, entry in device.attributes.items()
        for kind, value in entry.items()
    }
    fields: Any = {
        "driver": StringType(device.driver),
        "allowMultipleAllocations": BoolType(device.allow_multiple_allocations),
        "attributes": by_domain(attributes),
        "capacity": by_domain({key: _quantity(c.value) for key, c in device.capacity.items()}),
    }
    return MapType(fields)


def _attribute(kind: str, value: Any) -> Any:
    """An attribute's CEL value. `kind` is its type, in the plural for a list."""
    convert = _ATTRIBUTE_TYPES.get(kind.removesuffix("s"), StringType)
    return ListType(map(convert, value)) if isinstance(value, list) else convert(value)


def _reason(error: Exception) -> str:
    cause = error.__cause__
    if isinstance(error, CELEvalError) and not isinstance(cause, ValueError):
        return printable(str(error.args[0]).partition(" (in activation")[0][:120])
    return printable(str(cause or error)[:120])
