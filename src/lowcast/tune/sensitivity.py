"""What quantising each node costs at the outputs, and ranges refined by that measure."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lowcast import progress
from lowcast.errors import RunError
from lowcast.measure.score import Bench
from lowcast.measure.switches import Point, Switches
from lowcast.numerics.grids import Grid
from lowcast.plan import Plan, Range
from lowcast.tune.widen import Group

_MOST_GROUPS = 160
_SCAN_SAMPLES, _REFINE_SAMPLES = 2, 6
_REFINED = 6  # nodes
_STRETCH = 1.4
_BETTER = 0.9


class Scanner:
    def __init__(self, switches: Switches, bench: Bench, samples: Sequence[int], costs: Mapping[str, float]) -> None:
        self._switches, self._bench, self._costs = switches, bench, costs
        try:
            worst = bench.score(switches.with_only(costs), samples[: 4 * _REFINE_SAMPLES // 2]).worst_samples()
        except RunError:
            worst = list(samples)
        self._samples = worst[:_REFINE_SAMPLES]

    def noise(self, nodes: Collection[str], samples: int, grids: Mapping[Point, Grid] | None = None) -> float:
        try:
            return self._bench.score(self._switches.with_only(nodes, grids), self._samples[:samples]).relative_noise
        except RunError:  # rounding changed a shape or an index
            return math.inf

    def rank(self) -> list[Group]:
        """Each node alone, or runs of neighbours in a very large model. Most noise for the cost first."""
        names, length = list(self._costs), math.ceil(len(self._costs) / _MOST_GROUPS)
        runs = [tuple(names[start : start + length]) for start in range(0, len(names), length or 1)]
        groups = [
            Group(run, self.noise(run, _SCAN_SAMPLES), sum(self._costs[name] for name in run))
            for run in progress.track(runs, "Measuring sensitivity")
        ]
        return sorted(groups, key=lambda group: -group.noise / group.cost)

    def refine(self, plan: Plan, ranked: list[Group]) -> tuple[Plan, list[Group]]:
        """Stretch or squeeze the ranges of the noisiest nodes, where that helps the outputs."""
        ranges, groups, done = dict(plan.ranges), list(ranked), set[str]()
        noisiest = sorted((group for group in ranked if math.isfinite(group.noise)), key=lambda group: -group.noise)
        for group in progress.track(noisiest[:_REFINED], "Refining ranges"):
            for tensor in dict.fromkeys(point.tensor for name in group.units for point in self._switches.points[name]):
                if tensor in ranges and tensor not in done:
                    done.add(tensor)
                    ranges[tensor], gain = self._best_range(tensor, ranges[tensor], plan)
                    groups[groups.index(group)] = group = replace(group, noise=group.noise * gain)
        return replace(plan, ranges=ranges), sorted(groups, key=lambda group: -group.noise / group.cost)

    def _best_range(self, tensor: str, start: Range, plan: Plan) -> tuple[Range, float]:
        points = {p: name for name, each in self._switches.points.items() for p in each if p.tensor == tensor}
        # A node that only reads the tensor adds a rounding of its own, whose luck would pass for a gain.
        owners = {name for point, name in points.items() if point.own}
        if not owners:
            return start, 1.0

        def grid(stretch: float) -> Grid:
            return plan.scheme.grid(plan.precision, start.low * stretch, start.high * stretch)

        def noise(stretch: float) -> float:
            return self.noise(owners, _REFINE_SAMPLES, dict.fromkeys(points, grid(stretch)))

        best, first = 1.0, noise(1.0)
        least = first
        for step in (_STRETCH, 1 / _STRETCH):
            while (step > 1 or best <= 1) and 0.01 < best < 8 and (found := noise(best * step)) < least * _BETTER:
                best, least = best * step, found
        if best == 1:
            return start, 1.0
        for point in points:
            self._switches.keep(point, grid(best))
        reason = f"{start.reason}, times {best:.2f} by the error at the outputs"
        return replace(start, low=start.low * best, high=start.high * best, reason=reason), least / first

    def curve(self, ranked: list[Group]) -> list[tuple[set[str], float]]:
        """The noise with more and more of the ranked groups in float: the nodes still quantised, and their noise."""
        counts = dict.fromkeys(round(len(ranked) * share) for share in (0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.7))
        narrow = [{name for group in ranked[count:] for name in group.units} for count in counts]
        return [(names, self.noise(names, _SCAN_SAMPLES)) for names in narrow if names]
