"""An open trace."""

import operator
import os
from pathlib import Path
from typing import Literal, SupportsIndex

from . import _native, _program
from ._handle import Handle
from ._progress import Listener
from .answers import Checked, Diff, Explanation, Place, checked_of, diff_of, explanation_of
from .debugger import Debugger
from .errors import LaunchError
from .launches import Filter, Launch, Launches

LaunchName = Launch | SupportsIndex | str
"""A launch, its number, or `KERNEL#N`, `NAME@STEP`, `last` or `fault`."""


class Trace:
    """A recording. Any thread may use it, and its calls are answered one at a time.

    `device` is where kernels are replayed: by default the GPU, where one fits. A launch that runs for more
    than `timeout` seconds is given up. With `progress`, a long call shows a line on standard error.
    """

    path: Path
    launches: Launches
    replayable: tuple[range, ...]
    """The numbers of the launches whose inputs were kept."""
    ending: str
    """How the program ended, such as `exited with status 1`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: Literal["gpu", "cpu"] | None = None,
        timeout: float | None = None,
        progress: bool = True,
    ) -> None:
        _program.prepare()
        self.path = Path(path)
        self._handle = Handle(_native.Trace(self.path, device, timeout, Listener(progress)))
        summary = self._handle.native.summary()
        self.launches = Launches(self._handle, range(*summary["launches"]), Filter())
        self.replayable = tuple(range(*it) for it in summary["replayable"])
        self.ending = summary["ending"]

    def close(self) -> None:
        """Frees the GPU. Arrays that have been read stay valid."""
        self._handle.native.close()

    def __enter__(self) -> "Trace":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Trace {str(self.path)!r} of {len(self.launches)} launches>"

    def _number(self, launch: LaunchName) -> int:
        if isinstance(launch, Launch):
            if launch._handle is not self._handle:
                raise LaunchError(f"{launch} is of another open trace; give its number or its label")
            return launch.number
        return self._handle.native.resolve(launch if isinstance(launch, str) else str(operator.index(launch)))

    def launch(self, name: LaunchName) -> Launch:
        """By its number, or as `KERNEL#N`, `NAME@STEP`, `last` or `fault`."""
        number = self._number(name)
        return Launches(self._handle, range(number, number + 1), Filter())[0]

    def explain(self, value: float | str | None = None) -> Explanation:
        """What failed, and where the bad value came from; or else where `value` came from.

        `value` is a number that came back from the device. As text, it stands for all that print so.
        """
        return explanation_of(*self._handle.native.explain(None if value is None else str(value)))

    def check(self, launch: LaunchName | None = None, *, seconds: float | None = None) -> Checked:
        """Finds overruns, reads of unwritten memory, and other mistakes that need not fault."""
        number = None if launch is None else self._number(launch)
        return checked_of(*self._handle.native.check(number, seconds))

    def diff(self, other: "Trace", *, tolerance: float | None = None, seconds: float | None = None) -> Diff:
        """Where this run and another first part, and why. Both are replayed with this one's settings.

        Floats count as equal if they differ by at most `tolerance` of their size.
        """
        return diff_of(*self._handle.native.diff(other._handle.native, tolerance, seconds))

    def debug(self, at: LaunchName | Place | None = None) -> Debugger:
        """Moves the trace's one debugger to a launch or a place; by default to the fault, or the end."""
        launch = at.launch if isinstance(at, Place) else at
        number = None if launch is None else self._number(launch)
        debugger = Debugger(self._handle, self._handle.native.debug(number))
        # Either one warns of a history that is not the past.
        if isinstance(at, Place):
            debugger.go_to(at)
        else:
            debugger.where()
        return debugger
