"""The Python package. The interpreter that runs the checks must be able to import it from the wheel."""

import sys
from collections.abc import Callable

from harness import Check, require


def tensors(check: Check) -> None:
    command = [sys.executable, "torch_saved_tensors.py"]
    printed = check.record(*command).out
    require(printed == "snapshot True\n", f"the program printed {printed!r}")
    causes = [it["cause"] for it in check.report("info")["triggers"]]
    require("snapshot" in causes, f"the triggers are {causes}")
    check.notes.extend(check.run(*command, check.trace).out.splitlines())


CHECKS: dict[str, Callable[[Check], None]] = {"python-tensors": tensors}
