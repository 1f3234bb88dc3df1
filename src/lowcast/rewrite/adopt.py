"""Bring a model's own Q/DQ nodes to one form, keeping every scale."""

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.qdq import grid_of, is_quantiser


def adopt(model: ir.Model) -> None:
    """Weights that are quantised at run time become integers, and absent zero points are spelled out."""
    editor = edit.Editor(model)
    for node in walk.nodes(model.graph):
        if (grid := grid_of(node)) is None:
            continue
        weight = _constant(node.inputs[0]) if is_quantiser(node) and not node.outputs[0].is_graph_output() else None
        if weight is not None:
            baked = editor.constant(grid.quantise(weight), f"{node.outputs[0].name}_baked", edit.graph_of(node))
            node.outputs[0].replace_all_uses_with(baked)
        elif walk.operand(node, 2) is None:
            editor.set_operand(node, 2, grid.zero)
    edit.prune(model.graph)


def _constant(value: ir.Value | None) -> np.ndarray | None:
    """Exporters of trained models often leave a Transpose between a weight and its quantiser."""
    node = value.producer() if value is not None else None
    if node is not None and op(node) == "Transpose" and (array := walk.array_of(node.inputs[0])) is not None:
        return np.ascontiguousarray(array.transpose(node.attributes.get_ints("perm")))
    return walk.array_of(value)
