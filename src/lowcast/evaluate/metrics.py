"""The user's own metric, which sees either one sample at a time, or the whole set with its labels."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowcast.data.spool import Spool
from lowcast.formats.arrays import Tensors
from lowcast.support.errors import InputError, one_line

Metric = Callable[..., float]
"""Higher is better. It is called with one sample's reference and candidate outputs, and the results are averaged.

One that requires an argument named `labels` is called once, with a list of each side's outputs and the labels.
"""


def sees_whole_set(metric: Metric) -> bool:
    try:
        labels = inspect.signature(metric).parameters.get("labels")
    except ValueError:  # some built-in functions have no signature
        return False
    return labels is not None and labels.default is labels.empty


@dataclass(frozen=True)
class WholeSetMetric:
    metric: Metric
    references: Spool
    labels: Sequence[Any]
    """None for a sample that has no label."""

    def __call__(self, answers: Mapping[int, Tensors]) -> float:
        """Score the candidate's answers to some of the samples."""
        order = sorted(answers)
        references = [self.references[index] for index in order]
        labels = [self.labels[index] for index in order]
        try:
            return float(self.metric(references, [answers[index] for index in order], labels=labels))
        except Exception as error:  # the user's code
            raise _failure(error, "lists of the reference's outputs, the candidate's and the labels") from error


def metric_of_sample(metric: Metric, expected: Tensors, got: Tensors) -> float:
    try:
        return float(metric(expected, got))
    except Exception as error:  # the user's code
        raise _failure(error, "two dicts of arrays, the reference's outputs and the candidate's") from error


def _failure(error: Exception, arguments: str) -> InputError:
    return InputError(
        f"The metric failed with {type(error).__name__}: {one_line(error)}. It is called with {arguments}, and must "
        "return a number."
    )
