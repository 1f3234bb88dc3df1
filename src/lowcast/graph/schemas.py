"""Tell from an op's schema which of a node's float32 inputs and outputs may take another float type.

A schema binds each input and output to a type parameter, such as T, and lists the types that each parameter allows.
The schemas of vendor ops are ONNX Runtime's.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import CONTROL_FLOW, QUANTISERS, RANDOM, TYPE_ATTRIBUTES, op
from lowcast.graph.vendor import MICROSOFT, fused_op, vendor_schemas

_COORDINATES = {("Resize", 1), ("OneHot", 0), ("OneHot", 1)}
"""Inputs, by op and position, that stay in float32 whatever the schema allows, since they locate or count elements."""


@dataclass(frozen=True)
class Ports:
    """Positions among a node's inputs and among its outputs."""

    inputs: frozenset[int]
    outputs: frozenset[int]


def is_float32(value: ir.Value | None) -> bool:
    """Whether the value is a float32 tensor, and not a sequence of them."""
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def touches_float32(node: ir.Node) -> bool:
    """Whether the node reads or writes float32, counting what it exchanges with its subgraphs."""
    return any(value.dtype == ir.DataType.FLOAT for value in (*walk.reads(node), *walk.writes(node)))


def why_not(node: ir.Node, dtype: ir.DataType, opset: int) -> str | None:
    """Return the reason that the node cannot compute in `dtype`, or None if it can."""
    signature = _signature(node.domain, node.op_type, opset)
    if signature is None:
        return "neither ONNX nor ONNX Runtime defines the op"
    if any(not isinstance(value.type, ir.TensorType) for value in (*walk.reads(node), *walk.writes(node))):
        return "handles sequences, or values of unknown type"
    if signature.is_vendors and walk.subgraphs(node):
        return f"{node.op_type} runs subgraphs by rules of its own"
    fused = fused_op(node)
    quantises = node.op_type in QUANTISERS or (fused is not None and fused.rounds_activations)
    if quantises or op(node) in RANDOM | {"BitCast", "Constant"}:
        return f"{node.op_type} gives other results in another type"
    found = ports(node, dtype, opset)
    first = next((index for index, value in enumerate(node.inputs) if is_float32(value)), None)
    main_operand_stays = first is not None and first not in found.inputs and (op(node), first) not in _COORDINATES
    if main_operand_stays or not (found.inputs or found.outputs):
        where = "" if signature.is_vendors else f" at opset {opset}"
        return f"{node.op_type} does not take {dtype.numpy().name}{where}"
    stays = any(value.name and is_float32(value) and i not in found.outputs for i, value in enumerate(node.outputs))
    if stays and not signature.is_vendors:  # a vendor's norm gives its statistics in float32
        return f"{node.op_type} has a result whose type does not follow from its schema"
    return None


def ports(node: ir.Node, dtype: ir.DataType, opset: int) -> Ports:
    """Return the positions that change type when the node is lowered to `dtype`."""
    signature = _signature(node.domain, node.op_type, opset)
    assert signature is not None
    allowed = signature.parameters_taking(dtype)
    taken = {
        index: parameter
        for index, value in enumerate(node.inputs)
        if is_float32(value) and (op(node), index) not in _COORDINATES
        if (parameter := _parameter(signature.inputs, index)) in allowed
    }
    # A result follows the inputs that share its type parameter, unless the node itself states its type.
    states_type = op(node) in TYPE_ATTRIBUTES or op(node) in CONTROL_FLOW or op(node) == "ConstantOfShape"
    changing = allowed if states_type else set(taken.values())
    if signature.is_vendors and taken:  # whose results follow the first input where no input has their parameter
        given = {_parameter(signature.inputs, index) for index, value in enumerate(node.inputs) if value is not None}
        changing = changing | (allowed - given)
    outputs = [
        index
        for index, value in enumerate(node.outputs)
        if is_float32(value) and _parameter(signature.outputs, index) in changing
    ]
    return Ports(frozenset(taken), frozenset(outputs))


def first_opset_taking(op_type: str, dtype: ir.DataType, start: int) -> int | None:
    """Return the first opset, from `start` on, at which the standard op's first input may have `dtype`."""
    for opset in range(start, onnx.defs.onnx_opset_version() + 1):
        signature = _standard_signature(op_type, opset)
        if signature is not None and signature.inputs[0] in signature.parameters_taking(dtype):
            return opset
    return None


def standard_op_types() -> set[str]:
    return {schema.name for schema in onnx.defs.get_all_schemas()}


@dataclass(frozen=True)
class _Signature:
    """The part of a schema that concerns types. ONNX and ONNX Runtime each have a class of their own for schemas."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """The type parameter of each input and each output."""
    allowed: Mapping[str, Collection[str]]
    """The types that each parameter allows, spelt as in "tensor(float16)"."""
    is_vendors: bool = False

    def parameters_taking(self, dtype: ir.DataType) -> set[str]:
        wanted = f"tensor({dtype.name.lower()})"
        return {parameter for parameter, types in self.allowed.items() if wanted in types}


def _parameter(parameters: Sequence[str], index: int) -> str:
    return parameters[min(index, len(parameters) - 1)]  # the last may be variadic


def _signature(domain: str, op_type: str, opset: int) -> _Signature | None:
    standard = None if domain else _standard_signature(op_type, opset)
    return standard or _vendor_signature(domain, op_type)


@cache
def _standard_signature(op_type: str, opset: int) -> _Signature | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
    inputs, outputs = (tuple(formal.type_str for formal in formals) for formals in (schema.inputs, schema.outputs))
    return _Signature(inputs, outputs, _allowed_types(schema))


@cache
def _vendor_signature(domain: str, op_type: str) -> _Signature | None:
    """ONNX Runtime also defines a few ops in the standard domain, such as LayerNormalization before opset 17."""
    schema = vendor_schemas().get((domain, op_type))
    if schema is None or domain not in ("", MICROSOFT):
        return None
    inputs, outputs = (tuple(formal.typeStr for formal in formals) for formals in (schema.inputs, schema.outputs))
    return _Signature(inputs, outputs, _allowed_types(schema), is_vendors=True)


def _allowed_types(schema: Any) -> dict[str, frozenset[str]]:
    return {rule.type_param_str: frozenset(rule.allowed_type_strs) for rule in schema.type_constraints}
