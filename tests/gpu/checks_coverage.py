"""One small program for each kind of thing that real programs do. coverage_page.py makes a page of the results."""

import ctypes
import re
import site
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from checks import BUILDS, IDENTICAL, register_dumps
from driver_table import classes
from fidelity import (
    counted,
    record_unchanged,
    replay_each,
    require_counted,
    require_faithful,
    require_verified,
    traces_of,
)
from harness import Check, require, require_in_order

OPTIMISED = BUILDS["optimised"]
FLAGS = {
    "memories.cu": OPTIMISED,
    "textures.cu": OPTIMISED,
    "graph_nodes.cu": (*OPTIMISED, "-DCONDITIONS"),
    "device_side.cu": OPTIMISED,
    "contexts.cu": (*OPTIMISED, "-lcuda"),
    "habits.cu": (*OPTIMISED, "-lcuda"),
    "orderings.cu": (*OPTIMISED, "-lcuda"),
    "ranks.cu": (*OPTIMISED, "-lcuda"),
    "library_calls.cu": ("NATIVE", "-lcublasLt", "-lcufft", "-lcusparse", "-lcusolver", "-lcurand"),
}
MANAGED_BUILDS = {"optimised": OPTIMISED, "debug": BUILDS["debug"], "ptx": ("-arch=compute_75",)}
MANAGED_LIBRARIES = ("managed.cu", "NATIVE", "-DLIBRARIES", "-lcublas")
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
MOST_SECONDS_ADDED = 1.0
TIMED_RUNS = 3


def program(check: Check, source: str) -> str:
    return check.build(source, *FLAGS[source])


def cudnn_program(check: Check) -> str:
    """cuDNN is no part of the toolkit, so it is taken from the wheel that PyTorch needs."""
    homes = [Path(it) / "nvidia/cudnn" for it in (*site.getsitepackages(), *sys.path)]
    library = next((it for home in homes for it in sorted(home.glob("lib/libcudnn.so*"))), None)
    if library is None:
        raise FileNotFoundError("no nvidia-cudnn wheel is installed")
    with suppress(FileExistsError):
        (check.bench.folder / "cudnn").symlink_to(library.parents[1])
    linking = f"-Xlinker=cudnn/lib/{library.name},-rpath,cudnn/lib"
    return check.build("library_calls.cu", "NATIVE", "-DCUDNN", "-Icudnn/include", linking)


def require_steps_back(check: Check, launch: str = "last", trace: str | None = None) -> None:
    """A step back gives the registers that the thread had before, in a run that matches the plain one."""
    commands = ["stepi 3", "info registers", "stepi", "info registers", "reverse-stepi", "info registers"]
    flags = [word for command in commands for word in ("-ex", command)]
    out = check.rewarp(
        "debug", trace or check.trace, "--device", "gpu", "--batch", "--launch", launch, *flags
    ).out
    require(IDENTICAL in out and "diverged" not in out, out[:600])
    before, after, back = register_dumps(out)
    require(before == back != after, f"there and back: {before}, {after}, {back}")
    check.facts["steps_back"] = True


def faithful(check: Check, source: str, mode: str) -> None:
    require_faithful(check, program(check, source), mode)
    require_steps_back(check)


def conditional(check: Check, mode: str, in_bodies: int) -> None:
    reason = "CUPTI also counts the kernels of a conditional node's body: 3 for `if`, and 16 for `while`."
    require_faithful(check, program(check, "graph_nodes.cu"), mode, excess=in_bodies, reason=reason)
    require_steps_back(check)


def unrepeatable(check: Check) -> None:
    require_faithful(check, program(check, "device_side.cu"), "clock")


def cudnn(check: Check) -> None:
    require_faithful(check, cudnn_program(check), "cudnn")
    require_steps_back(check)


def children(check: Check) -> None:
    require_faithful(check, check.build("device_side.cu", *OPTIMISED, "-rdc=true"), "children")
    require_steps_back(check)
    # Its first kernel launches itself.
    require_steps_back(check, "0")


def python(check: Check, mode: str) -> None:
    require_faithful(check, sys.executable, "frameworks.py", mode)


