"""A real CUDA process that needs only the driver: its API through ctypes, and a kernel as PTX.

It reads one command a line and answers each: ``start``, ``allocate MIB``, ``total``, ``spin``,
``trickle`` and ``multiply``. The last three keep using the card until the next command, such as
``rest`` or ``products``, which says how many matrix products are done.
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
// Three matrices of 1024 by 1024 floats lie in a row. Each thread makes one cell of the third.
.visible .entry multiply(.param .u64 matrices)
{
    .reg .pred %again;
    .reg .u32 %row, %column, %block, %thread, %k;
    .reg .u64 %base, %left, %right, %cell, %down, %across;
    .reg .f32 %a, %b, %sum;
    ld.param.u64 %base, [matrices];
    mov.u32 %block, %ctaid.y;
    mov.u32 %thread, %tid.y;
    mad.lo.u32 %row, %block, 16, %thread;
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %column, %block, 16, %thread;
    mul.wide.u32 %down, %row, 4096;
    mul.wide.u32 %across, %column, 4;
    add.u64 %left, %base, %down;
    add.u64 %right, %base, %across;
    add.u64 %cell, %left, %across;
    mov.f32 %sum, 0f00000000;
    mov.u32 %k, 0;
NEXT:
    ld.global.f32 %a, [%left];
    ld.global.f32 %b, [%right+4194304];
    fma.rn.f32 %sum, %a, %b, %sum;
    add.u64 %left, %left, 4;
    add.u64 %right, %right, 4096;
    add.u32 %k, %k, 1;
    setp.lt.u32 %again, %k, 1024;
    @%again bra NEXT;
    st.global.f32 [%cell+8388608], %sum;
    ret;
}
"""


class Cuda:
    """A context on the first visible card."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.device, self.kernel, self.product = c_int(), c_void_p(), c_void_p()
        self.matrices, self.products = c_uint64(), 0
        context, module = c_void_p(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self.device), 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), self.device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuModuleLoadData", byref(module), PTX)
        self.call("cuModuleGetFunction", byref(self.kernel), module, b"spin")
        self.call("cuModuleGetFunction", byref(self.product), module, b"multiply")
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
        self._launch(self.kernel, (256, 1, 1), (32, 1, 1), c_uint64(SPIN_CYCLES))

    def trickle_once(self):
        """About a thousandth of the card's time, which rounds to 0%."""
        self._launch(self.kernel, (1, 1, 1), (32, 1, 1), c_uint64(SPIN_CYCLES // 40))
        select.select([sys.stdin], [], [], 0.5)

    def multiply_once(self):
        if not self.matrices:
            self.call("cuMemAlloc_v2", byref(self.matrices), c_size_t(12 * MIB))
        self._launch(self.product, (64, 64, 1), (16, 16, 1), self.matrices)
        self.products += 1

    def _launch(self, kernel, grid, block, argument):
        parameters = (c_void_p * 1)(ctypes.addressof(argument))
        self.call("cuLaunchKernel", kernel, *grid, *block, 0, None, parameters, None)
        self.call("cuCtxSynchronize")


def main():
    if not sys.stdin.readline():  # CUDA starts only now, so the process can first join a cgroup
        return
    cuda = Cuda()
    print("ok", flush=True)
    while words := sys.stdin.readline().split():
        if words[0] == "allocate":
            print(cuda.allocate(int(words[1])), flush=True)
        elif words[0] == "products":
            print(cuda.products, flush=True)
        else:
            print(cuda.total_mib() if words[0] == "total" else "ok", flush=True)
        work = {
            "spin": cuda.spin_once,
            "trickle": cuda.trickle_once,
            "multiply": cuda.multiply_once,
        }.get(words[0])
        while work and not select.select([sys.stdin], [], [], 0)[0]:
            work()
    cuda.call("cuDevicePrimaryCtxRelease_v2", cuda.device)


if __name__ == "__main__":
    main()
