"""Where in a tensor the rows of a batch lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array, is_float


@dataclass(frozen=True)
class Layout:
    """The axis is read as [outer, batch, inner], which covers a batch that has merged with its neighbours."""

    axis: int
    outer: int = 1
    added: bool = False
    """Whether the source lacks this axis, having squeezed it away."""

    def join(self, parts: Sequence[Array]) -> Array:
        if self.added:
            return np.stack(parts, self.axis)
        before, after = parts[0].shape[: self.axis], parts[0].shape[self.axis + 1 :]
        inner = parts[0].shape[self.axis] // self.outer
        joined = np.stack([part.reshape(*before, self.outer, inner, *after) for part in parts], self.axis + 1)
        return joined.reshape(*before, self.outer * len(parts) * inner, *after)

    def rows(self, array: Array, count: int) -> list[Array]:
        """The elements of each row, flat."""
        if count == 1 or not array.size:
            return [array.ravel()] * count
        by_row = array.reshape(self.lead(array.shape), count, -1)
        return [by_row[:, row].ravel() for row in range(count)]

    def lead(self, shape: Sequence[int]) -> int:
        """The product of the sizes that come before the batch."""
        return math.prod(shape[: self.axis]) * self.outer


def layout_of(batched: Array, parts: Sequence[Array], slack: float, likely: Sequence[Layout] = ()) -> Layout | None:
    """One in which `batched` is made of the parts. Where several fit, as for equal rows, a `likely` one wins."""
    fitting = sorted(_by_shape(batched.shape, parts[0].shape, len(parts)), key=lambda each: each not in likely)
    return next((layout for layout in fitting if alike(batched, layout.join(parts), slack)), None)


def alike(got: Array, want: Array, slack: float) -> bool:
    """Equal, but for `slack` times the largest element, which allows for another order of summation."""
    if got.shape != want.shape:
        return False
    if not is_float(want.dtype) or np.array_equal(got, want):
        return np.array_equal(got, want)
    scale = float(np.abs(want).max(where=np.abs(want) < 1e30, initial=0))
    return np.allclose(got, want, slack, slack * scale, equal_nan=True)


def _by_shape(batched: tuple[int, ...], single: tuple[int, ...], count: int) -> Iterator[Layout]:
    for axis in range(len(batched)):
        if batched == (*single[:axis], count, *single[axis:]):
            yield Layout(axis, added=True)
        elif axis < len(single) and batched == (*single[:axis], single[axis] * count, *single[axis + 1 :]):
            size = single[axis]
            small = [outer for outer in range(1, math.isqrt(size) + 1) if size % outer == 0]
            yield from (Layout(axis, outer) for outer in sorted({1, *small, *(size // each for each in small)}))
