"""wheel.rs runs these tests in a folder that has the built programs, with the installed wheel."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rewarp

CHECKOUT = Path(__file__).parents[2]
FOLDER = Path.cwd()
REWARP = Path(sys.prefix, "bin/rewarp")


def run(*command, status=0, cwd=FOLDER, **env):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@functools.cache
def recording(program, *arguments, status=0, options=()):
    path = FOLDER / f"{'-'.join([program, *arguments, *options])}.rwp"
    command = [REWARP, "record", "--device", "cpu", *options, "-o", path, "--", FOLDER / program, *arguments]
    # Replay then orders atomics in another way.
    run(*command, status=status, REWARP_EMULATED_ORDER="7")
    return path


def line_marked(mark):
    lines = (CHECKOUT / "tests/programs/typed_buffers.cu").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"// {mark}"))


@pytest.fixture
def trace():
    with rewarp.open(recording("typed_buffers")) as opened:
        yield opened
