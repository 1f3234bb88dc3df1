"""`lower`: take a model to low precision, within a tolerance."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from lowcast.backends.emulator import Emulator
from lowcast.commands.shared import Verdict, check_outputs, tolerance_of
from lowcast.data.samples import DataSource, Samples
from lowcast.errors import InputError, RunError, did_you_mean
from lowcast.files import PathLike, paths_among
from lowcast.graph import walk
from lowcast.graph.load import Loaded, ModelSource, load, weight_bytes
from lowcast.graph.ops import is_heavy, op
from lowcast.graph.qdq import dequantiser_behind, is_dequantiser
from lowcast.graph.save import checker_complaint, data_path, save
from lowcast.graph.schemas import touches_float32
from lowcast.graph.skeleton import to_proto
from lowcast.graph.walk import name_of
from lowcast.measure.figures import Figures, output_figures
from lowcast.measure.profile import estimate_macs, mac_shares
from lowcast.measure.score import Bench, Metric, Score
from lowcast.measure.snapshot import Snapshot, snapshot_of
from lowcast.measure.tolerance import USUAL, Tolerance
from lowcast.numerics.calibration import METHODS
from lowcast.numerics.formats import HALF_FORMATS
from lowcast.numerics.metrics import decibels
from lowcast.plan import PRECISIONS, Plan
from lowcast.plan.files import arrays_path
from lowcast.rewrite.apply import apply
from lowcast.targets import Target, load_target
from lowcast.tune.calibrate import STEPS
from lowcast.tune.fit import Fitting, Planner, split
from lowcast.tune.half import MASKS_KEPT, half_planner, outline
from lowcast.tune.integer import IntegerPlanner, Recipe
from lowcast.tune.pins import Pinned, Pins


@dataclass(frozen=True)
class Sensitivity:
    nodes: tuple[str, ...]
    sqnr_db: float
    """At the worst output, with only these nodes lowered."""
    widened: bool


@dataclass(frozen=True)
class CurvePoint:
    """The accuracy, on the few worst samples, with the most sensitive nodes in float."""

    macs: float
    """The share of multiply-adds that stays quantised."""
    nodes: int
    sqnr_db: float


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
    _model: ir.Model = field(repr=False, compare=False)

    @property
    def model(self) -> onnx.ModelProto:
        return to_proto(self._model)


def lower(
    model: ModelSource,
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
) -> LowerResult:
    """Lower a float32 model, widening as little of it as the tolerance allows.

    With `output`, the model is written there and its plan beside it, whatever the verdict. With `plan`, that plan is
    applied and measured, and nothing is searched. Without `data` the verdict is "unverified".
    """
    pins = Pins(*([each] if isinstance(each, str) else each for each in (keep_nodes, keep_ops, force_nodes, force_ops)))
    replayed = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
    emulator = Emulator(load_target(target))
    precision = _precision(precision, replayed, emulator)
    skip = [skip] if isinstance(skip, str) else list(skip)
    if replayed is not None and (pins or lower_io or rest or calibration or skip):
        raise InputError("A plan is replayed as it stands, so no option that shapes one can go with it. Edit the plan.")
    _check_recipe(precision, emulator.target, rest, calibration, skip, lower_io=lower_io)
    tolerance = tolerance_of(min_sqnr, min_cosine, metric, min_metric) or USUAL[precision]
    source = load(model)
    path = None if output is None else Path(output)
    plan_file = path.with_suffix(".plan.json") if path is not None and path.name and not paths_among(plan) else None
    inputs = [*source.files, *paths_among(data, plan, target)]
    check_outputs(
        [
            path,
            plan_file,
            plan_file and arrays_path(plan_file),
            data_path(path) if path is not None and path.name else None,
        ],
        inputs,
    )
    if not any(touches_float32(node) and op(node) != "Cast" for node in walk.nodes(source.model.graph)):
        raise InputError(f"{source.label} computes nothing in float32, so there is nothing to lower. Give its source.")
    pinned = pins.resolve(source.model)

    job = _Job(source, emulator, tolerance, list(pinned.notes))
    if data is not None:
        samples = Samples(data, source.model)
        job.bench = Bench.of(emulator.open(source.model), source.label, samples, metric)
        job.notes += samples.notes
    if replayed is not None:
        job.replay(replayed)
    elif precision in HALF_FORMATS:
        job.tune_half(source.model, precision, pinned, lower_io=lower_io, widen=widen)
    else:
        if data is None and precision != "int4" and not any(map(is_dequantiser, walk.nodes(source.model.graph))):
            raise InputError(f"{precision} needs samples to calibrate on. Give --data; 32 real ones are enough.")
        recipe = Recipe(precision, calibration or "mse", skip)
        planner_for = partial(IntegerPlanner, source.model, recipe, emulator, pinned, job.bench)
        job.tune(planner_for, widen=widen, for_runtime=emulator.target.quantisation.placement == "kernels")
        if rest is not None:
            job.tune_rest(rest, pinned, lower_io=lower_io, widen=widen)
    return job.conclude(path, plan_file)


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


@dataclass
class _Job:
    source: Loaded
    emulator: Emulator
    tolerance: Tolerance
    notes: list[str]
    bench: Bench | None = None
    plan: Plan = field(init=False)
    model: ir.Model = field(init=False)
    curve: tuple[CurvePoint, ...] = ()
    score: Score | None = None
    held_back: bool = False
    macs: Mapping[str, float] = field(default_factory=dict)
    sensitivity: tuple[Sensitivity, ...] = ()

    def replay(self, plan: Plan) -> None:
        self.plan, self.model = plan, apply(self.source.model, plan)
        if self.bench is not None:
            self.score = self.bench.score(self.emulator.open(self.model), activity="Measuring the result")

    def tune(self, planner_for: Callable[[list[int]], Planner], *, widen: bool, for_runtime: bool) -> None:
        """`planner_for` takes the samples to tune on. `for_runtime` asks that ONNX Runtime can run the result."""
        tuning, held = split(len(self.bench.samples) if self.bench else 0)
        fitting = Fitting(planner_for(tuning), self.emulator, self.bench, self.tolerance)
        met = not widen or self.bench is None or fitting.search(tuning)
        self._measure(fitting, held or tuning, for_runtime)
        self.held_back = bool(held)
        if widen and met and held and self.score is not None and not self.tolerance.met_by(self.score):
            self.notes.append(
                f"The first plan fell short on the {len(held)} samples held back, so the search took them in too. "
                "The figures are no longer from unseen samples: check on more with `lowcast compare`."
            )
            if self.score.broken:
                fitting = replace(fitting, planner=planner_for(tuning + held))
            met = fitting.search(tuning + held, also=held)
            self._measure(fitting, held, for_runtime)
            self.held_back = False
        if not met:
            self.notes.append(
                f"No plan that leaves anything in {self.plan.precision} reaches {self.tolerance}: the best tried gave "
                f"{fitting.best_db:.1f} dB. Nothing was widened for it."
            )
        planner = fitting.planner
        self.notes += planner.notes
        self.macs, total = planner.macs, sum(planner.macs.values()) or 1.0
        self.sensitivity = tuple(
            Sensitivity(group.units, decibels(group.noise), group.units[0] in fitting.widened)
            for group in planner.ranked
        )
        self.curve = tuple(
            CurvePoint(sum(self.macs.get(name, 0.0) for name in sorted(names)) / total, len(names), decibels(noise))
            for names, noise in planner.curve
        )

    def _measure(self, fitting: Fitting, indices: list[int], for_runtime: bool) -> None:
        if for_runtime:
            fitting.keep_runnable(self.source.model)
        self.plan = fitting.planner.plan(fitting.widened)
        self.model = fitting.planner.build(self.plan)
        if self.bench is not None:
            self.score = self.bench.score(self.emulator.open(self.model), indices, "Measuring the result")

    def tune_half(self, source: ir.Model, precision: str, pinned: Pinned, *, lower_io: bool, widen: bool) -> None:
        base = outline(source, precision, pinned, lower_io=lower_io)
        planner_for = partial(half_planner, source, base, self.emulator, pinned, self.bench)
        # ONNX Runtime's CPU provider has no bfloat16 kernels.
        self.tune(planner_for, widen=widen, for_runtime=precision == "fp16")

    def tune_rest(self, precision: str, pinned: Pinned, *, lower_io: bool, widen: bool) -> None:
        """Put into 16 bits what the quantised model leaves in float32, apart from the quantised nodes themselves."""
        nodes = walk.nodes(self.model.graph)
        islands = {name_of(node) for node in nodes if is_heavy(node) and dequantiser_behind(walk.operand(node, 1))}
        rest = replace(self, notes=[])
        rest.tune_half(self.model, precision, Pinned(pinned.kept | islands), lower_io=lower_io, widen=widen)
        self.plan, self.model, self.score = replace(self.plan, rest=rest.plan), rest.model, rest.score
        self.held_back &= rest.held_back
        self.notes += [note for note in rest.notes if note != MASKS_KEPT]

    def conclude(self, path: Path | None, plan_file: Path | None) -> LowerResult:
        if (complaint := checker_complaint(self.model)) is not None:
            if checker_complaint(self.source.model) is None:
                raise RunError(f"The result fails ONNX's checker, so it was not written: {complaint}")
            self.notes.append(f"ONNX's checker refuses the result, as it does the source: {complaint}")
        size = weight_bytes(self.model) / max(weight_bytes(self.source.model), 1)
        if path is not None:
            written = save(self.model, path)
            size = written / self.source.size if self.source.files else size
        if plan_file is not None:
            self.plan.save(plan_file)
        score = self.score
        macs = self.macs or estimate_macs(self.model, self.emulator, self.bench.samples[0] if self.bench else None)
        return LowerResult(
            verdict="unverified" if score is None else "pass" if self.tolerance.met_by(score) else "fail",
            precision=self.plan.precision,
            tolerance=self.tolerance,
            sqnr_db=score.sqnr_db if score else None,
            cosine=score.cosine if score else None,
            metric=score.metric if score else None,
            outputs=output_figures(score) if score else (),
            samples=len(score.samples) if score else 0,
            held_back=self.held_back,
            macs=mac_shares(self.model, macs),
            size=size,
            plan=self.plan,
            sensitivity=self.sensitivity,
            curve=self.curve,
            snapshot=snapshot_of(self.model),
            notes=tuple(dict.fromkeys(self.notes)),
            output=path,
            plan_file=plan_file,
            _model=self.model,
        )
