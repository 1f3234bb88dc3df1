"""The graph stage: is the model itself wrong, before any compiler touches it?

The model and a reference both run in the emulator. If their outputs differ by more than a tolerance, `Damage` finds
the nodes at which the difference arises, and each is cut out as a reproducer with the reference's values as inputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.diagnosis.damage import Damage, Origin
from lowcast.diagnosis.finding import MOST_FAULTS, Fault, Findings, list_nodes
from lowcast.diagnosis.reproducer import Bounds, Reproducer
from lowcast.diagnosis.survey import Survey
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.kinds.lineage import trace_outputs
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import FLOAT32_TOLERANCE, Tolerance, coarsest_ladder, usual_tolerance
from lowcast.evaluate.verdict import findings_of, reasons_unverified
from lowcast.formats.arrays import Array, Tensors, is_numeric
from lowcast.formats.floats import FLOAT32, peak
from lowcast.graph import edit, walk
from lowcast.graph.cut import ancestors, cut, needs
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.passes.widen import widened
from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.oracle.estimate import distance
from lowcast.runtime.oracle.interpreter import Oracle
from lowcast.runtime.workload import SingleCall
from lowcast.support.errors import InputError, RunError

_ROUNDING_MARGIN_DB = 20.0
_STRICTEST_DB = 110.0
_LOOSEST_DB = 10.0


@dataclass(frozen=True)
class GraphCheck:
    """Holds models against references, in one emulator and on one set of samples."""

    emulator: Emulator
    samples: Samples

    def answers_of(self, reference: ir.Model, label: str) -> Evaluator:
        lineage = trace_outputs(reference, self.emulator, self.samples)
        return Evaluator.against(self.emulator.open(reference), label, SingleCall(self.samples), lineage=lineage)

    def against(self, reference: ir.Model, model: ir.Model, answers: Evaluator, tolerance: Tolerance) -> Findings:
        """Score the model against trusted answers. If it fails, find where it departs from the reference."""
        try:
            score = self._score(model, answers)
        except RunError as error:
            return Findings((Fault("graph", (), "crash", f"The reference runs, but the model does not. {error}"),))
        if tolerance.met_by(score):
            return Findings(doubts=tuple(reasons_unverified(tolerance.measure(score))))
        return self._trace(reference, model, score, tolerance)

    def against_itself(self, model: ir.Model) -> Findings:
        """Hold a 16-bit model against itself in float32. Only a loss of range is a fault; a loss of digits is noted."""
        reference = widened(model)
        repaired: list[str] = []
        try:
            try:
                answers = self.answers_of(reference, "the model")
            except InputError:
                # A constant that overflowed when the model was converted makes NaN in any type.
                if not (repaired := _make_constants_finite(reference)):
                    raise
                answers = self.answers_of(reference, "the model")
            score = self._score(model, answers)
        except RunError as error:
            return Findings(notes=(f"The model was not checked against itself in float32. {error}",))

        found = Findings()
        if repaired:
            note = f"Infinite constants were taken to stand for float32's largest value: {', '.join(repaired)}."
            found = Findings(notes=(note,))
        tolerance = usual_tolerance(model)
        if tolerance.met_by(score):
            return found
        traced = self._trace(reference, model, score, tolerance)
        if score.broken or traced.faults[0].cause in ("overflow", "underflow"):
            return found + traced
        return found + Findings(notes=(f"Against itself in float32: {traced.faults[0].detail}",))

    def with_reproducer(self, fault: Fault, model: ir.Model, node: ir.Node, truth: Tensors) -> Findings:
        """Give a fault a reproducer, cut from the nearest tensors whose true values are known up to the node."""
        outermost = [node, *walk.Nesting(model.graph).around(node)][-1]
        outputs = [value for value in walk.outputs_of(outermost) if value.name in truth]
        if not outputs:
            return Findings((fault,))
        nodes = nodes_between(model, truth, outputs)
        inputs = {name_of(value): truth[name_of(value)] for value in needs(nodes) if not value.is_initializer()}
        expected = {name_of(value): truth[name_of(value)] for value in outputs}
        part = cut(model, nodes, outputs, {name: array.shape for name, array in (inputs | expected).items()})
        fault = replace(fault, before=list_nodes(nodes))
        try:
            got = self.emulator.open(part)(inputs)
        except RunError:
            return Findings((fault,))
        if all(np.array_equal(want, got[name]) for name, want in expected.items()):
            note = "Cut out and fed the right values, the node is right, so there is no reproducer."
            return Findings((fault,), (note,))

        runtime = HostedOrt(DEFAULT_TIMEOUT).variant(level="ORT_DISABLE_ALL")
        bounds = {name: Bounds(0.0, _half_the_error(want, got[name]), []) for name, want in expected.items()}
        reproducer = Reproducer(part, inputs, expected, bounds, runtime.script())
        fault = replace(fault, _reproducer=reproducer)
        if _fails_on(runtime, reproducer):
            return Findings((fault,))
        note = "ONNX Runtime's CPU provider hides or refuses this, so run the reproducer on the device."
        return Findings((fault,), (note,))

    def _score(self, model: ir.Model, answers: Evaluator) -> Score:
        return answers.score(self.emulator.open(model), activity="Running the model in the emulator")

    def _trace(self, reference: ir.Model, model: ir.Model, score: Score, tolerance: Tolerance) -> Findings:
        """Find the nodes that break the tolerance on the worst sample. There is always at least one fault."""
        outcome = (
            f"reach {score.sqnr_db:.1f} dB" if math.isfinite(score.sqnr_db) else "have NaN, infinity or other shapes"
        )
        summary = " ".join([f"The outputs {outcome} (needed: {tolerance}).", *findings_of(tolerance.measure(score))])

        def unlocated(why: str) -> Findings:
            return Findings((Fault("graph", (), "different result", f"{summary} {why}"),))

        worst = score.worst_samples()[0]
        try:
            damage = Damage(reference, model, self.emulator)
            tensors = damage.measure([self.samples[worst]])
            origins = damage.independent_origins(tolerance)[:MOST_FAULTS]
        except RunError as error:
            return unlocated(f"Inner tensors were not compared. {error}")
        if not origins:
            return unlocated("No tensor of the same name shows why.")

        found = Findings()
        nodes = {node.name: node for node in walk.nodes(model.graph)}
        for origin in origins:
            fault = Fault("graph", (origin.node,), origin.cause, _further(origin), sample=self.samples.labels[worst])
            if origin is origins[0]:
                fault = replace(fault, detail=f"{origin} {summary}", _survey=Survey.of(damage, tensors, origin, 1))
            last = nodes.get(damage.giver_of(origin), nodes.get(origin.node))
            found += self.with_reproducer(fault, model, last, damage.truth) if last else Findings((fault,))
        return found


def rounding_tolerance(model: ir.Model, sample: Tensors) -> Tolerance:
    """What two correct ways to compute this model may differ by: a margin above the oracle's draws."""
    try:
        estimates = [each for each in Oracle(model).estimate(sample, 2).values() if isinstance(each.exact, np.ndarray)]
    except RunError:
        return FLOAT32_TOLERANCE
    levels = [Agreement.between(each.exact, draw).sqnr_db for each in estimates for draw in each.draws or ()]
    if not levels or min(levels) == -math.inf:
        return FLOAT32_TOLERANCE
    return Tolerance(min_sqnr=round(np.clip(min(levels) - _ROUNDING_MARGIN_DB, _LOOSEST_DB, _STRICTEST_DB)))


