"""Finds the `rewarp` command that was installed with this package. Replay runs in a process of that."""

import functools
from pathlib import Path

from . import _native
from .errors import Error


def find() -> Path:
    """One on PATH may be of another version, with which the native module could not talk."""
    # It takes long to import, and a recorded program needs none of this.
    from importlib import metadata

    packages = Path(__file__).parent.parent
    # `pip install --target` puts it here, and records another place.
    places = [packages / "bin" / "rewarp"]
    for distribution in metadata.distributions(name="rewarp", path=[str(packages)]):
        places += [Path(it.locate()) for it in distribution.files or () if it.match("bin/rewarp")]
    for place in places:
        if place.is_file():
            return place
    raise Error(f"the `rewarp` command that belongs to {packages / 'rewarp'} is missing; reinstall the wheel")


@functools.cache
def prepare() -> None:
    _native.set_program(find())
