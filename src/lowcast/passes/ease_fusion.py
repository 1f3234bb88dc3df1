"""Clear the way for ONNX Runtime to fuse each quantised matrix op into an integer kernel.

The pass needs a model with its Q/DQ nodes written. It changes no result, and only separates an op from what would keep
it in float. The runtime removes an Identity, so a Sum of one input stands in for that here.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.qdq import is_quantiser
from lowcast.graph.qdq_fusion import Obstacle, obstacle_to_fusion


def ease_fusion(editor: edit.Editor, quantised: Iterable[ir.Node]) -> None:
    for node in quantised:
        if obstacle_to_fusion(node) in (Obstacle.CLAMP, Obstacle.MIXED_READERS):
            if op(node) == "Conv":
                _quantise_before_clamp(editor, node.outputs[0])
            else:
                _hide_readers(editor, node.outputs[0])
        if op(node) == "Gemm" and obstacle_to_fusion(node) is Obstacle.BIAS:
            _add_bias_afterwards(editor, node)


def _hide_readers(editor: edit.Editor, result: ir.Value) -> None:
    editor.follow_with(result, "unread", lambda add: add("Sum", result))


def _quantise_before_clamp(editor: edit.Editor, result: ir.Value) -> None:
    """Rounding to one grid both before and after a clamp gives the same as rounding only after it."""
    clamp = walk.sole_reader(result)
    quantiser = None if clamp is None else next(filter(is_quantiser, clamp.successors()), None)
    if clamp is None or quantiser is None:
        return
    scale, zero = (walk.array_of(walk.operand(quantiser, index)) for index in (1, 2))
    add = editor.after(result)
    stored = add("QuantizeLinear", result, scale, zero, type=quantiser.outputs[0].dtype)
    clamp.replace_input_with(0, add("DequantizeLinear", stored, scale, zero, type=ir.DataType.FLOAT))


def _add_bias_afterwards(editor: edit.Editor, gemm: ir.Node) -> None:
    bias, result = walk.inputs_of(gemm)[2], gemm.outputs[0]
    beta = gemm.attributes.get_float("beta", 1)
    gemm.resize_inputs(2)
    if beta != 1:
        del gemm.attributes["beta"]
        bias = editor.before(gemm)("Mul", bias, np.float32(beta))
    editor.follow_with(result, "unbiased", lambda add: add("Add", result, bias))
