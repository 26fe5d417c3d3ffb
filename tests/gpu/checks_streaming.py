"""Copies that come faster than the disk's budget allows, and a state that leaves the card no room."""

from collections.abc import Callable
from functools import partial

from checks import BUILDS
from checks_long_runs import loops, require_restores
from harness import Check, require

STEPS, KIB = 600, 16 << 10


def record(check: Check, mode: str, ending: str, status: int) -> None:
    program = check.build("streamed_copies.cu", *BUILDS["optimised"])
    check.record(program, mode, str(STEPS), str(KIB), ending, status=status)
    info = check.report("info")
    check.notes.append(f"{info['bytes'] >> 20} MiB; {info['replayable']}")
    # A prefetched batch goes to the disk whenever its copy has spoilt the tail's checkpoints.
    require(mode == "prefetch" or info["bytes"] < STEPS * KIB * 1024 / 3, "the copies were not withheld")


def passes(check: Check, mode: str) -> None:
    record(check, mode, "pass", 0)
    report = check.report("replay")
    require(report["standing"] == "verified" and report["launches_verified"] > 0, str(report))
    require(report["first_launch"] + report["launches_verified"] == STEPS, str(report))
    (check.bench.folder / check.trace).unlink()


def faults(check: Check, mode: str, ending: str, launch: int) -> None:
    record(check, mode, ending, 1)
    report = check.report("explain")
    require(
        (report["launch"], report["origin"]["end"], report["caution"]) == (launch, "host", None), str(report)
    )
    (check.bench.folder / check.trace).unlink()


def spills(check: Check) -> None:
    """The time budget does not allow the program to be held while 3 GiB are read."""
    run = check.record(loops(check), "sparse-full", str(3 << 20), "10s")
    stalls = [float(line.split()[2]) for line in run.out.splitlines() if line.startswith("slow")]
    check.notes.append(f"stalls of {sum(stalls):.2f} s in all, and at most {max(stalls):.3f} s")
    require_restores(check, check.report("info"))
    (check.bench.folder / check.trace).unlink()


CHECKS: dict[str, Callable[[Check], None]] = {
    **{
        f"stream-{mode}": partial(passes, mode=mode)
        for mode in ("pageable", "pinned", "download", "queued-download")
    },
    "stream-fault-queued": partial(faults, mode="pinned", ending="early-fault", launch=STEPS - 11),
    "stream-fault-prefetched": partial(faults, mode="prefetch", ending="fault", launch=STEPS - 1),
    "checkpoints-spilled": spills,
}
ALONE = ("checkpoints-spilled",)
FAULTING = ["stream-fault-*"]
