"""gpuctl's NVML adapter, behind a pipe.

A process keeps the first libnvidia-ml.so.1 that it loads. Other tests load the stand-in and make
MIG slices with it, so the real library must never enter pytest's own process.
"""

import os
import pickle
import sys
from pathlib import Path

from gpuctl.agent.gpu.base import DriverError
from gpuctl.agent.gpu.nvml import Nvml

# Nothing here changes a card. A memory limit belongs to a cgroup.
ALLOWED = {"cards", "report", "links", "sample", "instances", "next_event", "close"}
ALLOWED |= {"device_nodes"}
ALLOWED |= {"probe_memory_limits", "memory_limit_mib", "set_memory_limit"}


def main():
    driver = Nvml(proc=Path(os.environ.get("NVML_DOUBLE_PROC", "/proc")))
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        assert name in ALLOWED, name
        try:
            answer = getattr(driver, name)(*arguments)
        except DriverError as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
    driver.close(0)


if __name__ == "__main__":
    main()
