#!/usr/bin/env python3
"""Prints docs/reference/coverage.md, from the logs.tar.gz that `run.py --out` leaves.

A check that is in several archives counts as it is in the last, unless it was killed there for lack of time, as
happens on a crowded GPU. Those are listed on standard error.
"""

import argparse
import json
import re
import sys
import tarfile
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from checks_coverage import MOST_SECONDS_ADDED, TIMED_RUNS
from driver_table import classes

Results = dict[str, dict[str, Any]]

# Each group's items, with the check that shows each.
GROUPS = {
    "Frameworks and libraries": {
        "PyTorch, eager": "pytorch",
        "torch.compile": "cover-torch-compile",
        "PyTorch's graphs and expandable segments": "framework-torch-graph",
        "Triton": "framework-triton",
        "CuPy": "framework-cupy",
        "Numba": "framework-numba",
        "JAX": "framework-jax",
        "cuBLAS and Thrust": "libraries",
        "cuBLASLt": "cover-library-cublaslt",
        "cuDNN": "cover-cudnn",
        "cuFFT": "cover-library-cufft",
        "cuSOLVER": "cover-library-cusolver",
        "cuSPARSE": "cover-library-cusparse",
        "cuRAND": "cover-library-curand",
    },
    "Graphs and launches": {
        "Capture, updates, child nodes; cooperative launches; threads with their own streams": "graphs",
        "Copy, memset, host and empty nodes, built by hand and updated": "cover-graph-by-hand",
        "An update through `cuGraphExecNodeSetParams`": "cover-graph-set-params",
        "A host node that fills a copy's source": "cover-graph-host",
        "A host function that does so in a stream": "cover-graph-host-function",
        "Allocation nodes, freed in the graph": "cover-graph-freed-inside",
        "Allocation nodes that outlive it": "cover-graph-outliving",
        "A conditional node: if": "cover-graph-if",
        "A conditional node: while": "cover-graph-while",
        "Graph launches that feed each other through pinned memory": "cover-orderings-graphs",
        "One thread at work while another captures": "cover-orderings-capture",
        "Captures that fail": "cover-graph-mistakes",
        "Stream memory operations": "cover-contexts-memory-operations",
        "A wait that the host ends, after it has filled the inputs": "cover-orderings-released",
        "Copies that overlap kernels": "cover-habits-overlapped",
        "Cluster launches": "cover-device-clusters",
        "Function pointers and variables": "features-optimised",
        "The same in relocatable code": "features-separate",
        "Device-side `malloc`": "cover-device-heap",
        "Device-side `printf`": "cover-device-printf",
        "Dynamic parallelism": "cover-children",
        "A kernel that cannot repeat": "cover-unrepeatable",
    },
    "Memory": {
        "Stream-ordered pools": "cover-memories-pools",
        "Pool memory that another stream frees": "cover-orderings-pools",
        "Virtual memory, mapped twice": "cover-contexts-aliases",
        "Pitched, 2D and 3D copies": "cover-memories-shaped",
        "Batched copies": "cover-memories-batched",
        "Textures on linear and pitched memory": "cover-textures-linear",
        "Textures on 2D, 3D and layered arrays": "cover-textures-arrays",
        "Mipmapped textures": "cover-textures-mipmapped",
        "Textures made and destroyed out of order": "cover-textures-out-of-order",
        "A new texture for each of 70 frames": "cover-textures-frames",
        "Surfaces, and copies between arrays": "cover-textures-surfaces",
        "Managed memory, with a prefetch and `read()`": "cover-managed-libraries",
        "Managed memory filled while a kernel runs": "cover-managed-meanwhile",
        "Managed buffers refilled in turn": "cover-buffered-managed",
        "Managed memory changed after an event": "cover-event-managed",
        "Threads with managed tasks": "cover-managed-tasks",
        "Pointers kept in managed memory": "cover-managed-nested",
        "`__managed__` variables, optimised": "cover-managed-variables-optimised",
        "`__managed__` variables, with `-G`": "cover-managed-variables-debug",
        "`__managed__` variables, in PTX only": "cover-managed-variables-ptx",
        "`__managed__` variables after a reset": "cover-managed-reset",
        "Mapped memory behind a stored pointer": "cover-memories-stored-pointer",
        "The same, where a kernel stored it": "cover-memories-kept-pointer",
        "80 MiB of mapped memory": "cover-memories-large",
        "Mapped buffers refilled in turn": "cover-orderings-buffered-pinned",
        "Mapped memory changed after an event": "cover-orderings-event-pinned",
        "Mapped memory filled chunk by chunk": "cover-habits-pinned-chunks",
        "Mapped memory changed by a host that polls": "cover-habits-polling",
        "Registered memory filled by `read()`": "cover-memories-registered",
        "The program's own SIGSEGV handler": "cover-memories-own-handler",
        "Reads of memory that nothing wrote": "cover-memories-unset",
        "An overrun into padding and a neighbour": "cover-memories-overrun",
    },
    "Contexts, processes and ranks": {
        "Two contexts on one GPU": "cover-contexts-two-contexts",
        "Threads with a context each": "cover-habits-context-each",
        "A device used again after resets": "cover-habits-resets",
        "Forked children that use no GPU": "cover-contexts-fork",
        "Fork, then exec": "cover-exec",
        "PyTorch's data-loader workers": "cover-torch-loader",
        "96 MiB of input, with nothing in `/dev/shm`": "cover-shared-memory",
        "mpirun and IPC: the hosts take turns": "cover-ipc-host",
        "mpirun and IPC events": "cover-ipc-events",
        "mpirun and IPC: kernels spin on a flag": "cover-ipc-flag",
        "mpirun and exported virtual memory": "cover-ipc-virtual",
        "torchrun and NCCL, over sockets": "cover-torch-nccl",
    },
    "Named, not recorded": {
        "A kernel that reads `malloc` memory, and faults": "cover-pageable",
        "Graphics interop, refused for want of a GL context": "cover-graphics",
        "An unsupported copy that a launch depends on": "cover-unsupported",
    },
}

