"""Rewrite a model for a target whose only float is float16, whatever types the file has.

Each float32 tensor is rounded to float16 where a node reads or writes it. A tensor between a quantised op and its Q/DQ
nodes is not, since the device holds only its integers. Nor is arithmetic on shapes, which a compiler folds away.
"""

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import FLOAT16
from lowcast.graph import edit, walk
from lowcast.graph.ops import CONTROL_FLOW, QUANTISERS, SHAPE_ONLY
from lowcast.graph.qdq import data_inputs, dequantiser_behind
from lowcast.graph.schemas import is_float32
from lowcast.passes.placement import clamp_after, is_quantised_already, size_arithmetic


def with_float32_rounded(model: ir.Model) -> ir.Model:
    """Return a copy in which float32 tensors hold only float16's values. Each tensor keeps its name."""
    model = model.clone()
    editor = edit.Editor(model)
    on_sizes = size_arithmetic(model.graph)
    passive = QUANTISERS | SHAPE_ONLY | CONTROL_FLOW
    nodes = [node for node in walk.nodes(model.graph) if node not in on_sizes and node.op_type not in passive]
    reads = [(node, index) for node in nodes for index in data_inputs(node) if _is_given_float(node.inputs[index])]
    results = [value for node in nodes for value in node.outputs if _is_float_result(value)]

    for node, index in reads:
        value = node.inputs[index]
        assert value is not None
        if (array := walk.array_of(value)) is not None:
            editor.set_operand(node, index, FLOAT16.store(array).astype(np.float32))
        else:
            node.replace_input_with(index, _rounded(editor.before(node), value))
    for value in results:
        editor.follow_with(value, "unrounded", lambda add: _rounded(add, value))  # noqa: B023
    edit.drop_unused_constants(model.graph)
    return model


def _is_given_float(value: ir.Value | None) -> bool:
    """Whether it is a float32 constant or input, which no node's rounding covers."""
    return value is not None and is_float32(value) and value.producer() is None


def _is_float_result(value: ir.Value) -> bool:
    if not is_float32(value) or dequantiser_behind(value) is not None:
        return False
    return not is_quantised_already(clamp_after(value) or value)


def _rounded(add: edit.Cursor, value: ir.Value) -> ir.Value:
    rounded = add.cast(add.cast(value, ir.DataType.FLOAT16), ir.DataType.FLOAT)
    rounded.shape = value.shape
    return rounded
