"""How a target wants a model quantised. generic.toml explains each field."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, get_args

import numpy as np

from lowcast.formats.format import Format
from lowcast.formats.grids import SMALLEST_SCALE, Grid, limits
from lowcast.formats.precisions import LADDERS, Precision, precisions_within
from lowcast.support.documents import AnyCase, Document, WholeNumber
from lowcast.targets.blocks import BlockScheme

_ActivationType = Literal["int8", "uint8"]
_IntegerType = Annotated[Literal["int8", "uint8", "int16", "uint16"], AnyCase]
_WeightBits = Literal[7, 8]


@dataclass(frozen=True)
class FixedGrid(Document):
    """The scale and the zero point that an op's result must have in one integer type."""

    op: str
    type: _IntegerType
    scale: float
    zero: WholeNumber

    def __post_init__(self) -> None:
        least, most = limits(np.dtype(self.type))
        if not (SMALLEST_SCALE <= self.scale < math.inf and least <= self.zero <= most):
            raise ValueError(f"the scale must be above 0, and the zero point must fit {self.type}.")


@dataclass(frozen=True)
class Scheme(Document):
    placement: Annotated[Literal["operands", "kernels", "everything"], AnyCase] = "operands"
    activations: Annotated[_ActivationType, AnyCase] = "int8"
    symmetric: bool = False
    weight_bits: _WeightBits = 8
    integer_bias: bool = True
    gather_integers: bool = True
    blocks: BlockScheme = field(default_factory=BlockScheme)
    table_scales: Annotated[Literal["row", "tensor"], AnyCase] = "row"
    norm_bias: bool = False
    same_width: bool = False
    operand_pairs: tuple[tuple[_IntegerType, _IntegerType], ...] = ()
    fixed_grids: tuple[FixedGrid, ...] = ()
    converts_inputs: bool = False

    def __post_init__(self) -> None:
        if self.has_floats and (self.same_width or self.fixed_grids or self.table_scales == "tensor"):
            raise ValueError('same_width, fixed_grids and one scale for a table need placement = "everything".')

    @property
    def has_floats(self) -> bool:
        """Whether a float op may be added to the graph."""
        return self.placement != "everything"

    @property
    def is_unsigned(self) -> bool:
        return self.activations == "uint8"

    def adapt(self, precision: Precision) -> Precision:
        """Return the precision with this target's signedness, symmetry and range of weights."""
        activations = precision.activations
        if activations.is_integer and activations.is_static:
            element_type = f"u{activations.type}" if self.is_unsigned else activations.type
            activations = replace(activations, type=element_type, symmetric=self.symmetric or activations.symmetric)
        return replace(precision, weights=self.adapt_weights(precision.weights), activations=activations)

    def second_operand(self, first: Format) -> Format:
        """The format of a matrix op's second activation, given that of its first. A signed one is symmetric."""
        second = next((second for own, second in self.operand_pairs if own == first.type), first.type)
        return first if second == first.type else Format(second, "tensor", symmetric=not second.startswith("u"))

    def fixed_grid(self, op: str, dtype: np.dtype[Any]) -> Grid | None:
        """The grid that the op's result must have in this type, if the target fixes one."""
        for each in self.fixed_grids:
            if each.op == op and each.type == dtype.name:
                return Grid(np.array(each.scale, np.float32), np.array(each.zero, dtype))
        return None

    def adapt_weights(self, weights: Format) -> Format:
        if weights.block:
            return self.blocks.adapt(weights)
        if self.weight_bits == 7 and weights.type == "int8":
            return replace(weights, reduced_range=True)
        return weights


def meanings_of(name: str, blocks: BlockScheme) -> set[Precision]:
    """Every precision that a built-in name can stand for, in any ladder and under any scheme with such blocks."""
    schemes = [
        Scheme(activations=activations, symmetric=symmetric, weight_bits=bits, blocks=each)
        for activations in get_args(_ActivationType)
        for symmetric in (False, True)
        for bits in get_args(_WeightBits)
        for each in (blocks, BlockScheme())
    ]
    plain = [within[name] for within in map(precisions_within, LADDERS) if name in within]
    return {scheme.adapt(precision) for scheme in schemes for precision in plain}
