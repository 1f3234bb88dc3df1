"""One lowering from start to end: plan, search, and measure the result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.floats import HALF_FORMATS
from lowcast.graph import walk
from lowcast.graph.ops import is_heavy
from lowcast.graph.qdq import dequantiser_behind
from lowcast.graph.walk import name_of
from lowcast.lowering.compute import ComputeSearch, with_compute_types
from lowcast.lowering.fit import Fitting, Planner, split
from lowcast.lowering.half import half_planner, outline, with_safe_masks
from lowcast.lowering.integer import IntegerPlanner, Recipe, integer_outline
from lowcast.lowering.pins import Pinned
from lowcast.passes.apply import apply, finish
from lowcast.passes.compute_types import set_compute_types
from lowcast.passes.draws import with_fixed_draws
from lowcast.plan import Computed, Plan
from lowcast.runtime.arithmetic.rewrite import compute_types_of
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Lazy
from lowcast.support.errors import RunError
from lowcast.targets.resolver import DEFAULT

_RUNTIME_SAMPLES, _RUNTIME_GAP_DB = 4, 6.0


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
class Outcome:
    plan: Plan
    model: ir.Model
    score: Score | None = None
    """Outside the tolerance if the model is so on either the tuning samples or the others."""
    held_back: bool = False
    macs: Mapping[str, float] = field(default_factory=dict)
    sensitivity: tuple[Sensitivity, ...] = ()
    curve: tuple[CurvePoint, ...] = ()


@dataclass(frozen=True)
class Job:
    emulator: Emulator
    evaluator: Evaluator | None
    tolerance: Tolerance
    pinned: Pinned
    widen: bool
    notes: list[str]

    def replay(self, source: ir.Model, plan: Plan) -> Outcome:
        model = apply(source, plan)
        return Outcome(plan, model, self._score(model))

    def to_half(self, source: ir.Model, precision: str, *, lower_io: bool) -> Outcome:
        base = outline(source, precision, self.pinned, lower_io=lower_io)
        return self._half(source, with_safe_masks(source, base, self.emulator.literal, self.evaluator, self.notes))

    def quantise(self, source: ir.Model, precision: str, recipe: Recipe) -> Outcome:
        scheme = self.emulator.target.quantisation
        base = integer_outline(source, precision, scheme, self.pinned)
        base = base if recipe.folds else replace(base, folds=())
        base = with_safe_masks(source, base, self.emulator.literal, self.evaluator, self.notes)
        planner_for = partial(IntegerPlanner, source, base, recipe, self.emulator.literal, self.pinned, self.evaluator)
        outcome = self._tune(source, planner_for, for_runtime=scheme.placement == "kernels")
        self._try_in_runtime(outcome)
        return outcome

    def _try_in_runtime(self, outcome: Outcome) -> None:
        """Most people first try the result in a default session, whatever its target."""
        if self.evaluator is None or outcome.score is None:
            return
        some = list(outcome.score.samples)[:_RUNTIME_SAMPLES]
        advice = "`lowcast diagnose` would say why; --target ort-cpu is made for that runtime."
        try:
            real = self.evaluator.score(OnnxRuntime().open(with_fixed_draws(outcome.model)), some).sqnr_db
        except RunError as error:
            self.notes.append(f"A default ONNX Runtime session does not run the result. {error} {advice}")
            return
        if real < min(outcome.score.only(some).sqnr_db - _RUNTIME_GAP_DB, 60):
            self.notes.append(f"A default ONNX Runtime session on this CPU gives only {real:.1f} dB. {advice}")

    def lower_the_rest(self, quantised: Outcome, precision: str, *, lower_io: bool) -> Outcome:
        """Put into 16 bits what a quantised model leaves in float32, apart from the quantised nodes themselves."""
        nodes = walk.nodes(quantised.model.graph)
        islands = {name_of(node) for node in nodes if is_heavy(node) and dequantiser_behind(walk.operand(node, 1))}
        reachable = quantised.score is None or self.tolerance.met_by(quantised.score)
        job = replace(self, pinned=Pinned(self.pinned.kept | islands), widen=self.widen and reachable)
        base = outline(quantised.model, precision, job.pinned, lower_io=lower_io)
        rest = job._half(quantised.model, replace(base, masks={}))
        plan, held_back = replace(quantised.plan, rest=rest.plan), quantised.held_back and rest.held_back
        return replace(quantised, plan=plan, model=rest.model, score=rest.score, held_back=held_back)

    def choose_compute_types(self, outcome: Outcome) -> Outcome:
        """The plan also records what the user chose, so that it replays alone."""
        chosen = compute_types_of(outcome.model, self.emulator.resolver) if self.emulator.resolver else {}
        settled = {
            name_of(node): Computed(each.name, each.why) for node, (_, each) in chosen.items() if each.why != DEFAULT
        }
        set_compute_types(outcome.model, {name: each.type for name, each in settled.items()})
        if self.evaluator is None or not self.widen:
            return replace(outcome, plan=replace(outcome.plan, compute=settled))
        search = ComputeSearch(Lazy.of(outcome.model), self.emulator, self.evaluator, self.tolerance, outcome.macs)
        if not search.open_choices():
            return replace(outcome, plan=replace(outcome.plan, compute=settled))
        tuning, held = split(len(self.evaluator))
        for samples, also in ((tuning, []), (tuning + held, held)):
            plan = replace(outcome.plan, compute=settled | search.run(samples, also))
            model = with_compute_types(outcome.model, {name: each.type for name, each in plan.compute.items()})
            score, held_back = self._verdict_score(model, tuning, held)
            if score is None or self.tolerance.met_by(score):
                break
        return replace(
            outcome, plan=plan, model=model, score=score, held_back=outcome.held_back and held_back and not also
        )

    def _half(self, source: ir.Model, base: Plan) -> Outcome:
        planner_for = partial(half_planner, source, base, self.emulator.literal, self.pinned, self.evaluator)
        # ONNX Runtime's CPU provider has no bfloat16 kernels.
        return self._tune(source, planner_for, for_runtime=base.precision == "fp16")

    def _tune(self, source: ir.Model, planner_for: Callable[[list[int]], Planner], *, for_runtime: bool) -> Outcome:
        """`planner_for` takes the samples to tune on. `for_runtime` asks that ONNX Runtime can run the result."""
        tuning, held = split(len(self.evaluator) if self.evaluator else 0)
        fitting = Fitting(planner_for(tuning), self.emulator, self.evaluator, self.tolerance)
        searching = self.widen and self.evaluator is not None
        met = not searching or fitting.search(tuning)
        outcome = self._outcome(source, fitting, tuning, held, for_runtime)
        if searching and met and outcome.score is not None and held and not self.tolerance.met_by(outcome.score):
            self.notes.append(
                f"The first plan fell short on the {len(held)} samples held back, so the search took them in too. "
                "The figures are no longer from unseen samples: check on more with `lowcast compare`."
            )
            # Calibrating again would leave no sample to show what unseen ones lose.
            if outcome.score.broken or outcome.plan.precision in HALF_FORMATS:
                fitting = replace(fitting, planner=planner_for(tuning + held))
            met = fitting.search(tuning + held, also=held)
            outcome = replace(self._outcome(source, fitting, tuning, held, for_runtime), held_back=False)
        if not met:
            self.notes.append(self._why_not(outcome.plan, fitting.best_db))
        self.notes.extend(fitting.planner.notes)
        return outcome

    def _outcome(
        self, source: ir.Model, fitting: Fitting, tuning: list[int], held: list[int], for_runtime: bool
    ) -> Outcome:
        if for_runtime:
            fitting.keep_runnable(source)
        planner = fitting.planner
        plan, total = planner.plan(fitting.widened), sum(planner.macs.values()) or 1.0
        model = finish(planner.prepared.value, plan)
        score, held_back = self._verdict_score(model, tuning, held)
        ranked = (Sensitivity(g.units, decibels(g.noise), g.units[0] in fitting.widened) for g in planner.ranked)
        curve = (
            CurvePoint(sum(planner.macs.get(name, 0.0) for name in sorted(names)) / total, len(names), decibels(noise))
            for names, noise in planner.curve
        )
        return Outcome(plan, model, score, held_back, planner.macs, tuple(ranked), tuple(curve))

    def _verdict_score(self, model: ir.Model, tuning: list[int], held: list[int]) -> tuple[Score | None, bool]:
        """On the samples held back, unless only the others fail; and whether it is on those."""
        if (score := self._score(model)) is None or not held:
            return score, False
        held_back = self.tolerance.met_by(score.only(tuning)) or not self.tolerance.met_by(score.only(held))
        return score.only(held if held_back else tuning), held_back

    def _score(self, model: ir.Model) -> Score | None:
        if self.evaluator is None:
            return None
        return self.evaluator.score(self.emulator.later(model), activity="Measuring the result", fresh=True)

    def _why_not(self, plan: Plan, best_db: float) -> str:
        broken = best_db == float("-inf")
        best = "every one gave NaN, infinity or another shape" if broken else f"the best tried gave {best_db:.1f} dB"
        remedies = ["drop the pins that force nodes"] * bool(self.pinned.forced)
        remedies += ["drop --lower-io, as an input or output may not fit the type"] * plan.lower_io
        remedies += ["loosen the tolerance"] * (not broken)
        advice = f" Try to {', or '.join(remedies)}." if remedies else ""
        return f"No plan that leaves anything in {plan.precision} reaches {self.tolerance}: {best}.{advice}"
