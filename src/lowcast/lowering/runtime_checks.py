"""Try a lowered model in a default ONNX Runtime session on this CPU, as most users will do first."""

from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from lowcast.data.samples import made_up_sample
from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.arrays import Tensors
from lowcast.formats.precisions import FULL
from lowcast.graph import walk
from lowcast.graph.tensors import is_large
from lowcast.lowering.draft import Draft
from lowcast.lowering.space import Space, Widened
from lowcast.lowering.trials import Trials
from lowcast.passes.draws import with_fixed_draws
from lowcast.plan import Choice
from lowcast.runtime.backends.frugal import frugal_session
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import first_call
from lowcast.support import progress
from lowcast.support.bisection import minimal_subset
from lowcast.support.errors import LowcastError, RunError

_MOST_PROBES = 32
_MADE_UP_EXTENT = 32
_SCORED_SAMPLES = 4
_NOTABLE_GAP_DB = 6.0
_AMPLE_DB = 60.0


def keep_runnable(
    space: Space, trials: Trials, widened: Widened, emulator: Emulator, evaluator: Evaluator | None
) -> tuple[Widened, list[str]]:
    """Widen the fewest further nodes for which the session runs the model. Return all that is widened, and notes."""
    progress.announce("Checking in ONNX Runtime")
    before = space.draft.model.value
    probes = _probes(before, emulator, evaluator)
    notes = []
    if is_large(before):
        notes.append("To spare memory, ONNX Runtime's check took the weights as inputs, so it tried no fusion of them.")
    complaint = _complaint(trials.model(widened).value, probes)
    if complaint is None:
        return widened, notes
    if _complaint(before, probes) is not None:
        return widened, [*notes, f"Not checked in ONNX Runtime, which refuses the source too. {complaint}"]

    def with_floats(nodes: Sequence[str]) -> Widened:
        return {**widened, **dict.fromkeys(nodes, Choice(FULL, "ONNX Runtime fails with it lowered"))}

    def runs(nodes: Sequence[str]) -> bool:
        return _complaint(trials.model(with_floats(nodes)).value, probes) is None

    candidates = [node for node in space.options if node not in widened]
    if not runs(candidates):
        return widened, [*notes, f"A default ONNX Runtime session refuses the result. {complaint}"]
    return with_floats(minimal_subset(candidates, runs)), notes


def runtime_notes(draft: Draft, evaluator: Evaluator | None) -> list[str]:
    """Say so if the session refuses the draft's model, or scores it far lower than the emulator did."""
    if evaluator is None or draft.score is None:
        return []
    progress.announce("Checking in ONNX Runtime")
    samples = list(draft.score.samples)[:_SCORED_SAMPLES]
    advice = "`lowcast diagnose` would say why; --target ort-cpu is made for that runtime."
    try:
        real_db = evaluator.score(OnnxRuntime().open(with_fixed_draws(draft.model.value)), samples).sqnr_db
    except RunError as error:
        return [f"A default ONNX Runtime session does not run the result. {error} {advice}"]
    if real_db < min(draft.score.only(samples).sqnr_db - _NOTABLE_GAP_DB, _AMPLE_DB):
        return [f"A default ONNX Runtime session on this CPU gives only {real_db:.1f} dB. {advice}"]
    return []


def _complaint(model: ir.Model, probes: Sequence[Tensors]) -> str | None:
    try:
        run = frugal_session(model) if is_large(model) else OnnxRuntime().open(model)
        for inputs in probes:
            run(inputs)
    except RunError as error:
        return str(error)
    return None


def _probes(model: ir.Model, emulator: Emulator, evaluator: Evaluator | None) -> list[Tensors]:
    """Inputs to run. Some kernels refuse a type only when they run, and each branch needs a sample that takes it."""
    if evaluator is not None:
        has_branches = len(walk.graphs(model.graph)) > 1
        count = min(len(evaluator), _MOST_PROBES) if has_branches else 1
        return [first_call(evaluator.workload, index) for index in range(count)]
    with suppress(LowcastError):
        inputs = made_up_sample(model, _MADE_UP_EXTENT)
        emulator.literal.open(model)(inputs)
        return [inputs]
    return []
