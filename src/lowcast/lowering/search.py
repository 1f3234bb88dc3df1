"""The search: find the cheapest options in a space that keep a model within its tolerance.

Rounding errors are nearly independent, so the noise of a group, measured with only that group lowered, predicts what
widening it will remove. Groups are ranked by noise for cost, and the search bisects for how many must be widened. It
then does the same among those for each next rung of the ladder. Whatever it returns, it has measured as a whole.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.branches import worst_noise
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.lowering.sensitivity import BREAKS_WITH_OTHERS, RuntimeScanner, Scanner, first_groups, ranked, split_groups
from lowcast.lowering.space import Group, Space, Widened
from lowcast.lowering.trials import Trials
from lowcast.plan import Choice
from lowcast.support import progress
from lowcast.support.bisection import first_true

_SCAN_SAMPLES = 2
_LIGHT_MACS = 2e9  # in a sample; below this a trial costs little more than opening its session
_NEGLIGIBLE_NOISE = 0.005  # as a share of all
_NEGLIGIBLE_COST = 0.002  # as a share of the model; a smaller saving is not worth a trial
_SAMPLES_AT_A_TIME = 4
_COST_WORTH_RETURNING = 0.01
_MARGIN_IN_INTEGERS = 1.25
"""Where every tensor has a grid, each may clip an unseen input, and wider integers cost little. So 1 dB is added."""
_MOST_RETURNS = 3  # trials spent on taking costly groups back
_UNCERTAIN = 0.2  # the standard error of the noise, as a share of it, where a few samples carry it
_WIDEST_MARGIN = 4.0
_HEADROOM_COST = 0.05  # as a share of the model


@dataclass(frozen=True)
class _ScanEffort:
    first_groups: int
    """Of each family."""
    most_splits: int


_FINE_SCAN = _ScanEffort(first_groups=8, most_splits=24)
_COARSE_SCAN = _ScanEffort(first_groups=6, most_splits=13)


@dataclass(frozen=True)
class Goal:
    tolerance: Tolerance
    samples: Sequence[int]
    also_alone: Sequence[int] = ()
    """Some of the samples, which must meet the tolerance by themselves too."""

    def met_by(self, score: Score, margin: float) -> bool:
        # With no samples left to hold back, what was measured must be within the tolerance as it stands.
        margins = {margin, 1.0} if self.also_alone else {margin}
        return all(self.tolerance.met_by(part, each) for part in self._parts(score) for each in margins)

    def sqnr_db(self, score: Score) -> float:
        return decibels(max(map(worst_noise, self._parts(score))))

    def _parts(self, score: Score) -> list[Score]:
        return [score, score.only(self.also_alone)] if self.also_alone else [score]


@dataclass(frozen=True)
class Found:
    widened: Widened
    groups: Sequence[Group]
    """What was measured of the nodes' sensitivity."""
    reached: bool = True
    """False if no plan that lowers anything meets the goal."""


def search(space: Space, trials: Trials, goal: Goal) -> Found:
    progress.announce("Trying the plan")
    start = trials.score({}, goal.samples)
    margin = min(1 + 2 * start.uncertainty, 2.0)  # two standard errors, for inputs that the search has not seen
    if goal.met_by(start, margin):
        return Found({}, space.groups)
    if not space.costs:
        return Found({}, (), reached=False)
    groups = measure_groups(space, trials, start)
    top = space.rungs - 1
    # The margin is given up before the last resort is taken.
    ceilings = (top - 1, top) if space.last_resort else (top,)
    for ceiling in ceilings:
        all_on_grids = ceiling < top and not space.draft.plan.scheme.has_floats
        margins = (margin * _MARGIN_IN_INTEGERS, margin, 1.0) if all_on_grids else (margin, 1.0)
        for asked in margins:
            passes = partial(_passes, trials, goal, start, asked)
            guess = _predict_count(groups, start, goal.tolerance, asked)
            if (widened := _climb(space, groups, ceiling, passes, guess)) is not None:
                return _with_headroom(space, trials, goal, Found(widened, groups), ceiling)
            if ceiling < top and passes(all_wide := _on_rung(space, groups, ceiling)):
                return Found(all_wide, groups)
    if space.purpose == "optional":
        return Found(_on_rung(space, groups, top), groups)
    trials.score(_on_rung(space, groups[:-1], top), goal.samples)  # in full, so that the user learns how far it gets
    return Found({}, groups, reached=False)


