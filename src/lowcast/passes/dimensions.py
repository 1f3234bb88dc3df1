"""Give axes of a model's inputs and outputs other names."""

from collections.abc import Mapping

import onnx_ir as ir

from lowcast.graph.walk import name_of
from lowcast.plan import Dimensions
from lowcast.support.errors import InputError


def rename_dimensions(model: ir.Model, dimensions: Mapping[str, Dimensions]) -> None:
    """Rename the axes in place. It changes only declared shapes, and leaves all that the model computes."""
    for value in dict.fromkeys([*model.graph.inputs, *model.graph.outputs]):
        if value.name not in dimensions:
            continue
        names = dimensions[name_of(value)].names
        if value.shape is None or len(value.shape) != len(names):
            raise InputError(f"The plan names {len(names)} axes of '{value.name}', which has another number of them.")
        value.shape = ir.Shape([name or size for name, size in zip(names, value.shape, strict=True)])
