"""What a task makes of the source's and the candidate's answers to one sample, in a form that pools over samples.

Every figure of every task is a ratio of two sums, such as changed words over words. So one estimator gives all their
confidence intervals. It treats a sample as one draw, since the words of a sentence go wrong together.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from lowcast.formats.arrays import Tensors

_Z = 1.96  # a normal variable is within this many standard deviations 95 times in 100


@dataclass(frozen=True)
class Ratio:
    """One sample's part of a figure's numerator and denominator."""

    amount: float = 0.0
    out_of: float = 0.0


@dataclass(frozen=True)
class Outcome:
    changed: Ratio
    """The source's answers that the candidate does not give: classes, tokens, words, neighbours or boxes."""
    likely_changed: Ratio = Ratio()
    """A smooth estimate of the same, which also counts an answer that nearly changed. Few samples give it well."""
    divergence: Ratio = Ratio()
    """KL divergence in nats, over the number of predicted distributions."""
    cached_divergence: Ratio = Ratio()
    """The part of it from a decoder's steps through its cache, if those are only a few of the distributions."""
    source_loss: Ratio = Ratio()
    candidate_loss: Ratio = Ratio()
    """Against the label, if there is one. Lower is better."""
    source_answer: str = ""
    candidate_answer: str = ""
    label: str = ""
    """The three as a report shows them."""
    derailed: Ratio = Ratio()
    """The generations that loop or stop early where the source's do not."""

    def as_if_exact(self) -> "Outcome":
        """The outcome of a candidate that gives the source's very answers."""
        ratios = ("changed", "likely_changed", "divergence", "cached_divergence", "derailed")
        zeroed = {name: Ratio(0, getattr(self, name).out_of) for name in ratios}
        return replace(self, candidate_loss=self.source_loss, **zeroed)  # type: ignore[arg-type]


class Task(Protocol):
    """What a model is for. It knows the samples' labels, and reads answers as the model's users would."""

    @property
    def name(self) -> str: ...

    @property
    def metric(self) -> str:
        """The name of the figure by which it is judged against labels."""
        ...

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs that it reads."""
        ...

    @property
    def loss_is_share(self) -> bool:
        """Whether its loss is a share of mistakes, and not a mean of some other quantity."""
        ...

    def metric_of(self, loss: float) -> float:
        """That figure, given the pooled loss."""
        ...

    def judge(self, index: int, source: Tensors, candidate: Tensors) -> Outcome:
        """Compare the two answers to a sample. The candidate's has no NaN, and only a selection may differ in size."""
        ...


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """A figure pooled over samples."""

    value: float
    standard_error: float
    """Infinite if there is only one sample."""
    samples: int
    out_of: float

    @classmethod
    def of(cls, ratios: Iterable[Ratio]) -> "Estimate | None":
        """Return None if there is nothing to pool."""
        amounts, totals = _columns(ratios)
        if not totals.sum():
            return None
        return cls._from_residuals(amounts.sum() / totals.sum(), _residuals(amounts, totals), totals.sum())

    @classmethod
    def of_difference(cls, minuends: Iterable[Ratio], subtrahends: Iterable[Ratio]) -> "Estimate | None":
        """The difference of two figures on the same samples. What the two have in common adds no uncertainty."""
        first, second = _columns(minuends), _columns(subtrahends)
        if not first.totals.sum() or not second.totals.sum():
            return None
        value = first.amounts.sum() / first.totals.sum() - second.amounts.sum() / second.totals.sum()
        return cls._from_residuals(value, _residuals(*first) - _residuals(*second), second.totals.sum())

    @classmethod
    def _from_residuals(cls, value: float, residuals: np.ndarray, out_of: float) -> "Estimate":
        count = len(residuals)
        error = math.sqrt(count / (count - 1) * float(residuals @ residuals)) if count > 1 else math.inf
        return cls(float(value), error, count, float(out_of))

    @property
    def interval(self) -> Interval:
        """The 95% confidence interval, by a series for Student's t."""
        freedom = max(self.samples - 1, 1)
        t = _Z + 2.37 / freedom + 2.82 / freedom**2 + 5.5 / freedom**3
        return Interval(self.value - t * self.standard_error, self.value + t * self.standard_error)

    @property
    def interval_of_share(self) -> Interval:
        """Wilson's 95% interval, for a share. Unlike the usual one, it has a width where nothing went wrong."""
        share = self.value
        if share > 1:  # insertions can take an error rate there
            return self.interval
        draws = self.out_of
        if self.standard_error and 0 < share < 1:
            draws = min(draws, max(share * (1 - share) / self.standard_error**2, self.samples))
        middle = (share + _Z**2 / (2 * draws)) / (1 + _Z**2 / draws)
        half = _Z * math.sqrt(share * (1 - share) / draws + _Z**2 / (4 * draws**2)) / (1 + _Z**2 / draws)
        return Interval(min(max(middle - half, 0.0), share), max(min(middle + half, 1.0), share))


def draws_to_show(share: float) -> float:
    """How many draws without a single error bring Wilson's upper limit down to this share."""
    return _Z**2 * (1 - share) / share if share else math.inf


class _Columns(NamedTuple):
    amounts: np.ndarray
    totals: np.ndarray


def _columns(ratios: Iterable[Ratio]) -> _Columns:
    table = np.array([(each.amount, each.out_of) for each in ratios], float).reshape(-1, 2)
    return _Columns(table[:, 0], table[:, 1])


def _residuals(amounts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """How far each sample pulls the pooled ratio, to first order."""
    return np.asarray((amounts - amounts.sum() / totals.sum() * totals) / totals.sum())
