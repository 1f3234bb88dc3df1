"""The decisions that come before any search, and leave the float32 result as it is: opset, folds, fusions, masks."""

from dataclasses import replace

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.floats import FLOAT16, FloatFormat, peak, spell
from lowcast.graph import walk
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.lowering.check_masks import masks_change_outputs
from lowcast.lowering.check_preparation import check_preparation
from lowcast.lowering.dimensions import renaming_note, true_dimensions
from lowcast.lowering.draft import Draft
from lowcast.lowering.opsets import choose_opset
from lowcast.lowering.pins import PINNED
from lowcast.lowering.request import Request
from lowcast.lowering.rules.fusions import choose_fusions
from lowcast.lowering.rules.overflow import HEADROOM
from lowcast.lowering.static import fixed_inputs_notes, with_static_shapes
from lowcast.lowering.weight_forms import with_weight_forms
from lowcast.passes.apply import prepare
from lowcast.passes.batchnorm import can_fold
from lowcast.passes.masks import find_masks
from lowcast.passes.static import make_static
from lowcast.passes.tidy import tidy
from lowcast.passes.widen import half_type_of_matrices, half_types_in, widen_halves
from lowcast.plan import Choice, Mask, Plan
from lowcast.runtime.tasks import Lazy


def first_draft(source: ir.Model, request: Request, evaluator: Evaluator | None) -> Draft:
    """Return the prepared float32 model, with a plan that lowers all of it."""
    plan = _outline(source, request, evaluator)
    plan = replace(plan, dimensions=true_dimensions(source, request.emulator.literal, evaluator))
    notes = [renaming_note(plan.dimensions)] if plan.dimensions else []
    notes += fixed_inputs_notes(plan, source, request.target.name)
    if plan.widens and request.rest is None:
        notes.append(
            f"What is not quantised computes in float32, where the source has {' and '.join(plan.widens)}. "
            "Give --rest to take it to 16 bits."
        )
    prepared = prepare(source, plan)
    emulator = request.emulator.literal
    if evaluator is not None and plan.masks and masks_change_outputs(prepared, source, plan, emulator, evaluator):
        plan = replace(plan, masks={})
        prepared = prepare(source, plan)
        notes.append("Masks keep their values, since smaller ones change the output, as where a whole row is masked.")
    notes += check_preparation(source, request.source_file, plan, prepared, emulator, evaluator)
    return Draft(plan, Lazy.of(prepared), notes=tuple(notes))


def _outline(source: ir.Model, request: Request, evaluator: Evaluator | None) -> Plan:
    model = source.clone()
    widens = half_types_in(source) if request.precision.is_quantised else ()
    if widens:
        widen_halves(model, widens)
    tidy(model)
    results = {name: Choice(precision, PINNED) for name, precision in request.pins.results.items()}
    plan = Plan(request.ladder, results=results)
    if request.target.static_shapes:
        plan = with_static_shapes(plan, model, request.emulator.literal, evaluator)
        make_static(model, plan.shapes, plan.constants)
    flow = walk.Flow(model.graph)
    foldable = [name_of(node) for node in flow.nodes if can_fold(node) and node.name not in request.pins.precisions]
    plan = replace(
        plan,
        widens=widens,
        stores_matrices_in=half_type_of_matrices(source) if widens else "",
        lower_io=request.lower_io and request.rest is None,
        folds=tuple(foldable) if request.recipe.folds_batch_norms else (),
        fusions=choose_fusions(model, request),
        explicit_defaults=request.target.explicit_defaults,
    )
    plan = with_weight_forms(plan, model, request)
    if request.precision.is_quantised:
        plan = replace(plan, scheme=request.scheme, masks=_softer_masks(flow, FLOAT16))
    else:
        plan = replace(plan, masks=_softer_masks(flow, request.precision.activations.as_float))
    return replace(plan, opset=choose_opset(model, plan, request))


def _softer_masks(flow: walk.Flow, float_format: FloatFormat) -> dict[str, Mask]:
    """Cut each mask near the format's limit down to where exp(-x) is still 0, and a score can be added."""
    magnitude = 1e4 if float_format.has_short_range else 1e37
    masks = {}
    for value in find_masks(flow, float_format.largest / HEADROOM):
        if is_float32(value) and (array := walk.array_of(value)) is not None:
            masks[name_of(value)] = Mask(magnitude, f"a Softmax mask of magnitude {spell(peak(array))}")
    return masks
