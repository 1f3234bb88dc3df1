"""The values that a quantised tensor can take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.formats.arrays import Array, is_float

SMALLEST_SCALE = 1e-12  # a product of two must still be a normal float32


@cache
def limits(dtype: Any) -> tuple[float, float]:
    info = ml_dtypes.finfo(dtype) if is_float(np.dtype(dtype)) else ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return float(info.min), float(info.max)


@dataclass(frozen=True, eq=False)
class Grid:
    """A real value is (stored - zero) * scale, as in ONNX's DequantizeLinear."""

    scale: Array
    zero: Array
    axis: int | None = None
    """Along which the scale varies, if it does."""
    block: int = 0

    @classmethod
    def covering(cls, low: float, high: float, dtype: Any, *, symmetric: bool) -> "Grid":
        """One scale for the whole tensor. Zero is always on the grid."""
        (first, last), low, high = limits(dtype), min(low, 0.0), max(high, 0.0)
        if symmetric:
            zero = 0.0 if first < 0 else (last + 1) / 2
            scale = max(-low, high) / (last - zero)
        else:
            scale = (high - low) / (last - first)
            zero = first - round(low / scale) if scale else first
        return cls(np.array(max(scale, SMALLEST_SCALE) if scale else 1, np.float32), np.array(zero).astype(dtype))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.zero.dtype

    @property
    def extent(self) -> tuple[float, float]:
        """The least and the greatest real value on the grid."""
        ends = [(end - self.zero.astype(np.float64)) * self.scale for end in limits(self.dtype)]
        return float(np.min(ends)), float(np.max(ends))

    def same_as(self, other: "Grid") -> bool:
        mine, theirs = ((each.scale.ravel().tolist(), each.zero.ravel().tolist(), each.dtype) for each in (self, other))
        return mine == theirs

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the scales and zero points are as many as a tensor of that shape needs."""
        if self.axis is None:
            return self.zero.size == self.scale.size == 1
        if not -len(shape) <= self.axis < len(shape) or self.zero.shape != self.scale.shape:
            return False
        if not self.block:
            return self.scale.shape == (shape[self.axis],)
        blocks = list(shape)
        blocks[self.axis] = math.ceil(shape[self.axis] / self.block)
        return list(self.scale.shape) == blocks

    def spread(self, parameter: Array, shape: tuple[int, ...]) -> Array:
        """A scale or zero point, ready to broadcast against a tensor of that shape."""
        if self.axis is None or (parameter.size == 1 and not self.block):
            return parameter.reshape(())
        if self.block:
            return parameter.take(np.arange(shape[self.axis]) // self.block, self.axis)
        return parameter.reshape(-1, *[1] * (len(shape) - self.axis % len(shape) - 1))

    def quantise(self, real: Array) -> Array:
        scale, zero = (self.spread(each.astype(np.float32), real.shape) for each in (self.scale, self.zero))
        steps = np.asarray(real / scale)
        whole = steps if is_float(self.dtype) else np.rint(steps)
        return np.asarray(np.clip(whole + zero, *limits(self.dtype))).astype(self.dtype)

    def dequantise(self, stored: Array) -> Array:
        scale, zero = (self.spread(each.astype(np.float32), stored.shape) for each in (self.scale, self.zero))
        real = np.array(stored, np.float32)
        if zero.any():
            real -= zero
        real *= scale
        return real
