"""`layer_configs` as pins. A name beats an op type, which beats a range of tensors; then later beats earlier."""

import re
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from lowcast.extensions.pulsar2.schema import LayerConfig
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import op
from lowcast.graph.schemas import standard_op_types
from lowcast.graph.walk import name_of
from lowcast.support.errors import InputError, did_you_mean

_PRECISIONS = {"U8": "int8", "S8": "int8", "U16": "int16", "S16": "int16", "FP32": "fp32"}
_VENDOR_NAME = re.compile(r"op_\d+:")  # as Pulsar2 calls the nodes that its own passes make


def precisions(
    model: ir.Model, entries: Sequence[LayerConfig], eligible: Collection[str], notes: list[str]
) -> dict[str, str]:
    """By node. Only the `eligible` ones have a precision of their own."""
    flow, ranked = walk.Flow(model.graph), []
    for index, entry in enumerate(entries):
        where = f"quant.layer_configs[{index}]"
        rank, nodes = _selected(flow, entry, where, notes)
        if not (nodes := [node for node in nodes if node.name in eligible]):
            notes.append(f"{where} has no effect: it selects only nodes that move data, are folded or are quantised.")
        ranked += [(rank, index, node, entry) for node in nodes]
    chosen = {node: entry for _, _, node, entry in sorted(ranked, key=lambda each: each[:2])}
    if any(entry.data_type[0] == "S" for entry in chosen.values()):
        notes.append("Activations are unsigned with a zero point, so S8 and S16 are written as U8 and U16.")
    floats = {node for node, entry in chosen.items() if entry.weight_data_type == "FP32" and op(node) == "Conv"}
    if any(entry.weight_data_type == "FP32" and node not in floats for node, entry in chosen.items()):
        notes.append("As in Pulsar2, weight_data_type has no effect but on Conv.")
    if floats:
        notes.append("A Conv with FP32 weights computes wholly in float32.")
    return {name_of(node): "fp32" if node in floats else _PRECISIONS[each.data_type] for node, each in chosen.items()}


def _selected(flow: walk.Flow, entry: LayerConfig, where: str, notes: list[str]) -> tuple[int, list[ir.Node]]:
    names, types = [*filter(None, [entry.layer_name]), *entry.layer_names], [*filter(None, [entry.op_type])]
    types += entry.op_types
    ends = entry.start_tensor_names, entry.end_tensor_names
    if bool(names) + bool(types) + any(ends) != 1 or any(ends) != all(ends):
        raise InputError(f"{where} needs one of: layer names, op types, or both start and end tensor names.")
    if types:
        return 1, [node for op_type in types for node in _of_type(flow, op_type, where)]
    if not names:
        return 0, _between(flow, entry, where)
    nodes = {name_of(node): node for node in flow.nodes}
    for name in (name for name in names if name not in nodes):
        if not _VENDOR_NAME.match(name):
            raise InputError(f"{where} names '{name}', but the model has no such node.{did_you_mean(name, nodes)}")
        notes.append(f"'{name}' exists only in Pulsar2's own graph. Name the ONNX node instead.")
    return 2, [nodes[name] for name in names if name in nodes]


def _of_type(flow: walk.Flow, op_type: str, where: str) -> Iterator[ir.Node]:
    """Pulsar2 matches after fusing, so it has types that ONNX lacks."""
    known = {*standard_op_types(), *(node.op_type for node in flow.nodes), "FullyConnected", "Silu"}
    if (spelt := {each.lower(): each for each in known}.get(op_type.lower())) is None:
        raise InputError(f"{where}: there is no op type '{op_type}'.{did_you_mean(op_type, known)}")
    for node in flow.nodes:
        if node.op_type == spelt or (spelt == "FullyConnected" and op(node) in ("Gemm", "MatMul") and Layer.of(node)):
            yield node
        elif spelt == "Silu" and op(node) == "Sigmoid" and (product := walk.sole_reader(node.outputs[0])) is not None:
            yield from (node, product) if op(product) == "Mul" and node.inputs[0] in product.inputs else ()


def _between(flow: walk.Flow, entry: LayerConfig, where: str) -> list[ir.Node]:
    values = {name_of(value): value for value in walk.values(flow.graph)}
    for name in {*entry.start_tensor_names, *entry.end_tensor_names} - {*values, "DEFAULT"}:
        raise InputError(f"{where} names '{name}', but the model has no such tensor.{did_you_mean(name, values)}")
    ends = [values[name] for name in entry.end_tensor_names if name in values]
    before = flow.upstream(
        [*ends, *flow.graph.outputs] if "DEFAULT" in entry.end_tensor_names else ends, lambda _: True
    )
    if "DEFAULT" in entry.start_tensor_names:
        return before
    after = set(flow.downstream([values[name] for name in entry.start_tensor_names], lambda _: True))
    return [node for node in before if node in after]
