"""A lowering in progress: the plan so far, the model that it gives, and what has been measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from lowcast.evaluate.score import Score
from lowcast.lowering.last_word import RuntimeCheck
from lowcast.plan import Plan
from lowcast.runtime.tasks import Lazy


@dataclass(frozen=True)
class Sensitivity:
    nodes: tuple[str, ...]
    sqnr_db: float
    """At the worst output, with only these nodes lowered."""
    widened: bool


@dataclass(frozen=True)
class CurvePoint:
    """The accuracy with the most sensitive nodes widened, estimated by adding up the noise of the others."""

    macs: float
    """The share of multiply-adds that stays lowered."""
    nodes: int
    sqnr_db: float


@dataclass(frozen=True)
class Draft:
    plan: Plan
    model: Lazy[ir.Model]
    score: Score | None = None
    """On the samples that were held back, or on the others if only those miss the tolerance."""
    held_back: bool = True
    """Whether the samples of `score` have played no part in the plan."""
    quantised: frozenset[str] = frozenset()
    """The nodes that have been quantised."""
    macs: Mapping[str, float] = field(default_factory=dict)
    """The multiply-adds of one call, by node."""
    sensitivity: tuple[Sensitivity, ...] = ()
    curve: tuple[CurvePoint, ...] = ()
    runtime_check: RuntimeCheck | None = None
    """What the target's runtime made of the model, if there is one at hand."""
    lowered_for_second_target: bool = False
    notes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> "Draft":
        return replace(self, notes=(*self.notes, *notes))
