"""Choose the compute type of each of a model's matrix ops, and rewrite the op to compute in it."""

from typing import NamedTuple

import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import BILINEAR, INTEGER_MATRIX, op
from lowcast.graph.opset import at_opset
from lowcast.graph.qdq_fusion import obstacle_to_fusion
from lowcast.passes.compute_types import COMPUTE_TYPE_KEY
from lowcast.runtime.arithmetic.floats import FloatArithmetic
from lowcast.runtime.arithmetic.integers import quantised_grids, rewrite_integers
from lowcast.support.errors import InputError
from lowcast.targets import Target
from lowcast.targets.compute import EXACT, INPUT_TYPES, INTEGER_INPUT
from lowcast.targets.resolver import ComputeTypeResolver, ResolvedComputeType


class NodeArithmetic(NamedTuple):
    input_type: str
    chosen: ResolvedComputeType


def input_type(node: ir.Node, target: Target) -> str | None:
    """Return which of `INPUT_TYPES` a matrix op is given on this target, or None if no compute type applies."""
    if op(node) in INTEGER_MATRIX:
        return INTEGER_INPUT if walk.inputs_of(node)[0].dtype in (ir.DataType.INT8, ir.DataType.UINT8) else None
    if op(node) not in BILINEAR:
        return None
    must_fuse = target.quantisation.placement == "kernels"
    if quantised_grids(node) is not None and not (must_fuse and obstacle_to_fusion(node)):
        return INTEGER_INPUT
    name = type_name(node.outputs[0].dtype)
    return name if name in INPUT_TYPES else None


def compute_types_of(model: ir.Model, resolver: ComputeTypeResolver) -> dict[ir.Node, NodeArithmetic]:
    """Return each matrix op's input type, and the compute type that the resolver chooses for it."""
    found = {}
    for node in walk.nodes(model.graph):
        if (kind := input_type(node, resolver.target)) is not None:
            own = node.metadata_props.get(COMPUTE_TYPE_KEY)
            try:
                found[node] = NodeArithmetic(kind, resolver.for_op(node.op_type).resolve(kind, own))
            except InputError as error:
                raise InputError(f"At '{node.name}': {error}") from error
    return found


def with_arithmetic(model: ir.Model, resolver: ComputeTypeResolver) -> ir.Model:
    """Return a copy with its compute types spelt out in plain ONNX, in which each tensor keeps its name.

    If every op computes in plain float32, this is the model itself.
    """
    if all(each.chosen.type == EXACT for each in compute_types_of(model, resolver).values()):
        return model
    model = at_opset(model, 13)
    editor = edit.Editor(model)
    floats = FloatArithmetic(editor)
    for node, (kind, chosen) in compute_types_of(model, resolver).items():
        if chosen.type == EXACT:
            continue
        if kind == INTEGER_INPUT:
            rewrite_integers(editor, node, chosen.type, integer_bias=resolver.target.quantisation.integer_bias)
        else:
            floats.rewrite(node, chosen.type)
    return model
