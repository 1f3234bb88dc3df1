"""Compare two sets of checkpoints."""

import re
from dataclasses import dataclass

from lowcast.faults.pairing import align, pair, pair_the_rest
from lowcast.measure.figures import Figures
from lowcast.measure.score import Score
from lowcast.measure.tolerance import Tolerance
from lowcast.numerics.arrays import Tensors
from lowcast.numerics.metrics import Agreement


@dataclass(frozen=True)
class CheckpointFigures(Figures):
    """Named as in the reference."""

    candidate: str
    paired_by: str
    """name, value or shape."""
    layout: str
    """Empty, 'transposed' or 'reshaped'."""
    passed: bool


def compare_checkpoints(reference: Tensors, candidate: Tensors, tolerance: Tolerance) -> list[CheckpointFigures]:
    candidate = _last_of_loops(reference, candidate)
    pairs = pair_the_rest(reference, candidate, pair(reference, candidate, exclusive=True))
    found = []
    for name, (twin, how) in pairs.items():
        want, layout = align(reference[name], candidate[twin])
        agreement = Agreement.between(want, candidate[twin])
        passed = tolerance.met_by(Score({0: {name: agreement}}))
        figures = vars(Figures.of(name, agreement))
        found.append(CheckpointFigures(**figures, candidate=twin, paired_by=how, layout=layout, passed=passed))
    return found


def _last_of_loops(reference: Tensors, candidate: Tensors) -> Tensors:
    """Where only the candidate saved every iteration, the reference holds the last one."""
    if any(re.search(r"#\d+$", name) for name in reference):
        return candidate
    return {re.sub(r"#\d+$", "", name): array for name, array in candidate.items()}
