"""What `lower` and `build` make of a finished search: the last checks, and the result."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.api.runtimes import runtime_figures, runtime_notes
from lowcast.api.shared import arithmetic_notes
from lowcast.diagnosis.survey import Survey, survey_later
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.figures import Figures, RuntimeFigures, output_figures
from lowcast.evaluate.kernels import missing_kernel_notes
from lowcast.evaluate.kinds.criteria import notes_on_ties
from lowcast.evaluate.op_rules import dynamic_nodes
from lowcast.evaluate.reach import macs_per_call
from lowcast.evaluate.rules import broken_rules
from lowcast.evaluate.snapshot import Snapshot, mac_shares, snapshot_of
from lowcast.evaluate.task_figures import TaskFigures, task_figures, task_notes
from lowcast.evaluate.tolerance import Tolerance
from lowcast.evaluate.verdict import Measurement, Verdict, findings_of, reasons_unverified, verdict_of
from lowcast.formats.floats import FLOAT16, peak
from lowcast.graph import walk
from lowcast.graph.load import Loaded
from lowcast.graph.save import checker_complaint, stored_bytes
from lowcast.graph.skeleton import to_proto
from lowcast.lowering.budget import MEGABYTE, in_bytes
from lowcast.lowering.draft import CurvePoint, Draft, Sensitivity
from lowcast.lowering.request import Request
from lowcast.plan import Plan
from lowcast.support.errors import RunError
from lowcast.targets import Target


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
    megabytes: float
    """The size of its graphs and their weights, in the millions of bytes that `max_megabytes` bounds."""
    runtime: RuntimeFigures | None
    """None if the target names no runtime, or that is not installed."""
    task: TaskFigures | None
    """None if the model has no known task, or there was no data."""
    plan: Plan
    sensitivity: tuple[Sensitivity, ...]
    curve: tuple[CurvePoint, ...]
    snapshot: Snapshot | None
    """Of a quantised result."""
    failures: tuple[str, ...]
    """A sentence for each part, sample or kind of output that fails by itself."""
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


def check_and_describe(draft: Draft, source: Loaded, request: Request, evaluator: Evaluator | None) -> LowerResult:
    """Hold a finished lowering to ONNX's checker and the target's rules, and give its result. Nothing is written."""
    if draft.lowered_for_second_target:
        request = request.for_second_target()
    model, score, emulator, tolerance = draft.model.value, draft.score, request.emulator, request.tolerance
    measurements = tolerance.measure(score)
    if draft.runtime_check is not None:
        measurements += draft.runtime_check.measure(tolerance)
    measurements += _compilers_refusals(model, request.target)
    notes = [
        *runtime_notes(draft, request),
        *task_notes(evaluator.task if evaluator else None, score, tolerance),
        *draft.notes,
        *request.pins.overruled_in(draft.plan),
        *notes_on_file(source.model, model, request.target),
        *notes_on_ties(score, tolerance.noise),
        *reasons_unverified(measurements),
        *arithmetic_notes(emulator, model),
    ]
    megabytes = request.size_of(model) / MEGABYTE
    if (size := _measure_size(megabytes, request)) is not None and size.fails():
        measurements.append(size)
        notes.append(f"The result takes {size.error:.4g} MB, which is more than the {size.allowed:g} MB allowed.")
    macs = draft.macs or macs_per_call(model, emulator.literal, evaluator)
    return LowerResult(
        verdict=verdict_of(measurements),
        precision=draft.plan.precision,
        tolerance=tolerance,
        sqnr_db=score.sqnr_db if score else None,
        cosine=score.cosine if score else None,
        metric=score.metric if score else None,
        outputs=output_figures(score) if score else (),
        samples=len(score.samples) if score else 0,
        held_back=draft.held_back,
        macs=mac_shares(model, macs, request.target.quantisation),
        size=stored_bytes(model) / stored_bytes(source.model),
        megabytes=megabytes,
        runtime=runtime_figures(draft, source.model, request, evaluator),
        task=task_figures(evaluator.task, score, evaluator.workload.labels) if evaluator else None,
        plan=draft.plan,
        sensitivity=draft.sensitivity,
        curve=draft.curve,
        snapshot=snapshot_of(model),
        failures=findings_of(measurements),
        notes=tuple(dict.fromkeys(notes)),
        output=None,
        plan_file=None,
        export_file=None,
        _model=model,
        _subject=source.label,
        _survey=survey_later(source.model, draft.plan, model, emulator, evaluator, score, tolerance, macs),
    )


def notes_on_file(source: ir.Model, model: ir.Model, target: Target) -> list[str]:
    """Say what is wrong with a lowered graph, as far as that shows without running it."""
    return [
        *_checker_notes(source, model),
        *_overflow_notes(source, model),
        *_broken_rule_notes(model, target),
        *missing_kernel_notes(model, target),
    ]


def _checker_notes(source: ir.Model, model: ir.Model) -> list[str]:
    """A result that the checker refuses is an error, unless it refuses the source too."""
    complaint = checker_complaint(model)
    if complaint is None:
        return []
    if checker_complaint(source) is None:
        raise RunError(f"The result fails ONNX's checker, so it was not written: {complaint}")
    return [f"ONNX's checker refuses the result, as it does the source: {complaint}"]


def _broken_rule_notes(model: ir.Model, target: Target) -> list[str]:
    broken = list(broken_rules(model, target))
    if not broken:
        return []
    node, problem = broken[0]
    return [
        f"The result breaks {len(broken)} of the target's rules, which `lowcast inspect --target` lists. "
        f"The first is at '{node.name}': {problem}."
    ]


def _compilers_refusals(model: ir.Model, target: Target) -> list[Measurement]:
    """A runtime leaves such a node to the CPU, but a compiler of fixed graphs has nowhere to leave it."""
    if target.backend:
        return []
    return [
        Measurement("refused nodes", 1, finding=f"{target.name} cannot build '{node.name}': {problem}.")
        for node, problem in dynamic_nodes(model, target)
    ]


def _measure_size(megabytes: float, request: Request) -> Measurement | None:
    """A search keeps to the budget, but a replayed plan or what a runtime needs widened may not."""
    if request.max_megabytes is None:
        return None
    return Measurement("megabytes", megabytes, in_bytes(request.max_megabytes) / MEGABYTE)


def _overflow_notes(source: ir.Model, model: ir.Model) -> Iterator[str]:
    halves = {
        each.name: walk.array_of(each) for each in walk.constants(model.graph) if each.dtype == ir.DataType.FLOAT16
    }
    for value in walk.constants(source.graph):
        before, after = walk.array_of(value), halves.get(value.name)
        if before is None or after is None or peak(before) <= FLOAT16.largest:
            continue
        if np.isinf(after).sum() > np.isinf(before).sum():
            yield f"The constant '{value.name}' is too large for its new type, and became infinite."
