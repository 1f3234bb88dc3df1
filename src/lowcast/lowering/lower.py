"""One lowering, from a loaded float32 model to a plan, the model that it gives, and that model's score."""

from dataclasses import replace

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.reach import branch_notes, following_branches
from lowcast.lowering.draft import Draft
from lowcast.lowering.fit import fit
from lowcast.lowering.prepare import first_draft
from lowcast.lowering.request import Request
from lowcast.lowering.spaces.compute import compute_type_space, has_compute_choices, with_chosen_compute_types
from lowcast.lowering.spaces.half import half_space
from lowcast.lowering.spaces.quantised import quantised_space
from lowcast.lowering.spaces.weights import weights_space
from lowcast.lowering.weight_forms import with_float_weights_noted
from lowcast.passes.apply import apply
from lowcast.plan import Plan, with_formats
from lowcast.runtime.tasks import Lazy


def lower_model(source: ir.Model, request: Request, evaluator: Evaluator | None) -> Draft:
    """Find the cheapest plan within the tolerance. Without an evaluator, only the structural rules apply.

    If the runtime objects to the result and the request has a second target, the model is lowered again for that.
    """
    if evaluator is not None:
        evaluator = following_branches(evaluator, source, request.emulator)
    draft = _with_blame(_lower_for_target(source, request, evaluator), source, request, evaluator)
    check, second, tolerance = draft.runtime_check, request.second_target, request.tolerance
    if second is None or check is None or not check.objects(tolerance):
        return draft
    if draft.score is not None and not tolerance.met_by(draft.score):
        return draft
    why = f"The first plan was for the target {request.target.name}. {check.objection(tolerance)}"
    draft = replace(lower_model(source, request.for_second_target(), evaluator), lowered_for_second_target=True)
    return draft.noting(f"{why} So the model was lowered for {second.name} instead.")


def _lower_for_target(source: ir.Model, request: Request, evaluator: Evaluator | None) -> Draft:
    """Each `fit` builds a space of choices from the samples, searches it, and verifies the result."""
    searches = evaluator is not None and request.widen
    if searches:  # precisions are chosen under the most exact compute types, and cheaper ones are tried last
        request = replace(request, emulator=request.emulator.most_exact)
    draft = first_draft(source, request, evaluator)
    request = replace(request, pins=request.pins.after_fusing(draft.plan))
    if request.precision.is_weight_only:
        draft = fit(weights_space, draft, request, evaluator)
    elif request.precision.is_quantised:
        draft = fit(quantised_space, draft, request, evaluator)
    if request.precision.is_quantised:
        draft = with_float_weights_noted(draft)
    if request.half_ladder is not None:
        draft = fit(half_space, draft, request, evaluator)
    draft = with_chosen_compute_types(draft, request)
    if searches and has_compute_choices(draft, request):
        draft = fit(compute_type_space, draft, request, evaluator)
    if evaluator is not None:
        draft = draft.noting(*branch_notes(source, evaluator, draft.score, request.tolerance))
    return replace(draft, plan=with_formats(draft.plan))


def replay(source: ir.Model, plan: Plan, request: Request, evaluator: Evaluator | None) -> Draft:
    """Apply a plan as it stands, and measure the result on every sample."""
    model = apply(source, plan)
    score = None
    notes = []
    if evaluator is not None:
        evaluator = following_branches(evaluator, source, request.emulator)
        score = evaluator.score(request.emulator.later(model), activity="Measuring the result", fresh=True)
        notes = branch_notes(source, evaluator, score, request.tolerance)
    check = None if request.runtime is None else request.runtime.check(model, request.emulator, evaluator)
    draft = Draft(plan, Lazy.of(model), score, held_back=False, runtime_check=check, notes=tuple(notes))
    return _with_blame(draft, source, request, evaluator)


def _with_blame(draft: Draft, source: ir.Model, request: Request, evaluator: Evaluator | None) -> Draft:
    if request.runtime is None or draft.runtime_check is None:
        return draft
    check = request.runtime.with_blame(draft.runtime_check, source, request.emulator, evaluator)
    return replace(draft, runtime_check=check)
