"""GPTQ: round a layer's weights one input at a time, so that later inputs make up for the errors of earlier ones.

This is its LDL form, which needs one Cholesky factor of the inputs' second moments and no inverse. A wide layer's
inputs are cut into blocks, and only correlations within a block are used.
"""

import math
from collections.abc import Callable

import numpy as np

from lowcast.formats.arrays import Array

_WIDEST_BLOCK = 1024  # inputs; memory grows with its square, and time faster still
_BUFFERED_ROWS = 1024  # fewer for fewer inputs, so that the buffer is no larger than the products
_MOST_HELD_OUT = 512  # rows
_HOLD_OUT_EVERY = 6  # samples
_PANEL = 64  # inputs whose errors are handed on together


class Moments:
    """The mean and the covariance of a layer's input rows, which come as [groups, rows, inputs]."""

    def __init__(self) -> None:
        self.count = 0
        self.held_out = np.zeros((0, 0, 0), np.float32)
        """A few rows that count in neither, on which a rounding can be judged."""
        self._samples = 0
        self._pending: list[Array] = []
        self._origin = self._sum = self._products = np.zeros((0, 0, 0), np.float32)

    def add(self, rows: Array) -> None:
        self._samples += 1
        if self._samples % _HOLD_OUT_EVERY == 2 and self.held_out.shape[1] < _MOST_HELD_OUT:
            some = rows[:, :: math.ceil(rows.shape[1] * 4 / _MOST_HELD_OUT)]
            self.held_out = np.concatenate([self.held_out, some], 1) if self.held_out.size else some.copy()
            return
        self._pending.append(rows)
        if sum(each.shape[1] for each in self._pending) >= min(rows.shape[2], _BUFFERED_ROWS):
            self._flush()

    def mean(self) -> Array:
        """[groups, 1, inputs]"""
        self._flush()
        return np.asarray(self._origin + self._sum / self.count)

    def covariance(self) -> Array:
        """[blocks, inputs of a block, inputs of a block]"""
        self._flush()
        offset = in_blocks(self._sum / self.count)
        covariance = self._products / np.float32(self.count)
        covariance -= offset.swapaxes(1, 2) * offset
        return covariance

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = np.concatenate(self._pending, 1)
        self._pending = []
        if not self.count:  # sums about a first mean lose no digits to a large one
            self._origin = rows.mean(1, keepdims=True)
            self._sum = np.zeros_like(self._origin)
        rows -= self._origin
        self._sum += rows.sum(1, keepdims=True)
        blocks = in_blocks(rows)
        products = blocks.swapaxes(1, 2) @ blocks
        self._products = np.add(self._products, products, out=self._products) if self.count else products
        self.count += rows.shape[1]


def in_blocks(matrix: Array, fill: float = 0) -> Array:
    """[groups, rows, inputs] as [blocks, rows, inputs of a block]. The last block of a group is padded with `fill`."""
    groups, rows, inputs = matrix.shape
    count = math.ceil(inputs / _WIDEST_BLOCK)
    # Blocks that divide the inputs evenly need no copy, which is worth a few more of them.
    count = next((each for each in range(count, 2 * count) if inputs % each == 0), count)
    if inputs % count:
        matrix = np.pad(matrix, [(0, 0), (0, 0), (0, -inputs % count)], constant_values=fill)
    return matrix.reshape(groups, rows, count, -1).swapaxes(1, 2).reshape(groups * count, rows, -1)


def round_with_feedback(weight: Array, step: Array, hessian: Array, nearest: Callable[[Array], Array]) -> Array:
    """Return the multiples of `step` that keep the layer's output nearest. Both are [groups, outputs, inputs]."""
    # Inputs are rounded from the last to the first. So those with most energy go last, and are rounded while many
    # others are left to make up for them.
    order = np.argsort(np.einsum("bii->bi", hessian), axis=1, kind="stable")
    ordered = np.stack([block.take(at, 0).take(at, 1) for block, at in zip(hessian, order, strict=True)])
    factor = _cholesky(ordered)
    feedback = np.ascontiguousarray((factor / np.einsum("bii->bi", factor)[:, None]).swapaxes(1, 2), np.float32)

    each_block = np.arange(len(order))[:, None]
    exact = in_blocks(weight).swapaxes(1, 2)[each_block, order]  # [blocks, inputs, outputs]
    steps = in_blocks(step, 1).swapaxes(1, 2)[each_block, order]
    rounded, errors = np.empty_like(exact), np.zeros_like(exact)
    for end in range(exact.shape[1], 0, -_PANEL):
        start = max(end - _PANEL, 0)
        wanted = exact[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for at in range(end - 1, start - 1, -1):
            owed = feedback[:, at, None, at + 1 : end] @ errors[:, at + 1 : end]
            rounded[:, at] = nearest((wanted[:, at - start] + owed[:, 0]) / steps[:, at])
            errors[:, at] = exact[:, at] - rounded[:, at] * steps[:, at]
    restored = rounded[each_block, np.argsort(order, axis=1)]
    return restored.reshape(len(weight), -1, weight.shape[1]).swapaxes(1, 2)[..., : weight.shape[2]]


def _cholesky(matrices: Array) -> Array:
    """The lower factors, a panel of columns at a time. This leaves most of the work to float32 matrix products.

    NumPy's own routine works in float64 throughout, and takes three times as long for a wide block.
    """
    factor = np.zeros_like(matrices)
    for start in range(0, matrices.shape[1], _PANEL):
        end = start + _PANEL
        known = factor[:, start:, :start] @ factor[:, start:end, :start].swapaxes(1, 2)
        panel = matrices[:, start:, start:end] - known
        corner = np.linalg.cholesky(panel[:, :_PANEL])
        factor[:, start:end, start:end] = corner
        if end < matrices.shape[1]:
            factor[:, end:, start:end] = panel[:, _PANEL:] @ np.linalg.inv(corner).swapaxes(1, 2)
    return factor
