"""Find the weights that several nodes read: one constant with many readers, or constants that copy each other.

A prepared model gives each reader a plain constant in the layout that it needs, so that passes need not look through
Transposes. `shared_weights` then tells, by contents, which of those constants are one weight, and
`passes/store_once.py` keeps one of them in the finished model.
"""

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.views import View, view_between

SMALLEST_WEIGHT = 256  # elements; a copy of fewer takes hardly more room than a node
_MARK = "lowcast.shares_weight"


@dataclass(frozen=True)
class Copy:
    """One constant that holds a weight."""

    value: ir.Value
    view: View
    """How its contents follow from those of the weight's first copy."""


@dataclass(frozen=True)
class Reader:
    """One input of a node that reads a weight."""

    node: ir.Node
    index: int
    view: View
    """How what it reads follows from the weight's first copy."""


@dataclass(frozen=True)
class SharedWeight:
    copies: tuple[Copy, ...]

    @property
    def readers(self) -> list[Reader]:
        return [Reader(node, index, copy.view) for copy in self.copies for node, index in copy.value.uses()]


def shared_weights(graph: ir.Graph) -> list[SharedWeight]:
    """Return each weight that is read more than once, in the graph or in its subgraphs."""
    # No transposition or reshape moves the first or the last element, so only constants that agree there are compared.
    alike: defaultdict[tuple[object, ...], list[list[Copy]]] = defaultdict(list)
    for value in walk.constants(graph):
        tensor = value.const_value
        if tensor is None or tensor.size < SMALLEST_WEIGHT or tensor.dtype == ir.DataType.STRING:
            continue
        if value.uses() and not value.is_graph_output():
            array = tensor.numpy()
            _file_under(alike[tensor.dtype, array.size, array.flat[[0, -1]].tobytes()], value)
    weights = (SharedWeight(tuple(copies)) for candidates in alike.values() for copies in candidates)
    return [weight for weight in weights if len(weight.readers) > 1]


def mark_readers(graph: ir.Graph) -> None:
    """Note on each node which of its inputs are shared weights, for code that sees one node at a time."""
    for weight in shared_weights(graph):
        for reader in weight.readers:
            reader.node.metadata_props[f"{_MARK}.{reader.index}"] = "true"


def unmark_readers(graph: ir.Graph) -> None:
    for node in walk.nodes(graph):
        for key in [key for key in node.metadata_props if key.startswith(_MARK)]:
            del node.metadata_props[key]


def is_shared(node: ir.Node, index: int) -> bool:
    """Whether another node reads the constant at this input, or a copy of it that `mark_readers` found."""
    value = walk.operand(node, index)
    return value is not None and (len(value.uses()) > 1 or f"{_MARK}.{index}" in node.metadata_props)


def is_view_of_constant(value: ir.Value | None) -> bool:
    """Whether the value is a constant, or one that is only transposed and reshaped. A runtime folds those nodes."""
    while value is not None and (node := value.producer()) is not None and op(node) in ("Reshape", "Transpose"):
        value = node.inputs[0]
    return walk.array_of(value) is not None


def _file_under(candidates: list[list[Copy]], value: ir.Value) -> None:
    """Add the constant to the copies of the weight that it holds, or else as a new weight."""
    array = walk.array_of(value)
    assert array is not None
    for copies in candidates:
        first = walk.array_of(copies[0].value)
        assert first is not None
        if (view := view_between(first, array)) is not None:
            copies.append(Copy(value, view))
            return
    candidates.append([Copy(value, View.reshaping(array.shape, array.shape))])
