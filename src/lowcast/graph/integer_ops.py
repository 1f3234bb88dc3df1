"""The ops that multiply 8-bit integers as they are, with no Q/DQ nodes to fuse, and where their operands are."""

from typing import NamedTuple

import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.ops import op

WEIGHTS_TO_ZEROS = {
    "ConvInteger": {1: 3},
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
"""For each op, the places among its inputs of its weights and of their zero points. Its data is always the first."""
_LARGEST_SAFE_WEIGHT = 64  # two of these, each times 255, still fit 16 bits


class IntegerOperands(NamedTuple):
    data: ir.Value
    """It is a float tensor if the op quantises it by itself."""
    weights: ir.Value


def integer_operands(node: ir.Node) -> IntegerOperands | None:
    """Return an integer op's data and its first weights, or None for any other node."""
    data = walk.operand(node, 0)
    weights = walk.operand(node, min(WEIGHTS_TO_ZEROS[op(node)])) if op(node) in WEIGHTS_TO_ZEROS else None
    return None if data is None or weights is None else IntegerOperands(data, weights)


def can_saturate(node: ir.Node) -> bool:
    """Whether ONNX Runtime gives this integer op to the x86 instruction that clips pairs of products to 16 bits.

    That takes unsigned data and signed weights. ConvInteger multiplies its weights by its data, the other way round.
    """
    operands = integer_operands(node)
    if operands is None:
        return False
    unsigned, signed = operands[::-1] if op(node) == "ConvInteger" else operands
    return unsigned.dtype != ir.DataType.INT8 and signed.dtype == ir.DataType.INT8


def has_seven_bits(weights: Array | None) -> bool:
    """Whether the weights are known, and too small to saturate."""
    if weights is None:
        return False
    return bool(weights.min(initial=0) >= -_LARGEST_SAFE_WEIGHT and weights.max(initial=0) <= _LARGEST_SAFE_WEIGHT)
