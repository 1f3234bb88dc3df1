"""Write a static int8 MatMul and the bias after it as ONNX Runtime's MatMulIntegerToFloat.

The runtime makes that kernel of the MatMul and its DequantizeLinear nodes by itself, but leaves the bias to an Add,
which is one more pass over the result. The pass needs a model with its Q/DQ nodes written. It changes no integer and no
scale, and the new node keeps the MatMul's name.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.qdq import grid_of, is_dequantiser
from lowcast.graph.vendor import MICROSOFT

FUSED_LAYER = "MatMulIntegerToFloat"


def fuse_biases(editor: edit.Editor, quantised: Iterable[ir.Node]) -> None:
    for node in filter(_is_static_layer, quantised):
        adder = walk.sole_reader(node.outputs[0])
        if adder is None or len(node.outputs[0].uses()) > 1 or adder.graph is not node.graph:
            continue
        if (bias := _bias_of(node, adder)) is None:
            continue
        data, data_scale, data_zero = _stored(node, 0)
        weights, weight_scales, weight_zeros = _stored(node, 1)
        inputs = data, weights, data_scale, weight_scales, data_zero, weight_zeros, bias
        result = editor.before(adder)(FUSED_LAYER, *inputs, type=ir.DataType.FLOAT)
        edit.replace(adder, result)
        edit.graph_of(node).remove(node, safe=True)
        fused = result.producer()
        assert fused is not None
        fused.domain, fused.name = MICROSOFT, node.name
        fused.metadata_props.update(node.metadata_props)
        editor.model.opset_imports.setdefault(MICROSOFT, 1)


def _is_static_layer(node: ir.Node) -> bool:
    """Whether it multiplies uint8 data with one scale by a constant int8 matrix with a scale for each column."""
    if op(node) != "MatMul":
        return False
    sources = [value.producer() for value in walk.inputs_of(node)]
    if not all(is_dequantiser(each) and each and walk.operand(each, 2) is not None for each in sources):
        return False
    data, weights = map(grid_of, sources)
    matrix = walk.array_of(_stored(node, 1)[0])
    if data is None or weights is None or matrix is None or matrix.ndim != 2:
        return False
    by_column = weights.axis in (1, -1) and not weights.block
    return data.dtype == np.uint8 and data.axis is None and weights.dtype == np.int8 and by_column


def _stored(node: ir.Node, index: int) -> list[ir.Value]:
    """The integers, the scale and the zero point of one operand."""
    dequantiser = walk.input_at(node, index).producer()
    assert dequantiser is not None
    return list(walk.inputs_of(dequantiser))


def _bias_of(node: ir.Node, adder: ir.Node) -> ir.Value | None:
    """The constant vector that the adder adds to the layer's columns, if that is all that it does."""
    if op(adder) not in ("Add", "Sum") or len(adder.inputs) != 2:
        return None
    matrix = walk.array_of(_stored(node, 1)[0])
    assert matrix is not None
    for value in walk.inputs_of(adder):
        if (array := walk.array_of(value)) is not None and array.shape == matrix.shape[1:]:
            return value
    return None
