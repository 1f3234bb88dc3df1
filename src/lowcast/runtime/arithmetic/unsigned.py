"""Make ONNX Runtime's integer kernels exact on every CPU.

Without VNNI, its uint8 x int8 kernels saturate and its uint8 x uint8 ones do not. Adding 128 to the weights and to
their zero point changes nothing else.
"""

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.integer_ops import WEIGHTS_TO_ZEROS, can_saturate, has_seven_bits
from lowcast.graph.ops import op


def make_weights_unsigned(model: ir.Model) -> None:
    """Turn the int8 operand of each integer op that could saturate into uint8, in place."""
    places = [
        (node, signed, zero)
        for node in filter(can_saturate, walk.nodes(model.graph))
        for signed, zero in ({0: 2} if op(node) == "ConvInteger" else WEIGHTS_TO_ZEROS[op(node)]).items()
        if not has_seven_bits(walk.array_of(node.inputs[signed]))
    ]
    if not places:
        return
    editor = edit.Editor(model)
    for node, signed, zero in places:
        node.resize_inputs(max(zero + 1, len(node.inputs)))
        for index in (signed, zero):
            node.replace_input_with(index, _shifted(editor.before(node), node.inputs[index]))


def _shifted(add: edit.Cursor, value: ir.Value | None) -> ir.Value:
    """Return an int8 value plus 128, as uint8. An absent zero point counts as 0."""
    if value is None:
        return add.constant(np.uint8(128))
    if (array := walk.array_of(value)) is not None:
        return add.constant(array.view(np.uint8) ^ np.uint8(128))
    return add.cast(add("Add", add.cast(value, ir.DataType.INT32), np.int32(128)), ir.DataType.UINT8)