def tolerance_between(reference: ir.Model, model: ir.Model, sample: Tensors) -> Tolerance:
    """A model in lower precision may lose what is usual there. Any other may differ by rounding alone."""
    if coarsest_ladder(model) is not None:
        return usual_tolerance(model, reference)
    return rounding_tolerance(reference, sample)


def nodes_between(model: ir.Model, known: Tensors, results: Sequence[ir.Value]) -> list[ir.Node]:
    """The main graph's nodes that compute the results from the known tensors, in order."""
    members = set(ancestors(results, {value for value in walk.values(model.graph) if value.name in known}))
    return [node for node in model.graph if node in members]


def _further(origin: Origin) -> str:
    alone = f" Alone, that leaves the outputs at {origin.impact_db:.1f} dB." if origin.impact_db is not None else ""
    return f"More is lost at {origin.op} '{origin.node}', by {origin.cause}: {origin.detail}.{alone}"


def _make_constants_finite(model: ir.Model) -> list[str]:
    """Clip infinite float32 constants to the largest finite value, and return their names."""
    names = []
    for value in walk.constants(model.graph):
        if is_float32(value) and (array := walk.array_of(value)) is not None and np.isinf(array).any():
            edit.set_contents(value, ir.Tensor(np.asarray(np.clip(array, -FLOAT32.largest, FLOAT32.largest))))
            names.append(name_of(value))
    return names


def _half_the_error(want: Array, got: Array) -> float:
    """A bound that the faulty result breaks, and that any real cure gets under."""
    if want.shape != got.shape or not is_numeric(want):
        return 0.0
    return float(f"{min(distance(want, got).max(initial=0), peak(want)) / 2:.3g}")


def _fails_on(runtime: HostedOrt, reproducer: Reproducer) -> bool:
    try:
        got = runtime.open(reproducer.model)(reproducer.inputs)
    except RunError:
        return False
    return any(
        want.shape != got[name].shape or (distance(want, got[name]) > reproducer.bounds[name].atol).any()
        for name, want in reproducer.expected.items()
    )
