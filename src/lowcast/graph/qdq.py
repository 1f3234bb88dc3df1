"""Read the QuantizeLinear and DequantizeLinear nodes that a model has.

A node's scale and zero point are read as a `Grid`. Ops that only move values keep them on their grid, so the functions
here look through such ops.
"""

import numpy as np
import onnx_ir as ir

from lowcast.formats.grids import Grid
from lowcast.graph import walk
from lowcast.graph.ops import only_moves, op
from lowcast.graph.schemas import is_float32

_COMMUTE_WITH_ROUNDING = frozenset(
    {"Concat", "Flatten", "Identity", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
)
"""Rounding the inputs of these ops gives the same as rounding their result."""
_ONE_DATA_INPUT = frozenset({"BatchNormalization", "Clip", "Dropout", "Pad", "Resize", "Upsample"})


def is_quantiser(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "QuantizeLinear"


def is_dequantiser(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "DequantizeLinear"


def grid_of(node: ir.Node | None) -> Grid | None:
    """Return the grid of a Q or DQ node whose scale and zero point are constants, and None for any other node."""
    if node is None or not (is_quantiser(node) or is_dequantiser(node)):
        return None
    stored = node.outputs[0] if is_quantiser(node) else walk.inputs_of(node)[0]
    scale = walk.array_of(node.inputs[1])
    if scale is None or stored.dtype is None:
        return None
    zero_input = walk.operand(node, 2)
    zero = np.zeros(scale.shape, stored.dtype.numpy()) if zero_input is None else walk.array_of(zero_input)
    if zero is None:
        return None
    block = node.attributes.get_int("block_size", 0) or 0
    axis = node.attributes.get_int("axis", 1) if scale.size > 1 or block else None
    return Grid(scale, zero, axis, block)


def passes_values(node: ir.Node) -> bool:
    """Whether the node's float32 results are among its inputs' values, so that one grid serves both."""
    return (only_moves(node) or op(node) in ("MaxPool", "GlobalMaxPool")) and is_float32(node.outputs[0])


def pads_with_zeros(pad: ir.Node) -> bool:
    """Whether a Pad brings in no new value but zero. Its other modes repeat the input's own values."""
    fill = walk.operand(pad, 2)
    return fill is None or ((array := walk.array_of(fill)) is not None and not array.any())


def data_inputs(node: ir.Node) -> list[int]:
    """Return the positions of the float32 inputs that are data, and not settings such as Resize's scales."""
    fixed_power = op(node) == "Pow" and walk.array_of(node.inputs[1]) is not None
    inputs = node.inputs[:1] if op(node) in _ONE_DATA_INPUT or fixed_power else node.inputs
    return [index for index, value in enumerate(inputs) if is_float32(value)]


def data_values(node: ir.Node) -> list[ir.Value]:
    """Return the inputs at the positions that `data_inputs` gives."""
    return [value for index in data_inputs(node) if (value := node.inputs[index]) is not None]


def inherited_grids(graph: ir.Graph) -> dict[ir.Value, Grid]:
    """Return the per-tensor grid of each float tensor that the model's own Q/DQ nodes have settled.

    A grid starts at a Q or DQ node. It spreads forwards through ops that only move values, and then backwards
    through ops that commute with rounding.
    """
    nodes = walk.nodes(graph)
    grids: dict[ir.Value, Grid] = {}
    for node in nodes:
        grid = grid_of(node)
        source = walk.operand(node, 0)
        if grid is not None and grid.axis is None and source is not None and grid.dtype != np.int32:
            if is_dequantiser(node):
                grids[node.outputs[0]] = grid
            elif walk.sole_reader(source) is node:
                grids[source] = grid
        elif passes_values(node) and (op(node) != "Pad" or pads_with_zeros(node)):
            shared = _shared_grid([grids.get(value) for value in data_values(node)])
            if shared is not None:
                grids |= dict.fromkeys(filter(is_float32, node.outputs), shared)
    for node in reversed(nodes):
        if op(node) in _COMMUTE_WITH_ROUNDING and node.outputs[0] in grids:
            for value in walk.inputs_of(node):
                if is_float32(value) and walk.sole_reader(value) is node:
                    grids.setdefault(value, grids[node.outputs[0]])
    return grids


def _shared_grid(grids: list[Grid | None]) -> Grid | None:
    """Return the grid that all of them are, if there is one."""
    first = grids[0] if grids else None
    if first is not None and all(grid is not None and grid.same_as(first) for grid in grids):
        return first
    return None


def dequantiser_behind(value: ir.Value | None) -> ir.Node | None:
    """Return the DequantizeLinear that a value comes from, directly or through nodes that only move it."""
    node = value.producer() if value is not None else None
    while node is not None and passes_values(node) and len(inputs := data_values(node)) == 1:
        node = inputs[0].producer()
    return node if is_dequantiser(node) else None


def scales_integer_sums(node: ir.Node) -> bool:
    """Whether it is the Cast, or one of the two Mul nodes, that turn the sums of a dynamic layer into real numbers."""
    if op(node) == "Cast":
        return _is_made_by(node.inputs[0], "MatMulInteger", "ConvInteger")
    if op(node) != "Mul":
        return False
    casts = [value.producer() for value in walk.inputs_of(node) if _is_made_by(value, "Cast")]
    multiplies_scales = any(_is_made_by(value, "DynamicQuantizeLinear") for value in node.inputs)
    return multiplies_scales or any(cast is not None and scales_integer_sums(cast) for cast in casts)


def _is_made_by(value: ir.Value | None, *op_types: str) -> bool:
    producer = None if value is None else value.producer()
    return producer is not None and op(producer) in op_types
