"""`lower`: take a model to low precision, within a tolerance."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from lowcast.api.bundles import Bundle, open_bundle
from lowcast.api.command import command
from lowcast.api.in_turn import lower_in_turn
from lowcast.api.lowered import LowerResult
from lowcast.api.outputs import Outputs, plan_beside
from lowcast.api.runtimes import NO_TARGET, target_for, with_runtime
from lowcast.api.shared import dataset_of, emulator_for, tolerance_of
from lowcast.data.folders import MAIN, is_model_folder
from lowcast.data.samples import DataSource
from lowcast.evaluate.dataset import Dataset
from lowcast.evaluate.evaluation import Evaluation, Reference
from lowcast.evaluate.evaluator import Metric
from lowcast.evaluate.tolerance import Tolerance
from lowcast.extensions.paddle.export import export_if_paddle
from lowcast.extensions.paddle.layer import PaddleLayer
from lowcast.extensions.paddle.options import PaddleOptions
from lowcast.extensions.paddle.reference import reference_for
from lowcast.formats.precisions import LADDERS
from lowcast.graph import walk
from lowcast.graph.load import Loaded, ModelSource
from lowcast.graph.ops import op
from lowcast.graph.qdq import is_dequantiser
from lowcast.graph.schemas import touches_float32
from lowcast.lowering.pins import PinPatterns
from lowcast.lowering.request import Recipe, Request, check_request
from lowcast.passes.compute_types import set_compute_types
from lowcast.passes.widen import half_types_in
from lowcast.plan import Plan
from lowcast.runtime.tasks import Executor, open_executor
from lowcast.support.errors import InputError, UnknownOpError, did_you_mean
from lowcast.support.files import PathLike, paths_among
from lowcast.targets.resolver import Setting


@command
def lower(
    model: ModelSource | PaddleLayer,
    output: PathLike | None = None,
    *,
    precision: str | None = None,
    data: DataSource | None = None,
    target: PathLike = NO_TARGET,
    min_sqnr: float | None = None,
    min_cosine: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
    task: str | None = None,
    labels: Sequence[Any] | None = None,
    state: Mapping[str, str] | None = None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    max_kl: float | None = None,
    max_megabytes: float | None = None,
    widen: bool = True,
    plan: Plan | PathLike | None = None,
    keep_nodes: Collection[str] = (),
    keep_ops: Collection[str] = (),
    force_nodes: Collection[str] = (),
    force_ops: Collection[str] = (),
    lower_io: bool = False,
    rest: str | None = None,
    calibration: str | None = None,
    skip: Collection[str] = (),
    compute_type: Setting | None = None,
    node_compute_types: Mapping[str, str] | None = None,
    scheduler: str | None = None,
    input_spec: object = None,
    paddle_python: PathLike | None = None,
    black_list: Collection[str] = (),
    white_list: Collection[str] = (),
    keep_io_types: bool | None = None,
) -> LowerResult:
    """Lower a float32 model, widening as little of it as the tolerance allows.

    `model` may be a folder of graphs with their configs and tokenizer. `output` is then a folder too, and `data` may
    be raw text, a table, images or audio. `labels` holds each sample's right answer, where the data does not. `state`
    maps each input that is fed back to the output that feeds it.

    With `output`, the model is written there and its plan beside it, whatever the verdict. With `plan`, that plan is
    applied and measured, and nothing is searched. Without `data` the verdict is "unverified". `scheduler` is the
    address of a Dask cluster to search on.

    The result must also pass in the target's own runtime, where that is installed. With no `target` it must pass in
    this machine's ONNX Runtime, while with "generic" the emulator alone judges it.

    The last five arguments are for a Paddle model: a saved one, or a live layer with its `input_spec`.
    """
    paddle = PaddleOptions(input_spec, paddle_python, black_list, white_list, keep_io_types)
    pins = PinPatterns(*map(_listed, (keep_nodes, keep_ops, force_nodes, force_ops)))
    replayed = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
    ladder = _ladder(precision, replayed)
    asked = tolerance_of(min_sqnr, min_cosine, metric, min_metric, min_agreement, max_drop, max_kl)
    request = Request(
        ladder,
        emulator_for(target_for(target, ladder), compute_type),
        asked,
        recipe=Recipe(calibration, frozenset(_listed(skip))),
        rest=rest,
        widen=widen,
        max_megabytes=max_megabytes,
    )
    request = replace(request, lower_io=paddle.lowers_io(lower_io, has_halves=request.half_ladder is not None))
    shaping = pins, request.lower_io, node_compute_types, rest, calibration, skip, black_list, white_list
    if replayed is not None and any(shaping):
        raise InputError("A plan is replayed as it stands, so no option that shapes one can go with it. Edit the plan.")
    check_request(request)
    request = with_runtime(request, target_given=target is not NO_TARGET)

    export = None
    if is_model_folder(model):
        paddle.refuse()
    else:
        export = export_if_paddle(model, paddle, lower_io=request.lower_io, plan=replayed)
    source = Bundle({MAIN: export.source}) if export else open_bundle(cast(ModelSource, model))
    inputs = [*source.files, *paths_among(data, plan, target)]
    outputs = Outputs.claim(output, source, inputs, plan, exports=export is not None)
    plans = _plans(source, replayed, plan)
    must_calibrate = replayed is None and request.precision.needs_calibration
    for graph in source.graphs.values():
        _check_source(graph, ladder, lacks_data=must_calibrate and data is None)
    dataset = dataset_of(source, data, task, labels, state, asked)
    generates = dataset is not None and dataset.is_generative
    request = replace(request, tolerance=asked or Tolerance.usual_for(LADDERS[ladder], generates=generates))
    if generates and replayed is None:
        request = request.for_generation()
    pinned = pins.resolve_each(source.models, request.ladder)
    notes = [*source.notes, *outputs.notes, *(note for each in pinned.values() for note in each.notes)]
    notes += set_compute_types(source.main.model, node_compute_types or {})

    with open_executor(scheduler, outputs.model) as executor:
        if export is None:
            reference = _own_reference(source, dataset, request, metric, executor, required=must_calibrate)
        else:
            outputs.write_export(source.main)
            reference = reference_for(export, dataset, request.emulator.literal, request.tolerance, metric, executor)
            pinned = {MAIN: pinned[MAIN].over(export.listed.pins(ladder))}
        request = replace(request, widen=widen and reference.reachable)
        lowered = lower_in_turn(source, request, reference.evaluation, pinned, plans)
        notes += [*(dataset.notes if dataset else ()), *reference.notes]
        notes = [*executor.notes, *notes, *lowered.whole.notes]
        whole = replace(lowered.whole, precision=ladder, notes=tuple(dict.fromkeys(notes)))
        return outputs.write(whole, lowered.graphs, source)


def _listed(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _ladder(asked: str | None, plan: Plan | None) -> str:
    name = asked or (plan.precision if plan else "")
    if name not in LADDERS:
        raise InputError(f"Give --precision as one of {', '.join(LADDERS)}.{did_you_mean(name, LADDERS)}")
    if plan is not None and plan.precision != name:
        raise InputError(f"The plan is for {plan.precision}, not {name}. Leave out --precision to replay it.")
    return name


def _check_source(source: Loaded, ladder: str, *, lacks_data: bool) -> None:
    nodes = walk.nodes(source.model.graph)
    if not any(touches_float32(node) and op(node) != "Cast" for node in nodes):
        nothing = f"{source.label} computes nothing in float32, so there is nothing to lower"
        if not half_types_in(source.model):
            raise InputError(f"{nothing}. Give its source.")
        if not LADDERS[ladder].start.is_quantised:
            raise InputError(f"{nothing} to {ladder}. Give its source, or ask for a quantised precision such as int8.")
    if lacks_data and not any(map(is_dequantiser, nodes)):  # a quantised model brings its own ranges
        raise InputError(f"{ladder} needs samples to calibrate on. Give --data; 32 real ones are enough.")


def _plans(source: Bundle, main: Plan | None, given: Plan | PathLike | None) -> dict[str, Plan]:
    """The plan to replay for each graph, or none."""
    if main is None:
        return {}
    others = [role for role in source.graphs if role != MAIN]
    if others and not paths_among(given):
        raise InputError(f"{source.label} has a plan for each graph. Give the path of its main plan, not a Plan.")
    return {MAIN: main} | {role: Plan.load(plan_beside(paths_among(given)[0], role)) for role in others}


def _own_reference(
    source: Bundle,
    dataset: Dataset | None,
    request: Request,
    metric: Metric | None,
    executor: Executor,
    *,
    required: bool,
) -> Reference:
    """Take the source's own answers in the emulator. A model with an unknown op goes on without, unless `required`."""
    if dataset is None:
        return Reference(None)
    emulator = request.emulator.literal
    try:
        return Reference(Evaluation.against(source.graphs, source.configs, dataset, emulator, metric, executor))
    except UnknownOpError as error:
        if required:
            raise
        return Reference(
            None, notes=(f"The samples were not used, so only structural rules protect the result. {error}",)
        )
