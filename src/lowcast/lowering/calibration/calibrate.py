"""Calibration from start to end: observe the samples, choose smoothing and ranges, and round the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.calibrator import Settings
from lowcast.lowering.calibration.gptq import Moments
from lowcast.lowering.calibration.observe import CalibrationRun
from lowcast.lowering.calibration.tied import for_every_reader
from lowcast.lowering.calibration.weights import fit_weights
from lowcast.lowering.draft import Draft
from lowcast.lowering.request import Recipe
from lowcast.passes.smooth import smooth
from lowcast.plan import Plan, Range, Smoothing, Weights, default_precision
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.profile import count_macs
from lowcast.runtime.tasks import Executor, Lazy
from lowcast.runtime.workload import Workload, first_call
from lowcast.support import progress
from lowcast.support.threads import sharing_blas_threads

_ENOUGH_SAMPLES = 32
_MOST_MACS = 1e11  # that are spent on further samples: a few seconds


@dataclass(frozen=True)
class _Tables:
    smoothing: dict[str, Smoothing]
    ranges: dict[str, Range]
    weights: dict[str, Weights]


@dataclass(frozen=True)
class _LayerInput:
    """What the layers that read one tensor need to know of it, to round their weights."""

    smoothing: Smoothing | None
    moments: dict[str, Moments]


def calibrate(draft: Draft, recipe: Recipe, emulator: Emulator, evaluator: Evaluator, samples: Sequence[int]) -> Draft:
    """Return the draft with its model smoothed, and with smoothing, ranges and rounded weights in its plan."""
    plan = draft.plan
    precision = default_precision(plan)
    method = recipe.method if precision.clips_activations else "minmax"
    smooths = precision.gains_from_smoothing and recipe.uses("smoothing")
    adds_wide_ops = smooths and recipe.smooths_with_wide_ops and not plan.scheme.has_floats
    settings = Settings(plan.scheme, precision, method, smooths, recipe.finer_inputs, adds_wide_ops)
    observed = _samples_to_observe(draft.model.value, emulator, evaluator.workload, samples)
    if len(observed) < len(samples):
        draft = draft.noting(f"To save time, calibration read {len(observed)} of the samples, evenly spread.")
    run = CalibrationRun(plan, settings, emulator, observed)
    depends_on = "calibration", draft.model, run, recipe, evaluator.shared_workload
    with sharing_blas_threads():
        tables = evaluator.executor.remember(
            lambda: _calibrate(draft.model, run, recipe, evaluator), depends_on, (_Tables, Smoothing, Range, Weights)
        )
    plan = replace(plan, smoothing=tables.smoothing, ranges=tables.ranges, weights=tables.weights)
    return replace(draft, plan=plan, model=Lazy.of(_smoothed(draft.model.value, plan)))


def _samples_to_observe(model: ir.Model, emulator: Emulator, workload: Workload, samples: Sequence[int]) -> list[int]:
    """Ranges and moments settle after a few dozen samples, so a heavy model is shown no more than that.

    They are spread evenly, since data is often sorted by class or length. A model with subgraphs is shown every
    sample, since a branch may be taken by just one.
    """
    if len(samples) <= _ENOUGH_SAMPLES or len(walk.graphs(model.graph)) > 1:
        return list(samples)
    macs = sum(count_macs(model, emulator, first_call(workload, samples[0])).values())
    affordable = int(_MOST_MACS / max(macs, 1))
    count = min(max(affordable, _ENOUGH_SAMPLES), len(samples))
    return [samples[place * len(samples) // count] for place in range(count)]


def _calibrate(model: Lazy[ir.Model], run: CalibrationRun, recipe: Recipe, evaluator: Evaluator) -> _Tables:
    findings = run.findings(model, evaluator)
    smoothing = {name: entry for finding in findings for name, entry in finding.smoothing.items()}
    plan = replace(run.plan, smoothing=smoothing)
    smoothed = Lazy(_smoothed, model, plan)
    # Moments are large, so each is handed on and then forgotten.
    inputs = [_LayerInput(next(iter(each.smoothing.values()), None), each.moments) for each in findings if each.moments]
    findings = [replace(finding, moments={}) for finding in findings]
    weights = _round_weights(smoothed, plan, recipe, inputs, evaluator.executor)
    weights = for_every_reader(smoothed.value.graph, weights)
    if not run.settings.precision.needs_calibration:
        return _Tables(smoothing, {}, weights)

    nodes = _nodes_by_name(smoothed.value)
    operands = {
        name_of(walk.inputs_of(nodes[name])[index]): found
        for finding in findings
        for (name, index), found in finding.operand_ranges.items()
    }
    # Smoothing renames each tensor that it changes, so only those need a second look.
    seen = frozenset({*operands, *(name for finding in findings for name in finding.tensor_ranges)})
    findings += replace(run, plan=plan, seen=seen).findings(smoothed, evaluator)
    tensors = {name: found for each in findings for name, found in each.tensor_ranges.items() if found is not None}
    return _Tables(smoothing, tensors | operands, weights)


def _round_weights(
    model: Lazy[ir.Model], plan: Plan, recipe: Recipe, inputs: list[_LayerInput], executor: Executor
) -> dict[str, Weights]:
    """Empties `inputs` as it goes."""
    count = len(inputs)
    pending = (inputs.pop(0) for _ in range(count))
    results = executor.map(_round_readers, pending, Lazy(_nodes_by_name, model), plan, recipe, concurrently=True)
    weights: dict[str, Weights] = {}
    for _ in progress.track(range(count), "Rounding weights"):
        weights |= next(results)
    return weights


def _round_readers(nodes: dict[str, ir.Node], plan: Plan, recipe: Recipe, read: _LayerInput) -> dict[str, Weights]:
    return {
        name: fit_weights(Layer(nodes[name]), moments, read.smoothing, plan, recipe)
        for name, moments in read.moments.items()
    }


def _smoothed(model: ir.Model, plan: Plan) -> ir.Model:
    model = model.clone()
    smooth(model, plan.smoothing, plan.scheme)
    return model


def _nodes_by_name(model: ir.Model) -> dict[str, ir.Node]:
    return {name_of(node): node for node in walk.nodes(model.graph)}
