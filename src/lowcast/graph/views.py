"""Views: the ways in which two tensors can hold the same elements in another arrangement.

Exporters copy a weight under a second name, transpose it for one reader or reshape it for another. `view_between`
recognises such copies by their contents, so it does not matter how they came about.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from lowcast.formats.arrays import Array

_PROBES = 64  # elements that are compared before all are
_MOST_AXES = 5  # whose orders are tried


@dataclass(frozen=True)
class View:
    """A tensor of shape `source` is reshaped to `split`, transposed by `order`, and reshaped to `shape`."""

    source: tuple[int, ...]
    split: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def reshaping(cls, source: tuple[int, ...], shape: tuple[int, ...]) -> "View":
        return cls(source, source, tuple(range(len(source))), shape)

    @property
    def transposed(self) -> tuple[int, ...]:
        """The shape after the transposition."""
        return tuple(self.split[axis] for axis in self.order)

    @property
    def reorders(self) -> bool:
        return list(self.order) != sorted(self.order)

    def inverse(self) -> "View":
        return View(self.shape, self.transposed, tuple(np.argsort(self.order).tolist()), self.source)

    def apply(self, array: Array) -> Array:
        return np.ascontiguousarray(array.reshape(self.split).transpose(self.order)).reshape(self.shape)

    def axis_for(self, axis: int) -> int | None:
        """Return where an axis of the source ends up, or None if a reshape splits it or merges it with another."""
        before = _axis_after_reshape(self.source, self.split, axis)
        if before is None:
            return None
        return _axis_after_reshape(self.transposed, self.shape, self.order.index(before))


def view_between(source: Array, copy: Array) -> View | None:
    """Return a view that turns `source` into `copy` bit for bit, or None if there is none."""
    if source.dtype != copy.dtype or source.size != copy.size:
        return None
    bits = np.dtype(f"V{source.itemsize}" if source.itemsize > 8 else f"u{source.itemsize}")
    source, copy = source.view(bits), copy.view(bits)
    places = np.linspace(0, source.size - 1, _PROBES).astype(np.int64)
    for view in _candidates(source.shape, copy.shape):
        moved = source.reshape(view.split).transpose(view.order)
        if np.array_equal(moved.flat[places], copy.flat[places]) and np.array_equal(moved, copy.reshape(moved.shape)):
            return view
    return None


def _candidates(source: tuple[int, ...], shape: tuple[int, ...]) -> Iterator[View]:
    """Yield the plain reshape, then each transposition before a reshape, then each after one."""
    yield View.reshaping(source, shape)
    yield from _transposing(source, shape)
    yield from (view.inverse() for view in _transposing(shape, source))


def _transposing(source: tuple[int, ...], shape: tuple[int, ...]) -> list[View]:
    split = tuple(size for size in source if size != 1)
    if len(split) > _MOST_AXES:
        return []
    views = [View(source, split, order, shape) for order in permutations(range(len(split)))]
    # Those that need no reshape come first, since they keep every axis.
    return sorted((view for view in views if view.reorders), key=lambda view: view.transposed != shape)


def _axis_after_reshape(before: tuple[int, ...], after: tuple[int, ...], axis: int) -> int | None:
    outer = math.prod(before[:axis])
    matches = (at for at, size in enumerate(after) if size == before[axis] and math.prod(after[:at]) == outer)
    return next(matches, None)
