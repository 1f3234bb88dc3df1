"""Score a model's outputs against a reference's, sample by sample."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lowcast import progress
from lowcast.backends.base import Runner
from lowcast.data.samples import Samples
from lowcast.data.spool import Spool
from lowcast.errors import InputError, RunError, one_line
from lowcast.numerics.arrays import Array, Tensors, is_float
from lowcast.numerics.metrics import Agreement, decibels

Metric = Callable[[Tensors, Tensors], float]
"""Called with one sample's reference and candidate outputs. Higher is better."""


@dataclass(frozen=True)
class Score:
    samples: Mapping[int, Mapping[str, Agreement]]
    """By sample, then by output."""
    metrics: Mapping[int, float] = field(default_factory=dict)

    def only(self, indices: Iterable[int]) -> "Score":
        samples = {index: self.samples[index] for index in indices}
        return Score(samples, {index: value for index, value in self.metrics.items() if index in samples})

    @property
    def outputs(self) -> dict[str, Agreement]:
        """Pooled over samples."""
        pooled: dict[str, Agreement] = {}
        for sample in self.samples.values():
            for name, agreement in sample.items():
                pooled[name] = pooled[name] + agreement if name in pooled else agreement
        return pooled

    @property
    def broken(self) -> bool:
        return any(agreement.broken for sample in self.samples.values() for agreement in sample.values())

    @property
    def relative_noise(self) -> float:
        """The worst output's."""
        return max(agreement.relative_noise for agreement in self.outputs.values())

    @property
    def sqnr_db(self) -> float:
        return decibels(self.relative_noise)

    @property
    def cosine(self) -> float:
        return math.nan if self.broken else min(agreement.cosine for agreement in self.outputs.values())

    @property
    def metric(self) -> float | None:
        return sum(self.metrics.values()) / len(self.metrics) if self.metrics else None

    def worst_samples(self) -> list[int]:
        """Those that add most noise to the worst output come first."""
        outputs = self.outputs
        name = max(outputs, key=lambda name: outputs[name].relative_noise)
        damage = {index: (sample[name].broken, sample[name].noise) for index, sample in self.samples.items()}
        return sorted(damage, key=damage.__getitem__, reverse=True)

    def uncertainty(self) -> float:
        """The standard error of the noise as a share of it, by leaving out one sample at a time."""
        outputs = self.outputs
        name = max(outputs, key=lambda name: outputs[name].relative_noise)
        whole, count = outputs[name], len(self.samples)
        parts = [sample[name] for sample in self.samples.values()]
        if count < 2 or not 0 < whole.relative_noise < math.inf or any(part.signal >= whole.signal for part in parts):
            return 0.0
        without = [(whole.noise - part.noise) / (whole.signal - part.signal) for part in parts]
        return math.sqrt(count - 1) * float(np.std(without)) / whole.relative_noise


class Bench:
    """Samples, with the outputs that a reference gave for them."""

    def __init__(self, samples: Samples, expected: Iterable[Tensors], metric: Metric | None = None) -> None:
        self.samples, self._metric = samples, metric
        self.expected = Spool()
        for label, outputs in zip(samples.labels, expected, strict=True):
            for name, array in outputs.items():
                if is_float(array.dtype) and np.isnan(array).any():
                    raise InputError(
                        f"The reference itself gives NaN in '{name}' on {label}, so nothing can be measured "
                        "against it. Fix or remove the sample."
                    )
            self.expected.append(outputs)

    @classmethod
    def of(cls, reference: Runner, label: str, samples: Samples, metric: Metric | None = None) -> "Bench":
        return cls(samples, trusted_runs(reference, label, samples, range(len(samples))), metric)

    def score(self, candidate: Runner, indices: Sequence[int] | None = None, activity: str | None = None) -> Score:
        indices = range(len(self.samples)) if indices is None else indices
        agreements, metrics = {}, {}
        for index in progress.track(indices, activity) if activity else indices:
            try:
                got = candidate(self.samples[index])
            except RunError as error:
                raise RunError(f"On {self.samples.labels[index]}: {error}") from error
            expected = self.expected[index]
            agreements[index] = agreements_of(expected, got)
            if self._metric is not None:
                broken = any(agreement.broken for agreement in agreements[index].values())
                metrics[index] = math.nan if broken else _call(self._metric, expected, got)
        return Score(agreements, metrics)


def agreements_of(expected: Tensors, got: Tensors) -> dict[str, Agreement]:
    return {name: Agreement.between(want, got[name], top1=_are_scores(want)) for name, want in expected.items()}


def trusted_runs(run: Runner, label: str, samples: Samples, indices: Sequence[int]) -> Iterable[Tensors]:
    """The outputs of a model that is taken to be right, so that a failed run is the sample's fault."""
    for index in progress.track(indices, f"Running {label}"):
        try:
            yield run(samples[index])
        except RunError as error:
            raise InputError(
                f"{label} does not run on {samples.labels[index]}. Check the sample's shapes and values. {error}"
            ) from error


def _are_scores(array: Array) -> bool:
    """Whether the last axis could rank classes: a batch of vectors, or rows of probabilities."""
    if not is_float(array.dtype) or array.ndim < 2 or not array.size:
        return False
    return array.ndim == 2 or bool(array.min() >= 0 and np.allclose(array.sum(-1, dtype=np.float32), 1, atol=0.01))


def _call(metric: Metric, expected: Tensors, got: Tensors) -> float:
    try:
        return float(metric(expected, got))
    except Exception as error:  # the user's code
        raise InputError(
            f"The metric failed with {type(error).__name__}: {one_line(error)}. It is called with two dicts of "
            "arrays, the reference's outputs and the candidate's, and must return a number."
        ) from error
