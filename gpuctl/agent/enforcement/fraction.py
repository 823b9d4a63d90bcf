"""`GPUCTL_MEMORY_FRACTION`, for frameworks that size themselves by a fraction of the card."""

from collections.abc import Iterable
from fractions import Fraction

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Card

_STEPS = 10**6  # one MiB of the largest card is still above zero


def memory_fraction(shares: Iterable[tuple[Grant, Card]]) -> str:
    """The least of a container's shares, rounded down, where CUDA reports each card's real size.

    An enforcer that has CUDA report the share instead sets the variable to 1.
    """
    steps = int(min(_fraction(grant, card) for grant, card in shares) * _STEPS)
    return "1" if steps >= _STEPS else f"0.{steps:06}".rstrip("0").rstrip(".")


def _fraction(grant: Grant, card: Card) -> Fraction:
    if grant.mig or grant.compute >= FULL_COMPUTE:
        return Fraction(1)
    if not card.memory_mib:  # compute alone stands for the same percent of the memory
        return Fraction(grant.compute, FULL_COMPUTE)
    return Fraction(grant.memory_mib, card.memory_mib)
