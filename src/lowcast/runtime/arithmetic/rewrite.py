"""Give each of a model's matrix ops its compute type, and rewrite it to compute so."""

import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import BILINEAR, INTEGER_MATRIX, op
from lowcast.graph.opset import at_opset
from lowcast.passes.compute_types import COMPUTE_TYPE_KEY
from lowcast.runtime.arithmetic.floats import FloatArithmetic
from lowcast.runtime.arithmetic.integers import quantised_grids, quantiser_after, rewrite_integers
from lowcast.support.errors import InputError
from lowcast.targets import Target
from lowcast.targets.compute import EXACT, INPUT_TYPES
from lowcast.targets.resolver import ComputeTypeResolver, ResolvedComputeType


def input_type(node: ir.Node, target: Target) -> str | None:
    """None for all but matrix ops on a type that has compute types."""
    if op(node) in INTEGER_MATRIX:
        return "int8" if type_name(walk.inputs_of(node)[0].dtype) in ("int8", "uint8") else None
    if op(node) not in BILINEAR:
        return None
    unfused = target.quantisation.placement == "kernels" and "Conv" in op(node) and quantiser_after(node) is None
    name = "int8" if quantised_grids(node) is not None and not unfused else type_name(node.outputs[0].dtype)
    return name if name in INPUT_TYPES else None


def compute_types_of(model: ir.Model, resolver: ComputeTypeResolver) -> dict[ir.Node, tuple[str, ResolvedComputeType]]:
    """Each matrix op's input type and compute type."""
    found = {}
    for node in walk.nodes(model.graph):
        if (kind := input_type(node, resolver.target)) is not None:
            try:
                found[node] = kind, resolver.resolve(kind, node.metadata_props.get(COMPUTE_TYPE_KEY))
            except InputError as error:
                raise InputError(f"At '{node.name}': {error}") from error
    return found


def with_arithmetic(model: ir.Model, resolver: ComputeTypeResolver) -> ir.Model:
    """The model itself if every op is plain float32, or else a copy in which each tensor keeps its name."""
    if all(chosen.type == EXACT for _, chosen in compute_types_of(model, resolver).values()):
        return model
    model = at_opset(model, 13)
    editor = edit.Editor(model)
    floats = FloatArithmetic(editor)
    for node, (kind, chosen) in compute_types_of(model, resolver).items():
        if chosen.type != EXACT:
            rewrite_integers(editor, node, chosen.type) if kind == "int8" else floats.rewrite(node, chosen.type)
    return model
