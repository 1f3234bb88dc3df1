"""Embedding: the answer is a sample's nearest neighbours among the other samples, by cosine similarity.

The candidate's vector searches the source's vectors, as when a lowered model queries an index that already exists.
So each sample is judged by itself, and a candidate that turns the whole space does not pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lowcast.data.spool import Spool
from lowcast.evaluate.outcomes import Outcome, Ratio
from lowcast.evaluate.tasks.distributions import main_output
from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError

POOLING_MODES = ("cls_token", "lasttoken", "max_tokens", "mean_tokens")
"""As sentence-transformers names them."""

_USUAL_OUTPUTS = ("sentence_embedding", "text_embeds", "image_embeds", "embeddings", "last_hidden_state")
_MOST_NEIGHBOURS = 10
_FEWEST_SAMPLES = 5


@dataclass(frozen=True)
class Pooling:
    """How an output with a vector for each token becomes one vector for each row of the batch."""

    output: str
    mode: str
    """One of POOLING_MODES."""
    masks: Sequence[Array | None]
    """Each sample's attention mask, if the model takes one."""

    def unit_vectors(self, answer: Tensors, index: int) -> Array:
        vectors = np.atleast_2d(answer[self.output]).astype(np.float32)
        if vectors.ndim == 3:
            mask = self.masks[index]
            if mask is None or mask.shape != vectors.shape[:2] or not mask.any(1).all():
                mask = np.ones(vectors.shape[:2])
            vectors = np.array([self._pooled(tokens[seen != 0]) for tokens, seen in zip(vectors, mask, strict=True)])
        elif vectors.ndim > 3:  # a feature map, in NCHW
            vectors = vectors.sum(tuple(range(2, vectors.ndim)))
        return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))

    def _pooled(self, tokens: Array) -> Array:
        match self.mode:
            case "cls_token":
                return np.asarray(tokens[0])
            case "lasttoken":
                return np.asarray(tokens[-1])
            case "max_tokens":
                return np.asarray(tokens.max(0))
        return np.asarray(tokens.mean(0))


@dataclass(frozen=True)
class Embedding:
    name: ClassVar[str] = "embedding"
    loss_is_share: ClassVar[bool] = True
    metric: ClassVar[str] = "nearest neighbour's accuracy"
    pooling: Pooling
    corpus: Array
    """The source's unit vectors."""
    owners: Array
    """The sample that each of them comes from."""
    samples: Sequence[str]
    labels: Sequence[str]
    """Empty for a sample without one."""

    @classmethod
    def of(
        cls,
        answers: Spool,
        masks: Sequence[Array | None],
        samples: Sequence[str],
        labels: Sequence[Any],
        *,
        pooling_mode: str,
    ) -> "Embedding":
        pooling = Pooling(main_output(answers[0], _USUAL_OUTPUTS, cls.name), pooling_mode, masks)
        vectors = [pooling.unit_vectors(answer, index) for index, answer in enumerate(answers)]
        owners = np.repeat(np.arange(len(vectors)), list(map(len, vectors)))
        if len(owners) < _FEWEST_SAMPLES or len({each.shape[1] for each in vectors}) > 1:
            raise InputError(
                f"An embedding is judged by its neighbours, so it needs {_FEWEST_SAMPLES} or more vectors of one "
                "length. Give more samples."
            )
        words = ["" if label is None else str(label).strip().casefold() for label in labels]
        return cls(pooling, np.concatenate(vectors), owners, samples, words)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.pooling.output,)

    def metric_of(self, loss: float) -> float:
        return 1 - loss

    def judge(self, index: int, source: Tensors, candidate: Tensors) -> Outcome:
        want, got = self._neighbours(source, index), self._neighbours(candidate, index)
        lost = sum(len(set(before) - set(after)) for before, after in zip(want, got, strict=True))
        return Outcome(
            changed=Ratio(lost, want.size),
            source_loss=self._mistakes(want, index),
            candidate_loss=self._mistakes(got, index),
            source_answer=self._spell(want[0], unlike=got[0]),
            candidate_answer=self._spell(got[0], unlike=want[0]),
            label=self.labels[index],
        )

    def _neighbours(self, answer: Tensors, index: int) -> Array:
        """For each of the sample's vectors, the nearest others in the corpus, nearest first."""
        similarity = self.pooling.unit_vectors(answer, index) @ self.corpus.T
        own = np.flatnonzero(self.owners == index)
        similarity[np.arange(len(own)), own] = -np.inf
        count = min(_MOST_NEIGHBOURS, (len(self.corpus) - 1) // 4)
        return np.asarray(np.argsort(-similarity, kind="stable")[:, :count])

    def _mistakes(self, neighbours: Array, index: int) -> Ratio:
        if not self.labels[index]:
            return Ratio()
        nearest = self.owners[neighbours[:, 0]]
        return Ratio(sum(self.labels[each] != self.labels[index] for each in nearest), len(nearest))

    def _spell(self, neighbours: Array, unlike: Array) -> str:
        return ", ".join(f"near {self.samples[self.owners[each]]}" for each in neighbours if each not in unlike)
