"""Keep the meaning of the ops that ONNX's version converter changes, or cannot convert.

The converter's faults differ between releases of onnx, so no repair relies on one. Before converting, a node is
rewritten into a form that means the same at both opsets. After converting, what the source meant is set outright.
"""

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import op

_INT64 = ir.DataType.INT64
_FORMER_ATTRIBUTES = {"Clip": (1, 2), "Pad": (2,)}
"""The inputs that were float attributes before opset 11."""
_USUAL_NORMALISED_AXES = (0, 2, 3)


def repair_before(model: ir.Model, old: int, new: int) -> None:
    """Rewrite in place a model that is about to go from the opset `old` to `new`. It stays at `old`."""
    editor = edit.Editor(model)
    for node in walk.nodes(model.graph):
        if op(node) == "Hardmax" and old < 13 <= new:
            _flatten_hardmax(editor, node)
        elif op(node) == "Resize" and old < 11 <= new:
            _split_mixed_resize(editor, node)
        elif op(node) == "MeanVarianceNormalization" and old >= 9 and "axes" not in node.attributes:
            # Shape inference expands the op's function, and does not fill in the default.
            node.attributes["axes"] = ir.AttrInt64s("axes", _USUAL_NORMALISED_AXES)


def is_converted_here(op_type: str, old: int, new: int) -> bool:
    """Whether the converter must leave such a node alone, since `repair_after` converts it."""
    return op_type == "GroupNormalization" and old < 21 <= new


def repair_after(moved: ir.Model, source: ir.Model, old: int, new: int) -> None:
    """Mend in place the model that the converter made of `source`, which `repair_before` has rewritten."""
    editor = edit.Editor(moved)
    source_values = {value.name: value for value in walk.values(source.graph)}
    for node in walk.nodes(moved.graph):
        former_result = source_values.get(node.outputs[0].name)
        former = None if former_result is None else former_result.producer()
        if op(node) == "Resize" and old < 11 <= new:
            _sample_as_before(node, former)
        elif is_converted_here(op(node), old, new):
            _repeat_for_each_channel(editor, node)
        for index in _FORMER_ATTRIBUTES.get(op(node), ()):
            # The converter makes these inputs float32, whatever the type of the op's data.
            dtype = None if former_result is None else former_result.dtype
            setting = walk.operand(node, index)
            if dtype and dtype != ir.DataType.FLOAT and setting is not None and setting.name not in source_values:
                node.replace_input_with(index, editor.before(node).cast(setting, dtype))


def _flatten_hardmax(editor: edit.Editor, node: ir.Node) -> None:
    """Before opset 13, Hardmax chooses among all the axes from `axis` on. On a matrix, both meanings agree."""
    data, result = walk.inputs_of(node)[0], node.outputs[0]
    axis = node.attributes.get_int("axis", 1)
    add = editor.before(node)
    node.replace_input_with(0, add("Flatten", data, axis=axis))
    edit.set_int(node, "axis", 1)
    shape = add("Shape", data, type=_INT64)
    editor.follow_with(result, "flat", lambda after: after("Reshape", result, shape))
    result.shape = None


def _is_nearest(node: ir.Node) -> bool:
    return node.attributes.get_string("mode", "nearest").lower() == "nearest"


def _split_mixed_resize(editor: edit.Editor, node: ir.Node) -> None:
    """Make two Resizes of a nearest one that may shrink some axes and enlarge others.

    At opset 10, ONNX Runtime rounds coordinates up on an axis that shrinks, and down on the others. Later opsets
    have one rounding for all axes. The node is left with the shrinking, and a new one before it enlarges.
    """
    data, scales = walk.inputs_of(node)
    known = walk.array_of(scales)
    if not _is_nearest(node) or (known is not None and (known.min() >= 1 or known.max() <= 1)):
        return
    add = editor.before(node)
    one = np.float32(1)
    enlarging = add("Max", scales, one) if known is None else np.maximum(known, one)
    shrinking = add("Min", scales, one) if known is None else add.constant(np.minimum(known, one))
    node.replace_input_with(0, add("Resize", data, enlarging))
    node.replace_input_with(1, shrinking)


def _shrinks(resize: ir.Node) -> bool:
    """Whether a Resize of opset 10 shrinks. Scales that are computed come from `_split_mixed_resize`."""
    scales = walk.inputs_of(resize)[1]
    if (known := walk.array_of(scales)) is not None:
        return bool(known.min() < 1)
    producer = scales.producer()
    return producer is not None and op(producer) == "Min"


def _sample_as_before(node: ir.Node, former: ir.Node | None) -> None:
    """Upsample and the first Resize divide a coordinate by the scale, where later ones measure from pixels' centres."""
    node.attributes["coordinate_transformation_mode"] = ir.AttrString("coordinate_transformation_mode", "asymmetric")
    if _is_nearest(node):
        shrinks = former is not None and op(former) == "Resize" and _shrinks(former)
        rounding = "ceil" if shrinks else "floor"
        node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", rounding)


def _repeat_for_each_channel(editor: edit.Editor, node: ir.Node) -> None:
    """GroupNormalization has a scale and a bias for each group before opset 21, and for each channel from then on."""
    data = walk.inputs_of(node)[0]
    groups = node.attributes["num_groups"].as_int()
    add = editor.before(node)
    channels = add("Shape", data, type=_INT64, start=1, end=2)
    table = add("Concat", edit.int64(groups), add("Div", channels, edit.int64(groups)), axis=0)
    for index in (1, 2):
        column = add("Reshape", node.inputs[index], edit.int64(groups, 1))
        node.replace_input_with(index, add("Reshape", add("Expand", column, table), edit.int64(-1)))
