"""Check that softening a model's masks leaves its results as they are.

A softer mask matters only where it hides a whole row of scores. A light model is run on every sample. A heavy one is
run on a few that are evenly spread, and on those that are likeliest to have such a row.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.arrays import is_numeric
from lowcast.graph import walk
from lowcast.graph.tensors import weight_count
from lowcast.passes.apply import prepare
from lowcast.plan import Plan
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import Workload, first_call

_UNCHANGED_DB = 80.0
_SAME_DB = 0.5
_HEAVY_WEIGHTS = 1e7
_SPREAD_SAMPLES = 16


def masks_change_outputs(
    prepared: ir.Model, source: ir.Model, plan: Plan, emulator: Emulator, evaluator: Evaluator
) -> bool:
    samples = _samples_to_check(prepared, evaluator)
    after = evaluator.score(emulator.later(prepared), samples, "Checking the masks").sqnr_db
    if after >= _UNCHANGED_DB:
        return False
    # Even with its masks the model may fall short, of a 16-bit source or of another framework's results.
    with_masks = prepare(source, replace(plan, masks={}))
    return after < evaluator.score(emulator.later(with_masks), samples).sqnr_db - _SAME_DB


def _samples_to_check(model: ir.Model, evaluator: Evaluator) -> list[int]:
    """A model with branches is shown every sample, since just one may take the branch in which a row is masked."""
    count = len(evaluator)
    if evaluator.branches or sum(map(weight_count, walk.nodes(model.graph))) < _HEAVY_WEIGHTS:
        return list(range(count))
    spread = {place * count // _SPREAD_SAMPLES for place in range(_SPREAD_SAMPLES)}
    return sorted(spread | _most_masked(evaluator.workload))


def _most_masked(workload: Workload) -> set[int]:
    """For each input, the samples that have its emptiest and its fullest row, since a zero may mean either."""
    emptiest: dict[str, dict[int, float]] = {}
    fullest: dict[str, dict[int, float]] = {}
    for index in range(len(workload.labels)):
        for name, array in first_call(workload, index).items():
            if is_numeric(array) and array.size:
                filled = np.atleast_1d(array != 0).mean(axis=-1)
                emptiest.setdefault(name, {})[index] = float(filled.min())
                fullest.setdefault(name, {})[index] = float(filled.max())
    chosen = {min(shares, key=shares.__getitem__) for shares in emptiest.values()}
    return chosen | {max(shares, key=shares.__getitem__) for shares in fullest.values()}
