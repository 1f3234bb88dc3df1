"""A score: how closely a candidate's answers follow the reference's, kept sample by sample."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lowcast.evaluate.agreement import Agreement, decibels
from lowcast.evaluate.outcomes import Outcome
from lowcast.formats.arrays import Array, Tensors, is_float

_BY_SAMPLE = ("samples", "metrics", "outcomes", "answers", "branches")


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
        pooled: dict[str, Agreement] = {}
        for sample in self.samples.values():
            for name, agreement in sample.items():
                pooled[name] = pooled[name] + agreement if name in pooled else agreement
        return pooled

    @property
    def broken(self) -> bool:
        return any(agreement.broken for agreement in self.outputs.values())

    @property
    def worst_output(self) -> str:
        return max(self.outputs, key=lambda name: self.outputs[name].relative_noise)

    @property
    def relative_noise(self) -> float:
        return self.outputs[self.worst_output].relative_noise

    @property
    def sqnr_db(self) -> float:
        return decibels(self.relative_noise)

    @property
    def cosine(self) -> float:
        return math.nan if self.broken else min(agreement.cosine for agreement in self.outputs.values())

    @cached_property
    def metric(self) -> float | None:
        if self.whole_set_metric is not None:
            return math.nan if self.broken else self.whole_set_metric(self.answers)
        return sum(self.metrics.values()) / len(self.metrics) if self.metrics else None

    def worst_samples(self) -> list[int]:
        """All the samples, starting with those that add most noise to the worst output."""
        name = self.worst_output
        damage = {index: (sample[name].broken, sample[name].noise) for index, sample in self.samples.items()}
        return sorted(damage, key=damage.__getitem__, reverse=True)

    def telling_samples(self, count: int) -> list[int]:
        """The samples that show most noise for their size: as many as take about as long as `count` usual ones.

        More are added where those miss a branch, whose nodes would otherwise seem to do no harm.
        """
        name = self.worst_output
        density = {
            index: (sample[name].broken, sample[name].noise / max(sample[name].elements, 1))
            for index, sample in self.samples.items()
        }
        first, *others = sorted(density, key=density.__getitem__, reverse=True)
        chosen = [first]
        room = count * self.outputs[name].elements / len(self.samples) - self.samples[first][name].elements
        for index in others[: count - 1]:
            size = self.samples[index][name].elements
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
        return Score(
            {
                index: {
                    name: Agreement(signal=each.signal, energy=each.signal, dot=each.signal, elements=each.elements)
                    for name, each in sample.items()
                }
                for index, sample in self.samples.items()
            },
            outcomes={index: outcome.as_if_exact() for index, outcome in self.outcomes.items()},
            branches=self.branches,
        )

    @cached_property
    def uncertainty(self) -> float:
        """The standard error of the worst output's noise, as a share of it, by the jackknife over samples."""
        name = self.worst_output
        whole = self.outputs[name]
        parts = [sample[name] for sample in self.samples.values()]
        one_holds_all = any(part.signal >= whole.signal for part in parts)
        if one_holds_all or not 0 < whole.relative_noise < math.inf:
            return 0.0
        left_out = [(whole.noise - part.noise) / (whole.signal - part.signal) for part in parts]
        return math.sqrt(len(parts) - 1) * float(np.std(left_out)) / whole.relative_noise


def agreements_of(expected: Tensors, got: Tensors) -> dict[str, Agreement]:
    """Compare one sample's outputs, by name."""
    return {name: Agreement.between(want, got[name], top1=_are_scores(want)) for name, want in expected.items()}


def _are_scores(array: Array) -> bool:
    """Whether the last axis could rank classes: a batch of vectors, or rows of probabilities."""
    if not is_float(array.dtype) or array.ndim < 2 or not array.size:
        return False
    return array.ndim == 2 or bool(array.min() >= 0 and np.allclose(array.sum(-1, dtype=np.float32), 1, atol=0.01))
