"""Two tests of `rewarp debug` on the walk_*.cu programs, for the GPU checks and for CI alike.

As a script: walks.py REWARP DEVICE NAME TRACE LOG [--other-run | --emulated], where LOG is what
walk.gdb wrote.
"""

import json
import math
import random
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import require

# Runs commands in a session that opens at launch 0, and returns what it printed.
Session = Callable[[Sequence[str]], str]


@dataclass
class Walk:
    start: str
    steps: int
    # Beyond the frames' variables.
    expressions: Sequence[str]
    # Memory to look at on the way there and back.
    memory: str
    # A stop at which cuda-gdb gives a function a line of its inlined callee. rewarp makes two there: at the
    # call, and in the callee.
    misplaced: int | None = None
    # Between equal line numbers, a cubin's table misses a change of file that the PTX has. Where that happens
    # in a caller, only the innermost frames of so many stops are the same on the emulator.
    stops_in_ptx: int | None = None


# By the launch's parameters, which every frame can name.
OUTPUT = "*(int *) $arg0@4"
THRUST_DATA = "*(float *) ($arg1[0] + ((unsigned long) $arg1[1] << 32))@4"
IN_WINDOWS = ("set window 64", "launch 0")
WALKS = {
    "classes": Walk("walk", 15, (), OUTPUT),
    "numbers": Walk("walk", 16, (), OUTPUT),
    "memory": Walk("walk", 19, ("weights", "totals", "ratio", "threadIdx", "scratch[1]"), "tile"),
    "calls": Walk("walk", 24, (), OUTPUT, misplaced=1),
    "control": Walk("walk", 30, (), OUTPUT),
    "thrust": Walk("walk_thrust.cu:22", 9, ("gain", "range"), THRUST_DATA, stops_in_ptx=6),
}


def answers(session: Session, opening: Sequence[str], commands: Sequence[str]) -> list[str]:
    out = session([*opening, *(line for command in commands for line in ("echo @@@", command))])
    parts = out.split("@@@\n")[1:]
    require(len(parts) == len(commands), f"the session ended early:\n{out[-1000:]}")
    return parts


def base_name(function: str) -> str:
    """Without namespaces and arguments, which the two debuggers abridge differently."""
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", function)) != function:
        function = shorter
    return function.removesuffix(" const").strip().rsplit("::", 1)[-1]


def is_same(ours: str, theirs: str) -> bool:
    ours, theirs = (re.sub(r"^\(.*\) (?=0x)| ['\"].*| <\?>", "", text) for text in (ours, theirs))
    # cuda-gdb leaves a scoped enumerator mangled.
    if ours in (theirs, "::".join(re.findall(r"\d+([A-Za-z_]+?)(?=\d|E$)", theirs)) or None):
        return True
    # A thread's stack has a window of 16 MiB, which each process puts somewhere else.
    if re.fullmatch(r"0x[0-9a-f]{6}ff[0-9a-f]{4}", theirs):
        return ours[-6:] == theirs[-6:]
    # Each prints enough digits to tell floats apart, but not the same number of them.
    is_float = any(sign in ours + theirs for sign in ".e") and not theirs.startswith("0x")
    try:
        return is_float and math.isclose(float(ours), float(theirs), rel_tol=1e-7)
    except ValueError:
        return False


def compare(session: Session, walk: Walk, log: Path, *, same_run: bool, is_ptx: bool = False) -> str:
    """Steps as cuda-gdb did. In another run of the program, pointers have other values."""
    stops: list[Any] = [json.loads(line)["frames"] for line in log.read_text().splitlines()]
    require(len(stops) > walk.steps, f"cuda-gdb made only {len(stops)} stops")
    stops = stops[: walk.stops_in_ptx if is_ptx else None]
    commands = []
    for index, frames in enumerate(stops):
        if index == walk.misplaced:
            commands.append("step 2")
            continue
        commands.append("backtrace")
        for number, frame in enumerate(frames):
            commands += [f"frame {number}", *(f"print {path}" for path in frame["values"])]
        commands += ["frame 0", "step"]
    opening = ["set step-headers on", *([f"tbreak {walk.start}", "continue"] if ":" in walk.start else [])]
    said = iter(answers(session, opening, commands))

    equal, unknown, clobbered, wrong = 0, 0, 0, []
    at_call: dict[int, dict[str, str]] = {}
    for index, frames in enumerate(stops):
        if index == walk.misplaced:
            next(said)
            continue
        at_call[len(frames)] = frames[0]["values"]
        lines = re.findall(r"^#\d+ +(.*?) \(.*\)(?: \[inlined\])? at (\S+)$", next(said), re.MULTILINE)
        ours = [(base_name(function), place) for function, place in lines]
        theirs = [(base_name(frame["function"]), f"{frame['file']}:{frame['line']}") for frame in frames]
        if is_ptx and walk.stops_in_ptx:
            ours, theirs = ours[:1], theirs[:1]
        require(ours == theirs, f"stop {index}: rewarp is in {ours}, cuda-gdb in {theirs}")
        for number, frame in enumerate(frames):
            next(said)
            for path, expected in frame["values"].items():
                value = next(said).partition(" = ")[2].partition("\n")[0]
                if expected.startswith("<") or (expected.startswith("0x") and not same_run):
                    continue
                # cuda-gdb shows whatever lay there before.
                if value.startswith(("<not yet set", "<unordered")):
                    unknown += 1
                elif is_same(value, expected):
                    equal += 1
                # cuda-gdb may read a caller's variable from a register that the callee has reused.
                elif number > 0 and (
                    is_same(value, at_call.get(len(frames) - number, {}).get(path, "?"))
                    or (expected.startswith("0x") and expected == frames[0]["values"].get("this"))
                ):
                    clobbered += 1
                else:
                    wrong.append(f"stop {index} at {theirs[0][1]}: {path} is {value!r}, not {expected!r}")
        next(said), next(said)
    require(not wrong, "\n".join(wrong[:20]))
    require(equal > unknown, f"only {equal} values are known, and {unknown} are not")
    alike = (
        f"{len(stops) - (walk.misplaced is not None)} of {len(stops)} stops and {equal} values are cuda-gdb's"
    )
    return f"{alike}; {unknown} are unset or unordered, and {clobbered} of callers it got from a callee's register"


