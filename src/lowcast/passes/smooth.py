"""SmoothQuant: move a shift and a factor for each channel out of an activation, so that one scale suits all of them.

An activation x becomes (x - shift) / factor, and the op that reads it makes up for that: a layer in its weights and
bias, attention in its other operand or its result, and a residual Add in its result. Where it can, the change is folded
into the constants of the nodes that produce x. Otherwise it costs a Sub and a Mul at run time.

Every rewrite here is exact. A tensor whose values change gets a new name, so that no comparison pairs it with the old.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import SHAPE_ONLY, op
from lowcast.graph.qdq import pads_with_zeros
from lowcast.graph.walk import array_of, name_of
from lowcast.plan import Smoothing
from lowcast.support.errors import InputError
from lowcast.targets.scheme import Scheme

Edits = list[Callable[[edit.Editor], object]]
"""Changes that are collected first, and made only once all of them are known to be possible."""

# f(x / s) = f(x) / s for s > 0, channel by channel.
_SCALE_FREE = frozenset({"Relu", "LeakyRelu", "Identity"})
_POOLS = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})
_SILENCING_FILL = -1e4
"""A score that is replaced by this or less gets no weight from a Softmax, however the other scores are shifted."""


@dataclass(frozen=True)
class _Change:
    """The change from x to (x - shift) / factor. Both are vectors along `axis`, which counts from the end."""

    axis: int
    factor: Array
    shift: Array

    def broadcast(self, vector: Array) -> Array:
        return vector.reshape(-1, *[1] * (-self.axis - 1))


def smooth(model: ir.Model, entries: Mapping[str, Smoothing], scheme: Scheme) -> None:
    """Apply a plan's smoothing, given by node name, in place.

    It needs a float32 model in normal form that has every node which the entries name. It changes weights and biases,
    adds Sub, Mul and Add nodes where nothing can be folded, and renames the tensors whose values change. It leaves the
    model's outputs as they were, up to float32 rounding.
    """
    editor = edit.Editor(model)
    nodes = {name_of(node): node for node in walk.nodes(model.graph)}
    for name, entry in entries.items():
        readers = [nodes[each] for each in (name, *entry.also)]
        if entry.kind == "input":
            _smooth_input(editor, [Layer(node) for node in readers], entry, scheme)
        elif entry.kind == "scores":
            _balance_scores(editor, readers[0], entry)
        elif entry.kind == "sum":
            _smooth_sum(editor, readers[0], entry, scheme)
        else:
            _smooth_values(editor, readers[0], entry)
    edit.prune(model.graph)


def folds(layers: list[Layer], scheme: Scheme, *, shifted: bool) -> bool:
    """Whether the nodes that feed these layers can take in a factor, and perhaps a shift, at no cost at run time."""
    trial = _Change(layers[0].channel_axis, np.ones(1, np.float32), np.full(1, float(shifted), np.float32))
    source = walk.inputs_of(layers[0].node)[0]
    return _fold(source, len(layers), trial, scheme) is not None


def residual_axis(node: ir.Node) -> int | None:
    """Return the axis of the channels, if the node is an Add of two activations of which one is a layer's result."""
    if op(node) != "Add" or any(value.const_value is not None for value in walk.inputs_of(node)):
        return None
    return next((layer.result_axis for layer in map(_layer_behind, walk.inputs_of(node)) if layer), None)


def _layer_behind(value: ir.Value) -> Layer | None:
    """Return the layer that writes the value, by itself or through the Add of its bias."""
    writer = value.producer()
    if writer is None:
        return None
    if op(writer) != "Add":
        return Layer.of(writer)
    for earlier in filter(None, (each.producer() for each in walk.inputs_of(writer))):
        layer = Layer.of(earlier)
        if layer is not None and (holder := layer.bias_holder()) is not None and holder[0] is writer:
            return layer
    return None


def divide_channels(
    editor: edit.Editor, node: ir.Node, index: int, factor: Array, scheme: Scheme, axis: int = -1
) -> None:
    """Divide one input of a node by a factor along an axis: in the nodes before it, or else with a Mul."""
    value = walk.inputs_of(node)[index]
    change = _Change(axis, factor, np.zeros_like(factor))
    edits = _fold(value, 1, change, scheme)
    if edits is None:
        node.replace_input_with(index, editor.before(node)("Mul", value, change.broadcast(1 / factor)))
    for make in edits or ():
        make(editor)


def path_to_softmax(node: ir.Node) -> list[ir.Node] | None:
    """Return the node and those after it, if all that they do is scale, bias and mask the scores for a Softmax."""
    path = [node]
    while (reader := walk.sole_reader(path[-1].outputs[0])) is not None:
        if is_row_softmax(reader):
            return path
        if not _only_adjusts(reader, path[-1].outputs[0]):
            break
        path.append(reader)
    return None


