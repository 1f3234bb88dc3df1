"""A model as Pulsar2's `layer_configs` see it: after fusing.

A spelled-out activation or norm is one layer of the type that it computes, and a matrix product with weights is a
FullyConnected, together with the Add of its bias. Every other node is a layer by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.formats.precisions import INT8
from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.ops import op
from lowcast.graph.patterns import find_patterns
from lowcast.graph.qdq import data_values, inherited_grids, passes_values
from lowcast.graph.walk import name_of
from lowcast.passes.batchnorm import can_fold, splitting_folds
from lowcast.passes.fold_views import fold_views, foldable_views
from lowcast.passes.placement import came_quantised, quantisable_nodes
from lowcast.passes.tidy import tidy
from lowcast.passes.widen import widened
from lowcast.targets import Target

FULLY_CONNECTED = "FullyConnected"
OTHER_NAMES = {"Gemm": FULLY_CONNECTED, "Swish": "Silu"}
"""Pulsar2's own names for ONNX's op types. Either name selects the layer."""

_FOLDED = "it is folded away before quantising"
_MOVES = "it only moves or picks values, and takes the type of its neighbours"
_NO_FLOATS = "it does not compute on float activations"


@dataclass(frozen=True)
class FusedLayer:
    op_type: str
    nodes: tuple[str, ...]
    """The names of the model's nodes that make it up, in graph order."""
    why_no_type: str = ""
    """Why it cannot be given a type, or nothing if it can."""
    stored_bits: int | None = None
    """The width of its input, if the model's own Q/DQ nodes settle that."""
    came_quantised: bool = False
    """Whether it is a matrix op with the model's own scales on both operands."""
    readers: frozenset[str] = frozenset()
    """The nodes that read its result, directly or through nodes that only move it."""

    def has_type(self, op_type: str) -> bool:
        return op_type in (self.op_type, OTHER_NAMES.get(self.op_type))


def fused_layers(source: ir.Model, target: Target, *, folds_batch_norms: bool) -> list[FusedLayer]:
    """Return the layers of a float or Q/DQ model. Each of its nodes is in exactly one."""
    model = widened(source)
    tidy(model)
    fold_views(model, set(foldable_views(model, casts=True)))
    flow = walk.Flow(model.graph)
    nodes = flow.nodes
    able = set(quantisable_nodes(model.graph, INT8.start, target.quantisation))
    folds = {name_of(node) for node in nodes if folds_batch_norms and can_fold(node)}
    folds -= splitting_folds(model.graph)
    grids = inherited_grids(model.graph)

    def layer_of(op_type: str, parts: Sequence[ir.Node]) -> FusedLayer:
        first, names = parts[0], tuple(map(name_of, parts))
        if first.name in folds:
            return FusedLayer(op_type, names, _FOLDED)
        if able.isdisjoint(parts):
            return FusedLayer(op_type, names, _MOVES if passes_values(first) else _NO_FLOATS)
        own = [grids[value] for value in data_values(first) if value in grids]
        bits = 8 * own[0].dtype.itemsize if own else None
        readers = frozenset(map(name_of, flow.downstream(parts[-1].outputs, passes_values)))
        return FusedLayer(op_type, names, stored_bits=bits, came_quantised=came_quantised(first), readers=readers)

    by_node: dict[str, FusedLayer] = {}
    for pattern in find_patterns(model.graph):
        if pattern.op_type in target.fuse:
            by_node |= dict.fromkeys(map(name_of, pattern.nodes), layer_of(pattern.op_type, pattern.nodes))
    for parts in _fully_connected(model.graph):
        alone = [node for node in parts if node.name not in by_node]
        by_node |= dict.fromkeys(map(name_of, alone), layer_of(FULLY_CONNECTED, alone))
    for node in nodes:
        if node.name not in by_node:
            by_node[name_of(node)] = layer_of(node.op_type, [node])
    layers = (
        by_node.get(name_of(node)) or FusedLayer(node.op_type, (name_of(node),), _FOLDED)
        for node in walk.nodes(source.graph)
    )
    return list(dict.fromkeys(layers))


def _fully_connected(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """Yield each MatMul by a matrix of weights, float or dequantised, with the Add of its bias if it has one."""
    fixed = fixed_values(graph, given_shapes=False)
    for node in walk.nodes(graph):
        if op(node) != "MatMul":
            continue
        weights = walk.inputs_of(node)[1]
        if weights not in fixed or len(weights.shape or ()) != 2:
            continue
        adder = walk.sole_reader(node.outputs[0])
        if (
            adder is not None
            and op(adder) == "Add"
            and any(each in fixed and _is_row(each) for each in walk.inputs_of(adder))
        ):
            yield [node, adder]
        else:
            yield [node]


def _is_row(value: ir.Value) -> bool:
    """Whether it varies along its last axis alone, as a bias does and a table of positions does not."""
    return value.shape is not None and all(size == 1 for size in value.shape[:-1])
