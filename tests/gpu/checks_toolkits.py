"""Programs of older CUDA toolkits, heaps that the driver moves, and kernels that launch themselves.

toolkits.py builds the first, ahead of time if REWARP_TOOLKITS names its folder.
"""

import json
import os
import re
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from checks import BUILDS as NVCC_BUILDS
from checks import IDENTICAL, SAME_FAULT, require_every_kernel_steps
from fidelity import require_faithful, require_verified
from harness import Check, require, require_in_order
from toolkits import BUILDS, KERNELS, WHEELS

# One of `allocate`, and ten of `accumulate`.
LAUNCHES = 11


def built(check: Check, version: str) -> Path:
    if prepared := os.environ.get("REWARP_TOOLKITS"):
        return Path(prepared).resolve() / version
    folder = check.bench.folder / "toolkits" / version
    with check.bench.locks.setdefault(str(folder), threading.Lock()):
        if not (folder / "host").exists():
            options = ["--arch", check.bench.arch, "--version", version, "--sources", "."]
            check.run(sys.executable, "toolkits.py", folder.parent, *options)
    return folder


def line_of(check: Check, text: str) -> int:
    lines = (check.bench.folder / KERNELS).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def printed(out: str) -> list[str]:
    return re.findall(r"^\$\d+ = (.*)", out, re.MULTILINE)


def runtime(check: Check, version: str, build: str) -> None:
    """It has managed memory, so it runs only under the recorder, and checks its own results."""
    folder = built(check, version)
    out = check.record(str(folder / "host"), str(folder / f"{build}.fatbin")).out
    require(out == f"runtime {version} ok\n", out)
    require_verified(check)
    require(check.facts["launches"] == [LAUNCHES], f"{check.facts}")
    store, at = line_of(check, "sums[lane] = sum"), f"accumulate#9 block (0,0,0) thread (5,0,0) at {KERNELS}:"
    arrive = ["cuda thread 5", f"break {store}", "continue", "delete"]
    names = ["launches", "factor", "total", "sum", "sums[lane]", "(*slot)[lane]"]
    values = [f"print {name}" for name in names if build == "debug"]
    out = check.debug([*arrive, *values, "next", "reverse-next", "reverse-next"], "--launch", "last")
    require_in_order(out, IDENTICAL, f"{at}{store}\n", at, f"{at}{store}\n", at)
    require(printed(out) == ["10", "3", "4192", "150", "135", "15"][: len(values)], out)


def failed_assert(check: Check, version: str) -> None:
    folder = built(check, version)
    out = check.record(str(folder / "host"), str(folder / "debug.fatbin"), "929", status=1).out
    require(out.endswith("status 710\n"), out)
    at, line = f"accumulate#9 block (0,0,0) thread (31,0,0) at {KERNELS}:", line_of(check, "assert(")
    out = check.debug(["print sum", "print limit", "reverse-next 2", "next"])
    require_in_order(out, SAME_FAULT, f"{at}{line}\n", f"{at}{line - 1}\n", f"{at}{line}\n")
    require(printed(out) == ["930", "929"], out)


def library(check: Check, name: str) -> None:
    require_faithful(check, str(built(check, "11.8") / name))
    require_every_kernel_steps(check)


def doctor(check: Check) -> None:
    folder = built(check, "11.8")
    report = json.loads(
        check.rewarp("doctor", "--json", str(folder / "host"), str(folder / "debug.fatbin")).out
    )
    details = {it["name"]: it["detail"] for it in report["checks"]}
    require(
        details["runtime"] == "11 launches, through libcudart.so.11.0, of code from CUDA 11.8", f"{report}"
    )
    require(report["ok"] and {"doubles", "tensor", "calls", "fault", "program"} < set(details), f"{report}")


def shifted_heap(check: Check, *arguments: str) -> None:
    """What the program does first moves its heap, by 2 to 66 MiB on an H100."""
    check.record(check.build("device_side.cu", *NVCC_BUILDS["optimised"], "-rdc=true"), *arguments)
    require_verified(check)
    require_in_order(check.debug(["stepi 5", "reverse-stepi"], "--launch", "last"), IDENTICAL)


def own_child(check: Check) -> None:
    """The grids that `spawn` launches have the same blocks and threads, with other depths."""
    check.record(check.build("device_side.cu", *NVCC_BUILDS["debug"], "-rdc=true"), "children")
    commands = [
        "print depth",
        "print values[depth]",
        "next",
        "print values[depth]",
        "continue",
        "reverse-next",
    ]
    out = check.debug(commands, "--launch", "0")
    require(IDENTICAL in out and printed(out) == ["2", "0", "9"], out)


CHECKS: dict[str, Callable[[Check], None]] = {
    **{
        f"toolkit-{version}-{build}": partial(runtime, version=version, build=build)
        for version in WHEELS
        for build in BUILDS
    },
    **{f"toolkit-{version}-assert": partial(failed_assert, version=version) for version in WHEELS},
    **{f"toolkit-11.8-{name}": partial(library, name=name) for name in ("cufft", "cublas")},
    "toolkit-11.8-doctor": doctor,
    "heap-after-streams": lambda check: shifted_heap(check, "heap-after-streams"),
    "heap-and-children": lambda check: shifted_heap(check, "heap-and-children"),
    "heap-and-many-children": lambda check: shifted_heap(check, "heap-and-children", "32768"),
    "own-child": own_child,
}
FAULTING = ["toolkit-*-assert", "toolkit-*-doctor"]
