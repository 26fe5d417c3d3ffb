"""Reads the table of driver functions from its source."""

import re
from pathlib import Path

TABLE = Path(__file__).resolve().parents[2] / "cuda/driver/src/table.rs"


def classes() -> dict[str, list[str]]:
    """The names in each class. Those that rewarp itself calls are queries too."""
    parts = re.findall(r"^ +(recorded|called|query|unsupported) \{(.*?)\}", TABLE.read_text(), re.M | re.S)
    names = {kind: re.findall(r"\bcu[A-Z]\w+", text) for kind, text in parts}
    names["query"] += names.pop("called")
    return {kind: sorted(functions) for kind, functions in names.items()}
