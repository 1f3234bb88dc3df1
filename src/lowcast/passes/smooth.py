"""Move a shift and a factor for each channel out of an activation, so that one scale suits all its channels.

Every rewrite here is exact. A tensor whose values change gets a new name, so that no comparison pairs it with the old.
"""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import SHAPE_ONLY, op
from lowcast.graph.qdq import pads_with_zeros
from lowcast.graph.walk import array_of, name_of
from lowcast.plan import Smoothing
from lowcast.targets.scheme import Scheme

Edits = list[Callable[[edit.Editor], object]]

# f(x / s) = f(x) / s for s > 0, channel by channel.
_SCALE_FREE = frozenset({"Relu", "LeakyRelu", "Identity"})
_POOLS = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})


def smooth(model: ir.Model, entries: Mapping[str, Smoothing], scheme: Scheme) -> None:
    editor, nodes = edit.Editor(model), {name_of(node): node for node in walk.nodes(model.graph)}
    for name, entry in entries.items():
        readers = [nodes[each] for each in (name, *entry.also)]
        if entry.kind == "input":
            _smooth_input(editor, [Layer(node) for node in readers], entry, scheme)
        elif entry.kind == "scores":
            _balance_scores(editor, readers[0], entry)
        else:
            _smooth_values(editor, readers[0], entry)
    edit.prune(model.graph)


def folds(layers: list[Layer], scheme: Scheme, *, shifted: bool) -> bool:
    """Whether what feeds these layers can take the change in, at no cost at run time."""
    one = np.ones(1, np.float32)
    return (
        _fold(walk.inputs_of(layers[0].node)[0], len(layers), layers[0].channel_axis, one, one * shifted, scheme)
        is not None
    )


def _smooth_input(editor: edit.Editor, layers: list[Layer], entry: Smoothing, scheme: Scheme) -> None:
    source, axis = walk.inputs_of(layers[0].node)[0], layers[0].channel_axis
    if (edits := _fold(source, len(layers), axis, entry.factor, entry.shift, scheme)) is not None:
        for change in edits:
            change(editor)
    else:
        source = _affine(editor.after(source), source, _along(entry.shift, axis), _along(entry.factor, axis))
    for layer in layers:
        matrix = layer.matrix(layer.weight)
        layer.node.replace_input_with(0, source)
        if entry.shift.any():
            if op(layer.node) == "MatMul" and layer.bias_holder() is not None:
                _rename(editor, layer.node.outputs[0])
            layer.add_bias(
                editor, (matrix * layer.by_column(entry.shift)).sum(2, np.float64).astype(np.float32).ravel()
            )
        editor.set_operand(layer.node, 1, layer.from_matrix(matrix * layer.by_column(entry.factor)))


def _balance_scores(editor: edit.Editor, node: ir.Node, entry: Smoothing) -> None:
    """Queries are multiplied by what keys are divided by. A Softmax follows, which is blind to a shift of the keys."""
    queries, keys = walk.inputs_of(node)
    add, factor, shift = editor.before(node), entry.factor, entry.shift
    node.replace_input_with(0, add("Mul", queries, factor))
    node.replace_input_with(1, _affine(add, keys, shift.swapaxes(-1, -2), factor.swapaxes(-1, -2)))
    for each in path_to_softmax(node) or () if shift.any() else ():
        _rename(editor, each.outputs[0])


def _smooth_values(editor: edit.Editor, node: ir.Node, entry: Smoothing) -> None:
    """Each row of a Softmax sums to 1, so a shift of the values comes out unchanged."""
    node.replace_input_with(1, _affine(editor.before(node), walk.inputs_of(node)[1], entry.shift, entry.factor))

    def restore(add: edit.Cursor) -> ir.Value:
        scaled = add("Mul", node.outputs[0], entry.factor)
        return add("Add", scaled, entry.shift) if entry.shift.any() else scaled

    editor.follow_with(node.outputs[0], "smoothed", restore)


def path_to_softmax(node: ir.Node) -> list[ir.Node] | None:
    """The node and those after it, if all that they do is scale, bias and mask the scores for a Softmax."""
    path = [node]
    while (reader := walk.sole_reader(path[-1].outputs[0])) is not None:
        if is_row_softmax(reader):
            return path
        other = array_of(next((value for value in reader.inputs if value is not path[-1].outputs[0]), None))
        scales = op(reader) in ("Mul", "Div") and other is not None and other.size == 1
        masks = op(reader) == "Where" and any(
            (fill := array_of(value)) is not None and fill.max() <= -1e4 for value in reader.inputs[1:]
        )
        if not (op(reader) == "Add" or masks or (scales and array_of(reader.inputs[0]) is None)):
            break
        path.append(reader)
    return None


