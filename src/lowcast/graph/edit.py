"""Add nodes and constants to a model, keeping names unique and nodes in order."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.walk import name_of


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        self._next: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 1) + 1
            name = f"{wanted}_{self._next[wanted]}"
        self._taken.add(name)
        return name


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.value_names = Names({name_of(value) for value in walk.values(model.graph)})
        self.node_names = Names({name_of(node) for node in walk.nodes(model.graph)})
        self._places: dict[ir.Value, int] = {}

    def constant(self, contents: Array | ir.TensorProtocol, name: str, graph: ir.Graph | None = None) -> ir.Value:
        tensor = ir.Tensor(np.asarray(contents)) if isinstance(contents, np.ndarray | np.generic) else contents
        value = ir.Value(name=self.value_names.fresh(name))
        set_contents(value, tensor)
        (self.model.graph if graph is None else graph).initializers.add(value)
        return value

    def set_operand(self, node: ir.Node, index: int, array: Array) -> ir.Value:
        """Give the node a constant of its own. Others who read the old one keep it."""
        old = walk.operand(node, index)
        node.resize_inputs(max(index + 1, len(node.inputs)))
        new = self.constant(np.asarray(array), name_of(old) if old else f"{node.name}_input{index}", graph_of(node))
        node.replace_input_with(index, new)
        return new

    def before(self, node: ir.Node) -> "Cursor":
        graph = graph_of(node)
        return Cursor(self, graph, name_of(node), lambda new: graph.insert_before(node, new))

    def after(self, value: ir.Value) -> "Cursor":
        """The first place where `value` is known."""
        graph, producer = graph_of(value), value.producer()
        if producer is not None:
            return Cursor(self, graph, name_of(value), lambda new: graph.insert_after(producer, new))
        insert = (lambda new: graph.insert_before(graph[0], new)) if len(graph) else graph.append
        return Cursor(self, graph, name_of(value), insert)

    def at_end(self, graph: ir.Graph, stem: str) -> "Cursor":
        return Cursor(self, graph, stem, graph.append)

    def follow_with(self, value: ir.Value, suffix: str, build: Callable[["Cursor"], ir.Value]) -> ir.Value:
        """Put nodes between a node's result and all who read it. The new result takes over the name."""
        readers = list(value.uses())
        result = build(self.after(value))
        for node, index in readers:
            node.replace_input_with(index, result)
        self._replace_output(value, result)
        result.name, result.shape = value.name, value.shape
        value.name = self.value_names.fresh(f"{value.name}_{suffix}")
        return result

    def follow_output(self, value: ir.Value, suffix: str, build: Callable[["Cursor"], ir.Value]) -> ir.Value:
        """As `follow_with`, but nodes that read the output go on reading it as it was."""
        readers, result = list(value.uses()), self.follow_with(value, suffix, build)
        for node, index in readers:
            node.replace_input_with(index, value)
        return result

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """A tapped model has thousands of outputs, so their places are looked for only when they have moved."""
        while old.is_graph_output():
            outputs = graph_of(old).outputs
            if (at := self._places.get(old, len(outputs))) >= len(outputs) or outputs[at] is not old:
                self._places = {value: index for index, value in enumerate(outputs)}
            outputs[self._places[old]] = new


class Cursor:
    """A place in a graph. Calling it adds a node there, after those that it added before."""

    def __init__(self, editor: Editor, graph: ir.Graph, stem: str, insert: Callable[[ir.Node], None]) -> None:
        self._editor, self._graph, self._stem, self._insert = editor, graph, stem, insert

    def __call__(
        self, op_type: str, *inputs: ir.Value | Array | np.generic | None, type: ir.DataType | None = None, **attrs: Any
    ) -> ir.Value:
        """The new node's result. Arrays become constants, and `type` defaults to the first input's."""
        operands = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        if type is None and operands and operands[0] is not None:
            type = operands[0].dtype
        name = f"{self._stem}_{op_type}"
        result = ir.val(self._editor.value_names.fresh(name), type)
        # onnx-ir is slow to work out an attribute's type, and nearly all are integers.
        attrs = {key: ir.AttrInt64(key, each) if isinstance(each, int) else each for key, each in attrs.items()}
        node = ir.node(op_type, operands, attrs, outputs=[result], name=self._editor.node_names.fresh(name))
        self._insert(node)
        self._insert = lambda new: self._graph.insert_after(node, new)
        return result

    def constant(self, contents: Array | np.generic) -> ir.Value:
        return self._editor.constant(np.asarray(contents), f"{self._stem}_constant", self._graph)

    def fresh_name(self, suffix: str) -> str:
        """An unused name for a value that is made here."""
        return self._editor.value_names.fresh(f"{self._stem}_{suffix}")

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self("Cast", value, type=dtype, to=int(dtype))


def int64(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


def graph_of(item: ir.Node | ir.Value) -> ir.Graph:
    assert isinstance(item.graph, ir.Graph), f"{item.name} belongs to no graph"
    return item.graph


def set_contents(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value, value.type, value.shape = tensor, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def set_type(value: ir.Value, dtype: ir.DataType) -> None:
    """Change the element type. Clones share type objects, so this builds a new one."""

    def rebuilt(old: ir.TypeProtocol | None) -> ir.TypeProtocol:
        if isinstance(old, ir.SequenceType | ir.OptionalType):
            return type(old)(rebuilt(old.elem_type))
        return ir.TensorType(dtype)

    value.type = rebuilt(value.type)


def set_int(node: ir.Node, name: str, number: int) -> None:
    node.attributes[name] = ir.AttrInt64(name, int(number))


def replace(node: ir.Node, result: ir.Value) -> None:
    """Remove a node with one output; `result`, new and in the same graph, takes that output's place and name."""
    old = node.outputs[0]
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    result.name, result.shape = old.name, old.shape
    graph_of(node).remove(node, safe=True)


def bypass(node: ir.Node) -> None:
    """Drop a node that changes nothing. A graph's output must keep its name, so there it becomes an Identity."""
    source, result = node.inputs[0], node.outputs[0]
    assert source is not None
    if result.is_graph_output():
        node.op_type = "Identity"
        node.attributes.clear()
    else:
        result.replace_all_uses_with(source)
        graph_of(node).remove(node, safe=True)


def prune(graph: ir.Graph) -> None:
    """Remove the nodes and constants that no output depends on."""
    for node in reversed(list(graph)):
        bodies = walk.subgraphs(node)
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in bodies:
                prune(body)
            continue
        for inner in (inner for body in bodies for inner in walk.nodes(body)):
            inner.resize_inputs(0)
        graph.remove(node, safe=True)
    _drop_own_unused_constants(graph)


def drop_unused_constants(graph: ir.Graph) -> None:
    for scope in walk.graphs(graph):
        _drop_own_unused_constants(scope)


def _drop_own_unused_constants(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]
