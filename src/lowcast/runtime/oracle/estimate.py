"""An estimate: a value as it should be, with a few draws of what rounding could make of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array, is_float, is_numeric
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
    """None where rounding could change even the shape. Such an estimate is open: it bounds nothing."""
    number_format: FloatFormat | None = None
    """The format in which the model stores the value, if that is a float."""
    certain: bool = False
    """Whether rounding cannot change it."""
    stepped: bool = False
    """Whether each element can only be one of its draws, as after rounding to an integer."""
    given: bool = False
    """Whether it was fed or observed rather than computed."""

    @property
    def rtol(self) -> float:
        """The share of its own size by which each element may be off."""
        if self.number_format is None:
            return 0.0
        return jitter_of(self.number_format) * (12 if self._is_narrow else 32)

    @cached_property
    def atol(self) -> Array:
        """What each element may be off by, on top of `rtol`. It is infinite where rounding can give anything."""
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
        shared = excess * (_NARROW_MARGIN if self._is_narrow else _MARGIN) + underflow
        return np.asarray(shared) if bounded.all() else np.where(bounded, shared, np.inf)

    @property
    def tolerance(self) -> Array:
        """What each element may be off by in all."""
        return np.asarray(self.atol + self.rtol * np.abs(np.nan_to_num(self.exact))) if self.rtol else self.atol

    def wrong(self, got: Array) -> Array:
        """Which elements of a result are wrong. NaN and infinity are never excused, however wide the tolerance is."""
        return np.asarray(self.unexplained(got) | self.broken(got))

    def unexplained(self, got: Array) -> Array:
        """Which elements of a result rounding cannot have given. A wrong shape gives one True for all."""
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

    def broken(self, got: Array) -> Array:
        """Which elements of a result are NaN or infinite, although the exact value is finite and fits its type."""
        if not isinstance(self.exact, np.ndarray) or got.shape != self.exact.shape or not is_float(got.dtype):
            return np.array(False)
        limits = self.number_format or FloatFormat.of(got.dtype)
        return np.asarray(~np.isfinite(got) & (np.abs(self.exact) <= limits.largest))

    def differs_only_at_ties(self, got: Array) -> bool:
        """Whether a result that comes in steps has the exact value in all elements but those that a draw flipped."""
        return self.stepped and self.draws is not None and not self.wrong(got).any()

    @property
    def _is_narrow(self) -> bool:
        return self.number_format is not None and self.number_format.dtype.itemsize == 2


def distance(first: Array, second: Array) -> Array:
    """The absolute difference: 0 between equal infinities, infinite at a NaN, at least 1 between unequal integers."""
    with np.errstate(all="ignore"):
        gap = np.abs(np.asarray(first, np.float64) - np.asarray(second, np.float64))
        if first.dtype.kind in "iu":
            return np.where(first == second, 0, np.maximum(np.nan_to_num(gap, nan=np.inf), 1))
        if np.isfinite(gap).all():
            return np.asarray(gap)
        return np.where(first == second, 0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf))
