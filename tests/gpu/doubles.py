"""Compiling the stand-ins for CUDA and for the limit library."""

import functools
import os
import subprocess
from pathlib import Path

from tests.agent.rigs import build_double

HERE = Path(__file__).parent
REAL_LIMIT_LIBRARY = os.environ.get("TESTBED_LIMIT_LIBRARY", "")
"""The path of HAMi-core's libvgpu.so, which tests then use in place of its stand-in."""


def _compile(source, name, *flags):
    output = build_double() / name
    subprocess.run(["cc", "-Wall", "-Werror", HERE / source, *flags, "-o", output], check=True)
    return output


@functools.cache
def cuda_library():
    """It lies beside the stand-in for NVML, which it needs."""
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
    return _compile("cuda_double.c", "libcuda.so.1", *flags, build_double() / "libnvidia-ml.so.1")


@functools.cache
def limit_library_double():
    """It links both of the driver's libraries, as src/CMakeLists.txt of HAMi-core does."""
    driver = ["-Wl,--no-as-needed", cuda_library(), build_double() / "libnvidia-ml.so.1"]
    return _compile("limit_library_double.c", "libvgpu.so", "-shared", "-fPIC", *driver, "-ldl")


def limit_library():
    return Path(REAL_LIMIT_LIBRARY) if REAL_LIMIT_LIBRARY else limit_library_double()


@functools.cache
def allocating_program():
    return _compile("allocate.c", "allocate", cuda_library(), f"-Wl,-rpath-link,{build_double()}")
