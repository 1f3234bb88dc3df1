"""Score a model's outputs against a reference's, sample by sample."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from lowcast.data.samples import Samples
from lowcast.data.spool import Spool
from lowcast.evaluate.agreement import Agreement, decibels
from lowcast.formats.arrays import Array, Tensors, is_float, is_numeric
from lowcast.runtime import tasks
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.tasks import Lazy
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, as_given, one_line

Metric = Callable[[Tensors, Tensors], float]
"""Called with one sample's reference and candidate outputs. Higher is better."""
R = TypeVar("R")

_LARGEST_KEPT = 4 << 20  # bytes of one output, for a metric to be called on again after an interruption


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
    """Samples, with the outputs that a reference gave for them. A `Lazy` runner's runs are tasks."""

    def __init__(self, samples: Samples, expected: Iterable[Tensors], metric: Metric | None = None) -> None:
        self.samples, self._metric = samples, metric
        self.expected = Spool()
        self._outputs_fit_cache = True
        for label, outputs in zip(samples.labels, expected, strict=True):
            for name, array in outputs.items():
                if is_float(array.dtype) and np.isnan(array).any():
                    raise InputError(
                        f"The reference itself gives NaN in '{name}' on {label}, so nothing can be measured "
                        "against it. Fix or remove the sample, or see whether `lowcast inspect` finds a bad constant."
                    )
                self._outputs_fit_cache &= is_numeric(array) and array.nbytes <= _LARGEST_KEPT
            self.expected.append(outputs)
        self.inputs, self.outputs = Lazy.of(samples), Lazy.of(self.expected)
        """The samples and the reference's outputs, for tasks."""

    @classmethod
    def of(
        cls, reference: Runner | Lazy[Runner], label: str, samples: Samples, metric: Metric | None = None
    ) -> "Bench":
        return cls(samples, _trusted_runs(reference, label, samples), metric)

    def score(
        self,
        candidate: Runner | Lazy[Runner],
        indices: Sequence[int] | None = None,
        activity: str | None = None,
        *,
        fresh: bool = False,
    ) -> Score:
        """A verdict must be `fresh`, and not from the cache.

        The metric is the user's code, so it is only ever called here: tasks hand it the outputs, and never keep it.
        """
        indices, metric = range(len(self.samples)) if indices is None else indices, self._metric
        shared = candidate, self.inputs, self.outputs, metric is not None
        if isinstance(candidate, Lazy):
            keep = not fresh and (metric is None or self._outputs_fit_cache)
            results = tasks.each(_compared, indices, *shared, kept=(Agreement,) if keep else None)
        else:
            results = tasks.here(_compared, indices, *shared)
        agreements, metrics = {}, {}
        for index, (found, got) in self._labelled(results, indices, activity):
            agreements[index] = found
            if metric is not None:
                broken = any(agreement.broken for agreement in found.values())
                metrics[index] = math.nan if broken else _call(metric, self.expected[index], got)
        return Score(agreements, metrics)

    def results(self, run: Lazy[Callable[[Tensors], R]], indices: Sequence[int], activity: str) -> Iterator[R]:
        """What a function gives for each of some samples."""
        found: Iterator[R] = tasks.each(_result, indices, run, self.inputs)
        return (result for _, result in self._labelled(found, indices, activity))

    def _labelled(self, results: Iterator[R], indices: Sequence[int], activity: str | None) -> Iterator[tuple[int, R]]:
        for index in progress.track(indices, activity) if activity else indices:
            try:
                yield index, next(results)
            except _SampleError as error:
                raise RunError(f"On {self.samples.labels[index]}: {error}") from error


class _SampleError(RunError):
    """A model that was opened did not run on a sample."""


def agreements_of(expected: Tensors, got: Tensors) -> dict[str, Agreement]:
    return {name: Agreement.between(want, got[name], top1=_are_scores(want)) for name, want in expected.items()}


def _result(run: Callable[[Tensors], R], samples: Samples, index: int) -> R:
    try:
        return run(samples[index])
    except RunError as error:
        raise _SampleError(str(error)) from error


def _compared(
    run: Runner, samples: Samples, expected: Spool, with_outputs: bool, index: int
) -> tuple[dict[str, Agreement], Tensors]:
    got = _result(run, samples, index)
    return agreements_of(expected[index], got), got if with_outputs else {}


def _trusted_runs(run: Runner | Lazy[Runner], label: str, samples: Samples) -> Iterator[Tensors]:
    """The outputs of a model that is taken to be right, so that a failed run is the sample's fault."""
    spread = tasks.each if isinstance(run, Lazy) else tasks.here
    results: Iterator[Tensors] = spread(_result, range(len(samples)), run, samples)
    for sample in progress.track(samples.labels, f"Running {label}"):
        try:
            with as_given(label):
                outputs = next(results)
        except _SampleError as error:
            raise InputError(
                f"{label} does not run on {sample}. Check the sample's shapes and values. {error}"
            ) from error
        yield outputs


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
