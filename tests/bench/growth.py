#!/usr/bin/env python3
"""Times each command on traces of two sizes that are ten times apart, and prints a Markdown table.

It needs a rewarp binary and nvcc. Kernels run on the emulator.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "programs" / "growth.cu"
# The larger count of each mode. Those of `state` and `uploads` are MiB.
MODES = {
    "launches": 300_000,
    "reads": 50_000,
    "allocations": 30_000,
    "frees": 30_000,
    "pinned": 3000,
    "streams": 3000,
    "short-streams": 20_000,
    "two-streams": 100_000,
    "events": 50_000,
    "state": 1024,
    "uploads": 500,
    "output": 300_000,
}
COMMANDS: dict[str, list[str]] = {
    "info": [],
    "log": [],
    "replay": [],
    "debug": ["--batch"],
    "explain": [],
    "races": [],
    "report": ["-o", "report.html"],
    "pack": ["--launch", "fault", "-o", "pack.rwp"],
}


def seconds(command: list[str], folder: str, status: int) -> float:
    began = time.monotonic()
    run = subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, timeout=300)
    if run.returncode != status:
        raise RuntimeError(f"{command} exited with {run.returncode}: {run.stderr[-500:]!r}")
    return time.monotonic() - began


def times(rewarp: str, program: str, mode: str, count: int, runs: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        seconds([rewarp, "record", "--device", "cpu", "-o", "run.rwp", program, mode, str(count)], folder, 1)
        commands = [[rewarp, name, "run.rwp", *options] for name, options in COMMANDS.items()]
        return [statistics.median(seconds(it, folder, 0) for _ in range(runs)) for it in commands]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", metavar="MODE", help=", ".join(MODES))
    parser.add_argument("--rewarp", default="rewarp", help="a name on the PATH, or an absolute path")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.modes) - set(MODES):
        parser.error(f"there is no mode {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/growth"
        subprocess.check_call(
            ["nvcc", "-g", "-G", "-cudart", "shared", "-arch=sm_80", str(SOURCE), "-o", program]
        )
        print(f"| Mode | {' | '.join(COMMANDS)} |\n|---{'|--:' * len(COMMANDS)}|")
        for mode in arguments.modes or MODES:
            counts = (MODES[mode] // 10, MODES[mode])
            small, large = (times(arguments.rewarp, program, mode, count, arguments.runs) for count in counts)
            cells = [
                f"{after:.2f} s, {after / before:.1f}×" for before, after in zip(small, large, strict=True)
            ]
            print(f"| `{mode}` {MODES[mode]:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
