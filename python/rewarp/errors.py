"""Exceptions and warnings. A trace can still be used after any of them."""

import inspect
import warnings


class Error(Exception):
    """The base of rewarp's exceptions."""


class TraceError(Error):
    """The file is missing, is no trace, or is damaged."""


class LaunchError(Error, LookupError):
    """The trace has no such launch."""


class AddressError(Error, LookupError):
    """The program had no such memory at that moment, or a pack has left it out."""


class ReplayError(Error):
    """Replay cannot get there: an earlier launch fails, inputs were dropped, or the device will not do."""


class DebuggerError(Error):
    """There is no such thread, line or variable, or an expression is wrong."""


class RewarpWarning(UserWarning):
    """What the `rewarp` command would say on standard error, such as that a trace is incomplete."""


class TrustWarning(RewarpWarning):
    """What was just returned may not be what the recorded run had."""


def warn(warning: RewarpWarning) -> None:
    """Blames the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