def is_row_softmax(node: ir.Node | None) -> bool:
    """Whether the node is a Softmax over the last axis, taking axis 3 for the last of attention's four."""
    return node is not None and op(node) == "Softmax" and node.attributes.get_int("axis") in (-1, 3)


def _only_adjusts(node: ir.Node, scores: ir.Value) -> bool:
    """Whether the node adds to the scores, masks them, or scales them by one constant."""
    if op(node) == "Where":
        fills = map(array_of, node.inputs[1:])
        return any(fill is not None and fill.max() <= _SILENCING_FILL for fill in fills)
    if op(node) in ("Mul", "Div"):
        scale = array_of(node.inputs[1])
        return node.inputs[0] is scores and scale is not None and scale.size == 1
    return op(node) == "Add"


def _smooth_input(editor: edit.Editor, layers: list[Layer], entry: Smoothing, scheme: Scheme) -> None:
    """Smooth the input that the layers share. Their weights take the factor, and their biases the shift."""
    source = walk.inputs_of(layers[0].node)[0]
    change = _Change(layers[0].channel_axis, entry.factor, entry.shift)
    edits = _fold(source, len(layers), change, scheme)
    if edits is None:
        source = _smoothed(editor.after(source), source, change.broadcast(entry.shift), change.broadcast(entry.factor))
    else:
        for make in edits:
            make(editor)
    for layer in layers:
        matrix = layer.matrix(layer.weight)
        layer.node.replace_input_with(0, source)
        if entry.shift.any():
            if op(layer.node) == "MatMul" and layer.bias_holder() is not None:
                mark_changed(editor, layer.node.outputs[0])  # only the Add after it makes up for the shift
            correction = (matrix * layer.by_column(entry.shift)).sum(2, np.float64)
            layer.add_bias(editor, correction.astype(np.float32).ravel())
        editor.set_operand(layer.node, 1, layer.from_matrix(matrix * layer.by_column(entry.factor)))


def _balance_scores(editor: edit.Editor, node: ir.Node, entry: Smoothing) -> None:
    """Multiply the queries by what the keys are divided by. The Softmax that follows is blind to the keys' shift."""
    queries, keys = walk.inputs_of(node)
    add = editor.before(node)
    node.replace_input_with(0, add("Mul", queries, entry.factor))
    node.replace_input_with(1, _smoothed(add, keys, entry.shift.swapaxes(-1, -2), entry.factor.swapaxes(-1, -2)))
    if entry.shift.any():
        for shifted in path_to_softmax(node) or ():
            mark_changed(editor, shifted.outputs[0])


def _smooth_values(editor: edit.Editor, node: ir.Node, entry: Smoothing) -> None:
    """Smooth attention's values, and undo it on the result. A Softmax's rows sum to 1, so a shift passes unchanged."""
    values = walk.inputs_of(node)[1]
    node.replace_input_with(1, _smoothed(editor.before(node), values, entry.shift, entry.factor))

    def restore(add: edit.Cursor) -> ir.Value:
        scaled = add("Mul", node.outputs[0], entry.factor)
        return add("Add", scaled, entry.shift) if entry.shift.any() else scaled

    editor.follow_with(node.outputs[0], "smoothed", restore)


def _smooth_sum(editor: edit.Editor, node: ir.Node, entry: Smoothing, scheme: Scheme) -> None:
    """Divide both operands of a residual Add, and multiply its result."""
    axis = residual_axis(node)
    if axis is None:
        raise InputError(f"The plan smooths '{node.name}' as a residual Add, which it is not. Remove the entry.")
    for index in (0, 1):
        divide_channels(editor, node, index, entry.factor, scheme, axis)
    factor = _Change(axis, entry.factor, entry.shift).broadcast(entry.factor)
    editor.follow_with(node.outputs[0], "smoothed", lambda add: add("Mul", node.outputs[0], factor))


def _smoothed(add: edit.Cursor, value: ir.Value, shift: Array, factor: Array) -> ir.Value:
    """Add the nodes that compute (value - shift) / factor at run time."""
    if shift.any():
        value = add("Sub", value, shift)
    if (factor != 1).any():
        value = add("Mul", value, 1 / factor)
    return value


def mark_changed(editor: edit.Editor, value: ir.Value) -> None:
    """Rename a tensor whose values have changed, so that no comparison pairs it with the old one."""
    if not name_of(value).endswith("_smoothed"):
        value.name = editor.value_names.fresh(f"{value.name}_smoothed")


def _fold(value: ir.Value, readers: int, change: _Change, scheme: Scheme) -> Edits | None:
    """Return the edits that make the change to `value`, which must have just that many readers, or None."""
    node = value.producer()
    if node is None or value.is_graph_output():
        return None
    if sum(op(use.node) not in SHAPE_ONLY for use in value.uses()) != readers:
        return None
    edits = _fold_into(node, change, scheme)
    return None if edits is None else [*edits, lambda editor: mark_changed(editor, value)]


