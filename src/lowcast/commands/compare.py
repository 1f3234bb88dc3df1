"""`compare`: measure a candidate model against its reference, and say where the damage starts."""

from dataclasses import dataclass

import onnx_ir as ir

from lowcast.backends.choose import choose_backend
from lowcast.backends.emulator import Emulator
from lowcast.commands.shared import Verdict, tolerance_of
from lowcast.data.samples import DataSource, Samples, made_up_sample
from lowcast.errors import InputError, RunError
from lowcast.faults.damage import Damage, Origin, TensorFigures
from lowcast.files import PathLike
from lowcast.graph import walk
from lowcast.graph.load import Loaded, ModelSource, load
from lowcast.measure.figures import Figures, output_figures
from lowcast.measure.score import Bench, Metric, Score
from lowcast.measure.tolerance import Tolerance, usual_tolerance
from lowcast.rewrite.draws import random_nodes, with_fixed_draws
from lowcast.targets import load_target

_TRACED_SAMPLES = 3
_MADE_UP_EXTENT = 32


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


def compare(
    reference: ModelSource,
    candidate: ModelSource,
    *,
    data: DataSource | None = None,
    target: PathLike = "generic",
    backend: str = "emulator",
    min_sqnr: float | None = None,
    min_cosine: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
) -> CompareResult:
    """Run the reference in the emulator and the candidate on `backend`, and compare them.

    Without `data`, inputs are made up, and a result within tolerance is "unverified".
    """
    asked = tolerance_of(min_sqnr, min_cosine, metric, min_metric)
    emulator = Emulator(load_target(target))
    runtime = choose_backend(backend, emulator.target)
    trusted, tested = load(reference, "the reference"), load(candidate, "the candidate")
    notes = _check_signatures(trusted, tested)
    tolerance = asked or usual_tolerance(tested.model)
    samples = Samples(made_up_sample(trusted.model, _MADE_UP_EXTENT) if data is None else data, trusted.model)
    try:
        bench = Bench.of(emulator.open(trusted.model), trusted.label, samples, metric)
    except InputError as error:
        if data is None:
            raise InputError(f"{trusted.label} does not run on made-up inputs. Give samples with --data.") from error
        raise
    notes += samples.notes
    if data is None:
        notes.append("There was no data, so the inputs are made up. Real ones may reach other ranges.")
    if random_nodes(trusted.model):
        notes.append("Random ops were given the same fixed draws on both sides.")

    score = bench.score(runtime.open(with_fixed_draws(tested.model)), activity=f"Running {tested.label}")
    passed = tolerance.met_by(score)
    to_blame = not passed
    if to_blame and runtime != emulator and tolerance.met_by(bench.score(emulator.open(tested.model))):
        notes.append(
            f"In the emulator the candidate is within tolerance, so {runtime.name} is at fault, not the graph."
        )
        to_blame = False
    tensors, origin = _trace(
        trusted.model, tested.model, emulator, bench, score, tolerance if to_blame else None, notes
    )
    return CompareResult(
        verdict="fail" if not passed else "unverified" if data is None else "pass",
        backend=runtime.name,
        tolerance=tolerance,
        sqnr_db=score.sqnr_db,
        cosine=score.cosine,
        metric=score.metric,
        samples=len(samples),
        outputs=output_figures(score),
        tensors=tensors,
        origin=origin,
        notes=tuple(notes),
    )


def _trace(
    reference: ir.Model,
    candidate: ir.Model,
    emulator: Emulator,
    bench: Bench,
    score: Score,
    tolerance: Tolerance | None,
    notes: list[str],
) -> tuple[tuple[TensorFigures, ...], Origin | None]:
    try:
        damage = Damage(reference, candidate, emulator)
        tensors = damage.measure([bench.samples[index] for index in score.worst_samples()[:_TRACED_SAMPLES]])
        return tensors, None if tolerance is None else damage.origin(tolerance)
    except RunError as error:
        notes.append(f"Inner tensors were not compared. {error}")
        return (), None


def _check_signatures(reference: Loaded, candidate: Loaded) -> list[str]:
    """Refuse models that cannot be compared. Returns notes on what is left out."""

    def names(values: list[ir.Value]) -> list[str]:
        return [walk.name_of(value) for value in values]

    takes, gives = names([*reference.model.graph.inputs]), names([*reference.model.graph.outputs])
    also_takes, also_gives = names([*candidate.model.graph.inputs]), names([*candidate.model.graph.outputs])
    for name in sorted(set(also_takes) - set(takes)):
        raise InputError(
            f"{candidate.label} takes '{name}', but {reference.label} takes {', '.join(takes) or 'nothing'}. "
            "Compare two versions of one model."
        )
    for name in sorted(set(gives) - set(also_gives)):
        raise InputError(
            f"{reference.label} gives '{name}', but {candidate.label} gives {', '.join(also_gives)}. "
            "Compare two versions of one model, with the same output names."
        )
    extra = [name for name in also_gives if name not in gives]
    return [f"Not compared, as only the candidate gives them: {', '.join(extra)}."] if extra else []
