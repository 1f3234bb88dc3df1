"""Compare two sets of checkpoints: tensors that two runs saved on their way, with no model at hand."""

import re
from dataclasses import dataclass, field

from lowcast.diagnosis.pairing import Match, align, pair_by_name_and_value, pair_by_shape
from lowcast.evaluate.figures import Figures
from lowcast.evaluate.kinds.rubric import compare_alone
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.evaluate.verdict import findings_of
from lowcast.formats.arrays import Array, Tensors

_ITERATION = re.compile(r"#\d+$")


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
    _failures: tuple[str, ...] = field(default=(), repr=False, compare=False)


def compare_checkpoints(reference: Tensors, candidate: Tensors, tolerance: Tolerance) -> list[CheckpointFigures]:
    """Figures for each of the reference's checkpoints that has a twin, in the order of saving."""
    candidate = _with_last_iterations(reference, candidate)
    pairs = pair_by_shape(reference, candidate, pair_by_name_and_value(reference, candidate, exclusive=True))
    our_last, their_last = list(reference)[-1], list(candidate)[-1]
    both_end_alone = our_last not in pairs and all(match.twin != their_last for match in pairs.values())
    if both_end_alone and len(reference) == len(candidate):
        pairs[our_last] = Match(their_last, "order")
    return [_figures(name, match, reference[name], candidate[match.twin], tolerance) for name, match in pairs.items()]


def score_of_pair(name: str, want: Array, got: Array) -> Score:
    """Judge one tensor against another by its kind, as far as its values show that."""
    return Score.of({0: compare_alone({name: want}, {name: got})})


def _figures(name: str, match: Match, want: Array, got: Array, tolerance: Tolerance) -> CheckpointFigures:
    layout = align(want, got)
    score = score_of_pair(name, layout.array, got)
    return CheckpointFigures(
        **vars(Figures.of(name, score.outputs[name])),
        candidate=match.twin,
        paired_by=match.by,
        layout=layout.change,
        passed=tolerance.met_by(score),
        _failures=findings_of(tolerance.measure(score)),
    )


def _with_last_iterations(reference: Tensors, candidate: Tensors) -> Tensors:
    """Where only the candidate saved every iteration of a loop, keep the last, which is what the reference holds."""
    if any(map(_ITERATION.search, reference)):
        return candidate
    return {_ITERATION.sub("", name): array for name, array in candidate.items()}
