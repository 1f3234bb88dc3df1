"""How a target wants a model quantised. The built-in targets' files explain each field."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.formats.grids import FLOAT8, Grid, WeightFormat, limits

QUANTISED = ("int8", "int16", "fp8", "int4")
_CHOICES = {"placement": ("operands", "kernels", "everything"), "activations": ("int8", "uint8"), "weight_bits": (7, 8)}
_BLOCK = 32


@dataclass(frozen=True)
class Scheme:
    placement: str = "operands"
    activations: str = "int8"
    symmetric: bool = False
    weight_bits: int = 8
    integer_bias: bool = True
    gather_integers: bool = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"'{name}' must be one of {', '.join(map(str, choices))}, not {getattr(self, name)!r}."
                )

    @property
    def has_floats(self) -> bool:
        """Whether a float op may be added to the graph."""
        return self.placement != "everything"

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
