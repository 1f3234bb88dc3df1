"""Visit a model's graphs, nodes and values, and follow data through them, into subgraphs too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx
import onnx_ir as ir

from lowcast.formats.arrays import Array

_WITH_BODIES = frozenset(
    schema.name
    for schema in onnx.defs.get_all_schemas()
    if any(attribute.type == onnx.defs.OpSchema.AttrType.GRAPH for attribute in schema.attributes.values())
)


def name_of(item: ir.Node | ir.Value) -> str:
    """Loading gives every node and every value in use a unique name."""
    return item.name or ""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    if node.op_type not in _WITH_BODIES and not node.domain:  # the quick answer for nearly every node
        return found
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS:
            found.extend(attribute.value)
    return found


def nodes(graph: ir.Graph) -> list[ir.Node]:
    """Every node in the order of finishing: a subgraph's nodes come before the node that holds them."""
    found = []
    for node in graph:
        for body in subgraphs(node):
            found += nodes(body)
        found.append(node)
    return found


def graphs(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and all within it, outer before inner."""
    return [graph, *(inner for node in graph for body in subgraphs(node) for inner in graphs(body))]


def constants(graph: ir.Graph) -> list[ir.Value]:
    return [value for scope in graphs(graph) for value in scope.initializers.values()]


def values(graph: ir.Graph) -> Iterator[ir.Value]:
    for scope in graphs(graph):
        yield from scope.inputs
        yield from scope.initializers.values()
        for node in scope:
            yield from outputs_of(node)


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that are given."""
    return [value for value in node.inputs if value is not None]


def outputs_of(node: ir.Node) -> list[ir.Value]:
    """The outputs that are asked for."""
    return [value for value in node.outputs if value.name]


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def input_at(node: ir.Node, index: int) -> ir.Value:
    """An input that is known to be given. Optional inputs before it may be absent."""
    value = node.inputs[index]
    assert value is not None
    return value


def array_of(value: ir.Value | None) -> Array | None:
    """The contents of a constant; None for any other value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs and, for control flow, what its subgraphs hand back."""
    return [*inputs_of(node), *(value for body in subgraphs(node) for value in body.outputs)]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value's contents, once, if it is no output."""
    readers = [use.node for use in value.uses() if use.node.op_type not in ("Shape", "Size")]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def outer_reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs and what its subgraphs capture from outside, each once."""
    inner = {value for body in subgraphs(node) for value in values(body)}
    read = (
        value for each in (node, *(n for body in subgraphs(node) for n in nodes(body))) for value in inputs_of(each)
    )
    return [value for value in dict.fromkeys(read) if value not in inner]


def writes(node: ir.Node) -> list[ir.Value]:
    """Its outputs and, for control flow, what it hands to its subgraphs."""
    return [*outputs_of(node), *(value for body in subgraphs(node) for value in body.inputs)]


class Nesting:
    """Which nodes' subgraphs each node or value lies within."""

    def __init__(self, graph: ir.Graph) -> None:
        self._owners = {body: node for node in nodes(graph) for body in subgraphs(node)}

    def around(self, item: ir.Node | ir.Value) -> list[ir.Node]:
        """The nodes that enclose it, innermost first."""
        owner = self._owners.get(item.graph) if isinstance(item.graph, ir.Graph) else None
        return [] if owner is None else [owner, *self.around(owner)]

    def in_loop(self, item: ir.Node | ir.Value) -> bool:
        return any(node.op_type != "If" for node in self.around(item))


class Flow:
    """Who writes and who reads each value, as the graph stands now."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.nodes = nodes(graph)
        self.writer = {value: node for node in self.nodes for value in writes(node)}
        self.readers: defaultdict[ir.Value, list[ir.Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(reads(node)):
                self.readers[value].append(node)

    def upstream(self, start: Iterable[ir.Value], through: Callable[[ir.Node], bool]) -> list[ir.Node]:
        """The nodes that feed `start`. One that fails `through` is included, but not looked behind."""
        return _reach(start, lambda value: [self.writer[value]] if value in self.writer else [], reads, through)

    def downstream(self, start: Iterable[ir.Value], through: Callable[[ir.Node], bool]) -> list[ir.Node]:
        """The nodes that `start` feeds. One that fails `through` is included, but not looked past."""
        return _reach(start, self.readers.__getitem__, writes, through)


def _reach(
    start: Iterable[ir.Value],
    nodes_at: Callable[[ir.Value], list[ir.Node]],
    values_at: Callable[[ir.Node], list[ir.Value]],
    through: Callable[[ir.Node], bool],
) -> list[ir.Node]:
    seen: dict[ir.Node, None] = {}
    pending = list(start)
    while pending:
        for node in nodes_at(pending.pop()):
            if node not in seen:
                seen[node] = None
                if through(node):
                    pending += values_at(node)
    return list(seen)
