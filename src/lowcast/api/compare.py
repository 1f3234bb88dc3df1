"""`compare`: measure a candidate model against its reference, and say where the damage starts."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lowcast.api.command import command
from lowcast.api.shared import arithmetic_notes, check_emulated, check_signatures, emulator_for, tolerance_of
from lowcast.data.checkpoints import holds_tensors, read_checkpoints
from lowcast.data.samples import DataSource, Samples, made_up_sample
from lowcast.diagnosis.checkpoints import CheckpointFigures, compare_checkpoints
from lowcast.diagnosis.damage import Origin, TensorFigures
from lowcast.diagnosis.survey import Survey, survey
from lowcast.evaluate.evaluator import Evaluator, Metric
from lowcast.evaluate.figures import Figures, output_figures
from lowcast.evaluate.tolerance import FLOAT32_TOLERANCE, Tolerance, tolerance_of_arrays, usual_tolerance
from lowcast.evaluate.verdict import Measurement, Verdict, reasons_unverified, verdict_of
from lowcast.graph.load import ModelSource, load
from lowcast.passes.compute_types import set_compute_types
from lowcast.passes.draws import random_nodes, with_fixed_draws
from lowcast.runtime.arithmetic.rewrite import compute_types_of
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT
from lowcast.runtime.choose import choose_backend
from lowcast.runtime.tasks import open_executor
from lowcast.runtime.workload import SingleCall
from lowcast.support.errors import InputError
from lowcast.support.files import PathLike
from lowcast.targets.resolver import Setting

_TRACED_SAMPLES = 3
_MADE_UP_EXTENT = 32
_MADE_UP = "There was no data, so the inputs are made up. Real ones may reach other ranges."


@dataclass(frozen=True)
class CompareResult:
    verdict: Verdict
    backend: str
    tolerance: Tolerance
    sqnr_db: float
    """The worst output's, pooled over samples."""
    cosine: float
    metric: float | None
    samples: int
    outputs: tuple[Figures, ...]
    tensors: tuple[TensorFigures, ...]
    """In the emulator, on the few samples with the largest error."""
    origin: Origin | None
    notes: tuple[str, ...]
    checkpoints: tuple[CheckpointFigures, ...] = ()
    """Only where two sets of checkpoints were compared."""
    last_good: str | None = None
    first_bad: str | None = None
    _subject: str = field(default="", repr=False, compare=False)
    _survey: Survey = field(default=Survey(), repr=False, compare=False)


