"""Real cards, through NVML. The only package that imports `pynvml`.

pynvml declares no argument types, so a wrong one crashes the interpreter: every call here is
covered by the tests that run against a C library built from NVIDIA's header.
"""

from gpuctl.agent.gpu.nvml.driver import Nvml

__all__ = ["Nvml"]
