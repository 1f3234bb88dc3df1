"""Bring a model's own Q/DQ nodes and its Gemms to one form, keeping every scale.

Models from quantisation-aware training come in many spellings. After this pass, placing new Q/DQ nodes among the
model's own has only one to deal with.
"""

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.grids import Grid
from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import op
from lowcast.graph.qdq import grid_of, is_dequantiser, is_quantiser
from lowcast.graph.sharing import shared_weights
from lowcast.targets.scheme import Scheme


def adopt(model: ir.Model, scheme: Scheme, *, shares_weights: bool) -> None:
    """Rewrite the model's own quantisation in place.

    It needs a model in normal form. It stores as integers the weights that were quantised at run time, spells out
    absent zero points, folds Gemm's factors and Transposes of quantised weights into constants, and turns an int32
    bias into floats for a target that takes those. A norm gets a bias of zeros for a target that needs one. It leaves
    every scale, and what the model computes.
    """
    editor = edit.Editor(model)
    if shares_weights:
        _move_factors_off_shared_weights(editor)
    for node in walk.nodes(model.graph):
        if op(node) == "Gemm":
            _fold_factors(editor, node)
        elif op(node) == "Transpose":
            _transpose_stored(editor, node)
        elif op(node) == "LayerNormalization" and scheme.norm_bias:
            _give_bias(editor, node)
        elif (grid := grid_of(node)) is not None:
            _adopt_qdq(editor, node, grid, scheme)
    edit.prune(model.graph)


def _adopt_qdq(editor: edit.Editor, node: ir.Node, grid: Grid, scheme: Scheme) -> None:
    """Replace a Q or DQ node by its result if that is to be a constant, or else give it a zero point."""
    constant = _constant(node.inputs[0])
    result = node.outputs[0]
    is_unwanted_integer_bias = is_dequantiser(node) and grid.dtype == np.int32 and not scheme.integer_bias
    if constant is not None and (is_quantiser(node) or is_unwanted_integer_bias) and not result.is_graph_output():
        baked = grid.quantise(constant) if is_quantiser(node) else grid.dequantise(constant).astype(grid.scale.dtype)
        result.replace_all_uses_with(editor.constant(baked, f"{result.name}_baked", edit.graph_of(node)))
    elif walk.operand(node, 2) is None:
        editor.set_operand(node, 2, grid.zero)


def _move_factors_off_shared_weights(editor: edit.Editor) -> None:
    """Multiply a Gemm's input by its alpha, where folding that into the weight would make a second copy."""
    readers = [reader for weight in shared_weights(editor.model.graph) for reader in weight.readers]
    for node in [reader.node for reader in readers if op(reader.node) == "Gemm" and reader.index == 1]:
        data, alpha = walk.inputs_of(node)[0], node.attributes.get_float("alpha", 1.0)
        if alpha != 1 and data.dtype == ir.DataType.FLOAT:
            node.replace_input_with(0, editor.before(node)("Mul", data, np.array(alpha, np.float32)))
            del node.attributes["alpha"]


def _fold_factors(editor: edit.Editor, node: ir.Node) -> None:
    """Fold a Gemm's alpha and beta into its constants, and make its bias a vector, as integer kernels need."""
    for name, index in (("alpha", 1), ("beta", 2)):
        factor = node.attributes.get_float(name, 1.0)
        operand = walk.operand(node, index)
        array = walk.array_of(operand)
        if array is not None and factor != 1:
            editor.set_operand(node, index, array * array.dtype.type(factor))
        if array is not None or factor == 1 or operand is None:
            node.attributes.pop(name, None)
    layer = Layer.of(node)
    bias = walk.array_of(walk.operand(node, 2))
    if layer is not None and bias is not None and bias.shape in ((), (1,), (1, 1), (1, layer.outputs)):
        editor.set_operand(node, 2, np.resize(bias, layer.outputs))


def _give_bias(editor: edit.Editor, norm: ir.Node) -> None:
    gain = walk.array_of(norm.inputs[1])
    if gain is not None and walk.operand(norm, 2) is None:
        editor.set_operand(norm, 2, np.zeros_like(gain))


def _transpose_stored(editor: edit.Editor, node: ir.Node) -> None:
    """Transpose the stored integers instead, where a trained Linear layer comes as DQ, Transpose, MatMul."""
    dequantiser = walk.inputs_of(node)[0].producer()
    if dequantiser is None or not is_dequantiser(dequantiser):
        return
    grid = grid_of(dequantiser)
    stored = walk.array_of(dequantiser.inputs[0])
    if grid is None or grid.block or stored is None:
        return
    order = list(node.attributes.get_ints("perm") or reversed(range(stored.ndim)))
    attributes = {} if grid.axis is None else {"axis": order.index(grid.axis % stored.ndim)}
    moved = np.ascontiguousarray(stored.transpose(order))
    add = editor.before(node)
    edit.replace(node, add("DequantizeLinear", moved, grid.scale, grid.zero, type=node.outputs[0].dtype, **attributes))


def _constant(value: ir.Value | None) -> Array | None:
    """Return a constant's contents, also through the Transpose that exporters leave before a weight's quantiser."""
    node = value.producer() if value is not None else None
    if node is not None and op(node) == "Transpose" and (array := walk.array_of(node.inputs[0])) is not None:
        return np.ascontiguousarray(array.transpose(node.attributes.get_ints("perm")))
    return walk.array_of(value)
