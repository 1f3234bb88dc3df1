"""How a target wants a model quantised. generic.toml explains each field."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, get_args

from lowcast.formats.format import Format
from lowcast.formats.precisions import LADDERS, Precision, precisions_within
from lowcast.support.documents import AnyCase, Document
from lowcast.targets.blocks import BlockScheme

_ActivationType = Literal["int8", "uint8"]
_WeightBits = Literal[7, 8]


@dataclass(frozen=True)
class Scheme(Document):
    placement: Annotated[Literal["operands", "kernels", "everything"], AnyCase] = "operands"
    activations: Annotated[_ActivationType, AnyCase] = "int8"
    symmetric: bool = False
    weight_bits: _WeightBits = 8
    integer_bias: bool = True
    gather_integers: bool = True
    blocks: BlockScheme = field(default_factory=BlockScheme)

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
