"""The answers of `explain` and `check`.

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
