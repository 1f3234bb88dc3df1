"""Decide which tensors get Q/DQ nodes, from each node's precision and the target's placement.

Every target quantises the operands of matrix ops. One with integer kernels also wants a convolution's result on a
grid, and one without floats wants every tensor on one.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from lowcast.formats.format import Format
from lowcast.formats.precisions import Precision
from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import BILINEAR, CONTROL_FLOW, QUANTISERS, SHAPE_ONLY, op
from lowcast.graph.qdq import data_inputs, data_values, is_dequantiser, is_quantiser, passes_values
from lowcast.graph.schemas import is_float32
from lowcast.graph.weights_only import weight_inputs
from lowcast.passes.dynamic import can_be_dynamic
from lowcast.targets.scheme import Scheme

_INTEGER_KERNELS = frozenset({"Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool"})


@dataclass
class Placement:
    results: dict[ir.Value, Format] = field(default_factory=dict)
    """The tensors that are quantised where they are made, for all their readers."""
    operands: dict[tuple[ir.Node, int], Format] = field(default_factory=dict)
    """The inputs that a node reads in this format, whatever other readers do."""
    shared: dict[ir.Value, list[ir.Value]] = field(default_factory=dict)
    """For each tensor that shares its grid, all the tensors on that grid."""
    clamped: set[ir.Value] = field(default_factory=set)
    """The tensors that take the grid of the Relu after them, so that their own range does not count."""

    def group(self, value: ir.Value) -> list[ir.Value]:
        """The tensors that have one grid with this one, itself included. The first stands for the group."""
        return self.shared.get(value, [value])

    def share(self, first: ir.Value, second: ir.Value) -> None:
        larger, smaller = sorted((self.group(first), self.group(second)), key=len, reverse=True)
        if larger is not smaller:
            larger += smaller
            self.shared |= dict.fromkeys((larger[0], *smaller), larger)


def quantisable_nodes(graph: ir.Graph, precision: Precision, scheme: Scheme) -> list[ir.Node]:
    """The nodes that can take a quantised precision. A node that only moves data follows its neighbours instead."""
    nodes = walk.nodes(graph)
    if not precision.activations.is_quantised:
        return [node for node in nodes if is_table(node) or Layer.of(node) or weight_inputs(node)]
    if precision.activations.dynamic:
        return [node for node in nodes if is_table(node) or can_be_dynamic(node) or weight_inputs(node)]
    if scheme.has_floats:
        matrix_ops = {node for node in nodes if op(node) in BILINEAR and is_float32(node.inputs[0])}
        return [node for node in nodes if node in matrix_ops or is_table(node) or weight_inputs(node)]
    sizes = size_arithmetic(graph)
    return [node for node in nodes if is_table(node) or (_computes(node) and node not in sizes)]


def place(
    graph: ir.Graph,
    precisions: Mapping[ir.Node, Precision],
    scheme: Scheme,
    default: Precision,
    results: Mapping[ir.Value, Format],
) -> Placement:
    """Place grids for the quantised nodes. `default` serves nodes that move data between the model's own Q/DQ nodes.

    `results` holds the tensors that their node writes in another format than it reads.
    """
    placement = Placement()
    formats = {node: each.activations for node, each in precisions.items() if each.activations.is_static}
    if not formats and not default.activations.is_static:
        return placement
    for node, activations in formats.items():
        if op(node) in BILINEAR:
            placement.operands[node, 0] = activations
            if Layer.of(node) is None:
                placement.operands[node, 1] = scheme.second_operand(activations)
    if scheme.placement == "kernels":
        _place_for_kernels(placement, graph, formats)
    elif scheme.placement == "everything":
        _place_everywhere(placement, graph, formats, default.activations, scheme, results)
    return placement


def size_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose floats come from shapes and go back to shapes. A compiler folds them away."""
    fixed = fixed_values(graph, given_shapes=True)
    found: set[ir.Node] = set()
    for node in reversed(graph):
        floats = [value for value in node.outputs if is_float32(value)]
        if not fixed.issuperset(node.outputs) or any(value.is_graph_output() for value in floats):
            continue
        readers = (use.node for value in floats for use in value.uses() if use.idx in data_inputs(use.node))
        if all(reader in found or op(reader) in SHAPE_ONLY for reader in readers):
            found.add(node)
    return found


def clamp_after(value: ir.Value) -> ir.Value | None:
    """The result of a Relu or Clip that alone reads the value. Hardware does that op as part of the rounding."""
    reader = walk.sole_reader(value)
    return reader.outputs[0] if reader and op(reader) in ("Relu", "Clip") and reader.inputs[0] is value else None


def came_quantised(node: ir.Node) -> bool:
    """Whether the model came with this matrix op quantised. Its scales are kept, so it cannot be widened."""
    return op(node) in BILINEAR and all(map(is_quantised_already, walk.inputs_of(node)[:2]))


def is_quantised_already(value: ir.Value) -> bool:
    readers = [use.node for use in value.uses() if op(use.node) not in SHAPE_ONLY]
    return is_dequantiser(value.producer()) or (bool(readers) and all(map(is_quantiser, readers)))


