"""The plain numbers that results and reports give for a tensor, taken from its running `Agreement`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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
        return cls(
            name=name,
            sqnr_db=found.sqnr_db,
            cosine=found.cosine,
            largest_error=found.largest_error,
            nans=found.nans,
            infs=found.infs,
            wrong_shapes=found.wrong_shapes,
            top1=found.top1,
        )


@dataclass(frozen=True)
class RuntimeFigures:
    """How a model did in a real runtime on this machine."""

    backend: str
    sqnr_db: float | None
    """The worst output's. None without data, or if the model did not run."""
    speedup: float | None = field(compare=False)
    """The source's time over this model's, so below 1 it is slower. None if it could not be timed."""
    fallback: Mapping[str, str] = field(default_factory=dict)
    """The nodes that ran on the CPU instead of the backend's device, with their op types."""


def output_figures(score: Score) -> tuple[Figures, ...]:
    """Return the figures of each output that was scored."""
    return tuple(Figures.of(name, agreement) for name, agreement in score.outputs.items())
