"""Checks Debug Adapter Protocol messages against the protocol's JSON schema, and prints how many there were.

    validate.py [FILE...]

Each file, or else standard input, holds messages as they were sent, with their headers. It needs jsonschema, and
debugpy, in whose wheel Microsoft ships the schema.
"""

import importlib
import importlib.metadata
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SCHEMA = "debugpy/_vendored/pydevd/_pydevd_bundle/_debug_adapter/debugProtocol.json"
HEADER = re.compile(rb"Content-Length: (\d+)\r\n\r\n")


def messages(stream: bytes) -> Iterator[Any]:
    at = 0
    while at < len(stream):
        header = HEADER.match(stream, at)
        if header is None:
            sys.exit(f"there is no header at {stream[at : at + 60]!r}")
        at = header.end() + int(header[1])
        yield json.loads(stream[header.end() : at])


def definition_of(message: Any) -> str:
    if message.get("success") is False:
        return "ErrorResponse"
    name: str = message.get("command") or message["event"]
    return f"{name[0].upper()}{name[1:]}{message['type'].capitalize()}"


def main() -> None:
    validator = importlib.import_module("jsonschema").Draft4Validator
    schema = json.loads(
        Path(str(importlib.metadata.distribution("debugpy").locate_file(SCHEMA))).read_bytes()
    )
    streams = [Path(name).read_bytes() for name in sys.argv[1:]] or [sys.stdin.buffer.read()]
    found = [message for stream in streams for message in messages(stream)]
    for message in found:
        name = definition_of(message)
        for error in validator({**schema, "$ref": f"#/definitions/{name}"}).iter_errors(message):
            sys.exit(f"not a {name}, at {error.json_path}: {error.message}\n{message}")
    print(f"{len(found)} messages fit the schema")


if __name__ == "__main__":
    main()
