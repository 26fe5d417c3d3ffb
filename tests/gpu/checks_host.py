"""Checkpoints of the host process, with cuda-gdb in the place of gdb; crashes; and the program's output."""

import json
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

from checks import BUILDS
from harness import Check, require, require_fields, require_in_order


def in_gdb(check: Check, commands: list[str], *options: str) -> tuple[Any, str]:
    """What `core` reports, and what the debugger then prints."""
    report = check.report("core", "-o", f"{check.name}.core", *options)
    # Reading all of PyTorch's symbols is slow.
    loading = [f"sharedlibrary {name}" for name in ("libc.so", "libcuda.so", "libstdc", "libffi", "_ctypes")]
    flags = [word for command in loading + commands for word in ("-ex", command)]
    flags = ["-iex", "set auto-solib-add off", *flags]
    return report, check.run("cuda-gdb", "-nx", "-batch", *flags, report["program"], report["core"]).out


def values(out: str) -> list[str]:
    return re.findall(r"^\$\d+ = (.*)", out, re.MULTILINE)


def segfault(check: Check) -> None:
    run = check.record(
        check.build("host_segfault_late.cu", *BUILDS["debug"]), status=-signal.SIGSEGV, host=True
    )
    require(run.out == "FAIL: host segmentation fault\n", f"the program's handler printed {run.out!r}")
    report, out = in_gdb(check, ["frame function main", "p step", "p row", "p chosen[row]"])
    require(report["label"] == "pick_token#2600" and values(out) == ["2600", "11", "2147483647"], out)
    report, out = in_gdb(check, ["frame function main", "p step"], "--launch", "pick_token#2599")
    require(values(out) == [str(report["launch"] // 2)], f"{report}\n{out}")
    crash = check.report("explain", "--device", "gpu")["host_crash"]
    require(crash["signal"] == "SIGSEGV" and "host_segfault_late.cu" in str(crash["stack"]), str(crash))
    require_fields(
        crash["returned"][0], element=11, writer="launch 5201 pick_token#2600 block (0,0,0) thread (11,0,0) *"
    )
    require(check.rewarp("log", check.trace).out.endswith("stdout: " + run.out), "the log lacks the output")
    check.notes.append(f"{check.report('info')['bytes'] >> 10} KiB")


def unnoticed(check: Check) -> None:
    program = check.build("host_side.cu", *BUILDS["debug"])
    options = ["--device", "gpu", "--time-budget", "100", "-o", check.trace]
    # The program ends 3 s after it has started.
    script = 'mkfifo $0.in; "$@" <$0.in | (exec 3>$0.in; read started; sleep 3; exec 3>&-; cat)'
    run = check.run(
        "sh", "-c", script, check.name, check.bench.rewarp, "record", *options, program, "watchful"
    )
    require(run.out == "ok\n", run.out + run.err)
    report, out = in_gdb(
        check, ["p steps", "p *pinned", "p *shared", "p near - *far <= 1", "thread apply all bt"]
    )
    require(
        report["launch"] > 0 and values(out) == [str(report["launch"])] * 3 + ["true"], f"{report}\n{out}"
    )
    require("count_up ()" in out and "watchful ()" in out, out)
    check.notes.append(f"{report['threads']} threads, {report['memory_bytes'] >> 20} MiB")


def fault(check: Check) -> None:
    check.record(check.build("host_side.cu", *BUILDS["debug"]), "faulting", host=True)
    report, out = in_gdb(check, ["bt"], "--launch", "fault")
    require(report["occasion"] == "fault" and "faulting ()" in out, f"{report}\n{out}")


def pytorch(check: Check) -> None:
    script = "import ctypes, torch; print((torch.ones(8).cuda() * 3).sum().item()); ctypes.string_at(16)"
    check.record(sys.executable, "-u", "-X", "faulthandler", "-c", script, status=-signal.SIGSEGV, host=True)
    require_in_order(
        check.rewarp("log", check.trace).out, "launch 1 ", "stdout: 24.0", "stderr: Fatal Python"
    )
    report, out = in_gdb(check, ["bt"])
    require(report["signal"] == "SIGSEGV" and "ffi_call" in out and "Py_RunMain" in out, f"{report}\n{out}")
    crash = json.loads(check.rewarp("explain", check.trace, "--device", "gpu", "--json").out)["host_crash"]
    [returned] = crash["returned"]
    require("ffi_call" in str(crash["stack"]) and returned["writer"]["launch"] == 1, str(crash))
    check.notes.append(f"{report['threads']} threads, {report['memory_bytes'] >> 20} MiB")


CHECKS: dict[str, Callable[[Check], None]] = {
    "host-segfault": segfault,
    "host-unnoticed": unnoticed,
    "host-fault": fault,
    "host-pytorch": pytorch,
}

FAULTING = ["host-fault"]
