"""Ask questions of a recording of a CUDA program.

>>> import rewarp
>>> with rewarp.open("run.rwp") as trace:
...     print(trace.explain())
"""

from . import _native
from ._native import __version__
from .answers import Checked, Defect, Diff, Explanation, Link, Parting, Place
from .debugger import Debugger, Frame, Stop, Value
from .errors import (
    AddressError,
    DebuggerError,
    Error,
    LaunchError,
    ReplayError,
    RewarpWarning,
    TraceError,
    TrustWarning,
)
from .launches import Launch, Launches
from .memory import Argument, Buffer, Contents, State, Tensor
from .trace import Trace
from .trust import Trust

open = Trace


def snapshot() -> bool:
    """In a program under `rewarp record`, keeps a checkpoint and the last iterations in its trace.

    It waits until they are written, and tells whether the checkpoint came. In a program that is not being
    recorded, or has not yet used the GPU, it returns False at once.
    """
    return _native.snapshot()


__all__ = [
    "AddressError",
    "Argument",
    "Buffer",
    "Checked",
    "Contents",
    "Debugger",
    "DebuggerError",
    "Defect",
    "Diff",
    "Error",
    "Explanation",
    "Frame",
    "Launch",
    "LaunchError",
    "Launches",
    "Link",
    "Parting",
    "Place",
    "ReplayError",
    "RewarpWarning",
    "State",
    "Stop",
    "Tensor",
    "Trace",
    "TraceError",
    "Trust",
    "TrustWarning",
    "Value",
    "__version__",
    "open",
    "snapshot",
]
