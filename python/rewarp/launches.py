"""Launches, and lazy lists of them."""

import bisect
import dataclasses
import functools
import itertools
import operator
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex, overload

from ._handle import Handle
from .memory import Argument, State, Tensor, tensor_of

# Launches are read from the trace this many at a time: few at first, since a loop may want only one.
FIRST_BATCH = 1 << 10
BATCH = 1 << 18


class Kind(NamedTuple):
    """What many launches have in common."""

    kernel: str
    symbol: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    stream: int
    place: str | None
    nvtx: Sequence[str]
    operator: str | None
    node: str | None
    module: str | None


class Launch:
    """One run of a kernel."""

    __slots__ = ("_handle", "_kind", "nth", "number", "step")

    def __init__(self, handle: Handle, number: int, nth: int, step: int | None, kind: Kind) -> None:
        self._handle = handle
        self.number = number
        self.nth = nth
        self.step = step
        """Of a PyTorch training loop, from 0. It is inferred from the backward passes."""
        self._kind = kind

    @property
    def kernel(self) -> str:
        """Without template arguments and parameters."""
        return self._kind.kernel

    @property
    def symbol(self) -> str:
        return self._kind.symbol

    @property
    def label(self) -> str:
        """`KERNEL#N`"""
        return f"{self.kernel}#{self.nth}"

    @property
    def grid(self) -> tuple[int, int, int]:
        return self._kind.grid

    @property
    def block(self) -> tuple[int, int, int]:
        return self._kind.block

    @property
    def shared_bytes(self) -> int:
        return self._kind.shared_bytes

    @property
    def stream(self) -> int:
        return self._kind.stream

    @property
    def place(self) -> str | None:
        """The host's line that asked for it, such as `train.py:31`; in a backward pass, the forward line."""
        return self._kind.place

    @property
    def nvtx(self) -> tuple[str, ...]:
        """The ranges around it, outermost first."""
        return tuple(self._kind.nvtx)

    @property
    def operator(self) -> str | None:
        """Its framework's innermost, such as `aten::addmm`."""
        return self._kind.operator

    @property
    def node(self) -> str | None:
        """Of autograd, such as `SqrtBackward0`."""
        return self._kind.node

    @property
    def module(self) -> str | None:
        """Such as `layers.2`. The outermost module's path is empty."""
        return self._kind.module

    @property
    def tensors(self) -> list[Tensor]:
        """Those that its arguments point into, in their order."""
        return list(map(tensor_of, self._handle.native.tensors(self.number, True)))

    @property
    def arguments(self) -> list[Argument]:
        return [Argument(*it) for it in self._handle.native.arguments(self.number)]

    @property
    def pointers(self) -> list[int]:
        """The 64-bit words of its arguments, structs too, that point into the program's memory."""
        return self._handle.native.pointers(self.number)

    @property
    def before(self) -> State:
        """Memory as it found it."""
        return State(self._handle, self.number, is_after=False)

    @property
    def after(self) -> State:
        """Memory as it left it."""
        return State(self._handle, self.number, is_after=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Launch) and (self._handle, self.number) == (other._handle, other.number)

    def __hash__(self) -> int:
        return self.number

    def __repr__(self) -> str:
        return f"<Launch {self.number} {self.label!r}>"


@dataclasses.dataclass(frozen=True)
class Filter:
    """A launch must pass every test."""

    kernel: tuple[str, ...] = ()
    place: tuple[str, ...] = ()
    nvtx: tuple[str, ...] = ()
    operator: tuple[str, ...] = ()
    module: tuple[str, ...] = ()
    stream: tuple[int, ...] = ()
    step: tuple[int, ...] = ()


class Launches(Sequence[Launch]):
    """In the order of their calls. They are read from the trace as they are needed.

    An index counts from the first launch in this list. `Trace.launch` takes a launch's own number.
    """

    def __init__(self, handle: Handle, span: range, tests: Filter) -> None:
        self._handle, self._span, self._tests = handle, span, tests

    def filter(
        self,
        *,
        kernel: str | None = None,
        place: str | None = None,
        nvtx: str | None = None,
        operator: str | None = None,
        module: str | None = None,
        stream: int | None = None,
        step: int | None = None,
    ) -> "Launches":
        """Those that pass every test that is given.

        `kernel`, `place` and `nvtx` are text that the kernel's signature, the place or a range contains.
        `operator` is the whole name of one, or of an autograd node. `module` is a class or a path, and stands
        for the modules inside that too.
        """
        given = {"kernel": kernel, "place": place, "nvtx": nvtx, "operator": operator, "module": module}
        numbers = {"stream": stream, "step": step}
        tests = {
            name: (*getattr(self._tests, name), it)
            for name, it in (given | numbers).items()
            if it is not None
        }
        return Launches(self._handle, self._span, dataclasses.replace(self._tests, **tests))

    def bisect(self, predicate: Callable[[Launch], object]) -> Launch | None:
        """The first launch for which `predicate` is true, or None. It asks about log2(N) of them.

        Once true, the predicate must stay true. Otherwise this finds some launch at which it turns true.
        """
        index = bisect.bisect_left(self, True, key=lambda launch: bool(predicate(launch)))
        return self[index] if index < len(self) else None

    def _batches(self, span: range) -> Iterator[dict[str, Any]]:
        first, size = span.start, FIRST_BATCH
        while first < span.stop:
            yield self._handle.native.launches(first, min(first + size, span.stop), self._tests)
            first, size = first + size, min(16 * size, BATCH)

    def _among(self, span: range) -> Iterator[Launch]:
        def launches(batch: dict[str, Any]) -> Iterator[Launch]:
            kinds = map([Kind(**it) for it in batch["kinds"]].__getitem__, batch["kind_indices"])
            columns = batch["numbers"], batch["nths"], batch["steps"], kinds
            return map(Launch, itertools.repeat(self._handle), *columns)

        return itertools.chain.from_iterable(map(launches, self._batches(span)))

    @functools.cached_property
    def _numbers(self) -> Sequence[int]:
        if self._tests == Filter():
            return self._span
        return array("Q", itertools.chain.from_iterable(it["numbers"] for it in self._batches(self._span)))

    def __iter__(self) -> Iterator[Launch]:
        return self._among(self._span)

    def __reversed__(self) -> Iterator[Launch]:
        end, size = self._span.stop, FIRST_BATCH
        while end > self._span.start:
            yield from reversed(list(self._among(range(max(end - size, self._span.start), end))))
            end, size = end - size, min(16 * size, BATCH)

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Launch: ...
    @overload
    def __getitem__(self, index: slice) -> "Launches": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "Launch | Launches":
        if isinstance(index, slice):
            if index.step not in (None, 1):
                raise ValueError("a slice of launches takes no step; use itertools.islice or reversed")
            numbers = self._numbers[index]
            span = range(numbers[0], numbers[-1] + 1) if numbers else range(0)
            return Launches(self._handle, span, self._tests)
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no item {index} among {len(self)} launches")
        number = self._numbers[operator.index(index)]
        return next(self._among(range(number, number + 1)))

    def __repr__(self) -> str:
        return f"<{len(self)} launches>"
