"""Which updates must start new pods before they may stop old ones."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from gpuctl.inputs.kinds.base import Field, Replicas, Surge

Defaults = tuple[int | str, int | str]
"""Of `maxSurge` and of `maxUnavailable`."""

DEPLOYMENT: Defaults = ("25%", "25%")


def needed_surge(update: Field, replicas: int, defaults: Defaults = DEPLOYMENT) -> int:
    """The `maxSurge` of a rolling update that may stop nothing first; else 0.

    As in the Deployment controller's ResolveFenceposts, a percentage rounds up for the surge and
    down for the unavailable, and with no surge one replica may stop.
    """

    def amount(name: str, default: int | str) -> Fraction:
        value = default if update[name].value is None else update[name].value
        if isinstance(value, str) and value.removesuffix("%").isdecimal():
            number = int(value.removesuffix("%")[:9])
            return Fraction(replicas * number, 100) if value.endswith("%") else Fraction(number)
        return Fraction(Field(value, update[name].path).number(0))

    if math.floor(amount("maxUnavailable", defaults[1])):
        return 0
    return min(math.ceil(amount("maxSurge", defaults[0])), replicas)


def like_deployment(pods: Replicas, strategy: Field) -> None:
    """Give the pods the update that a Deployment with this `strategy` has."""
    if strategy["type"].text() != "Recreate" and needed_surge(
        strategy["rollingUpdate"], pods.count
    ):
        surge_by([pods], [1])


def surge_by(parts: Sequence[Replicas], numbers: Sequence[int]) -> None:
    """Say that an update of these parts first starts so many more pods of each."""
    pairs = list(zip(parts, numbers, strict=True))
    surge = Surge(lambda: [replace(part, count=number) for part, number in pairs])
    for part in parts:
        part.surge = surge


def surge_whole(parts: Sequence[Replicas]) -> None:
    """Say that an update of these parts starts all of them again beside the old ones."""
    surge = Surge(None)
    for part in parts:
        part.surge = surge
