"""Bring any model to the one form that the rest of lowcast assumes, without changing what it computes.

Afterwards there are no local functions and no Constant nodes, nodes are sorted, names are unique across all graphs,
no initializer is an input, each subgraph output has a node of its own,
values are typed, and no size is -1 or "?".
"""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.ops import op
from lowcast.support.errors import InputError, one_line


def normalise(model: ir.Model, label: str) -> None:
    model.ir_version = max(model.ir_version, 4)  # before 4, every initializer had to be an input
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _inline(model, label)
    for graph in walk.graphs(model.graph):
        for value in [value for value in graph.inputs if value.is_initializer()]:
            graph.inputs.remove(value)
    _check_defined(model, label)
    _sort(model, label)
    _name_uniquely(model)
    editor = edit.Editor(model)
    _lift_constants(editor)
    _give_outputs_nodes(editor)
    _open_dimensions(model)
    infer_types(model, label)
    _resolve_cast_like(model)


def _inline(model: ir.Model, label: str) -> None:
    if not model.functions:
        return
    domains = {function.domain for function in model.functions.values()}
    try:
        InlinePass()(model)
    except Exception as error:
        raise InputError(f"{label} has local functions that cannot be inlined: {one_line(error)}") from error
    for domain in domains - {node.domain for node in walk.nodes(model.graph)} - {""}:
        model.opset_imports.pop(domain, None)


def _check_defined(model: ir.Model, label: str) -> None:
    defined = set(walk.values(model.graph))
    used = [value for node in walk.nodes(model.graph) for value in walk.reads(node)]
    for value in (*used, *model.graph.outputs):
        if value not in defined:
            raise InputError(f"{label} is not a valid model: nothing produces '{value.name}'. Export it again.")


def _sort(model: ir.Model, label: str) -> None:
    position = {node: index for index, node in enumerate(walk.nodes(model.graph))}
    producers = ((node, value.producer()) for node in position for value in walk.inputs_of(node))
    if any(producer is not None and position[producer] >= position[node] for node, producer in producers):
        try:
            model.graph.sort()
        except ValueError as error:
            raise InputError(f"{label} is not a valid model: its graph has a cycle. Export it again.") from error


def _name_uniquely(model: ir.Model) -> None:
    """The first holder of a name keeps it. A node without one is named after its result."""
    editor = edit.Editor(model)
    seen: set[str | None] = set()
    for value in list(walk.values(model.graph)):
        if value.name in seen:
            value.name = editor.value_names.fresh(walk.name_of(value))
        seen.add(value.name)
    seen = {None, ""}
    for node in walk.nodes(model.graph):
        if node.name in seen:
            result = next(iter(walk.outputs_of(node)), None)
            node.name = editor.node_names.fresh(node.name or f"{node.op_type}_{result.name if result else ''}")
        seen.add(node.name)


def _lift_constants(editor: edit.Editor) -> None:
    for node in walk.nodes(editor.model.graph):
        if op(node) != "Constant" or "sparse_value" in node.attributes:
            continue
        value, graph = node.outputs[0], edit.graph_of(node)
        tensor = ir.convenience.get_const_tensor(value)
        assert tensor is not None
        if value.is_graph_output():
            edit.replace(node, editor.before(node)("Identity", editor.constant(tensor, f"{value.name}_value", graph)))
            continue
        constant = ir.Value(name=value.name)
        edit.set_contents(constant, tensor)
        value.replace_all_uses_with(constant)
        graph.remove(node, safe=True)
        graph.initializers.add(constant)


def _give_outputs_nodes(editor: edit.Editor) -> None:
    for graph in walk.graphs(editor.model.graph):
        top = graph is editor.model.graph
        for index, value in enumerate(list(graph.outputs)):
            producer, name = value.producer(), walk.name_of(value)
            own = producer is not None and producer.graph is graph and value not in graph.outputs[:index]
            if own or (top and not value.is_initializer()):
                continue
            graph.outputs[index] = copy = editor.at_end(graph, name)("Identity", value)
            copy.type, copy.shape = value.type, value.shape
            if top:
                value.name, copy.name = editor.value_names.fresh(f"{name}_value"), name


def _open_dimensions(model: ir.Model) -> None:
    """Both mean "any size". But ONNX would do arithmetic with -1, and a runtime takes every "?" for the same size."""
    for value in walk.values(model.graph):
        if value.shape is not None and value.const_value is None and any(map(_means_any, value.shape)):
            value.shape = ir.Shape([None if _means_any(size) else size for size in value.shape])


def _means_any(size: int | ir.SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value in ("?", "-1", "None", "*")


def _resolve_cast_like(model: ir.Model) -> None:
    """A CastLike would follow its second input into another type when that input is lowered."""
    for node in walk.nodes(model.graph):
        if op(node) == "CastLike" and (dtype := node.outputs[0].dtype):
            node.op_type = "Cast"
            node.resize_inputs(1)
            edit.set_int(node, "to", dtype)
