"""A few deterministic operations in the framework that the argument names."""

import os
import sys


def run_triton():
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def product(a, b, c, size: tl.constexpr):
        cells = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
        result = tl.dot(tl.load(a + cells), tl.load(b + cells))
        tl.store(c + cells, tl.exp(result / size))

    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 64).half().cuda()
    c = torch.zeros(64, 64).cuda()
    product[(1,)](a, b, c, 64)
    return c.sum().item()


def run_cupy():
    """Also reaches cuRAND, cuSOLVER and cuFFT."""
    import cupy

    cupy.random.seed(0)
    matrix = cupy.random.rand(48, 48) + 48 * cupy.eye(48)
    solution = cupy.linalg.solve(matrix, cupy.arange(48.0))
    return float(abs(cupy.fft.fft(cupy.sort(solution))).sum())


def run_numba():
    import numpy

    # numba-cuda still wants this name, which NumPy 2.5 dropped.
    numpy.row_stack = numpy.vstack
    from numba import cuda

    @cuda.jit
    def square(values):
        values[cuda.grid(1)] **= 2

    values = cuda.to_device(numpy.arange(512.0))
    square[4, 128](values)
    return values.copy_to_host().sum()


def run_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax

    step = jax.jit(lambda x: jax.nn.softmax(x @ x.T) + x)
    x = jax.numpy.linspace(0, 1, 64 * 64).reshape(64, 64)
    for _ in range(3):
        x = step(x)
    return float(x.sum())


def run_torch_graph():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    import torch

    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 64).cuda(), torch.randn(8, 64).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            x.copy_(layer(x).tanh())
    for _ in range(5):
        graph.replay()
    return x.sum().item()


def run_torch_compile():
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch

    # Tuning launches each candidate for a fixed time, so their number would differ from run to run.
    step = torch.compile(lambda x: (x.sin() * 2 + x).relu(), options={"triton.autotune_pointwise": False})
    x = torch.linspace(0, 1, 4096).cuda()
    for _ in range(3):
        x = step(x)
    return x.sum().item()


def run_torch_loader():
    """The workers are forked after the GPU's first use, and never use it."""
    import torch

    total = torch.zeros(8).cuda()
    rows = torch.utils.data.TensorDataset(torch.arange(512.0).reshape(64, 8))
    for (batch,) in torch.utils.data.DataLoader(rows, batch_size=16, num_workers=2, pin_memory=True):
        total += batch.cuda(non_blocking=True).sum(0)
    return total.sum().item()


def run_torch_nccl():
    """For torchrun. Each rank claims a host of its own, so that NCCL lets them share one GPU."""
    rank = int(os.environ["RANK"])
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    import torch

    torch.distributed.init_process_group("nccl")
    x = torch.arange(1024.0).cuda() + rank
    for _ in range(3):
        torch.distributed.all_reduce(x)
        x = x.sqrt() + rank
    total = x.sum().item()
    torch.distributed.destroy_process_group()
    return f"rank {rank}: {total}"


def run_torch_assert():
    """It fails: one index is out of range."""
    import torch

    indices = torch.arange(300)
    indices[211] = 999
    return torch.ones(300, 4).cuda()[indices.cuda()].sum().item()


if __name__ == "__main__":
    # One write, since ranks share their output.
    sys.stdout.write(f"{globals()['run_' + sys.argv[1].replace('-', '_')]()}\n")