# Each with the check that steps back in its last kernel.
TIMED = {
    "managed": ("Managed memory with a prefetch, `thrust::reduce`, `cublasSgemm`", "cover-managed-libraries"),
    "cudnn": ("`cudnnCreate`, then a softmax", "cover-cudnn"),
    "cufft": ("`cufftPlan1d`, then a transform", "cover-library-cufft"),
}

INTRODUCTION = """\
# Coverage

Every figure here is from runs of [the GPU checks](../internals/testing.md) on an {name} (compute capability {capability}, driver
{driver}). This page is generated:

```sh
tests/gpu/run.py --out results && tests/gpu/coverage_page.py results/logs.tar.gz > docs/reference/coverage.md
```

Each program of `tests/programs` runs once under CUPTI and once under the recorder, and each of its traces is then replayed
alone. `verified` means that every recorded hash and output is bit-identical. The last column says where the last kernel
was also stepped forwards and back, to the same registers. Programs with managed memory run only under the recorder, where CUPTI
counts their launches, and check their own results or print what they do on the emulator.
"""

NOT_RUN = """\
## Not run on hardware

| What | In its place |
|---|---|
| Several GPUs, and peer access between them | Two and three [emulated devices](emulator.md), in CI |
| Drivers for CUDA 11.6 to 12.9 | The stand-in driver poses as 11.6 in CI, where the recorder needs no newer function. The GPU's replayer is not tried so. |
| NCCL over NVLink or InfiniBand, and multicast memory | Two ranks on one GPU, over sockets |
| `srun` | A unit test of its environment variables |
| The driver's own managed memory | None: the recorder serves managed memory itself |
| A GPU that can read `malloc` memory; a working OpenGL context | The programs above, in which the read faults and the call is refused |
| A container whose `/dev/shm` has 64 MiB | The program above, which finds no file of it mapped or open in itself or the collector |
"""


def table(heading: str, rows: Iterable[Sequence[object]]) -> str:
    """In `heading`, a column that ends in a colon is set to the right."""
    names = heading.split("|")
    lines = [
        [name.rstrip(":") for name in names],
        ["--:" if it.endswith(":") else "---" for it in names],
        *rows,
    ]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def program(command: list[str]) -> str:
    """The source, and the mode that it was given."""
    at = max(index for index, word in enumerate(command) if word.startswith("./") or word.endswith(".py"))
    source = command[at] if command[at].endswith(".py") else command[at][2:].split("-")[0] + ".cu"
    return f"`{' '.join([source, *command[at + 1 : at + 2]])}`"


