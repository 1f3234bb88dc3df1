"""Bring any model to the one form that the rest of lowcast assumes, without changing what it computes.

In this normal form:
- there are no local functions, no dense Constant nodes, and no CastLike whose type is known;
- nodes are in topological order, and names are unique across all graphs;
- no initializer is an input, and each output of a subgraph has a node of its own;
- values are typed, no size is -1 or "?", and only the model's own inputs and outputs name their axes.
"""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.ops import op
from lowcast.support.errors import InputError, one_line


def normalise(model: ir.Model, label: str) -> None:
    """Bring the model to normal form in place, or raise InputError, calling it `label`, if it is not valid."""
    model.ir_version = max(model.ir_version, 4)  # before 4, every initializer had to be an input
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _inline(model, label)
    # onnx-ir's RemoveInitializersFromInputsPass does the same, but is slower to find the subgraphs.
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
    _drop_inner_dimension_names(model)
    infer_types(model, label)
    _resolve_cast_like(model)


def _inline(model: ir.Model, label: str) -> None:
    """Inline the local functions, and drop the imports of the domains that only they used."""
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
    """Sort the nodes, but only if they are out of order, so that a valid model keeps the order that it has."""
    position = {node: index for index, node in enumerate(walk.nodes(model.graph))}
    if all(position[producer] < index for node, index in position.items() for producer in node.predecessors()):
        return
    try:
        model.graph.sort()
    except ValueError as error:
        raise InputError(f"{label} is not a valid model: its graph has a cycle. Export it again.") from error


def _name_uniquely(model: ir.Model) -> None:
    """Rename all but the first holder of each name. A node without a name is named after its result."""
    editor = edit.Editor(model)
    value_names: set[str | None] = set()
    for value in list(walk.values(model.graph)):
        if value.name in value_names:
            value.name = editor.value_names.fresh(walk.name_of(value))
        value_names.add(value.name)
    node_names: set[str | None] = set()
    for node in walk.nodes(model.graph):
        if not node.name:
            first_output = next((value.name for value in walk.outputs_of(node)), "")
            node.name = editor.node_names.fresh(f"{node.op_type}_{first_output}")
        elif node.name in node_names:
            node.name = editor.node_names.fresh(node.name)
        node_names.add(node.name)


def _lift_constants(editor: edit.Editor) -> None:
    """Turn Constant nodes into initializers."""
    # onnx-ir's LiftConstantsToInitializersPass leaves behind a Constant that is an output, as in an If's branch.
    for node in walk.nodes(editor.model.graph):
        if op(node) != "Constant" or "sparse_value" in node.attributes:
            continue
        value = node.outputs[0]
        graph = edit.graph_of(node)
        tensor = ir.convenience.get_const_tensor(value)
        assert tensor is not None
        if value.is_graph_output():
            constant = editor.constant(tensor, f"{value.name}_value", graph)
            edit.replace(node, editor.before(node)("Identity", constant))
            continue
        constant = ir.Value(name=value.name)
        edit.set_contents(constant, tensor)
        value.replace_all_uses_with(constant)
        graph.remove(node, safe=True)
        graph.initializers.add(constant)


def _give_outputs_nodes(editor: edit.Editor) -> None:
    """Put an Identity before each output that is a constant and, in a subgraph, before any that is only passed on."""
    for graph in walk.graphs(editor.model.graph):
        is_main = graph is editor.model.graph
        for index, value in enumerate(list(graph.outputs)):
            producer = value.producer()
            has_own_node = producer is not None and producer.graph is graph and value not in graph.outputs[:index]
            if has_own_node or (is_main and not value.is_initializer()):
                continue
            name = walk.name_of(value)
            copy = editor.at_end(graph, name)("Identity", value)
            graph.outputs[index] = copy
            copy.type = value.type
            copy.shape = value.shape
            if is_main:  # the model's outputs keep their names
                value.name = editor.value_names.fresh(f"{name}_value")
                copy.name = name


def _open_dimensions(model: ir.Model) -> None:
    """Leave unknown the sizes that exporters write as -1 or "?".

    They mean any size, but ONNX would do arithmetic with -1, and a runtime takes every "?" for the same size.
    """
    for value in walk.values(model.graph):
        if value.shape is not None and value.const_value is None and any(map(_means_any, value.shape)):
            value.shape = ir.Shape([None if _means_any(size) else size for size in value.shape])


def _drop_inner_dimension_names(model: ir.Model) -> None:
    """Exporters reuse names between branches and across a loop's turns, and a runtime would believe them."""
    ports = {*model.graph.inputs, *model.graph.outputs}
    for value in walk.values(model.graph):
        if value not in ports and value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])


def _means_any(size: int | ir.SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value in ("?", "-1", "None", "*")


def _resolve_cast_like(model: ir.Model) -> None:
    """Turn CastLike into Cast, or it would follow its second input into another type when that input is lowered."""
    for node in walk.nodes(model.graph):
        if op(node) == "CastLike" and (dtype := node.outputs[0].dtype):
            node.op_type = "Cast"
            node.resize_inputs(1)
            edit.set_int(node, "to", dtype)
