"""Make ONNX Runtime's integer kernels exact on every CPU.

Without VNNI, its uint8 x int8 kernels saturate and its uint8 x uint8 ones do not. Adding 128 to the weights and to
their zero point changes nothing else.
"""

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import op

_WEIGHTS_TO_ZEROS = {  # by their places among the op's inputs
    "MatMulInteger": {1: 3},
    "QLinearConv": {3: 5},
    "QLinearMatMul": {3: 5},
    "com.microsoft.DynamicQuantizeLSTM": {1: 9, 2: 11},
    "com.microsoft.DynamicQuantizeMatMul": {1: 3},
    "com.microsoft.MatMulIntegerToFloat": {1: 5},
    "com.microsoft.QAttention": {1: 7},
    "com.microsoft.QGemm": {3: 5},
    "com.microsoft.QLinearConv": {3: 5},
}


def make_weights_unsigned(model: ir.Model) -> None:
    """Turn the int8 weights of each integer op whose data is not int8 into uint8, in place."""
    places = [
        (node, weights, zero)
        for node in walk.nodes(model.graph)
        for weights, zero in _WEIGHTS_TO_ZEROS.get(op(node), {}).items()
        if _is_signed(node, weights) and not _is_signed(node, 0)
    ]
    if not places:
        return
    editor = edit.Editor(model)
    for node, weights, zero in places:
        node.resize_inputs(max(zero + 1, len(node.inputs)))
        for index in (weights, zero):
            node.replace_input_with(index, _shifted(editor.before(node), node.inputs[index]))


def _is_signed(node: ir.Node, index: int) -> bool:
    return (value := walk.operand(node, index)) is not None and value.dtype == ir.DataType.INT8


def _shifted(add: edit.Cursor, value: ir.Value | None) -> ir.Value:
    """Return an int8 value plus 128, as uint8. An absent zero point counts as 0."""
    if value is None:
        return add.constant(np.uint8(128))
    if (array := walk.array_of(value)) is not None:
        return add.constant(array.view(np.uint8) ^ np.uint8(128))
    return add.cast(add("Add", add.cast(value, ir.DataType.INT32), np.int32(128)), ir.DataType.UINT8)
