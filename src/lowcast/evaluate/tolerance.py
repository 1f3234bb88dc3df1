"""How close is close enough."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.score import Score
from lowcast.formats.arrays import Array, is_float
from lowcast.graph import walk
from lowcast.graph.ops import INTEGER_MATRIX, QUANTISERS
from lowcast.runtime.arithmetic.choose import choices
from lowcast.support.errors import InputError
from lowcast.targets.choice import Chooser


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
    "int16": Tolerance(min_sqnr=40),
    **dict.fromkeys(("int8", "fp8", "int4"), Tolerance(min_cosine=0.99)),
}
"""By precision, where the user gives no tolerance."""
FLOAT32_TOLERANCE = Tolerance(min_sqnr=80)
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def usual_tolerance(model: ir.Model, reference: ir.Model | None = None, chooser: Chooser | None = None) -> Tolerance:
    """The one for the coarsest precision that the model uses. Quantisers that only came with its reference are free."""
    precision = narrowest_precision(model)
    if reference is not None and precision == "int8" and _quantisers(model) <= _quantisers(reference):
        halves = [{v.dtype for v in walk.values(each.graph) if v.dtype in _HALVES} for each in (model, reference)]
        precision = _narrowest({dtype for dtype in halves[0] - halves[1] if dtype}) or precision
    if precision is None and chooser is not None:
        operands = {chosen.type.operands for _, chosen in choices(model, chooser).values()} - {"float32", "int31"}
        precision = "int8" if "int8" in operands else "bf16" if "bfloat16" in operands else "fp16" if operands else None
    return USUAL[precision] if precision else FLOAT32_TOLERANCE


def _quantisers(model: ir.Model) -> int:
    return sum(node.op_type in QUANTISERS | INTEGER_MATRIX | {"MatMulNBits"} for node in walk.nodes(model.graph))


def tolerance_of_arrays(arrays: Iterable[Array]) -> Tolerance:
    """The one for the coarsest float type among them; unset if none is narrow."""
    precision = _narrowest({ir.DataType.from_numpy(array.dtype) for array in arrays if is_float(array.dtype)})
    return USUAL[precision] if precision else Tolerance()


def narrowest_precision(model: ir.Model) -> str | None:
    """A key of `USUAL`, or None for a model that is wholly in float32 or wider."""
    if _quantisers(model):
        return "int8"
    return _narrowest({v.dtype for v in walk.values(model.graph) if v.dtype and v.dtype.is_floating_point()})


def _narrowest(floats: set[ir.DataType]) -> str | None:
    if any(dtype.bitwidth <= 8 for dtype in floats):
        return "int8"
    return "bf16" if ir.DataType.BFLOAT16 in floats else "fp16" if ir.DataType.FLOAT16 in floats else None
