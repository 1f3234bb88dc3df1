"""Families of ops, by what they do to numbers."""

import onnx_ir as ir

from lowcast.graph.vendor import FUSED, MICROSOFT
from lowcast.graph.walk import array_of, operand

BILINEAR = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
"""Linear in each of their first two inputs; a third is a bias."""
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
INTEGER_MATRIX = frozenset({"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"})
FUSED_MATRIX = frozenset(f"{MICROSOFT}.{name}" for name, each in FUSED.items() if each.like != "Gather")
HEAVY = BILINEAR | RECURRENT | INTEGER_MATRIX | FUSED_MATRIX | {"Attention", "Einsum"}

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
SHAPE_ONLY = frozenset({"Shape", "Size"})
QUANTISERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

# fmt: off
MOVES = frozenset({
    "CenterCropPad", "Compress", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND",
    "Identity", "Pad", "Reshape", "ReverseSequence", "ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split",
    "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
})
SELECTS = frozenset({
    "Abs", "Clip", "GlobalMaxPool", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "TopK",
})
"""Each result is one of the inputs, up to its sign, or zero."""
DECISIONS = frozenset({
    "ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "NonZero",
})
# fmt: on

TYPE_ATTRIBUTES = {
    "Cast": "to",
    "DequantizeLinear": "output_dtype",
    **dict.fromkeys(RANDOM | {"EyeLike", "SequenceEmpty"}, "dtype"),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), "output_datatype"),
}
"""The attribute that sets the type of the op's result."""


def op(node: ir.Node) -> str:
    """The op's type, with its domain unless it is a standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def is_heavy(node: ir.Node) -> bool:
    return op(node) in HEAVY


def only_moves(node: ir.Node) -> bool:
    return op(node) in MOVES and node.attributes.get_string("reduction", "none") == "none"


def is_exact(node: ir.Node) -> bool:
    """Whether the result needs no rounding, whichever float type the inputs have."""
    if not (only_moves(node) or op(node) in SELECTS or op(node) in CONTROL_FLOW):
        return False
    # Early opsets give Clip's bounds and Pad's value as attributes, which are always float32.
    return all(attribute.type != ir.AttributeType.FLOAT for attribute in node.attributes.values())


def is_square(node: ir.Node) -> bool:
    if op(node) == "Pow":
        exponent = array_of(operand(node, 1))
        return exponent is not None and bool((exponent == 2).all())
    return op(node) == "Mul" and node.inputs[0] is node.inputs[1]
