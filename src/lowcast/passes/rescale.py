"""Scale a matrix op's operands by powers of two and its result back, to keep all three within a narrow type's range.

A power of two changes only a float's exponent, so this changes no bit of a float32 result.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.plan import Rescale


def rescale(model: ir.Model, rescales: Mapping[str, Rescale]) -> None:
    """Apply a plan's rescaling, given by node name, in place.

    It needs each named node to be a float32 matrix op. It scales the operands and the bias, in their constants or by a
    Mul, and adds a Mul that scales the result back. It leaves the result's name and value, and what others read.
    """
    if not rescales:
        return
    editor = edit.Editor(model)
    constants: dict[tuple[ir.Value, int], ir.Value] = {}  # so that the readers of a weight go on sharing it
    for node in walk.nodes(model.graph):
        entry = rescales.get(walk.name_of(node))
        if entry is None:
            continue
        total = entry.first + entry.second  # by which the products grow, and so must the bias
        for index, exponent in enumerate((entry.first, entry.second, total)):
            value = walk.operand(node, index)
            if not exponent or value is None:
                continue
            scaled = constants.get((value, exponent)) or _scaled(editor, node, value, exponent)
            if scaled.const_value is not None:
                constants[value, exponent] = scaled
            node.replace_input_with(index, scaled)
        if total:
            _scale_back(editor, node.outputs[0], total)
    edit.prune(model.graph)


def _scaled(editor: edit.Editor, node: ir.Node, value: ir.Value, exponent: int) -> ir.Value:
    factor = np.float32(2.0**exponent)
    if (array := walk.array_of(value)) is not None:
        return editor.constant(array * factor, f"{value.name}_scaled", edit.graph_of(value))
    return editor.before(node)("Mul", value, factor)


def _scale_back(editor: edit.Editor, result: ir.Value, exponent: int) -> None:
    editor.follow_with(result, "scaled", lambda add: add("Mul", result, np.float32(2.0**-exponent)))
