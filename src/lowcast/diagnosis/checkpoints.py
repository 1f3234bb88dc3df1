"""Compare two sets of checkpoints: tensors that two runs saved on their way, with no model at hand."""

import re
from dataclasses import dataclass

from lowcast.diagnosis.pairing import Match, align, pair_by_name_and_value, pair_by_shape
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.figures import Figures
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.passes.masks import MASK_THRESHOLD

_ITERATION = re.compile(r"#\d+$")
# With no graph to show what a mask is, a value must be near the mildest usual one, -10,000, and stand far apart.
_MILDEST_MASK = -9 * MASK_THRESHOLD
_FAR_APART = 90


@dataclass(frozen=True)
class CheckpointFigures(Figures):
    """How one of the reference's checkpoints, whose name this has, agrees with its twin."""

    candidate: str
    """The twin's name."""
    paired_by: str
    """One of name, value, shape and order."""
    layout: str
    """What it took to align the two: nothing, "transposed" or "reshaped"."""
    passed: bool


def compare_checkpoints(reference: Tensors, candidate: Tensors, tolerance: Tolerance) -> list[CheckpointFigures]:
    """Figures for each of the reference's checkpoints that has a twin, in the order of saving."""
    candidate = _with_last_iterations(reference, candidate)
    pairs = pair_by_shape(reference, candidate, pair_by_name_and_value(reference, candidate, exclusive=True))
    our_last, their_last = list(reference)[-1], list(candidate)[-1]
    both_end_alone = our_last not in pairs and all(match.twin != their_last for match in pairs.values())
    if both_end_alone and len(reference) == len(candidate):
        pairs[our_last] = Match(their_last, "order")
    return [_figures(name, match, reference[name], candidate[match.twin], tolerance) for name, match in pairs.items()]


def agreement_beside_masks(want: Array, got: Array) -> Agreement:
    """Compare two tensors without the elements that both mask, since those would drown all the others."""
    if want.shape == got.shape and is_float(want.dtype) and is_float(got.dtype):
        masked = (want <= _MILDEST_MASK) & (got <= _MILDEST_MASK)
        if masked.any() and want[masked].max() < _FAR_APART * want.min(where=~masked, initial=-1):
            return Agreement.between(want[~masked], got[~masked])
    return Agreement.between(want, got)


def _figures(name: str, match: Match, want: Array, got: Array, tolerance: Tolerance) -> CheckpointFigures:
    layout = align(want, got)
    agreement = agreement_beside_masks(layout.array, got)
    passed = tolerance.met_by(Score({0: {name: agreement}}))
    if _holds_indices(want) and _holds_indices(got) and agreement.noise:
        passed = False
    figures = vars(Figures.of(name, agreement))
    return CheckpointFigures(**figures, candidate=match.twin, paired_by=match.by, layout=layout.change, passed=passed)


def _holds_indices(array: Array) -> bool:
    """Wide integers are ids or indices, which must match exactly. Narrow ones are quantised values."""
    return array.dtype.kind in "iu" and array.itemsize > 2


def _with_last_iterations(reference: Tensors, candidate: Tensors) -> Tensors:
    """Where only the candidate saved every iteration of a loop, keep the last, which is what the reference holds."""
    if any(map(_ITERATION.search, reference)):
        return candidate
    return {_ITERATION.sub("", name): array for name, array in candidate.items()}
