"""Probes in library kernels, in kernels that hang, and `rewarp doctor`."""

import json
import os
import re
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from checks import BUILDS, IDENTICAL, require_every_kernel_steps
from harness import Check, require, require_in_order


def doctor(check: Check) -> None:
    report = json.loads(check.rewarp("doctor", "--json").out)
    require(report["ok"] and len(report["checks"]) >= 9, f"{report}")
    check.notes.append(f"{sum(it['seconds'] for it in report['checks']):.1f} s")


def floats(*values: float) -> set[int]:
    return {struct.unpack("I", struct.pack("f", value))[0] for value in values}


def crowd(count: int) -> set[int]:
    return {sum(value ^ sum(range(count)) for value in range(count))}


# For each kernel of library_features.cu: a thread, values that its registers end with, and a register that it uses.
FEATURES = {
    "warp_product": ("thread 9", floats(17, 18, 19, 20), "UR4"),
    "group_product": ("thread 100", floats(*range(17, 25)), "UR4"),
    "async_copy": ("thread 3", {124}, "UR4"),
    "bulk_copy": ("thread 3", {124 + 77}, "UR4"),
    "tensor_copy": ("thread 5", {4 * 32 + 5}, "UR4"),
    "neighbours": ("block 2 thread 7", {3007}, "UR4"),
    "specialised": ("thread 200", crowd(200), "R200"),
    "all_registers": ("thread 1", crowd(300), "R250"),
    "whole_grid": ("block 12 thread 1", {187}, "UR4"),
}


def library_features(check: Check) -> None:
    flags = ("-O2", "-lineinfo", "-gencode=arch=compute_90a,code=sm_90a", "-lcuda")
    require(check.record(check.build("library_features.cu", *flags)).out == "cudaSuccess\n", "it fails alone")

    def visit(kernels: list[str]) -> None:
        visits = [
            [f"launch {it}#0", f"cuda {FEATURES[it][0]}", "stepi 100000", "info registers"] for it in kernels
        ]
        out = check.debug([command for visit in visits for command in visit], "--launch", "0")
        require(out.count(IDENTICAL) == out.count("State before") and "diverged" not in out, out)
        for kernel, dump in zip(kernels, re.split(r"^pc ", out, flags=re.MULTILINE)[1:], strict=True):
            registers = {
                name: int(value, 16) for name, value in re.findall(r"^(U?R\d+) +(0x\w+)", dump, re.MULTILINE)
            }
            _, values, used = FEATURES[kernel]
            require(values <= set(registers.values()) and used in registers, f"{kernel}: {registers}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(visit, [list(FEATURES)[first::3] for first in range(3)]))


def triton_lines(check: Check) -> None:
    check.record(sys.executable, "frameworks.py", "triton")
    source = (check.bench.folder / "frameworks.py").read_text().splitlines()
    first = next(number for number, text in enumerate(source, 1) if "cells = tl.arange" in text)
    out = check.debug(["step"] * 40 + ["reverse-step"] * 3, "--launch", "product#0")
    lines = {int(line) for line in re.findall(r"^launch .* at frameworks\.py:(\d+)", out, re.MULTILINE)}
    require(IDENTICAL in out and {first, first + 1, first + 2} <= lines and "tl.dot(" in out, out)


def pytorch_wide(check: Check) -> None:
    check.record(sys.executable, "torch_wide.py")
    kernels = {entry["symbol"] for entry in check.report("log") if entry["kind"] == "launch"}
    require(len(kernels) >= 50, f"only {len(kernels)} kernels")
    require_every_kernel_steps(check)


NESTED = """
__device__ __noinline__ void put(int *cell, int value) { *cell = value; }
__global__ void child(int *cells, int row) { put(cells + 32 * row + threadIdx.x, row); }
__global__ void parent(int *cells) { put(cells + 200, 777); child<<<1, 32>>>(cells, threadIdx.x); }
int main() { int *cells; cudaMalloc(&cells, 1024); parent<<<1, 4>>>(cells); return cudaDeviceSynchronize(); }
"""


def nested_launches(check: Check) -> None:
    (check.bench.folder / "nested.cu").write_text(NESTED)
    check.record(check.build("nested.cu", *BUILDS["debug"], "-rdc=true"))
    out = check.debug(["step", "backtrace", "print value"], "--launch", "0")
    require_in_order(out, IDENTICAL, "nested.cu:4", "put", "parent", "= 777")


def hang(check: Check) -> None:
    folder = check.bench.folder
    source = (folder / "hang_split_k.cu").read_text()
    (folder / "hang_for_long.cu").write_text(source.replace("= 2000000000ull", "= 20000000000ull"))
    command = [
        str(check.bench.rewarp),
        "record",
        "-o",
        check.trace,
        check.build("hang_for_long.cu", *BUILDS["debug"]),
    ]
    with subprocess.Popen(command, cwd=folder, start_new_session=True, stderr=check.log) as recording:
        try:
            while '"launches": 418' not in check.rewarp("info", check.trace, "--json", status=None).out:
                time.sleep(0.5)
        finally:
            os.killpg(recording.pid, signal.SIGINT)
    require(recording.returncode == -signal.SIGINT, f"the recording ended with {recording.returncode}")
    out = check.debug(["info cuda blocks", "backtrace"])
    spins = re.findall(
        r"^In block \((\d),0,0\), thread \(0,0,0\) is spinning .* reading (\d+) ", out, re.MULTILINE
    )
    require(spins == [("6", "5"), ("7", "5")] and "2 blocks still running, 6 finished" in out, out)
    require_in_order(out, "reduce_slices#417 block (6,0,0) thread (0,0,0)", "wait_for_turn", "#1")


# Its kernel keeps the GPU busy.
ALONE = ["hang"]

CHECKS: dict[str, Callable[[Check], None]] = {
    "pytorch-wide": pytorch_wide,
    "doctor": doctor,
    "library-features": library_features,
    "triton-lines": triton_lines,
    "nested-launches": nested_launches,
    "hang": hang,
}

FAULTING = ["doctor"]
