#!/usr/bin/env python3
"""Times managed memory under the recorder against cudaMalloc with no recorder, and prints a Markdown table.

It needs a rewarp binary, the CUDA toolkit with cuBLAS, and an idle GPU. It never allocates the driver's managed memory.
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "programs" / "managed_speed.cu"
# The workload, its steps and its size.
ROWS = {
    "stencil": ("stencil", 200, 1 << 26),
    "solver": ("solver", 400, 44 << 20),
    "cublas": ("cublas", 100, 4096),
    "thrust": ("thrust", 300, 1 << 27),
    "rewrite-of-64-mib": ("rewrite", 5, 64),
    "rewrite-of-4-gib": ("rewrite", 5, 4096),
    "allocations-10000": ("allocations", 10_000, 64),
    "allocations-100000": ("allocations", 100_000, 64),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--rewarp", default="rewarp")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--program", help="managed_speed.cu, if it has been built")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        program, trace = arguments.program or f"{folder}/managed_speed", Path(folder, "run.rwp")
        if not arguments.program:
            flags = ["-O2", "-arch=native", "-DLIBRARIES", "-lcublas"]
            subprocess.check_call(["nvcc", str(SOURCE), *flags, "-o", program])

        def milliseconds(row: str, memory: str) -> float:
            workload, steps, size = ROWS[row]
            trace.unlink(missing_ok=True)
            record = [arguments.rewarp, "record", "--device", "gpu", "-o", str(trace), "--"]
            command = [
                *(record if memory == "managed" else []),
                program,
                workload,
                memory,
                str(steps),
                str(size),
            ]
            return float(subprocess.check_output(command, text=True, timeout=120))

        print(
            "| Row | Native twin, ms a step | Managed and recorded | Ratio | Each run |\n|---|---|---|---|---|"
        )
        for row in arguments.rows or ROWS:
            pairs = [
                (milliseconds(row, "device"), milliseconds(row, "managed")) for _ in range(arguments.runs)
            ]
            native, recorded = (statistics.median(column) for column in zip(*pairs, strict=True))
            ratios = [after / before for before, after in pairs]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(
                f"| `{row}` | {native:.3f} | {recorded:.3f} | {statistics.median(ratios):.2f} | {each} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
