"""A number format: the type in which a tensor is stored, and how its scales are chosen."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

import ml_dtypes
import numpy as np

from lowcast.formats.arrays import Array
from lowcast.formats.floats import FloatFormat
from lowcast.formats.grids import SMALLEST_SCALE, Grid, limits
from lowcast.support.documents import AnyCase, Document, WholeNumber

_UNSCALED_TYPES = ("float32", "float16", "bfloat16")
_SCALED_TYPES = ("int4", "int8", "uint8", "int16", "uint16", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Format(Document):
    type: Annotated[str, AnyCase]
    """The element type, by its name in NumPy or ml_dtypes."""
    scales: Annotated[Literal["none", "tensor", "channel", "block"], AnyCase] = "none"
    """What each scale covers. A plain float has none; any other format is quantised, and stored through Q/DQ."""
    block: WholeNumber = 0
    """How many consecutive inputs of a layer share a scale, if scales are by block."""
    symmetric: bool = True
    """Whether the zero point lies in the middle of the type's range."""
    reduced_range: bool = False
    """Whether one bit stays unused, as in the 7-bit weights that cannot saturate an x86 kernel."""
    dynamic: bool = False
    """Whether the scale and the zero point are found at run time, from the extremes of each tensor as it comes."""

    def __post_init__(self) -> None:
        types = _SCALED_TYPES if self.is_quantised else _UNSCALED_TYPES
        if self.type not in types:
            raise ValueError(f"where 'scales' is {self.scales}, 'type' must be one of {', '.join(types)}.")
        if (self.scales == "block") != (self.block != 0) or not 0 <= self.block < 2**31:
            raise ValueError("'block' must be a size above 0 for scales by block, and 0 otherwise.")
        if not self.is_integer and (self.reduced_range or not self.symmetric):
            raise ValueError("only an integer type can be asymmetric or have a reduced range.")
        if self.dynamic and (self.type != "uint8" or self.scales != "tensor" or self.symmetric):
            raise ValueError("a dynamic format is asymmetric uint8 with one scale, as DynamicQuantizeLinear gives it.")

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtype_named(self.type)

    @property
    def is_quantised(self) -> bool:
        return self.scales != "none"

    @property
    def is_static(self) -> bool:
        """Whether it is quantised with scales that are fixed in the model."""
        return self.is_quantised and not self.dynamic

    @property
    def is_half(self) -> bool:
        """Whether it is a 16-bit float, which a node takes through Casts and not through Q/DQ."""
        return not self.is_quantised and self.bits == 16

    @property
    def is_integer(self) -> bool:
        return "int" in self.type

    @property
    def bits(self) -> int:
        describe = ml_dtypes.iinfo if self.is_integer else ml_dtypes.finfo
        return int(describe(self.dtype).bits)

    @property
    def is_coarse(self) -> bool:
        """Whether its rounding error is large enough that clipping, smoothing or careful rounding can pay."""
        return self.is_quantised and self.bits <= 8

    @property
    def noise(self) -> float:
        """Roughly the energy of its rounding errors over that of bell-shaped values."""
        if not self.is_integer:
            return float(ml_dtypes.finfo(self.dtype).eps) ** 2 / 20  # type: ignore[no-untyped-call]
        # The more values share a scale, the further out the largest lies. Each doubling costs about 1 dB.
        return float(2 * 4.0 ** (self.reduced_range - self.bits) * (min(self.block or 256, 256) / 32) ** 0.3)

    @property
    def as_float(self) -> FloatFormat:
        return FloatFormat.of(self.dtype)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value that a weight is stored as."""
        low, high = limits(self.dtype)
        if self.reduced_range:
            low, high = low // 2, high // 2
        # Blocks have too few levels to spare one. Elsewhere, kernels expect a range that is the same on both sides.
        return (low, high) if self.block else (-high, high)

    def grid_for_range(self, low: float, high: float) -> Grid:
        """The grid, with one scale, for an activation that runs from `low` to `high`."""
        return Grid.covering(low, high, self.dtype, symmetric=self.symmetric)

    def grid_for_weights(self, weights: Array, output_axis: int, input_axis: int) -> Grid:
        """The symmetric grid, with a scale for each output channel or block, that clips no weight."""
        top = self.bounds[1]
        if self.block:
            axis = input_axis
            peaks = np.maximum.reduceat(np.abs(weights), range(0, weights.shape[axis], self.block), axis)
            if self.is_integer:
                top += 0.5  # half a step beyond the last value still rounds to it
        else:
            axis = output_axis
            others = tuple(each for each in range(weights.ndim) if each != axis)
            peaks = np.maximum(weights.max(others), -weights.min(others))
        scale = np.maximum(peaks / top, SMALLEST_SCALE).astype(np.float32)
        return Grid(scale, np.zeros(scale.shape, self.dtype), axis, self.block)

    def nearest(self, steps: Array) -> Array:
        """Round multiples of the scale to values that a weight can be stored as. The result keeps its float type."""
        low, high = self.bounds
        inside = np.minimum(np.maximum(steps, low), high)
        if self.is_integer:
            return np.asarray(np.rint(inside))
        return np.asarray(inside.astype(self.dtype).astype(steps.dtype))


@cache
def _dtype_named(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))
