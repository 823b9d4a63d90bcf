"""The process's one connection to the driver, which several threads use and any may end."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import pynvml as nv

from gpuctl.agent.gpu.base import DriverError, InUse, LibraryUnusable
from gpuctl.agent.gpu.nvml.calls import call, optional


class Session:
    """Counts the calls in flight, because `nvmlShutdown` frees the handles that they hold."""

    def __init__(self, library: Path | None) -> None:
        self._library = library
        self._changed = threading.Condition()
        self._open = self._closing = False
        self._users = 0

    def open(self) -> None:
        """Connects, unless that is done. Only one thread may open and close."""
        if self._open:
            return
        if self._library:
            # pynvml asks for the library by its soname, which then finds this copy.
            try:
                ctypes.CDLL(str(self._library))
            except OSError as error:
                fix = "check that the driver is installed in that folder"
                raise LibraryUnusable(f"cannot load NVML: {error}", fix) from error
        call(nv.nvmlInit)
        self._open = True

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """Keeps the connection for the length of the block."""
        with self._changed:
            if self._closing or not self._open:
                raise DriverError("the driver is not open")
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def close(self, wait_s: float, forget_handles: Callable[[], object]) -> None:
        """Disconnects once the calls in flight have ended."""
        with self._changed:
            if not self._open:
                return
            self._closing = True
            try:
                if not self._changed.wait_for(lambda: not self._users, wait_s):
                    raise InUse("cannot let go of the driver while a call hangs")
                forget_handles()
                optional(nv.nvmlShutdown)
                self._open = False
            finally:
                self._closing = False