def row(item: str, facts: dict[str, Any] | None) -> list[str]:
    if not facts or "command" not in facts:
        return [item, "**no result**", *[""] * 5]
    standing = ", ".join(facts.get("standings", ()))
    standing += "".join(f" at `{kernel}`" for kernel in facts.get("culprits", ()))
    standing += "".join(f"; names `{call}`" for call in facts.get("named", ()))
    standing += f"; {facts['exchanges']} launches are inputs" if facts.get("exchanges") else ""
    return [
        item,
        program(facts["command"]),
        facts.get("output", ""),
        " + ".join(f"{count:,}" for count in facts.get("launches", ())),
        f"{facts['cupti']:,}" + (" \\*" if "why_counts_differ" in facts else "") if "cupti" in facts else "",
        standing + ("" if facts["passed"] else " **(the check fails)**"),
        "yes" if facts.get("steps_back") else "",
    ]


def group(title: str, items: dict[str, str], results: Results) -> str:
    rows = [row(item, results.get(check)) for item, check in items.items()]
    reasons = {results.get(check, {}).get("why_counts_differ") for check in items.values()}
    notes = "".join(f"\n\\* {reason}\n" for reason in sorted(filter(None, reasons)))
    return f"## {title}\n\n{table('Item|Program|Output|Launches:|CUPTI:|Replay|Steps back', rows)}{notes}"


def timings(results: Results) -> str:
    rows = []
    for name, (plain, recorded) in results["added-time"]["seconds"].items():
        title, stepper = TIMED[name]
        steps = "yes" if results[stepper].get("steps_back") else "no"
        rows.append([title, f"{plain:.2f}", f"{recorded:.2f}", f"{recorded - plain:.2f}", steps])
    return (
        "## Time added at start-up\n\n"
        f"Wall time of the whole command, with the GPU to itself: the median of {TIMED_RUNS} runs of each kind, in turn. The\n"
        f"check allows {MOST_SECONDS_ADDED:g} s to be added. For the managed program, the plain run is of the same source with pinned memory.\n\n"
    ) + table("Program|Plain, s:|Recorded, s:|Added, s:|Last kernel steps back", rows)


def functions(results: Results) -> str:
    exports, names = results["cover-exports"], classes()
    verdict = "each of them has a class" if exports["passed"] else "**some have no class**"
    meanings = {
        "recorded": "The shim logs what they do.",
        "query": "They change no memory and run no work, or their effect shows through a recorded call.",
        "unsupported": "They run, are named, and taint later launches. So does a function that the table lacks.",
    }
    rows = [[f"`{kind}`", len(names[kind]), meaning] for kind, meaning in meanings.items()]
    unsupported = textwrap.fill(", ".join(f"`{name}`" for name in names["unsupported"]), 120)
    return (
        "## Driver functions\n\n"
        f"That driver exports {exports['exported']} functions. Apart from the two forms of `cuGetProcAddress`, by which the shim\n"
        f"learns of the others, {verdict} in `cuda/driver/src/table.rs`.\n\n"
        f"{table('Class|Functions:|Meaning', rows)}\n"
        "The unsupported ones follow. Where one has a `_v2` that is not listed, it is the form from before CUDA 4.\n\n"
        f"{unsupported}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", nargs="+", type=Path)
    results: Results = {}
    gpus = set()
    for path in parser.parse_args().archives:
        with tarfile.open(path) as archive:
            files = {Path(it.name): file.read() for it in archive if (file := archive.extractfile(it))}
        for file_name in (it for it in files if it.suffix == ".json"):
            check, facts = file_name.stem, json.loads(files[file_name])
            log = files[file_name.with_suffix(".log")].decode(errors="replace")
            if recorded := re.search(r"^\$ .* record .* -- (.*)", log, re.MULTILINE):
                facts["command"] = recorded[1].split()
            if not facts["passed"] and "$ [-9, " in log:
                print(f"{check} ran out of time in {path}", file=sys.stderr)
            else:
                results[check] = facts
        gpus.add(files[Path("gpu.txt")].decode())
    if len(gpus) > 1:
        parser.error(f"these runs are from different GPUs: {sorted(gpus)}")
    if missing := {"added-time", "cover-exports", *(check for _, check in TIMED.values())} - set(results):
        parser.error(f"these runs lack {', '.join(sorted(missing))}")
    name, capability, driver = gpus.pop().split(", ")
    parts = [
        INTRODUCTION.format(name=name, capability=capability, driver=driver),
        *(group(title, items, results) for title, items in GROUPS.items()),
        timings(results),
        functions(results),
        NOT_RUN,
    ]
    sys.stdout.write("\n".join(parts))


if __name__ == "__main__":
    main()
