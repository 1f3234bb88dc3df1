"""Floating-point formats as data."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.formats.arrays import Array


@dataclass(frozen=True)
class FloatFormat:
    dtype: np.dtype[Any]
    largest: float
    smallest_normal: float
    significant_bits: int

    @classmethod
    @cache
    def of(cls, dtype: Any) -> "FloatFormat":
        limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        return cls(np.dtype(dtype), float(limits.max), float(limits.smallest_normal), int(limits.nmant) + 1)

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def has_short_range(self) -> bool:
        """Whether ordinary values can overflow it. bfloat16 has float32's range."""
        return self.largest < 1e30

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal number."""
        return 2.0**-self.significant_bits

    def store(self, array: Array) -> Array:
        """Round to nearest, ties to even. What is too large becomes infinite, as on hardware."""
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            return array.astype(self.dtype)

    def flush(self, array: Array) -> Array:
        """Subnormal numbers become zero."""
        return np.where(np.abs(array) < self.smallest_normal, np.zeros((), array.dtype), array)


FLOAT16 = FloatFormat.of(np.float16)
BFLOAT16 = FloatFormat.of(ml_dtypes.bfloat16)
FLOAT32 = FloatFormat.of(np.float32)


def peak(array: Array) -> float:
    """The largest finite magnitude, or 0."""
    if not array.size:
        return 0.0
    with np.errstate(invalid="ignore"):
        extremes = abs(float(array.max())), abs(float(array.min()))
    return max(extremes) if np.isfinite(extremes).all() else peak(array[np.isfinite(array)])


def spell(number: float) -> str:
    """A magnitude as people write it: 205,056 or 0.25 or 3.4e+38."""
    return f"{number:,.0f}" if 1e3 <= abs(number) < 1e9 else f"{number:.3g}"
