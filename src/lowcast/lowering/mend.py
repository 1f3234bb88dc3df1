"""Widen a plan further where the runtime objects to it: until the runtime takes the model, and until it agrees."""

from collections.abc import Sequence
from dataclasses import replace

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.formats.arrays import Tensors
from lowcast.formats.precisions import FULL
from lowcast.lowering.last_word import Runtime
from lowcast.lowering.search import Found, Goal, search
from lowcast.lowering.space import Space, Widened
from lowcast.lowering.trials import Trials
from lowcast.plan import Choice
from lowcast.support.bisection import minimal_subset


def widen_until_it_runs(
    space: Space, trials: Trials, widened: Widened, runtime: Runtime, probes: Sequence[Tensors]
) -> Widened:
    """Put the fewest further nodes in float32 for which the runtime runs the model. If none suffice, change nothing."""
    in_float = Choice(FULL, f"{runtime.backend.name} fails with it lowered")

    def with_floats(nodes: Sequence[str]) -> Widened:
        return {**widened, **dict.fromkeys(nodes, in_float)}

    def runs(nodes: Sequence[str]) -> bool:
        return runtime.runs(trials.model(with_floats(nodes)).value, probes)

    candidates = [node for node, options in _options_above(space, widened).items() if FULL in options]
    if runs([]) or not runs(candidates):
        return widened
    return with_floats(minimal_subset(candidates, runs))


def search_in_runtime(space: Space, found: Found, goal: Goal, runtime: Runtime, evaluator: Evaluator) -> Found:
    """Search again, with sensitivity and trials measured in the runtime. What the emulator needed wide stays so."""
    options = _options_above(space, found.widened)
    families = [[node for node in family if node in options] for family in space.families]
    above = replace(
        space,
        options=options,
        costs={node: cost for node, cost in space.costs.items() if node in options},
        plan=lambda more: space.plan({**found.widened, **more}),
        families=families,
        groups=(),
        first_score=Score({}),
    )
    more = search(above, Trials(above, runtime, evaluator), goal)
    where = f"in {runtime.backend.name}, "
    explained = {node: replace(choice, reason=where + choice.reason) for node, choice in more.widened.items()}
    return Found({**found.widened, **explained}, more.groups, more.reached)


def _options_above(space: Space, widened: Widened) -> dict[str, tuple[str, ...]]:
    """The options of each node that can still be widened, starting with the one that it has."""
    remaining = {}
    for node, options in space.options.items():
        taken = options.index(widened[node].precision) if node in widened else 0
        if taken < len(options) - 1:
            remaining[node] = options[taken:]
    return remaining
