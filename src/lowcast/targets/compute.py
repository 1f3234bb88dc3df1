"""How a matrix unit computes, as data.

A tensor's type says how it is stored, but not how a MatMul multiplies it: a GPU may round float32 operands to TF32, and
an accelerator may turn them into integers. A `ComputeType` describes that, and a target lists the ones that it has.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lowcast.formats.arrays import Array
from lowcast.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from lowcast.formats.precisions import BF16, FP16, INT8, Ladder
from lowcast.support.documents import AnyCase, Document, WholeNumber

INTEGER_INPUT = "int8"
"""The input type of a matrix op on 8-bit integers, signed or not."""
INPUT_TYPES = ("float32", "float16", "bfloat16", INTEGER_INPUT)
REFERENCE = "float32"
"""The compute type that every target has, whether or not it lists it."""
SIGNIFICANT_BITS = {"float32": 24, "tf32": 11, "float16": 11, "bfloat16": 8}
INTEGER_LIMITS = {"int8": 127, "int16": 32767, "int31": 2**30 - 1}
TIES = ("even", "away", "up", "down", "zero")
SMALLEST_PEAK = 1e-28  # so that a tensor of zeros has a finite scale
_HALF_TYPES = {"float16": np.dtype(np.float16), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
_OPERANDS = (*SIGNIFICANT_BITS, *INTEGER_LIMITS)


@dataclass(frozen=True)
class ComputeType(Document):
    """The formats in which a matrix op multiplies and accumulates. The defaults are plain float32."""

    operands: Annotated[str, AnyCase] = "float32"
    """What the operands are rounded to. Floats become integers by a scale from their own largest magnitude."""
    rounding: Annotated[Literal["nearest", "truncate"], AnyCase] = "nearest"
    accumulator: Annotated[Literal["wide", "float16"], AnyCase] = "wide"
    """A wide one is float32 for floats, and exact for quantised integers."""
    block: WholeNumber = 1
    """How many products are summed exactly before a float16 accumulator takes them."""
    saturation: bool = False
    """Whether each pair of uint8 x int8 products is clipped to 16 bits."""
    flush_subnormals: bool = False
    ties: Annotated[str, AnyCase] = "even"
    """Which way a tie goes when a sum is requantised."""

    def __post_init__(self) -> None:
        for name, allowed in (("operands", _OPERANDS), ("ties", TIES)):
            if getattr(self, name) not in allowed:
                raise ValueError(f"'{name}' must be one of {', '.join(allowed)}, not {getattr(self, name)!r}.")
        if self.rounding == "truncate" and self.operands not in ("tf32", "bfloat16"):
            raise ValueError("only tf32 and bfloat16 operands can be truncated.")
        if (self.saturation and not self.has_byte_operands) or self.block < 1:
            raise ValueError("'saturation' needs int8 operands, and 'block' must be 1 or more.")
        if self.accumulator == "float16" and self.operands in INTEGER_LIMITS:
            raise ValueError("integer operands need the wide accumulator.")

    def takes(self, input_type: str) -> bool:
        """Whether it can serve an op with one of the `INPUT_TYPES`."""
        if input_type == INTEGER_INPUT:
            return self.has_byte_operands or self == EXACT
        if self.saturation:
            return False
        return input_type != "bfloat16" or self.operands in ("float32", "tf32", "bfloat16")

    def holds(self, dtype: DTypeLike) -> bool:
        """Whether its operands are of that float type, or are TF32, which holds every value of a 16-bit float."""
        name = np.dtype(dtype).name
        return self.operands == name or (self.operands == "tf32" and name in _HALF_TYPES)

    @property
    def has_byte_operands(self) -> bool:
        return self.operands == INTEGER_INPUT

    @property
    def has_narrow_sums(self) -> bool:
        """Whether its accumulator is float16."""
        return self.accumulator == "float16"

    @property
    def integer_limit(self) -> int | None:
        """The integer that an operand's largest magnitude is scaled to, or None if operands are floats."""
        return INTEGER_LIMITS.get(self.operands)

    @property
    def significant_bits(self) -> int:
        """The precision of its operands, which must be floats."""
        return SIGNIFICANT_BITS[self.operands]

    @property
    def half_type(self) -> np.dtype[Any] | None:
        """The type of its operands, if they are 16-bit floats."""
        return _HALF_TYPES.get(self.operands)

    @property
    def ladder(self) -> Ladder | None:
        """The ladder whose noise is most like its own, or None if it is about as exact as float32."""
        if self.operands in ("float32", "int31"):
            return None
        return {"int8": INT8, "bfloat16": BF16}.get(self.operands, FP16)

    @property
    def smallest_normal(self) -> float:
        """The magnitude below which an operand is subnormal."""
        return (FLOAT16 if self.operands == "float16" else FLOAT32).smallest_normal

    def rounded(self, operand: Array) -> Array:
        """Return a float operand as the unit sees it, in float32."""
        x = np.asarray(operand, np.float32)
        if limit := self.integer_limit:
            with np.errstate(invalid="ignore"):  # an infinity leaves no scale, and so only NaN
                factor = np.float32(limit) / np.abs(x).max(initial=SMALLEST_PEAK)
                x = np.rint(x * factor) / factor
        elif self.operands == "tf32" or self.rounding == "truncate":
            x = self._without_low_bits(x)
        elif self.operands != "float32":
            half = FLOAT16 if self.operands == "float16" else BFLOAT16
            x = half.store(x).astype(np.float32)
        if self.flush_subnormals:
            x = np.where(np.abs(x) < self.smallest_normal, np.float32(0), x)
        return x

    def _without_low_bits(self, x: Array) -> Array:
        dropped = SIGNIFICANT_BITS["float32"] - self.significant_bits
        bits = x.view(np.uint32)
        if self.rounding == "nearest":  # adding just under half a step, and the last bit kept, sends ties to even
            last_kept = (bits >> dropped) & 1
            bits = bits + last_kept + np.uint32((1 << (dropped - 1)) - 1)
        return np.asarray((bits >> dropped) << dropped).view(np.float32)


EXACT = ComputeType()
BUILT_IN = {
    "float32": EXACT,
    "tf32": ComputeType("tf32"),
    "tf32-truncated": ComputeType("tf32", rounding="truncate"),
    "float16": ComputeType("float16"),
    "float16-narrow": ComputeType("float16", accumulator="float16"),
    "float16-mma": ComputeType("float16", accumulator="float16", block=16),
    "bfloat16": ComputeType("bfloat16"),
    "int16": ComputeType("int16"),
    "int31": ComputeType("int31"),
    "int8": ComputeType("int8"),
    "int8-saturating": ComputeType("int8", saturation=True),
}


@dataclass(frozen=True)
class Support(Document):
    """What a target offers for one type of input."""

    compute_types: tuple[str, ...] = ()
    """The cheapest first, and the most exact last."""
    default: str = ""
    """The one that an op takes unless it is told otherwise."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Environment variables, as "NAME" or "NAME=VALUE", each with the compute type that it selects. The first wins."""
