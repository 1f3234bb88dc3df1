"""The weight matrices of a model, each with all the nodes that read it.

MatMul, Gemm and an embedding lookup hold a matrix in different layouts. Here it is always [inputs, outputs], and a
table counts as the head that could be tied to it: each of its rows is one output.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import op
from lowcast.graph.sharing import Reader, shared_weights


@dataclass(frozen=True)
class Matrix:
    readers: tuple[ir.Node, ...]
    """Layers come before tables."""

    @property
    def leader(self) -> ir.Node:
        """The reader under whose name a plan keeps the rounded weights."""
        return self.readers[0]

    @property
    def name(self) -> str:
        return walk.name_of(self.leader)

    @property
    def layers(self) -> list[ir.Node]:
        return [node for node in self.readers if op(node) != "Gather"]

    @property
    def has_table(self) -> bool:
        return op(self.readers[-1]) == "Gather"

    @property
    def array(self) -> Array:
        stored = walk.array_of(self.leader.inputs[_weight_index(self.leader)])
        assert stored is not None
        return self.turned(stored)

    def turned(self, array: Array) -> Array:
        """Turn an array from the layout in which the leader holds its weight into the matrix's, or back."""
        return array.T if _input_axis(self.leader) else array

    def as_read(self, array: Array) -> Tensors:
        """Lay out other contents for the matrix as each reader holds them, by the name of its constant."""
        return {
            walk.name_of(walk.inputs_of(node)[_weight_index(node)]): np.ascontiguousarray(
                array.T if _input_axis(node) else array
            )
            for node in self.readers
        }


def matrices_of(graph: ir.Graph, nodes: Collection[ir.Node]) -> list[Matrix]:
    """Return the matrices that the given nodes read, in the order of those nodes.

    A weight is left out if any other node reads it too, or if its readers sum over different axes of it.
    """
    able = dict.fromkeys(filter(_reads_matrix, nodes))
    fellows = {node: [node] for node in able}
    for weight in shared_weights(graph):
        readers = [each for each in weight.readers if each.node in able and each.index == _weight_index(each.node)]
        axes = set(map(_summed_axis, readers))
        is_one_matrix = len(readers) == len(weight.readers) and len(axes) == 1 and None not in axes
        together = sorted((each.node for each in readers), key=lambda node: (op(node) == "Gather", walk.name_of(node)))
        for reader in readers:
            fellows[reader.node] = together if is_one_matrix else []
    return [Matrix(tuple(fellows[node])) for node in able if fellows[node][:1] == [node]]


def _reads_matrix(node: ir.Node) -> bool:
    return is_table(node) or (op(node) in ("MatMul", "Gemm") and Layer.of(node) is not None)


def _weight_index(node: ir.Node) -> int:
    return 0 if op(node) == "Gather" else 1


def _input_axis(node: ir.Node) -> int:
    return 1 if op(node) == "Gather" else 1 - Layer(node).output_axis


def _summed_axis(reader: Reader) -> int | None:
    """The axis of a shared weight's first copy that holds the reader's inputs."""
    return reader.view.inverse().axis_for(_input_axis(reader.node))
