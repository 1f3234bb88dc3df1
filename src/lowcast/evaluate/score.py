"""A score: how closely a candidate's answers follow the reference's, kept sample by sample."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.kinds.comparison import Comparison
from lowcast.evaluate.kinds.discrete import Changes
from lowcast.evaluate.kinds.parts import PartAgreement
from lowcast.evaluate.outcomes import Outcome
from lowcast.formats.arrays import Tensors

_BY_SAMPLE = ("samples", "metrics", "outcomes", "answers", "branches", "comparisons")
_Sums = TypeVar("_Sums", Agreement, PartAgreement, Changes)


@dataclass(frozen=True)
class Score:
    samples: Mapping[int, Mapping[str, Agreement]]
    """By sample, then by output."""
    metrics: Mapping[int, float] = field(default_factory=dict)
    """The user's metric by sample, if there is one."""
    outcomes: Mapping[int, Outcome] = field(default_factory=dict)
    """What the task makes of each sample's answers, if there is a task. A broken answer has no outcome."""
    answers: Mapping[int, Tensors] = field(default_factory=dict)
    whole_set_metric: Callable[[Mapping[int, Tensors]], float] | None = None
    """The user's metric if it sees the whole set, for which alone the candidate's answers are kept."""
    branches: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """The branches that each sample takes in the reference, if it has any."""
    comparisons: Mapping[int, Comparison] = field(default_factory=dict)
    """By sample, what judging each output by its kind showed. Without it, each output counts as one part."""

    @classmethod
    def of(cls, comparisons: Mapping[int, Comparison]) -> "Score":
        return cls({index: each.outputs for index, each in comparisons.items()}, comparisons=comparisons)

    @classmethod
    def of_failure(cls, indices: Iterable[int]) -> "Score":
        """The score of a candidate that did not run, as when rounding changed a shape or an index."""
        return cls({index: {"": Agreement(wrong_shapes=1)} for index in indices})

    def __or__(self, other: "Score") -> "Score":
        merged = {name: {**getattr(self, name), **getattr(other, name)} for name in _BY_SAMPLE}
        return Score(**merged, whole_set_metric=self.whole_set_metric or other.whole_set_metric)

    def only(self, indices: Iterable[int]) -> "Score":
        indices = list(indices)
        tables = {name: getattr(self, name) for name in _BY_SAMPLE}
        kept = {name: {index: table[index] for index in indices if index in table} for name, table in tables.items()}
        return Score(**kept, whole_set_metric=self.whole_set_metric)

    def without_metric(self) -> "Score":
        return replace(self, metrics={}, answers={}, whole_set_metric=None)

    @cached_property
    def outputs(self) -> dict[str, Agreement]:
        """Each output's agreement, pooled over samples."""
        return _pooled(self.samples.values())

    @cached_property
    def parts(self) -> dict[str, PartAgreement]:
        """Each output of real numbers, and each of its segments and fields, pooled over samples."""
        return _pooled(sample.parts for sample in self._by_kind.values())

    @cached_property
    def changes(self) -> dict[str, Changes]:
        """The changes among ids, masks and selections, pooled over samples."""
        return _pooled(sample.changes for sample in self._by_kind.values())

    @property
    def numbers(self) -> dict[str, Agreement]:
        """The outputs that hold real numbers, for which alone an SQNR or a cosine means something."""
        names = {name for sample in self._by_kind.values() for name in sample.parts}
        return {name: agreement for name, agreement in self.outputs.items() if name in names}

    @property
    def broken(self) -> bool:
        return any(agreement.broken for agreement in self.outputs.values())

    @property
    def relative_noise(self) -> float:
        """The noise over signal of whatever is worst, be it an output, a part of one, or its decisions.

        This steers a search, so that it protects what the verdict checks.
        """
        return max(self._noises.values(), default=0.0)

    @property
    def sqnr_db(self) -> float:
        """Of the worst whole output."""
        return min(agreement.sqnr_db for agreement in (self.numbers or self.outputs).values())

    @property
    def cosine(self) -> float:
        return math.nan if self.broken else min(each.cosine for each in (self.numbers or self.outputs).values())

    @cached_property
    def metric(self) -> float | None:
        if self.whole_set_metric is not None:
            return math.nan if self.broken else self.whole_set_metric(self.answers)
        return sum(self.metrics.values()) / len(self.metrics) if self.metrics else None

    def worst_samples(self) -> list[int]:
        """All the samples, starting with those that add most noise to the worst part."""
        damage = {index: (each.broken, each.noise) for index, each in self._weakest.items()}
        return sorted(damage, key=damage.__getitem__, reverse=True)

    def telling_samples(self, count: int) -> list[int]:
        """The samples that show most noise for their size: as many as take about as long as `count` usual ones.

        More are added where those miss a branch, whose nodes would otherwise seem to do no harm.
        """
        weakest = self._weakest
        density = {index: (each.broken, each.noise / max(each.elements, 1)) for index, each in weakest.items()}
        first, *others = sorted(density, key=density.__getitem__, reverse=True)
        chosen = [first]
        room = count * sum(each.elements for each in weakest.values()) / len(weakest) - weakest[first].elements
        for index in others[: count - 1]:
            size = weakest[index].elements
            if size <= 2 * room:
                chosen.append(index)
                room -= size
        for index in others:
            seen = {name for each in chosen for name in self.branches.get(each, ())}
            if not seen.issuperset(self.branches.get(index, ())):
                chosen.append(index)
        return chosen

    def as_if_exact(self) -> "Score":
        """The score that a candidate would have on these samples if it gave the reference's very answers."""
        exact = Score.of({index: sample.as_if_exact() for index, sample in self._by_kind.items()})
        outcomes = {index: outcome.as_if_exact() for index, outcome in self.outcomes.items()}
        return replace(exact, outcomes=outcomes, branches=self.branches)

    @cached_property
    def uncertainty(self) -> float:
        """The standard error of the worst part's noise, as a share of it, by the jackknife over samples."""
        samples = list(self._weakest.values())
        whole = sum(samples, Agreement())
        one_holds_all = any(each.signal >= whole.signal for each in samples)
        if one_holds_all or not 0 < whole.relative_noise < math.inf:
            return 0.0
        left_out = [(whole.noise - each.noise) / (whole.signal - each.signal) for each in samples]
        return math.sqrt(len(samples) - 1) * float(np.std(left_out)) / whole.relative_noise

    @cached_property
    def _by_kind(self) -> dict[int, Comparison]:
        known = self.comparisons
        return {index: known.get(index) or Comparison.of_numbers(outputs) for index, outputs in self.samples.items()}

    @cached_property
    def _noises(self) -> dict[str, float]:
        noises = {label: changes.relative_noise for label, changes in self.changes.items()}
        return noises | {label: part.relative_noise for label, part in self.parts.items()}

    @cached_property
    def _weakest(self) -> dict[int, Agreement]:
        """By sample, the agreement of whatever is worst over all samples."""
        label = max(self._noises, key=self._noises.__getitem__, default="")
        return {index: sample.agreement_of(label) for index, sample in self._by_kind.items()}


def _pooled(samples: Iterable[Mapping[str, _Sums]]) -> dict[str, _Sums]:
    pooled: dict[str, _Sums] = {}
    for sample in samples:
        for name, sums in sample.items():
            pooled[name] = pooled[name] + sums if name in pooled else sums
    return pooled
