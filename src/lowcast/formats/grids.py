"""The values that a quantised tensor can take."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.formats.arrays import Array, is_float

FLOAT8 = ml_dtypes.float8_e4m3fn
SMALLEST_SCALE = 1e-12  # a product of two must still be a normal float32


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

    def same_as(self, other: "Grid") -> bool:
        mine, theirs = ((each.scale.ravel().tolist(), each.zero.ravel().tolist(), each.dtype) for each in (self, other))
        return mine == theirs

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
        return np.asarray((stored.astype(np.float32) - zero) * scale)


@dataclass(frozen=True)
class WeightFormat:
    """Weights are symmetric, with a scale for each output channel or for each block of inputs."""

    dtype: Any
    bounds: tuple[float, float]
    block: int = 0

    def grid(self, weight: Array, output_axis: int, input_axis: int) -> Grid:
        sizes = np.abs(weight)
        if not self.block:
            axis, peaks = output_axis, np.moveaxis(sizes, output_axis, 0).reshape(weight.shape[output_axis], -1).max(1)
        else:
            axis, peaks = (
                input_axis,
                np.maximum.reduceat(sizes, range(0, weight.shape[input_axis], self.block), input_axis),
            )
        # Half a step beyond the last value still rounds to it.
        scale = peaks / (self.bounds[1] + (0.5 if self.block else 0))
        return self.with_scale(np.maximum(scale, SMALLEST_SCALE).astype(np.float32), axis)

    def with_scale(self, scale: Array, axis: int) -> Grid:
        return Grid(scale, np.zeros(scale.shape, self.dtype), axis, self.block)

    def nearest(self, steps: Array) -> Array:
        """The nearest values that it holds, still in the type of `steps`."""
        inside = np.minimum(np.maximum(steps, self.bounds[0]), self.bounds[1])
        return np.asarray(inside.astype(FLOAT8).astype(steps.dtype) if self.dtype is FLOAT8 else np.rint(inside))
