"""The tasks whose answer is a transcript: CTC models, and encoder-decoders that write down speech."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import ClassVar

from rapidfuzz.distance import Levenshtein

from lowcast.data.tokens import Tokenizer
from lowcast.evaluate.outcomes import Outcome, Ratio
from lowcast.evaluate.tasks.distributions import Predictions, Scores
from lowcast.evaluate.tasks.language import derailment
from lowcast.formats.arrays import Array, Tensors
from lowcast.runtime.workload import GENERATED

_WORD_DELIMITER = "|"


@dataclass(frozen=True)
class Ctc:
    """Greedy CTC decoding. A vocabulary with a word delimiter is judged by words, and any other by characters."""

    name: ClassVar[str] = "ctc"
    loss_is_share: ClassVar[bool] = True
    scores: Scores
    vocabulary: Sequence[str]
    """If it is unknown, it is empty, and each token counts as a character."""
    blank: int
    labels: Sequence[str | None]

    @property
    def metric(self) -> str:
        return "word error rate" if self._has_words else "character error rate"

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.scores.output,)

    @property
    def _has_words(self) -> bool:
        """In a vocabulary that has a space, as an OCR model's does, the delimiter is a plain character."""
        return _WORD_DELIMITER in self.vocabulary and " " not in self.vocabulary

    def metric_of(self, loss: float) -> float:
        return loss

    def judge(self, index: int, source: Tensors, candidate: Tensors) -> Outcome:
        want, got = self._frames(source), self._frames(candidate)
        texts = self._decode(want), self._decode(got), self.labels[index]
        outcome = _compare_texts(*texts, by_words=self._has_words)
        rows = (-1, want.shape[-1])
        return replace(outcome, divergence=Predictions.between(want.reshape(rows), got.reshape(rows)).divergence)

    def _frames(self, answer: Tensors) -> Array:
        """The logits as [batch, time, tokens]. Some models put time first, and their batch is 1."""
        logits = self.scores.logits(answer)
        logits = logits.reshape(-1, *logits.shape[-2:]) if logits.ndim > 1 else logits.reshape(1, 1, -1)
        return logits.swapaxes(0, 1) if logits.shape[1] == 1 else logits

    def _decode(self, frames: Array) -> str:
        lines = []
        for best in frames.argmax(-1).tolist():
            tokens = [token for token, _ in groupby(best) if token != self.blank]
            lines.append("".join(map(self._spell, tokens)))
        text = "\n".join(lines)
        return text.replace(_WORD_DELIMITER, " ").strip() if self._has_words else text

    def _spell(self, token: int) -> str:
        if token < len(self.vocabulary):
            return self.vocabulary[token]
        return chr(0x4E00 + token % 0x5000)  # any distinct characters serve for counting edits


@dataclass(frozen=True)
class Speech:
    name: ClassVar[str] = "speech"
    loss_is_share: ClassVar[bool] = True
    metric: ClassVar[str] = "word error rate"
    outputs: ClassVar[tuple[str, ...]] = ("logits",)
    tokenizer: Tokenizer
    prompt_length: int
    labels: Sequence[str | None]

    def metric_of(self, loss: float) -> float:
        return loss

    def judge(self, index: int, source: Tensors, candidate: Tensors) -> Outcome:
        want, got = source[GENERATED][self.prompt_length :], candidate[GENERATED][self.prompt_length :]
        texts = self.tokenizer.text_of(want).strip(), self.tokenizer.text_of(got).strip(), self.labels[index]
        return replace(
            _compare_texts(*texts, by_words=True),
            divergence=Predictions.between(source["logits"], candidate["logits"]).divergence,
            derailed=derailment(want, got),
        )


def _compare_texts(source: str, candidate: str, label: str | None, *, by_words: bool) -> Outcome:
    def edits(truth: str | None, text: str) -> Ratio:
        if truth is None:
            return Ratio()
        wanted, got = (_words(truth), _words(text)) if by_words else (list(truth), list(text))
        return Ratio(Levenshtein.distance(wanted, got), len(wanted))

    return Outcome(
        changed=edits(source, candidate),
        source_loss=edits(label, source),
        candidate_loss=edits(label, candidate),
        source_answer=source,
        candidate_answer=candidate,
        label=label or "",
    )


def _words(text: str) -> list[str]:
    """Letter case and punctuation are no errors in a transcript."""
    return re.findall(r"[\w']+", text.casefold())
