"""Run a workload through a reference once, keep its answers, and score any number of candidates against them."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from lowcast.data.spool import Spool
from lowcast.evaluate.kinds.comparison import COMPARISON_TYPES, Comparison
from lowcast.evaluate.kinds.lineage import Lineage
from lowcast.evaluate.kinds.rubric import Rubric
from lowcast.evaluate.metrics import Metric as Metric
from lowcast.evaluate.metrics import WholeSetMetric, metric_of_sample, sees_whole_set
from lowcast.evaluate.outcomes import Outcome, Ratio, Task
from lowcast.evaluate.score import Score
from lowcast.formats.arrays import Tensors, is_float, is_numeric
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.tasks import LOCAL, Executor, Lazy
from lowcast.runtime.workload import GENERATED, Workload
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, as_given

R = TypeVar("R")

_LARGEST_CACHED_OUTPUT = 4 << 20  # bytes; outputs are cached so that a metric can be called again after a restart


class Evaluator:
    """A candidate given as a `Lazy` runner goes through the executor. An open runner cannot leave this process."""

    def __init__(
        self,
        workload: Workload,
        answers: Iterable[Tensors],
        metric: Metric | None = None,
        executor: Executor = LOCAL,
        lineage: Lineage | None = None,
    ) -> None:
        """With the `lineage` of the reference's outputs, their kinds follow from its graph as well as from the data."""
        self.workload, self.executor = workload, executor
        self.answers = Spool()
        self.task: Task | None = None
        self._labels: Sequence[Any] = [None] * len(workload.labels)
        self.branches: Mapping[int, tuple[str, ...]] = {}
        """The branches that each sample takes in the reference, once those have been followed."""
        self._metric = metric
        self._answers_fit_cache = True
        for label, answer in zip(workload.labels, answers, strict=True):
            _refuse_nan(answer, label)
            self.answers.append(answer)
            if not all(is_numeric(array) and array.nbytes <= _LARGEST_CACHED_OUTPUT for array in answer.values()):
                self._answers_fit_cache = False
        # Wrapped once, so that they are hashed and sent to workers only once.
        self.shared_workload = Lazy.of(workload)
        self._shared_answers = Lazy.of(self.answers)
        self.shared_rubric = Lazy.of(Rubric(self.answers, lineage))
        self._shared_task: Lazy[Task | None] = Lazy.of(None)

    @classmethod
    def against(
        cls,
        reference: Runner | Lazy[Runner],
        label: str,
        workload: Workload,
        metric: Metric | None = None,
        executor: Executor = LOCAL,
        lineage: Lineage | None = None,
    ) -> "Evaluator":
        """Take the answers from a model that is trusted, so that a run which fails is the sample's fault."""
        answers = _trusted_answers(reference, label, workload, executor if isinstance(reference, Lazy) else LOCAL)
        return cls(workload, answers, metric, executor, lineage)

    def judging(self, task: Task | None, labels: Sequence[Any]) -> "Evaluator":
        """Return an evaluator whose scores also hold the task's outcomes. The labels are for the user's metric."""
        other = copy.copy(self)
        other.task = task
        other._shared_task = Lazy.of(task)
        other._labels = labels
        return other

    def driven_by(self, workload: Workload) -> "Evaluator":
        """Return an evaluator with the same answers, for another workload over the same samples."""
        other = copy.copy(self)
        other.workload = workload
        other.shared_workload = Lazy.of(workload)
        return other

    def with_branches(self, taken: Mapping[int, tuple[str, ...]]) -> "Evaluator":
        """Return an evaluator whose scores also say which branches each sample takes."""
        other = copy.copy(self)
        other.branches = taken
        return other

    def __len__(self) -> int:
        return len(self.answers)

    def score(
        self,
        candidate: Runner | Lazy[Runner],
        indices: Sequence[int] | None = None,
        activity: str | None = None,
        *,
        fresh: bool = False,
    ) -> Score:
        """Score some samples, or all. A score that a verdict rests on must be `fresh`, and not from the cache."""
        indices = range(len(self)) if indices is None else indices
        executor = self.executor if isinstance(candidate, Lazy) else LOCAL
        # The metric is the user's code, so it is only ever called here. Tasks hand back the answers for it.
        wants_answers = self._metric is not None
        cached = not fresh and (self._answers_fit_cache or not wants_answers)
        shared = candidate, self.shared_workload, self._shared_answers, self.shared_rubric, self._shared_task
        results = executor.map(
            _compare_sample,
            indices,
            *shared,
            wants_answers,
            cached_types=(_Compared, Outcome, Ratio, *COMPARISON_TYPES) if cached else None,
            concurrently=isinstance(candidate, Lazy),
        )
        whole_set_metric = None
        if self._metric is not None and sees_whole_set(self._metric):
            whole_set_metric = WholeSetMetric(self._metric, self.answers, self._labels)
        comparisons, metrics, outcomes, answers = {}, {}, {}, {}
        for index, found in self._name_failures(results, indices, activity):
            # Named only here, so that cached results outlive a move of the data.
            comparisons[index] = replace(found.comparison, label=self.workload.labels[index])
            if found.outcome is not None:
                outcomes[index] = found.outcome
            if whole_set_metric is not None:
                answers[index] = found.answer
            elif self._metric is not None and (found.comparison.broken or found.resized):
                metrics[index] = math.nan
            elif self._metric is not None:
                metrics[index] = metric_of_sample(self._metric, self.answers[index], found.answer)
        branches = {index: self.branches[index] for index in indices if index in self.branches}
        agreements = {index: comparison.outputs for index, comparison in comparisons.items()}
        return Score(agreements, metrics, outcomes, answers, whole_set_metric, branches, comparisons)

    def map_calls(
        self, function: Lazy[Callable[[Tensors], R]], indices: Sequence[int], activity: str | None
    ) -> Iterator[R]:
        """Apply a function to the inputs of every call that the given samples make of the graph."""
        results: Iterator[tuple[R, ...]] = self.executor.map(
            _map_calls, indices, function, self.shared_workload, concurrently=True
        )
        for _, of_sample in self._name_failures(results, indices, activity):
            yield from of_sample

    def _name_failures(
        self, results: Iterator[R], indices: Sequence[int], activity: str | None
    ) -> Iterator[tuple[int, R]]:
        for index in progress.track(indices, activity) if activity else indices:
            try:
                yield index, next(results)
            except _SampleError as error:
                raise RunError(f"On {self.workload.labels[index]}: {error}") from error


