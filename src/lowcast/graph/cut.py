"""Cut part of a model out as a model of its own.

`ancestors` finds the nodes behind some results, `needs` finds what those nodes read from elsewhere, and `cut` copies
them into a new model whose inputs are those values.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.ops import RANDOM, SHAPE_ONLY, op
from lowcast.graph.walk import name_of


def ancestors(results: Iterable[ir.Value], known: Collection[ir.Value] = ()) -> list[ir.Node]:
    """Return the nodes that compute `results` from the `known` values, the nearest first."""
    found = dict.fromkeys(node for value in results if (node := value.producer()) is not None)
    queue = list(found)
    for node in queue:  # breadth first: the queue grows while it is read
        for value in walk.outer_reads(node):
            producer = value.producer()
            if producer is not None and producer not in found and value not in known:
                found[producer] = None
                queue.append(producer)
    return queue


def needs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """Return the values that the nodes read and none of them writes, in the order of first use."""
    written = {value for node in nodes for value in node.outputs}
    return list(dict.fromkeys(value for node in nodes for value in walk.outer_reads(node) if value not in written))


def fixed_values(graph: ir.Graph, *, given_shapes: bool) -> set[ir.Value]:
    """Return the values that are the same on every run.

    With `given_shapes`, the inputs' shapes are taken to stay the same too, so what follows from them alone is fixed.
    """
    fixed = set(graph.initializers.values())
    for node in graph:
        reads_only_shapes = given_shapes and op(node) in SHAPE_ONLY
        if reads_only_shapes or (op(node) not in RANDOM and fixed.issuperset(walk.outer_reads(node))):
            fixed.update(node.outputs)
    return fixed


def cut(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    shapes: Mapping[str, Sequence[int | str | None]],
    frozen: Mapping[str, Array] | None = None,
) -> ir.Model:
    """Copy the nodes, which must be in topological order, into a new model that shares their weights.

    Each other value that they need becomes an input, or a constant if `frozen` has contents for it. Inputs and outputs
    take their shapes from `shapes`, where it names them.
    """
    frozen = frozen or {}
    needed = needs(nodes)
    inputs = [value for value in needed if not value.is_initializer()]
    weights = [value for value in needed if value.is_initializer()]
    domains = {"", *(each.domain for node in nodes for each in (node, *_inner(node)))}
    imports = {domain: version for domain, version in model.opset_imports.items() if domain in domains}
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=weights, opset_imports=imports, name="cut")
    graph = view.clone()
    for value in list(graph.inputs):
        if value.name in frozen:
            graph.inputs.remove(value)
            edit.set_contents(value, ir.Tensor(np.asarray(frozen[name_of(value)])))
            graph.initializers.add(value)
    for value in (*graph.inputs, *graph.outputs):
        if value.name in shapes:
            value.shape = ir.Shape(shapes[name_of(value)])
    return ir.Model(graph, ir_version=model.ir_version, producer_name="lowcast")


def _inner(node: ir.Node) -> list[ir.Node]:
    return [each for body in walk.subgraphs(node) for each in walk.nodes(body)]