def managed(check: Check, build: tuple[str, ...], mode: str | None = None, ending: str = "ok") -> None:
    """It runs only under the recorder, so it checks its own results, or prints what it does on the emulator."""
    out = counted(check, check.record, check.build(*build), *filter(None, [mode]))
    require(out.endswith(f"{ending}\n"), out)
    check.facts["output"] = "self-checked" if ending == "ok" else "as emulated"
    require_verified(check)
    require_counted(check)
    require_steps_back(check)


def execs(check: Check) -> None:
    reason = "CUPTI reports at exit, so it misses the one launch of the program that calls exec."
    require_faithful(check, program(check, "contexts.cu"), "exec", traces=3, excess=-1, reason=reason)


def shared_memory(check: Check) -> None:
    require_faithful(check, program(check, "contexts.cu"), "shared-memory")
    out = check.record(program(check, "contexts.cu"), "shared-memory").out
    require(out.split()[-2:] == ["0", "0"], f"the program and the collector use /dev/shm: {out}")


def ranks(check: Check, *command: str) -> None:
    """Replay begins after both ranks have gone."""
    require_faithful(check, *command, traces=2)
    names = [trace.name for trace in traces_of(check)]
    require(names == [f"{check.name}.rank{rank}.rwp" for rank in (0, 1)], f"{names}")
    for name in names:
        require_steps_back(check, trace=name)


def ipc(check: Check, mode: str) -> None:
    ranks(check, *MPIRUN, program(check, "ranks.cu"), mode, f"{mode}.socket")
    for trace in traces_of(check):
        (check.bench.folder / "fixtures" / trace.name).write_bytes(trace.read_bytes())


def nccl(check: Check) -> None:
    try:
        ranks(check, *TORCHRUN, "--nproc-per-node=2", "frameworks.py", "torch-nccl")
    finally:
        # The traces are too large to keep.
        for trace in traces_of(check):
            check.rewarp("log", trace.name)


def replay_named(check: Check, source: str, mode: str, name: str) -> Any:
    """`record` and `info` name what was not recorded."""
    require_in_order(record_unchanged(check, program(check, source), mode), name)
    require_in_order(check.rewarp("info", check.trace).out, name)
    [(_, replay)] = replay_each(check)
    check.facts["named"] = [name]
    return replay


def pageable(check: Check) -> None:
    replay = replay_named(check, "memories.cu", "pageable", "plain host memory")
    require_counted(check)
    require(not replay["divergence"], f"replay: {replay}")


def tainted(check: Check, mode: str, name: str, standing: str) -> None:
    """The call lies between two launches."""
    replay = replay_named(check, "contexts.cu", mode, name)
    require_counted(check)
    require(replay["standing"] == standing and replay["tainted"]["first_launch"] == 1, f"replay: {replay}")
    marks = [entry["tainted_by"] for entry in check.report("log") if entry["kind"] == "launch"]
    require(marks[0] is None and name in marks[1], f"log: {marks}")


def exports(check: Check) -> None:
    ctypes.CDLL("libcuda.so.1")
    library = next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word)
    symbols = set(re.findall(r" T (cu[A-Z]\w+)", check.run("nm", "-D", "--defined-only", library).out))
    missing = symbols.difference(*classes().values(), ["cuGetProcAddress", "cuGetProcAddress_v2"])
    check.facts["exported"] = len(symbols)
    require(symbols and not missing, f"of {len(symbols)} functions, these have no class: {sorted(missing)}")


def added_time(check: Check) -> None:
    """The managed program may run only under the recorder, so its twin with pinned memory is the baseline."""
    builders: list[Callable[[], str]] = [
        partial(check.build, *MANAGED_LIBRARIES),
        partial(check.build, *MANAGED_LIBRARIES, "-DPINNED"),
        partial(cudnn_program, check),
        partial(program, check, "library_calls.cu"),
    ]
    with ThreadPoolExecutor() as pool:
        managed_one, pinned, with_cudnn, libraries = pool.map(lambda build: build(), builders)

    def seconds(run: Callable[..., object], *command: str) -> float:
        began = time.monotonic()
        run(*command)
        return time.monotonic() - began

    times = check.facts["seconds"] = {}
    for name, plain, recorded in [
        ("managed", pinned, managed_one),
        ("cudnn", with_cudnn, with_cudnn),
        ("cufft", libraries, libraries),
    ]:
        pairs = [
            (seconds(check.run, plain, name), seconds(check.record, recorded, name))
            for _ in range(TIMED_RUNS)
        ]
        times[name] = [statistics.median(column) for column in zip(*pairs, strict=True)]
        check.notes.append("{} {:.2f} s, recorded {:.2f} s".format(name, *times[name]))
    require(all(after - before <= MOST_SECONDS_ADDED for before, after in times.values()), f"{times}")


