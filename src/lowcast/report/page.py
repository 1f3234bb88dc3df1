"""What a report says, apart from how it is shown.

Each command's result becomes a `Page` of blocks, such as sentences, tables and charts (see pages/). terminal.py shows a
page briefly, and html/ shows it in full. The functions at the end spell figures alike on every page.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["plain", "first", "second", "good", "bad"]
"""What a colour means. The style sheet picks it."""

_UNSEEN = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    """Rows of text under a title. A table without rows is not shown."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    brief: int = 8
    """How many rows a terminal shows."""
    caption: str = ""
    keys: Sequence[str] = ()
    """One for each row, by which points and boxes on the same page link to it."""
    marked: Collection[int] = ()
    """The rows that are at fault."""
    folded: bool = False
    """Whether HTML shows only its title until that is clicked."""


@dataclass(frozen=True)
class Code:
    """Text whose line breaks and spaces matter."""

    title: str
    text: str


@dataclass(frozen=True)
class Notes:
    """Sentences that HTML sets apart as a list."""

    lines: Sequence[str]
    tone: Tone = "plain"


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    remark: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Facts:
    """The few figures that a reader sees first."""

    items: Sequence[Fact]


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    """Infinities are drawn beyond the ends of the axis."""
    tip: Sequence[str]
    """The lines of its tooltip."""
    row: str = ""
    """The key of the row that it links to."""
    base: float | None = None
    """Where a bar starts."""


@dataclass(frozen=True)
class Series:
    name: str
    mark: Literal["dots", "line", "bars", "rings"]
    tone: Tone
    points: Sequence[Point]


@dataclass(frozen=True)
class Axis:
    title: str
    scale: Literal["count", "share", "linear", "log"]
    covers: Sequence[float] = ()
    """Values that it must reach, besides those of the points."""
    below: str = ""
    above: str = ""
    """What minus and plus infinity stand for."""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    limits: Sequence[tuple[str, float]] = ()
    """Labelled horizontal lines."""


@dataclass(frozen=True)
class Box:
    """A node or a value in a diagram."""

    title: str
    name: str
    remark: str
    sources: Sequence[int]
    """The indices of the earlier boxes that feed it."""
    kind: Literal["node", "fault", "value"]
    row: str = ""
    """The key of the row that it links to."""


@dataclass(frozen=True)
class Diagram:
    title: str
    caption: str
    boxes: Sequence[Box]


@dataclass(frozen=True)
class Beside:
    """Two columns, where there is room."""

    main: Sequence["Block"]
    aside: Sequence["Block"]


@dataclass(frozen=True)
class Views:
    """One thing told twice: briefly for a terminal, and in full for HTML. The full view is made only if it is shown."""

    brief: Sequence["Block"]
    full: Callable[[], Iterable["Block"]]


@dataclass(frozen=True)
class Page:
    verdict: str
    headline: str
    blocks: Sequence["Block"] = ()
    subject: str = ""
    """The command and the model, for whoever is sent the page."""


Block = str | Table | Code | Notes | Facts | Chart | Diagram | Beside | Views | Page
"""A terminal leaves out facts, charts and diagrams."""


def visible(text: str) -> str:
    """Escape the characters that could start a line, turn text around or steer a terminal.

    Names come from users' files, so they may hold any of these.
    """
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def db(figure: float | None) -> str:
    """Spell an SQNR, with words for the two infinities."""
    if figure is None:
        return "-"
    if math.isfinite(figure):
        return f"{figure:.1f} dB"
    return "exact" if figure > 0 else "broken"


def fixed(figure: float | None, digits: int = 6) -> str:
    return "-" if figure is None or math.isnan(figure) else f"{figure:.{digits}f}"


def percent(share: float) -> str:
    """Spell a share as a percentage, but never as 100% or 0% unless it is just that."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def shares(by_type: Mapping[str, float]) -> str:
    return ", ".join(f"{percent(share)} {name}" for name, share in by_type.items())


def count(number: int, noun: str) -> str:
    """Spell a number with its noun, as in "1 node" or "1,024 nodes"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
