"""Secrets reach no core, and a saved copy has no host memory, with the real driver in the process."""

import json
import sys
from collections.abc import Callable

from checks import BUILDS
from harness import Check, require

TOKEN = "QxZ7wKpL2vRt9YbN4mHs8JdF3gCe6AuW5oXi1kTq"
PASSWORD = "Vh7-rPw_Lk"


def is_blanked(check: Check, *command: str) -> None:
    env, core = {"API_TOKEN": TOKEN}, f"{check.name}.core"
    recorded = check.record(*command, f"--token={TOKEN}", env=env, host=True).out
    require(TOKEN in recorded, f"the program printed {recorded!r}")
    check.report("core", "-o", core)
    texts = [json.dumps(check.report(name)).encode() for name in ("info", "log")]
    for data in [(check.bench.folder / core).read_bytes(), *texts]:
        require(b"*" * len(TOKEN) in data, "nothing is blanked")
        for secret in (TOKEN[:15], TOKEN[-15:], PASSWORD):
            require(all(secret.encode(it) not in data for it in ("utf-8", "utf-32-le")), f"{secret} is kept")

    bare = f"{check.name}-saved.rwp"
    check.debug([f"save {bare}"])
    saved = json.loads(check.rewarp("info", bare, "--json").out)
    require(saved["histories"] and not saved["host"]["checkpoint_launches"], f"{saved}")
    again = check.rewarp("rerun", bare, "--", *command, f"--token={TOKEN}", env=env).out
    require(again == recorded, f"recorded:\n{recorded}\nrerun:\n{again}")


def native(check: Check) -> None:
    (check.bench.folder / "password").write_text(PASSWORD)
    is_blanked(check, check.build("secrets.cu", *BUILDS["debug"]), "password")


def pytorch(check: Check) -> None:
    script = "import os, torch; print(os.environ['API_TOKEN'], torch.ones(8, device='cuda').sum().item())"
    is_blanked(check, sys.executable, "-c", script)


CHECKS: dict[str, Callable[[Check], None]] = {"secrets-native": native, "secrets-pytorch": pytorch}
