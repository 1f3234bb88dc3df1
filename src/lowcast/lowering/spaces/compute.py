"""The space of compute types. Each matrix op that the user left open may take any that the target offers for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.graph import walk
from lowcast.graph.walk import name_of
from lowcast.lowering.draft import Draft
from lowcast.lowering.request import Request
from lowcast.lowering.space import Space, Widened, blocks_of
from lowcast.passes.apply import with_compute_types
from lowcast.plan import Computed, Plan
from lowcast.runtime.arithmetic.rewrite import compute_types_of
from lowcast.runtime.tasks import Lazy
from lowcast.targets.resolver import DEFAULT


def with_chosen_compute_types(draft: Draft, request: Request) -> Draft:
    """Record the compute types that the user chose in the plan and the model, so that the plan replays alone."""
    resolver = request.emulator.resolver
    resolved = {} if resolver is None else compute_types_of(draft.model.value, resolver)
    chosen = {
        name_of(node): Computed(each.name, each.why) for node, (_, each) in resolved.items() if each.why != DEFAULT
    }
    if not chosen:
        return draft
    plan = replace(draft.plan, compute=chosen)
    return replace(draft, plan=plan, model=Lazy.of(with_compute_types(draft.model.value, plan)))


def has_compute_choices(draft: Draft, request: Request) -> bool:
    return bool(_open_options(draft, request))


def compute_type_space(draft: Draft, request: Request, evaluator: Evaluator | None, samples: Sequence[int]) -> Space:
    options = _open_options(draft, request)
    total = sum(draft.macs.values()) or 1.0
    return Space(
        draft,
        options=options,
        costs={node: draft.macs.get(node, 0.0) / total + 1e-4 for node in options},
        plan=partial(_plan, draft.plan, options),
        apply=_with_own_compute_types,
        blocks=blocks_of(draft, request.emulator, evaluator),
        purpose="optional",
    )


def _open_options(draft: Draft, request: Request) -> dict[str, tuple[str, ...]]:
    """The matrix ops for which the user chose nothing and the target offers several types, with those types."""
    resolver = request.emulator.resolver
    if resolver is None or not request.target.inputs:
        return {}
    resolved = compute_types_of(draft.model.value, resolver)
    options = {}
    for node, (kind, chosen) in resolved.items():
        offered = resolver.for_op(node.op_type).offered(kind)
        if chosen.why == DEFAULT and len(offered) > 1:
            options[name_of(node)] = offered
    return options


def _plan(base: Plan, options: Mapping[str, tuple[str, ...]], widened: Widened) -> Plan:
    compute = dict(base.compute)
    for node, types in options.items():
        chosen = widened[node].precision if node in widened else types[0]
        reason = "no cheaper one keeps the tolerance" if chosen == types[-1] else "the cheapest within tolerance"
        compute[node] = Computed(chosen, reason)
    return replace(base, compute=compute)


def _with_own_compute_types(model: ir.Model, plan: Plan) -> ir.Model:
    """The model may be a few blocks of the whole, so entries for other nodes are passed over."""
    names = {node.name for node in walk.nodes(model.graph)}
    return with_compute_types(model, replace(plan, compute={n: e for n, e in plan.compute.items() if n in names}))
