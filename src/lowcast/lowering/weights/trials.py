"""Find out which weights matter: round them all quickly, and try some at a time while the others stay in float32.

One session takes the weights as inputs, so a trial only swaps arrays. Trials are judged by KL divergence where the task
predicts distributions, and otherwise by noise. `raking.py` says which trials to run, and shares out their errors.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.outcomes import Estimate
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.walk import name_of
from lowcast.lowering.weights.calls import Calls
from lowcast.lowering.weights.raking import divergences
from lowcast.lowering.weights.stages import stages_of
from lowcast.lowering.weights.sweep import Sweep
from lowcast.passes.grids import fitted_for, stored_table, stored_weights, weight_format
from lowcast.plan import Plan, named_precisions
from lowcast.runtime.backends.frugal import frugal_session
from lowcast.support.errors import RunError

_ROWS = 2048  # of the quick fit
_TRIAL_MACS = 5e10  # a trial takes as many samples as fit into this, and one at least
_MOST_SAMPLES = 8
_LEFT_BY_REFITTING = 0.7  # about this much of a layer's error is left once those after it are refitted


class WeightTrials:
    def __init__(self, sweep: Sweep, calls: Calls, evaluator: Evaluator, samples: Sequence[int], macs: float) -> None:
        """`macs` are those of one call. The sweep's plan gives the precision in which each weight is tried."""
        stages = stages_of(sweep.model.graph, sweep.formats) if sweep.recipe.uses("refitting") else []
        self._mended = {matrix.leader for stage in stages for matrix in stage.matrices}
        # A weight that makes up for the others' errors could not be tried without them.
        sweep = replace(sweep, recipe=replace(sweep.recipe, skipped=sweep.recipe.skipped | {"refitting"}))
        calls = calls.fewer(_ROWS)
        self._sweep, self._evaluator = sweep, evaluator
        self._fitted = sweep.run(calls, evaluator.executor, "Rounding weights for trials")
        self._matrices = {matrix.leader: matrix for matrix in sweep.formats}
        count = min(max(int(_TRIAL_MACS / max(macs, 1)), 1), _MOST_SAMPLES)
        self._samples = samples[-count:]  # the quick fit starts at the other end
        self._run = frugal_session(sweep.model)
        self._key = sweep.key(calls, evaluator.executor), evaluator.shared_workload, self._samples
        self._total_error = self._total_noise = 0.0

    def noises(self, names: Collection[str]) -> dict[str, float]:
        """Share out the noise at the outputs among the named nodes' weights, by the error that each causes."""
        nodes = [node for node in walk.nodes(self._sweep.model.graph) if node.name in names]
        own_noises = [self._fitted[name_of(node)].noise if node in self._matrices else 1.0 for node in nodes]
        errors = divergences(nodes, own_noises, self._error_of)
        factor = self._total_noise / self._total_error if self._total_error > 0 else 1.0
        return {
            name_of(node): error * factor * (_LEFT_BY_REFITTING if node in self._mended else 1.0)
            for node, error in zip(nodes, errors, strict=True)
        }

    def _error_of(self, nodes: Sequence[ir.Node]) -> float:
        key = self._key, [node.name for node in nodes]
        error, noise = self._evaluator.executor.remember(partial(self._try, nodes), key, ())
        if math.isfinite(error + noise):
            self._total_error += error
            self._total_noise += noise
        return error

    def _try(self, nodes: Sequence[ir.Node]) -> list[float]:
        """Return the error and the noise with these nodes' weights rounded."""
        arrays = {name: array for node in nodes for name, array in self._rounded(node).items()}
        try:
            score = self._evaluator.score(lambda inputs: self._run({**inputs, **arrays}), self._samples)
        except RunError:  # rounding changed a shape or an index
            return [math.inf, math.inf]
        divergence = Estimate.of(outcome.divergence for outcome in score.outcomes.values())
        error = score.relative_noise if divergence is None or score.broken else divergence.value
        return [error, score.relative_noise]

    def _rounded(self, node: ir.Node) -> Tensors:
        """The node's rounded weights in float32, by the name of each constant that holds them."""
        if node in self._matrices:
            return self._matrices[node].as_read(self._fitted[name_of(node)].rounded.dequantised())
        return _rounded_otherwise(node, self._sweep.plan)


def _rounded_otherwise(node: ir.Node, plan: Plan) -> Tensors:
    """Round a table or a layer that is no matrix in blocks, as the plan would. Other weights are left as they are."""
    wanted = named_precisions(plan)[plan.precision_of(name_of(node))].weights
    if is_table(node):
        value = walk.inputs_of(node)[0]
        stored = stored_table(value, wanted)
    elif (layer := Layer.of(node)) is not None:
        value = walk.inputs_of(node)[1]
        fitted = fitted_for(plan, name_of(node), wanted)
        stored = stored_weights(layer, weight_format(layer, wanted, plan.scheme), fitted)
    else:
        return {}
    return {name_of(value): stored.grid.dequantise(stored.values)}
