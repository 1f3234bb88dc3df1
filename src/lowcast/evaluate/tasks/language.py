"""Language: KL divergence, same top token and perplexity, with a few free generations beside them."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lowcast.data.tokens import Tokenizer
from lowcast.evaluate.outcomes import Outcome, Ratio
from lowcast.evaluate.tasks.distributions import Predictions, log_softmax
from lowcast.formats.arrays import Array, Tensors
from lowcast.runtime.workload import GENERATED

_SHORTEST_LOOP = 12  # tokens, over all its turns
_FEWEST_TURNS = 4
_SHORTEST_TO_STOP_EARLY = 8
_LARGEST_LOSS = 700.0  # whose exponential is still a float


@dataclass(frozen=True)
class Language:
    name: ClassVar[str] = "language"
    loss_is_share: ClassVar[bool] = False
    metric: ClassVar[str] = "perplexity"
    outputs: ClassVar[tuple[str, ...]] = ("logits",)
    tokenizer: Tokenizer
    prompt_length: int
    next_tokens: Array | None
    """For each sample, the true token after each row of its logits. An encoder-decoder's samples have none."""
    cached_rows: int = 0
    """How many of the last rows came through the cache, where the others did not."""

    def metric_of(self, loss: float) -> float:
        return math.exp(min(loss, _LARGEST_LOSS))

    def judge(self, index: int, source: Tensors, candidate: Tensors) -> Outcome:
        predictions = Predictions.between(source["logits"], candidate["logits"])
        nothing = np.zeros(0, np.int64)
        want, got = source.get(GENERATED, nothing), candidate.get(GENERATED, nothing)
        prompt, want, got = want[: self.prompt_length], want[self.prompt_length :], got[self.prompt_length :]
        return Outcome(
            changed=predictions.changed,
            divergence=predictions.divergence,
            cached_divergence=self._cached_divergence(source["logits"], candidate["logits"]),
            source_loss=self._surprise(source["logits"], index),
            candidate_loss=self._surprise(candidate["logits"], index),
            source_answer=self.tokenizer.text_of(want),
            candidate_answer=self.tokenizer.text_of(got),
            label=self.tokenizer.text_of(prompt),
            derailed=derailment(want, got) if want.size else Ratio(),
        )

    def _cached_divergence(self, source: Array, candidate: Array) -> Ratio:
        if not self.cached_rows:
            return Ratio()
        return Predictions.between(source[-self.cached_rows :], candidate[-self.cached_rows :]).divergence

    def _surprise(self, logits: Array, index: int) -> Ratio:
        """The negative log-likelihood of the true tokens."""
        if self.next_tokens is None:
            return Ratio()
        rows = zip(logits, self.next_tokens[index], strict=True)
        return Ratio(-sum(float(log_softmax(row)[token]) for row, token in rows), len(logits))


def derailment(source: Array, candidate: Array) -> Ratio:
    """Count one generation, as derailed if it loops or stops early where the source's does not."""
    loops = _ends_in_loop(candidate) and not _ends_in_loop(source)
    stops_early = len(source) >= _SHORTEST_TO_STOP_EARLY and 3 * len(candidate) < len(source)
    return Ratio(int(loops or (stops_early and not _ends_in_loop(source))), 1)


def _ends_in_loop(tokens: Array) -> bool:
    for period in range(1, len(tokens) // _FEWEST_TURNS + 1):
        tail = tokens[-max(_FEWEST_TURNS * period, _SHORTEST_LOOP) :]
        if len(tail) >= _SHORTEST_LOOP and np.array_equal(tail[period:], tail[:-period]):
            return True
    return False
