"""Apply a plan to a model: a pure function of the two, made of named passes.

The passes fall into four steps, and a search repeats only the step whose decisions it varies:
prepare the float32 model, quantise nodes, cast nodes to 16-bit floats, and record compute types.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import AddDefaultAttributesPass

from lowcast.formats.format import Format
from lowcast.formats.precisions import DEFAULT_SUMS, FULL, LADDERS
from lowcast.graph import walk
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.opset import at_opset, opset_of
from lowcast.graph.schemas import is_float32, touches_float32, why_not
from lowcast.graph.sharing import mark_readers, unmark_readers
from lowcast.graph.tensors import dtype_of
from lowcast.graph.walk import name_of
from lowcast.passes.adopt import adopt
from lowcast.passes.batchnorm import can_fold, fold_batch_norms
from lowcast.passes.block_scales import narrow_block_scales
from lowcast.passes.casts import lower_types
from lowcast.passes.compute_types import set_compute_types
from lowcast.passes.dimensions import rename_dimensions
from lowcast.passes.fold_views import fold_views, foldable_views
from lowcast.passes.fuse import fuse_patterns
from lowcast.passes.masks import soften_masks
from lowcast.passes.quantise import opset_for, quantise, quantised_nodes
from lowcast.passes.rescale import rescale
from lowcast.passes.smooth import smooth
from lowcast.passes.split import split_operands
from lowcast.passes.static import make_static
from lowcast.passes.store_once import prevent_repacking, store_once
from lowcast.passes.streams import smooth_streams
from lowcast.passes.tidy import tidy
from lowcast.passes.unfuse import can_unfuse, unfuse
from lowcast.passes.vocabulary import cut_vocabularies, cuttable_nodes
from lowcast.passes.widen import store_weights_narrow, widen_halves
from lowcast.plan import Plan, default_precision, half_part, named_precisions, names_in_use
from lowcast.support.errors import InputError, did_you_mean

Step = tuple[str, ir.Model]
"""A pass's name and the model after it. The next pass edits that same object."""


def apply(source: ir.Model, plan: Plan) -> ir.Model:
    """Return the lowered model. The source is left as it is, and shares its unchanged weights with the result."""
    *_, (_, model) = steps(source, plan)
    return model


def steps(source: ir.Model, plan: Plan) -> Iterator[Step]:
    """Apply a plan one pass at a time, checking that everything it names exists."""
    if plan.rest is None or plan.formats:
        yield from _all_passes(source, plan)
        return
    # In version 1, `rest` is a whole plan of its own for the quantised model.
    model = source
    for name, model in _all_passes(source, replace(plan, rest=None)):
        yield name, model
    yield from _all_passes(model, plan.rest)


def prepare(source: ir.Model, plan: Plan) -> ir.Model:
    """Return the float32 model to whose nodes and tensors the plan's choices refer."""
    *_, (_, model) = preparing_passes(source, plan)
    return model


def with_quantisation(prepared: ir.Model, plan: Plan) -> ir.Model:
    """Return a copy with the plan's Q/DQ nodes and integer weights."""
    model = at_opset(prepared, opset_for(plan))
    quantise(model, plan)
    split_operands(model, plan.ranges)
    if plan.shares_weights:
        store_once(model)
        prevent_repacking(model)
    unmark_readers(model.graph)
    if plan.widens:
        store_weights_narrow(model, plan.widens, plan.stores_matrices_in)
    return model


def with_half_floats(model: ir.Model, plan: Plan, quantised: Collection[str] = ()) -> ir.Model:
    """Return a copy in which nodes have the plan's 16-bit floats. `quantised` names the nodes that were quantised."""
    model = model.clone()
    for _ in _casting_passes(model, plan, quantised):
        pass
    return model


def with_compute_types(model: ir.Model, plan: Plan) -> ir.Model:
    """Return a copy whose matrix ops have the plan's compute types."""
    model = model.clone()
    _record_compute_types(model, plan)
    return model


