"""What a GPU check uses to build, record and debug programs."""

import fnmatch
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO


class CheckError(Exception):
    """A check did not hold."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def has_fields(found: Any, fields: Mapping[str, object]) -> bool:
    """Each field is a shell pattern. A place is matched by its stop line, and a list by its items with commas between."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(str, value))
        return str(value["text"] if isinstance(value, dict) else value)

    return all(fnmatch.fnmatchcase(text(found.get(name)), str(pattern)) for name, pattern in fields.items())


def require_fields(found: Any, **fields: object) -> None:
    require(has_fields(found, fields), f"expected {fields} in {found}")


def require_links(links: Sequence[Any], *wanted: Mapping[str, object]) -> None:
    """In this order, with any others between them."""
    rest = iter(links)
    for fields in wanted:
        require(any(has_fields(link, fields) for link in rest), f"expected {fields} in {links}")


def require_in_order(text: str, *parts: str) -> None:
    rest = text
    for part in parts:
        _, found, rest = rest.partition(part)
        require(found, f"expected {part!r} at its place in:\n{text[-1500:]}")


@dataclass
class Result:
    status: int
    out: str
    err: str


@dataclass
class Bench:
    """What all checks share. Sources are built inside `folder`, so traces hold no other path."""

    rewarp: Path
    folder: Path
    arch: str
    # Host memory has this machine's paths and environment, and is large, so a fixture is recorded without.
    makes_fixtures: bool
    locks: dict[str, threading.Lock] = field(default_factory=dict)


@dataclass
class Check:
    name: str
    bench: Bench
    log: TextIO
    deadline: float
    notes: list[str] = field(default_factory=list)
    # What it measured, for the pages that are generated from a run.
    facts: dict[str, Any] = field(default_factory=dict)

    def run(self, *command: str | Path, status: int | None = 0, env: Mapping[str, str] = {}) -> Result:
        """Runs a command in the shared folder. At the check's deadline, it and its children are killed."""
        words = [str(word) for word in command]
        began = time.monotonic()
        with subprocess.Popen(
            words,
            cwd=self.bench.folder,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                out, err = process.communicate(timeout=self.deadline - began)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                out, err = process.communicate()
        ended = time.monotonic()
        heading = f"$ [{process.returncode}, {ended - began:.1f} s] {' '.join(words)[:2000]}"
        print(f"{heading}\n{out}{err}", file=self.log, flush=True)
        require(ended < self.deadline, f"timed out in {' '.join(words)[:200]}")
        if status is not None:
            what = f"{' '.join(words)[:200]} exited with {process.returncode}"
            require(process.returncode == status, f"{what}:\n{(out + err)[-1500:]}")
        return Result(process.returncode, out, err)

    def build(self, source: str, *flags: str) -> str:
        """Builds once for all checks. NATIVE among the flags stands for this GPU's -arch."""
        flags = tuple(f"-arch={self.bench.arch}" if flag == "NATIVE" else flag for flag in flags)
        program = "./" + "".join(
            filter(lambda c: c.isalnum() or c in "_-", Path(source).stem + "".join(flags))
        )
        with self.bench.locks.setdefault(program, threading.Lock()):
            if not (self.bench.folder / program).exists():
                self.run("nvcc", source, *flags, "-o", program)
        return program

    def rewarp(self, *arguments: str, status: int | None = 0, env: Mapping[str, str] = {}) -> Result:
        return self.run(self.bench.rewarp, *arguments, status=status, env=env)

    def line_of(self, source: str, mark: str) -> int:
        """The first line that ends with the mark."""
        lines = (self.bench.folder / source).read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if line.endswith(mark))

    @property
    def trace(self) -> str:
        return f"{self.name}.rwp"

    def record(
        self,
        *command: str,
        status: int | None = 0,
        env: Mapping[str, str] = {},
        host: bool = False,
        options: Sequence[str] = (),
    ) -> Result:
        """With `record`'s defaults. While fixtures are made, a trace has host memory only with `host`."""
        is_bare = self.bench.makes_fixtures and not host
        options = [*options, "--device", "gpu", "-o", self.trace, *(["--no-host-memory"] if is_bare else [])]
        return self.rewarp("record", *options, "--", *command, status=status, env=env)

    def report(self, command: str, *arguments: str, status: int = 0) -> Any:
        device = ["--device", "gpu"] if command == "replay" else []
        return json.loads(self.rewarp(command, self.trace, "--json", *device, *arguments, status=status).out)

    def debug(self, commands: Sequence[str], *arguments: str, fixture: str | None = None) -> str:
        """Runs a session. With `fixture`, it ends by saving the trace with its histories under that name."""
        if fixture:
            commands = [*commands, f"save fixtures/{fixture}.rwp"]
        flags = [word for command in commands for word in ("-ex", command)]
        return self.rewarp("debug", self.trace, "--device", "gpu", "--batch", *arguments, *flags).out
