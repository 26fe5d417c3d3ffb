#!/usr/bin/env python3
"""Times the Python package: listing a million launches, and reading 1 GiB beside `rewarp dump`.

Run it with the Python of an environment that has the wheel. It needs nvcc, and 3 GiB in TMPDIR.
"""

import argparse
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "programs" / "growth.cu"
# Each runs in a new interpreter, as `dump` is a new process, and checks its result against its argument.
OPEN = "import sys, rewarp; count = int(sys.argv[1]); trace = rewarp.open('run.rwp', device=sys.argv[2])\n"
LIST = "assert len(list(trace.launches)) == count + 2"
FILTER = "assert sum(it.grid[0] for it in trace.launches.filter(kernel='add_one')) == count"
READ = """state = trace.launch('last').before
values = state.read(max(state.buffers, key=lambda it: it.bytes), 'float32')
assert values.array.nbytes == count << 20 and values.trust.is_exact"""


def seconds(command: list[str], folder: str, status: int = 0) -> float:
    began = time.monotonic()
    run = subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, timeout=900)
    if run.returncode != status:
        raise RuntimeError(f"{command} exited with {run.returncode}: {run.stderr[-500:]!r}")
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewarp", default=str(Path(sysconfig.get_path("scripts"), "rewarp")))
    parser.add_argument("--device", choices=["gpu", "cpu"], default="cpu")
    parser.add_argument("--launches", type=int, default=1_000_000)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    device = ["--device", arguments.device]

    def python(script: str, count: int) -> list[str]:
        return [sys.executable, "-c", OPEN + script, str(count), arguments.device]

    def medians(mode: str, count: int, *commands: list[str]) -> list[float]:
        """The commands take turns, on a new recording."""
        record = [arguments.rewarp, "record", *device, "--keep-all", "-o", "run.rwp"]
        seconds([*record, "./growth", mode, str(count)], folder, status=1)
        rounds = [[seconds(it, folder) for it in commands] for _ in range(arguments.runs)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    with tempfile.TemporaryDirectory() as folder:
        seconds(["nvcc", "-cudart", "shared", "-O2", "-lineinfo", str(SOURCE), "-o", "growth"], folder)
        count = arguments.launches
        listed, filtered = medians("launches", count, python(LIST, count), python(FILTER, count))
        print(f"{count} launches: listed in {listed:.2f} s, filtered in {filtered:.2f} s", flush=True)
        dump = [arguments.rewarp, "dump", "run.rwp", *device, "--launch", "last", "-o", "state.npz"]
        read, dumped = medians("state", arguments.mib, python(READ, arguments.mib), dump)
        print(
            f"{arguments.mib} MiB: read in {read:.2f} s, dumped in {dumped:.2f} s: {read / dumped:.2f} times"
        )


if __name__ == "__main__":
    main()
