"""Bring a model's own Q/DQ nodes and its Gemms to one form, keeping every scale."""

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import op
from lowcast.graph.qdq import grid_of, is_dequantiser, is_quantiser
from lowcast.targets.scheme import Scheme


def adopt(model: ir.Model, scheme: Scheme) -> None:
    """Weights that are quantised at run time become integers, and absent zero points are spelled out."""
    editor = edit.Editor(model)
    for node in walk.nodes(model.graph):
        if op(node) == "Gemm":
            _fold_factors(editor, node)
        elif op(node) == "Transpose":
            _transpose_stored(editor, node)
        if (grid := grid_of(node)) is None:
            continue
        weight, result = _constant(node.inputs[0]), node.outputs[0]
        as_float = is_dequantiser(node) and grid.dtype == np.int32 and not scheme.integer_bias
        if weight is not None and (is_quantiser(node) or as_float) and not result.is_graph_output():
            contents = grid.dequantise(weight).astype(grid.scale.dtype) if as_float else grid.quantise(weight)
            result.replace_all_uses_with(editor.constant(contents, f"{result.name}_baked", edit.graph_of(node)))
        elif walk.operand(node, 2) is None:
            editor.set_operand(node, 2, grid.zero)
    edit.prune(model.graph)


def _fold_factors(editor: edit.Editor, node: ir.Node) -> None:
    """Integer kernels take neither alpha nor beta, and only a vector as their bias."""
    for name, index in (("alpha", 1), ("beta", 2)):
        factor, array = node.attributes.get_float(name, 1.0), walk.array_of(walk.operand(node, index))
        if array is not None and factor != 1:
            editor.set_operand(node, index, array * array.dtype.type(factor))
        if array is not None or factor == 1 or walk.operand(node, index) is None:
            node.attributes.pop(name, None)
    layer, bias = Layer.of(node), walk.array_of(walk.operand(node, 2))
    if layer is not None and bias is not None and bias.shape in ((), (1,), (1, 1), (1, layer.outputs)):
        editor.set_operand(node, 2, np.resize(bias, layer.outputs))


def _transpose_stored(editor: edit.Editor, node: ir.Node) -> None:
    """A trained Linear layer often comes as DQ, Transpose, MatMul. The integers are transposed instead."""
    source = walk.inputs_of(node)[0].producer()
    grid, stored = grid_of(source), walk.array_of(source.inputs[0]) if source is not None else None
    if source is None or grid is None or stored is None or grid.block or not is_dequantiser(source):
        return
    order = list(node.attributes.get_ints("perm") or reversed(range(stored.ndim)))
    axis = {} if grid.axis is None else {"axis": order.index(grid.axis % stored.ndim)}
    moved, add = np.ascontiguousarray(stored.transpose(order)), editor.before(node)
    edit.replace(node, add("DequantizeLinear", moved, grid.scale, grid.zero, type=node.outputs[0].dtype, **axis))


def _constant(value: ir.Value | None) -> np.ndarray | None:
    """Exporters of trained models often leave a Transpose between a weight and its quantiser."""
    node = value.producer() if value is not None else None
    if node is not None and op(node) == "Transpose" and (array := walk.array_of(node.inputs[0])) is not None:
        return np.ascontiguousarray(array.transpose(node.attributes.get_ints("perm")))
    return walk.array_of(value)
