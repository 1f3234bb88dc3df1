"""Check that preparing a model has left its results as they are in the user's own file.

One comparison, of the file with the prepared model, settles the usual case. Only if they differ is each pass run by
itself, to name the one at fault. Without samples the inputs are made up, so the check needs no data.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import made_up_sample
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.reach import calls_covering_branches
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.graph import walk
from lowcast.graph.opset import opset_of
from lowcast.graph.tensors import is_large
from lowcast.passes.apply import preparing_passes
from lowcast.passes.draws import random_nodes
from lowcast.passes.widen import half_types_in
from lowcast.plan import Plan
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.backends.ort import open_file
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Lazy
from lowcast.support import progress
from lowcast.support.errors import InputError, LowcastError, RunError

_SAME_DB = 60.0  # folding reorders float32 arithmetic, which costs far less
_MADE_UP_EXTENTS = (32, 48, 3, 512)  # for open axes; the first that runs is used


def check_preparation(
    source: ir.Model, file: Path | None, plan: Plan, prepared: ir.Model, emulator: Emulator, evaluator: Evaluator | None
) -> list[str]:
    """Raise if reading the model or raising its opset changes a result. Return a note on any other pass that does."""
    progress.announce("Checking the preparation")
    if evaluator is None:
        return _check(source, file, plan, prepared, emulator, None)
    executor = evaluator.executor
    visible_file = file if executor.cluster is None else None  # a worker may be on another machine
    shared = Lazy.of(source), visible_file, plan, Lazy.of(prepared), emulator
    return next(executor.map(_check, [calls_covering_branches(evaluator)], *shared))


def _check(
    source: ir.Model,
    file: Path | None,
    plan: Plan,
    prepared: ir.Model,
    emulator: Emulator,
    probes: Sequence[Tensors] | None,
) -> list[str]:
    """Without probes, inputs are made up."""
    own = _own_results(source, file, emulator, probes)
    if own is None:
        if opset_of(prepared) == opset_of(source):
            return []
        return [f"The source does not run here, so raising its opset to {opset_of(prepared)} was not checked."]
    # Widening drops the source's rounding on purpose, so such a model is always checked pass by pass.
    if not plan.widens and own.sqnr_db(prepared) >= _SAME_DB:
        return []
    if file is not None and (found := own.sqnr_db(source)) < _SAME_DB:
        raise RunError(
            f"As lowcast reads it, {file} gives other results than it does in ONNX Runtime ({found:.1f} dB), so "
            "nothing measured would hold for it. If it has local functions, export it without them."
        )
    notes = []
    for name, model in preparing_passes(source, plan):
        if name == "widen_halves":
            own = own.of(model)
        elif (found := own.sqnr_db(model)) < _SAME_DB:
            if name == "raise_opset":
                raise InputError(
                    f"The model must go from opset {opset_of(source)} to {opset_of(model)}, and that changes its "
                    f"results ({found:.1f} dB). Export it at opset {opset_of(model)} or later."
                )
            where = ", on made-up inputs" if probes is None else ""
            notes.append(
                f"The pass {name} changes the results by itself, to {found:.1f} dB, before any rounding{where}."
            )
            own = own.of(model)
    return notes


class _Results:
    """What one model gives on a few inputs, for other models to be held against."""

    def __init__(self, run: Runner, probes: Sequence[Tensors], emulator: Emulator) -> None:
        self._probes, self._emulator = probes, emulator
        self._expected = [run(inputs) for inputs in probes]

    def of(self, model: ir.Model) -> "_Results":
        """Return another model's results on the same inputs."""
        return _Results(self._emulator.open(model), self._probes, self._emulator)

    def sqnr_db(self, model: ir.Model) -> float:
        """Return the model's agreement at its worst output, on its worst input."""
        try:
            results = self.of(model)._expected
        except RunError:
            return -np.inf
        return min(
            Agreement.between(_without_nan(want[name]), _without_nan(got[name])).sqnr_db
            for want, got in zip(self._expected, results, strict=True)
            for name in want
        )


def _without_nan(array: Array) -> Array:
    """Made-up inputs may give NaN, and a NaN in the same place is the same result."""
    return np.where(np.isnan(array), np.inf, array) if is_float(array.dtype) else array


def _own_results(
    source: ir.Model, file: Path | None, emulator: Emulator, given: Sequence[Tensors] | None
) -> _Results | None:
    """Run the user's file, or else the model as it was loaded. Return None if neither runs."""
    openers = [partial(emulator.open, source)]
    # ONNX Runtime would draw other random numbers than the emulator, skip 16-bit rounding, and copy every weight.
    if file is not None and not (random_nodes(source) or half_types_in(source) or is_large(source)):
        openers.insert(0, partial(open_file, file))
    for open_runner in openers:
        with suppress(LowcastError):
            run = open_runner()
            probes = _made_up_probes(source, run) if given is None else given
            if probes:
                return _Results(run, probes, emulator)
    return None


def _made_up_probes(source: ir.Model, run: Runner) -> list[Tensors]:
    """Make up inputs on which the model runs. With branches, try them with every flag turned over too."""
    for extent in _MADE_UP_EXTENTS:
        candidates = [made_up_sample(source, extent)]
        flags = {name: np.asarray(~array) for name, array in candidates[0].items() if array.dtype == bool}
        if flags and len(walk.graphs(source.graph)) > 1:
            candidates.append({**candidates[0], **flags})
        if probes := [inputs for inputs in candidates if _runs(run, inputs)]:
            return probes
    return []


def _runs(run: Runner, inputs: Tensors) -> bool:
    try:
        run(inputs)
    except RunError:
        return False
    return True
