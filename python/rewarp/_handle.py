"""Keeps a trace open for as long as anything that came from it can still ask it a question."""

import weakref

from . import _native


class Handle:
    def __init__(self, native: _native.Trace) -> None:
        self.native = native
        # This runs at exit too, when nothing else would remove the worker's files.
        weakref.finalize(self, native.close)