@dataclass(frozen=True)
class _Compared:
    comparison: Comparison
    outcome: Outcome | None
    answer: Tensors
    """Empty unless the user's metric needs it."""
    resized: bool
    """Whether a selection has another number of rows, which a metric of one sample is not written for."""


class _SampleError(RunError):
    """A model opened, and then did not run on a sample."""


def _answer(run: Runner, workload: Workload, index: int) -> Tensors:
    try:
        return workload.answer(run, index)
    except RunError as error:
        raise _SampleError(str(error)) from error


def _map_calls(function: Callable[[Tensors], R], workload: Workload, index: int) -> tuple[R, ...]:
    try:
        return tuple(function(inputs) for inputs in workload.calls(index))
    except RunError as error:
        raise _SampleError(str(error)) from error


def _compare_sample(
    run: Runner, workload: Workload, references: Spool, rubric: Rubric, task: Task | None, with_answer: bool, index: int
) -> _Compared:
    expected = references[index]
    answer = _answer(run, workload, index)
    tensors = {name: array for name, array in expected.items() if name != GENERATED}
    comparison = rubric.compare(index, tensors, answer)
    outcome = None if task is None or comparison.broken else task.judge(index, expected, answer)
    resized = any(answer[name].shape != array.shape for name, array in tensors.items())
    return _Compared(comparison, outcome, answer if with_answer else {}, resized)


def _trusted_answers(
    run: Runner | Lazy[Runner], label: str, workload: Workload, executor: Executor
) -> Iterator[Tensors]:
    answers: Iterator[Tensors] = executor.map(
        _answer, range(len(workload.labels)), run, workload, concurrently=isinstance(run, Lazy)
    )
    for sample in progress.track(workload.labels, f"Running {label}"):
        try:
            with as_given(label):
                answer = next(answers)
        except _SampleError as error:
            raise InputError(
                f"{label} does not run on {sample}. Check the sample's shapes and values. {error}"
            ) from error
        yield answer


def _refuse_nan(answer: Tensors, sample: str) -> None:
    for name, array in answer.items():
        if is_float(array.dtype) and np.isnan(array).any():
            raise InputError(
                f"The reference itself gives NaN in '{name}' on {sample}, so nothing can be measured "
                "against it. Fix or remove the sample, or see whether `lowcast inspect` finds a bad constant."
            )
