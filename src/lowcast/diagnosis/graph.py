"""The graph stage: is the model itself wrong, before any compiler touches it?"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.diagnosis.damage import Damage
from lowcast.diagnosis.finding import Fault, spell_nodes
from lowcast.diagnosis.reproducer import Bounds, Reproducer
from lowcast.diagnosis.survey import Survey
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import FLOAT32_TOLERANCE, Tolerance, coarsest_ladder, is_in_half_floats, usual_tolerance
from lowcast.formats.arrays import Tensors, is_numeric
from lowcast.formats.floats import FLOAT32, peak
from lowcast.graph import edit, walk
from lowcast.graph.cut import ancestors, cut, needs
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT
from lowcast.runtime.emulator import Emulator, widened
from lowcast.runtime.oracle.estimate import distance
from lowcast.runtime.oracle.interpreter import Oracle
from lowcast.runtime.workload import SingleCall
from lowcast.support.errors import InputError, RunError

_ROUNDING_MARGIN_DB = 20.0
_NOT_FINITE = "have NaN, infinity or other shapes"
_STRICTEST_DB, _LOOSEST_DB = 110.0, 10.0


def rounding_tolerance(model: ir.Model, sample: Tensors) -> Tolerance:
    """What two correct ways to compute this model may differ by."""
    with suppress(RunError):
        estimates = [each for each in Oracle(model).estimate(sample, 2).values() if isinstance(each.exact, np.ndarray)]
        levels = [Agreement.between(each.exact, draw).sqnr_db for each in estimates for draw in each.draws or ()]
        if levels and min(levels) > -np.inf:
            return Tolerance(min_sqnr=round(np.clip(min(levels) - _ROUNDING_MARGIN_DB, _LOOSEST_DB, _STRICTEST_DB)))
    return FLOAT32_TOLERANCE


def tolerance_between(reference: ir.Model, model: ir.Model, sample: Tensors) -> Tolerance:
    """A model in lower precision may lose what is usual there. Otherwise it may differ by rounding alone."""
    if coarsest_ladder(model) is not None:
        return usual_tolerance(model, reference)
    return rounding_tolerance(reference, sample)


@dataclass(frozen=True)
class GraphCheck:
    emulator: Emulator
    samples: Samples
    notes: list[str]

    def against(self, reference: ir.Model, model: ir.Model, evaluator: Evaluator, tolerance: Tolerance) -> Fault | None:
        try:
            score = evaluator.score(self.emulator.open(model), activity="Running the model in the emulator")
        except RunError as error:
            return Fault("graph", (), "crash", f"The reference runs, but the model does not. {error}")
        return None if tolerance.met_by(score) else self.trace(reference, model, score, tolerance)

    def alone(self, model: ir.Model) -> Fault | None:
        """With no reference, a 16-bit model can still be held against itself in float32. Only range faults count."""
        if not is_in_half_floats(model):
            return None
        with suppress(RunError):
            reference, evaluator = self._in_float32(model)
            fault = self.against(reference, model, evaluator, usual_tolerance(model))
            if fault is not None and fault.cause not in ("overflow", "underflow") and _NOT_FINITE not in fault.detail:
                self.notes.append(f"Against itself in float32: {fault.detail}")
                return None
            return fault
        return None

    def _in_float32(self, model: ir.Model) -> tuple[ir.Model, Evaluator]:
        reference = widened(model)
        try:
            return reference, Evaluator.against(self.emulator.open(reference), "the model", SingleCall(self.samples))
        except InputError:
            # A constant that overflowed when the model was converted makes NaN in any type.
            if not (names := _make_finite(reference)):
                raise
        evaluator = Evaluator.against(self.emulator.open(reference), "the model", SingleCall(self.samples))
        self.notes.append(f"Infinite constants were taken to stand for float32's largest value: {', '.join(names)}.")
        return reference, evaluator

    def trace(self, reference: ir.Model, model: ir.Model, score: Score, tolerance: Tolerance) -> Fault:
        worst = score.worst_samples()[0]
        damage, label = Damage(reference, model, self.emulator), self.samples.labels[worst]
        outcome = f"reach {score.sqnr_db:.1f} dB" if np.isfinite(score.sqnr_db) else _NOT_FINITE
        summary = f"The outputs {outcome} (needed: {tolerance})."
        try:
            tensors = damage.measure([self.samples[worst]])
            origin = damage.origin(tolerance)
        except RunError as error:
            return Fault("graph", (), "different result", f"{summary} Inner tensors were not compared. {error}")
        if origin is None:
            return Fault("graph", (), "different result", f"{summary} No tensor of the same name shows why.")
        found = Survey.of(damage, tensors, origin, samples=1)
        fault = Fault("graph", (origin.node,), origin.cause, f"{origin} {summary}", sample=label, _survey=found)
        node = next(node for node in walk.nodes(model.graph) if node.name == origin.node)
        return self.with_reproducer(fault, model, node, damage.truth)

    def with_reproducer(self, fault: Fault, model: ir.Model, node: ir.Node, truth: Tensors) -> Fault:
        """Cut from the nearest tensors whose right values are known, up to the node."""
        node = [node, *walk.Nesting(model.graph).around(node)][-1]
        outputs = [value for value in walk.outputs_of(node) if value.name in truth]
        if not outputs:
            return fault
        nodes = segment(model, outputs, truth)
        inputs = {name_of(value): truth[name_of(value)] for value in needs(nodes) if not value.is_initializer()}
        expected = {name_of(value): truth[name_of(value)] for value in outputs}
        part = cut(model, nodes, outputs, {name: array.shape for name, array in (inputs | expected).items()})
        runtime = HostedOrt(DEFAULT_TIMEOUT).variant(optimise=False)
        fault = replace(fault, before=spell_nodes(nodes))
        try:
            got = self.emulator.open(part)(inputs)
        except RunError:
            return fault
        # Half of the error that it makes: any real cure gets under that.
        bounds: dict[str, Bounds] = {name: (0.0, _half_error(want, got[name]), []) for name, want in expected.items()}
        if all(np.array_equal(want, got[name]) for name, want in expected.items()):
            self.notes.append("Cut out and fed the right values, the node is right, so there is no reproducer.")
            return fault
        if not _shows(runtime, part, inputs, expected, bounds):
            self.notes.append("ONNX Runtime's CPU provider hides or refuses this, so run the reproducer on the device.")
        return replace(fault, _reproducer=Reproducer(part, inputs, expected, bounds, runtime.script()))


def _make_finite(model: ir.Model) -> list[str]:
    """Returns the constants that it changed."""
    names = []
    for value in walk.constants(model.graph):
        if is_float32(value) and (array := walk.array_of(value)) is not None and np.isinf(array).any():
            edit.set_contents(value, ir.Tensor(np.asarray(np.clip(array, -FLOAT32.largest, FLOAT32.largest))))
            names.append(name_of(value))
    return names


def segment(model: ir.Model, outputs: Sequence[ir.Value], known: Tensors) -> list[ir.Node]:
    """In order: the nodes between the `known` tensors and the outputs."""
    members = set(ancestors(outputs, {value for value in walk.values(model.graph) if value.name in known}))
    return [node for node in model.graph if node in members]


def _shows(runtime: HostedOrt, part: ir.Model, inputs: Tensors, expected: Tensors, bounds: dict[str, Bounds]) -> bool:
    try:
        got = runtime.open(part)(inputs)
    except RunError:
        return False
    wrong = (
        want.shape != got[n].shape or (distance(want, got[n]) > bounds[n][1]).any() for n, want in expected.items()
    )
    return any(wrong)


def _half_error(want: np.ndarray, got: np.ndarray) -> float:
    if want.shape != got.shape or not is_numeric(want):
        return 0.0
    return float(f"{min(distance(want, got).max(initial=0), peak(want)) / 2:.3g}")
