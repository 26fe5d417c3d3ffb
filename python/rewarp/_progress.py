"""What a long call shows meanwhile. The native module calls this on the caller's own thread."""

import sys
import threading

from .errors import RewarpWarning, warn

# In seconds: when the first line comes, and how often the next.
IN_PLACE = (1.0, 0.25)
IN_A_LOG = (10.0, 60.0)


class Listener(threading.local):
    def __init__(self, shows_progress: bool) -> None:
        self.shows_progress = shows_progress
        self.shown_at: float | None = None
        self.width = 0

    def warn(self, message: str) -> None:
        self.clear()
        warn(RewarpWarning(message))

    def show(self, what: str, seconds: float, progress: tuple[int, int] | None) -> None:
        if not self.shows_progress or sys.stderr is None:
            return
        # A notebook is no terminal, but it too draws over a line.
        is_in_place = sys.stderr.isatty() or "ipykernel" in sys.modules
        delay, period = IN_PLACE if is_in_place else IN_A_LOG
        if seconds < (delay if self.shown_at is None else self.shown_at + period):
            return
        self.shown_at = seconds
        line = f"rewarp: {what}: {seconds:.0f} s"
        if progress:
            line += ", replaying launch {} of {}".format(*progress)
        if is_in_place:
            self.width = max(self.width, len(line))
        print(f"\r{line:{self.width}}" if is_in_place else f"{line}\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self.width:
            print(f"\r{'':{self.width}}\r", end="", file=sys.stderr, flush=True)
        self.shown_at, self.width = None, 0
