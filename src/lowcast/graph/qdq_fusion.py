"""Which matrix ops between Q/DQ nodes ONNX Runtime's CPU provider fuses into integer kernels.

One that it does not fuse runs in float behind its DequantizeLinear nodes: it has int8's error, and is slower than the
source. The rules here are what a default session was seen to do, and a test holds them against its optimised graphs.
"""

from enum import Enum

import numpy as np
import onnx_ir as ir

from lowcast.formats.grids import Grid, limits
from lowcast.graph import walk
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.qdq import dequantiser_behind, grid_of, is_quantiser

NEVER_FUSED = frozenset({"ConvTranspose"})
_CLAMPS = ("Relu", "Clip")
_PASSED_BY_QUANTISERS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""The runtime copies a QuantizeLinear to the other side of these ops."""


class Obstacle(Enum):
    NO_KERNEL = "the runtime has no integer kernel for it"
    FLOAT_RESULT = "no QuantizeLinear follows it"
    CLAMP = "a Relu or Clip follows it that no QuantizeLinear makes needless"
    MIXED_READERS = "its result is read both through a QuantizeLinear and otherwise"
    BIAS = "its bias cannot be added to integer sums"
    FLOAT_GEMM = "the runtime merges it and its bias into a float Gemm"


def obstacle_to_fusion(node: ir.Node) -> Obstacle | None:
    """Why a matrix op on two 8-bit operands stays in float. None if it fuses, or if the node is no such op."""
    grids = [grid_of(dequantiser_behind(value)) for value in node.inputs[:2]]
    if op(node) not in BILINEAR or not all(grid is not None and _is_byte_grid(grid) for grid in grids):
        return None
    if op(node) in NEVER_FUSED:
        return Obstacle.NO_KERNEL
    if (adder := _merged_adder(node)) is not None:
        return _obstacle_to_merged(node, adder)
    result, bias = node.outputs[0], walk.operand(node, 2)
    if obstacle := _obstacle_after(result):
        return obstacle
    is_requantised = requantiser_of(result) is not None
    if op(node) == "Conv" and not is_requantised:
        return Obstacle.FLOAT_RESULT
    if bias is not None and not _takes_bias(node, bias, is_requantised):
        return Obstacle.BIAS
    return None


def requantiser_of(result: ir.Value, *, past_moves: bool = True) -> ir.Node | None:
    """The 8-bit QuantizeLinear that alone reads a result, perhaps after a clamp that it makes needless."""
    clamp = walk.sole_reader(result)
    if clamp is None or op(clamp) not in _CLAMPS:
        return _sole_quantiser(result, past_moves)
    quantiser = _sole_quantiser(clamp.outputs[0], past_moves)
    grid = grid_of(quantiser)
    return quantiser if grid is not None and _makes_needless(grid, clamp) else None


def _sole_quantiser(value: ir.Value, past_moves: bool) -> ir.Node | None:
    reader = walk.sole_reader(value)
    while past_moves and reader is not None and op(reader) in _PASSED_BY_QUANTISERS:
        reader = walk.sole_reader(reader.outputs[0])
    grid = grid_of(reader) if is_quantiser(reader) else None
    return reader if grid is not None and grid.axis is None and _is_byte_grid(grid) else None


def _is_byte_grid(grid: Grid) -> bool:
    return grid.dtype in (np.int8, np.uint8) and not grid.block


def _makes_needless(grid: Grid, clamp: ir.Node) -> bool:
    """Whether the clamp's bounds round to the two ends of the grid."""
    lowest = 0.0 if op(clamp) == "Relu" else -np.inf
    bounds = [_bound(clamp, 1, "min", lowest), _bound(clamp, 2, "max", np.inf)]
    if None in bounds:
        return False
    return tuple(grid.quantise(np.array(bounds, np.float32)).ravel()) == limits(grid.dtype)


def _bound(clip: ir.Node, index: int, attribute: str, default: float) -> float | None:
    """One of a Clip's bounds, or None if it is computed at run time."""
    if (value := walk.operand(clip, index)) is None:
        return clip.attributes.get_float(attribute, default)
    array = walk.array_of(value)
    return None if array is None else float(array.item())


def _obstacle_after(result: ir.Value) -> Obstacle | None:
    """The runtime takes a clamp or a QuantizeLinear after the op as part of the group, which must then be whole."""
    if requantiser_of(result) is not None:
        return None
    clamp = walk.sole_reader(result)
    if clamp is not None and op(clamp) in _CLAMPS and walk.sole_reader(clamp.outputs[0]) is not None:
        return Obstacle.CLAMP
    return Obstacle.MIXED_READERS if any(is_quantiser(use.node) for use in result.uses()) else None


def _takes_bias(node: ir.Node, bias: ir.Value, is_requantised: bool) -> bool:
    """A bias must be int32 already. The runtime rounds a constant vector by itself, if the result is rounded too."""
    if node.attributes.get_float("alpha", 1) != 1 or node.attributes.get_float("beta", 1) != 1:
        return False
    if (grid := grid_of(bias.producer())) is not None:
        return grid.dtype == np.int32 and (op(node) != "Conv" or _has_product_scale(node, grid))
    array = walk.array_of(bias)
    return is_requantised and array is not None and array.ndim == 1


def _has_product_scale(node: ir.Node, bias: Grid) -> bool:
    data, weights = (grid_of(dequantiser_behind(value)) for value in node.inputs[:2])
    assert data is not None and weights is not None
    expected = np.resize(data.scale * weights.scale, bias.scale.size)
    return bool(np.allclose(bias.scale.ravel(), expected, rtol=1e-2, atol=1e-6))


def _merged_adder(node: ir.Node) -> ir.Node | None:
    """The Add that the runtime merges with a MatMul into a Gemm, which it does only where it knows enough shapes."""
    adder = walk.sole_reader(node.outputs[0])
    if op(node) != "MatMul" or adder is None or op(adder) != "Add":
        return None
    result, weights, bias = node.outputs[0].shape, walk.inputs_of(node)[1].shape, _other_input(adder, node).shape
    if result is None or weights is None or bias is None or len(weights) != 2 or not bias:
        return None
    if len(result) != 2:  # it is flattened to a matrix first
        return adder if result.is_static() and list(bias) == [result[-1]] else None
    fits = list(bias) in ([result[1]], [1, result[1]], [result[0], 1], list(result))
    return adder if fits else None


def _obstacle_to_merged(node: ir.Node, adder: ir.Node) -> Obstacle | None:
    result = adder.outputs[0]
    if len(node.outputs[0].shape or ()) == 2:
        fuses = _obstacle_after(result) is None
        is_requantised = requantiser_of(result) is not None
    else:  # a Reshape stands between the Gemm and any clamp
        fuses = True
        is_requantised = _sole_quantiser(result, past_moves=True) is not None
    return None if fuses and _takes_bias(node, _other_input(adder, node), is_requantised) else Obstacle.FLOAT_GEMM


def _other_input(adder: ir.Node, node: ir.Node) -> ir.Value:
    first, second = walk.inputs_of(adder)
    return second if first is node.outputs[0] else first
