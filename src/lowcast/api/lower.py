"""`lower`: take a model to low precision, within a tolerance."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

from lowcast.api.lowered import LowerResult, conclude
from lowcast.api.shared import (
    check_outputs,
    emulator_for,
    tolerance_of,
)
from lowcast.data.samples import DataSource, Samples
from lowcast.evaluate.evaluator import Evaluator, Metric
from lowcast.evaluate.tolerance import Tolerance
from lowcast.extensions.paddle.export import export_if_paddle
from lowcast.extensions.paddle.layer import PaddleLayer
from lowcast.extensions.paddle.options import PaddleOptions
from lowcast.extensions.paddle.reference import reference_for
from lowcast.formats.floats import HALF_FORMATS
from lowcast.formats.precisions import LADDERS
from lowcast.graph import walk
from lowcast.graph.load import Loaded, ModelSource, load
from lowcast.graph.ops import op
from lowcast.graph.qdq import is_dequantiser
from lowcast.graph.save import data_path, save
from lowcast.graph.schemas import touches_float32
from lowcast.lowering.calibrate import STEPS
from lowcast.lowering.calibration.ranges import METHODS
from lowcast.lowering.integer import Recipe
from lowcast.lowering.job import Job
from lowcast.lowering.pins import Pins
from lowcast.passes.compute_types import set_compute_types
from lowcast.plan import PRECISIONS, Plan
from lowcast.plan.files import arrays_path
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Executor, open_executor
from lowcast.runtime.workload import SingleCall
from lowcast.support.errors import InputError, UnknownOpError, did_you_mean
from lowcast.support.files import PathLike, paths_among, same_file
from lowcast.targets import Target
from lowcast.targets.resolver import Setting


def lower(
    model: ModelSource | PaddleLayer,
    output: PathLike | None = None,
    *,
    precision: str | None = None,
    data: DataSource | None = None,
    target: PathLike = "generic",
    min_sqnr: float | None = None,
    min_cosine: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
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

    With `output`, the model is written there and its plan beside it, whatever the verdict. With `plan`, that plan is
    applied and measured, and nothing is searched. Without `data` the verdict is "unverified". `scheduler` is the
    address of a Dask cluster to search on.

    The last five arguments are for a Paddle model: a saved one, or a live layer with its `input_spec`.
    """
    paddle = PaddleOptions(input_spec, paddle_python, black_list, white_list, keep_io_types)
    pins = Pins(*([each] if isinstance(each, str) else each for each in (keep_nodes, keep_ops, force_nodes, force_ops)))
    replayed = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
    # A search starts from the most exact compute types, and writes the ones that it picks into the nodes.
    emulator = emulator_for(target, compute_type, most_exact=plan is None and data is not None and widen)
    precision = _precision(precision, replayed, emulator)
    skip = [skip] if isinstance(skip, str) else list(skip)
    lower_io = paddle.lowers_io(lower_io, has_halves=precision in HALF_FORMATS or rest is not None)
    shaping = (pins, lower_io, node_compute_types, rest, calibration, skip, black_list, white_list)
    if replayed is not None and any(shaping):
        raise InputError("A plan is replayed as it stands, so no option that shapes one can go with it. Edit the plan.")
    _check_recipe(precision, emulator.target, rest, calibration, skip, lower_io=lower_io)
    tolerance = tolerance_of(min_sqnr, min_cosine, metric, min_metric) or Tolerance.usual_for(LADDERS[precision])
    export = export_if_paddle(model, paddle, lower_io=lower_io, plan=replayed)
    source = export.source if export else load(cast(ModelSource, model))
    path = None if output is None else Path(output)
    plan_file, export_file = _companions(path, [*source.files, *paths_among(data, plan, target)], plan, export)
    if not any(touches_float32(node) and op(node) != "Cast" for node in walk.nodes(source.model.graph)):
        raise InputError(f"{source.label} computes nothing in float32, so there is nothing to lower. Give its source.")
    pinned = pins.resolve(source.model)
    set_compute_types(source.model, node_compute_types or {})

    needs_data = replayed is None and precision in ("int8", "int16", "fp8")
    if data is None and needs_data and not any(map(is_dequantiser, walk.nodes(source.model.graph))):
        raise InputError(f"{precision} needs samples to calibrate on. Give --data; 32 real ones are enough.")
    samples = None if data is None else Samples(data, source.model)
    notes = [*source.notes, *pinned.notes, *(samples.notes if samples else ())]
    with open_executor(scheduler, path) as executor:
        if export is not None:
            if export_file is not None:  # first, since a fault of the export is looked for in it
                save(source.model, export_file)
            reference = reference_for(export, samples, emulator.literal, tolerance, metric, executor)
            evaluator, widen = reference.evaluator, widen and reference.reachable
            pinned = pinned.over(export.listed.kept, export.listed.forced)
            notes.append(reference.note)
        elif (evaluator := _evaluator(source, samples, emulator, metric, executor, notes, needed=needs_data)) is None:
            emulator = emulator_for(target, compute_type)
        job = Job(emulator, evaluator, tolerance, pinned, widen, notes)
        if replayed is not None:
            outcome = job.replay(source.model, replayed)
        elif precision in HALF_FORMATS:
            outcome = job.to_half(source.model, precision, lower_io=lower_io)
        else:
            outcome = job.quantise(source.model, precision, Recipe(calibration or "mse", skip))
            outcome = outcome if rest is None else job.lower_the_rest(outcome, rest, lower_io=lower_io)
        outcome = outcome if replayed is not None else job.choose_compute_types(outcome)
        return replace(conclude(job, outcome, source, path, plan_file), export_file=export_file)