def _all_passes(source: ir.Model, plan: Plan) -> Iterator[Step]:
    model = source
    for name, model in preparing_passes(source, plan):
        yield name, model
    known = named_precisions(plan)
    _require(names_in_use(plan), known.keys(), "precision")
    nodes = {name_of(node) for node in walk.nodes(model.graph)}
    quantised: set[str] = set()
    if any(known[name].is_quantised for name in names_in_use(plan)):
        quantised = {name_of(node) for node in quantised_nodes(model, plan)}
        model = with_quantisation(model, plan)
        yield "quantise", model
    _require_quantised_where_asked(plan, quantised, nodes)
    # Nodes that quantising added may have precisions too.
    nodes |= {name_of(node) for node in walk.nodes(model.graph)}
    _require([*plan.nodes, *plan.results, *half_part(plan).nodes], nodes, "node")
    matrix_ops = [node for node in walk.nodes(model.graph) if op(node) in BILINEAR and touches_float32(node)]
    _require(half_part(plan).rescales, set(map(name_of, matrix_ops)), "matrix op")
    for name in _casting_passes(model, plan, quantised):
        yield name, model
    _record_compute_types(model, plan)


def preparing_passes(source: ir.Model, plan: Plan) -> Iterator[Step]:
    """Prepare the float32 model one pass at a time."""
    model = at_opset(source, plan.opset)
    yield "raise_opset", model
    if plan.dimensions:
        _require(plan.dimensions, set(map(name_of, [*model.graph.inputs, *model.graph.outputs])), "input or output")
        rename_dimensions(model, plan.dimensions)
        yield "rename_dimensions", model
    if plan.widens:
        widen_halves(model, plan.widens)
        yield "widen_halves", model
    tidy(model)
    yield "tidy", model
    if plan.shapes or plan.constants:
        make_static(model, plan.shapes, plan.constants)
        yield "make_static", model
    if plan.fusions:
        fuse_patterns(model, plan.fusions)
        yield "fuse_patterns", model
    if plan.views:
        _require(plan.views, foldable_views(model, casts=True), "view of a weight")
        fold_views(model, set(plan.views))
        yield "fold_views", model
    if plan.cuts:
        _require(plan.cuts, set(map(name_of, cuttable_nodes(model))), "lookup or head")
        cut_vocabularies(model, plan.cuts)
        yield "cut_vocabularies", model
    if plan.unfused:
        _require(plan.unfused, {name_of(node) for node in walk.nodes(model.graph) if can_unfuse(node)}, "fused op")
        unfuse(model, set(plan.unfused))
        yield "unfuse", model
    foldable = {name_of(node) for node in walk.nodes(model.graph) if can_fold(node)}
    _require(plan.folds, foldable, "foldable BatchNormalization")
    fold_batch_norms(model, set(plan.folds))
    yield "fold_batch_norms", model
    if plan.explicit_defaults:
        AddDefaultAttributesPass()(model)
        yield "write_defaults", model
    _require(
        plan.masks, {name_of(each) for each in walk.constants(model.graph) if is_float32(each)}, "float32 constant"
    )
    soften_masks(model, plan.masks, infinite=not plan.scheme.has_floats)
    yield "soften_masks", model
    if default_precision(plan).is_quantised:
        adopt(model, plan.scheme, shares_weights=plan.shares_weights)
        if plan.shares_weights:
            mark_readers(model.graph)
        yield "adopt_quantisers", model
        if plan.streams:
            smooth_streams(model, plan.streams, plan.scheme)
            yield "smooth_streams", model
        _require_smoothed_nodes(model, plan)
        smooth(model, plan.smoothing, plan.scheme)
        yield "smooth", model
    elif plan.shares_weights and store_once(model):
        yield "store_once", model


def _casting_passes(model: ir.Model, plan: Plan, quantised: Collection[str]) -> Iterator[str]:
    """Edit the model, and yield each pass's name after it."""
    # The nodes are chosen before rescaling, so that the multiplications which it adds stay in float32.
    by_format = _nodes_by_half_format(model, plan, quantised)
    if not by_format:
        return
    cast = {name for names in by_format.values() for name in names}
    rescale(model, {name: entry for name, entry in half_part(plan).rescales.items() if name in cast})
    yield "rescale"
    io_format = named_precisions(plan)[_float_default(plan)].activations
    for half, names in by_format.items():
        lower_types(model, names, half.as_float, lower_io=half_part(plan).lower_io and half == io_format)
    if any(each.is_weight_only for each in map(named_precisions(plan).get, names_in_use(plan)) if each):
        narrow_block_scales(model)
    yield "lower_types"


