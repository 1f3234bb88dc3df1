"""A tolerance: the bounds that a user sets, or the usual ones for a precision, as a list of criteria."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.evaluate.branches import measure_each_branch
from lowcast.evaluate.criteria import Criterion, Intact, MinCosine, MinMetric, MinSqnr
from lowcast.evaluate.kinds.criteria import SameExactValues, criteria_by_kind
from lowcast.evaluate.score import Score
from lowcast.evaluate.task_criteria import MaxCachedKl, MaxDrop, MaxKl, MinAgreement, StaysOnTrack
from lowcast.evaluate.verdict import Measurement, verdict_of
from lowcast.formats.arrays import Array, is_float
from lowcast.formats.precisions import BF16, FP16, INT4, INT8, Ladder
from lowcast.graph import walk
from lowcast.graph.integer_ops import WEIGHTS_TO_ZEROS
from lowcast.graph.ops import QUANTISERS, op
from lowcast.runtime.arithmetic.rewrite import compute_types_of
from lowcast.support.errors import InputError
from lowcast.targets.resolver import ComputeTypeResolver

_QUANTISING_OPS = QUANTISERS | {"MatMulNBits"}
_FLOAT32_KL = 1e-5
_COARSEST_FIRST = (INT8, BF16, FP16)


@dataclass(frozen=True)
class Tolerance:
    """Every bound that is set must hold, for every output. One with no bound set is false."""

    min_sqnr: float | None = None
    min_cosine: float | None = None
    min_metric: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None
    max_kl: float | None = None

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            if bound is not None and not math.isfinite(bound):
                raise InputError(f"--{name.replace('_', '-')} must be a finite number, not {bound}.")
        if self.min_cosine is not None and not -1 <= self.min_cosine <= 1:
            raise InputError(f"--min-cosine must lie between -1 and 1, not {self.min_cosine:g}. A usual one is 0.99.")
        for flag, share in (("--min-agreement", self.min_agreement), ("--max-drop", self.max_drop)):
            if share is not None and not 0 <= share <= 1:
                raise InputError(f"{flag} is a share from 0 to 1, not {share:g}. Give 1% as 0.01, and 99% as 0.99.")
        if self.max_kl is not None and self.max_kl < 0:
            raise InputError(f"--max-kl must be 0 or more, not {self.max_kl:g}. A usual one is 0.01.")

    @classmethod
    def usual_for(cls, ladder: Ladder, *, generates: bool = False) -> "Tolerance":
        """A model that generates is held to a divergence, since a shift of all its logits changes nothing."""
        return cls(max_kl=ladder.max_kl) if generates else cls(ladder.min_sqnr, ladder.min_cosine)

    def __bool__(self) -> bool:
        return any(bound is not None for bound in vars(self).values())

    def __str__(self) -> str:
        forms = {
            "{:g} dB": self.min_sqnr,
            "cosine {:g}": self.min_cosine,
            "metric {:g}": self.min_metric,
            "agreement {:g}": self.min_agreement,
            "drop {:g}": self.max_drop,
            "KL {:g}": self.max_kl,
        }
        return " and ".join(form.format(bound) for form, bound in forms.items() if bound is not None)

    @property
    def needs_task(self) -> bool:
        return any(bound is not None for bound in (self.min_agreement, self.max_drop, self.max_kl))

    @property
    def noise(self) -> float | None:
        """About how much noise over signal it allows, or None if only a metric or a task bounds it."""
        allowed = []
        if self.min_sqnr is not None:
            allowed.append(MinSqnr(self.min_sqnr).allowed_noise)
        if self.min_cosine is not None:
            allowed.append(2 * (1 - self.min_cosine))
        return min(allowed, default=None)

    def criteria(self) -> list[Criterion]:
        criteria: list[Criterion] = [Intact(), StaysOnTrack()]
        if self.min_sqnr is not None:
            criteria.append(MinSqnr(self.min_sqnr))
        if self.min_cosine is not None:
            criteria.append(MinCosine(self.min_cosine))
        if self.noise is not None:
            criteria += criteria_by_kind(self.noise)
        elif self.needs_task:
            criteria.append(SameExactValues())
        if self.min_metric is not None:
            criteria.append(MinMetric(self.min_metric))
        if self.min_agreement is not None:
            criteria.append(MinAgreement(self.min_agreement))
        if self.max_drop is not None:
            criteria.append(MaxDrop(self.max_drop))
        if self.max_kl is not None:
            criteria += [MaxKl(self.max_kl), MaxCachedKl(self.max_kl)]
        return criteria

    def measure(self, score: Score | None) -> list[Measurement]:
        """One measurement for each criterion, and more for each branch, or none without a score."""
        if score is None:
            return []
        criteria = self.criteria()
        return [*(criterion.measure(score) for criterion in criteria), *measure_each_branch(criteria, score)]

    def met_by(self, score: Score, margin: float = 1.0) -> bool:
        """Whether no criterion fails. This steers a search or a diagnosis, and is not yet a pass."""
        return verdict_of(self.measure(score), margin) != "fail"


FLOAT32_TOLERANCE = Tolerance(min_sqnr=80)


def usual_tolerance(
    model: ir.Model, reference: ir.Model | None = None, resolver: ComputeTypeResolver | None = None
) -> Tolerance:
    """The tolerance of the coarsest precision that the model uses, or else that its matrix ops compute in.

    If the reference is just as quantised, only the 16-bit floats that the model adds to it count.
    """
    ladder = coarsest_ladder(model)
    if reference is not None and ladder is INT8 and _count_quantisers(model) <= _count_quantisers(reference):
        added = _float_types(model) - _float_types(reference)
        ladder = _ladder_of_floats({dtype for dtype in added if dtype.bitwidth == 16}) or ladder
    if ladder is None and resolver is not None:
        ladder = _coarsest([chosen.type.ladder for _, chosen in compute_types_of(model, resolver).values()])
    return Tolerance.usual_for(ladder) if ladder else FLOAT32_TOLERANCE


def usual_divergence(models: Iterable[ir.Model]) -> Tolerance:
    """The tolerance of a model that generates, by the coarsest precision in any of its graphs."""
    ladders = [INT4 if _has_four_bits(model) else coarsest_ladder(model) for model in models]
    return Tolerance(max_kl=max(_FLOAT32_KL if ladder is None else ladder.max_kl for ladder in ladders))


def _has_four_bits(model: ir.Model) -> bool:
    packed = (node for node in walk.nodes(model.graph) if node.op_type == "MatMulNBits")
    dtypes = {value.dtype for value in walk.constants(model.graph)}
    if any(node.attributes.get_int("bits", 4) == 4 for node in packed):
        return True
    return not dtypes.isdisjoint({ir.DataType.INT4, ir.DataType.UINT4})


def tolerance_of_arrays(arrays: Iterable[Array]) -> Tolerance:
    """The tolerance of the coarsest float type among the arrays. No bound is set if none is narrower than float32."""
    ladder = _ladder_of_floats({ir.DataType.from_numpy(array.dtype) for array in arrays if is_float(array.dtype)})
    return Tolerance.usual_for(ladder) if ladder else Tolerance()


def coarsest_ladder(model: ir.Model) -> Ladder | None:
    """The ladder whose noise is most like the model's: int8's for any quantised one, and None for float32 or wider."""
    return INT8 if _count_quantisers(model) else _ladder_of_floats(_float_types(model))


def is_in_half_floats(model: ir.Model) -> bool:
    """Whether the model uses 16-bit floats, and nothing coarser."""
    ladder = coarsest_ladder(model)
    return ladder is not None and not ladder.start.is_quantised


def _count_quantisers(model: ir.Model) -> int:
    return sum(node.op_type in _QUANTISING_OPS or op(node) in WEIGHTS_TO_ZEROS for node in walk.nodes(model.graph))


def _float_types(model: ir.Model) -> set[ir.DataType]:
    dtypes = {value.dtype for value in walk.values(model.graph)}
    return {dtype for dtype in dtypes if dtype and dtype.is_floating_point()}


def _ladder_of_floats(dtypes: set[ir.DataType]) -> Ladder | None:
    if any(dtype.bitwidth <= 8 for dtype in dtypes):
        return INT8
    if ir.DataType.BFLOAT16 in dtypes:
        return BF16
    return FP16 if ir.DataType.FLOAT16 in dtypes else None


def _coarsest(ladders: list[Ladder | None]) -> Ladder | None:
    return next((ladder for ladder in _COARSEST_FIRST if ladder in ladders), None)
