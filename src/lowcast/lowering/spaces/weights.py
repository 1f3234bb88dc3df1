"""The space of weights in blocks, with activations in float: a width and a block size for each matrix.

Without a budget, all matrices are fitted at the ladder's start, and the search widens those that it must. With one,
they start on the narrowest rung and are fitted last, since each makes up for the errors of those before it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.outcomes import Estimate
from lowcast.evaluate.score import Score
from lowcast.formats.arrays import Tensors
from lowcast.formats.precisions import FULL, LADDERS
from lowcast.graph import walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.matrices import Matrix
from lowcast.graph.tensors import weight_count
from lowcast.graph.walk import name_of
from lowcast.lowering.draft import Draft
from lowcast.lowering.request import Request
from lowcast.lowering.space import Group, Space, Widened, plan_with_precisions
from lowcast.lowering.spaces.quantised import quantised_space
from lowcast.lowering.weights.calls import Calls
from lowcast.lowering.weights.divergence import Rounded, divergences
from lowcast.lowering.weights.layer import Fitted
from lowcast.lowering.weights.sweep import Sweep
from lowcast.passes.grids import fitted_for, stored_table, stored_weights, weight_format
from lowcast.passes.pack import matrices_in_blocks
from lowcast.passes.quantise import quantised_nodes
from lowcast.plan import Choice, Plan, named_precisions
from lowcast.runtime.backends.frugal import frugal_session
from lowcast.runtime.tasks import LOCAL
from lowcast.support.errors import RunError, some_of

_SURVEY_ROWS = 2048  # of the quick fit whose divergence is measured
_TRIAL_MACS = 5e10  # of one trial, which takes as many samples as fit into that
_MOST_TRIAL_SAMPLES = 8


def weights_space(draft: Draft, request: Request, evaluator: Evaluator | None, samples: Sequence[int]) -> Space:
    space = quantised_space(draft, request, evaluator, samples)
    model, plan = space.draft.model.value, space.draft.plan
    nodes = quantised_nodes(model, plan)
    matrices = list(matrices_in_blocks(model.graph, nodes, plan.scheme.blocks))
    fellows = {matrix.name: [name_of(node) for node in matrix.readers] for matrix in matrices}
    followers = {name for names in fellows.values() for name in names[1:]}
    budgeted = request.max_megabytes is not None and request.widen

    options = {name: rungs for name, rungs in space.options.items() if name not in followers}
    for matrix in matrices:
        if matrix.name in options:
            options[matrix.name] = _options_of(matrix, request, budgeted=budgeted)
    starts = {name: _start(rungs[0], request) for name, rungs in options.items() if rungs[0] != request.ladder}
    plan = _with_choices(plan, fellows, starts)
    space = replace(
        space,
        draft=space.draft.noting(*_fallback_notes(nodes, request)),
        options=options,
        costs={name: cost for name, cost in space.costs.items() if name not in followers},
    )

    calls = Calls() if evaluator is None else Calls.of(evaluator.workload, samples, _rows_in_a_call(space, matrices))
    fitter = _Fitter(_planned_from(space, plan, fellows), fellows, request, evaluator, samples, calls)
    if budgeted:
        return replace(fitter.space, measure_groups=fitter.measure_groups, fitted_for=fitter.fitted_for)
    return fitter.fitted_for({})


@dataclass(frozen=True)
class _Fitter:
    space: Space
    fellows: Mapping[str, Sequence[str]]
    request: Request
    evaluator: Evaluator | None
    samples: Sequence[int]
    calls: Calls

    def fitted_for(self, widened: Widened) -> Space:
        """Return the space with weights that are fitted to these choices."""
        sweep = self._sweep(self.space.plan(widened), self.request)
        results = sweep.run(self.calls, self.evaluator.executor if self.evaluator else LOCAL, "Fitting weights")
        plan = replace(self.space.draft.plan, weights=sweep.with_results(results).weights)
        return _planned_from(self.space, plan, self.fellows)

    def measure_groups(self) -> list[Group]:
        """Round every weight at the ladder's start, and measure its divergence. Without data, all count alike."""
        space, request, evaluator = self.space, self.request, self.evaluator
        if evaluator is None:
            return [Group((name,), 1.0, cost) for name, cost in space.costs.items()]
        at_start = {name: Choice(request.ladder) for name, rungs in space.options.items() if request.ladder in rungs}
        # A weight that makes up for the others' errors could not be tried without them.
        alone = replace(request, recipe=replace(request.recipe, skipped=request.recipe.skipped | {"refitting"}))
        sweep = self._sweep(space.plan(at_start), alone)
        results = sweep.run(self.calls.fewer(_SURVEY_ROWS), evaluator.executor, "Rounding weights for a trial")
        matrices = {matrix.name: matrix for matrix in sweep.formats}
        weights = []
        for node in walk.nodes(sweep.model.graph):
            if node.name in results and node.name in space.options:
                fitted = results[name_of(node)]
                weights.append(Rounded(node, partial(_matrix_arrays, matrices[name_of(node)], fitted), fitted.noise))
            elif node.name in space.options:
                weights.append(Rounded(node, partial(_other_arrays, node, sweep.plan), 1.0))

        known = named_precisions(sweep.plan)
        groups = []
        for weight, divergence in zip(weights, divergences(weights, self._trial(sweep, evaluator)), strict=True):
            name = name_of(weight.node)
            first, tried = known[space.options[name][0]], known[sweep.plan.precision_of(name)]
            groups.append(Group((name,), divergence * first.noise / tried.noise, space.costs[name]))
        return groups

    def _trial(self, sweep: Sweep, evaluator: Evaluator) -> Callable[[Sequence[Rounded]], float]:
        count = int(_TRIAL_MACS / max(sum(self.space.draft.macs.values()), 1))
        samples = self.samples[-min(max(count, 1), _MOST_TRIAL_SAMPLES) :]  # the survey starts at the other end
        run = frugal_session(sweep.model)
        key = sweep.key(self.calls, evaluator.executor), evaluator.shared_workload, samples

        def measure(weights: Sequence[Rounded]) -> float:
            arrays = {name: array for weight in weights for name, array in weight.arrays().items()}
            try:
                score = evaluator.score(lambda inputs: run({**inputs, **arrays}), samples)
            except RunError:  # rounding changed a shape or an index
                return math.inf
            return _error_in(score)

        def remembered(weights: Sequence[Rounded]) -> float:
            names = [weight.node.name for weight in weights]
            return evaluator.executor.remember(partial(measure, weights), (key, names), ())

        return remembered

    def _sweep(self, plan: Plan, request: Request) -> Sweep:
        model = self.space.draft.model.value
        formats = matrices_in_blocks(model.graph, quantised_nodes(model, plan), plan.scheme.blocks)
        return Sweep(model, plan, formats, request.recipe, request.emulator.literal)


