"""Refine ranges by the error at the model's outputs.

Calibration judges a range by the error of its own layer, and cannot know that a few clipped values decide the answer,
or that they do not matter. So the nodes that cause much of the noise are found. Where such a node does little
arithmetic, its operand is split into two 8-bit parts. Otherwise its ranges are stretched or squeezed for as long as
that helps.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.graph import walk
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.walk import name_of
from lowcast.lowering.request import Request
from lowcast.lowering.sensitivity import Scanner, first_groups, split_groups
from lowcast.lowering.space import Group, Space, plan_with_precisions
from lowcast.lowering.trials import Trials
from lowcast.passes.placement import clamp_after
from lowcast.passes.quantise import placement_of
from lowcast.passes.smooth import is_row_softmax
from lowcast.plan import Range
from lowcast.support import progress

_RANKED_SAMPLES = 12  # that are run to find the worst
_QUICK_SAMPLES = 2
_CAREFUL_SAMPLES = 4
_FIRST_GROUPS = 12
_MOST_HALVINGS = 10  # in a round
_MOST_ROUNDS = 6
_NOTABLE_SHARE = 0.1  # of the noise; removing less than this gains under half a decibel
_HEAVY_MACS = 1e10  # in a sample; beyond this, stretching one node's ranges takes many seconds
_NOTABLE_SHARE_IF_HEAVY = 0.2
_AMPLE_NOISE = 3e-4  # 35 dB, beyond which a plan that meets its tolerance is left as it is
_STRETCH = 1.4
_REAL_GAIN = 0.9  # a smaller one may be the luck of rounding
_LARGE_GAIN = 0.7  # after which a further step is worth trying
_MOST_STEPS = 12
_MOST_ADDED_MACS = 0.1  # by splitting, as a share of the model's
_LARGEST_SPLIT_LAYER = 0.03  # of the multiply-adds; whether to spend more on one layer is for the search to decide
_SPLIT_GAIN = 0.5  # that makes a second product worth its time
_COSTLY_FACTOR = 16.0  # in smoothing; the weights of usual channels may lose four bits to it
_SPLIT_HEADROOM = 2.0  # over the extremes that were seen, since two parts have levels to spare


def with_refined_ranges(space: Space, request: Request, evaluator: Evaluator, samples: Sequence[int]) -> Space:
    """Return the space with better ranges in its plan, and with the sensitivity that was measured on the way."""
    progress.announce("Trying the plan")
    emulator, ranked_samples = request.emulator.literal, samples[:_RANKED_SAMPLES]
    score = Trials(space, emulator, evaluator).score({}, ranked_samples)
    # Elsewhere a kernel rounds its own result, which would lose what the second part adds.
    splits = request.recipe.uses("splitting") and space.draft.plan.scheme.placement == "operands"
    refiner = _Refiner(space, evaluator, score, splits=splits)
    ample_noise = _AMPLE_NOISE if request.tolerance.met_by(score) else 0.0
    for _ in progress.track(range(_MOST_ROUNDS), "Refining ranges"):
        if score.relative_noise * refiner.noise_left < ample_noise or not refiner.refine_noisiest():
            break

    groups = refiner.groups
    if refiner.ranges != space.draft.plan.ranges:
        plan = replace(space.draft.plan, ranges=refiner.ranges)
        draft = replace(space.draft, plan=plan).noting(*refiner.notes)
        refined = replace(space, draft=draft, plan=partial(plan_with_precisions, plan))
        # A range that suits the few samples it was chosen on may clip the others.
        refined_score = Trials(refined, emulator, evaluator).score({}, ranked_samples)
        if refined_score.relative_noise <= score.relative_noise:
            space, score, groups = refined, refined_score, refiner.refined_groups
    return replace(space, groups=groups, first_score=Score({}) if score.broken else score)


def needlessly_smoothed(space: Space) -> frozenset[str]:
    """The layers that were smoothed at great cost to their weights, for an input that has since been split."""
    plan = space.draft.plan
    strong = {
        name for name, entry in plan.smoothing.items() if entry.kind == "input" and entry.factor.max() > _COSTLY_FACTOR
    }
    split = {name for name, found in plan.ranges.items() if found.split}
    layers = [node for node in walk.nodes(space.draft.model.value.graph) if node.name in strong]
    return frozenset(name_of(node) for node in layers if walk.inputs_of(node)[0].name in split)


class _Refiner:
    """Improves the ranges of one group of nodes at a time, and keeps count of what each gained."""

    def __init__(self, space: Space, evaluator: Evaluator, score: Score, *, splits: bool) -> None:
        self._quick = Scanner(space, evaluator.executor, score.telling_samples(_QUICK_SAMPLES))
        self._careful = Scanner(space, evaluator.executor, score.telling_samples(_CAREFUL_SAMPLES))
        self._owners = _owners_by_tensor(space)
        self._macs = space.draft.macs
        self._added_macs = 0.0
        only_slow_gains = not splits and sum(self._macs.values()) > _HEAVY_MACS
        self._notable_share = _NOTABLE_SHARE_IF_HEAVY if only_slow_gains else _NOTABLE_SHARE
        self._gains: dict[Group, float] = {}
        self.ranges = dict(space.draft.plan.ranges)

        nodes = [node for node in walk.nodes(space.draft.model.value.graph) if node.name in space.costs]
        operands = {name_of(node): walk.inputs_of(node)[0] for node in nodes if splits and op(node) in BILINEAR}
        # Attention's probabilities add a little noise in every block, which is notable only when taken together.
        self._attention = [node for node, value in operands.items() if is_row_softmax(value.producer())]
        largest = _LARGEST_SPLIT_LAYER * sum(self._macs.values())
        self._splittable = {
            node: name_of(value)
            for node, value in operands.items()
            if node in self._attention or self._macs.get(node, 0.0) <= largest
        }
        others = [node for node in space.costs if node not in self._attention]
        self.groups = first_groups(self._quick, [others], _FIRST_GROUPS)
        """With their noise under the ranges that calibration chose."""
        self.groups += first_groups(self._quick, [self._attention], 1)

    @property
    def refined_groups(self) -> list[Group]:
        return [replace(group, noise=group.noise * self._gains.get(group, 1.0)) for group in self.groups]

    @property
    def noise_left(self) -> float:
        """The share of the noise that the new ranges are expected to leave."""
        before = _finite_noise(self.groups)
        return _finite_noise(self.refined_groups) / before if before else 1.0

    @property
    def notes(self) -> list[str]:
        count = sum(found.split for found in self.ranges.values())
        if not count:
            return []
        which = "1 activation" if count == 1 else f"each of {count} activations"
        share = self._added_macs / sum(self._macs.values())
        return [f"Refinement split {which} into two 8-bit parts, which adds up to {share:.1%} to the multiply-adds."]

    def refine_noisiest(self) -> bool:
        """Find the noisiest group that can be refined as a whole, and refine it. Return whether there was one."""
        self.groups = split_groups(self._quick, self.groups, self._group_to_halve, _MOST_HALVINGS)
        group = self._noisiest_notable(self.groups)
        if group is None or not self._is_refined_whole(group):
            return False
        self._gains[group] = self._split(group)
        if self._gains[group] == 1 and len(group.nodes) == 1:
            self._gains[group] = self._stretch(group.nodes[0])
        return True

    def _noisiest_notable(self, groups: Sequence[Group]) -> Group | None:
        """Each gain raises the other groups' shares of the noise, so what is notable changes from round to round."""
        waiting = [group for group in groups if group not in self._gains and math.isfinite(group.noise)]
        refined = sum(group.noise * gain for group, gain in self._gains.items())
        least = self._notable_share * (refined + _finite_noise(waiting))
        return max((group for group in waiting if group.noise > least), key=lambda group: group.noise, default=None)

    def _group_to_halve(self, groups: Sequence[Group]) -> Group | None:
        group = self._noisiest_notable(groups)
        return None if group is None or self._is_refined_whole(group) else group

    def _is_refined_whole(self, group: Group) -> bool:
        return len(group.nodes) == 1 or (group.nodes[0] in self._attention and bool(self._tensors_to_split(group)))

    def _tensors_to_split(self, group: Group) -> list[str]:
        """The first operands of the group's nodes, or none if they would add too many multiply-adds."""
        operands = dict.fromkeys(self._splittable.get(node, "") for node in group.nodes)
        tensors = [tensor for tensor in operands if tensor in self._owners]
        cost = sum(self._macs.get(node, 0.0) for node in self._owners_of(tensors))
        return tensors if cost > 0 and self._added_macs + cost <= _MOST_ADDED_MACS * sum(self._macs.values()) else []

    def _owners_of(self, tensors: Sequence[str]) -> list[str]:
        return [node for tensor in tensors for node in self._owners[tensor]]

    def _split(self, group: Group) -> float:
        """Split the group's operands if that pays, and return the factor by which its noise changes."""
        tensors = self._tensors_to_split(group)
        if not tensors:
            return 1.0
        ranges = self.ranges | {tensor: _in_two_parts(self.ranges[tensor]) for tensor in tensors}
        (noise,) = self._quick.noises(group.nodes, [ranges])
        if not noise < group.noise * _SPLIT_GAIN:
            return 1.0
        self.ranges = ranges
        self._added_macs += sum(self._macs.get(node, 0.0) for node in self._owners_of(tensors))
        for tensor in tensors:
            del self._owners[tensor]
        return noise / group.noise

    def _stretch(self, node: str) -> float:
        """Give each tensor that the node rounds its best range, and return the factor by which its noise changes."""
        total = 1.0
        for tensor in [name for name, nodes in self._owners.items() if node in nodes]:
            owners = self._owners.pop(tensor)
            self.ranges[tensor], gain = _best_range(self._quick, self._careful, owners, tensor, self.ranges)
            total *= gain
        return total


def _finite_noise(groups: Sequence[Group]) -> float:
    return sum(group.noise for group in groups if math.isfinite(group.noise))


def _in_two_parts(found: Range) -> Range:
    low, high = found.least * _SPLIT_HEADROOM, found.most * _SPLIT_HEADROOM
    return replace(found, low=low, high=high, split=True, reason="split by the error at the outputs")


def _owners_by_tensor(space: Space) -> dict[str, list[str]]:
    """For each calibrated tensor, the free nodes that round it: those with it as an operand, and the one that gives it.

    A node that only reads a rounded tensor is left out. Its own rounding would change too, and pass for a gain.
    """
    model, plan = space.draft.model.value, space.draft.plan
    placement = placement_of(model, plan)
    rounded = [(node, walk.input_at(node, index)) for node, index in placement.operands]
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
