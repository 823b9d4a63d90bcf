"""A real CUDA process that needs only the driver: its API through ctypes, and a kernel as PTX.

It reads one command a line and answers each: ``start``, ``allocate MIB``, ``total``, and ``spin``,
which keeps the card busy until the next command, such as ``rest``.
"""

import ctypes
import select
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

MIB = 2**20
OUT_OF_MEMORY = 2
SPIN_CYCLES = 30_000_000  # about 20 ms, far below a display's watchdog

# An old version and target, so that every supported driver can compile it for its card.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 cycles)
{
    .reg .pred %again;
    .reg .u64 %wanted, %start, %spent;
    ld.param.u64 %wanted, [cycles];
    mov.u64 %start, %clock64;
WAIT:
    mov.u64 %spent, %clock64;
    sub.u64 %spent, %spent, %start;
    setp.lt.u64 %again, %spent, %wanted;
    @%again bra WAIT;
    ret;
}
"""


class Cuda:
    """A context on the first visible card."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.device, self.kernel = c_int(), c_void_p()
        context, module = c_void_p(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self.device), 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), self.device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuModuleLoadData", byref(module), PTX)
        self.call("cuModuleGetFunction", byref(self.kernel), module, b"spin")
        self.spin_once()  # so that whatever a first launch allocates is not counted later

    def call(self, name, *arguments, allowed=()):
        code = getattr(self.library, name)(*arguments)
        if code and code not in allowed:
            text = c_char_p()
            self.library.cuGetErrorName(code, byref(text))
            raise SystemExit(f"{name}: {(text.value or b'error').decode()} ({code})")
        return code

    def allocate(self, mib):
        pointer, size = c_uint64(), c_size_t(mib * MIB)
        if self.call("cuMemAlloc_v2", byref(pointer), size, allowed=[OUT_OF_MEMORY]):
            return "out of memory"
        self.call("cuMemsetD8_v2", pointer, ctypes.c_ubyte(1), size)
        self.call("cuCtxSynchronize")
        return "ok"

    def total_mib(self):
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return total.value // MIB

    def spin_once(self):
        cycles = c_uint64(SPIN_CYCLES)
        parameters = (c_void_p * 1)(ctypes.addressof(cycles))
        grid, block = (256, 1, 1), (32, 1, 1)
        self.call("cuLaunchKernel", self.kernel, *grid, *block, 0, None, parameters, None)
        self.call("cuCtxSynchronize")


def main():
    if not sys.stdin.readline():  # CUDA starts only now, so the process can first join a cgroup
        return
    cuda = Cuda()
    print("ok", flush=True)
    while words := sys.stdin.readline().split():
        if words[0] == "allocate":
            print(cuda.allocate(int(words[1])), flush=True)
        else:
            print(cuda.total_mib() if words[0] == "total" else "ok", flush=True)
        while words[0] == "spin" and not select.select([sys.stdin], [], [], 0)[0]:
            cuda.spin_once()
    cuda.call("cuDevicePrimaryCtxRelease_v2", cuda.device)


if __name__ == "__main__":
    main()
