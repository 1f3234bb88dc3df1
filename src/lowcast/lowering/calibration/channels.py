"""What each channel of a tensor holds over many samples, in a fixed amount of memory.

Two things are kept: each channel's most extreme values, which decide clipping, and a uniform draw from all rows (the
bulk), which decides rounding.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowcast.formats.arrays import Array

_STRETCHES = 16  # of each sample, whose extremes are candidates for the tails
_SHORTEST_STRIDED = 64  # rows of a stretch; NumPy reduces fewer than this slowly where channels come first
_TAIL_LENGTH = 16
_QUANTILES = 12
_BULK_VALUES = 1 << 16
_FEWEST_BULK_ROWS = 48
_STRIPES = 64


@dataclass(frozen=True)
class Tail:
    """Each channel's highest values, [entries, channels], and the share of its channel that each stands for."""

    values: Array
    shares: Array

    @cached_property
    def extreme(self) -> Array:
        return np.asarray(self.values.max(0))

    def clipping_error(self, limits: Array, weights: Array) -> Array:
        """The weighted squared error under each row of limits, which are [rows, channels]."""
        beyond = self.values - limits[:, None, :]
        np.maximum(beyond, 0, out=beyond)
        return np.asarray(np.square(beyond, out=beyond).reshape(len(limits), -1) @ weights.ravel())


class Fold:
    """The extremes and the bulk of some of the samples."""

    def __init__(self, channels: int) -> None:
        self.count = 0
        """Of rows."""
        self.extremes = np.zeros((2, 0, channels), np.float32)
        """The highest values of x and of -x, in rising order."""
        self.bulk = np.zeros((0, channels), np.float32)
        self._keys = np.zeros(0)
        self._room = max(_BULK_VALUES // channels, _FEWEST_BULK_ROWS)
        self._random = np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        length = math.ceil(len(rows) / _STRETCHES)
        if length < _SHORTEST_STRIDED:
            rows = np.ascontiguousarray(rows)
        whole = len(rows) // length * length
        stretches = [rows[:whole].reshape(-1, length, rows.shape[1])]
        if whole < len(rows):
            stretches.append(rows[None, whole:])
        found = [np.stack([part.max(1), -part.min(1)]) for part in stretches]
        if not all(np.isfinite(each).all() for each in found):
            self.add(np.nan_to_num(rows, posinf=0, neginf=0))
            return
        self.extremes = np.sort(np.concatenate([self.extremes, *found], 1), 1)[:, -_TAIL_LENGTH:]
        # Each row draws a key, and the rows with the lowest keys so far are a uniform draw.
        keys = np.concatenate([self._keys, self._random.random(len(rows))])
        kept = np.sort(np.argpartition(keys, min(self._room, len(keys)) - 1)[: self._room])
        old = kept < len(self._keys)
        self.bulk = np.concatenate([self.bulk[kept[old]], rows[kept[~old] - len(self._keys)]])
        self._keys = keys[kept]
        self.count += len(rows)

    @cached_property
    def upper(self) -> Tail:
        return self._tail(self.extremes[0], self._sorted_bulk[::-1])

    @cached_property
    def lower(self) -> Tail:
        """The tail of -x."""
        return self._tail(self.extremes[1], -self._sorted_bulk)

    @cached_property
    def _sorted_bulk(self) -> Array:
        return np.sort(self.bulk, 0)

    def _tail(self, extremes: Array, falling: Array) -> Tail:
        """Below the extremes that were kept, ever coarser quantiles of the bulk stand in."""
        edges = np.unique(np.geomspace(1, len(falling) + 1, _QUANTILES).round().astype(int)) - 1
        quantiles = falling[(edges[:-1] + edges[1:] - 1) // 2]
        extreme_shares = np.full(extremes.shape, 1 / self.count)
        quantile_shares = (quantiles <= extremes[0]) * np.diff(edges)[:, None] / len(falling)
        shares = np.concatenate([extreme_shares, quantile_shares]).astype(np.float32)
        return Tail(np.concatenate([extremes, quantiles]), shares)


class Channels:
    """Samples go to two folds in turn, so that what is fitted on one can be tried on the other."""

    def __init__(self) -> None:
        self.folds: list[Fold] = []
        self._samples = 0

    def add(self, rows: Array) -> None:
        """Add one sample, as [rows, channels]. What is not finite counts as zero."""
        if not rows.size:
            return
        if len(self.folds) < 2:
            self.folds.append(Fold(rows.shape[1]))
        self.folds[self._samples % 2].add(rows)
        self._samples += 1

    def add_whole(self, array: Array) -> None:
        """Add a tensor that has no channels. It is cut into stripes, so that its tails have more entries."""
        flat = array.ravel()
        if missing := -flat.size % _STRIPES:
            flat = np.concatenate([flat, np.resize(flat[:missing], missing)])
        self.add(flat.reshape(-1, _STRIPES))

    @property
    def count(self) -> int:
        return int(self.bulk.shape[1])

    @cached_property
    def bulk(self) -> Array:
        return np.concatenate([fold.bulk for fold in self.folds])

    @property
    def high(self) -> Array:
        return np.asarray(np.max([fold.upper.extreme for fold in self.folds], 0))

    @property
    def low(self) -> Array:
        return np.asarray(-np.max([fold.lower.extreme for fold in self.folds], 0))

    @cached_property
    def centre(self) -> Array:
        """The middle between each channel's two tails. Shifted by that, a skewed channel wastes no levels."""
        high, negated_low = np.concatenate([fold.extremes for fold in self.folds], 1).mean(1)
        return np.asarray((high - negated_low) / 2)

    def weighted_values(self, shift: Array, factor: Array) -> tuple[Array, Array]:
        """Values that stand in for all those of (x - shift) / factor, and how many each stands for."""
        values, counts = [], []
        for fold in self.folds:
            high, low = fold.extremes
            inside = (fold.bulk < high.min(0)) & (fold.bulk > -low.min(0))
            values += [high, -low, fold.bulk]
            counts += [np.ones(high.shape), np.ones(low.shape), inside * fold.count / len(fold.bulk)]
        return ((np.concatenate(values) - shift) / factor).ravel(), np.concatenate(counts).ravel()
