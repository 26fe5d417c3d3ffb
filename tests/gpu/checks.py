"""The checks that need a GPU."""

import json
import re
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

from fidelity import require_faithful, require_verified
from harness import Check, require, require_in_order

BUILDS = {
    "debug": ("-g", "-G", "NATIVE"),
    "optimised": ("-O2", "-lineinfo", "NATIVE"),
    # With no -arch, the driver compiles the PTX.
    "jit-debug": ("-g", "-G"),
    "jit": ("-O2", "-lineinfo"),
}
LIBRARIES = ("libraries.cu", "NATIVE", "-lcublas", "-lcufft")
FRAMEWORKS = ("triton", "cupy", "numba", "jax", "torch-graph")
SESSIONS = 6
IDENTICAL = "probed output is bit-identical"
SAME_FAULT = "the probed run fails as the plain run does"


def require_every_kernel_steps(check: Check) -> None:
    last_of = {entry["symbol"]: entry["launch"] for entry in check.report("log") if entry["kind"] == "launch"}
    visits = [[f"launch {launch}", "stepi 5", "reverse-stepi"] for launch in sorted(last_of.values())]
    shares = [visits[first::SESSIONS] for first in range(min(SESSIONS, len(visits)))]
    with ThreadPoolExecutor(SESSIONS) as pool:
        out = "".join(pool.map(lambda share: check.debug(list(chain(*share)), "--launch", "0"), shares))
    states = re.findall(r"State before launch .*", out)
    wrong = [state for state in states if IDENTICAL not in state or "diverged" in state]
    require(len(states) >= len(last_of) and not wrong, "\n".join(wrong))
    check.notes.append(f"{len(last_of)} kernels probed bit-identically")


def illegal_access(check: Check, build: str) -> None:
    check.record(check.build("illegal_access_late.cu", *BUILDS[build]), status=1)
    at = "launch 6273 bin_particles#3136 block (10,0,0) thread (181,0,0) at illegal_access_late.cu:"
    fixture = None if build == "jit" else f"illegal_access_late-{build}"
    if build.endswith("debug"):
        commands = ["print cell", "reverse-next", "reverse-next", "info locals", "print x", "next"]
        out = check.debug(commands, fixture=fixture)
        answers = ["= 4294967295", at + "34", at + "33", "cell = <not yet set", "= -0.0078125", at + "34"]
        require_in_order(out, SAME_FAULT, "1 thread offended", at + "34", *answers)
    else:
        out = check.debug(["reverse-next 3", "reverse-stepi", "stepi", "continue"], fixture=fixture)
        require_in_order(out, SAME_FAULT, at + "34", at, at, at, at + "34")
        require(len(set(re.findall(r"late\.cu:(\d+)", out))) > 1, "it never left line 34")
    failure = check.report("replay")["failure"]
    require(failure["launch"] == 6273, f"replay: {failure}")


def libraries(check: Check) -> None:
    require_faithful(check, check.build(*LIBRARIES))
    require_every_kernel_steps(check)


def pytorch(check: Check) -> None:
    require_faithful(check, sys.executable, "torch_training.py")


def pytorch_kernels(check: Check) -> None:
    check.record(sys.executable, "torch_training.py")
    require_every_kernel_steps(check)


def launch_sites(check: Check) -> None:
    check.record(sys.executable, "torch_nvtx.py")
    lines = (check.bench.folder / "torch_nvtx.py").read_text().splitlines()
    place = {text.split("# ")[-1]: f"torch_nvtx.py:{number}" for number, text in enumerate(lines, 1)}
    launches = [entry for entry in check.report("log") if entry["kind"] == "launch"]
    seen = [(it["place"], [r["name"] for r in it["nvtx"] if r["domain"] is None]) for it in launches]
    forward = [ranges for at, ranges in seen if at == place["FORWARD"]]
    require(forward and all(ranges[:2] == ["step", "forward"] for ranges in forward), f"places: {seen}")
    require(seen[-1] == (place["AFTER"], []) and all(at for at, _ in seen), f"places: {seen}")
    backward = [str(it["host_stack"]) for it in launches if not it["python_stack"]]
    require(backward and all("torch::autograd::Engine" in it for it in backward), f"stacks: {backward[:1]}")
    require_in_order(check.rewarp("info", check.trace).out, f"from {place['FORWARD']}")
    check.notes.append(f"{len(launches)} launches from {len({at for at, _ in seen})} places")


