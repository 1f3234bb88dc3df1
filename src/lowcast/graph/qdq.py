"""Read the QuantizeLinear and DequantizeLinear nodes that a model has."""

import numpy as np
import onnx_ir as ir

from lowcast.formats.grids import Grid
from lowcast.graph import walk
from lowcast.graph.ops import only_moves, op
from lowcast.graph.schemas import is_float32

_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze", "Relu", "Concat"})


def is_quantiser(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "QuantizeLinear"


def is_dequantiser(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "DequantizeLinear"


def grid_of(node: ir.Node | None) -> Grid | None:
    """None for any other node, and where the scale or the zero point is computed."""
    if node is None or not (is_quantiser(node) or is_dequantiser(node)):
        return None
    stored, given = node.outputs[0] if is_quantiser(node) else walk.inputs_of(node)[0], walk.operand(node, 2)
    scale, zero = walk.array_of(node.inputs[1]), walk.array_of(given)
    if scale is None or stored.dtype is None or (given is not None and zero is None):
        return None
    block = node.attributes.get_int("block_size", 0) or 0
    axis = node.attributes.get_int("axis", 1) if scale.size > 1 or block else None
    return Grid(scale, np.zeros(scale.shape, stored.dtype.numpy()) if zero is None else zero, axis, block)


def passes_values(node: ir.Node) -> bool:
    """Whether its results are among its inputs' values, so that one grid serves both."""
    return (only_moves(node) or op(node) in ("MaxPool", "GlobalMaxPool")) and is_float32(node.outputs[0])


def pads_with_zeros(pad: ir.Node) -> bool:
    """Or with its input's own values."""
    fill = walk.operand(pad, 2)
    return fill is None or ((array := walk.array_of(fill)) is not None and not array.any())


def data_inputs(node: ir.Node) -> list[int]:
    """The positions of the float32 inputs that are data, as opposed to settings such as Resize's scales."""
    first_only = op(node) in ("Clip", "Dropout", "Pad", "Resize", "Upsample", "BatchNormalization")
    fixed_power = op(node) == "Pow" and walk.array_of(node.inputs[1]) is not None
    inputs = node.inputs[:1] if first_only or fixed_power else node.inputs
    return [index for index, value in enumerate(inputs) if is_float32(value)]


def data_values(node: ir.Node) -> list[ir.Value]:
    return [value for index in data_inputs(node) if (value := node.inputs[index]) is not None]


def inherited_grids(graph: ir.Graph) -> dict[ir.Value, Grid]:
    """The one-scale grids that the model's own Q/DQ nodes settle, also for tensors that only move their values."""
    nodes, grids = walk.nodes(graph), dict[ir.Value, Grid]()
    for node in nodes:
        grid, source = grid_of(node), walk.operand(node, 0)
        if grid is not None and grid.axis is None and source is not None and grid.dtype != np.int32:
            if is_dequantiser(node):
                grids[node.outputs[0]] = grid
            elif walk.sole_reader(source) is node:
                grids[source] = grid
        elif passes_values(node) and (op(node) != "Pad" or pads_with_zeros(node)):
            known = [grids.get(value) for value in data_values(node)]
            if known and all(each is not None and each.same_as(known[0] or each) for each in known):
                grids |= {value: known[0] for value in node.outputs if is_float32(value) and known[0]}
    for node in reversed(nodes):
        if op(node) in _RESHAPES and node.outputs[0] in grids:
            for value in walk.inputs_of(node):
                if is_float32(value) and walk.sole_reader(value) is node:
                    grids.setdefault(value, grids[node.outputs[0]])
    return grids


def dequantiser_behind(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear that a value comes from, directly or through nodes that only move it."""
    node = value.producer() if value is not None else None
    while node is not None and passes_values(node) and len(inputs := data_values(node)) == 1:
        node = inputs[0].producer()
    return node if is_dequantiser(node) else None
