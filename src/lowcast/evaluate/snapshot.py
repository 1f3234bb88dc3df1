"""Count how much of a quantised model is really quantised.

A Q/DQ model is written in float ops throughout. An op counts as quantised when a runtime can fuse it with the
DequantizeLinear nodes before it and the QuantizeLinear nodes after it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.cut import ancestors
from lowcast.graph.infer import type_name
from lowcast.graph.integer_ops import integer_operands
from lowcast.graph.ops import BILINEAR, CONTROL_FLOW, QUANTISERS, SHAPE_ONLY, is_heavy, only_moves, op
from lowcast.graph.qdq import data_values, dequantiser_behind, is_dequantiser, is_quantiser, scales_integer_sums
from lowcast.graph.qdq_fusion import obstacle_to_fusion
from lowcast.graph.schemas import is_float32
from lowcast.graph.vendor import fused_op
from lowcast.graph.walk import name_of
from lowcast.passes.placement import clamp_after, is_quantised_already, size_arithmetic
from lowcast.targets.scheme import Scheme

_NO_ARITHMETIC = QUANTISERS | SHAPE_ONLY | CONTROL_FLOW


@dataclass(frozen=True)
class Snapshot:
    """A census of a Q/DQ model. Each table lists its most frequent entry first."""

    ops: Mapping[str, int]
    """How many of the nodes that touch floats are in each state that `state_of` gives."""
    tensors: Mapping[str, int]
    """How many weights and activations are stored in each type."""
    in_float: Mapping[str, tuple[str, ...]]
    """The names of the nodes that compute in floating point, by op type."""


def snapshot_of(model: ir.Model) -> Snapshot | None:
    """Take the census of a model, or return None if it has no DequantizeLinear, integer op or packed weight."""
    nodes = walk.nodes(model.graph)
    stored = [walk.inputs_of(node)[0] for node in nodes if is_dequantiser(node)]
    integer_ops = [node for node in nodes if integer_operands(node) is not None]
    stored += [value for node in integer_ops for value in integer_operands(node) or () if not is_float32(value)]
    packed = [node for node in nodes if _has_packed_weights(node)]
    if not stored and not packed:
        return None
    at_load = set(ancestors(map(_packed_scales, packed)))
    computing = [node for node in float_nodes(model) if node not in at_load and not scales_integer_sums(node)]
    states = {node: state_of(node) for node in computing}
    states |= dict.fromkeys(integer_ops, "quantised")

    tensors = Counter(map(_describe_stored, dict.fromkeys(stored)))
    tensors.update({_packed_bytes(node): f"{_packed_type(node)} weights" for node in packed}.values())
    for node in states:
        for value in float_results(node):
            if not is_quantised_already(value) and not dequantiser_behind(value):
                tensors["float activations"] += 1

    in_float: dict[str, list[str]] = {node.op_type: [] for node in states}
    for node, state in states.items():
        if state == "float":
            in_float[node.op_type].append(name_of(node))
    op_types = sorted(in_float, key=lambda op_type: -len(in_float[op_type]))
    return Snapshot(
        ops=dict(Counter(states.values()).most_common()),
        tensors=dict(tensors.most_common()),
        in_float={op_type: tuple(in_float[op_type]) for op_type in op_types if in_float[op_type]},
    )


def state_of(node: ir.Node) -> str:
    """Classify a node that touches floats as "quantised", "weights only", "moving data" or "float"."""
    if only_moves(node):
        return "moving data"
    if _has_packed_weights(node):
        return "weights only"
    if op(node) in BILINEAR:
        dequantised = [dequantiser_behind(value) is not None for value in node.inputs[:2]]
        if all(dequantised):
            return "quantised"
        return "weights only" if any(dequantised) else "float"

    inputs = data_values(node)
    results = [clamp_after(value) or value for value in node.outputs if is_float32(value)]
    if not inputs and not results:  # its floats are not float32
        return "float"
    reads_integers = all(dequantiser_behind(value) is not None for value in inputs) or _is_fused_clamp(node, inputs[0])
    return "quantised" if reads_integers and all(map(is_quantised_already, results)) else "float"


def float_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that compute on floats or move them, apart from arithmetic on shapes."""
    on_sizes = size_arithmetic(model.graph)
    return [
        node
        for node in walk.nodes(model.graph)
        if node not in on_sizes and node.op_type not in _NO_ARITHMETIC
        if _floats_among((*walk.inputs_of(node), *node.outputs))
    ]


def float_results(node: ir.Node) -> list[ir.Value]:
    """Return the node's outputs that have any floating-point type."""
    return _floats_among(node.outputs)