def framework(check: Check, name: str) -> None:
    require_faithful(check, sys.executable, "frameworks.py", name)
    require_every_kernel_steps(check)


def graphs(check: Check) -> None:
    require_faithful(check, check.build("graphs.cu", *BUILDS["optimised"]))
    require_every_kernel_steps(check)


def managed(check: Check) -> None:
    """It runs only under the recorder, and checks its own results."""
    out = check.record(check.build("managed.cu", "NATIVE", "-DLIBRARIES", "-lcublas")).out
    require(out == "ok\n", out)
    require_verified(check)
    require_every_kernel_steps(check)


def pytorch_assert(check: Check) -> None:
    check.record(sys.executable, "frameworks.py", "torch-assert", status=1)
    out = check.debug(["step", "reverse-stepi 20", "backtrace"])
    require_in_order(out, SAME_FAULT, "a failed assertion", "has ended")


def values(check: Check) -> None:
    check.record(check.build("values.cu", *BUILDS["debug"]))
    lines = (check.bench.folder / "values.cu").read_text().splitlines()
    for mark, name, value in [
        ("ASSIGNED", "both", "false"),
        ("FLIPPED", "given", "false"),
        ("TESTED", "flag", "true"),
    ]:
        line = next(number for number, text in enumerate(lines, 1) if text.endswith(mark))
        require_in_order(
            check.debug([f"break {line}", "continue", f"print {name}"], "--launch", "0"), f"$1 = {value}"
        )


def ranks(check: Check) -> None:
    """Each rank gets a trace of its own, whether mpirun starts rewarp or rewarp starts mpirun."""
    program = check.build("unruly.cu", *BUILDS["optimised"])
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    record = [str(check.bench.rewarp), "record", "-o"]
    for name, command in [
        ("inner", [*mpirun, *record, "inner.rwp"]),
        ("outer", [*record, "outer.rwp", *mpirun]),
    ]:
        check.run(*command, program)
        for rank in (0, 1):
            report = json.loads(check.rewarp("replay", f"{name}.rank{rank}.rwp", "--json").out)
            require((report["standing"], report["launches_verified"]) == ("verified", 100), str(report))


def driver_api(check: Check) -> None:
    program = check.build("driver_api.cu", "-x", "c++", "-cudart", "none", "-lcuda")
    for form in ("-ptx", "-cubin", "-fatbin"):
        require_faithful(check, program, check.build("driver_api.cu", form, "NATIVE"))


def across_devices(check: Check) -> None:
    """A GPU's trace replays on the emulator but for rounding, and the emulator's replays on the GPU."""
    check.record(check.build("rounding.cu", *BUILDS["optimised"]))
    check.debug([], fixture="rounding-optimised")
    found = json.loads(check.rewarp("replay", check.trace, "--json", "--device", "cpu", status=1).out)
    require(found["divergence"]["drift"], f"{found}")
    program = check.build("illegal_access_late.cu", *BUILDS["debug"], "-cudart", "shared")
    check.rewarp("record", "--device", "cpu", "-o", check.trace, program, status=1)
    require_in_order(check.debug(["print cell"]), "bin_particles#3136 block (10,0,0)", "= 4294967295")


def register_dumps(text: str) -> list[dict[str, int]]:
    """Each `info registers` of cuda-gdb or rewarp, with the pc as an offset in the kernel."""
    dumps: list[dict[str, int]] = []
    for name, value in re.findall(r"^(pc|U?[RP]\d+) +(0x[0-9a-f]+)", text, re.MULTILINE):
        if name == "pc":
            dumps.append({})
        dumps[-1][name] = int(value, 16)
    return [{**dump, "pc": dump["pc"] - dumps[0]["pc"]} for dump in dumps]