def _fold_into(node: ir.Node, change: _Change, scheme: Scheme) -> Edits | None:
    """Return the edits that make the change to a node's result, in its constants or further upstream, or None."""
    if (layer := Layer.of(node)) is not None:
        return _fold_into_layer(layer, change)
    if op(node) == "LayerNormalization":
        return _fold_into_norm(node, change)
    if op(node) in ("Add", "Mul", "Div"):
        return _fold_into_arithmetic(node, change, scheme)
    if op(node) == "Transpose":
        order = node.attributes.get_ints("perm") or ()
        if len(order) < -change.axis:
            return None
        return _fold(walk.inputs_of(node)[0], 1, replace(change, axis=order[change.axis] - len(order)), scheme)
    if not change.shift.any() and _commutes_with_factor(node, change.axis):
        return _fold(walk.inputs_of(node)[0], 1, change, scheme)
    return None


def _fold_into_layer(layer: Layer, change: _Change) -> Edits | None:
    node = layer.node
    is_shifted = change.shift.any()
    fits = layer.result_axis == change.axis and len(change.factor) in (1, layer.outputs) and layer.outputs > 1
    if not fits or not layer.takes_bias or not layer.owns_weight or (is_shifted and op(node) == "MatMul"):
        return None

    def edit_layer(editor: edit.Editor) -> None:
        matrix = layer.matrix(layer.weight) / change.factor.reshape(layer.groups, -1, 1)
        editor.set_operand(node, 1, layer.from_matrix(matrix))
        bias = array_of(walk.operand(node, 2))
        if bias is not None or is_shifted:
            editor.set_operand(node, 2, ((0 if bias is None else bias) - change.shift) / change.factor)

    return [edit_layer]


def _fold_into_norm(node: ir.Node, change: _Change) -> Edits | None:
    if change.axis != -1 or any(array_of(value) is None for value in node.inputs[1:]):
        return None
    scale_edits = _edit_constant(node, 1, change.factor)
    if len(node.inputs) > 2:
        return scale_edits + _edit_constant(node, 2, change.factor, change.shift)
    return None if change.shift.any() else scale_edits


def _fold_into_arithmetic(node: ir.Node, change: _Change, scheme: Scheme) -> Edits | None:
    """Fold into an Add, a Mul or a Div. Only an Add's constant can take a shift."""
    inputs = walk.inputs_of(node)
    factor = change.broadcast(change.factor)
    constant = next((index for index, value in enumerate(inputs) if array_of(value) is not None), None)
    if constant is not None and inputs[constant].shape in ([], [1]) and scheme.placement == "kernels":
        return None  # a runtime's fusions look for such scalars, as for GELU's 0.5
    if op(node) == "Add" and constant is not None:
        earlier = _fold(inputs[1 - constant], 1, replace(change, shift=np.zeros_like(change.shift)), scheme)
        if earlier is None:
            return None
        return earlier + _edit_constant(node, constant, factor, change.broadcast(change.shift))
    if change.shift.any():
        return None
    if op(node) == "Mul" and constant is not None:
        return _edit_constant(node, constant, factor)
    if op(node) == "Div" and constant == 1:
        return _edit_constant(node, 1, 1 / factor)
    if op(node) == "Mul" and inputs[0] is not inputs[1]:  # by a mask or a gate: either side can take the factor
        return _fold(inputs[0], 1, change, scheme) or _fold(inputs[1], 1, change, scheme)
    return None


def _edit_constant(node: ir.Node, index: int, factor: Array, shift: Array | float = 0.0) -> Edits:
    """Return the edit that turns the node's constant input c into (c - shift) / factor."""

    def edit_input(editor: edit.Editor) -> None:
        constant = array_of(node.inputs[index])
        assert constant is not None
        editor.set_operand(node, index, (constant - shift) / factor)

    return [edit_input]


def _commutes_with_factor(node: ir.Node, axis: int) -> bool:
    """Whether a positive factor for each channel along `axis` may as well be applied before the node as after it."""
    if op(node) == "Pad":
        return pads_with_zeros(node) and _pads_only_other_axes(node, axis)
    if op(node) in _POOLS:
        kernel = node.attributes.get_ints("kernel_shape")
        return not kernel or -axis == len(kernel) + 1
    return op(node) in _SCALE_FREE


def _pads_only_other_axes(pad: ir.Node, axis: int) -> bool:
    pads = array_of(walk.operand(pad, 1))
    if pads is None or walk.operand(pad, 3) is not None or len(pads) < -2 * axis:
        return False
    return not pads.reshape(2, -1)[:, axis].any()
