"""What `lower` and `build` make of a finished search: the last checks, the files and the result."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.api.shared import arithmetic_notes
from lowcast.diagnosis.survey import Survey, survey_later
from lowcast.evaluate.figures import Figures, output_figures
from lowcast.evaluate.rules import broken_rules
from lowcast.evaluate.snapshot import Snapshot, mac_shares, snapshot_of
from lowcast.evaluate.tolerance import Tolerance
from lowcast.evaluate.verdict import Verdict, reasons_unverified, verdict_of
from lowcast.formats.floats import FLOAT16, peak
from lowcast.graph import walk
from lowcast.graph.load import Loaded
from lowcast.graph.save import checker_complaint, save
from lowcast.graph.skeleton import skeleton, to_proto
from lowcast.lowering.job import CurvePoint, Job, Outcome, Sensitivity
from lowcast.plan import Plan
from lowcast.runtime.profile import count_macs
from lowcast.runtime.workload import first_call
from lowcast.support.errors import RunError
from lowcast.support.files import together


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
    size = _stored_bytes(model) / _stored_bytes(source.model)
    with together():
        if path is not None:
            written = save(model, path)
            size = written / source.size if source.files else size
        if plan_file is not None:
            outcome.plan.save(plan_file)
    macs = outcome.macs or count_macs(
        model, job.emulator.literal, first_call(job.evaluator.workload) if job.evaluator else None
    )
    measurements = job.tolerance.measure(score)
    notes += reasons_unverified(measurements)
    notes[:0] = job.evaluator.executor.notes if job.evaluator else []
    return LowerResult(
        verdict=verdict_of(measurements),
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
        _survey=survey_later(
            source.model, outcome.plan, model, job.emulator, job.evaluator, score, job.tolerance, macs
        ),
    )


def _stored_bytes(model: ir.Model) -> int:
    proto, weights = skeleton(model)
    return int(proto.ByteSize()) + sum(tensor.nbytes for tensor in weights.values())


def _overflowed(source: ir.Model, result: ir.Model) -> Iterator[str]:
    halves = {value.name for value in walk.constants(result.graph) if value.dtype == ir.DataType.FLOAT16}
    softened = {value.name: walk.array_of(value) for value in walk.constants(result.graph)}
    for value in walk.constants(source.graph):
        before, after = walk.array_of(value), softened.get(value.name)
        if value.name in halves and before is not None and after is not None and peak(before) > FLOAT16.largest:
            yield from [walk.name_of(value)] if np.isinf(after).sum() > np.isinf(before).sum() else []