def gemm_registers(check: Check) -> None:
    """cuda-gdb steps the very run that is recorded, so pointers have the same values in both."""
    steps = 200
    debugger = ["cuda-gdb", "-batch", "-x", "step_gemm.gdb", check.build(*LIBRARIES)]
    live = register_dumps(check.record(*debugger).out)
    launch = str(check.report("log", "--kernel", "gemm")[0]["launch"])
    walk = ["stepi", "info registers"] * steps + ["reverse-stepi", "info registers"] * steps
    out = check.debug(["info registers", *walk], "--launch", launch)
    require(re.search(f"(recorded|verified); {IDENTICAL}", out), out[:500])
    require(check.report("replay", "--launch", launch)["standing"] == "verified", "the plain run diverges")
    ours = register_dumps(out)
    require(len(live) == steps + 1 and len(ours) == 2 * steps + 1, f"{len(live)} and {len(ours)} dumps")
    require(ours == ours[::-1], "the way back differs from the way there")
    for step, (theirs, mine) in enumerate(zip(live, ours, strict=False)):
        wrong = {name: (value, theirs.get(name)) for name, value in mine.items() if theirs.get(name) != value}
        require(not wrong, f"step {step}, rewarp and cuda-gdb: {wrong}")
        missed = [name for name, value in theirs.items() if name not in mine and value != live[0][name]]
        require(not missed, f"step {step}: cuda-gdb saw {missed} change, and rewarp did not")
    check.notes.append(f"{sum(map(len, ours[: steps + 1]))} values equal to cuda-gdb's")


def device_assert(check: Check, build: str) -> None:
    check.record(check.build("device_assert.cu", *BUILDS[build]), status=1)
    at = "launch 3 check_sorted#3 block (2,0,0) thread (5,0,0) at device_assert.cu:"
    commands = ["step", "reverse-step", "reverse-step", "cuda thread 6", "launch 2", "step"]
    out = check.debug(commands, fixture=f"device_assert-{build}")
    require_in_order(
        out, SAME_FAULT, at + "14", "has ended", at, "thread (6,0,0)", IDENTICAL, "check_sorted#2"
    )


def virtual_call(check: Check, build: str) -> None:
    check.record(check.build("virtual_call_host_vtable.cu", *BUILDS[build]), status=1)
    require(check.report("replay", "--launch", "shade_pixels#87")["standing"] == "verified", "frame 87")
    good = ["launch shade_pixels#87", "cuda block 6 thread 9", "break 49", "continue", "delete"]
    out = check.debug(
        [*good, *["step", "backtrace"] * 4], fixture=f"virtual_call-{build}" if "jit" not in build else None
    )
    at = "block (6,0,0) thread (9,0,0) at virtual_call_host_vtable.cu:"
    require_in_order(
        out, SAME_FAULT, f"shade_pixels#137 {at}49", IDENTICAL, f"shade_pixels#87 {at}31", "Glass::shade"
    )
    require("diverged" not in out, out)


def features(check: Check, build: str) -> None:
    flags = ("-O2", "-rdc=true", "NATIVE") if build == "separate" else BUILDS[build]
    require_faithful(check, check.build("features.cu", *flags))
    commands = [
        "continue",
        "launch 1",
        "cuda block 1 thread 6",
        "continue",
        "launch 0",
        "launch 6",
        "continue",
    ]
    out = check.debug(commands, fixture=f"features-{build}" if "jit" not in build else None)
    require(out.count(IDENTICAL) == out.count("State before") >= 4 and "diverged" not in out, out)


def fault(check: Check, build: str, kind: str, cause: str) -> None:
    check.record(check.build("features.cu", *BUILDS[build]), kind, status=1)
    out = check.debug(["reverse-stepi 3", "continue"], "--timeout", "5")
    require_in_order(
        out, SAME_FAULT, "1 thread offended", cause, "everything#11 block (1,0,0) thread (36,0,0)"
    )


def many_offenders(check: Check, kind: str) -> None:
    check.record(check.build("unruly.cu", *BUILDS["optimised"]), kind)
    out = check.debug(["reverse-stepi", "cuda block 1", "continue"], "--timeout", "5")
    require_in_order(out, SAME_FAULT, "threads offended", "block (3,0,0) thread (7,0,0)", "block (1,0,0)")


