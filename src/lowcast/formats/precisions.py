"""Precisions: a node's formats for weights, activations and sums, and the ladders that `--precision` names.

This is the only place where a precision has a name. Everything else asks a precision about its formats.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowcast.formats.format import Format
from lowcast.support.documents import Document

DEFAULT_SUMS = "default"


@dataclass(frozen=True)
class Precision(Document):
    weights: Format
    activations: Format
    sums: str = DEFAULT_SUMS
    """The compute type in which a matrix op multiplies and accumulates, or "default" for the target's choice."""

    def __post_init__(self) -> None:
        weights, activations = self.weights, self.activations
        if activations.scales not in ("none", "tensor") or activations.reduced_range:
            raise ValueError("activations have one scale for the tensor, or none, and use their type's full range.")
        if not weights.is_quantised and weights != activations:
            raise ValueError("weights without scales must have the format of the activations.")
        if weights.scales == "tensor" or not weights.symmetric or weights.type.startswith("u"):
            raise ValueError("quantised weights are signed and symmetric, with scales by channel or by block.")
        if activations.dynamic and (weights.type != "int8" or weights.block):
            raise ValueError("dynamic activations need int8 weights with scales by channel.")

    @property
    def is_quantised(self) -> bool:
        return self.weights.is_quantised

    @property
    def is_weight_only(self) -> bool:
        """Whether its weights are quantised in blocks, and its activations stay in float."""
        return bool(self.weights.block) and not self.activations.is_quantised

    @property
    def noise(self) -> float:
        """Roughly what rounding adds to a node's result, as a share of its energy. Use it only in ratios."""
        return self.weights.noise + self.activations.noise

    @property
    def needs_calibration(self) -> bool:
        return self.activations.is_static

    @property
    def clips_activations(self) -> bool:
        """Whether calibration trades clipping against rounding. Floats and wide integers just cover what was seen."""
        return self.gains_from_smoothing and self.activations.is_static

    @property
    def gains_from_smoothing(self) -> bool:
        """Whether its activations are so coarse that one wide channel would drown the others."""
        return self.activations.is_coarse and self.activations.is_integer

    @property
    def sums_in_int32(self) -> bool:
        """Whether it suits an integer kernel, which takes its bias in int32."""
        is_static_integer = self.activations.is_integer and self.activations.is_static
        return is_static_integer and self.weights.is_integer and self.weights.bits == 8


@dataclass(frozen=True, eq=False)
class Ladder:
    """What `--precision` names: the precision that every node starts in, and those that the search may widen it to.

    Every ladder ends in float32.
    """

    start: Precision
    wider: Mapping[str, Precision] = field(default_factory=dict)
    """The rungs below float32, cheapest first. Each is used only on a target that offers it."""
    min_sqnr: float | None = None
    min_cosine: float | None = None
    """The tolerance when the user gives none."""
    max_kl: float = 0.02
    """The same for a model that generates, in nats."""
    narrower: Mapping[str, Precision] = field(default_factory=dict)
    """The rungs below the start, smallest first. Only a budget of bytes sends a node there."""
    for_generation: str = ""
    """The ladder that takes its place in a model that generates, on a target with integer kernels for that one."""


def _all_in(float_type: str) -> Precision:
    return Precision(Format(float_type), Format(float_type))


def _in_blocks(integer_type: str, block: int) -> Precision:
    return Precision(Format(integer_type, "block", block), Format("float32"))


FULL = "fp32"
FULL_PRECISION = _all_in("float32")

INT8_WEIGHTS = Format("int8", "channel")
_INT8_ACTIVATIONS = Format("int8", "tensor", symmetric=False)
_INT16_ACTIVATIONS = Format("int16", "tensor", symmetric=False)
_INT8_DYNAMIC = Precision(INT8_WEIGHTS, Format("uint8", "tensor", symmetric=False, dynamic=True))

_LONG_BLOCKS = {"int4-b128": _in_blocks("int4", 128), "int4-b64": _in_blocks("int4", 64)}
INT8_BLOCKS = {"int8-b32": _in_blocks("int8", 32)}
"""8-bit weights with float activations, as a rung for any ladder."""

FP16 = Ladder(_all_in("float16"), min_sqnr=40, max_kl=0.002)
BF16 = Ladder(_all_in("bfloat16"), min_sqnr=22, max_kl=0.01)  # three bits fewer than float16 is 18 dB
INT8 = Ladder(
    Precision(INT8_WEIGHTS, _INT8_ACTIVATIONS),
    wider={"int8-dynamic": _INT8_DYNAMIC, **INT8_BLOCKS, "int16": Precision(INT8_WEIGHTS, _INT16_ACTIVATIONS)},
    min_cosine=0.99,
    # A few tokens and channels of such a model are huge, and a wrong word leads to more. One range for a whole tensor
    # is too coarse for that, while these kernels find a range for each block of each token.
    for_generation="int8-blocks",
)
INT4 = Ladder(_in_blocks("int4", 32), wider=INT8_BLOCKS, min_cosine=0.99, narrower=_LONG_BLOCKS, max_kl=0.15)

LADDERS = {
    "fp16": FP16,
    "bf16": BF16,
    "int8": INT8,
    "int8-dynamic": Ladder(_INT8_DYNAMIC, wider=INT8_BLOCKS, min_cosine=0.99),
    "int8-blocks": Ladder(_in_blocks("int8", 64), min_cosine=0.99),
    "int16": Ladder(Precision(Format("int16", "channel"), _INT16_ACTIVATIONS), min_sqnr=40),
    "fp8": Ladder(Precision(Format("float8_e4m3fn", "channel"), Format("float8_e4m3fn", "tensor")), min_cosine=0.99),
    "int4": INT4,
}


def precisions_within(ladder: str) -> dict[str, Precision]:
    """What each name means in a plan for this ladder. Its own rungs win, so in an int8 plan int16 has int8 weights."""
    starts = {name: each.start for name, each in LADDERS.items()}
    return {FULL: FULL_PRECISION, **starts, **_LONG_BLOCKS, **INT8_BLOCKS, **LADDERS[ladder].wider}


def half_ladders() -> dict[str, Ladder]:
    """The ladders of 16-bit floats."""
    return {name: ladder for name, ladder in LADDERS.items() if not ladder.start.is_quantised}


def offering_type(dtype: np.dtype[Any]) -> list[str]:
    """The names under which a target can offer tensors of this type, signed or not."""
    signed = dtype.name.removeprefix("u")
    return [name for name, each in LADDERS.items() if signed in (each.start.weights.type, each.start.activations.type)]
