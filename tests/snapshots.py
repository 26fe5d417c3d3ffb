#!/usr/bin/env python3
"""Writes what every command prints for every fixture into a folder, so that `diff -r` can compare two builds.

It needs no GPU. Replay is on the emulator, and the debugger uses the fixtures' saved histories.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent / "fixtures"
CPU = ["--device", "cpu"]
PROMPT = """\
backtrace
info args
info locals
info registers
info cuda warps
info allocations
disassemble
reverse-next 3
values
next 2
reverse-stepi 7
step 5
info locals
finish
reverse-continue
next 4
lanes threadIdx.x
origin $R2
continue
"""
REPORTS = {
    "info": ["info"],
    "log": ["log"],
    "replay": ["replay", *CPU],
    "explain": ["explain", *CPU],
    "races": ["races", "--launch", "last", *CPU],
    "dump": ["dump", "--launch", "last", "-o", "out.npz", *CPU],
    "pack": ["pack", "--launch", "last", "-o", "out.rwp", *CPU],
    "report": ["report", "-o", "out.html", *CPU],
    "core": ["core", "-o", "out.core"],
}
COMMANDS = {
    **REPORTS,
    **{f"{name}-json": [*words, "--json"] for name, words in REPORTS.items()},
    "timeline": ["log", "--timeline", "out.json"],
    "debug": ["debug"],
    "debug-first": ["debug", "--launch", "0"],
}
# Other outputs hold the time at which they were made.
COMPARED_FILES = ("out.html", "out.core", "out.json")


def snapshot(rewarp: Path, folder: Path, job: tuple[Path, str]) -> None:
    fixture, name = job
    command, *options = COMMANDS[name]
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(fixture, scratch)
        words = [str(rewarp), command, fixture.name, *options]
        run = subprocess.run(words, cwd=scratch, input=PROMPT, capture_output=True, text=True, timeout=1800)
        files = [Path(scratch, file) for file in COMPARED_FILES if Path(scratch, file).exists()]
        hashes = [f"{file.name} {hashlib.sha256(file.read_bytes()).hexdigest()}\n" for file in files]
    # Estimates of the time left are the only messages that may vary.
    messages = [line for line in run.stderr.splitlines(keepends=True) if "which will take" not in line]
    parts = [f"status {run.returncode}\n", *hashes, *messages, run.stdout]
    (folder / f"{fixture.stem}.{name}.txt").write_text("".join(parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rewarp", type=Path, help="the binary")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fixtures", default="*", metavar="PATTERN")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    fixtures = sorted(FIXTURES.glob(f"{given.fixtures}.rwp"))
    jobs = [(fixture, name) for fixture in fixtures for name in given.commands]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(snapshot, given.rewarp.resolve(), given.folder), jobs))


if __name__ == "__main__":
    main()
