"""Fit every matrix of a model, from its inputs to its outputs.

The matrices that multiply one tensor form a stage. `Streams` computes that tensor in the float model and in the model
as quantised so far, and `LayerInput` refits and rounds the stage's matrices. Each stage's result is cached, so an
interrupted run goes on where it stopped.

Some matrices have no one place in that order: those with several readers, and those inside a branch or a loop. They are
rounded first, for the inputs that they have in the float model.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array, Tensors
from lowcast.formats.blocks import Blocked
from lowcast.formats.format import Format
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.matrices import Matrix
from lowcast.graph.walk import name_of
from lowcast.lowering.request import Recipe
from lowcast.lowering.weights.calls import MOST_ROWS, Calls
from lowcast.lowering.weights.layer import Fitted, LayerInput, rounded_without_data
from lowcast.lowering.weights.stages import Stage, stages_of
from lowcast.lowering.weights.streams import Streams
from lowcast.passes.apply import with_quantisation
from lowcast.plan import Plan, Weights
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import Observer
from lowcast.runtime.tasks import Executor
from lowcast.runtime.tasks.pack import digest_of
from lowcast.support import progress

_OBSERVED_ROWS = 4096
_MOST_OBSERVED = 1 << 27  # elements, of the inputs that are collected in one pass over the calls

Results = dict[str, Fitted]
"""By the matrix's name."""


@dataclass(frozen=True)
class Sweep:
    model: ir.Model
    """In float32."""
    plan: Plan
    """It gives each matrix its precision."""
    formats: Mapping[Matrix, Format]
    """The matrices to fit."""
    recipe: Recipe
    emulator: Emulator

    def run(self, calls: Calls, executor: Executor, activity: str) -> Results:
        """Without calls, each weight is rounded by itself."""
        if not self.recipe.uses("feedback") and not self.recipe.uses("refitting"):
            calls = Calls()
        stages = stages_of(self.model.graph, self.formats) if calls.inputs else []
        in_stages = {matrix for stage in stages for matrix in stage.matrices}
        others = [matrix for matrix in self.formats if matrix not in in_stages]
        key = self.key(calls, executor)
        cached_types = Fitted, Blocked, Format

        progress.announce(activity)
        fit_others = partial(self._fit_apart, others, calls.fewer(_OBSERVED_ROWS).inputs)
        results = dict(executor.remember(fit_others, key, cached_types))
        goals = [value for stage in stages for value in stage.tensors]
        streams = Streams(self.model, goals, calls.inputs, self.emulator)
        for stage in progress.track(stages, activity):
            fit_stage = partial(self._fit_stage, streams, stage, results)
            results |= executor.remember(fit_stage, (key, stage.data.name), cached_types)
            streams.forget(stage.tensors)
        return results

    def key(self, calls: Calls, executor: Executor) -> str:
        """Return a digest of all that a run depends on, if the executor has a cache to use it for."""
        return digest_of((self.model, self.plan, self.recipe, calls)) if executor.cache else ""

    def with_results(self, results: Results) -> Plan:
        """Return the plan with these weights in it."""
        weights = dict(self.plan.weights)
        for matrix in self.formats:
            if (fitted := results.get(matrix.name)) is not None:
                values, scales = matrix.turned(fitted.rounded.values), matrix.turned(fitted.rounded.scales)
                precision = self.plan.precision_of(matrix.name)
                weights[matrix.name] = Weights(values, np.zeros(0, np.float32), fitted.reason, scales, precision)
        return replace(self.plan, weights=weights)

    def _fit_stage(self, streams: Streams, stage: Stage, so_far: Results) -> Results:
        streams.advance(stage.tensors, partial(with_quantisation, plan=self.with_results(so_far)))
        layer_input, missing = _input_of(stage, streams, refits=self.recipe.uses("refitting"))
        results = {}
        for matrix in stage.matrices:
            refitted = layer_input.refitted(matrix.array, missing)
            if refitted is None:
                results[matrix.name] = self._round(layer_input, matrix, matrix.array)
            else:
                fitted = self._round(layer_input, matrix, refitted)
                results[matrix.name] = replace(fitted, reason=f"refitted, then {fitted.reason}")
        return results

    def _fit_apart(self, matrices: list[Matrix], calls: Sequence[Tensors]) -> Results:
        results = {}
        coarse = [matrix for matrix in matrices if matrix.layers and self.formats[matrix].bits < 8]
        for matrix, rows in self._observed_rows(coarse if calls else [], calls):
            rows *= _emphasis(_result_sizes(rows, [matrix]))
            results[matrix.name] = self._round(LayerInput(rows), matrix, matrix.array)
        for matrix in matrices:
            if matrix.name not in results:
                weights, signed = self.formats[matrix], self._is_signed(matrix)
                results[matrix.name] = rounded_without_data(matrix.array, weights, self.recipe, signed=signed)
        return results

    def _observed_rows(self, matrices: list[Matrix], calls: Sequence[Tensors]) -> Iterator[tuple[Matrix, Array]]:
        """Yield each matrix that some call reaches, with the rows that its readers multiply in the float model."""
        for batch in _batches(matrices):
            names = {node: name_of(walk.inputs_of(node)[0]) for matrix in batch for node in matrix.layers}
            observer = Observer(self.model, self.emulator, list(names.values()), outputs=False)
            seen: dict[Matrix, list[Array]] = {matrix: [] for matrix in batch}
            for observation in map(observer.observe, calls):
                for matrix in batch:
                    for node in matrix.layers:
                        axis = Layer(node).channel_axis
                        seen[matrix] += [np.moveaxis(x, axis, -1) for x in observation.occurrences(names[node])]
            yield from ((matrix, _rows(arrays, len(matrix.array))) for matrix, arrays in seen.items() if arrays)

    def _round(self, layer_input: LayerInput, matrix: Matrix, array: Array) -> Fitted:
        return layer_input.rounded(array, self.formats[matrix], self.recipe, signed=self._is_signed(matrix))

    def _is_signed(self, matrix: Matrix) -> bool:
        """Not every runtime takes a negative scale in a DequantizeLinear."""
        return self.plan.scheme.blocks.packs(self.formats[matrix])


