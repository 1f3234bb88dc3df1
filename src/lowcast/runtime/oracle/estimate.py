"""A value as it should be, with a few draws of what rounding could make of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array, is_numeric
from lowcast.formats.floats import FLOAT32, FloatFormat

_MARGIN = 16.0  # times the largest deviation drawn
_NARROW_MARGIN = 4.0  # for 16 bits, where storing a result dwarfs all that kernels differ in
_FINEST = 2.0**-44  # the oracle's own accuracy


def jitter_of(number_format: FloatFormat) -> float:
    """The relative size of the noise that stands for one op's rounding."""
    return max(number_format.roundoff * (1 if number_format.dtype.itemsize == 2 else 2), _FINEST)


@dataclass(frozen=True)
class Estimate:
    exact: Any
    """An array, a list of them, or None for an absent optional."""
    draws: tuple[Any, ...] | None
    """None where rounding could change even the shape."""
    number_format: FloatFormat | None = None
    certain: bool = False
    """Whether rounding cannot change it."""
    stepped: bool = False
    """Whether each element can only be one of its draws, as after rounding to an integer."""
    given: bool = False
    """Whether it was fed or observed rather than computed."""

    @property
    def rtol(self) -> float:
        if self.number_format is None:
            return 0.0
        return jitter_of(self.number_format) * (12 if self._narrow else 32)

    @cached_property
    def atol(self) -> Array:
        """What each element may be off by, on top of `rtol`. Infinite where rounding can give anything."""
        if self.draws is None:
            return np.array(np.inf)
        if not self.draws or not is_numeric(self.exact):
            return np.array(0.0)
        deviation = np.maximum.reduce([distance(self.exact, draw) for draw in self.draws])
        if self.number_format is None:
            return np.asarray(deviation)
        underflow = max(FLOAT32.smallest_normal, self.number_format.smallest_normal * self.number_format.roundoff * 2)
        if self.stepped:
            return np.asarray(deviation + underflow)
        # A few draws say little about one element, so all share the largest deviation that `rtol` does not cover.
        bounded = np.isfinite(deviation)
        excess = deviation.max(where=bounded & (deviation > self.rtol / 4 * np.abs(self.exact)), initial=0)
        shared = excess * (_NARROW_MARGIN if self._narrow else _MARGIN) + underflow
        return np.asarray(shared) if bounded.all() else np.where(bounded, shared, np.inf)

    @property
    def tolerance(self) -> Array:
        return np.asarray(self.atol + self.rtol * np.abs(np.nan_to_num(self.exact))) if self.rtol else self.atol

    def wrong(self, got: Array) -> Array:
        """Which elements of a result rounding does not explain; one for all, if the shape is wrong."""
        if not isinstance(self.exact, np.ndarray) or self.draws is None:
            return np.array(False)
        if got.shape != self.exact.shape:
            return np.array(True)
        if np.array_equal(got, self.exact):
            return np.zeros(got.shape, bool)
        if not is_numeric(self.exact):
            return np.asarray(got.astype(str) != self.exact.astype(str))
        # ONNX leaves open what most ops make of a NaN.
        return np.asarray((distance(self.exact, got) > self.tolerance) & (self.exact == self.exact))

    @property
    def _narrow(self) -> bool:
        return self.number_format is not None and self.number_format.dtype.itemsize == 2


def distance(first: Array, second: Array) -> Array:
    """Zero between equal infinities, infinite at a NaN, and at least 1 between unequal integers."""
    with np.errstate(all="ignore"):
        gap = np.abs(np.asarray(first, np.float64) - np.asarray(second, np.float64))
        if first.dtype.kind in "iu":
            return np.where(first == second, 0, np.maximum(np.nan_to_num(gap, nan=np.inf), 1))
        return (
            np.asarray(gap)
            if np.isfinite(gap).all()
            else np.where(first == second, 0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf))
        )
