"""Round weights so that later ones make up for the errors of earlier ones (GPTQ, in its LDL form)."""

import math
from collections.abc import Callable

import numpy as np

from lowcast.formats.arrays import Array

_WIDEST = 1536  # inputs whose correlations are kept together; memory grows with its square
_BUFFERED = 512  # rows
_CHECKED = 512
_CHECK_EVERY = 6  # samples
_PANEL = 64


class Moments:
    """The mean and the covariance of a layer's input rows, [groups, rows, inputs], and a few rows kept out of both."""

    def __init__(self) -> None:
        self.count = self._samples = 0
        self._pending: list[Array] = []
        self._origin = self._sum = self._products = self.held_out = np.zeros((0, 0, 0), np.float32)

    def add(self, rows: Array) -> None:
        self._samples += 1
        if self._samples % _CHECK_EVERY == 2 and self.held_out.shape[1] < _CHECKED:
            some = rows[:, :: math.ceil(rows.shape[1] * 4 / _CHECKED)]
            self.held_out = np.concatenate([self.held_out, some], 1) if self.held_out.size else some.copy()
            return
        self._pending.append(rows)
        if sum(each.shape[1] for each in self._pending) >= _BUFFERED:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        rows, self._pending = np.concatenate(self._pending, 1), []
        if not self.count:  # sums about a first mean lose no digits to a large one
            self._origin = self._sum = rows.mean(1, keepdims=True)
        rows -= self._origin
        parts = in_blocks(rows)
        products = np.stack([part.T @ part for part in parts]) if len(parts) <= 16 else parts.swapaxes(1, 2) @ parts
        self._products = np.add(self._products, products, out=products) if self.count else products
        self._sum = rows.sum(1, keepdims=True) + (self._sum if self.count else 0)
        self.count += rows.shape[1]

    def mean(self) -> Array:
        """[groups, 1, inputs]"""
        self._flush()
        return np.asarray(self._origin + self._sum / self.count)

    def covariance(self) -> Array:
        """[blocks, inputs of a block, inputs of a block]"""
        self._flush()
        offset = in_blocks(self._sum / self.count)
        return np.asarray(self._products / self.count - offset.swapaxes(1, 2) * offset)


def in_blocks(matrix: Array, fill: float = 0) -> Array:
    """[groups, rows, inputs] as [blocks, rows, inputs of a block]."""
    groups, rows, inputs = matrix.shape
    count = math.ceil(inputs / _WIDEST)
    padded = np.pad(matrix, [(0, 0), (0, 0), (0, -inputs % count)], constant_values=fill) if inputs % count else matrix
    return padded.reshape(groups, rows, count, -1).swapaxes(1, 2).reshape(groups * count, rows, -1)


def round_with_feedback(weight: Array, step: Array, hessian: Array, nearest: Callable[[Array], Array]) -> Array:
    """The multiples of `step` that keep the layer's output nearest. Both are [groups, outputs, inputs]."""
    # The inputs with most energy are rounded first, while many others are left to make up for them.
    order = np.argsort(np.einsum("bii->bi", hessian), axis=1, kind="stable")
    ordered = np.stack([each[at][:, at] for each, at in zip(hessian, order, strict=True)])
    factor = np.linalg.cholesky(ordered).astype(np.float32)
    feedback = np.ascontiguousarray((factor / np.einsum("bii->bi", factor)[:, None]).swapaxes(1, 2))
    batch = np.arange(len(order))[:, None]
    exact, steps = (each.swapaxes(1, 2)[batch, order] for each in (in_blocks(weight), in_blocks(step, 1)))
    rounded, errors = np.empty_like(exact), np.zeros_like(exact)
    for end in range(exact.shape[1], 0, -_PANEL):
        start = max(end - _PANEL, 0)
        wanted = exact[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for at in range(end - 1, start - 1, -1):
            owed = feedback[:, at, None, at + 1 : end] @ errors[:, at + 1 : end]
            rounded[:, at] = nearest((wanted[:, at - start] + owed[:, 0]) / steps[:, at])
            errors[:, at] = exact[:, at] - rounded[:, at] * steps[:, at]
    restored = rounded[batch, np.argsort(order, axis=1)]
    return restored.reshape(len(weight), -1, weight.shape[1]).swapaxes(1, 2)[..., : weight.shape[2]]
