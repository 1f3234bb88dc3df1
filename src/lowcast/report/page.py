"""What a report says, apart from how it is shown."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    brief: int = 8
    """How many rows a terminal shows."""


@dataclass(frozen=True)
class Code:
    """Text whose line breaks and spaces matter."""

    title: str
    text: str


@dataclass(frozen=True)
class Page:
    verdict: str
    headline: str
    blocks: Sequence["Block"] = ()


Block = str | Table | Code | Page


def db(figure: float | None) -> str:
    if figure is None:
        return "-"
    return f"{figure:.1f} dB" if math.isfinite(figure) else "exact" if figure > 0 else "broken"


def fixed(figure: float | None, digits: int = 6) -> str:
    return "-" if figure is None or math.isnan(figure) else f"{figure:.{digits}f}"


def percent(share: float) -> str:
    """Never 100% or 0% unless it is so."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def shares(by_type: Mapping[str, float]) -> str:
    return ", ".join(f"{percent(share)} {name}" for name, share in by_type.items())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