def _computes(node: ir.Node) -> bool:
    touches_floats = any(map(is_float32, (*node.inputs, *node.outputs)))
    return touches_floats and node.op_type not in QUANTISERS | SHAPE_ONLY | CONTROL_FLOW and not passes_values(node)


def _place_for_kernels(placement: Placement, graph: ir.Graph, formats: Mapping[ir.Node, Format]) -> None:
    """Put a grid on each quantised Conv's result, and on what an integer kernel can compute from such results."""
    on_grid = placement.results
    for node in walk.nodes(graph):
        inputs = [value for value in walk.inputs_of(node) if is_float32(value)]
        result = node.outputs[0]
        if op(node) == "Conv" and node in formats:
            on_grid[clamp_after(result) or result] = formats[node]
        elif op(node) in _INTEGER_KERNELS and inputs and all(value in on_grid for value in inputs):
            on_grid[clamp_after(result) or result] = on_grid[inputs[0]]
            if op(node) == "MaxPool" and clamp_after(result) is None:
                placement.share(inputs[0], result)


def _place_everywhere(
    placement: Placement,
    graph: ir.Graph,
    formats: Mapping[ir.Node, Format],
    default: Format,
    scheme: Scheme,
    results: Mapping[ir.Value, Format],
) -> None:
    """Put a grid on all that a quantised node reads and writes, with one grid across nodes that only move data."""
    sizes = size_arithmetic(graph)
    movers = [node for node in walk.nodes(graph) if passes_values(node) and not is_table(node) and node not in sizes]
    for node in movers:
        for value in (*data_values(node), *filter(is_float32, node.outputs)):
            if value.const_value is None:
                placement.share(node.outputs[0], value)

    widest: dict[ir.Value, Format] = {}  # by the first tensor of each group
    for node, activations in formats.items():
        for value in _activations_of(node):
            first = placement.group(value)[0]
            wanted = results.get(value, activations) if value.producer() is node else activations
            if wanted.is_quantised and (first not in widest or wanted.bits > widest[first].bits):
                widest[first] = wanted
        if op(node) not in BILINEAR and not is_table(node):
            placement.operands |= {(node, index): activations for index in _converted_inputs(node, scheme, results)}
        elif is_table(node) and scheme.table_scales == "tensor":
            placement.operands[node, 0] = activations
    for node in movers:
        group = placement.group(node.outputs[0])
        if default.is_quantised and any(map(is_quantised_already, group)):
            widest.setdefault(group[0], default)
    for first, activations in widest.items():
        placement.results |= dict.fromkeys(placement.group(first), activations)

    for node in formats:
        _share_with_relu(placement, node.outputs[0])
    if scheme.same_width:
        _follow_writers(placement, formats, results)
    for value, wanted in results.items():
        if not wanted.is_quantised:
            _round_for_each_reader(placement, value, formats)
    for node in movers:
        if node.outputs[0] in placement.results:
            placement.operands |= {(node, index): placement.results[node.outputs[0]] for index in data_inputs(node)}


def _converted_inputs(node: ir.Node, scheme: Scheme, results: Collection[ir.Value]) -> list[int]:
    """The inputs that a light op reads in its own format. It takes the others as they come."""
    indices = list(data_inputs(node))
    if scheme.same_width:
        return indices
    if scheme.converts_inputs:
        return [index for index in indices if node.inputs[index] not in results]
    return [index for index in indices if walk.array_of(node.inputs[index]) is not None]


def _round_for_each_reader(placement: Placement, value: ir.Value, formats: Mapping[ir.Node, Format]) -> None:
    """Leave a result in float, for its float readers. The quantised ones round it for themselves."""
    placement.results.pop(value, None)
    for node, index in value.uses():
        if node in formats and index in data_inputs(node):
            placement.operands.setdefault((node, index), formats[node])


def _follow_writers(
    placement: Placement, formats: Mapping[ir.Node, Format], results: Mapping[ir.Value, Format]
) -> None:
    """Give each result the format of its own node, and what is moved from it the widest among its sources.

    A reader that has another format then gets a second Q/DQ pair, which converts.
    """
    written = {value: each for node, each in formats.items() for value in node.outputs if value in placement.results}
    written |= {value: each for value, each in results.items() if each.is_quantised}
    for value, activations in sorted(written.items(), key=lambda item: item[1].bits):
        placement.results |= dict.fromkeys(placement.group(value), activations)
    placement.results |= written


def _activations_of(node: ir.Node) -> list[ir.Value]:
    """The computed float tensors that a node reads and writes. Tables and biases count as weights."""
    inputs = [] if is_table(node) else data_values(node)
    if op(node) in BILINEAR:
        inputs = inputs[:2]
    return [value for value in (*inputs, *filter(is_float32, node.outputs)) if value.const_value is None]


def _share_with_relu(placement: Placement, result: ir.Value) -> None:
    """Give a result the grid of a Relu that alone reads it, since levels below zero would be wasted."""
    if result not in placement.results or result in placement.shared:
        return
    reader = walk.sole_reader(result)
    if reader is not None and op(reader) == "Relu" and reader.outputs[0] in placement.results:
        placement.clamped.add(result)
        placement.share(reader.outputs[0], result)
        placement.results[result] = placement.results[reader.outputs[0]]
