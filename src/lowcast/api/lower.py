"""`lower`: take a model to low precision, within a tolerance."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from lowcast.api.command import command
from lowcast.api.lowered import LowerResult, check_and_describe
from lowcast.api.runtimes import NO_TARGET, target_for, with_runtime
from lowcast.api.shared import check_outputs, emulator_for, tolerance_of
from lowcast.data.samples import DataSource, Samples
from lowcast.evaluate.evaluator import Evaluator, Metric, Reference
from lowcast.evaluate.kinds.lineage import trace_outputs
from lowcast.evaluate.tolerance import Tolerance
from lowcast.extensions.paddle.export import Export, export_if_paddle
from lowcast.extensions.paddle.layer import PaddleLayer
from lowcast.extensions.paddle.options import PaddleOptions
from lowcast.extensions.paddle.reference import reference_for
from lowcast.formats.precisions import LADDERS
from lowcast.graph import walk
from lowcast.graph.load import Loaded, ModelSource, load
from lowcast.graph.ops import op
from lowcast.graph.qdq import is_dequantiser
from lowcast.graph.save import data_path, save
from lowcast.graph.schemas import touches_float32
from lowcast.lowering.lower import lower_model, replay
from lowcast.lowering.pins import PinPatterns
from lowcast.lowering.request import Recipe, Request, check_request
from lowcast.passes.compute_types import set_compute_types
from lowcast.plan import Plan
from lowcast.plan.files import arrays_path
from lowcast.runtime.tasks import Executor, open_executor
from lowcast.runtime.workload import SingleCall
from lowcast.support import progress
from lowcast.support.errors import InputError, UnknownOpError, did_you_mean
from lowcast.support.files import PathLike, keep_written, paths_among, same_file, together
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
    request = Request(
        ladder,
        emulator_for(target_for(target, ladder), compute_type),
        tolerance_of(min_sqnr, min_cosine, metric, min_metric) or Tolerance.usual_for(LADDERS[ladder]),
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

    export = export_if_paddle(model, paddle, lower_io=request.lower_io, plan=replayed)
    source = export.source if export else load(cast(ModelSource, model))
    files = _Files.beside(output, [*source.files, *paths_among(data, plan, target)], plan, export)
    must_calibrate = replayed is None and request.precision.needs_calibration
    _check_source(source, ladder, lacks_data=must_calibrate and data is None)
    request = replace(request, pins=pins.resolve(source.model, ladder))
    overridden = set_compute_types(source.model, node_compute_types or {})
    samples = None if data is None else Samples(data, source.model)
    notes = [*source.notes, *request.pins.notes, *overridden, *(samples.notes if samples else ())]

    with open_executor(scheduler, files.model) as executor:
        if export is None:
            reference = _own_reference(source, samples, request, metric, executor, required=must_calibrate)
        else:
            files.write_export(source)
            reference = reference_for(export, samples, request.emulator.literal, request.tolerance, metric, executor)
            request = replace(request, pins=request.pins.over(export.listed.pins(ladder)))
        evaluator = reference.evaluator
        if replayed is None:
            draft = lower_model(source.model, replace(request, widen=widen and reference.reachable), evaluator)
        else:
            draft = replay(source.model, replayed, request, evaluator)
        draft = replace(draft, notes=(*executor.notes, *notes, *reference.notes, *draft.notes))
        return files.write(check_and_describe(draft, source, request, evaluator), source)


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
        raise InputError(f"{source.label} computes nothing in float32, so there is nothing to lower. Give its source.")
    if lacks_data and not any(map(is_dequantiser, nodes)):  # a quantised model brings its own ranges
        raise InputError(f"{ladder} needs samples to calibrate on. Give --data; 32 real ones are enough.")


def _own_reference(
    source: Loaded,
    samples: Samples | None,
    request: Request,
    metric: Metric | None,
    executor: Executor,
    *,
    required: bool,
) -> Reference:
    """Take the source's own answers in the emulator. A model with an unknown op goes on without, unless `required`."""
    if samples is None:
        return Reference(None)
    run = request.emulator.literal.later(source.model)
    try:
        lineage = trace_outputs(source.model, request.emulator.literal, samples)
        return Reference(Evaluator.against(run, source.label, SingleCall(samples), metric, executor, lineage))
    except UnknownOpError as error:
        if required:
            raise
        return Reference(
            None, notes=(f"The samples were not used, so only structural rules protect the result. {error}",)
        )


@dataclass(frozen=True)
class _Files:
    model: Path | None = None
    plan: Path | None = None
    export: Path | None = None
    """For the float32 export of a Paddle model."""

    @classmethod
    def beside(cls, output: PathLike | None, inputs: list[Path], plan: object, export: Export | None) -> "_Files":
        """Name the files that go with the output, once it is sure that all can be written."""
        if output is None:
            return cls()
        model = Path(output)
        check_outputs([model], inputs)
        files = cls(model, model.with_suffix(".plan.json"), model.with_suffix(".source.onnx") if export else None)
        if files.plan and any(same_file(files.plan, given) for given in paths_among(plan)):
            files = replace(files, plan=None)  # the plan that is replayed stays as it is
        check_outputs([files.export, files.plan, files.plan and arrays_path(files.plan), data_path(model)], inputs)
        return files

    def write_export(self, source: Loaded) -> None:
        """Write the export before it is checked, so that a fault can be looked for in it after an error.

        Beside an earlier run's model it waits for the new one, since the two must belong together.
        """
        if self.model is None or self.export is None:
            return
        save(source.model, self.export)
        if not self.model.exists():
            keep_written()

    def write(self, result: LowerResult, source: Loaded) -> LowerResult:
        if self.model is None:
            return result
        progress.announce("Writing")
        with together():
            written = save(result._model, self.model)
            if self.plan is not None:
                result.plan.save(self.plan)
        size = written / source.size if source.files else result.size
        return replace(result, size=size, output=self.model, plan_file=self.plan, export_file=self.export)
