"""Checkpoints that are taken while a program runs on, and recordings that are cut short."""

import json
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from checks import BUILDS
from harness import Check, require

KILLS = 20


def loops(check: Check) -> str:
    return check.build("long_runs.cu", *BUILDS["optimised"])


def record(check: Check, options: list[str], mode: str, mib: int, length: str) -> Any:
    command = [loops(check), mode, str(mib << 10), length]
    check.rewarp("record", "--device", "gpu", "-o", check.trace, *options, "--", *command)
    return described(check)


def described(check: Check) -> Any:
    info = check.report("info")
    check.notes.append(
        f"{info['launches']} launches, {info['checkpoints']} checkpoints, {info['cuts']} hash points, "
        f"{info['fences']} fences, {info['bytes'] >> 20} MiB"
    )
    return info


def require_restores(check: Check, info: Any) -> None:
    """Replays the launch after the last checkpoint that has one."""
    inner = [launch for launch in info["checkpoint_launches"] if 2 < launch < info["launches"]]
    require(inner, "no checkpoint was taken while the program ran")
    report = check.report("replay", "--launch", str(inner[-1]))
    require((report["standing"], report["first_launch"]) == ("verified", inner[-1]), str(report))


def checkpointed(check: Check, mode: str, mib: int, fences: bool | None) -> None:
    info = record(check, [], mode, mib, "2s")
    require(fences in (None, info["fences"] > 0), f"there were {info['fences']} fences")
    require_restores(check, info)
    if mode in ("stencil", "freeing"):
        require(check.report("replay")["standing"] == "verified", "the whole trace does not verify")


def waiting(check: Check) -> None:
    """The program fails if its kernel is left waiting. Replay has no host to wait for."""
    require(record(check, [], "waiting", 64, "2s")["checkpoints"], "no checkpoint was taken")
    record(check, ["--exact"], "waiting", 1, "5")


def exact(check: Check) -> None:
    info = record(check, ["--exact"], "unrepeatable", 4, "50")
    require(info["checkpoint_launches"] == list(range(1, info["launches"] + 1)), "a launch has no checkpoint")
    require(check.report("replay", status=1)["standing"] == "diverged", "the additions repeated")
    require("recorded" in check.debug([], "--launch", "mix#49"), "the state after them is not `recorded`")


@contextmanager
def endless(
    check: Check, trace: str, mode: str, mib: int, *options: str
) -> Iterator[tuple["subprocess.Popen[str]", int]]:
    """The recorder, and the program's process. That goes on until the recorder's standard input is closed."""
    command = [
        str(check.bench.rewarp),
        "record",
        "-o",
        trace,
        *options,
        "--",
        loops(check),
        mode,
        str(mib << 10),
        "stdin",
    ]
    pipe, folder = subprocess.PIPE, check.bench.folder
    with subprocess.Popen(
        command, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as recorder:
        try:
            assert recorder.stdout
            yield recorder, int(recorder.stdout.readline().split()[1])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(recorder.pid, signal.SIGKILL)


def capped(check: Check, option: str) -> None:
    """The program runs until its trace has been replaced by a smaller one."""
    with endless(check, check.trace, "stencil", 16, option, "48M") as (recorder, _):
        with (check.bench.folder / check.trace).open("rb") as first:
            while os.fstat(first.fileno()).st_nlink > 0:
                require(time.monotonic() < check.deadline, "the trace was never thinned")
                time.sleep(0.05)
        _, errors = recorder.communicate(timeout=30)
        require(recorder.returncode == 0, errors)
    info = described(check)
    require(info["bytes"] <= 48 << 20, "the trace is over its cap")
    require((info["first_launch"] > 0) == (option == "--keep-last"), f"it starts at {info['first_launch']}")
    require_restores(check, info)
    check.report("core", "-o", f"{check.name}.core")


def snapshot(check: Check) -> None:
    with endless(check, "live.rwp", "stencil", 256) as (recorder, pid):
        [taken] = json.loads(check.rewarp("snapshot", str(pid), "-o", check.trace, "--json").out)
        require(taken["checkpoint"] and recorder.poll() is None, str(taken))
        recorder.communicate(timeout=30)
        require(recorder.returncode == 0, "the program failed")
    require(check.report("replay")["standing"] == "verified", "the snapshot does not verify")


def killed(check: Check, victims: str) -> None:
    def kill_at(number: int, delay: float) -> int:
        trace = f"{check.name}-{number}.rwp"
        with endless(check, trace, *[("capturing", 48), ("inputs", 1)][number % 2]) as (recorder, pid):
            time.sleep(delay)
            for victim in {"program": [pid], "collector": [recorder.pid], "both": [recorder.pid, pid]}[
                victims
            ]:
                os.kill(victim, signal.SIGKILL)
            if victims != "program":
                recorder.wait()
            out, errors = recorder.communicate(timeout=30)
        require(victims != "collector" or "ended" in out and "program goes on" in errors, out + errors)
        info = json.loads(check.rewarp("info", trace, "--json").out)
        report = json.loads(check.rewarp("replay", trace, "--json", "--device", "gpu").out)
        require(report["launches"] == info["launches"] and not report["failure"], f"{trace}: {report}")
        (check.bench.folder / trace).unlink()
        return int(info["launches"])

    dice = random.Random(victims)
    with ThreadPoolExecutor(8) as pool:
        counts = list(pool.map(kill_at, range(KILLS), [dice.uniform(0, 1.3) for _ in range(KILLS)]))
    check.notes.append(f"{KILLS} traces of {min(counts)} to {max(counts)} launches")


CHECKS: dict[str, Callable[[Check], None]] = {
    "checkpoints-stencil": partial(checkpointed, mode="stencil", mib=64, fences=False),
    "checkpoints-two-streams": partial(checkpointed, mode="two-streams", mib=128, fences=True),
    "checkpoints-capturing": partial(checkpointed, mode="capturing", mib=256, fences=None),
    "checkpoints-freeing": partial(checkpointed, mode="freeing", mib=64, fences=None),
    "checkpoints-waiting": waiting,
    "checkpoints-exact": exact,
    "checkpoints-thinned": partial(capped, option="--max-size"),
    "checkpoints-keep-last": partial(capped, option="--keep-last"),
    "checkpoints-snapshot": snapshot,
    **{f"killed-{victims}": partial(killed, victims=victims) for victims in ("program", "collector", "both")},
    "checkpoints-greedy": lambda check: check.notes.append(
        f"{record(check, [], 'greedy', 2048, '2s')['ending']}"
    ),
    "checkpoints-full": partial(checkpointed, mode="full", mib=64, fences=True),
}
# Processes take turns on a GPU, so one that keeps it busy slows all others down.
ALONE = [name for name in CHECKS if name not in ("checkpoints-exact", "checkpoints-capturing")]