MODES = {
    "library_calls.cu": ("cublaslt", "cufft", "curand", "cusolver", "cusparse"),
    "memories.cu": (
        *(
            "shaped",
            "batched",
            "pools",
            "stored-pointer",
            "kept-pointer",
            "large",
            "registered",
            "own-handler",
            "unset",
            "overrun",
        ),
    ),
    "textures.cu": ("linear", "arrays", "mipmapped", "out-of-order", "frames", "surfaces"),
    "graph_nodes.cu": (
        "freed-inside",
        "outliving",
        "host",
        "host-function",
        "set-params",
        "by-hand",
        "mistakes",
    ),
    "orderings.cu": ("buffered-pinned", "event-pinned", "released", "pools", "graphs", "capture"),
    "habits.cu": ("overlapped", "pinned-chunks", "polling", "resets", "context-each"),
    "device_side.cu": ("heap", "printf", "clusters"),
    "contexts.cu": ("two-contexts", "memory-operations", "aliases", "fork"),
}

ALONE = {"added-time"}

# The slowest come first.
CHECKS: dict[str, Callable[[Check], None]] = {
    "cover-torch-compile": partial(python, mode="torch-compile"),
    "cover-torch-nccl": nccl,
    "cover-torch-loader": partial(python, mode="torch-loader"),
    "cover-managed-libraries": partial(managed, build=MANAGED_LIBRARIES),
    "cover-cudnn": cudnn,
    "cover-children": children,
    **{f"cover-ipc-{mode}": partial(ipc, mode=mode) for mode in ("host", "events", "flag", "virtual")},
    **{
        f"cover-managed-variables-{build}": partial(
            managed, build=("managed_variables.cu", *flags), mode="variables"
        )
        for build, flags in MANAGED_BUILDS.items()
    },
    **{
        f"cover-{Path(source).stem.split('_')[0]}-{mode}": partial(faithful, source=source, mode=mode)
        for source, modes in MODES.items()
        for mode in modes
    },
    # The first body runs in 3 of the 4 launches. The second has two kernels, and runs twice in each.
    "cover-graph-if": partial(conditional, mode="if", in_bodies=3),
    "cover-graph-while": partial(conditional, mode="while", in_bodies=16),
    "cover-managed-queries": partial(managed, build=("managed_variables.cu", *OPTIMISED), mode="queries"),
    "cover-managed-reset": partial(managed, build=("managed_variables.cu", *OPTIMISED), mode="reset"),
    "cover-managed-meanwhile": partial(
        managed, build=("managed_variables.cu", *OPTIMISED), mode="filled-meanwhile"
    ),
    **{
        f"cover-{mode}": partial(managed, build=(source, *FLAGS[source]), mode=mode, ending=ending)
        for source, mode, ending in [
            ("orderings.cu", "buffered-managed", "143f612f"),
            ("orderings.cu", "event-managed", "1d64d1b5"),
            ("habits.cu", "managed-tasks", "67b0c58e"),
            ("habits.cu", "managed-nested", "9d7e6dc4"),
        ]
    },
    "cover-unrepeatable": unrepeatable,
    "cover-exec": execs,
    "cover-shared-memory": shared_memory,
    "cover-pageable": pageable,
    "cover-graphics": partial(
        tainted, mode="graphics", name="cuGraphicsGLRegisterBuffer", standing="verified"
    ),
    "cover-unsupported": partial(
        tainted, mode="unsupported", name="cuMemcpy3DBatchAsync", standing="diverged"
    ),
    "cover-exports": exports,
    "added-time": added_time,
}

FAULTING = ["cover-pageable"]
