"""Splitting: let a matrix op read an activation as two 8-bit parts, where one is too coarse for it.

The first part is the activation on its own grid. The second is what that rounding left over, on a grid as wide as one
step of the first. The op is linear, so it runs once on each part with the same other operand, and the results are
added. Both parts have one static scale and need only 8-bit kernels, but the op's multiply-adds double.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.grids import Grid
from lowcast.graph import edit, walk
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.qdq import grid_of, is_dequantiser, is_quantiser
from lowcast.plan import Range


def split_operands(model: ir.Model, ranges: Mapping[str, Range]) -> None:
    """Add the second product for each matrix op whose first operand has a range that asks for it.

    It needs a model that has been quantised, and leaves alone an op that has been widened beyond 8 bits.
    """
    wanted = {name for name, found in ranges.items() if found.split}
    if not wanted:
        return
    editor = edit.Editor(model)
    remainders: dict[ir.Value, ir.Value] = {}
    for node in walk.nodes(model.graph):
        if op(node) not in BILINEAR:
            continue
        rounded = walk.inputs_of(node)[0]
        exact, grid = _before_rounding(rounded), grid_of(rounded.producer())
        if exact is None or exact.name not in wanted or grid is None or not _is_byte(grid):
            continue
        if rounded not in remainders:
            remainders[rounded] = _remainder(editor.after(rounded), exact, rounded, grid)
        _add_second_product(editor, node, remainders[rounded])


def _before_rounding(value: ir.Value) -> ir.Value | None:
    """The tensor that went into the Q/DQ pair which gives this one, or None if no such pair does."""
    dequantiser = value.producer()
    if dequantiser is None or not is_dequantiser(dequantiser):
        return None
    quantiser = walk.inputs_of(dequantiser)[0].producer()
    return quantiser.inputs[0] if quantiser is not None and is_quantiser(quantiser) else None


def _is_byte(grid: Grid) -> bool:
    return np.issubdtype(grid.dtype, np.integer) and grid.dtype.itemsize == 1


def _remainder(add: edit.Cursor, exact: ir.Value, rounded: ir.Value, grid: Grid) -> ir.Value:
    half_step = grid.scale.item() / 2
    fine = Grid.covering(-half_step, half_step, grid.dtype, symmetric=True)
    scale, zero = add.constant(fine.scale), add.constant(fine.zero)
    stored = add("QuantizeLinear", add("Sub", exact, rounded), scale, zero, type=zero.dtype)
    return add("DequantizeLinear", stored, scale, zero, type=ir.DataType.FLOAT)


def _add_second_product(editor: edit.Editor, node: ir.Node, remainder: ir.Value) -> None:
    """The bias stays with the first product."""

    def both(add: edit.Cursor) -> ir.Value:
        attributes: dict[str, Any] = dict(node.attributes)
        second = add(node.op_type, remainder, node.inputs[1], **attributes)
        return add("Add", node.outputs[0], second)

    editor.follow_with(node.outputs[0], "coarse", both)
