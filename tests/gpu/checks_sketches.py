"""Float sums that are too many to store replay exactly for the whole run, by sketches of their rounded values."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from checks import BUILDS
from harness import Check, require

LAYERS = 4
MOST_BYTES_A_STEP = 1 << 20


def verified_repairs(check: Check, sketches: int) -> Any:
    report, launches = check.report("replay"), check.report("info")["launches"]
    repairs = report["repairs"]
    check.notes.append(f"{launches} launches; {repairs}")
    require((report["standing"], report["launches_verified"]) == ("verified", launches), str(report))
    require(repairs["sketches"] == sketches and repairs["words"] > 0, str(repairs))
    return repairs


def require_state(check: Check, launch: str, word: str) -> None:
    """A checkpoint may happen to lie just before the launch, or between it and the sums that it reads."""
    shown = check.debug([], "--launch", launch)
    line = next(line for line in shown.splitlines() if "State before launch" in line)
    check.notes.append(line)
    number = int(line.split("State before launch ")[1].split(":")[0])
    is_at_checkpoint = number in check.report("info")["checkpoint_launches"]
    require(f": {'recorded' if is_at_checkpoint else word}" in line, shown)


def attention(check: Check, backend: str, steps: int, length: int, *words: str) -> None:
    check.record(sys.executable, "torch_llama.py", backend, str(steps), str(length), *words)
    repairs = verified_repairs(check, LAYERS * steps)
    require(repairs["bytes"] <= MOST_BYTES_A_STEP * steps, str(repairs))
    (check.bench.folder / check.trace).unlink()


def rounded_sums(check: Check, *words: str) -> None:
    check.record(check.build("rounded_sums.cu", *BUILDS["optimised"]), "100", "4000000", *words)
    verified_repairs(check, 100)
    require_state(check, "narrow#50", "replayed")
    require_state(check, "update#50", "verified")


def too_wide(check: Check) -> None:
    """No further run helps, and the end is exact by the tail."""
    program = check.build("rounded_sums.cu", *BUILDS["optimised"])
    check.record(program, "2000", "4000000", "wide", "fail", status=1)
    first, last = (check.report("replay", "--launch", n, status=s) for n, s in (("3", 1), ("7998", 0)))
    require("than their sketch can repair" in first["reason"] and first["repairs"]["reruns"] > 0, str(first))
    require(last["standing"] == "verified" and not last["unverified"], str(last))


CHECKS: dict[str, Callable[[Check], None]] = {
    "sketch-flash": partial(attention, backend="flash", steps=600, length=512),
    "sketch-cudnn": partial(attention, backend="cudnn", steps=600, length=4096),
    "sketch-lengths": lambda check: attention(check, "flash", 40, 1000, "varying"),
    "sketch-pool": lambda check: rounded_sums(check, "pool"),
    "sketch-apart": lambda check: rounded_sums(check, "apart"),
    "sketch-too-wide": too_wide,
}
