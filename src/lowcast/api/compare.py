"""`compare`: measure a candidate model against its reference, and say where the damage starts."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from lowcast.api.bundles import Bundle, open_bundle
from lowcast.api.command import command
from lowcast.api.compare_folders import configs_for, fitted_to, measure_configs, measure_steps, with_companions
from lowcast.api.shared import (
    arithmetic_notes,
    check_emulated,
    check_signatures,
    dataset_of,
    emulator_for,
    tolerance_of,
)
from lowcast.data.checkpoints import holds_tensors, read_checkpoints
from lowcast.data.folders import MAIN, is_model_folder
from lowcast.data.samples import DataSource, Samples, made_up_sample
from lowcast.diagnosis.checkpoints import CheckpointFigures, compare_checkpoints
from lowcast.diagnosis.damage import Origin, TensorFigures
from lowcast.diagnosis.survey import Survey, survey
from lowcast.evaluate.dataset import DataOptions, Dataset
from lowcast.evaluate.evaluation import Evaluation
from lowcast.evaluate.evaluator import Evaluator, Metric
from lowcast.evaluate.figures import Figures, RuntimeFigures, output_figures
from lowcast.evaluate.kinds.criteria import notes_on_ties
from lowcast.evaluate.reach import branch_notes, following_branches
from lowcast.evaluate.task_figures import TaskFigures, task_figures, task_notes
from lowcast.evaluate.tolerance import (
    FLOAT32_TOLERANCE,
    Tolerance,
    is_in_half_floats,
    tolerance_of_arrays,
    usual_divergence,
    usual_tolerance,
)
from lowcast.evaluate.verdict import Measurement, Verdict, findings_of, reasons_unverified, verdict_of
from lowcast.graph import walk
from lowcast.graph.load import ModelSource
from lowcast.graph.walk import name_of
from lowcast.passes.compute_types import COMPUTE_TYPE_KEY, set_compute_types
from lowcast.passes.draws import random_nodes, with_fixed_draws
from lowcast.runtime.arithmetic.rewrite import compute_types_of, input_type
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.backends.fallback import Fallback
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT, fallbacks_of
from lowcast.runtime.choose import choose_backend
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.script_timing import measure_speedup_of_script
from lowcast.runtime.tasks import open_executor
from lowcast.runtime.timing import measure_speedup
from lowcast.runtime.workload import first_call
from lowcast.support.errors import InputError, RunError
from lowcast.support.files import PathLike
from lowcast.targets import Target
from lowcast.targets.resolver import ComputeTypeResolver, Setting

_TRACED_SAMPLES = 3
_MADE_UP_EXTENT = 32
_MADE_UP = "There was no data, so the inputs are made up. Real ones may reach other ranges."


@dataclass(frozen=True)
class CompareResult:
    verdict: Verdict
    backend: str
    tolerance: Tolerance
    sqnr_db: float
    """The SQNR of the worst output, pooled over samples."""
    cosine: float
    metric: float | None
    samples: int
    outputs: tuple[Figures, ...]
    tensors: tuple[TensorFigures, ...]
    """Inner tensors, measured in the emulator on the few samples with the largest error."""
    origin: Origin | None
    notes: tuple[str, ...]
    runtime: RuntimeFigures | None = None
    """Set where the candidate ran on a real backend."""
    task: TaskFigures | None = None
    """Set where the model has a known task."""
    checkpoints: tuple[CheckpointFigures, ...] = ()
    """This and the next two are set only where two sets of checkpoints were compared."""
    last_good: str | None = None
    first_bad: str | None = None
    failures: tuple[str, ...] = ()
    """A sentence for each part, sample or kind of output that fails by itself."""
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
    task: str | None = None,
    labels: Sequence[Any] | None = None,
    state: Mapping[str, str] | None = None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    max_kl: float | None = None,
    compute_type: Setting | None = None,
    node_compute_types: Mapping[str, str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    scheduler: str | None = None,
) -> CompareResult:
    """Run the reference in the emulator and the candidate on `backend`, and compare them.

    Either may be a model's folder, and `data` may then be raw. Without `data`, inputs are made up,
    and a result within tolerance is "unverified". Two sets of checkpoints
    (folders, files or dicts of tensors) are compared as they are.
    """
    asked = tolerance_of(min_sqnr, min_cosine, metric, min_metric, min_agreement, max_drop, max_kl)
    if any(holds_tensors(each) and not is_model_folder(each) for each in (reference, candidate)):
        if task or state or labels is not None or asked.needs_task:
            raise InputError("Checkpoints have no task, so --task, --state and a task's bounds do not apply.")
        runs_something = data is not None or scheduler is not None or metric or compute_type or node_compute_types
        if runs_something or backend != "emulator" or target != "generic":
            raise InputError(
                "Checkpoints are not run, so --data, --metric, --backend, --target and --scheduler do not apply."
            )
        return _compare_checkpoints(reference, candidate, asked)

    assert not isinstance(reference, Mapping) and not isinstance(candidate, Mapping)
    check_emulated(backend, compute_type, node_compute_types)
    emulator = emulator_for(target, compute_type)
    runtime = choose_backend(backend, emulator, timeout)
    is_emulated = runtime is emulator
    references = open_bundle(reference, "the reference")
    candidates = open_bundle(candidate, "the candidate")
    trusted, tested = references.main, candidates.main
    dataset = dataset_of(references, data, task, labels, state, asked) or _made_up_dataset(references)
    notes = _check_bundles(references, candidates, dataset)
    configs = configs_for(candidates, references)
    folder_checks = []
    if data is not None:
        folder_checks = measure_configs(references, configs, dataset, DataOptions(data, task, labels, state or {}))
    notes += set_compute_types(tested.model, node_compute_types or {})
    if dataset.is_generative:
        tolerance = asked or usual_divergence(candidates.models.values())
    else:
        tolerance = asked or usual_tolerance(tested.model, trusted.model, emulator.resolver if is_emulated else None)
    reference_emulator = emulator.literal
    if is_emulated:
        for graph in references.graphs.values():
            _settle_compute_types(graph.model, emulator.target)
        reference_emulator = emulator.with_true_float32

    with open_executor(scheduler) as executor:
        try:
            evaluation = Evaluation.against(
                references.graphs, references.configs, dataset, reference_emulator, metric, executor
            )
        except InputError as error:
            if data is not None:
                raise
            raise InputError(f"{trusted.label} does not run on made-up inputs. Give samples with --data.") from error
        if data is not None:
            evaluation = replace(evaluation, main=following_branches(evaluation.main, trusted.model, emulator))
        evaluation = fitted_to(evaluation, candidates, configs, state or {})
        evaluator = with_companions(evaluation, candidates, runtime)
        model = with_fixed_draws(tested.model)
        run_candidate = emulator.later(model) if is_emulated else runtime.open(model)
        score = evaluator.score(run_candidate, activity=f"Running {tested.label}")
        if tolerance.met_by(score):
            folder_checks += measure_steps(evaluation, candidates, configs, state or {}, runtime, tolerance)
    measurements = [*tolerance.measure(score), *folder_checks]
    if data is None:
        measurements.append(Measurement.missing(_MADE_UP))
    fallback = Fallback.of_graphs(fallbacks_of(runtime))
    if fallback.is_total:
        measurements += map(Measurement.missing, fallback.notes)
    else:
        notes += fallback.notes
    verdict = verdict_of(measurements)

    if scheduler is not None and not is_emulated:
        notes.append(f"Only the reference ran on the cluster; {runtime.name} ran on this machine.")
    notes += [*executor.notes, *dataset.notes, *task_notes(evaluator.task, score, tolerance)]
    notes += reasons_unverified(measurements)
    notes += notes_on_ties(score, tolerance.noise)
    notes += branch_notes(trusted.model, evaluator, score, tolerance)
    if random_nodes(trusted.model):
        notes.append("Random ops were given the same fixed draws on both sides.")
    if is_emulated:
        notes += _notes_on_compute_types(tested.model, emulator, even_if_exact=bool(compute_type))
    graph_is_at_fault = not tolerance.met_by(score)
    emulated = evaluator if is_emulated else with_companions(evaluation, candidates, emulator)
    if graph_is_at_fault and not is_emulated and tolerance.met_by(emulated.score(emulator.open(tested.model))):
        graph_is_at_fault = False
        notes.append(
            f"In the emulator the candidate is within tolerance, so {runtime.name} is at fault, not the graph."
        )
    if verdict != "fail" and not is_emulated and is_in_half_floats(model):
        notes += _notes_on_hidden_rounding(model, runtime.name, emulator, emulated, tolerance)

    in_runtime = None
    if not is_emulated:
        speedup = _speedup(runtime, references, candidates, evaluation)
        in_runtime = RuntimeFigures(runtime.name, score.sqnr_db, speedup, fallback.nodes)

    found = Survey()
    if not dataset.is_generative:  # whose every inner tensor, for a whole text, would not fit in memory
        worst = [first_call(evaluator.workload, index) for index in score.worst_samples()[:_TRACED_SAMPLES]]
        broken = tolerance if graph_is_at_fault else None
        found = survey(trusted.model, tested.model, emulator, worst, broken, reference_emulator)
    return CompareResult(
        verdict=verdict,
        backend=runtime.name,
        tolerance=tolerance,
        sqnr_db=score.sqnr_db,
        cosine=score.cosine,
        metric=score.metric,
        samples=len(evaluator),
        outputs=output_figures(score),
        tensors=found.tensors,
        origin=found.origin,
        notes=(*notes, *found.notes, *arithmetic_notes(emulator, tested.model if runtime is emulator else None)),
        runtime=in_runtime,
        task=task_figures(evaluator.task, score, evaluator.workload.labels),
        failures=findings_of(measurements),
        _subject=f"{candidates.label} against {references.label}",
        _survey=found,
    )


def _made_up_dataset(reference: Bundle) -> Dataset:
    if len(reference.graphs) > 1:
        raise InputError(f"{reference.label} has several graphs, which only real data can drive. Give --data.")
    samples = Samples(made_up_sample(reference.main.model, _MADE_UP_EXTENT), reference.main.model)
    return Dataset(None, samples, None, [None] * len(samples), notes=tuple(samples.notes))


def _check_bundles(reference: Bundle, candidate: Bundle, dataset: Dataset) -> list[str]:
    """Two exports of a decoder may take different inputs, since a script reads each one's signature."""
    if reference.graphs.keys() != candidate.graphs.keys():
        raise InputError(f"Only one of {reference.label} and {candidate.label} has an encoder. Give both as folders.")
    notes = []
    for role, graph in reference.graphs.items():
        if role != MAIN or not dataset.is_generative:
            notes += check_signatures(graph, candidate.graphs[role])
    return notes


