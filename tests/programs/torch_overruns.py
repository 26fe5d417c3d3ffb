"""Triton kernels that go outside their tensors, but stay inside the allocator's pool, so that nothing faults."""

import torch
import triton
import triton.language as tl


@triton.jit
def double(source, target, size: tl.constexpr):
    cells = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(target + cells, 2 * tl.load(source + cells % 128))


@triton.jit
def total(source, target, size: tl.constexpr):
    tl.store(target, tl.sum(tl.load(source + tl.arange(0, size))))


@triton.jit
def clear(addresses):
    tl.store(tl.load(addresses).to(tl.pointer_type(tl.float32)), 0.0)


short, neighbour = torch.zeros(128).cuda(), torch.ones(8, 16).cuda()
assert neighbour.data_ptr() == short.data_ptr() + 512
double[(2,)](neighbour, short, 128)  # NEIGHBOUR
odd, result = torch.ones(100).cuda(), torch.zeros(1).cuda()
total[(1,)](odd, result, 128)  # PADDING
gone = torch.ones(3, 7).cuda()
addresses = torch.tensor([gone.data_ptr() + 4 * 9]).cuda()
del gone
clear[(1,)](addresses)  # FREED
print(result.item())
