"""The prompt on a GPU: against cuda-gdb, there and back again, and across the grid."""

import json
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import Check, require_in_order
from walks import IN_WINDOWS, WALKS, compare, retrace

DEBUG = ("-g", "-G", "NATIVE", "--extended-lambda")


def session(check: Check, commands: Sequence[str]) -> str:
    """Through a pipe, where a command that fails does not end the session."""
    script = check.bench.folder / f"{check.name}.commands"
    script.write_text("".join(f"{command}\n" for command in commands))
    piped = '"$0" debug "$1" --device gpu --launch 0 < "$2"'
    return check.run("sh", "-c", piped, check.bench.rewarp, check.trace, script).out


def walk(check: Check, name: str) -> None:
    """cuda-gdb steps the very run that is recorded, so pointers have the same values in both."""
    plan, log = WALKS[name], check.bench.folder / f"{check.name}.jsonl"
    request = {"start": plan.start, "steps": plan.steps, "expressions": plan.expressions, "log": log.name}
    program = check.build(f"walk_{name}.cu", *DEBUG)
    debugger = ["cuda-gdb", "-batch", "-x", "walk.gdb", program]
    check.record(*debugger, env={"WALK": json.dumps(request)})
    shutil.copy(log, check.bench.folder / "fixtures" / f"walk_{name}-cuda-gdb.jsonl")
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(check.debug, [], "--launch", "0", fixture=f"walk_{name}-debug")
        check.notes.append(compare(partial(session, check), plan, log, same_run=True))
        saving.result()


def there_and_back(check: Check, name: str, opening: Sequence[str] = ()) -> None:
    check.record(check.build(f"walk_{name}.cu", *DEBUG))
    check.notes.append(retrace(partial(session, check), WALKS[name], opening))


def conditions(check: Check) -> None:
    """On a register, a variable on the stack, memory and an index; each holds in one of 8,192 threads."""
    check.record(check.build("steering.cu", *DEBUG))
    cases = {"i == 5000": (39, 8), "cell.weight * 2 == 777": (6, 9), "keys[i] < 0": (54, 89)}
    cases["blockIdx.x * blockDim.x + threadIdx.x == n - 1"] = (63, 127)
    commands = [line for text in cases for line in ("launch 0", f"tbreak 16 if {text}", "continue")]
    out = check.debug([*commands, "tbreak mix if value == 5", "continue", "finish"], "--launch", "0")
    places = [
        f"launch 0 fill#0 block ({block},0,0) thread ({thread},0,0)" for block, thread in cases.values()
    ]
    require_in_order(out, *places, "launch 1 fold#0", "Value returned is $1 = 179")


def across_the_grid(check: Check) -> None:
    check.record(check.build("walk_memory.cu", *DEBUG))
    commands = ["break 19 if t == 5 && width == 8 && blockIdx.x == 1", "continue", "continue", "delete"]
    commands += ["break 15 if t * t == 1600 && in[blockIdx.x] == 1", "reverse-continue", "delete"]
    commands += ["launch 1", "watch totals[1]", "reverse-continue", "continue 2", "delete"]
    commands += ["launch 0", "print totals", "tbreak 19 if width == 8", "continue", "info cuda warps"]
    require_in_order(
        check.debug(commands, "--launch", "0"),
        "launch 0 walk#0 block (1,0,0) thread (5,0,0) at walk_memory.cu:19",
        "launch 1 walk#1 block (1,0,0) thread (5,0,0) at walk_memory.cu:19",
        "launch 1 walk#1 block (0,0,0) thread (40,0,0) at walk_memory.cu:15",
        "Old value = 0\nNew value = 1491\nlaunch 0 walk#0 block (1,0,0) thread (0,0,0) at walk_memory.cu:23",
        "Old value = 1491\nNew value = 1492\nlaunch 1 walk#1 block (1,0,0)",
        "{0, 0 <?>}",
        "* 0     0x000000ff",
    )


CHECKS: dict[str, Callable[[Check], None]] = {
    **{f"cuda-gdb-{name}": partial(walk, name=name) for name in WALKS},
    **{f"there-and-back-{name}": partial(there_and_back, name=name) for name in ("memory", "thrust")},
    "there-and-back-windows": partial(there_and_back, name="calls", opening=IN_WINDOWS),
    "conditions": conditions,
    "across-the-grid": across_the_grid,
}
# Several cuda-gdbs on one GPU hang one another.
ALONE = [f"cuda-gdb-{name}" for name in WALKS]
