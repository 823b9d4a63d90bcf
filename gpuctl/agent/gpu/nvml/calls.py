"""Calling NVML, and what its error codes mean for a card."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from typing import Any

import pynvml as nv

from gpuctl.agent.gpu.base import CardLost, DriverError, InUse, LibraryUnusable

log = logging.getLogger(__name__)

# The ways in which a driver or card says "I have no such thing".
_ABSENT = (
    nv.NVML_ERROR_NOT_SUPPORTED,
    nv.NVML_ERROR_FUNCTION_NOT_FOUND,
    nv.NVML_ERROR_INVALID_ARGUMENT,
    nv.NVML_ERROR_NOT_FOUND,
)
_ERRORS = {
    nv.NVML_ERROR_GPU_IS_LOST: CardLost,
    nv.NVML_ERROR_RESET_REQUIRED: CardLost,
    nv.NVML_ERROR_IN_USE: InUse,
    nv.NVML_ERROR_LIBRARY_NOT_FOUND: LibraryUnusable,
    nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH: LibraryUnusable,
}
_ADVICE = {
    nv.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 is missing",
        "install the NVIDIA driver (in a pod, use the NVIDIA container runtime), or try gpuctl "
        "without GPUs with --emulate 4xt4",
    ),
    nv.NVML_ERROR_DRIVER_NOT_LOADED: ("the kernel module is not loaded", "run `modprobe nvidia`"),
    nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "libnvidia-ml and the kernel module differ in version",
        "finish the upgrade and reboot",
    ),
    nv.NVML_ERROR_NO_PERMISSION: ("permission denied", "run as root, and in a pod privileged"),
}


def failure(function: Callable[..., Any], code: int) -> DriverError:
    """The error for an NVML return code, with the fix where one is known."""
    problem, fix = _ADVICE.get(code) or (str(nv.NVMLError(code)), "")
    return _ERRORS.get(code, DriverError)(f"{function.__name__}: {problem}", fix)


def call(function: Callable[..., Any], *args: Any, absent: Sequence[int] = ()) -> Any:
    """A call that must succeed. The codes in `absent` give None instead."""
    try:
        return function(*args)
    except nv.NVMLError as error:
        if error.value in absent:
            return None
        raise failure(function, error.value) from error
    except UnicodeDecodeError as error:
        raise DriverError(f"{function.__name__}: the answer is not text") from error


def optional(function: Callable[..., Any], *args: Any) -> Any:
    """A call for a feature, which gives None if the driver or card lacks it."""
    return call(function, *args, absent=_ABSENT)


def reading(function: Callable[..., Any], *args: Any) -> Any:
    """A measurement, which gives None if it fails: only a lost card is an error.

    Each may answer Unknown while CUDA works: https://github.com/xorbitsai/inference/issues/5070
    """
    try:
        return optional(function, *args)
    except CardLost:
        raise
    except DriverError as error:
        log.debug("no reading error=%s", error)
        return None


def filled(function: Callable[..., Any], owner: Any, key: int, item: Any, room: int) -> list[Any]:
    """The items from a call that fills the caller's array."""
    array, count = (item * room)(), ctypes.c_uint(room)
    call(function, owner, key, array, ctypes.byref(count))
    return list(array[: count.value])
