"""Bugs that `explain` must name within its first lines, and `check` must find. planted.json has the answers."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from checks import BUILDS
from harness import Check, require, require_fields, require_in_order, require_links

ANSWERS = json.loads((Path(__file__).resolve().parent.parent / "programs" / "planted.json").read_text())
FIRST_LINES = 15
FAULTS = ("fault", "illegal_access", "misaligned_access")
SANITIZER_TOOLS = ("memcheck", "initcheck", "synccheck")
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


def tensor_product(check: Check) -> None:
    check.record(check.build("tensor_product.cu", *BUILDS["optimised"]), status=1, host=True)
    require_links(check.report("explain")["origin"]["links"], {"made": "infinity"}, {"value": "70000"})


def beside_sanitizer(check: Check, name: str) -> None:
    """`check` must find something wherever compute-sanitizer does. The notes have both times."""
    program = check.build(f"{name}.cu", *BUILDS["optimised"], "-g", "--extended-lambda")
    check.record(program, status=0 if ANSWERS[name]["failure"] == "nan" else 1, host=True)
    began, finders = time.monotonic(), []
    for tool in SANITIZER_TOOLS:
        out = check.run("compute-sanitizer", "--tool", tool, program, status=None).out
        finders += [] if "ERROR SUMMARY: 0 errors" in out else [tool]
    between = time.monotonic()
    status = check.rewarp("check", check.trace, status=None, env={"REWARP_TIMINGS": "1"}).status
    own, theirs = time.monotonic() - between, between - began
    check.notes.append(f"{own:.2f} s and status {status}, beside {theirs:.2f} s and findings of {finders}")
    require(status == 1 if finders else status in (0, 1), f"`check` exited with {status}, beside {finders}")


def clean_training(check: Check) -> None:
    check.record(sys.executable, "torch_wide.py")
    report = check.report("check", "--time", "30s")
    require(report["examined"] > 0, str(report))
    check.notes.append(f"{report['examined']} of {report['launches']} launches")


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
    **{f"sanitizer-{name}": partial(beside_sanitizer, name=name) for name in ANSWERS},
    "planted-tensor-product": tensor_product,
    "check-local-arrays": local_arrays,
    "check-pytorch": clean_training,
    **{
        f"check-cub-{build}": partial(clean, source="cub_sort_scan.cu", build=build)
        for build in ("debug", "optimised")
    },
}
FAULTING = [f"*-{name}*" for name, answer in ANSWERS.items() if answer["failure"] in FAULTS]