def endings(check: Check) -> None:
    program = check.build("unruly.cu", *BUILDS["optimised"])
    crashing = check.build("host_segfault_late.cu", *BUILDS["optimised"])
    for command, number, launches in [
        ([program, "abort"], signal.SIGABRT, 100),
        ([program, "kill"], signal.SIGKILL, 100),
        ([crashing], signal.SIGSEGV, 5202),
    ]:
        check.record(*command, status=-number)
        info, replay = check.report("info"), check.report("replay")
        require(info["ending"] == {"kind": "signalled", "signal": number}, f"{info['ending']}")
        require(info["launches"] == replay["launches"] == launches and not info["damage"], f"{info}")


def divergence(check: Check) -> None:
    check.record(check.build("unruly.cu", *BUILDS["optimised"]), "clock", options=["--no-results"])
    found = check.report("replay", status=1)["divergence"]
    require(found["label"] == "stamp#0" and "byte 1200 of the 2048" in found["difference"], f"{found}")
    require("diverged" in check.debug([], "--launch", "60"), "the debugger does not say that it diverged")


def long_threads(check: Check) -> None:
    check.record(check.build("unruly.cu", *BUILDS["optimised"]), "long")
    out = check.debug(["continue", "cuda thread 200", "continue", "reverse-stepi"])
    require(out.count("has ended") == 2 and IDENTICAL in out, out)


def endless_kernel(check: Check) -> None:
    check.record(check.build("unruly.cu", *BUILDS["optimised"]), "spin")
    failure = check.report("replay", "--timeout", "1")["failure"]
    require(failure == {"kind": "timeout", "launch": 100, "label": "spin#0"}, f"{failure}")
    require_in_order(check.debug(["continue"], "--timeout", "1"), "ended in time", "spin#0")


def messages(check: Check) -> None:
    program = check.build("unruly.cu", *BUILDS["optimised"])
    hidden = check.rewarp("record", "--device", "gpu", program, status=2, env={"CUDA_VISIBLE_DEVICES": ""})
    require_in_order(hidden.err, "no CUDA device", "--device cpu")
    require_in_order(check.record("true").err, "never used the GPU")
    require(not (check.bench.folder / check.trace).exists(), "there is a trace of a program with no CUDA")
    require_in_order(check.record("./no-such-program", status=2).err, "cannot run ./no-such-program")
    check.record("sh", "-c", program)
    missing = {"REWARP_NVDISASM": "/no/such/nvdisasm"}
    require_in_order(check.rewarp("debug", check.trace, "--batch", status=2, env=missing).err, "pip install")


FAULTS = {
    "assert": "assert",
    "trap": "trap",
    "misaligned": "misaligned",
    "shared": "shared",
    "call": "call",
    "overflow": "with",
}

FAULTING = ["fault-*", "assert-*", "many-offenders-*", "pytorch-assert", "illegal-access-*", "virtual-call-*"]
FAULTING += ["across-devices", "endless-kernel"]
# cuda-gdb and faults in other processes hold each other up, so these run with nothing beside them.
ALONE = {"gemm-registers"}

CHECKS: dict[str, Callable[[Check], None]] = {
    "pytorch-kernels": pytorch_kernels,
    "gemm-registers": gemm_registers,
    "pytorch": pytorch,
    "launch-sites": launch_sites,
    "libraries": libraries,
    **{f"framework-{name}": partial(framework, name=name) for name in FRAMEWORKS},
    "pytorch-assert": pytorch_assert,
    "managed": managed,
    "graphs": graphs,
    "ranks": ranks,
    "values": values,
    "driver-api": driver_api,
    "across-devices": across_devices,
    **{f"illegal-access-{build}": partial(illegal_access, build=build) for build in BUILDS},
    **{f"assert-{build}": partial(device_assert, build=build) for build in ("debug", "optimised")},
    **{f"virtual-call-{build}": partial(virtual_call, build=build) for build in BUILDS},
    **{f"features-{build}": partial(features, build=build) for build in (*BUILDS, "separate")},
    **{
        f"fault-{kind}-{build}": partial(fault, build=build, kind=kind, cause=cause)
        for kind, cause in FAULTS.items()
        for build in ("debug", "optimised")
    },
    **{f"many-offenders-{kind}": partial(many_offenders, kind=kind) for kind in ("wild", "assert")},
    "endings": endings,
    "divergence": divergence,
    "long-threads": long_threads,
    "endless-kernel": endless_kernel,
    "messages": messages,
}
