"""`lower`: take a model to low precision, within a tolerance."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from lowcast import tasks
from lowcast.arithmetic.choose import set_compute_types
from lowcast.backends.emulator import Emulator
from lowcast.commands.shared import (
    Verdict,
    arithmetic_notes,
    check_outputs,
    emulator_for,
    tolerance_of,
    verdict_of,
)
from lowcast.compat.paddle.export import export_if_paddle
from lowcast.compat.paddle.layer import PaddleLayer
from lowcast.compat.paddle.options import PaddleOptions
from lowcast.compat.paddle.reference import reference_for
from lowcast.data.samples import DataSource, Samples
from lowcast.errors import InputError, RunError, UnknownOpError, did_you_mean
from lowcast.faults.survey import Survey, survey_later
from lowcast.files import PathLike, paths_among, together
from lowcast.graph import walk
from lowcast.graph.load import Loaded, ModelSource, load, weight_bytes
from lowcast.graph.ops import op
from lowcast.graph.qdq import is_dequantiser
from lowcast.graph.save import checker_complaint, data_path, save
from lowcast.graph.schemas import touches_float32
from lowcast.graph.skeleton import to_proto
from lowcast.measure.figures import Figures, output_figures
from lowcast.measure.profile import estimate_macs, mac_shares
from lowcast.measure.rules import broken_rules
from lowcast.measure.score import Bench, Metric
from lowcast.measure.snapshot import Snapshot, snapshot_of
from lowcast.measure.tolerance import USUAL, Tolerance
from lowcast.numerics.calibration import METHODS
from lowcast.numerics.formats import FLOAT16, HALF_FORMATS, peak
from lowcast.plan import PRECISIONS, Plan
from lowcast.plan.files import arrays_path
from lowcast.targets import Target
from lowcast.targets.choice import Setting
from lowcast.tune.calibrate import STEPS
from lowcast.tune.integer import Recipe
from lowcast.tune.job import CurvePoint, Job, Outcome, Sensitivity
from lowcast.tune.pins import Pins


@dataclass(frozen=True)
class LowerResult:
    verdict: Verdict
    precision: str
    tolerance: Tolerance
    sqnr_db: float | None
    """The worst output's, pooled over the samples measured; None without data."""
    cosine: float | None
    metric: float | None
    outputs: tuple[Figures, ...]
    samples: int
    """How many the figures come from."""
    held_back: bool
    """Whether those played no part in making the plan."""
    macs: Mapping[str, float]
    """The share of multiply-adds by operand type."""
    size: float
    """The result's bytes over the source's."""
    plan: Plan
    sensitivity: tuple[Sensitivity, ...]
    curve: tuple[CurvePoint, ...]
    snapshot: Snapshot | None
    """Of a quantised result."""
    notes: tuple[str, ...]
    output: Path | None
    plan_file: Path | None
    export_file: Path | None
    """Of a Paddle model: the float32 ONNX that was lowered."""
    _model: ir.Model = field(repr=False, compare=False)
    _subject: str = field(repr=False, compare=False)
    _survey: Callable[[], Survey] = field(repr=False, compare=False)
    """Measures each node, which only a page needs."""

    @property
    def model(self) -> onnx.ModelProto:
        return to_proto(self._model)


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
    tolerance = tolerance_of(min_sqnr, min_cosine, metric, min_metric) or USUAL[precision]
    export = export_if_paddle(model, paddle, lower_io=lower_io, plan=replayed)
    source = export.source if export else load(cast(ModelSource, model))
    path = None if output is None else Path(output)
    plan_file = path.with_suffix(".plan.json") if path is not None and path.name and not paths_among(plan) else None
    export_file = path.with_suffix(".source.onnx") if export and path is not None and path.name else None
    inputs = [*source.files, *paths_among(data, plan, target)]
    check_outputs(
        [
            path,
            export_file,
            plan_file,
            plan_file and arrays_path(plan_file),
            data_path(path) if path is not None and path.name else None,
        ],
        inputs,
    )
    if not any(touches_float32(node) and op(node) != "Cast" for node in walk.nodes(source.model.graph)):
        raise InputError(f"{source.label} computes nothing in float32, so there is nothing to lower. Give its source.")
    pinned = pins.resolve(source.model)
    set_compute_types(source.model, node_compute_types or {})

    needs_data = replayed is None and precision in ("int8", "int16", "fp8")
    if data is None and needs_data and not any(map(is_dequantiser, walk.nodes(source.model.graph))):
        raise InputError(f"{precision} needs samples to calibrate on. Give --data; 32 real ones are enough.")
    samples = None if data is None else Samples(data, source.model)
    notes = [*source.notes, *pinned.notes, *(samples.notes if samples else ())]
    with tasks.running(scheduler, notes, path):
        if export is None:
            try:
                bench = (
                    Bench.of(emulator.literal.later(source.model), source.label, samples, metric) if samples else None
                )
            except UnknownOpError as error:
                if needs_data:
                    raise
                notes.append(f"The samples were not used, so only structural rules protect the result. {error}")
                bench, emulator = None, emulator_for(target, compute_type)
        else:
            if export_file is not None:
                save(source.model, export_file)
            reference = reference_for(export, samples, emulator.literal, tolerance, metric)
            bench, widen = reference.bench, widen and reference.reachable
            pinned = pinned.over(export.listed.kept, export.listed.forced)
            notes.append(reference.note)
        job = Job(emulator, bench, tolerance, pinned, widen, notes)
        if replayed is not None:
            outcome = job.replay(source.model, replayed)
        elif precision in HALF_FORMATS:
            outcome = job.to_half(source.model, precision, lower_io=lower_io)
        else:
            outcome = job.quantise(source.model, precision, Recipe(calibration or "mse", skip))
            outcome = outcome if rest is None else job.lower_the_rest(outcome, rest, lower_io=lower_io)
        outcome = outcome if replayed is not None else job.choose_compute_types(outcome)
        return replace(conclude(job, outcome, source, path, plan_file), export_file=export_file)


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


