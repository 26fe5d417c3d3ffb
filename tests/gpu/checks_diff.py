"""`rewarp diff` on the pairs of two_runs.json, and on PyTorch runs that differ in one sample."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path
from typing import Any

from harness import Check, require, require_fields

PAIRS = json.loads((Path(__file__).resolve().parent.parent / "programs" / "two_runs.json").read_text())
SOURCE, SCRIPT = "two_runs.cu", "torch_two_runs.py"
TRIES = 5
ODD_STEP = 200


def record(check: Check, run: str, command: Sequence[str]) -> str:
    trace = f"{check.name}.{run}.rwp"
    return check.rewarp("record", "--device", "gpu", "-o", trace, "--", *command, status=None).out


def compared(check: Check, *options: str) -> Any:
    traces, began = [f"{check.name}.{run}.rwp" for run in "ab"], time.monotonic()
    ran = check.rewarp(
        "diff", *traces, "--device", "gpu", "--json", *options, status=None, env={"REWARP_TIMINGS": "1"}
    )
    check.notes.append(f"{' '.join(['diff', *options])} in {time.monotonic() - began:.1f} s")
    require(ran.status in (0, 1), ran.err[-1500:])
    found = json.loads(ran.out)
    require(ran.status == (found["parting"] is not None), f"it exits with {ran.status}")
    return found


def at(found: Any, pointer: str) -> Any:
    return reduce(lambda it, key: it[int(key) if key.isdigit() else key], pointer.split("/")[1:], found)


def small_pair(check: Check, pair: Any) -> None:
    programs = {
        run: check.build(SOURCE, "NATIVE", "-g", "-O2", "-lineinfo", *pair.get(f"{run}_flags", []))
        for run in "ab"
    }
    for _ in range(TRIES):
        printed = {record(check, run, [programs[run], *pair[run].split()]).split("\n")[0] for run in "ab"}
        if len(printed) == 2 or not pair.get("is_by_chance"):
            break
    found = compared(check, *(["--tolerance", pair["tolerance"]] if "tolerance" in pair else []))
    wanted = {**pair["has"], "/not_compared": []}
    if "line" in pair:
        wanted["/parting/step/b/place/line"] = check.line_of(SOURCE, pair["line"])
    for pointer, value in wanted.items():
        require(at(found, pointer) == value, f"{pointer} is {at(found, pointer)}, and not {value}")


def training(check: Check, attention: str, *odd_step: str, tolerance: str | None = None) -> Any:
    """The answer, or with a tolerance that without and that with it."""
    runs = {"a": (), "b": odd_step}
    try:
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda run: record(check, run, [sys.executable, SCRIPT, attention, *runs[run]]), runs
                )
            )
        found = compared(check)
        check.notes.extend([f"{found['paired_launches']} launches", *found["not_compared"]])
        return (found, compared(check, "--tolerance", tolerance)) if tolerance else found
    finally:
        for run in runs:
            (check.bench.folder / f"{check.name}.{run}.rwp").unlink(missing_ok=True)


def require_odd_copy(check: Check, copy: Any) -> None:
    require_fields(copy, nth=ODD_STEP, place=f"{SCRIPT}:{check.line_of(SCRIPT, '# UPLOADS')}")


def one_sample(check: Check) -> None:
    found = training(check, "math", str(ODD_STEP))
    require_fields(found, differing_inputs=1)
    require_odd_copy(check, found["first_input"]["copy"]["b"])
    require_fields(found["parting"]["reason"], kind="input")
    require_odd_copy(check, found["parting"]["reason"]["writers"]["b"])


def one_sample_among_noise(check: Check) -> None:
    """The attention's sums differ from the first step on."""
    found, tolerant = training(check, "flash", str(ODD_STEP), tolerance="0.5")
    require_fields(found["parting"]["reason"], kind="does_not_repeat")
    require_odd_copy(check, found["first_input"]["copy"]["b"])
    require(tolerant["growth"], "it shows no growth")


def equal_training(check: Check) -> None:
    require_fields(training(check, "math"), parting=None, differing_inputs=0, not_compared="")


CHECKS: dict[str, Callable[[Check], None]] = {
    **{f"diff-{name}": partial(small_pair, pair=pair) for name, pair in PAIRS.items()},
    "diff-torch": one_sample,
    "diff-torch-noise": one_sample_among_noise,
    "diff-torch-equal": equal_training,
}
# PyTorch's are timed. In the other, a second process on the GPU would decide the order.
ALONE = ["diff-stream-order", "diff-torch", "diff-torch-noise", "diff-torch-equal"]
FAULTING = [f"diff-{name}" for name, pair in PAIRS.items() if pair.get("faults")]
