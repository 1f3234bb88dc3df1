"""Which tensors a target wants quantised, given the precision of each node."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import BILINEAR, CONTROL_FLOW, QUANTISERS, SHAPE_ONLY, op
from lowcast.graph.qdq import data_inputs, data_values, is_dequantiser, is_quantiser, passes_values
from lowcast.graph.schemas import is_float32
from lowcast.targets.scheme import Scheme

_INTEGER_KERNELS = frozenset({"Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool"})


def candidates(graph: ir.Graph, precision: str, scheme: Scheme) -> list[ir.Node]:
    """The nodes that have a precision of their own. Nodes that only move data follow their neighbours."""
    nodes = walk.nodes(graph)
    if precision == "int4":
        return [node for node in nodes if is_table(node) or Layer.of(node)]
    if scheme.placement != "everything":
        return [node for node in nodes if is_table(node) or (op(node) in BILINEAR and is_float32(node.inputs[0]))]
    sizes = size_arithmetic(graph)
    return [
        node for node in nodes if is_table(node) or (computes(node) and not passes_values(node) and node not in sizes)
    ]


def computes(node: ir.Node) -> bool:
    touches = any(map(is_float32, (*node.inputs, *node.outputs)))
    return touches and node.op_type not in QUANTISERS | SHAPE_ONLY | CONTROL_FLOW


def size_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """Nodes whose floats come from shapes and go back to shapes. A compiler folds them away."""
    fixed, found = fixed_values(graph, given_shapes=True), set[ir.Node]()
    for node in reversed(graph):
        floats = [value for value in node.outputs if is_float32(value)]
        readers = (use for value in floats for use in value.uses() if use.idx in data_inputs(use.node))
        if fixed.issuperset(node.outputs) and not any(value.is_graph_output() for value in floats):
            found.update([node] if all(use.node in found or op(use.node) in SHAPE_ONLY for use in readers) else [])
    return found


def clamp_after(value: ir.Value) -> ir.Value | None:
    """The result of a Relu or Clip that alone reads the value. Hardware does it as part of the rounding."""
    reader = walk.sole_reader(value)
    return reader.outputs[0] if reader and op(reader) in ("Relu", "Clip") and reader.inputs[0] is value else None


@dataclass
class Placement:
    results: dict[ir.Value, str] = field(default_factory=dict)
    """Tensors that are quantised where they are made, for all their readers."""
    operands: dict[tuple[ir.Node, int], str] = field(default_factory=dict)
    """Inputs that a node reads in this precision, whatever others do."""
    shared: dict[ir.Value, list[ir.Value]] = field(default_factory=dict)
    """The tensors that have one grid with this one, itself included."""
    clamped: set[ir.Value] = field(default_factory=set)
    """Those whose own range does not count."""

    def group(self, value: ir.Value) -> list[ir.Value]:
        return self.shared.get(value, [value])

    def share(self, first: ir.Value, second: ir.Value) -> None:
        larger, smaller = sorted((self.group(first), self.group(second)), key=len, reverse=True)
        if larger is not smaller:
            larger += smaller
            self.shared |= dict.fromkeys((larger[0], *smaller), larger)


def place(graph: ir.Graph, precisions: Mapping[ir.Node, str], scheme: Scheme, default: str) -> Placement:
    """`precisions` holds the candidates that are not left in float."""
    placement = Placement()
    if default == "int4":
        return placement
    for node, precision in precisions.items():
        if op(node) in BILINEAR:
            placement.operands |= {(node, index): precision for index in ((0,) if Layer.of(node) else (0, 1))}
    if scheme.placement == "kernels":
        _for_kernels(placement, graph, precisions)
    elif scheme.placement == "everything":
        _for_everything(placement, graph, precisions, default)
    return placement


def _for_kernels(placement: Placement, graph: ir.Graph, precisions: Mapping[ir.Node, str]) -> None:
    on_grid = placement.results
    for node in walk.nodes(graph):
        inputs, result = [value for value in node.inputs if value and is_float32(value)], node.outputs[0]
        if op(node) == "Conv" and node in precisions:
            on_grid[clamp_after(result) or result] = precisions[node]
        elif op(node) in _INTEGER_KERNELS and inputs and all(value in on_grid for value in inputs):
            on_grid[clamp_after(result) or result] = on_grid[inputs[0]]
            if op(node) == "MaxPool" and clamp_after(result) is None:
                placement.share(inputs[0], result)


def _for_everything(placement: Placement, graph: ir.Graph, precisions: Mapping[ir.Node, str], default: str) -> None:
    sizes = size_arithmetic(graph)
    movers = [node for node in walk.nodes(graph) if passes_values(node) and not is_table(node) and node not in sizes]
    for node in movers:
        values = [*data_values(node), *filter(is_float32, node.outputs)]
        for value in values:
            if value.const_value is None:
                placement.share(node.outputs[0], value)
    # An integer node needs all that it reads and writes as integers, and wide ones if it is wide.
    wanted: dict[ir.Value, str] = {}
    for node, precision in precisions.items():
        fed = [] if is_table(node) else data_values(node)
        for value in (*fed[: 2 if op(node) in BILINEAR else None], *filter(is_float32, node.outputs)):
            if value.const_value is None:
                leader = placement.group(value)[0]
                wanted[leader] = precision if precision != default else wanted.get(leader, default)
        if op(node) not in BILINEAR and not is_table(node):
            constants = (index for index in data_inputs(node) if walk.array_of(node.inputs[index]) is not None)
            placement.operands |= {(node, index): precision for index in constants}
    for node in movers:  # and so does one between the model's own quantisers
        if any(map(is_quantised_already, placement.group(node.outputs[0]))):
            wanted.setdefault(placement.group(node.outputs[0])[0], default)
    for leader, precision in wanted.items():
        placement.results |= dict.fromkeys(placement.group(leader), precision)
    for node in precisions:
        result = node.outputs[0]
        after = clamp_after(result) if result in placement.results and result not in placement.shared else None
        if after in placement.results and op(after.producer() or node) == "Relu":
            placement.clamped.add(result)
            placement.share(after, result)
            placement.results[result] = placement.results[after]
    for node in movers:
        if node.outputs[0] in placement.results:
            placement.operands |= {(node, index): placement.results[node.outputs[0]] for index in data_inputs(node)}


def came_quantised(node: ir.Node) -> bool:
    """Whether the model came with this matrix op quantised. Its scales are kept, so it cannot be widened."""
    return op(node) in BILINEAR and all(map(is_quantised_already, walk.inputs_of(node)[:2]))


def is_quantised_already(value: ir.Value) -> bool:
    readers = [use.node for use in value.uses() if op(use.node) not in SHAPE_ONLY]
    return is_dequantiser(value.producer()) or (bool(readers) and all(map(is_quantiser, readers)))
