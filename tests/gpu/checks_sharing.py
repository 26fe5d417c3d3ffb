"""Packs, trials of rebuilt kernels, and replay under NVIDIA's tools."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import Check, require, require_in_order

SOURCE = "illegal_access_late.cu"
OPTIMISED = ("-O2", "-lineinfo", "NATIVE")
STOP = f"launch 6273 bin_particles#3136 block (10,0,0) thread (181,0,0) at {SOURCE}:34"
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "REWARP_NVDISASM": "/nonexistent", "PATH": "/nonexistent"}


def pack(check: Check, name: str, *arguments: str) -> Any:
    return json.loads(check.rewarp("pack", check.trace, "-o", name, "--json", *arguments).out)


def step_with_no_gpu(check: Check, name: str) -> str:
    """Goes five instructions back and forwards again, in a folder that has nothing but the pack."""
    folder = check.bench.folder / f"{name}.elsewhere"
    folder.mkdir()
    shutil.copy(check.bench.folder / name, folder)
    commands = ["stepi 5", "print $pc", "reverse-stepi 5", "print $pc", "stepi 5", "print $pc"]
    flags = [word for command in [*commands, "info registers"] for word in ("-ex", command)]
    shell = f'cd "{folder}" && exec "$@"'
    words: list[str | Path] = [
        check.bench.rewarp,
        "debug",
        name,
        "--batch",
        "-ex",
        "reverse-stepi 10",
        *flags,
    ]
    out = check.run("/bin/sh", "-c", shell, "sh", *words, env=NO_GPU).out
    there, back, again = re.findall(r"^\$\d = (.*)$", out, re.MULTILINE)
    require(there == again != back, f"the steps do not retrace each other:\n{out[-1500:]}")
    return out


def mended(check: Check) -> str:
    text = (check.bench.folder / SOURCE).read_text()
    source = Path(check.bench.folder / f"{check.name}-mended.cu")
    source.write_text(text.replace("// CAUSE", "if (x < 0) x += d->length;"))
    return check.build(source.name, "-cubin", *OPTIMISED)


def pack_pytorch(check: Check) -> None:
    printed = check.record("python3", "torch_bad_index.py", status=1).out
    resident = int(re.findall(r"(\d+) bytes resident", printed)[-1])
    require(resident > 1 << 30, f"only {resident} bytes were resident")
    packed = pack(check, "torch-pack.rwp", "--launch", "fault", "--without", "stacks")
    require(packed["bytes"] < 10 << 20, f"the pack has {packed['bytes']} bytes")
    require(packed["left_out_bytes"] > 1 << 30 and len(packed["discloses"]["images"]) == 1, f"{packed}")
    require(not packed["discloses"]["sources"], "a library kernel has no sources")
    shutil.copy(
        check.bench.folder / "torch-pack.rwp", check.bench.folder / "fixtures/torch_bad_index-pack.rwp"
    )
    out = step_with_no_gpu(check, "torch-pack.rwp")
    require(f"launch {packed['first_launch']} " in out and "at::native::" in out, out[:1500])
    check.notes.append(f"{resident >> 20} MiB resident, a pack of {packed['bytes'] >> 10} KiB")

    # cuBLAS reads its operands through tensor maps, which probes do not follow.
    launches = [it for it in check.report("log") if it["kind"] == "launch"]
    product = next(it for it in launches if re.search("gemm|nvjet", it["symbol"]))
    packed = pack(check, "product-pack.rwp", "--launch", str(product["launch"]))
    require(packed["discloses"]["memory_bytes"] < 2 << 20 and packed["bytes"] < 10 << 20, f"{packed}")
    require(packed["standing"] != "diverged" and not packed["mismatch"], f"{packed}")
    step_with_no_gpu(check, "product-pack.rwp")
    check.notes.append(f"{product['kernel'][:30]} packs in {packed['bytes'] >> 10} KiB")


def pack_and_mend(check: Check) -> None:
    check.record(check.build(SOURCE, *OPTIMISED), status=1)
    name = "fixtures/illegal_access_late-pack.rwp"
    packed = pack(check, name, "--launch", "6272..6273", "--without", "stacks")
    require(packed["bytes"] < 200 << 10, f"the pack has {packed['bytes']} bytes")
    shutil.copy(check.bench.folder / name, check.bench.folder / "late.rwp")
    require(STOP in step_with_no_gpu(check, "late.rwp"), "it does not open at the fault")

    for part in (mend, get_variables, sanitize, report):
        part(check, name)
    check.notes.append(f"a pack of {packed['bytes'] >> 10} KiB")


def mend(check: Check, name: str) -> None:
    tried = json.loads(
        check.rewarp("replay", name, "--device", "gpu", "--image", mended(check), "--json").out
    )
    require(tried["failure"] is None and tried["recorded_failure"]["launch"] == 6273, f"{tried}")
    (change,) = tried["changes"]
    offset = int(change["address"], 16) - int(change["allocation"]["address"], 16)
    require(
        (offset, change["recorded"], change["trial"]) == (4 * 2741, "0xbc000000", "0x427ff800"), f"{change}"
    )


def get_variables(check: Check, name: str) -> None:
    image = check.build(SOURCE, "-cubin", "-G", "NATIVE")
    session = check.rewarp("debug", name, "--image", image, "--batch", "-ex", "print cell").out
    require_in_order(session, "not the recorded run", STOP, "$1 = 4294967295")


def report(check: Check, _: str) -> None:
    page = json.loads(check.rewarp("report", check.trace, "--device", "gpu", "-o", "late.html", "--json").out)
    require(page["buffers"][0]["samples"][-1]["least"] == -0.0078125, f"{page}")
    require_in_order((check.bench.folder / "late.html").read_text(), "bin_particles#3136", "advect#3136")


def sanitize(check: Check, name: str) -> None:
    saved = check.rewarp("debug", name, "--batch").out
    out = check.run(
        "compute-sanitizer", check.bench.rewarp, "replay", name, "--launch", "6273", status=None
    ).out
    require_in_order(out, "Invalid __global__ atomic of size 4", "by thread (181,0,0) in block (10,0,0)")
    require_in_order(out, "is out of bounds", "bin_particles", f"{SOURCE}:34")
    (address,) = re.findall(r"(0x[0-9a-f]+) is out of bounds", out)
    require(address in saved and out.count("Invalid __global__") == 1, f"{address} is not in:\n{saved}")


def one_launch_under_tools(check: Check) -> None:
    check.record(check.build(SOURCE, *OPTIMISED), status=1)
    replay: list[str | Path] = [check.bench.rewarp, "replay", check.trace, "--launch"]
    commands = ["set cuda break_on_launch application", "run", "continue"]
    flags = [word for command in commands for word in ("-ex", command)]
    with ThreadPoolExecutor() as pool:
        profile = pool.submit(check.run, "ncu", "--metrics", "launch__grid_size", *replay, "6272")
        out = check.run("cuda-gdb", "-batch", *flags, "--args", *replay, "6273", status=None).out
    profiled = re.findall(r'==PROF== Profiling "(\w+)', profile.result().out)
    require(profiled == ["advect"], f"ncu saw {profiled}")
    require_in_order(out, "bin_particles", "CUDA Exception: Warp Illegal Address", "block (10,0,0)")
    require("advect" not in out, "cuda-gdb saw another launch")


def pack_overtaking(check: Check) -> None:
    """The reply ran before the encoding that was launched first, and so read a stale value."""
    check.record(check.build("missing_stream_wait.cu", *OPTIMISED), "4", status=1)
    name = "fixtures/missing_stream_wait-pack.rwp"
    packed = pack(
        check, name, "--launch", "encode_request#96..build_reply#97", "--no-history", "--without", "stacks"
    )
    require(packed["standing"] == "verified" and packed["mismatch"] is None, f"{packed}")
    replayed = json.loads(check.rewarp("replay", name, "--device", "gpu", "--json").out)
    require((replayed["standing"], replayed["launches"]) == ("verified", 4), f"{replayed}")


CHECKS = {
    "pack-pytorch": pack_pytorch,
    "pack-and-mend": pack_and_mend,
    "pack-overtaking": pack_overtaking,
    "tools-one-launch": one_launch_under_tools,
}
FAULTING = ["pack-pytorch", "pack-and-mend"]
# ncu holds the GPU while it profiles, and beside other processes streams overtake each other elsewhere.
ALONE = ("tools-one-launch", "pack-overtaking")
