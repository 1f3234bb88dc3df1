"""The ops whose weights can be stored as integers though they go on computing in float.

These are the recurrent ops, whose inner activations no Q/DQ node can reach, and the fused ops and Einsums that cannot
be taken apart into a plain matrix op.
"""

from dataclasses import dataclass

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.einsum import WeightedEinsum
from lowcast.graph.ops import RECURRENT, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.sharing import SMALLEST_WEIGHT
from lowcast.graph.vendor import MICROSOFT, fused_op


@dataclass(frozen=True)
class WeightInput:
    index: int
    output_axis: int
    input_axis: int
    """The axes of the weight along which its output channels and its input channels lie."""


def weight_inputs(node: ir.Node) -> list[WeightInput]:
    """Return the inputs at which such an op reads a constant float32 weight. Any other op has none."""
    found = []
    for each in _places(node):
        value = walk.operand(node, each.index)
        array = walk.array_of(value)
        if array is not None and is_float32(value) and array.size >= SMALLEST_WEIGHT and array.ndim > 1:
            found.append(WeightInput(each.index, each.output_axis % array.ndim, each.input_axis % array.ndim))
    return found


def _places(node: ir.Node) -> list[WeightInput]:
    if op(node) in RECURRENT:  # W and R are [directions, gates x hidden units, inputs]
        return [WeightInput(1, 1, 2), WeightInput(2, 1, 2)]
    if op(node) == f"{MICROSOFT}.MoE":  # each of its layers is [experts, outputs, inputs]
        return [WeightInput(index, 1, 2) for index in (2, 4, 6)]
    if (einsum := WeightedEinsum.of(node)) is not None:
        kept = einsum.outputs or [label for label in einsum.weight if label in einsum.result]
        if not kept:
            return []
        return [WeightInput(einsum.weight_index, einsum.weight.index(kept[-1]), einsum.weight.index(einsum.summed[-1]))]
    fused = fused_op(node)
    if fused is None or fused.weights is None or fused.scales is not None:
        return []
    if fused.like in ("Conv", "Gather"):
        return [WeightInput(fused.weights, 0, 1)]
    if node.attributes.get_int("transB"):
        return [WeightInput(fused.weights, -2, -1)]
    return [WeightInput(fused.weights, -1, -2)]
