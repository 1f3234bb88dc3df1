"""What quantising each node costs at the outputs, and ranges refined by that measure."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from lowcast.data.spool import Spool
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score, agreements_of
from lowcast.formats.grids import Grid
from lowcast.lowering.switches import Point, Switches
from lowcast.lowering.widen import Group
from lowcast.plan import Plan, Range
from lowcast.runtime.tasks import Lazy
from lowcast.runtime.workload import Workload
from lowcast.support import progress
from lowcast.support.errors import RunError

_MOST_GROUPS = 160
_SCAN_SAMPLES, _REFINE_SAMPLES = 2, 6
_REFINED = 6  # nodes
_SHORT_RUN = 4  # nodes, which are refined one and all
_STRETCH = 1.4
_BETTER = 0.9


class _Trial(NamedTuple):
    nodes: Collection[str]
    """Those that are quantised."""
    samples: Sequence[int]
    grids: Mapping[Point, Grid]


class Scanner:
    def __init__(
        self, switches: Lazy[Switches], evaluator: Evaluator, samples: Sequence[int], costs: Mapping[str, float]
    ) -> None:
        self._shared, self._costs = (switches, evaluator.shared_workload, evaluator._shared_answers), costs
        self._executor = evaluator.executor
        self._refined: dict[Point, Grid] = {}
        whole = _Trial(list(costs), samples[: 4 * _REFINE_SAMPLES // 2], {})
        (worst,) = self._executor.map(_worst_samples, [whole], *self._shared, cached_types=())
        self._samples = worst[:_REFINE_SAMPLES]

    def noises(
        self, choices: Iterable[Collection[str]], samples: int, grids: Mapping[Point, Grid] | None = None
    ) -> Iterator[float]:
        """For each choice of nodes, the relative noise with only those quantised."""
        trials = [_Trial(nodes, self._samples[:samples], {**self._refined, **(grids or {})}) for nodes in choices]
        return self._executor.map(_noise, trials, *self._shared, cached_types=())

    def rank(self) -> list[Group]:
        """Each node alone, or runs of neighbours in a very large model. Most noise for the cost first."""
        names, length = list(self._costs), math.ceil(len(self._costs) / _MOST_GROUPS)
        runs = [tuple(names[start : start + length]) for start in range(0, len(names), length or 1)]
        measured = zip(progress.track(runs, "Measuring sensitivity"), self.noises(runs, _SCAN_SAMPLES), strict=True)
        groups = [Group(run, noise, sum(self._costs[name] for name in run)) for run, noise in measured]
        return sorted(groups, key=lambda group: -group.noise / group.cost)

    @cached_property
    def _points(self) -> Mapping[str, list[Point]]:
        """Asked of whoever holds the session."""
        points: Mapping[str, list[Point]] = next(self._executor.map(getattr, ["points"], self._shared[0]))
        return points

    def refine(self, plan: Plan, ranked: list[Group]) -> tuple[Plan, list[Group]]:
        """Stretch or squeeze the ranges of the noisiest nodes, where that helps the outputs."""
        ranges, groups, done = dict(plan.ranges), list(ranked), set[str]()
        noisiest = sorted((group for group in ranked if math.isfinite(group.noise)), key=lambda group: -group.noise)
        for group in progress.track(noisiest[:_REFINED], "Refining ranges"):
            units = group.units if len(group.units) <= _SHORT_RUN else self._noisiest(group.units)
            for tensor in dict.fromkeys(point.tensor for name in units for point in self._points[name]):
                if tensor in ranges and tensor not in done:
                    done.add(tensor)
                    ranges[tensor], gain = self._best_range(tensor, ranges[tensor], plan)
                    groups[groups.index(group)] = group = replace(group, noise=group.noise * gain)
        return replace(plan, ranges=ranges), sorted(groups, key=lambda group: -group.noise / group.cost)

    def _noisiest(self, units: tuple[str, ...]) -> tuple[str, ...]:
        """One node, by halving. Runs grow with the model as trials do, so refining whole ones would be quadratic."""
        while len(units) > 1:
            halves = units[: len(units) // 2], units[len(units) // 2 :]
            _, units = max(zip(self.noises(halves, _SCAN_SAMPLES), halves, strict=True))
        return units

    def _best_range(self, tensor: str, start: Range, plan: Plan) -> tuple[Range, float]:
        points = {p: name for name, each in self._points.items() for p in each if p.tensor == tensor}
        # A node that only reads the tensor adds a rounding of its own, whose luck would pass for a gain.
        owners = {name for point, name in points.items() if point.own}
        if not owners:
            return start, 1.0

        def grid(stretch: float) -> Grid:
            return plan.scheme.grid(plan.precision, start.low * stretch, start.high * stretch)

        def noise(stretch: float) -> float:
            return next(self.noises([owners], _REFINE_SAMPLES, dict.fromkeys(points, grid(stretch))))

        best, first = 1.0, noise(1.0)
        least = first
        for step in (_STRETCH, 1 / _STRETCH):
            while (step > 1 or best <= 1) and 0.01 < best < 8 and (found := noise(best * step)) < least * _BETTER:
                best, least = best * step, found
        if best == 1:
            return start, 1.0
        self._refined |= dict.fromkeys(points, grid(best))
        reason = f"{start.reason}, times {best:.2f} by the error at the outputs"
        return replace(start, low=start.low * best, high=start.high * best, reason=reason), least / first

    def curve(self, ranked: list[Group]) -> list[tuple[set[str], float]]:
        """The noise with more and more of the ranked groups in float: the nodes still quantised, and their noise."""
        counts = dict.fromkeys(round(len(ranked) * share) for share in (0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.7))
        narrow = [{name for group in ranked[count:] for name in group.units} for count in counts]
        narrow = [names for names in narrow if names]
        return list(zip(narrow, self.noises(narrow, _SCAN_SAMPLES), strict=True))


def _score(switches: Switches, samples: Workload, expected: Spool, trial: _Trial) -> Score | None:
    run = switches.with_only(trial.nodes, trial.grids)
    try:
        return Score({index: agreements_of(expected[index], samples.answer(run, index)) for index in trial.samples})
    except RunError:  # rounding changed a shape or an index
        return None


def _noise(switches: Switches, samples: Workload, expected: Spool, trial: _Trial) -> float:
    score = _score(switches, samples, expected, trial)
    return math.inf if score is None else score.relative_noise


def _worst_samples(switches: Switches, samples: Workload, expected: Spool, trial: _Trial) -> tuple[int, ...]:
    score = _score(switches, samples, expected, trial)
    return tuple(trial.samples if score is None else score.worst_samples())
