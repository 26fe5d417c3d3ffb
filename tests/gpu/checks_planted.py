"""Bugs that `explain` must name within its first lines, and `check` must find. planted.json has the answers."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from checks import BUILDS
from harness import Check, require, require_fields, require_in_order

ANSWERS = json.loads((Path(__file__).resolve().parent.parent / "programs" / "planted.json").read_text())
FIRST_LINES = 15
FAULTS = ("fault", "illegal_access", "misaligned_access")
DEFECTS = ("shared_overrun", "absent_lane", "unwritten_read", "divergent_barrier")


def planted(check: Check, name: str, build: str) -> None:
    answer = ANSWERS[name]
    program = check.build(f"{name}.cu", *BUILDS[build], "-g", "--extended-lambda")
    check.record(program, status=0 if answer["failure"] == "nan" else 1, host=True)
    value = ["--value", answer["value"]] if "value" in answer else []
    text = check.rewarp("explain", check.trace, "--device", "gpu", *value).out
    lacking = answer.get("optimised_machine_code_says") if build == "optimised" else None
    require_in_order("\n".join(text.splitlines()[:FIRST_LINES]), *(lacking or answer["says"]))
    if answer["failure"] in DEFECTS and not lacking:
        kinds = [it["kind"] for it in check.report("check", status=1)["defects"]]
        require(kinds == [answer["failure"]], f"`check` found {kinds}")


def local_arrays(check: Check) -> None:
    program = check.build("local_arrays.cu", *BUILDS["debug"])
    check.record(program, "4")
    check.report("check")
    check.record(program, "5", status=1)
    [defect] = check.report("check", status=1)["defects"]
    require_fields(defect, kind="local_overrun", array="taps", neighbour="weights", place="*.cu:20")


def clean(check: Check, source: str, build: str) -> None:
    check.record(check.build(source, *BUILDS[build]))
    report = check.report("check", "--time", "10s")
    require(report["examined"] > 0, str(report))
    check.notes.append(f"{report['examined']} of {report['launches']} launches")


CHECKS: dict[str, Callable[[Check], None]] = {
    **{
        f"planted-{name}-{build}": partial(planted, name=name, build=build)
        for name in ANSWERS
        for build in ("debug", "optimised")
    },
    "check-local-arrays": local_arrays,
    **{
        f"check-cub-{build}": partial(clean, source="cub_sort_scan.cu", build=build)
        for build in ("debug", "optimised")
    },
}
FAULTING = [f"planted-{name}-*" for name, answer in ANSWERS.items() if answer["failure"] in FAULTS]
