"""Small exact changes that leave fewer special cases for lowering."""

import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.schemas import is_float32


def tidy(model: ir.Model) -> None:
    """Simplify the model in place.

    It needs a model in normal form. It removes whatever is unused, Identities of constants and Casts that change
    nothing, and moves ConstantOfShape's fill into a constant. It leaves every result the same to the bit.
    """
    # onnx-ir's RemoveUnusedNodesPass would also drop optional outputs and add attributes to nodes that stay.
    edit.prune(model.graph)
    editor = edit.Editor(model)
    for node in walk.nodes(model.graph):
        if op(node) == "Identity" and (source := node.inputs[0]) is not None and source.const_value is not None:
            edit.bypass(node)  # exporters share equal weights this way, which hides that they are constant
        elif op(node) == "ConstantOfShape" and is_float32(node.outputs[0]):
            _spell_out_fill(editor, node)
    drop_idle_casts(model)


def drop_idle_casts(model: ir.Model) -> None:
    """Remove each Cast whose input already has the type that it gives. Values must be typed."""
    for node in walk.nodes(model.graph):
        source = walk.operand(node, 0)
        if op(node) == "Cast" and source is not None and source.dtype and source.dtype == node.outputs[0].dtype:
            edit.bypass(node)


def _spell_out_fill(editor: edit.Editor, node: ir.Node) -> None:
    """Turn a ConstantOfShape into an Expand of its fill, so that the rules for constants see that value."""
    fill = node.attributes.get_tensor("value")
    if fill is None or fill.numpy().item() in (0, 1):
        return
    shape = node.inputs[0]
    node.op_type = "Expand"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(0, editor.constant(fill.numpy().reshape(()), f"{node.name}_fill", edit.graph_of(node)))
    node.replace_input_with(1, shape)
