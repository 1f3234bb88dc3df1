"""Find the cheapest set of units to widen so that a model meets its tolerance.

A unit is anything that can be narrow or wide and has a cost when wide. Rounding errors are nearly independent, so the
noise of a group, measured with only that group narrow, predicts what widening it will remove.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.support import progress
from lowcast.support.bisection import first_true
from lowcast.support.errors import RunError

Trial = Callable[[Collection[str], Sequence[int]], Score]
"""Scores the model on some samples with the given units wide."""

_SCANS = 40  # trials spent on ranking, apart from those that chase a NaN
_SCAN_SAMPLES = 3
_RETURNS = 3  # trials spent on taking costly groups back


@dataclass(frozen=True)
class Group:
    units: tuple[str, ...]
    noise: float
    """The relative noise at the worst output with only these units narrow."""
    cost: float


@dataclass
class Widening:
    trial: Trial
    costs: Mapping[str, float]
    tolerance: Tolerance
    samples: Sequence[int]
    also: Sequence[int] = ()
    """Some of the samples, which must meet the tolerance by themselves too."""
    scores: dict[frozenset[str], Score] = field(default_factory=dict)
    """Every trial on all the samples, by what was wide."""
    ranked: list[Group] = field(default_factory=list)
    """Most noise for the cost first."""
    margin: float = 1.0
    """The factor on the error that the last search allowed for."""

    def score(self, wide: Collection[str]) -> Score:
        if (key := frozenset(wide)) not in self.scores:
            self.scores[key] = self._try(key, self.samples)
        return self.scores[key]

    def search(self, families: Sequence[Sequence[str]]) -> list[Group] | None:
        """The groups to widen; None if no choice that leaves something narrow will do.

        Groups are runs of neighbours within a family. A margin of two standard errors allows for unseen inputs.
        """
        start = self.score(())
        margin = min(1 + 2 * start.uncertainty, 2.0)
        if self._accepts(start, margin):
            return []
        self.ranked = self.ranked or self.rank(families, start.worst_samples()[:_SCAN_SAMPLES])
        for asked in (margin, 1.0):
            if (groups := self._climb(start, asked)) is not None:
                self.margin = asked
                return groups
        return None

    def fewest_of(self, groups: Sequence[Group], margin: float) -> list[str]:
        """The units of the noisiest groups, as few as will do, given that all of them do."""
        noisiest = sorted(groups, key=lambda group: -group.noise)

        def units(count: int) -> list[str]:
            return [unit for group in noisiest[:count] for unit in group.units]

        return units(first_true(lambda count: self._accepts(self.score(units(count)), margin), 0, len(groups), 0))

    def rank(self, families: Sequence[Sequence[str]], samples: Sequence[int], scans: int = _SCANS) -> list[Group]:
        """Halve the noisiest group again and again, so that trials go where the noise is."""

        def measured(units: Sequence[str]) -> Group:
            noise = self._try(self.costs.keys() - set(units), samples).relative_noise
            return Group(tuple(units), noise, sum(self.costs[unit] for unit in units))

        groups = [measured(family) for family in families if family]
        spent = len(groups)
        while splittable := [group for group in groups if len(group.units) > 1 and group.noise]:
            # Splitting pays where a group is both noisy and costly.
            parent = max(splittable, key=lambda group: group.noise * math.sqrt(group.cost))
            if spent >= (scans if math.isfinite(parent.noise) else 4 * scans):
                break
            progress.announce("Measuring sensitivity", min(spent, scans), scans)
            half = len(parent.units) // 2
            halves = [measured(parent.units[:half]), measured(parent.units[half:])]
            if math.isinf(parent.noise) and all(math.isfinite(group.noise) for group in halves):
                # They break only together, so one of them must go.
                cheaper = min(halves, key=lambda group: group.cost)
                halves[halves.index(cheaper)] = Group(cheaper.units, 1e30, cheaper.cost)
            groups[groups.index(parent) : groups.index(parent) + 1] = halves
            spent += 2
        return sorted(groups, key=lambda group: -group.noise / group.cost)

    def _climb(self, start: Score, margin: float) -> list[Group] | None:
        def suffices(groups: Sequence[Group]) -> bool:
            progress.announce("Searching for the cheapest plan", len(self.scores))
            return self._accepts(self.score([unit for group in groups for unit in group.units]), margin)

        count = first_true(lambda k: suffices(self.ranked[:k]), 0, len(self.ranked), self._guess(start, margin))
        if count == len(self.ranked):
            return None
        chosen = self.ranked[:count]
        # The last group added may have made earlier ones needless.
        for group in sorted(chosen[:-1], key=lambda group: -group.cost)[:_RETURNS]:
            fewer = [other for other in chosen if other is not group]
            if group.noise < chosen[-1].noise and group.cost > 0.01 and suffices(fewer):
                chosen = fewer
        return chosen

    def _accepts(self, score: Score, margin: float) -> bool:
        return self.tolerance.met_by(score, margin) and (
            not self.also or self.tolerance.met_by(score.only(self.also), margin)
        )

    def _guess(self, start: Score, margin: float) -> int | None:
        """How many groups must go if their noises add up."""
        noises = [group.noise for group in self.ranked]
        allowed = [
            each.allowed * (1 + (each.what == "cosine distance"))
            for each in self.tolerance.measure(start)
            if each.allowed
        ]
        if not allowed or not any(noises):
            return None
        scale = 1.0 if start.broken or math.isinf(sum(noises)) else start.relative_noise / sum(noises)
        return next(k for k in range(len(noises) + 1) if sum(noises[k:]) * scale * margin <= min(allowed))

    def _try(self, wide: Collection[str], samples: Sequence[int]) -> Score:
        try:
            return self.trial(wide, samples)
        except RunError:  # rounding changed a shape or an index
            return Score({index: {"": Agreement(wrong_shapes=1)} for index in samples})
