"""Refine ranges by the error at the model's outputs.

Calibration judges a range by the error of its own layer, and cannot know that a few clipped values decide the answer,
or that they do not matter. So the nodes that cause much of the noise are found, and their ranges are stretched or
squeezed for as long as that helps.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.graph import walk
from lowcast.graph.walk import name_of
from lowcast.lowering.sensitivity import Scanner, first_groups, split_groups
from lowcast.lowering.space import Group, Space, plan_with_precisions
from lowcast.lowering.trials import Trials
from lowcast.passes.placement import clamp_after
from lowcast.passes.quantise import placement_of
from lowcast.plan import Range
from lowcast.runtime.emulator import Emulator
from lowcast.support import progress

_RANKED_SAMPLES = 12  # that are run to find the worst
_QUICK_SAMPLES = 2
_CAREFUL_SAMPLES = 4
_FIRST_GROUPS = 12
_MOST_SPLITS = 10  # in a round
_MOST_NODES = 6
_NOTABLE_SHARE = 0.1  # of the noise; removing less than this gains under half a decibel
_STRETCH = 1.4
_REAL_GAIN = 0.9  # a smaller one may be the luck of rounding
_LARGE_GAIN = 0.7  # after which a further step is worth trying
_MOST_STEPS = 12


def with_refined_ranges(space: Space, emulator: Emulator, evaluator: Evaluator, samples: Sequence[int]) -> Space:
    """Return the space with better ranges in its plan, and with the sensitivity that was measured on the way."""
    progress.announce("Trying the plan")
    ranked_samples = samples[:_RANKED_SAMPLES]
    score = Trials(space, emulator, evaluator).score({}, ranked_samples)
    quick = Scanner(space, evaluator.executor, score.telling_samples(_QUICK_SAMPLES))
    careful = Scanner(space, evaluator.executor, score.telling_samples(_CAREFUL_SAMPLES))
    groups = first_groups(quick, [list(space.costs)], _FIRST_GROUPS)
    gains: dict[str, float] = {}

    # Each gain raises the other nodes' shares of the noise, so what is notable is decided afresh in every round.
    ranges = dict(space.draft.plan.ranges)
    owners = _owners_by_tensor(space)
    for _ in progress.track(range(_MOST_NODES), "Refining ranges"):
        groups = split_groups(quick, groups, partial(_run_to_split, gains), _MOST_SPLITS)
        group = _noisiest_notable(groups, gains)
        if group is None or len(group.nodes) > 1:
            break
        (node,) = group.nodes
        gains[node] = 1.0
        for tensor in [name for name, nodes in owners.items() if node in nodes]:
            ranges[tensor], gain = _best_range(quick, careful, owners.pop(tensor), tensor, ranges)
            gains[node] *= gain
        groups[groups.index(group)] = replace(group, noise=group.noise * gains[node])
    if ranges != space.draft.plan.ranges:
        plan = replace(space.draft.plan, ranges=ranges)
        refined = replace(space, draft=replace(space.draft, plan=plan), plan=partial(plan_with_precisions, plan))
        # A range that suits the few samples it was chosen on may clip the others.
        refined_score = Trials(refined, emulator, evaluator).score({}, ranked_samples)
        if refined_score.relative_noise <= score.relative_noise:
            space, score = refined, refined_score
        else:
            groups = [replace(each, noise=each.noise / (gains.get(each.nodes[0]) or 1.0)) for each in groups]
    return replace(space, groups=groups, first_score=Score({}) if score.broken else score)


def _noisiest_notable(groups: Sequence[Group], done: Collection[str]) -> Group | None:
    """The noisiest group that has not been refined, if it causes a notable share of the noise."""
    finite = [group for group in groups if math.isfinite(group.noise)]
    least = _NOTABLE_SHARE * sum(group.noise for group in finite)
    notable = [group for group in finite if group.noise > least and group.nodes[0] not in done]
    return max(notable, key=lambda group: group.noise, default=None)


def _run_to_split(done: Collection[str], groups: Sequence[Group]) -> Group | None:
    group = _noisiest_notable(groups, done)
    return group if group is not None and len(group.nodes) > 1 else None


def _owners_by_tensor(space: Space) -> dict[str, list[str]]:
    """For each calibrated tensor, the free nodes that round it: those with it as an operand, and the one that gives it.

    A node that only reads a rounded tensor is left out. Its own rounding would change too, and pass for a gain.
    """
    model, plan = space.draft.model.value, space.draft.plan
    placement = placement_of(model, plan)
    rounded = [(node, walk.inputs_of(node)[index]) for node, index in placement.operands]
    for node in walk.nodes(model.graph):
        results = [each for each in (node.outputs[0], clamp_after(node.outputs[0])) if each in placement.results]
        rounded += [(node, value) for value in results if value is not None]
    owners = defaultdict(list)
    for node, value in dict.fromkeys(rounded):
        if node.name in space.costs and value.name in plan.ranges:
            owners[name_of(value)].append(name_of(node))
    return owners


def _best_range(
    quick: Scanner, careful: Scanner, nodes: Sequence[str], tensor: str, ranges: dict[str, Range]
) -> tuple[Range, float]:
    """Return the tensor's best range, and the factor by which that changes the noise of its nodes.

    A direction is followed on more samples only if its first step helps on the very worst.
    """
    start = ranges[tensor]

    def stretched(factor: float) -> Range:
        reason = f"{start.reason}, times {factor:.2f} by the error at the outputs"
        return start if factor == 1 else replace(start, low=start.low * factor, high=start.high * factor, reason=reason)

    def noises(scanner: Scanner, *factors: float) -> list[float]:
        return scanner.noises(nodes, [ranges | {tensor: stretched(factor)} for factor in factors])

    as_it_is, wider, narrower = noises(quick, 1.0, _STRETCH, 1 / _STRETCH)
    if not min(wider, narrower) < as_it_is * _REAL_GAIN:
        return start, 1.0
    step = _STRETCH if wider < narrower else 1 / _STRETCH
    # Where a few huge values decide the noise, one step may be unlucky in rounding them, so two are tried.
    factors = [1.0, step, step**2]
    found = noises(careful, *factors)
    while found[-1] < min(found[:-1]) * _LARGE_GAIN and len(factors) < _MOST_STEPS:
        factors.append(factors[-1] * step)
        found += noises(careful, factors[-1])
    best = 0
    for at in range(1, len(factors)):
        if found[at] < found[best] * _REAL_GAIN:
            best = at
    return stretched(factors[best]), found[best] / found[0] if best else 1.0
