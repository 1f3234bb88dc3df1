"""The criterion for models with branches: a tolerance must hold on the samples of each branch, by themselves.

A pooled figure hides a branch whose samples are few or small, such as the one-token steps of a decoder beside its
prompt. A sample belongs to every branch that any of its calls takes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lowcast.evaluate.criteria import Criterion
from lowcast.evaluate.score import Score
from lowcast.evaluate.verdict import Measurement


def scores_by_branch(score: Score) -> dict[str, Score]:
    """Return the score of each branch's samples. Of branches that have the same samples, only the first is given.

    A branch that every sample takes is left out, since the whole score is its own.
    """
    samples: defaultdict[str, list[int]] = defaultdict(list)
    for index, names in sorted(score.branches.items()):
        for name in names:
            samples[name].append(index)
    first_with: dict[tuple[int, ...], str] = {}
    for name, indices in samples.items():
        if len(indices) < len(score.samples):
            first_with.setdefault(tuple(indices), name)
    return {name: score.only(indices) for indices, name in first_with.items()}


def measure_each_branch(criteria: Sequence[Criterion], score: Score) -> list[Measurement]:
    """Measure each criterion on each branch. What a branch has nothing to measure for is left to the whole score."""
    measurements = []
    for name, part in scores_by_branch(score).items():
        for criterion in criteria:
            found = criterion.measure(part)
            if found.error is not None:
                finding = found.finding and f"{found.finding.removesuffix('.')}, on the samples that take {name}."
                measurements.append(replace(found, what=f"{found.what} in {name}", finding=finding))
    return measurements


def worst_noise(score: Score) -> float:
    """Return noise over signal at the worst part of an output, in the branch where that is highest."""
    return max(each.relative_noise for each in (score, *scores_by_branch(score).values()))