def conclude(job: Job, outcome: Outcome, source: Loaded, path: Path | None, plan_file: Path | None) -> LowerResult:
    model, score, notes = outcome.model, outcome.score, job.notes
    if (complaint := checker_complaint(model)) is not None:
        if checker_complaint(source.model) is None:
            raise RunError(f"The result fails ONNX's checker, so it was not written: {complaint}")
        notes.append(f"ONNX's checker refuses the result, as it does the source: {complaint}")
    notes += [
        f"The constant '{name}' is too large for its new type, and became infinite."
        for name in _overflowed(source.model, model)
    ]
    if broken := list(broken_rules(model, job.emulator.target)):
        notes.append(
            f"The result breaks {len(broken)} of the target's rules, which `lowcast inspect --target` lists. "
            f"The first is at '{broken[0][0].name}': {broken[0][1]}."
        )
    size = weight_bytes(model) / max(weight_bytes(source.model), 1)
    with together():
        if path is not None:
            written = save(model, path)
            size = written / source.size if source.files else size
        if plan_file is not None:
            outcome.plan.save(plan_file)
    macs = outcome.macs or estimate_macs(model, job.emulator.literal, job.bench.samples[0] if job.bench else None)
    return LowerResult(
        verdict=verdict_of(score, job.tolerance, notes),
        precision=outcome.plan.precision,
        tolerance=job.tolerance,
        sqnr_db=score.sqnr_db if score else None,
        cosine=score.cosine if score else None,
        metric=score.metric if score else None,
        outputs=output_figures(score) if score else (),
        samples=len(score.samples) if score else 0,
        held_back=outcome.held_back,
        macs=mac_shares(model, macs),
        size=size,
        plan=outcome.plan,
        sensitivity=outcome.sensitivity,
        curve=outcome.curve,
        snapshot=snapshot_of(model),
        notes=tuple(dict.fromkeys([*notes, *arithmetic_notes(job.emulator)])),
        output=path,
        plan_file=plan_file,
        export_file=None,
        _model=model,
        _subject=source.label,
        _survey=survey_later(source.model, outcome.plan, model, job.emulator, job.bench, score, job.tolerance, macs),
    )


def _overflowed(source: ir.Model, result: ir.Model) -> Iterator[str]:
    halves = {value.name for value in walk.constants(result.graph) if value.dtype == ir.DataType.FLOAT16}
    softened = {value.name: walk.array_of(value) for value in walk.constants(result.graph)}
    for value in walk.constants(source.graph):
        before, after = walk.array_of(value), softened.get(value.name)
        if value.name in halves and before is not None and after is not None and peak(before) > FLOAT16.largest:
            yield from [walk.name_of(value)] if np.isinf(after).sum() > np.isinf(before).sum() else []
