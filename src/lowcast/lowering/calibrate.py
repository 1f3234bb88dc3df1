"""From samples to a quantised plan's smoothing, ranges and weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.gptq import Moments
from lowcast.lowering.operands import Rules
from lowcast.lowering.survey import Survey
from lowcast.lowering.weights import fit_weights
from lowcast.passes.smooth import smooth
from lowcast.plan import Plan, Range, Smoothing, Weights
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Lazy
from lowcast.support import progress

STEPS = ("smoothing", "feedback", "bias-correction", "refinement")

_Tables = tuple[dict[str, Smoothing], dict[str, Range], dict[str, Weights]]
_Input = tuple[Smoothing | None, dict[str, Moments]]
"""What the layers that read one tensor need to know of it."""


@dataclass
class Calibrator:
    emulator: Emulator
    evaluator: Evaluator
    samples: Sequence[int]
    method: str
    skipped: Collection[str]

    def run(self, model: ir.Model, plan: Plan) -> Plan:
        """`model` is the one that `prepare` gives for `plan`."""
        shared = Lazy.of(model)
        options = self.emulator, self.evaluator.shared_workload, self.samples, self.method, sorted(self.skipped)
        smoothing, ranges, weights = self.evaluator.executor.remember(
            partial(self._tables, shared, plan), ("calibration", shared, plan, options), (Smoothing, Range, Weights)
        )
        return replace(plan, smoothing=smoothing, ranges=ranges, weights=weights)

    def _tables(self, model: Lazy[ir.Model], plan: Plan) -> _Tables:
        narrow = plan.precision == "int8"
        rules = Rules(plan.scheme, self.method if narrow else "minmax", narrow and "smoothing" not in self.skipped)
        survey = Survey(plan, rules, self.emulator, self.samples)
        findings = survey.findings(model, self.evaluator.shared_workload, self.evaluator.executor)
        smoothing = {name: entry for each in findings for name, entry in each.decision.smoothing.items()}
        plan = replace(plan, smoothing=smoothing)
        smoothed = Lazy(_smoothed, model, plan)
        inputs = [(smoothing.get(each.layers[0]), each.moments) for each in findings if each.moments]
        findings = [each._replace(moments=None) for each in findings]
        weights = self._weights(smoothed, plan, inputs)
        if plan.precision == "int4":
            return smoothing, {}, weights
        nodes = _nodes_by_name(smoothed.value)
        ranges = {
            name_of(walk.inputs_of(nodes[name])[index]): found
            for each in findings
            for (name, index), found in each.decision.ranges.items()
        }
        # Smoothing renames each tensor that it changes, so only those need a second look.
        known = frozenset({*ranges, *(name for each in findings for name in each.watched)})
        findings += replace(survey, plan=plan, known=known).findings(
            smoothed, self.evaluator.shared_workload, self.evaluator.executor
        )
        return smoothing, {name: found for each in findings for name, found in each.plain.items()} | ranges, weights

    def _weights(self, model: Lazy[ir.Model], plan: Plan, inputs: list[_Input]) -> dict[str, Weights]:
        """Empties `inputs` as it goes, since moments are large."""
        count, steps = len(inputs), ("feedback" not in self.skipped, "bias-correction" not in self.skipped)
        results = self.evaluator.executor.map(
            _rounded, (inputs.pop(0) for _ in range(count)), Lazy(_nodes_by_name, model), plan, *steps
        )
        weights: dict[str, Weights] = {}
        for _ in progress.track(range(count), "Rounding weights"):
            weights |= next(results)
        return weights


def _smoothed(model: ir.Model, plan: Plan) -> ir.Model:
    smooth(model := model.clone(), plan.smoothing, plan.scheme)
    return model


def _nodes_by_name(model: ir.Model) -> dict[str, ir.Node]:
    return {name_of(node): node for node in walk.nodes(model.graph)}


def _rounded(nodes: dict[str, ir.Node], plan: Plan, feedback: bool, correct: bool, read: _Input) -> dict[str, Weights]:
    smoothing, moments = read
    return {
        name: fit_weights(Layer(nodes[name]), each, smoothing, plan, feedback=feedback, correct=correct)
        for name, each in moments.items()
    }
