#!/usr/bin/env python3
"""Times the debugger through its prompt, and cuda-gdb on the same program. It needs a GPU and nvcc."""

import argparse
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "programs/stepping_speed.cu"
BREAK = next(
    f"{SOURCE.name}:{n}" for n, text in enumerate(SOURCE.read_text().splitlines(), 1) if "BREAK" in text
)
WANTED = 1_000_000
STEPS = 500
# In a -G build a round is about 100 instructions.
LONG_ROUNDS = 110_000

GDB_STEPS = f"""
break wide
run
python
import time
for _ in range(30):
    began = time.perf_counter()
    gdb.execute("stepi", to_string=True)
    print("took", time.perf_counter() - began)
end
delete
break {BREAK} if i == {WANTED}
echo continuing\\n
continue
echo stopped\\n
"""


class Prompt:
    """`rewarp debug`, over pipes."""

    def __init__(self, rewarp: str, trace: Path, *arguments: str) -> None:
        command = [rewarp, "debug", str(trace), "--device", "gpu", *arguments]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.said = ""

    def ask(self, command: str) -> float:
        """The time until the command, and a `print` after it that marks its end, have been answered."""
        assert self.process.stdin and self.process.stdout
        began, self.said = time.perf_counter(), ""
        print(f"{command}\nprint 12321", file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.endswith(" = 12321\n"):
                return time.perf_counter() - began
            self.said += line
        raise SystemExit(f"rewarp ended at `{command}`:\n{self.said}")

    def expect(self, command: str, text: str) -> float:
        took = self.ask(command)
        if text not in self.said:
            raise SystemExit(f"`{command}` did not say {text!r}:\n{self.said}")
        return took

    def close(self) -> int:
        """The peak resident bytes of the debugger and its worker, added up."""
        pid = self.process.pid
        family = [str(pid), *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
        status = "".join(Path(f"/proc/{member}/status").read_text() for member in family)
        self.process.communicate()
        return sum(int(size) << 10 for size in re.findall(r"VmHWM:\s+(\d+)", status))


def report(what: str, figure: str) -> None:
    print(f"{what:64} {figure}", flush=True)


def time_wide(rewarp: str, trace: Path) -> None:
    prompt = Prompt(rewarp, trace, "--launch", "0")
    report("start, replay and first stop", f"{prompt.expect('print 0', 'warm_up#0'):.2f} s")
    report("first stop in a -G launch of 2^20 threads", f"{prompt.expect('launch 1', 'wide#0'):.2f} s")
    for command in ("stepi", "reverse-stepi", "step", "reverse-step"):
        times = [prompt.expect(command, "wide#0") * 1000 for _ in range(STEPS)]
        report(
            f"{command}: median, 99th percentile",
            f"{statistics.median(times):.3f}, {statistics.quantiles(times, n=100)[98]:.3f} ms",
        )
    prompt.ask(f"break {BREAK} if i == {WANTED}")
    took = prompt.expect("continue", f"block ({WANTED // 256},0,0) thread ({WANTED % 256},0,0)")
    report("continue to a condition that holds in one of 2^20 threads", f"{took:.2f} s")
    prompt.close()


def time_product(rewarp: str, trace: Path) -> None:
    prompt = Prompt(rewarp, trace, "--launch", "0")
    prompt.ask("print 0")
    report("first stop in cuBLAS's 1024^3 SGEMM", f"{prompt.expect('launch 1', 'bit-identical'):.2f} s")
    prompt.close()


def time_long(rewarp: str, trace: Path) -> None:
    prompt = Prompt(rewarp, trace)
    opening = prompt.expect("bookmark\ninfo bookmarks", "lengthy#0")
    steps = int(re.findall(r", step (\d+)", prompt.said)[0])
    report(f"start, replay and open at the end of {steps:,} steps", f"{opening:.2f} s")
    report("reverse-step from there", f"{prompt.expect('reverse-step', 'lengthy#0') * 1000:.1f} ms")
    report("peak memory of the debugger and its worker", f"{prompt.close() / 2**30:.2f} GiB")


def time_cuda_gdb(program: Path, patience: float) -> None:
    script = program.with_name("steps.gdb")
    script.write_text(GDB_STEPS)
    command = ["cuda-gdb", "-batch", "-x", str(script), str(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as gdb:
        assert gdb.stdout
        lines, times = iter(gdb.stdout), []
        for line in lines:
            if "continuing" in line:
                break
            times += [float(took) * 1000 for took in re.findall(r"^took (.*)", line)]
        report("cuda-gdb stepi: median", f"{statistics.median(times):.0f} ms")
        began = time.perf_counter()
        try:
            gdb.wait(patience)
            figure = (
                f"{time.perf_counter() - began:.1f} s"
                if "hit Breakpoint" in "".join(lines)
                else "it missed it"
            )
        except subprocess.TimeoutExpired:
            figure = f"not hit in {patience:.0f} s"
            inferiors = Path(f"/proc/{gdb.pid}/task/{gdb.pid}/children").read_text().split()
            subprocess.run(["kill", "-KILL", *inferiors, str(gdb.pid)], check=False)
        report("cuda-gdb continue to that condition", figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewarp", default="rewarp", help="the binary to time")
    parser.add_argument(
        "--patience", type=float, default=25, help="seconds for cuda-gdb's breakpoint; 0 leaves cuda-gdb out"
    )
    arguments = parser.parse_args()
    print(subprocess.check_output(["nvidia-smi", "-L"], text=True).split(" (")[0])
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)

        def record(trace: str, flags: list[str], *words: str) -> Path:
            program = folder / trace
            subprocess.run(["nvcc", "-arch=native", SOURCE, *flags, "-o", program], check=True)
            command = [arguments.rewarp, "record", "--device", "gpu", "-o", f"{program}.rwp", program, *words]
            subprocess.run(command, check=True, capture_output=True)
            return program.with_suffix(".rwp")

        wide = pool.submit(record, "wide", ["-g", "-G"])
        long = pool.submit(record, "long", ["-g", "-G"], str(LONG_ROUNDS))
        product = pool.submit(record, "product", ["-DPRODUCT", "-lcublas"])
        traces = [recording.result() for recording in (wide, long, product)]
        for measure, trace in zip((time_wide, time_long, time_product), traces, strict=True):
            measure(arguments.rewarp, trace)
        if arguments.patience:
            time_cuda_gdb(folder / "wide", arguments.patience)


if __name__ == "__main__":
    main()