def _error_in(score: Score) -> float:
    """The KL divergence where the task predicts distributions, and else the noise. Both add up over layers."""
    divergence = Estimate.of(outcome.divergence for outcome in score.outcomes.values())
    return score.relative_noise if divergence is None or score.broken else divergence.value


def _options_of(matrix: Matrix, request: Request, *, budgeted: bool) -> tuple[str, ...]:
    rungs = request.target.rungs(request.ladder)
    if budgeted:
        # A longer block saves nothing if it has to be padded.
        narrower = [
            name
            for name, precision in LADDERS[request.ladder].narrower.items()
            if request.target.offers(name, precision) and len(matrix.array) % precision.weights.block == 0
            if precision.weights.block > request.precision.weights.block
        ]
        return (*narrower, *rungs)
    has_wider_blocks = rungs[1] != FULL
    return rungs[1:] if matrix.has_table and has_wider_blocks else rungs


def _start(precision: str, request: Request) -> Choice:
    if precision in LADDERS[request.ladder].narrower:
        return Choice(precision, "the budget is better spent elsewhere")
    return Choice(precision, "a table starts in 8 bits")


def _planned_from(space: Space, plan: Plan, fellows: Mapping[str, Sequence[str]]) -> Space:
    return replace(space, draft=replace(space.draft, plan=plan), plan=partial(_with_choices, plan, fellows))


def _with_choices(plan: Plan, fellows: Mapping[str, Sequence[str]], choices: Widened) -> Plan:
    """Give each choice to all the readers of the matrix that it is for."""
    return plan_with_precisions(
        plan, {reader: choice for name, choice in choices.items() for reader in fellows.get(name, [name])}
    )


def _rows_in_a_call(space: Space, matrices: list[Matrix]) -> float:
    layers = [node for matrix in matrices for node in matrix.layers if name_of(node) in space.draft.macs]
    return sum(space.draft.macs[name_of(node)] for node in layers) / max(sum(map(weight_count, layers)), 1)


def _matrix_arrays(matrix: Matrix, fitted: Fitted) -> Tensors:
    return matrix.as_read(fitted.rounded.dequantised())


def _other_arrays(node: ir.Node, plan: Plan) -> Tensors:
    """The rounded contents of a weight that is no matrix in blocks, such as a convolution's."""
    wanted = named_precisions(plan)[plan.precision_of(name_of(node))].weights
    if is_table(node):
        value, stored = walk.inputs_of(node)[0], stored_table(walk.inputs_of(node)[0], wanted)
    else:
        weights = weight_format(Layer(node), wanted, plan.scheme)
        value, stored = (
            walk.inputs_of(node)[1],
            stored_weights(Layer(node), weights, fitted_for(plan, name_of(node), wanted)),
        )
    return {name_of(value): stored.grid.dequantise(stored.values)}


def _fallback_notes(nodes: Mapping[ir.Node, object], request: Request) -> list[str]:
    wanted, scheme = request.precision.weights, request.target.quantisation
    layers = [layer for node in nodes if (layer := Layer.of(node)) is not None]
    unblocked = [f"'{layer.node.name}'" for layer in layers if weight_format(layer, wanted, scheme) != wanted]
    if not unblocked:
        return []
    return [
        f"The weights of {some_of(unblocked)} are int8 with a scale for each channel, since the target cannot take "
        f"them in blocks of {wanted.block}."
    ]
