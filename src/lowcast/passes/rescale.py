"""Scale a matrix op's operands by powers of two and its result back, which changes no bit of a float32 result."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.plan import Rescale


def rescale(model: ir.Model, rescales: Mapping[str, Rescale]) -> None:
    if not rescales:
        return
    editor = edit.Editor(model)
    for node in walk.nodes(model.graph):
        if (entry := rescales.get(walk.name_of(node))) is not None:
            total = entry.first + entry.second
            for index, exponent in enumerate((entry.first, entry.second, total)):
                if exponent and (value := walk.operand(node, index)) is not None:
                    node.replace_input_with(index, _scaled(editor, node, value, exponent))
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