def _companions(path: Path | None, inputs: list[Path], plan: object, export: object) -> tuple[Path | None, Path | None]:
    """The files for the plan and for a Paddle model's export, once it is sure that all can be written."""
    named = path if path is not None and path.name else None
    plan_file = named and named.with_suffix(".plan.json")
    plan_file = None if plan_file and any(same_file(plan_file, given) for given in paths_among(plan)) else plan_file
    export_file = named.with_suffix(".source.onnx") if named and export else None
    check_outputs(
        [path, export_file, plan_file, plan_file and arrays_path(plan_file), named and data_path(named)], inputs
    )
    return plan_file, export_file


def _evaluator(
    source: Loaded,
    samples: Samples | None,
    emulator: Emulator,
    metric: Metric | None,
    executor: Executor,
    notes: list[str],
    *,
    needed: bool,
) -> Evaluator | None:
    try:
        return (
            Evaluator.against(emulator.literal.later(source.model), source.label, SingleCall(samples), metric, executor)
            if samples
            else None
        )
    except UnknownOpError as error:
        if needed:
            raise
        notes.append(f"The samples were not used, so only structural rules protect the result. {error}")
        return None


def _precision(asked: str | None, plan: Plan | None, emulator: Emulator) -> str:
    precision = asked or (plan.precision if plan else None)
    if precision is None or precision not in PRECISIONS:
        raise InputError(
            f"Give --precision as one of {', '.join(PRECISIONS)}.{did_you_mean(precision or '', PRECISIONS)}"
        )
    if plan is not None and plan.precision != precision:
        raise InputError(f"The plan is for {plan.precision}, not {precision}. Leave out --precision to replay it.")
    if precision not in emulator.target.precisions:
        offered = ", ".join(emulator.target.precisions)
        raise InputError(f"The target {emulator.target.name} has no {precision}; it offers {offered}.")
    return precision


def _check_recipe(
    precision: str, target: Target, rest: str | None, calibration: str | None, skip: list[str], *, lower_io: bool
) -> None:
    if precision in HALF_FORMATS and (rest or calibration or skip):
        raise InputError(f"--rest, --calibration and --skip are for quantised models, not {precision}. Leave them out.")
    if precision not in HALF_FORMATS and lower_io and not rest:
        raise InputError("--lower-io gives inputs and outputs a 16-bit float type, so it needs --rest fp16 here.")
    halves = [each for each in HALF_FORMATS if each in target.precisions]
    if rest is not None and not halves:
        raise InputError(f"The target {target.name} has no 16-bit floats for --rest. Leave it out.")
    for option, words, known in (
        ("--rest", [rest], halves),
        ("--calibration", [calibration], METHODS),
        ("--skip", skip, STEPS),
    ):
        for word in words:
            if word is not None and word not in known:
                raise InputError(f"Give {option} as one of {', '.join(known)}.{did_you_mean(word, known)}")
    if calibration is not None and precision != "int8":
        raise InputError(f"--calibration chooses int8 ranges, and {precision} has no need to clip. Leave it out.")
