"""Share NVIDIA GPUs on Kubernetes.

The names in `__all__` are the public API; everything else in the package is internal. They are
loaded on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuctl.api import (
        Booking,
        InputError,
        Ledger,
        Offer,
        Placement,
        Policy,
        Refused,
        Request,
        describe,
        load,
        make_policy,
        place,
        read_request,
        register_policy,
    )

__all__ = [
    "Booking",
    "InputError",
    "Ledger",
    "Offer",
    "Placement",
    "Policy",
    "Refused",
    "Request",
    "describe",
    "load",
    "make_policy",
    "place",
    "read_request",
    "register_policy",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gpuctl' has no attribute {name!r}")
    return getattr(importlib.import_module("gpuctl.api"), name)