@command
def compare(
    reference: ModelSource | Mapping[str, Any],
    candidate: ModelSource | Mapping[str, Any],
    *,
    data: DataSource | None = None,
    target: PathLike = "generic",
    backend: str = "emulator",
    min_sqnr: float | None = None,
    min_cosine: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
    compute_type: Setting | None = None,
    node_compute_types: Mapping[str, str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    scheduler: str | None = None,
) -> CompareResult:
    """Run the reference in the emulator and the candidate on `backend`, and compare them.

    Without `data`, inputs are made up, and a result within tolerance is "unverified". Two sets of checkpoints
    (folders, files or dicts of tensors) are compared as they are.
    """
    asked = tolerance_of(min_sqnr, min_cosine, metric, min_metric)
    if holds_tensors(reference) or holds_tensors(candidate):
        if (
            data is not None
            or metric
            or scheduler is not None
            or compute_type
            or node_compute_types
            or (backend, target) != ("emulator", "generic")
        ):
            raise InputError(
                "Checkpoints are not run, so --data, --metric, --backend, --target and --scheduler do not apply."
            )
        return _compare_checkpoints(reference, candidate, asked)
    assert not isinstance(reference, Mapping) and not isinstance(candidate, Mapping)
    check_emulated(backend, compute_type, node_compute_types)
    runtime = choose_backend(backend, emulator := emulator_for(target, compute_type), timeout)
    trusted, tested = load(reference, "the reference"), load(candidate, "the candidate")
    notes = check_signatures(trusted, tested)
    set_compute_types(tested.model, node_compute_types or {})
    tolerance = asked or usual_tolerance(
        tested.model, trusted.model, emulator.resolver if runtime is emulator else None
    )
    samples = Samples(made_up_sample(trusted.model, _MADE_UP_EXTENT) if data is None else data, trusted.model)
    with open_executor(scheduler) as executor:
        try:
            evaluator = Evaluator.against(
                emulator.literal.later(trusted.model), trusted.label, SingleCall(samples), metric, executor
            )
        except InputError as error:
            if data is None:
                raise InputError(
                    f"{trusted.label} does not run on made-up inputs. Give samples with --data."
                ) from error
            raise
        opened = emulator.later if runtime is emulator else runtime.open
        score = evaluator.score(opened(with_fixed_draws(tested.model)), activity=f"Running {tested.label}")
    if scheduler is not None and runtime is not emulator:
        notes.append(f"Only the reference ran on the cluster; {runtime.name} ran on this machine.")
    measurements = tolerance.measure(score)
    if data is None:
        measurements.append(Measurement.missing(_MADE_UP))
    notes += [*executor.notes, *samples.notes, *reasons_unverified(measurements)]
    if random_nodes(trusted.model):
        notes.append("Random ops were given the same fixed draws on both sides.")

    if runtime is emulator and emulator.resolver is not None:
        used = Counter(chosen.name for _, chosen in compute_types_of(tested.model, emulator.resolver).values())
        if used.keys() - {"float32"} or compute_type:
            counts = ", ".join(f"{number} in {name}" for name, number in used.items()) or "there are none"
            notes.append(f"The candidate's MatMul, Gemm and Conv ops: {counts}.")
    verdict = verdict_of(measurements)
    to_blame = verdict == "fail"
    if to_blame and runtime != emulator and tolerance.met_by(evaluator.score(emulator.open(tested.model))):
        notes.append(
            f"In the emulator the candidate is within tolerance, so {runtime.name} is at fault, not the graph."
        )
        to_blame = False
    worst = [samples[index] for index in score.worst_samples()[:_TRACED_SAMPLES]]
    found = survey(trusted.model, tested.model, emulator, worst, tolerance if to_blame else None)
    return CompareResult(
        verdict=verdict,
        backend=runtime.name,
        tolerance=tolerance,
        sqnr_db=score.sqnr_db,
        cosine=score.cosine,
        metric=score.metric,
        samples=len(samples),
        outputs=output_figures(score),
        tensors=found.tensors,
        origin=found.origin,
        notes=(*notes, *found.notes, *arithmetic_notes(emulator, tested.model if runtime is emulator else None)),
        _subject=f"{tested.label} against {trusted.label}",
        _survey=found,
    )


def _compare_checkpoints(reference: Any, candidate: Any, asked: Tolerance) -> CompareResult:
    if not holds_tensors(reference) or not holds_tensors(candidate):
        raise InputError(
            "Give two models, or two sets of checkpoints that exist. To hold a model against checkpoints, use "
            "`lowcast diagnose MODEL --golden CHECKPOINTS`."
        )
    trusted, tested = read_checkpoints(reference), read_checkpoints(candidate)
    tolerance = asked or tolerance_of_arrays([*trusted.values(), *tested.values()]) or FLOAT32_TOLERANCE
    if not (found := compare_checkpoints(trusted, tested, tolerance)):
        raise InputError("No checkpoint of one side matches one of the other, by name, value or shape.")
    bad = next((index for index, each in enumerate(found) if not each.passed), len(found))
    lone = [name for name in trusted if name not in {each.name for each in found}]
    measurements = [Measurement.counting("checkpoints that differ", [each for each in found if not each.passed])]
    if list(trusted)[-1] in lone:  # a run that died early agrees as far as it went
        measurements.append(Measurement.missing("The last checkpoint has no match."))
    notes = [f"Not compared, as nothing matches them: {', '.join(lone)}."] if lone else []
    notes += [
        f"'{each.name}' agrees only once it is transposed."
        for each in found
        if each.layout == "transposed" and each.passed
    ]
    cosines = [each.cosine for each in found]
    return CompareResult(
        verdict=verdict_of(measurements),
        backend="checkpoints",
        tolerance=tolerance,
        sqnr_db=min(each.sqnr_db for each in found),
        cosine=math.nan if any(map(math.isnan, cosines)) else min(cosines),
        metric=None,
        samples=1,
        outputs=(),
        tensors=(),
        origin=None,
        notes=tuple(notes),
        checkpoints=tuple(found),
        last_good=found[bad - 1].name if bad else None,
        first_bad=found[bad].name if bad < len(found) else None,
    )
