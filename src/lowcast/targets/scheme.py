"""How a target wants a model quantised. generic.toml explains each field."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import ml_dtypes
import numpy as np

from lowcast.formats.format import Format
from lowcast.formats.grids import FLOAT8, Grid, WeightFormat, limits
from lowcast.formats.precisions import Precision
from lowcast.support.documents import AnyCase, Document


@dataclass(frozen=True)
class Scheme(Document):
    placement: Annotated[Literal["operands", "kernels", "everything"], AnyCase] = "operands"
    activations: Annotated[Literal["int8", "uint8"], AnyCase] = "int8"
    symmetric: bool = False
    weight_bits: Literal[7, 8] = 8
    integer_bias: bool = True
    gather_integers: bool = True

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
        if activations.is_integer:
            element_type = f"u{activations.type}" if self.is_unsigned else activations.type
            activations = replace(activations, type=element_type, symmetric=self.symmetric or activations.symmetric)
        return replace(precision, weights=self.adapt_weights(precision.weights), activations=activations)

    def adapt_weights(self, weights: Format) -> Format:
        if self.weight_bits == 7 and weights.type == "int8":
            return replace(weights, reduced_range=True)
        return weights

    def activation_type(self, precision: str) -> Any:
        return FLOAT8 if precision == "fp8" else np.dtype(self.activations.replace("8", precision.removeprefix("int")))

    def grid(self, precision: str, low: float, high: float) -> Grid:
        return Grid.covering(low, high, self.activation_type(precision), symmetric=self.symmetric or precision == "fp8")

    def weights(self, precision: str) -> WeightFormat:
        if precision == "fp8":
            return WeightFormat(FLOAT8, limits(FLOAT8))
        if precision == "int4":
            return WeightFormat(ml_dtypes.int4, (-8, 7), _BLOCK)
        top = 2 ** (15 if precision == "int16" else self.weight_bits - 1) - 1
        return WeightFormat(np.int16 if precision == "int16" else np.int8, (-top, top))


QUANTISED = ("int8", "int16", "fp8", "int4")
_BLOCK = 32
