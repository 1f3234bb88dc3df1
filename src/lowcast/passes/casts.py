"""Give chosen nodes a 16-bit type, with at most one Cast for each value that is read in both types."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import FloatFormat
from lowcast.graph import edit, walk
from lowcast.graph.ops import SHAPE_ONLY, TYPE_ATTRIBUTES, op
from lowcast.graph.opset import opset_of
from lowcast.graph.schemas import is_float32, ports
from lowcast.graph.skeleton import is_weight
from lowcast.graph.tensors import converted, dtype_of
from lowcast.passes.tidy import drop_idle_casts

_FLOAT32 = ir.DataType.FLOAT


class _Use(NamedTuple):
    """A place that reads a value: a node's input, or a graph's output."""

    reader: ir.Node | ir.Graph
    position: int
    narrow: bool

    def point_at(self, value: ir.Value) -> None:
        if isinstance(self.reader, ir.Node):
            self.reader.replace_input_with(self.position, value)
        else:
            self.reader.outputs[self.position] = value


def lower_types(model: ir.Model, names: Collection[str], number_format: FloatFormat, *, lower_io: bool) -> None:
    dtype, opset = dtype_of(number_format), opset_of(model)
    uses: defaultdict[ir.Value, list[_Use]] = defaultdict(list)
    narrowed = [value for value in model.graph.inputs if lower_io and is_float32(value)]
    for node in walk.nodes(model.graph):
        changing = ports(node, dtype, opset) if node.name in names else None
        if changing is not None:
            narrowed += [node.outputs[index] for index in sorted(changing.outputs)]
            narrowed += [value for body in walk.subgraphs(node) for value in body.inputs if is_float32(value)]
            if changing.outputs:
                _set_result_type(node, number_format)
        if op(node) not in SHAPE_ONLY and op(node) != "Cast":  # these read any type
            for index, value in enumerate(node.inputs):
                if value is not None and is_float32(value):
                    uses[value].append(_Use(node, index, changing is not None and index in changing.inputs))
        for body in walk.subgraphs(node):
            _note_outputs(uses, body, narrow=changing is not None)
    _note_outputs(uses, model.graph, narrow=lower_io)

    for value in narrowed:
        edit.set_type(value, dtype)
    editor = edit.Editor(model)
    for value, wanted in uses.items():
        if unserved := [use for use in wanted if use.narrow != (value.dtype == dtype)]:
            _serve(editor, value, unserved, number_format)
    drop_idle_casts(model)


def _note_outputs(uses: defaultdict[ir.Value, list[_Use]], graph: ir.Graph, *, narrow: bool) -> None:
    for index, value in enumerate(graph.outputs):
        if is_float32(value):
            uses[value].append(_Use(graph, index, narrow))


def _set_result_type(node: ir.Node, number_format: FloatFormat) -> None:
    if op(node) == "ConstantOfShape":
        fill = node.attributes.get_tensor("value") or ir.Tensor(np.zeros(1, np.float32))
        node.attributes["value"] = ir.AttrTensor("value", converted(fill, number_format))
    elif op(node) in TYPE_ATTRIBUTES:
        edit.set_int(node, TYPE_ATTRIBUTES[op(node)], dtype_of(number_format))


def _serve(editor: edit.Editor, value: ir.Value, uses: list[_Use], number_format: FloatFormat) -> None:
    """Give the uses the value in the type that it does not have."""
    tensor, name = value.const_value, walk.name_of(value)
    if tensor is not None and len(uses) == sum(op(use.node) not in SHAPE_ONLY for use in value.uses()):
        edit.set_contents(value, converted(tensor, number_format))
        return
    dtype = dtype_of(number_format) if is_float32(value) else _FLOAT32
    twin_name = f"{name}_{dtype.numpy().name}"
    if tensor is not None and not is_weight(tensor):
        twin = editor.constant(converted(tensor, number_format), twin_name, edit.graph_of(value))
    else:  # a weight that is read in both types is stored once
        twin = editor.after(value).cast(value, dtype)
        twin.name, twin.shape = editor.value_names.fresh(twin_name), value.shape
    for use in uses:
        use.point_at(twin)
    if twin in editor.model.graph.outputs:
        assert value.dtype is not None
        twin.name, value.name = name, editor.value_names.fresh(f"{name}_{value.dtype.numpy().name}")
