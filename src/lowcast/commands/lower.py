"""`lower`: take a model to low precision, within a tolerance."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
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
from lowcast.graph.ops import op
from lowcast.graph.save import checker_complaint, data_path, save
from lowcast.graph.schemas import touches_float32
from lowcast.graph.skeleton import to_proto
from lowcast.measure.figures import Figures, output_figures
from lowcast.measure.profile import estimate_macs, mac_shares
from lowcast.measure.score import Bench, Metric, Score
from lowcast.measure.tolerance import USUAL, Tolerance
from lowcast.numerics.formats import HALF_FORMATS
from lowcast.numerics.metrics import decibels
from lowcast.plan import Plan
from lowcast.rewrite.apply import apply
from lowcast.targets import load_target
from lowcast.tune.fit import Fitting, split
from lowcast.tune.half import half_planner, outline
from lowcast.tune.pins import Pins


@dataclass(frozen=True)
class Sensitivity:
    nodes: tuple[str, ...]
    sqnr_db: float
    """At the worst output, with only these nodes lowered."""
    widened: bool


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
) -> LowerResult:
    """Lower a float32 model, widening as little of it as the tolerance allows.

    With `output`, the model is written there and its plan beside it, whatever the verdict. With `plan`, that plan is
    applied and measured, and nothing is searched. Without `data` the verdict is "unverified".
    """
    pins = Pins(*([each] if isinstance(each, str) else each for each in (keep_nodes, keep_ops, force_nodes, force_ops)))
    replayed = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
    emulator = Emulator(load_target(target))
    precision = _precision(precision, replayed, emulator)
    if replayed is not None and (pins or lower_io):
        raise InputError("A plan is replayed as it stands, so pins and --lower-io cannot go with it. Edit the plan.")
    tolerance = tolerance_of(min_sqnr, min_cosine, metric, min_metric) or USUAL[precision]
    source = load(model)
    path = None if output is None else Path(output)
    plan_file = path.with_suffix(".plan.json") if path is not None and path.name and not paths_among(plan) else None
    inputs = [*source.files, *paths_among(data, plan, target)]
    check_outputs([path, plan_file, data_path(path) if path is not None and path.name else None], inputs)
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
    else:
        job.tune(outline(source.model, precision, pinned, lower_io=lower_io), pins, widen=widen)
    return job.conclude(path, plan_file)


def _precision(asked: str | None, plan: Plan | None, emulator: Emulator) -> str:
    precision = asked or (plan.precision if plan else None)
    if precision not in HALF_FORMATS:
        hint = did_you_mean(precision or "", HALF_FORMATS)
        raise InputError(f"Give --precision as one of {', '.join(HALF_FORMATS)}.{hint}")
    if plan is not None and plan.precision != precision:
        raise InputError(f"The plan is for {plan.precision}, not {precision}. Leave out --precision to replay it.")
    if precision not in emulator.target.precisions:
        offered = ", ".join(emulator.target.precisions)
        raise InputError(f"The target {emulator.target.name} has no {precision}; it offers {offered}.")
    return precision


@dataclass
class _Job:
    source: Loaded
    emulator: Emulator
    tolerance: Tolerance
    notes: list[str]
    bench: Bench | None = None
    plan: Plan = field(init=False)
    model: ir.Model = field(init=False)
    score: Score | None = None
    held_back: bool = False
    macs: Mapping[str, float] = field(default_factory=dict)
    sensitivity: tuple[Sensitivity, ...] = ()

    def replay(self, plan: Plan) -> None:
        self.plan, self.model = plan, apply(self.source.model, plan)
        if self.bench is not None:
            self.score = self.bench.score(self.emulator.open(self.model), activity="Measuring the result")

    def tune(self, base: Plan, pins: Pins, *, widen: bool) -> None:
        tuning, held = split(len(self.bench.samples) if self.bench else 0)
        fitting = self._fit(base, pins, tuning)
        met = not widen or self.bench is None or fitting.search(tuning)
        self._measure(fitting, held or tuning)
        self.held_back = bool(held)
        if widen and met and held and self.score is not None and not self.tolerance.met_by(self.score):
            self.notes.append(
                f"The first plan fell short on the {len(held)} samples held back, so the search took them in too. "
                "The figures are no longer from unseen samples: check on more with `lowcast compare`."
            )
            if self.score.broken:
                fitting = self._fit(base, pins, tuning + held)
            met = fitting.search(tuning + held, also=held)
            self._measure(fitting, held)
            self.held_back = False
        if not met:
            best = max((score.sqnr_db for score in fitting.trials.values()), default=None)
            self.notes.append(
                f"No plan that leaves anything in {base.precision} reaches {self.tolerance}"
                + ("" if best is None else f": the best tried gave {best:.1f} dB")
                + ". This one only protects what is at risk. Loosen the tolerance, or drop pins that force nodes."
            )
        self.notes += fitting.notes
        self.sensitivity = tuple(
            Sensitivity(group.units, decibels(group.noise), group.units[0] in fitting.widened)
            for group in fitting.ranked
        )

    def _fit(self, base: Plan, pins: Pins, tuning: list[int]) -> Fitting:
        source = self.source.model
        planner, notes = half_planner(source, base, self.emulator, pins.resolve(source), self.bench, tuning)
        self.macs = planner.profile.macs
        return Fitting(planner, self.emulator, self.bench, self.tolerance, notes=notes)

    def _measure(self, fitting: Fitting, indices: list[int]) -> None:
        if fitting.planner.plan({}).precision == "fp16":  # ONNX Runtime's CPU provider has no bfloat16 kernels
            fitting.keep_runnable(self.source.model)
        self.plan = fitting.planner.plan(fitting.widened)
        self.model = fitting.planner.build(self.plan)
        if self.bench is not None:
            self.score = self.bench.score(self.emulator.open(self.model), indices, "Measuring the result")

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
            notes=tuple(dict.fromkeys(self.notes)),
            output=path,
            plan_file=plan_file,
            _model=self.model,
        )
