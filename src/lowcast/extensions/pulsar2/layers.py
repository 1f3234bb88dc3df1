"""`layer_configs` as pins. A name beats an op type, which beats a range of tensors; then later beats earlier."""

import re
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from lowcast.extensions.pulsar2.schema import LayerConfig
from lowcast.formats.precisions import FULL
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import op
from lowcast.graph.schemas import standard_op_types
from lowcast.graph.walk import name_of
from lowcast.lowering.pins import Pins
from lowcast.support.errors import InputError, did_you_mean

_PRECISIONS = {"U8": "int8", "S8": "int8", "U16": "int16", "S16": "int16", "FP32": FULL}
_VENDOR_NAME = re.compile(r"op_\d+:")  # as Pulsar2 calls the nodes that its own passes make


def layer_pins(model: ir.Model, entries: Sequence[LayerConfig], eligible: Collection[str]) -> Pins:
    """Pin the nodes that the entries select. Only the `eligible` ones have a precision of their own."""
    flow = walk.Flow(model.graph)
    own_names = {node.name for node in flow.nodes}
    chosen: dict[ir.Node, LayerConfig] = {}
    notes = []
    # The weakest go first, so that the others overwrite them.
    for index, entry in sorted(enumerate(entries), key=lambda numbered: _strength(numbered[1])):
        where = f"quant.layer_configs[{index}]"
        nodes = [node for node in _selected(flow, entry, where) if node.name in eligible]
        chosen |= dict.fromkeys(nodes, entry)
        for name in _layer_names(entry):
            if name not in own_names:
                notes.append(f"'{name}' exists only in Pulsar2's own graph. Name the ONNX node instead.")
        if not nodes:
            notes.append(f"{where} has no effect: it selects only nodes that move data, are folded or are quantised.")
    if any(entry.data_type.startswith("S") for entry in chosen.values()):
        notes.append("Activations are unsigned with a zero point, so S8 and S16 are written as U8 and U16.")
    with_float_weights = {node for node, entry in chosen.items() if entry.weight_data_type == "FP32"}
    floats = {node for node in with_float_weights if op(node) == "Conv"}
    if with_float_weights - floats:
        notes.append("As in Pulsar2, weight_data_type has no effect but on Conv.")
    if floats:
        notes.append("A Conv with FP32 weights computes wholly in float32.")
    precisions = {name_of(node): _PRECISIONS[entry.data_type] for node, entry in chosen.items()}
    return Pins(precisions | dict.fromkeys(map(name_of, floats), FULL), notes=tuple(notes))


def _layer_names(entry: LayerConfig) -> list[str]:
    return [name for name in (entry.layer_name, *entry.layer_names) if name]


def _op_types(entry: LayerConfig) -> list[str]:
    return [op_type for op_type in (entry.op_type, *entry.op_types) if op_type]


def _strength(entry: LayerConfig) -> int:
    if _layer_names(entry):
        return 2
    return 1 if _op_types(entry) else 0


def _selected(flow: walk.Flow, entry: LayerConfig, where: str) -> list[ir.Node]:
    names, op_types = _layer_names(entry), _op_types(entry)
    ends = entry.start_tensor_names, entry.end_tensor_names
    selectors = [each for each in (names, op_types, any(ends)) if each]
    if len(selectors) != 1 or any(ends) != all(ends):
        raise InputError(f"{where} needs one of: layer names, op types, or both start and end tensor names.")
    if op_types:
        return [node for op_type in op_types for node in _of_type(flow, op_type, where)]
    if not names:
        return _between(flow, entry, where)
    nodes = {name_of(node): node for node in flow.nodes}
    for name in names:
        if name not in nodes and not _VENDOR_NAME.match(name):
            raise InputError(f"{where} names '{name}', but the model has no such node.{did_you_mean(name, nodes)}")
    return [nodes[name] for name in names if name in nodes]


def _of_type(flow: walk.Flow, op_type: str, where: str) -> Iterator[ir.Node]:
    """Pulsar2 matches after fusing, so it has types that ONNX lacks."""
    known = {*standard_op_types(), *(node.op_type for node in flow.nodes), "FullyConnected", "Silu"}
    if (spelt := {each.lower(): each for each in known}.get(op_type.lower())) is None:
        raise InputError(f"{where}: there is no op type '{op_type}'.{did_you_mean(op_type, known)}")
    for node in flow.nodes:
        if node.op_type == spelt or (spelt == "FullyConnected" and op(node) in ("Gemm", "MatMul") and Layer.of(node)):
            yield node
        elif spelt == "Silu" and op(node) == "Sigmoid":
            product = walk.sole_reader(node.outputs[0])
            if product is not None and op(product) == "Mul" and node.inputs[0] in product.inputs:
                yield from (node, product)


def _between(flow: walk.Flow, entry: LayerConfig, where: str) -> list[ir.Node]:
    values = {name_of(value): value for value in walk.values(flow.graph)}
    for name in (*entry.start_tensor_names, *entry.end_tensor_names):
        if name not in values and name != "DEFAULT":
            raise InputError(f"{where} names '{name}', but the model has no such tensor.{did_you_mean(name, values)}")
    ends = [values[name] for name in entry.end_tensor_names if name in values]
    before = flow.upstream(
        [*ends, *flow.graph.outputs] if "DEFAULT" in entry.end_tensor_names else ends, lambda _: True
    )
    if "DEFAULT" in entry.start_tensor_names:
        return before
    after = set(flow.downstream([values[name] for name in entry.start_tensor_names], lambda _: True))
    return [node for node in before if node in after]
