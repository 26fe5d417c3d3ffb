"""Adds floats atomically, so that no replay repeats it, and asks for a snapshot after 40 of 60 launches.

It prints what a snapshot before any use of the GPU returned, what that one did, and the CRC of the sums
before launch 39.
"""

import ctypes
import zlib

import rewarp

# Thread i adds 1 / (i + 3) to its lane's sum for the block. The sums lie 4 KiB apart, so that a launch's
# results are too large for anything but the tail.
PTX = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry scatter(.param .u64 sums) {
    .reg .u32 block, thread, i;
    .reg .u64 base, address;
    .reg .f32 term;
    ld.param.u64 base, [sums];
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 i, block, 256, thread;
    cvt.rn.f32.u32 term, i;
    add.f32 term, term, 0f40400000;
    rcp.rn.f32 term, term;
    and.b32 thread, thread, 31;
    mad.lo.u32 i, block, 32, thread;
    mad.wide.u32 address, i, 4096, base;
    red.global.add.f32 [address], term;
    ret;
}
"""
BLOCKS = 48
SIZE = BLOCKS * 32 * 4096

early = rewarp.snapshot()
cuda = ctypes.CDLL("libcuda.so.1")
context, module, kernel, sums = (ctypes.c_void_p() for _ in range(4))
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == cuda.cuModuleLoadData(ctypes.byref(module), PTX) == 0
assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"scatter") == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(sums), ctypes.c_size_t(SIZE)) == 0
assert cuda.cuMemsetD8_v2(sums, 0, ctypes.c_size_t(SIZE)) == 0
parameters, host = (ctypes.c_void_p * 1)(ctypes.addressof(sums)), ctypes.create_string_buffer(SIZE)
for step in range(60):
    if step == 39:
        assert cuda.cuMemcpyDtoH_v2(host, sums, ctypes.c_size_t(SIZE)) == 0
    if step == 40:
        kept = rewarp.snapshot()
    assert cuda.cuLaunchKernel(kernel, BLOCKS, 1, 1, 256, 1, 1, 0, None, parameters, None) == 0
assert cuda.cuCtxSynchronize() == 0
print(early, kept, zlib.crc32(host.raw))
