"""What each channel of a tensor holds over many samples, in a fixed amount of memory."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowcast.formats.arrays import Array

_STRETCHES = 16  # of each sample, whose extremes are candidates for the tails
_TAIL = 16
_QUANTILES = 12
_BULK = 1 << 16  # values
_STRIPES = 64


@dataclass(frozen=True)
class Tail:
    """One end of each channel's values, [entries, channels], with the share of the channel that each stands for."""

    values: Array
    shares: Array

    @cached_property
    def extreme(self) -> Array:
        return np.asarray(self.values.max(0))

    def clipping(self, limits: Array, weights: Array) -> Array:
        """The weighted mean squared error under each row of limits, [rows, channels]."""
        beyond = np.maximum(self.values - limits[:, None, :], 0)
        return np.asarray(np.square(beyond, out=beyond).reshape(len(limits), -1) @ (self.shares * weights).ravel())


class Fold:
    """The extremes of some samples, and a uniform draw from all their rows."""

    def __init__(self, channels: int) -> None:
        self.count = 0
        self._room = max(_BULK // channels, 48)
        self.ends = np.zeros((2, 0, channels), np.float32)  # the highest of x, and of -x
        self.bulk, self._keys = np.zeros((0, channels), np.float32), np.zeros(0)
        self._random = np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        count = len(rows)
        length = math.ceil(count / _STRETCHES)
        whole = count // length * length
        parts = [rows[:whole].reshape(-1, length, rows.shape[1]), *([rows[None, whole:]] if whole < count else [])]
        found = [np.stack([part.max(1), -part.min(1)]) for part in parts]
        if not all(np.isfinite(each).all() for each in found):
            self.add(np.nan_to_num(rows, posinf=0, neginf=0))
            return
        self.ends = np.sort(np.concatenate([self.ends, *found], 1), 1)[:, -_TAIL:]
        # Each row draws a key, and the rows with the lowest keys so far are the uniform draw.
        keys = np.concatenate([self._keys, self._random.random(count)])
        kept = np.sort(np.argpartition(keys, min(self._room, len(keys)) - 1)[: self._room])
        old = kept < len(self._keys)
        self.bulk, self._keys = np.concatenate([self.bulk[kept[old]], rows[kept[~old] - len(self._keys)]]), keys[kept]
        self.count += count

    @cached_property
    def tails(self) -> tuple[Tail, Tail]:
        """Of x and of -x. Below the extremes that were kept, ever coarser quantiles of the uniform draw stand in."""
        found, ordered = [], np.sort(self.bulk, 0)
        edges = np.unique(np.geomspace(1, len(ordered) + 1, _QUANTILES).round().astype(int)) - 1
        for ends, falling in zip(self.ends, (ordered[::-1], -ordered), strict=True):
            quantiles = falling[(edges[:-1] + edges[1:] - 1) // 2]
            shares = [
                np.full(ends.shape, 1 / self.count),
                (quantiles <= ends[0]) * np.diff(edges)[:, None] / len(ordered),
            ]
            found.append(Tail(np.concatenate([ends, quantiles]), np.concatenate(shares).astype(np.float32)))
        return found[0], found[1]


class Channels:
    """Samples go to two folds in turn, so that what is fitted on one can be tried on the other."""

    def __init__(self) -> None:
        self.folds: list[Fold] = []
        self._samples = 0

    def add(self, rows: Array) -> None:
        """[rows, channels]. What is not finite counts as zero."""
        if not rows.size:
            return
        if len(self.folds) < 2:
            self.folds.append(Fold(rows.shape[1]))
        self.folds[self._samples % 2].add(rows)
        self._samples += 1

    def add_whole(self, array: Array) -> None:
        """A tensor without channels, in stripes, so that its tails have more entries."""
        self.add(np.resize(array, (math.ceil(array.size / _STRIPES), _STRIPES)))

    @property
    def count(self) -> int:
        return int(self.bulk.shape[1])

    @cached_property
    def bulk(self) -> Array:
        return np.concatenate([fold.bulk for fold in self.folds])

    @property
    def high(self) -> Array:
        return np.asarray(np.max([fold.tails[0].extreme for fold in self.folds], 0))

    @property
    def low(self) -> Array:
        return np.asarray(-np.max([fold.tails[1].extreme for fold in self.folds], 0))

    def weighted_values(self, shift: Array, factor: Array) -> tuple[Array, Array]:
        """A stand-in for all values of (x - shift) / factor, and how many each stands for."""
        values, counts = [], []
        for fold in self.folds:
            high, low = fold.ends
            inside = (fold.bulk < high.min(0)) & (fold.bulk > -low.min(0))
            values += [high, -low, fold.bulk]
            counts += [np.ones(high.shape), np.ones(low.shape), inside * fold.count / len(fold.bulk)]
        return ((np.concatenate(values) - shift) / factor).ravel(), np.concatenate(counts).ravel()