def is_row_softmax(node: ir.Node | None) -> bool:
    """Over the last axis of a tensor of four axes, or of any rank if it says -1."""
    return node is not None and op(node) == "Softmax" and node.attributes.get_int("axis") in (-1, 3)


def _affine(add: edit.Cursor, value: ir.Value, shift: Array, factor: Array) -> ir.Value:
    value = add("Sub", value, shift) if shift.any() else value
    return add("Mul", value, 1 / factor) if (factor != 1).any() else value


def _along(vector: Array, axis: int) -> Array:
    return vector.reshape(-1, *[1] * (-axis - 1))


def _rename(editor: edit.Editor, value: ir.Value) -> None:
    if not name_of(value).endswith("_smoothed"):
        value.name = editor.value_names.fresh(f"{value.name}_smoothed")


def _fold(value: ir.Value, readers: int, axis: int, factor: Array, shift: Array, scheme: Scheme) -> Edits | None:
    """The edits that turn `value` into (value - shift) / factor, if nothing else reads it and its producers can."""
    node = value.producer()
    if (
        node is None
        or value.is_graph_output()
        or sum(op(use.node) not in SHAPE_ONLY for use in value.uses()) != readers
    ):
        return None
    edits = _fold_into(node, axis, factor, shift, scheme)
    return None if edits is None else [*edits, lambda editor: _rename(editor, value)]


def _fold_into(node: ir.Node, axis: int, factor: Array, shift: Array, scheme: Scheme) -> Edits | None:
    def change(index: int, offset: Array | float = 0.0, by: Array | None = None) -> Edits:
        def edit_constant(editor: edit.Editor) -> None:
            editor.set_operand(node, index, (array_of(node.inputs[index]) - offset) / (spread if by is None else by))  # type: ignore[operator]

        return [edit_constant]

    def onward(index: int, next_axis: int = axis, next_shift: Array = shift) -> Edits | None:
        return _fold(walk.inputs_of(node)[index], 1, next_axis, factor, next_shift, scheme)

    spread, shifted, name = _along(factor, axis), bool(shift.any()), op(node)
    constant = next((index for index, value in enumerate(node.inputs) if array_of(value) is not None), None)
    if (layer := Layer.of(node)) is not None:
        return _fold_into_layer(layer, axis, factor, shift)
    scalar = (
        name in ("Add", "Mul", "Div") and constant is not None and walk.inputs_of(node)[constant].shape in ([], [1])
    )
    if scalar and scheme.placement == "kernels":  # a runtime's fusions look for such constants, as for GELU's 0.5
        return None
    if name == "Add" and constant is not None:
        before = onward(1 - constant, next_shift=shift * 0)
        return None if before is None else before + change(constant, _along(shift, axis))
    if name == "Transpose" and len(order := node.attributes.get_ints("perm") or ()) >= -axis:
        return onward(0, order[axis] - len(order))
    if name == "LayerNormalization" and axis == -1 and all(array_of(value) is not None for value in node.inputs[1:]):
        has_bias = len(node.inputs) > 2
        return change(1) + (change(2, shift) if has_bias else []) if has_bias or not shifted else None
    if shifted:
        return None
    if name == "Mul" and constant is not None:
        return change(constant)
    if name == "Div" and constant == 1:
        return change(1, by=1 / spread)
    if name == "Mul" and node.inputs[0] is not node.inputs[1]:  # by a mask or a gate
        return onward(0) or onward(1)
    zero_padding = name == "Pad" and pads_with_zeros(node) and _keeps_channels(node, axis)
    pooled = name in _POOLS and -axis == len(node.attributes.get_ints("kernel_shape") or [0] * (-axis - 1)) + 1
    return onward(0) if name in _SCALE_FREE or zero_padding or pooled else None


def _keeps_channels(pad: ir.Node, axis: int) -> bool:
    pads = array_of(walk.operand(pad, 1))
    return (
        pads is not None
        and walk.operand(pad, 3) is None
        and len(pads) >= -2 * axis
        and not pads.reshape(2, -1)[:, axis].any()
    )


def _fold_into_layer(layer: Layer, axis: int, factor: Array, shift: Array) -> Edits | None:
    node = layer.node
    fits = layer.result_axis == axis and len(factor) in (1, layer.outputs) and layer.outputs > 1
    if not fits or not layer.takes_bias or not layer.owns_weight or (shift.any() and op(node) == "MatMul"):
        return None

    def edit_layer(editor: edit.Editor) -> None:
        editor.set_operand(node, 1, layer.from_matrix(layer.matrix(layer.weight) / factor.reshape(layer.groups, -1, 1)))
        if (bias := array_of(walk.operand(node, 2))) is not None or shift.any():
            editor.set_operand(node, 2, ((0 if bias is None else bias) - shift) / factor)

    return [edit_layer]
