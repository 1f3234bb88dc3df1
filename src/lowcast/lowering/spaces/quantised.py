"""The space of quantised precisions. The model is calibrated, and each node may then climb the ladder to float32."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.reach import macs_per_call
from lowcast.formats.floats import FLOAT16
from lowcast.formats.precisions import FULL, Precision
from lowcast.graph import walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import BILINEAR, is_heavy, op
from lowcast.graph.qdq import data_values, inherited_grids, is_dequantiser
from lowcast.graph.qdq_fusion import NEVER_FUSED, Obstacle
from lowcast.graph.sharing import shared_weights
from lowcast.graph.tensors import weight_count
from lowcast.graph.walk import name_of
from lowcast.graph.weights_only import weight_inputs
from lowcast.lowering.calibration.calibrate import calibrate
from lowcast.lowering.calibration.refine import needlessly_smoothed, with_refined_ranges
from lowcast.lowering.calibration.streams import with_smoothed_streams
from lowcast.lowering.calibration.wide import calibrated_for_widths
from lowcast.lowering.draft import Draft
from lowcast.lowering.opsets import rungs_within_opset
from lowcast.lowering.pins import PINNED
from lowcast.lowering.request import Request
from lowcast.lowering.rules.limits import choices_within, limited_rungs
from lowcast.lowering.rules.mask_ranges import with_masks_in_range
from lowcast.lowering.rules.structure import structural_risks
from lowcast.lowering.space import Space, blocks_of, plan_with_precisions
from lowcast.lowering.speed import quicker_forms, with_dynamic_layers
from lowcast.passes.apply import with_quantisation
from lowcast.passes.dynamic import can_be_dynamic
from lowcast.passes.grids import ActivationGrids, fits_blocks
from lowcast.passes.pack import matrices_in_blocks
from lowcast.passes.placement import came_quantised, quantisable_nodes
from lowcast.passes.quantise import placement_of, quantised_nodes
from lowcast.plan import Choice, Plan, Range, named_precisions
from lowcast.runtime.profile import Profile
from lowcast.support.errors import InputError, some_of
from lowcast.targets.scheme import Scheme

ADDED_BY_SMOOTHING = "added by smoothing"
"""The reason that a plan gives."""


def quantised_space(draft: Draft, request: Request, evaluator: Evaluator | None, samples: Sequence[int]) -> Space:
    """Calibrate and refine. Where refinement makes strong smoothing needless, do both again and keep the better."""
    space = _refined_space(draft, request, evaluator, samples)
    layers = needlessly_smoothed(space)
    if not layers or not space.first_score.samples:
        return space
    request = replace(request, recipe=replace(request.recipe, finer_inputs=layers))
    again = _refined_space(draft, request, evaluator, samples)
    if again.first_score.samples and again.first_score.relative_noise < space.first_score.relative_noise:
        return again
    return space


def _refined_space(draft: Draft, request: Request, evaluator: Evaluator | None, samples: Sequence[int]) -> Space:
    scheme, emulator = request.target.quantisation, request.emulator.literal
    if evaluator is not None:
        draft = with_smoothed_streams(draft, request, evaluator, samples)
    quantisable = quantisable_nodes(draft.model.value.graph, request.precision, scheme)
    draft = draft.noting(*_check_pins(quantisable, request))
    limited = limited_rungs(draft.model.value, quantisable, request)
    draft = _choosing(draft, _decided_beforehand(draft.model.value, quantisable, request))
    draft = _choosing(draft, choices_within(limited, draft.plan))
    draft = replace(draft, macs=macs_per_call(draft.model.value, emulator, evaluator))
    quicker = quicker_forms(draft, request, evaluator)
    draft = replace(draft, plan=quicker.added_to(draft.plan))
    if evaluator is None:
        unseen = Choice(FULL, "there is no data to calibrate it on")
    else:
        unseen = Choice(FULL, "no sample reaches it, or its input changes shape within a loop")
        calibrated = partial(_calibrated, evaluator=evaluator, samples=samples)
        if scheme.has_floats:
            draft = calibrated(draft, request)
        else:
            draft = with_masks_in_range(calibrated_for_widths(draft, request, calibrated))
    model = draft.model.value
    draft = _choosing(draft, dict.fromkeys(_uncalibrated(model, draft.plan), unseen))
    quantised = quantised_nodes(model, draft.plan)
    draft = replace(draft, quantised=frozenset(map(name_of, quantised)))

    forced = request.pins.forced
    free = [node for node in quantised if node.name not in forced and not came_quantised(node)]
    if not free and not forced:
        draft = draft.noting(_why_nothing_is_free(model, request))
    rungs = rungs_within_opset(request)
    options = {name_of(node): _options(node, rungs, draft.plan) for node in free}
    # Weights in blocks are nearly as exact as float32, at a quarter of the size.
    known = named_precisions(draft.plan)
    has_exact_rung = any(known[name].is_weight_only for each in options.values() for name in each[1:])
    space = Space(
        draft,
        options=options | {name: each.options for name, each in limited.items() if name in options},
        costs=_costs(free, draft),
        plan=partial(plan_with_precisions, draft.plan),
        apply=with_quantisation,
        blocks=blocks_of(draft, emulator, evaluator, _borrowed_ranges(model, draft.plan)),
        forced=forced,
        last_resort=has_exact_rung or (not scheme.has_floats and len(rungs) > 2),
        runs_in_onnxruntime=scheme.placement == "kernels",
    )
    if evaluator is not None and (dynamic := with_dynamic_layers(space, quicker, request, evaluator, samples)):
        return dynamic
    recipe = request.recipe
    refines = recipe.uses("refinement") and recipe.method == "mse" and request.precision.clips_activations
    if evaluator is not None and free and refines:
        return with_refined_ranges(space, request, evaluator, samples)
    return space


def _options(node: ir.Node, rungs: tuple[str, ...], plan: Plan) -> tuple[str, ...]:
    """The rungs that the node can take. One without quantised activations has none to widen, and goes to float32."""
    if _stores_only(node, plan.scheme):
        return rungs[0], FULL
    known = named_precisions(plan)
    if known[plan.precision].is_weight_only:
        return rungs
    first = plan.precision_of(name_of(node))
    if known[first].activations.dynamic:
        rungs = rungs[rungs.index(first) :]
    return tuple(name for name in rungs if _can_take(node, known[name], plan.scheme))


def _can_take(node: ir.Node, precision: Precision, scheme: Scheme) -> bool:
    """Only dense layers have kernels that quantise at run time. One that shares its weights would store them twice."""
    if precision.is_weight_only and can_be_dynamic(node):
        layer = Layer(node)
        inputs = layer.weight.shape[1 - layer.output_axis]
        return layer.owns_weight and fits_blocks(inputs, precision.weights, scheme.blocks)
    return can_be_dynamic(node) or not (precision.activations.dynamic or precision.is_weight_only)


def _stores_only(node: ir.Node, scheme: Scheme) -> bool:
    """Whether quantising the node changes how its weights are stored, and nothing else."""
    return scheme.has_floats and (is_table(node) or bool(weight_inputs(node)))


def _calibrated(draft: Draft, request: Request, evaluator: Evaluator, samples: Sequence[int]) -> Draft:
    """Calibrate all but the matrices in blocks, which have no ranges and are fitted by `spaces/weights.py`."""
    model, plan = draft.model.value, draft.plan
    matrices = matrices_in_blocks(model.graph, quantised_nodes(model, plan), plan.scheme.blocks)
    others = _choosing(draft, {name_of(node): Choice(FULL) for matrix in matrices for node in matrix.readers})
    draft = calibrate(others, request.recipe, request.emulator.literal, evaluator, samples)
    draft = replace(draft, plan=replace(draft.plan, nodes=plan.nodes))
    if plan.scheme.has_floats:
        return draft
    before = {node.name for node in walk.nodes(model.graph)}
    added = [name_of(node) for node in walk.nodes(draft.model.value.graph) if node.name not in before]
    return _choosing(draft, dict.fromkeys(added, Choice(rungs_within_opset(request)[-2], ADDED_BY_SMOOTHING)))


def _choosing(draft: Draft, choices: dict[str, Choice]) -> Draft:
    return replace(draft, plan=plan_with_precisions(draft.plan, choices))


def _check_pins(quantisable: list[ir.Node], request: Request) -> list[str]:
    """Refuse a node that was forced by name and cannot obey, and return a note on any other pin without effect."""
    names = set(map(name_of, quantisable))
    if unable := sorted(request.pins.named - names):
        raise InputError(
            f"'{unable[0]}' cannot be forced into {request.ladder}: the target does not quantise that node."
        )
    idle = request.pins.precisions.keys() - names
    if request.rest is not None:
        idle -= request.pins.kept
    if not idle:
        return []
    listed = some_of(f"'{name}'" for name in sorted(idle))
    return [f"The pin on {listed} has no effect: the target gives such a node no precision of its own."]


def _decided_beforehand(model: ir.Model, quantisable: list[ir.Node], request: Request) -> dict[str, Choice]:
    """The precisions that the structure, the user's pins and the target settle without any data."""
    choices = {}
    rungs = rungs_within_opset(request)
    if not request.target.quantisation.has_floats and len(rungs) > 2:
        # What 16-bit floats cannot hold, the narrowest integers cannot either.
        light = {node for node in quantisable if not is_heavy(node)}
        risks = structural_risks(walk.Flow(model.graph), Profile(), FLOAT16)
        choices = {name_of(node): Choice(rungs[1], reason) for node, reason in risks if node in light}
    must_fuse = request.target.quantisation.placement == "kernels" and request.precision.sums_in_int32
    for node in quantisable:
        if node.op_type in request.target.float32_ops:
            choices[name_of(node)] = Choice(FULL, f"the target has only a float32 {node.op_type}")
        elif node.name in request.pins.precisions:
            choices[name_of(node)] = Choice(request.pins.precisions[name_of(node)], PINNED)
        elif must_fuse and op(node) in NEVER_FUSED and not came_quantised(node):
            choices[name_of(node)] = Choice(FULL, Obstacle.NO_KERNEL.value)
    return choices


