"""Take Paddle's own float32 outputs as the reference, and hold the export to them before any rounding."""

from collections.abc import Iterator

import numpy as np

from lowcast.data.folders import Configs
from lowcast.data.readers import read_tensors
from lowcast.data.samples import Samples, made_up_sample
from lowcast.data.writers import write_npz
from lowcast.evaluate.dataset import Dataset
from lowcast.evaluate.evaluation import Evaluation, Reference
from lowcast.evaluate.evaluator import Evaluator, Metric
from lowcast.evaluate.kinds.lineage import trace_outputs
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import FLOAT32_TOLERANCE, Tolerance
from lowcast.extensions.paddle.export import Export
from lowcast.extensions.paddle.interpreter import StepError
from lowcast.formats.arrays import Tensors
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.backends.portable import feeder
from lowcast.runtime.tasks import Executor
from lowcast.runtime.workload import SingleCall
from lowcast.support import progress
from lowcast.support.errors import InputError, LowcastError, RunError

_EXTENT = 32  # of open axes in a made-up sample; most image models take its multiples


def reference_for(
    export: Export,
    dataset: Dataset | None,
    backend: Backend,
    tolerance: Tolerance,
    metric: Metric | None,
    executor: Executor,
) -> Reference:
    if dataset is None:
        return Reference(None, notes=(_spot_check(export, backend),))
    samples = dataset.samples
    if samples is None or dataset.script is not None:
        raise InputError("A Paddle model is called once for each sample. To feed state back, export it to ONNX first.")
    lineage = trace_outputs(export.float32, backend, samples)
    evaluator = Evaluator(SingleCall(samples), _run_paddle(export, samples), metric, executor, lineage)
    evaluation = Evaluation(evaluator).judging(dataset, export.float32, Configs())
    score = _score_export(export, evaluation.main, backend)
    note = f"The figures are against Paddle's own float32 output. {_judge(score)}"
    if tolerance.met_by(score):
        return Reference(evaluation, notes=(note,))
    note += f" No precision can then reach {tolerance}, so nothing was searched."
    return Reference(evaluation, reachable=False, notes=(note,))


def _spot_check(export: Export, backend: Backend) -> str:
    try:
        samples = Samples(made_up_sample(export.float32, _EXTENT), export.float32)
        samples.labels[:] = ["a made-up sample"] * len(samples)
        score = _score_export(export, Evaluator(SingleCall(samples), _run_paddle(export, samples)), backend)
    except LowcastError as error:
        return f"The export was not checked against Paddle; give --data for that. {error}"
    return f"Only the export was checked against Paddle's output, on a made-up sample. {_judge(score)}"


def _run_paddle(export: Export, samples: Samples) -> Iterator[Tensors]:
    folder, label, feed = export.interpreter.folder, export.source.label, feeder(export.float32)
    progress.announce(f"Running {label} in Paddle")
    for index, sample in enumerate(samples):
        write_npz(folder / "inputs" / f"{index}.npz", feed(sample))
    try:
        names = export.interpreter.call("run", count=len(samples))["names"]
    except StepError as error:
        if not error.stage.startswith("sample"):
            raise RunError(f"Paddle cannot run {label} in float32: {error}") from error
        sample_label = samples.labels[int(error.stage.split()[1])]
        raise InputError(
            f"Paddle does not run {label} on {sample_label}. Check the sample's shapes and values. {error}"
        ) from error
    # What old programs declare as a vector of one, Paddle 3 may compute as a scalar.
    vectors = {value.name for value in export.float32.graph.outputs if value.shape == (1,)}
    for index in range(len(samples)):
        outputs = zip(names, read_tensors(folder / "outputs" / f"{index}.npz").values(), strict=True)
        yield {name: np.atleast_1d(array) if name in vectors else array for name, array in outputs}


def _score_export(export: Export, evaluator: Evaluator, backend: Backend) -> Score:
    feed = feeder(export.float32)
    try:
        run = backend.open(export.float32)
        return evaluator.score(lambda sample: run(feed(sample)), activity="Checking the export")
    except RunError as error:
        raise RunError(f"Paddle runs {export.source.label}, but paddle2onnx's export of it fails. {error}") from error


def _judge(score: Score) -> str:
    if FLOAT32_TOLERANCE.met_by(score):
        closeness = "exactly" if np.isinf(score.sqnr_db) else f"to {score.sqnr_db:.0f} dB"
        return f"The float32 export agrees with it {closeness}."
    name, worst = max(score.outputs.items(), key=lambda item: item[1].relative_noise)
    gap = "another shape" if worst.wrong_shapes else "NaN or infinity" if worst.broken else f"{worst.sqnr_db:.1f} dB"
    return (
        f"The float32 export already differs from it, with {gap} in '{name}'. That is not the lowering's rounding: "
        "paddle2onnx has changed the model, or it is random, or float32 is too coarse for it on these inputs."
    )
