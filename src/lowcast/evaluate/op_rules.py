"""Check single nodes against what a target says about ops: their limits, their operands' types and their grids."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.snapshot import state_of
from lowcast.formats.grids import Grid
from lowcast.formats.precisions import offering_type
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import BILINEAR, CONTROL_FLOW, QUANTISERS, op
from lowcast.graph.qdq import data_values, dequantiser_behind, grid_of, is_quantiser
from lowcast.passes.limits import Limits
from lowcast.passes.placement import clamp_after
from lowcast.passes.propagate import propagate
from lowcast.targets import Target
from lowcast.targets.scheme import Scheme

_SIZED_BY_DATA = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


def open_shapes(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """Yield the first reader of each input that has open sizes, if the target needs fixed ones."""
    for value in model.graph.inputs:
        is_open = value.shape is None or not value.shape.is_static()
        if target.static_shapes and is_open and value.uses():
            yield value.consumers()[0], f"the input '{value.name}' has open sizes, and the target needs fixed ones"


def dynamic_nodes(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """Yield each loop, and each node whose branch or size only a run decides, if the target needs fixed shapes."""
    suspects = [node for node in walk.nodes(model.graph) if op(node) in _SIZED_BY_DATA | CONTROL_FLOW]
    if not target.static_shapes or not suspects:
        return
    facts = propagate(model)
    for node in suspects:
        if node.outputs[0] not in facts:  # it lies in a branch that is never taken
            continue
        if op(node) == "If":
            if facts[walk.inputs_of(node)[0]].contents is None:
                yield node, "its branch is chosen at run time, and the target needs a fixed graph"
        elif op(node) in CONTROL_FLOW:
            yield node, "it is a loop, and the target needs a fixed graph"
        elif (shape := facts[node.outputs[0]].shape) is None or None in shape:
            yield node, "the size of its result depends on the data, and the target needs fixed shapes"


def op_problems(node: ir.Node, scheme: Scheme, limits: Limits) -> Iterator[str]:
    """Yield a clause for each of these rules that the node breaks."""
    if node.op_type in QUANTISERS:
        return
    operands = data_values(node)
    activations = [grid for value in operands if (grid := _stored_grid(value, constant=False))]
    constants = [grid for value in operands if (grid := _stored_grid(value, constant=True))]
    result = _result_grid(node)
    for limit in limits.on(node):
        # A node's precision goes by its activations, unless only its weights are quantised.
        telling = activations if activations and state_of(node) == "quantised" else constants
        precisions = offering_type(telling[0].dtype) if telling else []
        if not limit.precisions or any(map(limit.rules_out, precisions)):
            yield limit.reason

    is_product = op(node) in BILINEAR and Layer.of(node) is None and len(activations) > 1
    if is_product and scheme.operand_pairs:
        first, second = (grid.dtype.name for grid in activations[:2])
        if (first, second) not in scheme.operand_pairs:
            yield f"the target has no {node.op_type} of {first} and {second} activations"
    if result is not None:
        yield from _result_problems(node, activations[:1] if is_product else activations, result, scheme)
    if scheme.table_scales == "tensor" and op(node) == "Gather" and any(grid.axis is not None for grid in constants):
        yield "its table has several scales, where the target takes one"
    if scheme.norm_bias and op(node) == "LayerNormalization" and activations and walk.operand(node, 2) is None:
        yield "it has no bias, which the target's quantised norm needs"


def _result_problems(node: ir.Node, activations: list[Grid], result: Grid, scheme: Scheme) -> Iterator[str]:
    other = next((grid for grid in activations if grid.dtype.itemsize != result.dtype.itemsize), None)
    if scheme.same_width and other is not None:
        yield f"it reads {other.dtype.name} and writes {result.dtype.name}, and the target needs one width"
    fixed = scheme.fixed_grid(op(node), result.dtype)
    if fixed is not None and not (np.allclose(result.scale, fixed.scale, atol=0) and (result.zero == fixed.zero).all()):
        yield f"its result must have the scale {fixed.scale.item():.6g} and the zero point {fixed.zero.item()}"


def _stored_grid(value: ir.Value, *, constant: bool) -> Grid | None:
    """The grid that an operand is dequantised from, if it is a constant or else an activation, as asked."""
    dequantiser = dequantiser_behind(value)
    if dequantiser is None:
        return None
    source = walk.inputs_of(dequantiser)[0]
    if (quantiser := source.producer()) is not None and is_quantiser(quantiser):
        source = walk.inputs_of(quantiser)[0]
    return grid_of(dequantiser) if (source.const_value is not None) == constant else None


def _result_grid(node: ir.Node) -> Grid | None:
    """The grid of the QuantizeLinear that takes the node's first result, directly or after a clamp."""
    reader = walk.sole_reader(clamp_after(node.outputs[0]) or node.outputs[0]) if node.outputs else None
    return grid_of(reader) if is_quantiser(reader) else None