def _passes(trials: Trials, goal: Goal, start: Score, margin: float, widened: Widened) -> bool:
    """Run the worst samples first, and give up as soon as exact answers on all the others would not be enough."""
    progress.announce("Searching for the cheapest plan", trials.count)
    worst_first = start.worst_samples()
    if not start.broken:
        for count in range(_SAMPLES_AT_A_TIME, len(worst_first) // 2 + 1, _SAMPLES_AT_A_TIME):
            so_far = trials.score(widened, worst_first[:count])
            if so_far.broken or not goal.met_by(start.as_if_exact() | so_far.without_metric(), margin):
                return False
    return goal.met_by(trials.score(widened, goal.samples), margin)


def _with_headroom(space: Space, trials: Trials, goal: Goal, found: Found, ceiling: int) -> Found:
    """Search again with a wider margin if a few samples carry the plan's noise, and take the result if it costs little.

    The usual margin comes from the first plan, whose noise may be far more even. Unseen samples also vary as much as
    these do, and noise with a long tail varies by factors.
    """
    score = trials.score(found.widened, goal.samples)
    margin = min(math.exp(2 * math.sqrt(2) * score.uncertainty), _WIDEST_MARGIN)
    if goal.tolerance.noise is None or score.uncertainty < _UNCERTAIN or goal.met_by(score, margin):
        return found
    start = trials.score({}, goal.samples)
    guess = _predict_count(found.groups, start, goal.tolerance, margin)
    safer = _climb(space, found.groups, ceiling, partial(_passes, trials, goal, start, margin), guess)
    if safer is None:
        return found
    added = [node for node, choice in safer.items() if found.widened.get(node) != choice]
    return Found(safer, found.groups) if sum(space.costs[node] for node in added) <= _HEADROOM_COST else found


def measure_groups(space: Space, trials: Trials, start: Score) -> list[Group]:
    """Measure the sensitivity of the nodes, on the samples where the plan that scored `start` is worst."""
    samples = start.telling_samples(_SCAN_SAMPLES)
    scanner = RuntimeScanner(space, trials, samples) if trials.in_runtime else Scanner(space, trials.executor, samples)
    effort = _FINE_SCAN if sum(space.draft.macs.values()) < _LIGHT_MACS else _COARSE_SCAN
    # Nodes may break the output only together, and to find those the halving must start from the whole.
    count = 1 if start.broken else effort.first_groups
    groups = space.groups or first_groups(scanner, space.families or [list(space.costs)], count)
    return ranked(split_groups(scanner, groups, _worth_splitting, effort.most_splits))


def _worth_splitting(groups: Sequence[Group]) -> Group | None:
    """Splitting pays where a group is both noisy and costly."""
    least = _NEGLIGIBLE_NOISE * sum(group.noise for group in groups if group.noise < BREAKS_WITH_OTHERS)
    splittable = [group for group in groups if len(group.nodes) > 1 and group.noise > least]
    return max(splittable, key=lambda group: group.noise * math.sqrt(group.cost), default=None)


def _predict_count(groups: Sequence[Group], start: Score, tolerance: Tolerance, margin: float) -> int | None:
    """How many of the ranked groups must be widened if their noises add up. None if noise does not tell."""
    noises = [group.noise for group in groups]
    if tolerance.noise is None or not any(noises):
        return None
    # The groups were measured on the worst samples only, so their sum is scaled to what all samples gave.
    scale = 1.0 if start.broken or math.isinf(sum(noises)) else worst_noise(start) / sum(noises)
    return next(count for count in range(len(noises) + 1) if sum(noises[count:]) * scale * margin <= tolerance.noise)


def _climb(
    space: Space, groups: Sequence[Group], ceiling: int, passes: Callable[[Widened], bool], guess: int | None
) -> Widened | None:
    """Leave on each rung all the groups that can stay there while the others are at the ceiling."""

    def suffices(base: Widened, wide: Sequence[Group]) -> bool:
        return passes({**base, **_on_rung(space, wide, ceiling)})

    settled: dict[str, Choice] = {}
    rising = list(groups)
    for rung in range(ceiling):
        base = settled | _on_rung(space, rising, rung)
        wide = _fewest(rising, partial(suffices, base), guess if rung == 0 else 0)
        if len(wide) == len(groups) and (space.purpose == "required" or rung == ceiling - 1):
            return None
        settled |= _on_rung(space, [group for group in rising if group not in wide], rung)
        rising = sorted(wide, key=lambda group: -group.noise)
    return settled | _on_rung(space, rising, ceiling)


def _fewest(groups: list[Group], suffices: Callable[[Sequence[Group]], bool], guess: int | None) -> list[Group]:
    """Few of the first groups that suffice, taking it that all of them do.

    The trials start at `guess` groups, or in the middle without one. Where some are expected to be needed, counts of
    nearly equal cost are tried as one.
    """
    counts = _counts_worth_trying(groups) if guess else list(range(len(groups) + 1))
    start = None if guess is None else bisect_left(counts, guess)
    count = counts[first_true(lambda at: suffices(groups[: counts[at]]), 0, len(counts) - 1, start)]
    chosen = groups[:count]
    if count == len(groups):
        # The last group is the best to leave for its cost, but one that is cheap to widen may be quieter.
        quietest = min(reversed(groups), key=lambda group: group.noise, default=None)
        others = [group for group in groups if group is not quietest]
        return others if others != groups[:-1] and suffices(others) else chosen
    # The last group that was added may have made earlier ones needless.
    for group in sorted(chosen[:-1], key=lambda group: -group.cost)[:_MOST_RETURNS]:
        fewer = [other for other in chosen if other is not group]
        if group.noise < chosen[-1].noise and group.cost > _COST_WORTH_RETURNING and suffices(fewer):
            chosen = fewer
    return chosen


def _counts_worth_trying(groups: Sequence[Group]) -> list[int]:
    """The counts of groups to choose among. One that would save next to nothing over a larger one is left out."""
    counts = {0, len(groups), len(groups) - 1}
    saving = 0.0
    for count in reversed(range(len(groups) - 1)):
        saving += groups[count].cost
        if saving > _NEGLIGIBLE_COST:
            counts.add(count)
            saving = 0.0
    return sorted(counts)


def _on_rung(space: Space, groups: Sequence[Group], rung: int) -> dict[str, Choice]:
    if rung == 0:
        return {}
    return {node: Choice(space.option(node, rung), _reason(group)) for group in groups for node in group.nodes}


def _reason(group: Group) -> str:
    who = "lowering it" if len(group.nodes) == 1 else f"lowering it and {len(group.nodes) - 1} near it"
    if group.noise >= BREAKS_WITH_OTHERS:
        return f"{who} breaks the output"
    return f"{who} alone gives {decibels(group.noise):.1f} dB"
