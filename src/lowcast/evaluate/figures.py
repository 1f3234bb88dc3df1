"""Measurements as they appear in results and reports."""

from dataclasses import dataclass

from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.score import Score


@dataclass(frozen=True)
class Figures:
    """How one tensor follows its reference, pooled over samples."""

    name: str
    sqnr_db: float
    """Infinite if they are identical; minus infinity after a NaN, an overflow or a changed shape."""
    cosine: float
    largest_error: float
    nans: int
    infs: int
    wrong_shapes: int
    top1: float | None
    """The share of rows whose largest element is in the same place, where the last axis holds scores."""

    @classmethod
    def of(cls, name: str, found: Agreement) -> "Figures":
        counts = found.nans, found.infs, found.wrong_shapes
        return cls(name, found.sqnr_db, found.cosine, found.largest_error, *counts, found.top1)


def output_figures(score: Score) -> tuple[Figures, ...]:
    return tuple(Figures.of(name, agreement) for name, agreement in score.outputs.items())
