"""What a request takes of a device that several claims may share.

The ledger has a card's memory, its compute and its number of tenants. So any other capacity, such
as the `shares` of NVIDIA's driver, is booked as that percent of the card's compute.

https://github.com/kubernetes/dynamic-resource-allocation/blob/master/structured/internal/experimental/consumable_capacity.go
https://github.com/kubernetes-sigs/dra-driver-nvidia-gpu/blob/main/cmd/gpu-kubelet-plugin/consumable_shares.go
"""

import math
from collections.abc import Mapping
from fractions import Fraction

from msgspec import Struct

from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.objects.dialects.base import MAX_MIB
from gpuctl.objects.dialects.dra.objects import DRIVER, Capacity, Device
from gpuctl.objects.quantity import MIB, Quantity, unbounded

MOST_TENANTS = 256
"""Stands for no limit."""

Amounts = dict[str, Fraction]


class Share(Struct, frozen=True):
    """A part of a card, in the ledger's terms. The defaults are the whole card."""

    memory_mib: int | None = None
    """None is all of it."""
    compute: int = FULL_COMPUTE
    exact: bool = True
    """False if rounding to percents may let in a pod that kube-scheduler would not."""


def consumed_by(requested: Mapping[str, Quantity], device: Device) -> Amounts | None:
    """What the request takes of each capacity. None if the device can never serve it."""
    if not requested.keys() <= device.capacity.keys():
        return None
    amounts = {}
    for name, capacity in device.capacity.items():
        amount = _rounded(requested.get(name), capacity)
        # Too much of a shared card's memory is left to the allocator, which says how much.
        is_booked = is_memory(name) and device.allow_multiple_allocations and not device.is_slice
        if amount > unbounded(capacity.value):
            if not is_booked:
                return None
        elif name in requested and not _is_allowed(amount, capacity):
            return None
        amounts[name] = amount
    return amounts


def share_of(amounts: Amounts, device: Device) -> Share:
    """How to book these amounts of a card."""
    if not device.allow_multiple_allocations:
        return Share()
    memory_mib: int | None = 0
    percents, exact = [], True
    for name, capacity in device.capacity.items():
        amount, total = amounts.get(name, Fraction(0)), unbounded(capacity.value)
        if amount == total and _least(capacity):  # nobody else could join
            return Share()
        if is_memory(name):
            memory_mib = None if amount == total else min(math.ceil(amount / MIB), MAX_MIB)
        elif amount and total:
            percent = min(amount / total, Fraction(1)) * FULL_COMPUTE
            percents.append(min(math.floor(percent), FULL_COMPUTE - 1))
            # Ten tenants lose less than a tenth to rounding, and the card's slots count the least.
            few = total <= 10 * _least(capacity)
            exact &= percent == percents[-1] or few or amount == _least(capacity)
    return Share(memory_mib, max(percents, default=0), exact and len(percents) <= 1)


def slots_of(device: Device, taken: Amounts) -> int:
    """How many of the smallest requests fit beside what is taken. Memory is booked apart."""
    limits = [
        (unbounded(capacity.value) - taken.get(name, 0)) // least
        for name, capacity in device.capacity.items()
        if not is_memory(name) and (least := _least(capacity))
    ]
    return max(min([*limits, MOST_TENANTS]), 0)


def plain_tenants(device: Device) -> int:
    """How many requests that name no capacity the device serves at once."""
    if not device.allow_multiple_allocations:
        return 1
    limits = [
        unbounded(capacity.value) // usual
        for capacity in device.capacity.values()
        if (usual := _rounded(None, capacity))
    ]
    return max(min([*limits, MOST_TENANTS]), 1)


def is_memory(name: str) -> bool:
    return name.removeprefix(f"{DRIVER}/") == "memory"


def _rounded(requested: Quantity | None, capacity: Capacity) -> Fraction:
    """The default, or the request raised to the next amount that the policy allows."""
    policy = capacity.request_policy
    if requested is None:
        return unbounded(capacity.value if policy.default is None else policy.default)
    amount = unbounded(requested)
    if policy.valid_range is None:
        larger = (each for each in map(unbounded, policy.valid_values) if each >= amount)
        return min(larger, default=amount)
    least, step = unbounded(policy.valid_range.min), unbounded(policy.valid_range.step)
    above = max(amount - least, Fraction(0))
    return least + (math.ceil(above / step) * step if step else above)


def _is_allowed(amount: Fraction, capacity: Capacity) -> bool:
    policy = capacity.request_policy
    if policy.valid_range is not None:
        return policy.valid_range.max is None or amount <= unbounded(policy.valid_range.max)
    return not policy.valid_values or amount in map(unbounded, policy.valid_values)


def _least(capacity: Capacity) -> Fraction:
    """The least that any request takes."""
    return min(_rounded(None, capacity), _rounded(0, capacity))
