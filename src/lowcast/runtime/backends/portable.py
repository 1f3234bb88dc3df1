"""Inputs and outputs in types that NumPy files and runtimes' Python bindings can carry."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk


def _stand_in(value: ir.Value) -> ir.DataType | None:
    if not isinstance(value.type, ir.TensorType) or not value.dtype or value.dtype.numpy().isbuiltin != 2:
        return None
    return ir.DataType.FLOAT if value.dtype.is_floating_point() else ir.DataType.INT8


def with_portable_io(model: ir.Model) -> ir.Model:
    """The model itself, or a copy that takes and gives float32 for bfloat16 and float8, and int8 for int4."""
    if not any(_stand_in(value) for value in (*model.graph.inputs, *model.graph.outputs)):
        return model
    model = model.clone()
    editor = edit.Editor(model)
    for value in list(model.graph.outputs):
        if (dtype := _stand_in(value)) and value.producer() is not None:
            editor.follow_with(value, "narrow", partial(edit.Cursor.cast, value=value, dtype=dtype))
    for value in model.graph.inputs:
        if (dtype := _stand_in(value)) and value.dtype is not None:
            readers = list(value.uses())
            narrow = editor.after(value).cast(value, value.dtype)
            for node, index in readers:
                node.replace_input_with(index, narrow)
            edit.set_type(value, dtype)
    return model


def feeder(model: ir.Model) -> Callable[[Tensors], Tensors]:
    """A function that gives a sample's arrays in the types of the model's inputs."""
    types = {walk.name_of(value): value.dtype.numpy() for value in model.graph.inputs if value.dtype}

    def feed(sample: Tensors) -> Tensors:
        with np.errstate(over="ignore"):
            return {name: np.asarray(sample[name], dtype) for name, dtype in types.items()}

    return feed