def _speedup(backend: Backend, reference: Bundle, candidate: Bundle, evaluation: Evaluation) -> float | None:
    if evaluation.script is None:
        return measure_speedup(backend, reference.main.model, candidate.main.model, evaluation.main.workload)
    return measure_speedup_of_script(backend, evaluation.script, reference.models, candidate.models)


def _settle_compute_types(reference: ir.Model, target: Target) -> None:
    """Give each of the reference's matrix ops a compute type, so that the candidate's settings do not reach it.

    An op in low precision computes as the target does by default, and one with a compute type of its own keeps that.
    So a lowered model agrees with itself exactly. Any other op in float32 stays exact, and a compute type that the
    user asks for applies to the candidate alone, since measuring it is the point of asking.
    """
    settled = {}
    for node in walk.nodes(reference.graph):
        inputs = input_type(node, target)
        if inputs is None:
            continue
        resolver = ComputeTypeResolver(target).for_op(node.op_type)
        has_default = inputs != "float32" and inputs in resolver.target.inputs
        settled[name_of(node)] = resolver.target.inputs[inputs].default if has_default else "float32"
        if (own := node.metadata_props.get(COMPUTE_TYPE_KEY)) is not None:
            with suppress(InputError):  # the reference may have been made for another target
                settled[name_of(node)] = resolver.resolve(inputs, own).name
    set_compute_types(reference, settled)


