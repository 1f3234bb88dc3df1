"""Where in a tensor the rows of a batch lie, and how to find that out from the tensor's values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array, is_float

_HUGE = 1e30  # infinities and masks lie beyond this, and say nothing of the other elements' scale


@dataclass(frozen=True)
class Layout:
    """The axis that holds the batch. It is read as [outer, batch, inner], so the batch may share it with others."""

    axis: int
    outer: int = 1
    added: bool = False
    """Whether the source lacks this axis, having squeezed its batch of 1 away."""

    def join(self, parts: Sequence[Array]) -> Array:
        """Put the source's tensors for several samples together as one batch."""
        if self.added:
            return np.stack(parts, self.axis)
        shape = parts[0].shape
        before, after = shape[: self.axis], shape[self.axis + 1 :]
        inner = shape[self.axis] // self.outer
        joined = np.stack([part.reshape(*before, self.outer, inner, *after) for part in parts], self.axis + 1)
        return joined.reshape(*before, self.outer * len(parts) * inner, *after)

    def rows(self, array: Array, count: int) -> list[Array]:
        """Split a tensor of `count` rows into the elements of each, flat."""
        if count == 1 or not array.size:
            return [array.ravel()] * count
        by_row = array.reshape(self.stretches(array.shape), count, -1)
        return [by_row[:, row].ravel() for row in range(count)]

    def stretches(self, shape: Sequence[int]) -> int:
        """In how many separate stretches of memory a row lies, which is the product of the sizes before the batch."""
        return math.prod(shape[: self.axis]) * self.outer


def layout_of(batched: Array, parts: Sequence[Array], slack: float, likely: Sequence[Layout] = ()) -> Layout | None:
    """Find a layout in which `batched` is made of the parts. Where several fit, a `likely` one wins."""
    fitting = _layouts_by_shape(batched.shape, parts[0].shape, len(parts))
    for layout in sorted(fitting, key=lambda each: each not in likely):
        if alike(batched, layout.join(parts), slack):
            return layout
    return None


def alike(got: Array, want: Array, slack: float) -> bool:
    """Whether two tensors are equal but for `slack` times the largest element, as after another order of summation."""
    if got.shape != want.shape:
        return False
    if np.array_equal(got, want):
        return True
    if not is_float(want.dtype):
        return False
    scale = float(np.abs(want).max(where=np.abs(want) < _HUGE, initial=0))
    return np.allclose(got, want, slack, slack * scale, equal_nan=True)


def _layouts_by_shape(batched: tuple[int, ...], single: tuple[int, ...], count: int) -> Iterator[Layout]:
    """Each layout in which `count` tensors of the `single` shape make one of the `batched` shape."""
    for axis in range(len(batched)):
        if batched == (*single[:axis], count, *single[axis:]):
            yield Layout(axis, added=True)
        elif axis < len(single) and batched == (*single[:axis], single[axis] * count, *single[axis + 1 :]):
            yield from (Layout(axis, outer) for outer in _divisors(single[axis]))


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({1, *small, *(number // each for each in small)})
