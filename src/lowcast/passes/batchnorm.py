"""Fold BatchNormalization into the layer before it, or else into its own scale.

Its variances often lie outside float16's range, while the factor that they make does not.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.schemas import is_float32
from lowcast.graph.sharing import shared_weights
from lowcast.graph.walk import array_of, operand

_EPSILON = 2.0**-10  # with a variance of 1 - 2^-10, which float16 holds, the divisor is exactly 1


def can_fold(node: ir.Node) -> bool:
    """Whether the node is a float32 BatchNormalization for inference, with a constant vector for each parameter."""
    return (
        op(node) == "BatchNormalization"
        and len(node.outputs) == 1
        and not node.attributes.get_int("training_mode", 0)
        and all(is_float32(value) for value in node.inputs)
        and all((array := array_of(value)) is not None and array.ndim == 1 for value in node.inputs[1:])
    )


def fold_batch_norms(model: ir.Model, names: Collection[str]) -> None:
    """Fold the named nodes in place, computing in float64.

    It needs `can_fold` to hold for each of them. One that alone reads a Conv, ConvTranspose or Gemm with constant
    weights goes into those, and that layer's result takes its name. Any other stays, with its variance moved into its
    scale. It leaves what the model computes, up to float32 rounding.
    """
    editor = edit.Editor(model)
    for node in walk.nodes(model.graph):
        if node.name not in names:
            continue
        shift, mean, variance = map(_in_float64, node.inputs[2:])
        factor = _factor(node)
        if (layer := _layer_before(node)) is not None:
            _fold_into(editor, layer, factor, shift - mean * factor)
            edit.replace(node, layer.outputs[0])
        else:
            _set_input(editor, node, 1, factor)
            _set_input(editor, node, 4, np.full_like(variance, 1 - _EPSILON))
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", _EPSILON)
    edit.prune(model.graph)


def splitting_folds(graph: ir.Graph) -> set[str]:
    """Name the nodes whose folding would turn a weight that several layers share into several different weights."""
    norms = {layer: node for node in walk.nodes(graph) if can_fold(node) and (layer := _layer_before(node)) is not None}
    names: set[str] = set()
    for weight in shared_weights(graph) if norms else ():
        after = [norms.get(reader.node) if reader.index == 1 else None for reader in weight.readers]
        if len({None if norm is None else _factor(norm).tobytes() for norm in after}) > 1:
            names.update(walk.name_of(norm) for norm in after if norm is not None)
    return names


def _factor(norm: ir.Node) -> Array:
    """What the node multiplies each channel by."""
    epsilon = norm.attributes.get_float("epsilon", 1e-5) or 0.0
    return np.asarray(_in_float64(norm.inputs[1]) / np.sqrt(_in_float64(norm.inputs[4]) + epsilon))


def _layer_before(norm: ir.Node) -> ir.Node | None:
    """Return the layer with constant weights whose result only this normalisation reads, if there is one."""
    source = norm.inputs[0]
    layer = source.producer() if source is not None else None
    if source is None or layer is None or op(layer) not in ("Conv", "ConvTranspose", "Gemm"):
        return None
    alone = len(source.uses()) == 1 and not source.is_graph_output() and layer.graph is norm.graph
    return layer if alone and all(value.const_value is not None for value in walk.inputs_of(layer)[1:]) else None


def _fold_into(editor: edit.Editor, layer: ir.Node, factor: Array, offset: Array) -> None:
    """Make the layer give `result * factor + offset`, with one of each for every output channel."""
    weight = _in_float64(layer.inputs[1])
    bias = _in_float64(operand(layer, 2)) if operand(layer, 2) is not None else np.zeros(())
    if op(layer) == "ConvTranspose":  # [inputs, outputs / groups, ...]
        groups = layer.attributes.get_int("group", 1) or 1
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        weight = (grouped * factor.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    elif op(layer) == "Gemm":
        weight = weight * (factor[:, None] if layer.attributes.get_int("transB", 0) else factor)
        if (beta := layer.attributes.pop("beta", None)) is not None:
            bias = bias * beta.as_float()
    else:
        weight = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
    _set_input(editor, layer, 1, weight)
    _set_input(editor, layer, 2, bias * factor + offset)


def _set_input(editor: edit.Editor, node: ir.Node, index: int, array: Array) -> None:
    editor.set_operand(node, index, array.astype(np.float32))


def _in_float64(value: ir.Value | None) -> Array:
    array = array_of(value)
    assert array is not None
    return array.astype(np.float64)
