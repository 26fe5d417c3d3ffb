#!/usr/bin/env python3
"""Measures what marks and the check of pinned copies cost beside a native run, and prints a Markdown table.

It needs a rewarp binary, the CUDA toolkit and an idle GPU.
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "programs" / "stream_costs.cu"


def microseconds(command: list[str], runs: int) -> dict[str, float]:
    """The median of each loop's time for a step."""
    outputs = [subprocess.check_output(command, text=True, timeout=120).splitlines() for _ in range(runs)]
    rows = [[line.split() for line in lines] for lines in zip(*outputs, strict=True)]
    return {row[0][0]: statistics.median(float(time) for _, time in row) for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewarp", default="rewarp")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--program", help="stream_costs.cu, if it has been built")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        program = arguments.program or f"{folder}/stream_costs"
        if not arguments.program:
            subprocess.check_call(["nvcc", "-O2", "-arch=native", str(SOURCE), "-o", program])
        record = [arguments.rewarp, "record", "--device", "gpu", "-o", f"{folder}/costs.rwp", "--"]
        native, recorded = (microseconds([*prefix, program], arguments.runs) for prefix in ([], record))
    print("| Loop | Native, µs a step | Recorded | Ratio |\n|---|---|---|---|")
    for name, time in native.items():
        print(f"| `{name}` | {time:.1f} | {recorded[name]:.1f} | {recorded[name] / time:.2f} |")


if __name__ == "__main__":
    main()
