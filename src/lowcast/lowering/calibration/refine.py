"""Refine ranges by the error at the model's outputs.

Calibration judges a range by the error of its own layer, and cannot know that a few clipped values decide the answer,
or that they do not matter. So the nodes that cause much of the noise are found, and their ranges are stretched or
squeezed for as long as that helps.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lowcast.evaluate.evaluator import Evaluator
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
_SCAN_SAMPLES = 2
_REFINE_SAMPLES = 6
_FIRST_GROUPS = 12
_MOST_SPLITS = 20
_MOST_NODES = 6
_NOTABLE_SHARE = 0.06  # of the noise; removing less than this gains under 0.3 dB
_STRETCH = 1.4
_REAL_GAIN = 0.9  # a smaller one may be the luck of rounding


def with_refined_ranges(space: Space, emulator: Emulator, evaluator: Evaluator, samples: Sequence[int]) -> Space:
    """Return the space with better ranges in its plan, and with the sensitivity that was measured on the way."""
    progress.announce("Trying the plan")
    worst = Trials(space, emulator, evaluator).score({}, samples[:_RANKED_SAMPLES]).worst_samples()
    scanner = Scanner(space, evaluator.executor, worst[:_SCAN_SAMPLES])
    groups = first_groups(scanner, [list(space.costs)], _FIRST_GROUPS)
    groups = split_groups(scanner, groups, _notable_run, _MOST_SPLITS)

    scanner = Scanner(space, evaluator.executor, worst[:_REFINE_SAMPLES])
    owners = _owners_by_tensor(space)
    refined: dict[str, Range] = {}
    noisiest = [group for group in _notable(groups) if len(group.nodes) == 1][:_MOST_NODES]
    for group in progress.track(noisiest, "Refining ranges"):
        noise = group.noise
        for tensor in [name for name, nodes in owners.items() if group.nodes[0] in nodes and name not in refined]:
            refined[tensor], gain = _best_range(
                scanner, owners[tensor], tensor, space.draft.plan.ranges[tensor], refined
            )
            noise *= gain
        groups[groups.index(group)] = replace(group, noise=noise)
    plan = replace(space.draft.plan, ranges={**space.draft.plan.ranges, **refined})
    return replace(
        space, draft=replace(space.draft, plan=plan), plan=partial(plan_with_precisions, plan), groups=groups
    )


def _notable(groups: Sequence[Group]) -> list[Group]:
    """The groups that cause a notable share of the noise, starting with the noisiest."""
    finite = [group for group in groups if math.isfinite(group.noise)]
    least = _NOTABLE_SHARE * sum(group.noise for group in finite)
    return sorted((group for group in finite if group.noise > least), key=lambda group: -group.noise)


def _notable_run(groups: Sequence[Group]) -> Group | None:
    return next((group for group in _notable(groups) if len(group.nodes) > 1), None)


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
    scanner: Scanner, nodes: Sequence[str], tensor: str, start: Range, refined: dict[str, Range]
) -> tuple[Range, float]:
    """Return the tensor's best range, and the factor by which that changes the noise of its nodes."""

    def stretched(factor: float) -> Range:
        reason = f"{start.reason}, times {factor:.2f} by the error at the outputs"
        return replace(start, low=start.low * factor, high=start.high * factor, reason=reason)

    def noise(factor: float) -> float:
        return scanner.noise(nodes, refined | {tensor: stretched(factor)})

    best = 1.0
    first = least = noise(best)
    for step in (_STRETCH, 1 / _STRETCH):
        while 0.01 < best < 8 and (found := noise(best * step)) < least * _REAL_GAIN:
            best, least = best * step, found
        if best != 1:
            return stretched(best), least / first
    return start, 1.0