def _uncalibrated(model: ir.Model, plan: Plan) -> list[str]:
    """The nodes that read an activation for which the plan has no grid."""
    placement = placement_of(model, plan)
    grids = ActivationGrids(model, plan, placement)
    reads = [(node, walk.inputs_of(node)[index]) for node, index in placement.operands if op(node) in BILINEAR]
    if not plan.ranges:  # without data, only the model's own grids are known
        light = [node for node in quantised_nodes(model, plan) if op(node) not in BILINEAR and not is_table(node)]
        light = [node for node in light if not _stores_only(node, plan.scheme)]
        reads += [(node, value) for node in light for value in data_values(node)]
    return [
        name_of(node)
        for node, value in reads
        if value.const_value is None and not is_dequantiser(value.producer()) and grids.range_of(value) is None
    ]


def _borrowed_ranges(model: ir.Model, plan: Plan) -> dict[str, Range]:
    """The ranges of tensors that take their grid from another, which a cut through the model may leave behind."""
    placement = placement_of(model, plan)
    grids = ActivationGrids(model, plan, placement)
    borrowing = [*placement.shared, *inherited_grids(model.graph)]
    ranges = {name_of(value): grids.range_of(value) for value in borrowing if value.name not in plan.ranges}
    return {name: found for name, found in ranges.items() if found is not None}


