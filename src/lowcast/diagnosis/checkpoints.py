"""Compare two sets of checkpoints."""

import re
from dataclasses import dataclass

from lowcast.diagnosis.pairing import align, pair, pair_the_rest
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.figures import Figures
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.arrays import Array, Tensors, is_float

_MASKED = 9e3  # the mildest usual mask is -10,000


@dataclass(frozen=True)
class CheckpointFigures(Figures):
    """Named as in the reference."""

    candidate: str
    paired_by: str
    """name, value, shape or order."""
    layout: str
    """Empty, 'transposed' or 'reshaped'."""
    passed: bool


def compare_checkpoints(reference: Tensors, candidate: Tensors, tolerance: Tolerance) -> list[CheckpointFigures]:
    candidate = _last_of_loops(reference, candidate)
    pairs = pair_the_rest(reference, candidate, pair(reference, candidate, exclusive=True))
    last, final = list(reference)[-1], list(candidate)[-1]
    if last not in pairs and all(twin != final for twin, _ in pairs.values()) and len(reference) == len(candidate):
        pairs[last] = final, "order"
    found = []
    for name, (twin, how) in pairs.items():
        want, layout = align(reference[name], candidate[twin])
        agreement = agreement_beside_masks(want, candidate[twin])
        indices = all(each.dtype.kind in "iub" and each.itemsize > 2 for each in (want, candidate[twin]))
        passed = tolerance.met_by(Score({0: {name: agreement}})) and not (indices and agreement.noise)
        figures = vars(Figures.of(name, agreement))
        found.append(CheckpointFigures(**figures, candidate=twin, paired_by=how, layout=layout, passed=passed))
    return found


def agreement_beside_masks(want: Array, got: Array) -> Agreement:
    """Elements that both sides mask would drown all the others."""
    if want.shape == got.shape and is_float(want.dtype) and is_float(got.dtype):
        masked = (want <= -_MASKED) & (got <= -_MASKED)
        if masked.any() and want[masked].max() < _MASKED * want.min(where=~masked, initial=-1) / 100:
            return Agreement.between(want[~masked], got[~masked])
    return Agreement.between(want, got)


def _last_of_loops(reference: Tensors, candidate: Tensors) -> Tensors:
    """Where only the candidate saved every iteration, the reference holds the last one."""
    if any(re.search(r"#\d+$", name) for name in reference):
        return candidate
    return {re.sub(r"#\d+$", "", name): array for name, array in candidate.items()}