def _input_of(stage: Stage, streams: Streams, *, refits: bool) -> tuple[LayerInput, Array | None]:
    """Return the rows that the stage multiplies, and what is missing from the residual stream that it adds to."""
    inputs, outputs = stage.matrices[0].array.shape
    exact, lowered = streams.exact(stage.data), streams.lowered(stage.data)
    rows = _rows(lowered, inputs)
    sizes = _result_sizes(rows, stage.matrices)
    # Rounding may have changed a size that depends on the data, and such rows cannot be paired.
    refits = refits and _counts(exact, inputs) == _counts(lowered, inputs)
    missing = None
    if stage.residual is not None:
        streams_now = streams.exact(stage.residual), streams.lowered(stage.residual)
        if all(_counts(each, outputs) == _counts(lowered, inputs) for each in streams_now):
            missing = _rows(streams_now[0], outputs)
            sizes += np.square(missing).mean(1)
            missing -= _rows(streams_now[1], outputs)
    emphasis = _emphasis(sizes)
    if not refits:
        return LayerInput(np.multiply(rows, emphasis, out=rows)), None
    drift = _rows(exact, inputs)
    drift -= rows
    drift *= emphasis
    rows *= emphasis
    return LayerInput(rows, drift), None if missing is None else missing * emphasis


def _counts(arrays: Sequence[Array], width: int) -> list[int | None]:
    """How many rows of that width each tensor has."""
    return [array.size // width if array.shape[-1:] == (width,) else None for array in arrays]


def _batches(matrices: list[Matrix]) -> list[list[Matrix]]:
    """Split the matrices into groups whose inputs fit into memory together."""
    batches: list[list[Matrix]] = []
    room = 0
    for matrix in matrices:
        size = _OBSERVED_ROWS * len(matrix.array)
        if size > room:
            batches.append([])
            room = _MOST_OBSERVED
        batches[-1].append(matrix)
        room -= size
    return batches


def _rows(arrays: Sequence[Array], width: int) -> Array:
    """Stack the calls' tensors as [rows, width], evenly thinned out if there are too many, and without NaN."""
    parts = [array.reshape(-1, width) for array in arrays]
    step = sum(map(len, parts)) / MOST_ROWS
    if step > 1:
        parts = [part[(np.arange(len(part) / step) * step).astype(int).clip(max=len(part) - 1)] for part in parts]
    rows = np.concatenate(parts, dtype=np.float32)
    return rows if np.isfinite(rows.sum()) else np.nan_to_num(rows, posinf=0, neginf=0)


def _result_sizes(rows: Array, matrices: list[Matrix]) -> Array:
    """Estimate, for each row, the mean square of what the matrices make of it."""
    gain = np.mean([np.square(matrix.array[:, ::16]).mean() for matrix in matrices])
    return np.asarray(np.einsum("ri,ri->r", rows, rows) * gain)


def _emphasis(sizes: Array) -> Array:
    """A factor for each row, so that its error counts relative to its size.

    A normalisation usually follows, and a Transformer's few huge rows would otherwise drown out all the others.
    """
    floor = max(float(np.median(sizes)), 1e-20) if sizes.size else 1.0
    return np.asarray(1 / np.sqrt(np.maximum(sizes, floor)), np.float32)[:, None]
