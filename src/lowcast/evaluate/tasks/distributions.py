"""Compare predicted distributions, which classifiers, CTC models and language models all give."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lowcast.evaluate.outcomes import Ratio
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.support.errors import InputError

_ROWS_AT_A_TIME = 1 << 20  # in elements, so that a language model's rows stay in cache
_TINIEST = 1e-30


@dataclass(frozen=True)
class Scores:
    """Which output holds a model's scores, and in what form."""

    output: str
    are_probabilities: bool

    @classmethod
    def found_in(cls, answers: Iterable[Tensors], task: str) -> "Scores":
        first = next(iter(answers))
        output = main_output(first, ("logits", "scores", "probabilities"), task)
        return cls(output, are_probabilities(first[output]))

    def logits(self, answer: Tensors) -> Array:
        scores = answer[self.output].astype(np.float32, copy=False)
        return np.log(np.maximum(scores, _TINIEST)) if self.are_probabilities else scores


def main_output(answer: Tensors, usual_names: tuple[str, ...], task: str) -> str:
    """The output with one of the usual names, or else the first float output."""
    floats = [name for name, array in answer.items() if is_float(array.dtype) and array.ndim]
    if not floats:
        raise InputError(
            f"The model gives no array of floats, so it cannot be judged as --task {task}. Leave that out."
        )
    return next((name for name in usual_names if name in floats), floats[0])


def are_probabilities(scores: Array) -> bool:
    return bool(scores.size and scores.min() >= 0 and np.allclose(scores.sum(-1, dtype=np.float32), 1, atol=0.02))


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


@dataclass(frozen=True)
class Predictions:
    """How a candidate's rows of logits differ from the source's."""

    changed: Ratio
    likely_changed: Ratio
    divergence: Ratio

    @classmethod
    def between(cls, source: Array, candidate: Array) -> "Predictions":
        """Both are [rows, classes]."""
        rows = len(source)
        top = source.argmax(-1)
        step = max(_ROWS_AT_A_TIME // source.shape[1], 1)
        divergence = likely_changed = 0.0
        for start in range(0, rows, step):
            part = slice(start, start + step)
            want, got = log_softmax(source[part]), log_softmax(candidate[part])
            with np.errstate(invalid="ignore"):  # a masked class is minus infinity on both sides
                divergence += float(np.nansum(np.exp(want) * (want - got), dtype=np.float64))
            # This is the count of changed answers, with the step at a lead of zero smoothed into a sigmoid.
            likely_changed += float(np.abs(sigmoid(_lead(want, top[part])) - sigmoid(_lead(got, top[part]))).sum())
        changed = int((candidate.argmax(-1) != top).sum())
        return cls(Ratio(changed, rows), Ratio(likely_changed, rows), Ratio(max(divergence, 0.0), rows))


def _lead(logits: Array, classes: Array) -> Array:
    """How far each row's given class is ahead of the best other one."""
    rows = np.arange(len(logits))
    others = logits.copy()
    others[rows, classes] = -np.inf
    return np.asarray(logits[rows, classes] - others.max(-1))
