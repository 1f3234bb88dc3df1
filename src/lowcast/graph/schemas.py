"""Tell from an op's schema which of a node's float32 inputs and outputs may take another float type.

A schema binds each input and output to a type parameter, such as T, and lists the types that each parameter allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import onnx
import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import CONTROL_FLOW, QUANTISERS, RANDOM, TYPE_ATTRIBUTES, op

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
    if node.domain or _schema(node.op_type, opset) is None:
        return "not a standard ONNX op"
    if any(not isinstance(value.type, ir.TensorType) for value in (*walk.reads(node), *walk.writes(node))):
        return "handles sequences, or values of unknown type"
    if op(node) in RANDOM | QUANTISERS | {"BitCast", "Constant"}:
        return f"{node.op_type} gives other results in another type"
    found = ports(node, dtype, opset)
    first = next((index for index, value in enumerate(node.inputs) if is_float32(value)), None)
    main_operand_stays = first is not None and first not in found.inputs and (op(node), first) not in _COORDINATES
    if main_operand_stays or not (found.inputs or found.outputs):
        return f"{node.op_type} does not take {dtype.numpy().name} at opset {opset}"
    if any(value.name and is_float32(value) and i not in found.outputs for i, value in enumerate(node.outputs)):
        return f"{node.op_type} has a result whose type does not follow from its schema"
    return None


def ports(node: ir.Node, dtype: ir.DataType, opset: int) -> Ports:
    """Return the positions that change type when the node is lowered to `dtype`."""
    schema = _schema(node.op_type, opset)
    assert schema is not None
    allowed = _parameters_taking(node.op_type, opset, dtype)
    taken = {
        index: _parameter(schema.inputs, index)
        for index, value in enumerate(node.inputs)
        if is_float32(value) and _parameter(schema.inputs, index) in allowed and (op(node), index) not in _COORDINATES
    }
    # A result follows the inputs that share its type parameter, unless the node itself states its type.
    states_type = op(node) in TYPE_ATTRIBUTES or op(node) in CONTROL_FLOW or op(node) == "ConstantOfShape"
    changing = allowed if states_type else set(taken.values())
    outputs = [
        index
        for index, value in enumerate(node.outputs)
        if is_float32(value) and _parameter(schema.outputs, index) in changing
    ]
    return Ports(frozenset(taken), frozenset(outputs))


def first_opset_taking(op_type: str, dtype: ir.DataType, start: int) -> int | None:
    """Return the first opset, from `start` on, at which the op's first input may have `dtype`."""
    for opset in range(start, onnx.defs.onnx_opset_version() + 1):
        schema = _schema(op_type, opset)
        if schema is not None and schema.inputs[0].type_str in _parameters_taking(op_type, opset, dtype):
            return opset
    return None


def standard_op_types() -> set[str]:
    return {schema.name for schema in onnx.defs.get_all_schemas()}


def _parameter(formals: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
    return formals[min(index, len(formals) - 1)].type_str  # the last formal may be variadic


@cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


@cache
def _parameters_taking(op_type: str, opset: int, dtype: ir.DataType) -> frozenset[str]:
    """Return the op's type parameters that allow `dtype`."""
    schema = _schema(op_type, opset)
    assert schema is not None
    wanted = f"tensor({dtype.name.lower()})"
    return frozenset(rule.type_param_str for rule in schema.type_constraints if wanted in rule.allowed_type_strs)