def retrace(session: Session, walk: Walk, opening: Sequence[str] = (), seed: int = 0) -> str:
    """N steps and N back restore everything, and a position shows the same however it was reached."""
    chance = random.Random(seed)
    moves = []
    for round_ in range(12):
        count = chance.randrange(1, 40)
        moves += [f"bookmark at{round_}", *["stepi"] * count, *["reverse-stepi"] * count]
        others = ["step", "next", "reverse-step", "reverse-next", f"nexti {count}", f"stepi {count}"]
        moves += [*chance.choices(others, k=3), f"goto-bookmark at{chance.randrange(round_ + 1)}"]
        moves.append(f"stepi {chance.randrange(1, 60)}")
    looks = ["bookmark here", "info bookmarks", "delete bookmark here", "info registers", "frame 0"]
    looks += ["backtrace", "info locals", f"print {walk.memory}"]
    said = answers(session, opening, [command for move in moves for command in (move, *looks)])

    seen: dict[str, list[str]] = {}
    variables: dict[str, str] = {}
    positions, lacking = [], 0
    for index, move in enumerate(moves):
        _, _, marks, _, registers, _, stack, local, memory = said[index * (len(looks) + 1) :][
            : len(looks) + 1
        ]
        found = re.findall(r"^here +(launch .*) at .*(, step \d+)$", marks, re.MULTILINE)
        positions.append("".join(found[0]))
        require(" = " in memory, f"{walk.memory} cannot be shown after {move}")
        # An inlined call that begins at this step may or may not have been stepped into.
        frame = f"{positions[-1]} {stack.count('#')}"
        state = [re.sub(r"\(.*\)", "", stack), re.sub(r"^\$\d+", "", memory)]
        for key, shown in ((positions[-1], [registers]), (frame, state)):
            require(seen.setdefault(key, shown) == shown, f"after {move}, {key}: {shown}, not {seen[key]}")
        for number, line in enumerate((stack + local).splitlines()):
            # Which variables that are no longer needed a window still has depends on where it begins.
            if opening and "<not in the history>" in line:
                lacking += 1
            else:
                known = variables.setdefault(f"{frame} {number}", line)
                require(known == line, f"after {move}, {frame}: {line}, not {known}")
    for start in (index for index, move in enumerate(moves) if move.startswith("bookmark")):
        count = moves.index("reverse-stepi", start) - start - 1
        there_and_back = positions[start : start + 2 * count + 1]
        has_run_out = there_and_back[count] == there_and_back[count - 1]
        require(has_run_out or there_and_back == there_and_back[::-1], f"not undone: {there_and_back}")
    distinct = len(set(positions))
    require(distinct > 20, f"only {distinct} positions were reached")
    outside = f"; {lacking} times a variable was outside the window" if lacking else ""
    return f"{len(moves)} moves through {distinct} positions, with {len(variables)} variables and frames{outside}"


def main(rewarp: str, device: str, name: str, trace: str, log: str, *flags: str) -> None:
    def session(commands: Sequence[str]) -> str:
        words = [rewarp, "debug", trace, "--device", device, "--launch", "0"]
        script = "".join(f"{command}\n" for command in commands)
        return subprocess.run(words, input=script, capture_output=True, text=True, check=True).stdout

    print(compare(session, WALKS[name], Path(log), same_run=not flags, is_ptx="--emulated" in flags))
    print(retrace(session, WALKS[name]))
    if "--emulated" in flags:
        print(retrace(session, WALKS[name], IN_WINDOWS))


if __name__ == "__main__":
    main(*sys.argv[1:])