def mac_shares(model: ir.Model, macs: Mapping[str, float], scheme: Scheme) -> dict[str, float]:
    """Split the multiply-adds, given by node, by the types that operands are stored in, such as "float32 x int4".

    Where the scheme needs Q/DQ nodes to fuse, a layer that will not counts as the float that it runs in.
    """
    by_type: defaultdict[str, float] = defaultdict(float)
    for node in walk.nodes(model.graph):
        if count := macs.get(name_of(node)):
            stays_float = scheme.placement == "kernels" and obstacle_to_fusion(node) is not None
            types = {type_name(node.outputs[0].dtype)} if stays_float else _operand_types(node)
            by_type[" x ".join(sorted(types))] += count
    total = sum(by_type.values())
    return {name: count / total for name, count in sorted(by_type.items(), key=lambda item: -item[1])}


def _operand_types(node: ir.Node) -> set[str]:
    """Name the types in which a matrix op's two operands are stored."""
    operands = walk.inputs_of(node)
    if op(node).startswith("QLinear"):  # each operand is followed by its scale and its zero point
        operands = operands[::3]
    fused = fused_op(node)
    if fused is not None and fused.rounds_activations:
        return {"int8"}
    if _has_packed_weights(node):
        return {_stored_type(operands[0]), _packed_type(node)}
    if fused is not None and fused.weights is None:
        return {_stored_type(operands[0])}
    return {_stored_type(value) for value in operands[:2]}


def _has_packed_weights(node: ir.Node) -> bool:
    """Whether the node computes in float, with integer weights that are packed into bytes."""
    fused = fused_op(node)
    return fused is not None and fused.scales is not None and not fused.rounds_activations


def _packed_type(node: ir.Node) -> str:
    return f"int{node.attributes.get_int('bits', 4)}"


def _packed_scales(node: ir.Node) -> ir.Value:
    """Return the scales of the node's packed weights. A runtime folds whatever computes them as it loads the model."""
    fused = fused_op(node)
    assert fused is not None and fused.scales is not None
    return walk.inputs_of(node)[fused.scales]


def _packed_bytes(node: ir.Node) -> ir.Value:
    """Return the tensor that stores the node's packed weights, which it may read through a Reshape."""
    weights = walk.inputs_of(node)[1 if is_heavy(node) else 0]
    producer = weights.producer()
    return walk.inputs_of(producer)[0] if producer is not None and op(producer) == "Reshape" else weights


def _floats_among(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in values if value.dtype and value.dtype.is_floating_point()]


def _is_fused_clamp(node: ir.Node, source: ir.Value) -> bool:
    """Whether the node is a clamp that the quantised op before it takes in."""
    producer = source.producer()
    return producer is not None and clamp_after(source) is node.outputs[0] and state_of(producer) == "quantised"


def _describe_stored(stored: ir.Value) -> str:
    """Name the kind of tensor that a DequantizeLinear or an integer op reads, as in "int8 weights"."""
    producer = stored.producer()
    if producer is not None and op(producer) == "Transpose":
        return _describe_stored(walk.inputs_of(producer)[0])
    if stored.const_value is not None:
        kind = "weights"
    elif producer is not None and op(producer) == "DynamicQuantizeLinear":
        kind = "dynamic activations"
    elif producer is not None and is_quantiser(producer) and walk.inputs_of(producer)[0].const_value is not None:
        kind = "unbaked weights"
    else:
        kind = "activations"
    return f"{type_name(stored.dtype)} {kind}"


def _widened_constant(value: ir.Value) -> ir.Value | None:
    """Return the integer constant that the value is a Cast of. With a Mul, that spells out a DequantizeLinear."""
    node = value.producer()
    if node is None or op(node) != "Cast":
        return None
    source = walk.inputs_of(node)[0]
    return source if source.const_value is not None and source.const_value.dtype.is_integer() else None


def _stored_type(value: ir.Value) -> str:
    """Name the type that an operand had before it was dequantised and moved, without regard to its sign."""
    node = value.producer()
    while node is not None and (only_moves(node) or op(node) == "MaxPool") and op(node) not in ("Where", "Concat"):
        node = walk.inputs_of(node)[0].producer()
    if node is not None and op(node) == "DequantizeLinear":
        value = walk.inputs_of(node)[0]
    elif node is not None and op(node) == "Mul":
        value = _widened_constant(walk.inputs_of(node)[0]) or value
    return value.dtype.numpy().name.replace("uint", "int") if value.dtype else "unknown"
