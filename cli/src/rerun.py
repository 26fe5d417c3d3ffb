"""Loaded into gdb by `rewarp rerun --gdb`: a stop inside a CUDA call selects the frame that made the call."""

import re
from contextlib import suppress
from typing import Any

import gdb  # type: ignore[import-untyped,import-not-found,unused-ignore]

# The toolkit's wrappers, and what nvcc generates around a launch.
TOOLKIT = re.compile(r"(__wrapper)?__device_stub_|(__)?cuda[A-Z]|cu[A-Z]")
TRAP = b"\xcc"


def is_the_programs(frame: Any) -> bool:
    name, inner = frame.name() or "", frame.newer()
    # nvcc gives the caller of a kernel's stub the kernel's own name.
    stub = (inner and inner.name()) or ""
    is_kernel = "__device_stub_" in stub and re.split(r"[<(]", name)[0].split("::")[-1] in stub
    return frame.find_sal().symtab is not None and not is_kernel and not TOOLKIT.match(name)


def select_caller(_event: Any) -> None:
    frame = gdb.newest_frame()
    is_in_shim = (gdb.solib_name(frame.pc()) or "").endswith("/librewarp-shim.so")
    if is_in_shim and bytes(gdb.selected_inferior().read_memory(frame.pc() - 1, 1)) == TRAP:
        while frame is not None and not is_the_programs(frame):
            frame = frame.older()
        if frame is not None:
            frame.select()
            gdb.execute("frame")


gdb.events.stop.connect(select_caller)
# cuda-gdb would warn of every question of the shim's that the driver says no to.
with suppress(gdb.error):
    gdb.execute("set cuda driver_logs off")
