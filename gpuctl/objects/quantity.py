"""Kubernetes Quantities, read exactly."""

import functools
import math
import re
from fractions import Fraction

from gpuctl.errors import InputError
from gpuctl.text import quoted

Quantity = str | int | float

MIB = 2**20
LARGEST = 2**59  # leaves room for sums in 64-bit arrays
_FORM = re.compile(r"([+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}))(.*)", re.DOTALL)
_EXPONENT = re.compile(r"[eE]([+-]?[0-9]{1,2})")
_SUFFIXES: dict[str, Fraction] = {
    **{f"{letter}i": Fraction(1024) ** (i + 1) for i, letter in enumerate("KMGTPE")},
    **{s: Fraction(1000) ** (i - 3) for i, s in enumerate(["n", "u", "m", "", *"kMGTPE"])},
}


@functools.lru_cache(maxsize=8192)
def unbounded(value: Quantity) -> Fraction:
    """The value of a Quantity that is not negative. Network volumes really do claim 8Ei."""
    match = _FORM.fullmatch(str(value))
    if match is None:
        raise InputError(f"{quoted(value)} is not a quantity; write a number such as 2 or 8Gi")
    digits, suffix = match.groups()
    if exponent := _EXPONENT.fullmatch(suffix):
        scale = Fraction(10) ** int(exponent[1])
    elif suffix in _SUFFIXES:
        scale = _SUFFIXES[suffix]
    else:
        letter = suffix.strip()[:1].upper()
        fix = digits + (f"{letter}i" if f"{letter}i" in _SUFFIXES else "")
        raise InputError(f"{quoted(value)} is not a quantity; write it as {fix}")
    amount = Fraction(digits) * scale
    if amount < 0:
        raise InputError(f"{quoted(value)} is negative; write an amount of 0 or more")
    return amount


@functools.lru_cache(maxsize=8192)
def exact(value: Quantity) -> Fraction:
    """The value of a Quantity that is an amount of a node's resources."""
    amount = unbounded(value)
    if amount > LARGEST:
        raise InputError(f"{quoted(value)} is too large to be meant; check its unit")
    return amount


@functools.lru_cache(maxsize=8192)
def rounded_up(value: Quantity, scale: int = 1) -> int:
    """A Quantity as an integer: ``rounded_up("250m", 1000)`` is 250 millicores."""
    return min(math.ceil(exact(value) * scale), LARGEST)


def whole(value: Quantity) -> int:
    """A count. The API server prints 1000 as ``1k``."""
    amount = exact(value)
    if amount.denominator != 1:
        raise InputError(f"{quoted(value)} is not a whole number; write {math.ceil(amount)}")
    return amount.numerator
