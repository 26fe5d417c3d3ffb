"""Steps through a launch, forwards and backwards."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from . import _native
from ._handle import Handle
from .answers import Place
from .errors import RewarpWarning, warn
from .trust import Trust, warn_unless_exact

Index = int | Sequence[int]
"""X, (X, Y) or (X, Y, Z)."""


@dataclass(frozen=True)
class Frame:
    function: str
    file: str | None
    line: int | None
    instruction: str
    """The one about to be executed; for a caller, its call."""
    offset: int


@dataclass(frozen=True)
class Stop:
    """Where the debugger is. `Debugger.go_to` comes back here."""

    reason: Literal["arrived", "breakpoint", "watchpoint", "left_scope", "start", "end", "fault"]
    breakpoint: int | None
    launch: int
    label: str
    block: tuple[int, int, int]
    thread: tuple[int, int, int]
    step: int
    frame: Frame
    trust: Trust
    notes: tuple[str, ...]
    """What the movement met on its way, or may have missed."""


@dataclass(frozen=True)
class Value:
    text: str
    """As `print` shows it at the prompt."""
    number: bool | int | float | None
    """None for a record or an array, and for a value that the history does not have."""
    caveats: tuple[str, ...]
    trust: Trust

    def __str__(self) -> str:
        return self.text


def triple(index: Index | None) -> tuple[int, int, int] | None:
    if index is None:
        return None
    parts = list(index) if isinstance(index, Sequence) else [operator.index(index)]
    if not 1 <= len(parts) <= 3 or not all(0 <= it < 1 << 32 for it in parts):
        raise ValueError(f"{index} is not X, (X, Y) or (X, Y, Z)")
    x, y, z, *_ = *parts, 0, 0
    return x, y, z


class Debugger:
    """It has the commands of `rewarp debug`. Each movement takes `reverse=True`, and returns its stop."""

    def __init__(self, handle: Handle, native: _native.Debugger) -> None:
        self._handle, self._native = handle, native

    def _stop(self, fields: dict[str, Any]) -> Stop:
        fields |= {name: tuple(fields[name]) for name in ("block", "thread", "notes")}
        stop = Stop(**fields | {"frame": Frame(**fields["frame"]), "trust": Trust(**fields["trust"])})
        warn_unless_exact(stop.trust, f"the history of launch {stop.launch}")
        for note in stop.notes:
            warn(RewarpWarning(note))
        return stop

    def _travel(self, motion: str, count: int, reverse: bool) -> Stop:
        if count < 0:
            raise ValueError("a count cannot be negative; pass reverse=True")
        return self._stop(self._native.travel(motion, reverse, count))

    def where(self) -> Stop:
        return self._stop(self._native.position())

    def step(self, count: int = 1, *, reverse: bool = False) -> Stop:
        """By source lines, into calls."""
        return self._travel("step", count, reverse)

    def next(self, count: int = 1, *, reverse: bool = False) -> Stop:
        """By source lines, over calls."""
        return self._travel("next", count, reverse)

    def stepi(self, count: int = 1, *, reverse: bool = False) -> Stop:
        """By instructions."""
        return self._travel("stepi", count, reverse)

    def finish(self, *, reverse: bool = False) -> Stop:
        """Out of the selected frame."""
        return self._travel("finish", 1, reverse)

    def resume(self, *, reverse: bool = False) -> Stop:
        """To the next hit in any thread, block or launch, as `continue` does."""
        return self._travel("continue", 1, reverse)

    def focus(self, *, block: Index | None = None, thread: Index | None = None) -> Stop:
        """On another thread of this launch."""
        return self._stop(self._native.focus(triple(block), triple(thread)))

    def go_to(self, place: Place | Stop) -> Stop:
        return self._stop(self._native.go_to(place.launch, place.block, place.thread, place.step))

    def break_at(
        self,
        location: str | int,
        condition: str | None = None,
        *,
        block: Index | None = None,
        thread: Index | None = None,
    ) -> int:
        """At a line, `FILE:LINE`, a function or `*OFFSET`. It returns the breakpoint's number."""
        return self._native.add_breakpoint(str(location), condition, triple(block), triple(thread))

    def watch(
        self,
        expression: str,
        condition: str | None = None,
        *,
        on: Literal["change", "read", "access"] = "change",
    ) -> int:
        """It returns the watchpoint's number."""
        return self._native.add_watchpoint(expression, on, condition)

    def delete(self, number: int) -> None:
        """A breakpoint or a watchpoint."""
        self._native.delete(number)

    def backtrace(self) -> list[Frame]:
        """Innermost first."""
        return [Frame(**it) for it in self._native.backtrace()]

    def select_frame(self, number: int) -> None:
        self._native.select_frame(number)

    def evaluate(self, expression: str) -> Value:
        """A C expression, in the selected frame."""
        number, fields = self._native.evaluate(expression)
        return Value(fields["text"], number, tuple(fields["caveats"]), Trust(**fields["trust"]))

    def variables(self) -> dict[str, Value]:
        """The selected frame's arguments and locals."""
        return {name: self.evaluate(name) for name in self._native.names()}
