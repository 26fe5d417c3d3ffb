"""Bugs that strike late in real training, which `explain` must find from the symptom.

Each is also run ten times as long before its failure, as `*-long`, for the time that `explain` takes then.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import Check, require, require_fields, require_links

BAD_LABEL = "32005"


def explained(check: Check, *command: str) -> Any:
    # After a fault, PyTorch may abort while it exits.
    require(check.record(sys.executable, *command, status=None).status != 0, "the program passed")
    check.rewarp("info", check.trace)
    began = time.monotonic()
    report = json.loads(check.rewarp("explain", check.trace, "--json", env={"REWARP_TIMINGS": "1"}).out)
    check.notes.append(f"explained in {time.monotonic() - began:.1f} s")
    check.notes.extend(filter(None, [report["caution"]]))
    return report


def cause_of(check: Check, script: str) -> str:
    return f"*{script}:{check.line_of(script, '# CAUSE')}*"


def blank_sample(check: Check, step: int, script: str) -> None:
    report = explained(check, script, str(step))
    require_fields(report, failure="nan", made=True)
    require_fields(report["host"], place=cause_of(check, script))
    log = check.report("log", "--kernel", report["label"].split("#")[0])
    earlier = [it for it in log if it["kind"] == "launch" and it["launch"] < report["launch"]]
    found = sum(it["place"] == report["host"]["place"] for it in earlier)
    require(found == step, f"it blames step {found}")
    require_fields(report["origin"], end="host")


def bad_label(check: Check, step: int) -> None:
    report = explained(check, "torch_llama.py", "cudnn", str(2 * step), "512", "label")
    require_fields(report, failure="assert", label="*nll_loss_forward*")
    require_fields(report["origin"], end="host")
    require_fields(report["origin"]["links"][-1], value=BAD_LABEL)


def llama_overflow(check: Check, step: int) -> None:
    report = explained(check, "torch_llama.py", "cudnn", str(2 * step), "512", "overflow")
    require_links(
        report["origin"]["links"], {"made": "infinity", "launched_from": cause_of(check, "torch_llama.py")}
    )


def flax_overflow(check: Check, step: int) -> None:
    report = explained(check, "flax_transformer.py", "overflow", str(step))
    require_links(report["origin"]["links"], {"made": "NaN"}, {"made": "infinity"})
    require_fields(report["origin"], end="host")
    exponent = float(report["origin"]["links"][-1]["value"])
    require(round(exponent / 88.72284 * step - 0.5) == step, f"it blames an exponent of {exponent}")


def forgetting(check: Check, run: Callable[..., None], step: int) -> None:
    try:
        run(check, step)
    finally:
        (check.bench.folder / check.trace).unlink(missing_ok=True)


BUGS: dict[str, tuple[Callable[..., None], int]] = {
    "scaler": (partial(blank_sample, script="torch_scaler_nan.py"), 300),
    "image": (partial(blank_sample, script="torch_blank_image.py"), 50),
    "label": (bad_label, 300),
    "overflow": (llama_overflow, 300),
    "flax": (flax_overflow, 300),
}
CHECKS: dict[str, Callable[[Check], None]] = {
    f"training-{name}{suffix}": partial(forgetting, run=run, step=factor * step)
    for name, (run, step) in BUGS.items()
    for suffix, factor in (("", 1), ("-long", 10))
}
# They are timed, and JAX takes most of the card.
ALONE = list(CHECKS)
