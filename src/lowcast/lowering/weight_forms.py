"""Decide how the model's weights are brought into view: which nodes are folded, taken apart or stored as integers."""

from dataclasses import replace

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.walk import name_of
from lowcast.graph.weights_only import weight_inputs
from lowcast.lowering.request import Request
from lowcast.passes.fold_views import fold_views, foldable_views
from lowcast.passes.unfuse import can_unfuse
from lowcast.plan import Plan


def with_weight_forms(plan: Plan, model: ir.Model, request: Request) -> Plan:
    """Add those decisions to the plan. `model` is the tidied source, which is left as it is.

    A node that the user keeps in float32 stays as it was written.
    """
    quantises = request.precision.is_quantised
    views = foldable_views(model, casts=quantises, skip=request.pins.precisions.keys())
    plan = replace(plan, views=tuple(views), shares_weights=True)
    if not quantises:
        return plan
    if views:
        model = model.clone()
        fold_views(model, set(views))
    kept, float32_ops = request.pins.kept, request.target.float32_ops
    nodes = walk.nodes(model.graph)
    unfused = [node for node in nodes if can_unfuse(node) and node.name not in kept and node.op_type not in float32_ops]
    weights_only = [node for node in nodes if weight_inputs(node) and node not in unfused]
    return replace(plan, unfused=tuple(map(name_of, unfused)), weights_only=tuple(map(name_of, weights_only)))
