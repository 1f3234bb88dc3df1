"""Follow a model with state through its steps, so that a fault which needs a filled cache or a long past shows.

Each step, with the state that the model itself has built by then, becomes a sample for the usual stages. An error that
is small in every step and adds up over many is looked for separately, by running both models through whole sequences.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from lowcast.data.layouts import Labelled
from lowcast.data.samples import Samples
from lowcast.diagnosis.finding import Findings
from lowcast.diagnosis.graph_stage import GraphCheck
from lowcast.evaluate.evaluation import Evaluation
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.arrays import Tensors, is_float
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.scripts import Continuation, Recurrence, Script
from lowcast.runtime.stepped import Played, played
from lowcast.support.errors import InputError, RunError

_CHUNK = 48  # tokens; the float64 oracle is slow, and a fault in a cache needs no long text
_GENERATIONS = 2
_STEPS_OF_A_GENERATION = 6
_MOST_RUNS = 8
_STEPS_OF_A_RUN = 64


def shortened(script: Script) -> Script:
    """The part of a script that a diagnosis can afford."""
    if isinstance(script, Continuation):
        return replace(script, chunks=script.chunks[:_GENERATIONS, :_CHUNK], labels=script.labels[:_GENERATIONS])
    if isinstance(script, Recurrence):
        return replace(script, runs=script.runs[:_MOST_RUNS])
    return script


def steps_as_samples(script: Script, models: Mapping[str, ir.Model], emulator: Emulator) -> dict[str, Samples]:
    """For each graph, the inputs of the calls that the script makes of it."""
    is_recurrent = isinstance(script, Recurrence)
    labels = script.labels if is_recurrent else script.labels[:_GENERATIONS]
    plays = list(
        _play(script, models, emulator, len(labels), _STEPS_OF_A_RUN if is_recurrent else _STEPS_OF_A_GENERATION)
    )
    samples = {}
    for role, model in models.items():
        steps = (
            Labelled(f"{label}, recorded call {number}", inputs)
            for label, play in zip(labels, plays, strict=True)
            for number, inputs in enumerate(play.calls[role], 1)
            if _has_no_nan(inputs)  # the step that made the NaN is among those before
        )
        samples[role] = Samples(steps, model)
    return samples


def _play(
    script: Script, models: Mapping[str, ir.Model], emulator: Emulator, samples: int, calls_kept: int
) -> Iterator[Played]:
    try:
        graphs = {role: emulator.open(model) for role, model in models.items()}
        for index in range(samples):
            yield played(script, graphs, calls_kept, index)
    except RunError as error:
        raise InputError(f"The model cannot be driven through its steps. Give one step's arrays. {error}") from error


def _has_no_nan(inputs: Tensors) -> bool:
    return not any(is_float(array.dtype) and np.isnan(array).any() for array in inputs.values())


def check_whole_sequences(
    evaluation: Evaluation, reference: ir.Model, model: ir.Model, emulator: Emulator, tolerance: Tolerance
) -> Findings:
    """Let each model feed its own state back. If they drift apart, the last step shows where the error arises."""
    evaluator = evaluation.main
    last_steps = (
        Labelled(label, [*evaluator.workload.calls(index)][-1]) for index, label in enumerate(evaluator.workload.labels)
    )
    found = GraphCheck(emulator, Samples(last_steps, reference)).against(reference, model, evaluator, tolerance)
    if not found.faults:
        return found
    return found + Findings(notes=("Each step alone is within tolerance. The error adds up through the state.",))
