"""How much of a quantised model is really quantised."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import BILINEAR, CONTROL_FLOW, QUANTISERS, SHAPE_ONLY, only_moves, op
from lowcast.graph.qdq import data_values, dequantiser_behind, is_dequantiser, is_quantiser
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.passes.placement import clamp_after, is_quantised_already, size_arithmetic


@dataclass(frozen=True)
class Snapshot:
    ops: Mapping[str, int]
    """Nodes that touch floats: quantised, weights only, moving data, or float."""
    tensors: Mapping[str, int]
    """Weights and activations, by the type that they are stored in."""
    in_float: Mapping[str, tuple[str, ...]]
    """The nodes that compute in floating point, by op type."""


def state_of(node: ir.Node) -> str:
    if only_moves(node):
        return "moving data"
    fed = data_values(node)
    if op(node) in BILINEAR:
        stored = [dequantiser_behind(value) is not None for value in node.inputs[:2]]
        return "quantised" if all(stored) else "weights only" if any(stored) else "float"
    before = fed[0].producer() if fed else None
    fused = before is not None and clamp_after(fed[0]) is node.outputs[0] and state_of(before) == "quantised"
    results = [clamp_after(value) or value for value in node.outputs if is_float32(value)]
    reads_integers = fused or all(dequantiser_behind(value) is not None for value in fed)
    other_floats = not fed and not results
    return "quantised" if reads_integers and all(map(is_quantised_already, results)) and not other_floats else "float"


def float_nodes(model: ir.Model) -> list[ir.Node]:
    """Those that read or write floats, apart from arithmetic on sizes."""
    sizes = size_arithmetic(model.graph)
    return [
        node
        for node in walk.nodes(model.graph)
        if node not in sizes and node.op_type not in QUANTISERS | SHAPE_ONLY | CONTROL_FLOW
        if any(value.dtype and value.dtype.is_floating_point() for value in (*walk.inputs_of(node), *node.outputs))
    ]


def snapshot_of(model: ir.Model) -> Snapshot | None:
    everything = walk.nodes(model.graph)
    if not any(map(is_dequantiser, everything)):
        return None
    states, in_float = {node: state_of(node) for node in float_nodes(model)}, defaultdict[str, list[str]](list)
    tensors = Counter[str]()
    for value in dict.fromkeys(walk.inputs_of(node)[0] for node in everything if is_dequantiser(node)):
        source = walk.inputs_of(node)[0] if (node := value.producer()) and is_quantiser(node) else value
        kind = "activations" if source.const_value is None else "weights" if source is value else "unbaked weights"
        tensors[f"{type_name(value.dtype)} {kind}"] += 1
    for node, state in states.items():
        in_float[node.op_type] += [name_of(node)] if state == "float" else []
        floats = (value for value in node.outputs if value.dtype and value.dtype.is_floating_point())
        tensors["float activations"] += sum(not is_quantised_already(v) and not dequantiser_behind(v) for v in floats)
    by_count = sorted(
        ((op_type, tuple(names)) for op_type, names in in_float.items() if names), key=lambda e: -len(e[1])
    )
    return Snapshot(dict(Counter(states.values()).most_common()), dict((+tensors).most_common()), dict(by_count))


def mac_shares(model: ir.Model, macs: Mapping[str, float]) -> dict[str, float]:
    """The share of multiply-adds by the type in which operands are stored, such as 'float16' or 'float32 x int4'."""
    by_type: defaultdict[str, float] = defaultdict(float)
    for node in walk.nodes(model.graph):
        if count := macs.get(name_of(node)):
            # A QLinear op follows each operand with its scale and zero point.
            operands = walk.inputs_of(node)[::3] if op(node).startswith("QLinear") else walk.inputs_of(node)
            by_type[" x ".join(sorted({_stored_type(value) for value in operands[:2]}))] += count
    total = sum(by_type.values())
    return {name: count / total for name, count in sorted(by_type.items(), key=lambda item: -item[1])}


def _stored_type(value: ir.Value) -> str:
    node = value.producer()
    while node is not None and (only_moves(node) or op(node) == "MaxPool") and op(node) not in ("Where", "Concat"):
        node = walk.inputs_of(node)[0].producer()
    stored = walk.inputs_of(node)[0] if node is not None and op(node) == "DequantizeLinear" else value
    return stored.dtype.numpy().name.replace("uint", "int") if stored.dtype else "unknown"
