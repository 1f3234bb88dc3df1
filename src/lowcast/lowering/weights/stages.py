"""Put a model's matrices into stages: those that multiply one tensor are fitted together, in the graph's order."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.matrices import Matrix
from lowcast.graph.ops import op
from lowcast.lowering.weights.streams import can_stream

_SKIP_NORMS = frozenset({"com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"})


@dataclass(frozen=True)
class Stage:
    data: ir.Value
    matrices: list[Matrix]
    residual: ir.Value | None
    """The earlier tensor to which the stage's only result is added, if there is one."""

    @property
    def tensors(self) -> list[ir.Value]:
        return [self.data] if self.residual is None else [self.data, self.residual]


def stages_of(graph: ir.Graph, matrices: Iterable[Matrix]) -> list[Stage]:
    """Return the stages. A matrix with several readers, or inside a branch or a loop, has no place in them."""
    order = {node: place for place, node in enumerate(graph)}
    by_data: dict[ir.Value, list[Matrix]] = {}
    for matrix in matrices:
        if len(matrix.readers) == 1 and matrix.layers and matrix.leader in order:
            data = walk.inputs_of(matrix.leader)[0]
            if data.const_value is None and Layer(matrix.leader).channel_axis == -1:
                by_data.setdefault(data, []).append(matrix)
    stages = [
        Stage(data, readers, _added_to(readers[0].leader, order) if len(readers) == 1 else None)
        for data, readers in by_data.items()
    ]
    return stages if can_stream([value for stage in stages for value in stage.tensors]) else []


def _added_to(layer: ir.Node, order: dict[ir.Node, int]) -> ir.Value | None:
    """Follow the layer's result past its bias and past reshapes, to a sum with a tensor that was computed before it."""
    if layer.attributes.get_float("alpha", 1.0) != 1:
        return None
    result = layer.outputs[0]
    while (reader := walk.sole_reader(result)) is not None and reader in order:
        other = reader.inputs[0] if reader.inputs[0] is not result else walk.operand(reader, 1)
        adds_bias = op(reader) == "Add" and walk.array_of(other) is not None
        if adds_bias or op(reader) in ("Identity", "Reshape"):
            result = reader.outputs[0]
        elif (op(reader) == "Add" or op(reader) in _SKIP_NORMS) and other is not None:
            producer = other.producer()
            return other if producer is not None and order[producer] < order[layer] else None
        else:
            break
    return None