def _why_nothing_is_free(model: ir.Model, request: Request) -> str:
    if any(map(is_dequantiser, walk.nodes(model.graph))):
        return "All that the target quantises was quantised already, and keeps its types and scales."
    return f"Nothing in the model can take {request.ladder}, so it stays in float32."


def _costs(nodes: list[ir.Node], draft: Draft) -> dict[str, float]:
    """What widening each node costs: its share of the multiply-adds, and of the weights.

    A layer's multiply-adds mostly stand for its weights too. Those of a table do not. Nor do those of one reader of a
    shared weight, which may hardly ever run and still leaves the whole weight in float.
    """
    sharers = {
        reader.node: len(weight.readers)
        for weight in shared_weights(draft.model.value.graph)
        for reader in weight.readers
        if 2 * math.prod(reader.view.shape) > weight_count(reader.node)  # and is no mere bias
    }
    total_macs = sum(draft.macs.values()) or 1.0
    total_weights = sum(weight_count(node) / sharers.get(node, 1) for node in nodes) or 1
    costs = {}
    for node in nodes:
        arithmetic = draft.macs.get(name_of(node), 0.0) / total_macs
        storage = weight_count(node) / total_weights * (0.5 if is_table(node) or node in sharers else 0.05)
        costs[name_of(node)] = arithmetic + storage + 1e-4
    return costs
