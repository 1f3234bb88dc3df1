"""Criteria: each reads a score, which compares a candidate's answers with the reference's, and gives a measurement."""

import math
from dataclasses import dataclass
from typing import Protocol

from lowcast.evaluate.score import Score
from lowcast.evaluate.verdict import Measurement

_LARGEST_DB = 3000.0  # a power of ten beyond this overflows


class Criterion(Protocol):
    def measure(self, score: Score) -> Measurement: ...


@dataclass(frozen=True)
class Intact:
    """No output has a NaN, a new infinity or another shape. This applies whatever else the user asks for."""

    def measure(self, score: Score) -> Measurement:
        broken = [name for name, agreement in score.outputs.items() if agreement.broken]
        if not broken and not any(agreement.elements for agreement in score.outputs.values()):
            return Measurement.missing("The outputs hold no finite element on these samples, so nothing was measured.")
        return Measurement.counting("outputs with NaN, infinity or another shape", broken)


@dataclass(frozen=True)
class MinSqnr:
    """The worst output's signal-to-noise ratio, pooled over samples, reaches a number of decibels."""

    decibels: float

    @property
    def allowed_noise(self) -> float:
        return math.pow(10, min(-self.decibels, _LARGEST_DB) / 10)

    def measure(self, score: Score) -> Measurement:
        noise = max((agreement.relative_noise for agreement in score.numbers.values()), default=0.0)
        return Measurement("noise over signal", noise, self.allowed_noise)


@dataclass(frozen=True)
class MinCosine:
    """The worst output's cosine similarity, pooled over samples, reaches a bound."""

    cosine: float

    def measure(self, score: Score) -> Measurement:
        return Measurement("cosine distance", 1 - score.cosine if score.numbers else 0.0, 1 - self.cosine)


@dataclass(frozen=True)
class MinMetric:
    """The mean of the user's own metric reaches a bound. Its scale is unknown, so no margin applies to it."""

    least: float

    def measure(self, score: Score) -> Measurement:
        if score.metric is None:
            return Measurement.missing("The metric was not computed.")
        return Measurement("shortfall of the metric", self.least - score.metric)
