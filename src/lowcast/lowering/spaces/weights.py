"""The space of weights in blocks, with activations in float: a width and a block size for each matrix.

Without a budget, all matrices are fitted at the ladder's start, and the search widens those that it must. With one,
they start on the narrowest rung and are fitted last, since each makes up for the errors of those before it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.precisions import FULL, LADDERS
from lowcast.graph.layers import Layer
from lowcast.graph.matrices import Matrix
from lowcast.graph.tensors import weight_count
from lowcast.graph.walk import name_of
from lowcast.lowering.draft import Draft
from lowcast.lowering.request import Request
from lowcast.lowering.space import Group, Space, Widened, plan_with_precisions
from lowcast.lowering.spaces.quantised import quantised_space
from lowcast.lowering.weights.calls import Calls
from lowcast.lowering.weights.sweep import Sweep
from lowcast.lowering.weights.trials import WeightTrials
from lowcast.passes.grids import weight_format
from lowcast.passes.pack import matrices_in_blocks
from lowcast.passes.quantise import quantised_nodes
from lowcast.plan import Choice, Plan, named_precisions
from lowcast.runtime.tasks import LOCAL
from lowcast.support.errors import some_of


def weights_space(draft: Draft, request: Request, evaluator: Evaluator | None, samples: Sequence[int]) -> Space:
    space = quantised_space(draft, request, evaluator, samples)
    model, plan = space.draft.model.value, space.draft.plan
    nodes = quantised_nodes(model, plan)
    matrices = list(matrices_in_blocks(model.graph, nodes, plan.scheme.blocks))
    fellows = {matrix.name: [name_of(node) for node in matrix.readers] for matrix in matrices}
    followers = {name for names in fellows.values() for name in names[1:]}
    budgeted = request.max_megabytes is not None and request.widen

    options = {name: rungs for name, rungs in space.options.items() if name not in followers}
    own = {each.name: _options_of(each, request, budgeted=budgeted) for each in matrices if each.name in options}
    starts = {name: _start(rungs[0], request) for name, rungs in own.items() if rungs[0] != request.ladder}
    plan = _with_choices(plan, fellows, starts)
    space = replace(
        space,
        draft=space.draft.noting(*_fallback_notes(nodes, request)),
        options=options | own,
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
        sweep = self._sweep(widened)
        results = sweep.run(self.calls, self.evaluator.executor if self.evaluator else LOCAL, "Fitting weights")
        plan = replace(self.space.draft.plan, weights=sweep.with_results(results).weights)
        return _planned_from(self.space, plan, self.fellows)

    def measure_groups(self) -> list[Group]:
        """Try every weight at the ladder's start, and reckon its noise in its first option from that."""
        space, ladder = self.space, self.request.ladder
        if self.evaluator is None:  # all count alike, so the small ones are widened first
            return [Group((name,), 1.0, cost) for name, cost in space.costs.items()]
        sweep = self._sweep({name: Choice(ladder) for name, rungs in space.options.items() if ladder in rungs})
        trials = WeightTrials(sweep, self.calls, self.evaluator, self.samples, sum(space.draft.macs.values()))
        known = named_precisions(sweep.plan)
        groups = []
        for name, noise in trials.noises(space.costs).items():
            first, tried = known[space.options[name][0]], known[sweep.plan.precision_of(name)]
            groups.append(Group((name,), noise * first.noise / tried.noise, space.costs[name]))
        return groups

    def _sweep(self, widened: Widened) -> Sweep:
        model, plan = self.space.draft.model.value, self.space.plan(widened)
        formats = matrices_in_blocks(model.graph, quantised_nodes(model, plan), plan.scheme.blocks)
        return Sweep(model, plan, formats, self.request.recipe, self.request.emulator.literal)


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


def _fallback_notes(nodes: Iterable[ir.Node], request: Request) -> list[str]:
    wanted, scheme = request.precision.weights, request.target.quantisation
    layers = [layer for node in nodes if (layer := Layer.of(node)) is not None]
    unblocked = [f"'{layer.node.name}'" for layer in layers if weight_format(layer, wanted, scheme) != wanted]
    if not unblocked:
        return []
    return [
        f"The weights of {some_of(unblocked)} are int8 with a scale for each channel, since the target cannot take "
        f"them in blocks of {wanted.block}."
    ]
