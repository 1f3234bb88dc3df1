"""Apply a plan to a model: a pure function of the two, made of named passes."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from lowcast.formats.floats import HALF_FORMATS
from lowcast.graph import walk
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.opset import at_opset, opset_of
from lowcast.graph.schemas import is_float32, touches_float32, why_not
from lowcast.graph.tensors import dtype_of
from lowcast.passes.adopt import adopt
from lowcast.passes.batchnorm import can_fold, fold_batch_norms
from lowcast.passes.casts import lower_types
from lowcast.passes.compute_types import set_compute_types
from lowcast.passes.masks import soften_masks
from lowcast.passes.quantise import quantise
from lowcast.passes.rescale import rescale
from lowcast.passes.smooth import smooth
from lowcast.passes.tidy import tidy
from lowcast.plan import FULL, Plan
from lowcast.support.errors import InputError, did_you_mean

Step = tuple[str, ir.Model]
"""A pass's name and the model after it. The next pass edits that same object."""


def apply(source: ir.Model, plan: Plan) -> ir.Model:
    return finish(prepare(source, plan), plan)


def prepare(source: ir.Model, plan: Plan) -> ir.Model:
    """The float32 model to whose nodes the plan's choices refer."""
    return list(_preparing(source, plan))[-1][1]


def finish(prepared: ir.Model, plan: Plan) -> ir.Model:
    """The lowered model. A search calls this once for each trial."""
    return list(_finishing(prepared.clone(), plan))[-1][1]


def steps(source: ir.Model, plan: Plan) -> Iterator[Step]:
    """`apply`, one pass at a time."""
    model = source
    for name, model in _preparing(source, plan):
        yield name, model
    yield from _finishing(model, plan)


def lowered_nodes(prepared: ir.Model, plan: Plan) -> list[ir.Node]:
    dtype, opset, kept = dtype_of(HALF_FORMATS[plan.precision]), opset_of(prepared), plan.kept
    return [
        node
        for node in walk.nodes(prepared.graph)
        if node.name not in kept and touches_float32(node) and why_not(node, dtype, opset) is None
    ]


def _preparing(source: ir.Model, plan: Plan) -> Iterator[Step]:
    model = at_opset(source, plan.opset)
    yield "raise_opset", model
    tidy(model)
    yield "tidy", model
    _require(plan.folds, _names(model, can_fold), "foldable BatchNormalization")
    fold_batch_norms(model, set(plan.folds))
    yield "fold_batch_norms", model
    _require(plan.masks, {walk.name_of(v) for v in walk.constants(model.graph) if is_float32(v)}, "float32 constant")
    soften_masks(model, plan.masks)
    yield "soften_masks", model
    if plan.precision not in HALF_FORMATS:
        adopt(model, plan.scheme)
        yield "adopt_quantisers", model
        readers = [name for first, entry in plan.smoothing.items() for name in (first, *entry.also)]
        _require(readers, _names(model, lambda node: op(node) in BILINEAR), "matrix op")
        smooth(model, plan.smoothing, plan.scheme)
        yield "smooth", model


def _finishing(model: ir.Model, plan: Plan) -> Iterator[Step]:
    _require(plan.nodes, _names(model, lambda _: True), "node")
    set_compute_types(model, {name: each.type for name, each in plan.compute.items()})
    if plan.precision not in HALF_FORMATS:
        yield from _quantising(model, plan)
        return
    _require(plan.rescales, _names(model, lambda node: op(node) in BILINEAR and touches_float32(node)), "matrix op")
    # ResolvedComputeType before rescaling, so that the multiplications which it adds stay in float32.
    names = {walk.name_of(node) for node in lowered_nodes(model, plan)}
    for name in plan.nodes.keys() - plan.kept - names:
        raise InputError(f"The plan puts '{name}' in {plan.precision}, which that node cannot take. Remove the entry.")
    rescale(model, {name: entry for name, entry in plan.rescales.items() if name in names})
    yield "rescale", model
    lower_types(model, names, HALF_FORMATS[plan.precision], lower_io=plan.lower_io)
    yield "lower_types", model


def _quantising(model: ir.Model, plan: Plan) -> Iterator[Step]:
    if opset_of(model) < opset_for(plan):
        model = at_opset(model, opset_for(plan))
    quantise(model, plan)
    yield "quantise", model
    if plan.rest is not None:
        yield from steps(model, plan.rest)


def opset_for(plan: Plan) -> int:
    """13 has a scale for each channel; 21 has blocks, and all the other types."""
    return 13 if {plan.precision, *(choice.precision for choice in plan.nodes.values())} <= {"int8", FULL} else 21


def _names(model: ir.Model, wanted: Callable[[ir.Node], bool]) -> set[str]:
    return {walk.name_of(node) for node in walk.nodes(model.graph) if wanted(node)}


def _require(names: Iterable[str], known: set[str], what: str) -> None:
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or " Was the plan made for another model?"
            raise InputError(f"The plan names '{name}', but the model has no such {what}.{hint}")
