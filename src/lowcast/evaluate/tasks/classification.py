"""Classification: the answer is the best class, of a whole sample or of each token or pixel.

A mask, or a model that gives several labels, says no nearly everywhere. There only the places count where either side
says yes, since a model that always said no would otherwise keep nearly every answer.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar

import numpy as np

from lowcast.data.spool import Spool
from lowcast.evaluate.outcomes import Outcome, Ratio
from lowcast.evaluate.tasks.distributions import Predictions, Scores, are_probabilities
from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError, did_you_mean, some_of

_SHOWN_ROWS = 12
_EDGE = 1e-7
_SHORTEST_SIDE = 32  # of a map, as far as telling it from a number of classes goes


class ClassNames:
    """Reads a label as a class, by its name in any letter case or by its number."""

    def __init__(self, names: Sequence[str], count: int) -> None:
        self._names, self._count = names, count
        # ImageNet's classes have several names, as in "tench, Tinca tinca".
        synonyms = [(_plain(part), index) for index, name in enumerate(names) for part in name.split(",")]
        uses = Counter(word for word, _ in synonyms)
        self._by_word = {word: index for word, index in synonyms if uses[word] == 1}
        self._by_word |= {_plain(name): index for index, name in enumerate(names)}

    def find(self, label: object) -> int | None:
        word = _plain(str(label))
        if word in self._by_word:
            return self._by_word[word]
        number = re.fullmatch(r"\+?(\d{1,9})([.,]0*)?", str(label).strip())
        return int(number[1]) if number and int(number[1]) < self._count else None

    def index_of(self, label: object, sample: str) -> int:
        index = self.find(label)
        if index is None:
            names = f"{some_of(self._names)}, or " if self._names else ""
            raise InputError(
                f"{sample} has the label '{label}', which is none of the model's classes: {names}the numbers 0 to "
                f"{self._count - 1}.{did_you_mean(str(label), self._names) or ' Fix or remove it.'}"
            )
        return index


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name.strip().casefold())


@dataclass(frozen=True)
class Classification:
    name: ClassVar[str] = "classification"
    loss_is_share: ClassVar[bool] = True
    scores: Scores
    class_names: tuple[str, ...]
    class_axis: int
    is_yes_or_no: bool
    """Whether each score is a decision of its own, as in a model with one logit or with several labels."""
    counts_only_yes: bool = False
    labels: tuple[tuple[int, ...], ...] = ()
    """For each sample, the class of each of its rows. It is empty for a sample without a label."""

    @classmethod
    def of(cls, answers: Spool, class_names: tuple[str, ...], *, multi_label: bool) -> "Classification":
        scores = Scores.found_in(answers, cls.name)
        first = answers[0][scores.output]
        axis = _class_axis(first, len(class_names))
        if not multi_label and first.shape[axis] > 1:
            scores = replace(scores, are_probabilities=are_probabilities(np.moveaxis(first, axis, -1)))
            return cls(scores, class_names, axis, is_yes_or_no=False)
        within_unit = all(0 <= each[scores.output].min() <= each[scores.output].max() <= 1 for each in answers)
        is_mask = first.ndim == 4 and first[0].size > 1
        scores = replace(scores, are_probabilities=within_unit)
        return cls(scores, class_names, axis, is_yes_or_no=True, counts_only_yes=multi_label or is_mask)

    @property
    def metric(self) -> str:
        return "intersection over union" if self.counts_only_yes else "accuracy"

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.scores.output,)

    def classes(self, answer: Tensors) -> ClassNames:
        return ClassNames(() if self.is_yes_or_no else self.class_names, self._rows(answer).shape[1])

    def labelled(self, labels: Sequence[Any], answers: Spool, samples: Sequence[str]) -> "Classification":
        classes = self.classes(answers[0])
        found = []
        for index, (label, sample) in enumerate(zip(labels, samples, strict=True)):
            # Public test sets write -1 where they keep the label to themselves.
            each = [] if label is None or str(label).strip() == "-1" else np.ravel(label).tolist()
            if each and len(each) != (rows := len(self._rows(answers[index]))):
                raise InputError(f"{sample} has {len(each)} labels for {rows} answers. Give one for each, or none.")
            found.append(tuple(classes.index_of(one, sample) for one in each))
        return replace(self, labels=tuple(found))

    def metric_of(self, loss: float) -> float:
        return 1 - loss

    def judge(self, index: int, source: Tensors, candidate: Tensors) -> Outcome:
        want, got = self._rows(source), self._rows(candidate)
        label = self.labels[index] if self.labels else ()
        predictions = Predictions.between(want, got)
        before, after = want.argmax(-1), got.argmax(-1)
        changed = self._differences(before, after)
        return Outcome(
            changed=changed,
            likely_changed=Ratio(predictions.likely_changed.amount, changed.out_of),
            divergence=predictions.divergence,
            source_loss=self._differences(before, np.array(label)) if label else Ratio(),
            candidate_loss=self._differences(after, np.array(label)) if label else Ratio(),
            source_answer=self._spell(before.tolist()),
            candidate_answer=self._spell(after.tolist()),
            label=self._spell(label),
        )

    def _differences(self, first: Array, second: Array) -> Ratio:
        counted = np.count_nonzero(first | second) if self.counts_only_yes else len(first)
        return Ratio(int((first != second).sum()), int(counted))

    def _rows(self, answer: Tensors) -> Array:
        """The logits as [answers, classes]."""
        if self.is_yes_or_no:
            yes = answer[self.scores.output].astype(np.float32).ravel()
            if self.scores.are_probabilities:
                yes = np.clip(yes, _EDGE, 1 - _EDGE)
                yes = np.log(yes / (1 - yes))
            return np.stack([np.zeros_like(yes), yes], -1)
        logits = np.moveaxis(self.scores.logits(answer), self.class_axis, -1)
        return logits.reshape(-1, logits.shape[-1])

    def _spell(self, classes: Sequence[int]) -> str:
        if self.counts_only_yes and len(classes) == len(self.class_names):
            return some_of(compress(self.class_names, classes), _SHOWN_ROWS) or "nothing"
        if self.counts_only_yes and classes:
            return f"yes for {sum(classes):,} of {len(classes):,}"
        names = () if self.is_yes_or_no else self.class_names
        return some_of((names[each] if each < len(names) else each for each in classes), _SHOWN_ROWS)


def _class_axis(scores: Array, named_classes: int) -> int:
    """Return the axis of the classes. It is the last, except in a map that is laid out as NCHW."""
    if scores.ndim != 4:
        return -1
    _, first, middle, last = scores.shape
    if first == named_classes or middle == last:
        return 1
    is_nhwc = last == named_classes or first == middle or last < min(first, middle, _SHORTEST_SIDE)
    return -1 if is_nhwc or are_probabilities(scores) else 1
