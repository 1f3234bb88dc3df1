"""Classification: the answer is the best class, of a whole sample or of each token or pixel."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from lowcast.data.spool import Spool
from lowcast.evaluate.outcomes import Outcome, Ratio
from lowcast.evaluate.tasks.distributions import Predictions, Scores
from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError, did_you_mean, some_of

_SHOWN_ROWS = 12
_EDGE = 1e-7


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
    metric: ClassVar[str] = "accuracy"
    scores: Scores
    class_names: tuple[str, ...]
    is_yes_or_no: bool
    """Whether each score is a decision of its own, as in a model with one logit or with several labels."""
    labels: tuple[tuple[int, ...], ...] = ()
    """For each sample, the class of each of its rows. It is empty for a sample without a label."""

    @classmethod
    def of(cls, answers: Spool, class_names: tuple[str, ...], *, multi_label: bool) -> "Classification":
        scores = Scores.found_in(answers, cls.name)
        first = answers[0][scores.output]
        is_yes_or_no = multi_label or (first.shape[-1] == 1 and first.ndim < 4)
        if is_yes_or_no:
            within_unit = all(0 <= each[scores.output].min() <= each[scores.output].max() <= 1 for each in answers)
            return cls(replace(scores, are_probabilities=within_unit), (), is_yes_or_no)
        return cls(scores, class_names, is_yes_or_no)

    def classes(self, answer: Tensors) -> ClassNames:
        return ClassNames(self.class_names, self._rows(answer).shape[1])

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
        return Outcome(
            changed=predictions.changed,
            likely_changed=predictions.likely_changed,
            divergence=predictions.divergence,
            source_loss=_mistakes(want, label),
            candidate_loss=_mistakes(got, label),
            source_answer=self._spell(want.argmax(-1).tolist()),
            candidate_answer=self._spell(got.argmax(-1).tolist()),
            label=self._spell(label),
        )

    def _rows(self, answer: Tensors) -> Array:
        """The logits as [answers, classes]."""
        if self.is_yes_or_no:
            yes = answer[self.scores.output].astype(np.float32).ravel()
            if self.scores.are_probabilities:
                yes = np.clip(yes, _EDGE, 1 - _EDGE)
                yes = np.log(yes / (1 - yes))
            return np.stack([np.zeros_like(yes), yes], -1)
        logits = self.scores.logits(answer)
        if logits.ndim == 4 and not self.scores.are_probabilities and logits.shape[-1] != len(self.class_names):
            logits = np.moveaxis(logits, 1, -1)  # a map of classes, in NCHW
        return logits.reshape(-1, logits.shape[-1])

    def _spell(self, classes: Sequence[int]) -> str:
        names = (self.class_names[each] if each < len(self.class_names) else each for each in classes)
        return some_of(names, _SHOWN_ROWS)


def _mistakes(logits: Array, label: Sequence[int]) -> Ratio:
    return Ratio(int((logits.argmax(-1) != label).sum()), len(label)) if label else Ratio()
