"""How close is close enough."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.errors import InputError
from lowcast.graph import walk
from lowcast.graph.ops import INTEGER_MATRIX, QUANTISERS
from lowcast.measure.score import Score
from lowcast.numerics.metrics import decibels


@dataclass(frozen=True)
class Tolerance:
    """Every bound that is set must hold, for every output."""

    min_sqnr: float | None = None
    min_cosine: float | None = None
    min_metric: float | None = None

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            if bound is not None and not math.isfinite(bound):
                raise InputError(f"--{name.replace('_', '-')} must be a finite number, not {bound}.")
        if self.min_cosine is not None and not -1 <= self.min_cosine <= 1:
            raise InputError(f"--min-cosine must lie between -1 and 1, not {self.min_cosine:g}. A usual one is 0.99.")

    def __bool__(self) -> bool:
        return any(bound is not None for bound in vars(self).values())

    def __str__(self) -> str:
        forms = {"{:g} dB": self.min_sqnr, "cosine {:g}": self.min_cosine, "metric {:g}": self.min_metric}
        return " and ".join(form.format(bound) for form, bound in forms.items() if bound is not None)

    def met_by(self, score: Score, margin: float = 1.0) -> bool:
        """`margin` multiplies the error that was measured."""
        if score.broken:
            return False
        metric = score.metric
        return (
            (self.min_sqnr is None or decibels(score.relative_noise * margin) >= self.min_sqnr)
            and (self.min_cosine is None or (1 - score.cosine) * margin <= 1 - self.min_cosine)
            and (self.min_metric is None or metric is None or metric >= self.min_metric)
        )

    @property
    def noise(self) -> float | None:
        """About how much relative noise it allows; None if only a metric bounds it."""
        allowed = [10 ** (-min(max(self.min_sqnr, -300), 300) / 10)] if self.min_sqnr is not None else []
        allowed += [2 * (1 - self.min_cosine)] if self.min_cosine is not None else []
        return min(allowed, default=None)


USUAL = {
    "fp16": Tolerance(min_sqnr=40),
    "bf16": Tolerance(min_sqnr=22),  # three bits fewer than float16 is 18 dB
    "int8": Tolerance(min_cosine=0.99),
}
"""By precision, where the user gives no tolerance."""


def usual_tolerance(model: ir.Model) -> Tolerance:
    """The one for the coarsest precision that the model uses."""
    if any(node.op_type in QUANTISERS | INTEGER_MATRIX | {"MatMulNBits"} for node in walk.nodes(model.graph)):
        return USUAL["int8"]
    types = {value.dtype for value in walk.values(model.graph) if value.dtype and value.dtype.is_floating_point()}
    if any(dtype.bitwidth <= 8 for dtype in types):
        return USUAL["int8"]
    return USUAL["bf16" if ir.DataType.BFLOAT16 in types else "fp16"]
