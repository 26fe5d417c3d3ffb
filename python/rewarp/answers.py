"""The answers of `explain`, `check` and `diff`.

Each prints as the command does. `report` has every field of the command's `--json`.
"""

from dataclasses import dataclass, field
from typing import Any

from .errors import TrustWarning, warn

Fields = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    text: str = field(repr=False)
    report: Fields = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Place(Answer):
    """One step of one thread. `Trace.debug` goes there."""

    launch: int
    label: str
    block: tuple[int, int, int]
    thread: tuple[int, int, int]
    step: int
    file: str | None
    line: int | None
    source: str | None
    instruction: str


@dataclass(frozen=True)
class Link(Answer):
    """One thing that happened to a value."""

    action: str
    """Such as `computes`, `loads` or `stores`."""
    value: str | None
    made: str | None
    """`NaN` or `infinity`, if it made one from operands that were not."""
    address: int | None
    place: Place | None
    """None for a copy, a memset or another call of the host's."""


@dataclass(frozen=True)
class Defect(Answer):
    kind: str
    """Such as `out_of_bounds`, `use_after_free` or `unwritten_read`."""
    place: Place
    address: int | None


@dataclass(frozen=True)
class Explanation(Answer):
    failure: str | None
    """Such as `illegal_access`, `nan`, `hang` or `wrong_value`; None if none was found."""
    caution: str | None
    """Why this may not be what happened in the recorded run."""
    launch: int | None
    place: Place | None
    chain: tuple[Link, ...] = field(repr=False)
    """Where the bad value came from, latest first."""
    defects: tuple[Defect, ...] = field(repr=False)
    variables: dict[str, str] = field(repr=False, compare=False)
    """Of the thread that failed."""


@dataclass(frozen=True)
class Checked(Answer):
    findings: int
    """The defects, with a fault, refused launches and races with frees, which are in `report`."""
    caution: str | None
    defects: tuple[Defect, ...]
    examined: int
    """How many launches were."""
    unexamined: tuple[str, ...]
    """What was not, in sentences."""


@dataclass(frozen=True)
class Parting:
    """Each pair has this run's item, and then the other's."""

    reason: str
    """Such as `input`, `parameter`, `order` or `does_not_repeat`."""
    launches: tuple[int | None, int | None]
    """The first whose results differ."""
    steps: tuple[Link | None, Link | None]
    """The first of a thread that differs on the way to those results."""
    caution: str | None


@dataclass(frozen=True)
class Diff(Answer):
    parting: Parting | None
    """None if the runs are equal, as far as they were compared."""
    noise: Parting | None
    """With a tolerance: the first difference, if that is within it."""
    not_compared: tuple[str, ...]


def place_of(fields: Fields) -> Place:
    same = ("text", "launch", "label", "step", "file", "line", "source", "instruction")
    block, thread = tuple(fields["block"]), tuple(fields["thread"])
    return Place(report=fields, block=block, thread=thread, **{name: fields[name] for name in same})


def place_in(fields: Fields) -> Place | None:
    return place_of(fields["place"]) if fields.get("place") else None


def address_in(fields: Fields) -> int | None:
    return int(fields["memory"]["address"], 16) if fields.get("memory") else None


def link_of(fields: Fields) -> Link:
    same = ("text", "action", "value", "made")
    place, address = place_in(fields), address_in(fields)
    return Link(report=fields, place=place, address=address, **{name: fields[name] for name in same})


def defects_in(fields: Fields) -> tuple[Defect, ...]:
    return tuple(
        Defect("\n".join(it["text"]), it, it["kind"], place_of(it["place"]), address_in(it))
        for it in fields.get("defects", ())
    )


def caution_in(fields: Fields) -> str | None:
    caution: str | None = fields.get("caution")
    if caution:
        warn(TrustWarning(caution))
    return caution


def explanation_of(text: str, fields: Fields) -> Explanation:
    return Explanation(
        text,
        fields,
        failure=fields.get("failure"),
        caution=caution_in(fields),
        launch=fields.get("launch"),
        place=place_in(fields),
        chain=tuple(map(link_of, (fields.get("origin") or {}).get("links", ()))),
        defects=defects_in(fields),
        variables={it["name"]: it["value"] for it in fields.get("variables", ())},
    )


def parting_of(fields: Fields) -> Parting:
    a, b = (link_of(it) if it else None for it in (fields["step"]["a"], fields["step"]["b"]))
    launches = (fields["launch"]["a"], fields["launch"]["b"])
    return Parting(fields["reason"]["kind"], launches, (a, b), caution_in(fields))


def diff_of(text: str, fields: Fields) -> Diff:
    parting, noise = (parting_of(it) if it else None for it in (fields["parting"], fields["noise"]))
    return Diff(text, fields, parting, noise, tuple(fields["not_compared"]))


def checked_of(text: str, fields: Fields) -> Checked:
    others = bool(fields["fault"]) + len(fields["refused"]) + len(fields["races"])
    return Checked(
        text,
        fields,
        findings=len(fields["defects"]) + others,
        caution=caution_in(fields),
        defects=defects_in(fields),
        examined=fields["examined"],
        unexamined=tuple(fields["unexamined"]),
    )
