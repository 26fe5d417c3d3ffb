"""Compares a recorded run with a plain one and with its replay, and notes the facts for the coverage page."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import Check, Result, require


def traces_of(check: Check) -> list[Path]:
    """One for each process that used the GPU, without those that a later recording has moved aside."""
    return sorted(it for it in check.bench.folder.glob(f"{check.name}.*rwp") if ".earlier-" not in it.name)


def replay_each(check: Check) -> list[tuple[Any, Any]]:
    """What `info` and `replay` say of each trace."""

    def report(*command: str) -> Any:
        result = check.rewarp(*command, "--json", status=None)
        require(result.status in (0, 1), f"{command} exited with {result.status}: {result.err[-1500:]}")
        return json.loads(result.out)

    names = [trace.name for trace in traces_of(check)]
    reports = [(report("info", name), report("replay", name, "--device", "gpu")) for name in names]
    check.facts["launches"] = [info["launches"] for info, _ in reports]
    check.facts["standings"] = sorted({replay["standing"] for _, replay in reports})
    check.facts["named"] = sorted({it["call"] for info, _ in reports for it in info["unsupported"]})
    check.facts["exchanges"] = sum(info["exchanges"] for info, _ in reports)
    divergences = [replay["divergence"] for _, replay in reports if replay["divergence"]]
    check.facts["culprits"] = [it["label"] for it in divergences if it["label"]]
    return reports


def require_verified(check: Check, traces: int = 1) -> None:
    reports = replay_each(check)
    require(len(reports) == traces, f"there are {len(reports)} traces")
    for info, replay in reports:
        require(not info["unsupported"], f"not recorded: {info['unsupported']}; replay: {replay}")
        require(replay["standing"] == "verified", f"replay: {replay}")
        require(replay["launches_verified"] == info["launches"] > 0, f"replay: {replay}")
        check.notes.append(f"{info['launches']} launches verified by {replay['cuts_checked']} hash points")


def counted(check: Check, run: Callable[..., Result], *command: str) -> str:
    """Its output. CUPTI counts the launches of all its processes, apart from those of the recorder."""
    counter = check.build("count_launches.cpp", "-shared", "-Xcompiler", "-fPIC", "-lcupti")
    counts = check.bench.folder / f"{check.name}.count"
    counts.write_text("")
    env = {"CUDA_INJECTION64_PATH": str(check.bench.folder / counter), "LAUNCH_COUNT_FILE": str(counts)}
    out = run(*command, env=env).out
    check.facts["cupti"] = sum(map(int, counts.read_text().split()))
    return out


def record_unchanged(check: Check, *command: str, any_order: bool = False) -> str:
    """The program prints the same with and without the recorder. Returns the recorder's messages."""
    plain, recorded = counted(check, check.run, *command), check.record(*command)
    arrange = sorted if any_order else list
    same = plain and arrange(plain.splitlines()) == arrange(recorded.out.splitlines())
    check.facts["output"] = "same" if same else "differs"
    require(same, f"it printed {plain!r} alone and {recorded.out!r} when recorded")
    return recorded.err


def require_counted(check: Check, excess: int = 0, reason: str = "") -> None:
    """`excess` is how many more launches CUPTI reports, for that reason."""
    counts = sum(check.facts["launches"]), check.facts["cupti"]
    require(counts[0] + excess == counts[1], f"rewarp and CUPTI count {counts} launches")
    if excess:
        check.facts["why_counts_differ"] = reason


def require_faithful(check: Check, *command: str, traces: int = 1, excess: int = 0, reason: str = "") -> None:
    record_unchanged(check, *command, any_order=traces > 1)
    require_verified(check, traces)
    require_counted(check, excess, reason)