def _notes_on_hidden_rounding(
    model: ir.Model, backend: str, emulator: Emulator, evaluator: Evaluator, tolerance: Tolerance
) -> list[str]:
    """A backend may compute 16-bit nodes in float32, as those on a CPU do, and so hide what true rounding would do."""
    try:
        score = evaluator.score(emulator.open(model), activity="Checking with true rounding")
    except RunError as error:
        return [f"{backend} may compute 16-bit nodes in float32, and the emulator could not check that. {error}"]
    if tolerance.met_by(score):
        return []
    outcome = "gives NaN or infinity" if score.broken else f"is outside the tolerance, at {score.sqnr_db:.1f} dB"
    return [
        f"With every 16-bit result rounded, as in the emulator, the candidate {outcome}. {backend} computes in a wider "
        "type such as float32, so its result says nothing of overflow or rounding on other hardware."
    ]


def _notes_on_compute_types(model: ir.Model, emulator: Emulator, *, even_if_exact: bool) -> list[str]:
    assert emulator.resolver is not None
    used = Counter(chosen.name for _, chosen in compute_types_of(model, emulator.resolver).values())
    if used.keys() <= {"float32"} and not even_if_exact:
        return []
    counts = ", ".join(f"{number} in {name}" for name, number in used.items()) or "there are none"
    return [f"The candidate's MatMul, Gemm and Conv ops: {counts}."]


def _compare_checkpoints(reference: Any, candidate: Any, asked: Tolerance) -> CompareResult:
    if not holds_tensors(reference) or not holds_tensors(candidate):
        raise InputError(
            "Give two models, or two sets of checkpoints that exist. To hold a model against checkpoints, use "
            "`lowcast diagnose MODEL --golden CHECKPOINTS`."
        )
    trusted = read_checkpoints(reference)
    tested = read_checkpoints(candidate)
    tolerance = asked or tolerance_of_arrays([*trusted.values(), *tested.values()]) or FLOAT32_TOLERANCE
    found = compare_checkpoints(trusted, tested, tolerance)
    if not found:
        raise InputError("No checkpoint of one side matches one of the other, by name, value or shape.")
    good = list(itertools.takewhile(lambda each: each.passed, found))
    bad = [each for each in found if not each.passed]
    paired = {each.name for each in found}
    measurements = [Measurement.counting("checkpoints that differ", bad)]
    if list(trusted)[-1] not in paired:  # a run that died early agrees as far as it went
        measurements.append(Measurement.missing("The last checkpoint has no match."))

    notes = []
    if lone := [name for name in trusted if name not in paired]:
        notes.append(f"Not compared, as nothing matches them: {', '.join(lone)}.")
    for each in found:
        if each.layout == "transposed" and each.passed:
            notes.append(f"'{each.name}' agrees only once it is transposed.")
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
        last_good=good[-1].name if good else None,
        first_bad=bad[0].name if bad else None,
        failures=bad[0]._failures if bad else (),
    )
