"""Writes the PTX files beside this one. It needs Triton, but no GPU."""

import re
from pathlib import Path
from typing import Any

import triton  # type: ignore[import-not-found, import-untyped, unused-ignore]
import triton.language as tl  # type: ignore[import-not-found, import-untyped, unused-ignore]


def matmul(c: tl.tensor, a: tl.tensor, b: tl.tensor, size: tl.int32) -> None:
    rows = tl.program_id(0) * 32 + tl.arange(0, 32)
    columns = tl.arange(0, 64)
    total = tl.zeros((32, 64), tl.float32)
    for start in range(0, size, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(a + rows[:, None] * size + inner[None, :])
        right = tl.load(b + inner[:, None] * 64 + columns[None, :])
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * 64 + columns[None, :], total)


def softmax(y: tl.tensor, x: tl.tensor, size: tl.int32) -> None:
    columns = tl.arange(0, 256)
    cells = tl.program_id(0) * size + columns
    row = tl.load(x + cells, mask=columns < size, other=-float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(y + cells, powers / tl.sum(powers), mask=columns < size)


def layer_norm(y: tl.tensor, x: tl.tensor, size: tl.int32) -> None:
    columns = tl.arange(0, 256)
    cells = tl.program_id(0) * size + columns
    row = tl.load(x + cells, mask=columns < size, other=0).to(tl.float32)
    centred = tl.where(columns < size, row - tl.sum(row) / size, 0)
    tl.store(y + cells, centred * tl.rsqrt(tl.sum(centred * centred) / size), mask=columns < size)


def write(function: Any, types: list[str], sm: int) -> None:
    kernel = triton.jit(function)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = triton.compiler.ASTSource(
        kernel, dict(zip(kernel.arg_names, types, strict=False)), attrs=aligned
    )
    text = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", sm, 32)).asm["ptx"]
    # Comments and debug information hold this machine's paths.
    text = re.sub(r"//.*|\.loc\s.*|\.file\s[\s\S]*", "", text)
    lines = (" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip())
    Path(__file__).with_name(f"{function.__name__}.ptx").write_text("".join(lines))


write(matmul, ["*fp32", "*bf16", "*bf16", "i32"], 80)
write(softmax, ["*fp32", "*fp32", "i32"], 90)
write(layer_norm, ["*fp32", "*bf16", "i32"], 90)