def _float_default(plan: Plan) -> str:
    """The precision of a node that is neither quantised nor listed."""
    if not default_precision(plan).is_quantised:
        return plan.precision
    return FULL if plan.rest is None else plan.rest.precision


def float32_precisions(plan: Plan) -> set[str]:
    """The names of the precisions whose nodes compute in float32, unless the plan's `rest` gives them 16 bits."""
    known = named_precisions(plan)
    in_blocks = {name for name, each in known.items() if each.is_weight_only and not each.activations.is_half}
    return {FULL, *in_blocks}


def _listed_precision(plan: Plan, node: str, quantised: Collection[str], in_float32: Collection[str]) -> str | None:
    """The precision that the plan gives to this very node, or None if it takes the default for floats."""
    if node in quantised and (plan.rest is None or plan.precision_of(node) not in in_float32):
        return plan.precision_of(node)
    choice = plan.nodes.get(node)
    if plan.rest is not None and (choice is None or choice.precision in in_float32):
        choice = plan.rest.nodes.get(node)
    return None if choice is None else choice.precision


def _nodes_by_half_format(model: ir.Model, plan: Plan, quantised: Collection[str]) -> dict[Format, set[str]]:
    known, default, opset = named_precisions(plan), _float_default(plan), opset_of(model)
    in_float32 = float32_precisions(plan)
    found: defaultdict[Format, set[str]] = defaultdict(set)
    if known[default].activations.is_half:
        found[known[default].activations] = set()  # inputs and outputs may take it even if no node does
    for node in walk.nodes(model.graph):
        name = name_of(node)
        listed = _listed_precision(plan, name, quantised, in_float32)
        precision = listed or default
        activations = known[precision].activations
        if not activations.is_half:
            continue
        if touches_float32(node) and why_not(node, dtype_of(activations.as_float), opset) is None:
            found[activations].add(name)
        elif listed and name not in quantised:
            raise InputError(f"The plan puts '{name}' in {precision}, which that node cannot take. Remove the entry.")
    return found


def _record_compute_types(model: ir.Model, plan: Plan) -> None:
    known = named_precisions(plan)
    sums = {name_of(n): known[plan.precision_of(name_of(n))].sums for n in walk.nodes(model.graph) if op(n) in BILINEAR}
    set_compute_types(model, {name: each for name, each in sums.items() if each != DEFAULT_SUMS})
    set_compute_types(model, {name: entry.type for name, entry in plan.compute.items()})


def _require_smoothed_nodes(model: ir.Model, plan: Plan) -> None:
    matrix_ops = {name_of(node) for node in walk.nodes(model.graph) if op(node) in BILINEAR}
    adds = {name_of(node) for node in walk.nodes(model.graph) if op(node) == "Add"}
    for name, entry in plan.smoothing.items():
        if entry.kind == "sum":
            _require([name, *entry.also], adds, "Add")
        else:
            _require([name, *entry.also], matrix_ops, "matrix op")


def _require_quantised_where_asked(plan: Plan, quantised: Collection[str], existing: Collection[str]) -> None:
    """The plan's own ladder is exempt: it applies only where it can, and version 1 let such entries pass."""
    known = named_precisions(plan)
    for name, choice in plan.nodes.items():
        on_ladder = choice.precision in (plan.precision, *LADDERS[plan.precision].wider)
        if name in existing and name not in quantised and known[choice.precision].is_quantised and not on_ladder:
            raise InputError(
                f"The plan puts '{name}' in {choice.precision}, which that node cannot take. Remove the entry."
            )


def _require(names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or " Was the plan made for another model?"
            raise InputError(f"The plan names '{name}', but the model has no such {what}.{hint}")
