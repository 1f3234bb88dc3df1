"""Decide how the model's weights are brought into view: which nodes are folded, cut, unfused or stored as integers."""

from dataclasses import replace

import onnx_ir as ir

from lowcast.formats.precisions import FULL
from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.qdq import is_dequantiser, is_quantiser
from lowcast.graph.schemas import is_float32
from lowcast.graph.sharing import is_view_of_constant
from lowcast.graph.walk import name_of
from lowcast.graph.weights_only import weight_inputs
from lowcast.lowering.draft import Draft
from lowcast.lowering.request import Request
from lowcast.lowering.rules.vocabulary import choose_cuts
from lowcast.passes.batchnorm import splitting_folds
from lowcast.passes.fold_views import fold_views, foldable_views
from lowcast.passes.unfuse import can_unfuse
from lowcast.plan import Choice, Plan
from lowcast.support.errors import some_of


def with_weight_forms(plan: Plan, model: ir.Model, request: Request) -> Plan:
    """Add those decisions to the plan. `model` is the tidied source, which is left as it is.

    A node that the user keeps in float32 stays as it was written.
    """
    quantises = request.precision.is_quantised
    views = foldable_views(model, casts=quantises, skip=request.pins.precisions.keys())
    if views:
        model = model.clone()
        fold_views(model, set(views))
    splitting = splitting_folds(model.graph)
    folds = tuple(name for name in plan.folds if name not in splitting)
    plan = replace(plan, views=tuple(views), folds=folds, shares_weights=True)
    if not quantises:
        return plan
    kept, float32_ops = request.pins.kept, request.target.float32_ops
    nodes = walk.nodes(model.graph)
    unfused = [node for node in nodes if can_unfuse(node) and node.name not in kept and node.op_type not in float32_ops]
    weights_only = [node for node in nodes if weight_inputs(node) and node not in unfused]
    return replace(
        plan,
        cuts=choose_cuts(model, request),
        unfused=tuple(map(name_of, unfused)),
        weights_only=tuple(map(name_of, weights_only)),
    )


def with_float_weights_noted(draft: Draft) -> Draft:
    """Record what follows in a quantised draft from sharing a weight with a node that stayed in float.

    Such a weight is stored in float alone. A lookup reads those floats, and a layer quantises them in the graph.
    """
    quantised = draft.quantised - draft.plan.kept
    nodes = [node for node in walk.nodes(draft.model.value.graph) if node.name in quantised]
    choice = Choice(FULL, "it shares its weights with a node that reads them in float")
    unchanged = {name_of(node): choice for node in nodes if _has_only_float_weights(node)}
    draft = replace(draft, plan=replace(draft.plan, nodes={**draft.plan.nodes, **unchanged}))
    if unchanged:
        names = some_of(f"'{name}'" for name in unchanged)
        draft = draft.noting(
            f"A float node shares the weights of {names}, which are therefore read in float there too. To store them "
            "as integers, lower every node that reads them."
        )
    if late := [f"'{node.name}'" for node in nodes if any(map(_is_quantised_in_the_graph, walk.inputs_of(node)))]:
        return draft.noting(
            f"A float node shares the weights of {some_of(late)}. They are stored once, in float, and are quantised "
            "when the model is loaded. To store them as integers, lower every node that reads them."
        )
    return draft


def _has_only_float_weights(node: ir.Node) -> bool:
    if op(node) == "Gather":
        return is_float32(node.inputs[0]) and is_view_of_constant(node.inputs[0])
    return bool(weight_inputs(node)) and not any(map(is_dequantiser, node.predecessors()))


def _is_quantised_in_the_graph(value: ir.Value) -> bool:
    """Whether the value is a constant that has been through a QuantizeLinear and a DequantizeLinear."""
    dequantiser = value.producer()
    if dequantiser is None or not is_dequantiser(dequantiser):
        return False
    return any(is_quantiser(node) and is_view_of_constant(node.inputs[0]) for node in dequantiser.predecessors())
