"""Adds the `rewarp` command and the native module to the wheel.

It builds them with cargo, unless REWARP_BUILT_COMMAND and REWARP_BUILT_MODULE name two of one build.
"""

import json
import os
import subprocess
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def build(root: str) -> tuple[str, str]:
    command = ["cargo", "build", "--locked", "--package", "rewarp-python"]
    command += ["--profile", os.environ.get("REWARP_PROFILE", "release")]
    command += ["--message-format", "json-render-diagnostics"]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout
    files = [path for line in output.splitlines() for path in json.loads(line).get("filenames", ())]
    by_name = {os.path.basename(path): path for path in files}
    return by_name["rewarp-for-wheel"], by_name["librewarp_python.so"]


class NativeParts(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise ValueError("rewarp has native parts, so it cannot be installed with --editable")
        if "REWARP_BUILT_COMMAND" in os.environ:
            command, module = os.environ["REWARP_BUILT_COMMAND"], os.environ["REWARP_BUILT_MODULE"]
        else:
            command, module = build(self.root)
        build_data["shared_scripts"][command] = "rewarp"
        build_data["force_include"][module] = "rewarp/_native.abi3.so"
        build_data["tag"] = f"cp310-abi3-{sysconfig.get_platform().replace('-', '_')}"
        build_data["pure_python"] = False
