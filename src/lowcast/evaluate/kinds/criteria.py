"""The criteria that every tolerance on tensors brings with it. Each follows from the noise that the tolerance allows.

docs/verdicts.md explains them to users, with the figures for each precision.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from lowcast.evaluate.agreement import spelled_decibels
from lowcast.evaluate.criteria import Criterion
from lowcast.evaluate.kinds.discrete import Changes
from lowcast.evaluate.kinds.floors import EachChannel, EachSample
from lowcast.evaluate.score import Score
from lowcast.evaluate.verdict import Measurement

_NEAR_TIE = 3  # standard deviations of the noise allowed
_BY_CHANCE = 3  # standard deviations of a count
_FEW_CHANGES = 2  # which do not lose a sample


def criteria_by_kind(noise: float) -> list[Criterion]:
    """The criteria for a tolerance that allows this much noise over signal."""
    return [
        EachPart(noise),
        SameScale(noise),
        EachSample(noise),
        EachChannel(noise),
        SameExactValues(),
        SameValues(noise),
    ]


def notes_on_ties(score: Score | None, noise: float | None) -> list[str]:
    """Say how many decisions changed, which SQNR and cosine do not show. Too many are a failure, and get no note."""
    if score is None or (noise is not None and SameValues(noise).measure(score).fails()):
        return []
    changed = {label: changes for label, changes in score.changes.items() if changes.may_tie and changes.changed}
    return [f"{_told(label, changes)}." for label, changes in changed.items()]


@dataclass(frozen=True)
class EachPart:
    """Each segment and field of an output has no more noise than the whole may have."""

    noise: float

    def measure(self, score: Score) -> Measurement:
        noises = {label: part.relative_noise for label, part in score.parts.items() if label != part.output}
        worst = max(noises, key=noises.__getitem__, default="")
        found = noises.get(worst, 0.0)
        finding = f"By itself, {worst} has {spelled_decibels(found)}, and needs {spelled_decibels(self.noise)}."
        return Measurement("noise over signal in a part", found, self.noise, finding=finding)


@dataclass(frozen=True)
class SameScale:
    """Each output is as large as the reference's, which a cosine does not see. Noise changes a size only a little."""

    noise: float

    def measure(self, score: Score) -> Measurement:
        gains = {name: agreement.gain for name, agreement in score.numbers.items()}
        worst = max(gains, key=lambda name: abs(gains[name] - 1), default="")
        gain = gains.get(worst, 1.0)
        finding = f"{worst} is {gain:.3g} times as large as the reference's."
        return Measurement("squared error of scale", (gain - 1) * (gain - 1), self.noise / 4, finding=finding)


@dataclass(frozen=True)
class SameValues:
    """The ids, flags and sizes that floats decide are the reference's, but for near ties.

    Noise of some amplitude tips about that share of decisions, so no more may change. Where the scores are known, each
    change must also be one that such noise explains. And no sample may change most of its decisions.
    """

    noise: float

    def measure(self, score: Score) -> Measurement:
        found = [each for label, changes in score.changes.items() for each in self._pooled(label, changes)]
        for sample in score.comparisons.values():
            for label, changes in sample.changes.items():
                if changes.may_tie and _loses_a_sample(changes):
                    where = f" on {sample.label}" if sample.label else ""
                    found.append(Measurement("changes in a sample", 1.0, finding=f"{_told(label, changes)}{where}."))
        return next((each for each in found if each.fails()), Measurement("changed values", 0.0))

    def _pooled(self, label: str, changes: Changes) -> Iterator[Measurement]:
        if not changes.may_tie:
            return
        told = _told(label, changes)
        amplitude = math.sqrt(self.noise)
        expected = amplitude * changes.count
        allowed = expected + _BY_CHANCE * math.sqrt(expected)
        allowed = min(allowed, max(changes.count / 2, expected))
        if changes.widest_gap is not None:
            allowed = max(allowed, 1)
        yield Measurement("changed decisions", changes.changed, allowed, finding=f"{told}: too many for near ties.")
        if changes.widest_gap is not None:
            finding = f"{told}, and not all were near ties."
            yield Measurement("gap of a changed decision", changes.widest_gap, _NEAR_TIE * amplitude, finding=finding)


@dataclass(frozen=True)
class SameExactValues:
    """Masks, and the ids and sizes that no real number decides, are the reference's. No noise explains a change."""

    def measure(self, score: Score) -> Measurement:
        for label, changes in score.changes.items():
            if changes.changed and not changes.may_tie:
                return Measurement("changed values", changes.changed, finding=f"{_told(label, changes)}, and none may.")
        return Measurement("changed values", 0.0)


def _loses_a_sample(changes: Changes) -> bool:
    all_of_several = 1 < changes.count <= changes.changed and changes.widest_gap is None
    return all_of_several or changes.changed > max(changes.count / 2, _FEW_CHANGES)


def _told(label: str, changes: Changes) -> str:
    return f"In {label}, {changes.changed:,} of {changes.count:,} {changes.noun} changed"
