"""Sensitivity: the noise at the outputs when only some nodes are lowered.

Nodes are measured in groups of neighbours, and only a group that matters is split and measured again. So the number
of trials does not grow with the model.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from lowcast.evaluate.branches import worst_noise
from lowcast.formats.precisions import FULL
from lowcast.lowering.blocks import Blocks
from lowcast.lowering.space import Group, Space
from lowcast.lowering.trials import Trials
from lowcast.plan import Choice, Plan, Range
from lowcast.runtime.tasks import Executor, Lazy
from lowcast.support import progress

BREAKS_WITH_OTHERS = 1e30
"""The noise given to a group that breaks the output only together with another."""

_SMALL_TABLES = ("nodes", "rescales", "compute", "ranges", "rest")


@dataclass(frozen=True)
class _Trial:
    nodes: tuple[str, ...]
    samples: tuple[int, ...]
    tables: Mapping[str, Any]
    """The tables in which its plan differs from the shared one. Weights are never among them."""


class Scanner:
    """Measures groups of a space's nodes on a few samples."""

    def __init__(self, space: Space, executor: Executor, samples: Sequence[int]) -> None:
        self._space, self._executor, self._samples = space, executor, tuple(samples)
        self._trials_run = 0
        self._shared_plan = Lazy.of(space.draft.plan)
        self._widest = {node: Choice(space.options[node][-1]) for node in space.costs}
        self._widest |= dict.fromkeys(sorted(space.forced), Choice(FULL))

    def noises(self, nodes: Sequence[str], ranges: Sequence[Mapping[str, Range]]) -> list[float]:
        """The noise of some nodes under each of several tables of ranges."""
        return self._run([self._trial(tuple(nodes), table) for table in ranges])

    def measure(self, groups: Sequence[Sequence[str]]) -> list[Group]:
        noises = self._run([self._trial(tuple(nodes), {}) for nodes in groups])
        costs = [sum(self._space.costs[node] for node in nodes) for nodes in groups]
        return list(map(Group, map(tuple, groups), noises, costs))

    def _run(self, trials: list[_Trial]) -> list[float]:
        shared = self._space.blocks, self._space.apply, self._shared_plan
        results = self._executor.map(_noise, trials, *shared, cached_types=(), concurrently=True)
        noises = []
        for _ in trials:
            progress.announce("Measuring sensitivity", self._trials_run)
            noises.append(next(results))
            self._trials_run += 1
        return noises

    def _trial(self, nodes: tuple[str, ...], ranges: Mapping[str, Range]) -> _Trial:
        lowered = set(nodes)
        plan = self._space.plan({node: choice for node, choice in self._widest.items() if node not in lowered})
        tables: dict[str, Any] = {name: getattr(plan, name) for name in _SMALL_TABLES}
        tables["ranges"] = {**plan.ranges, **ranges}
        return _Trial(nodes, self._samples, tables)


class RuntimeScanner(Scanner):
    """Measures each group by a trial of the whole model, since cutting it would change what a runtime fuses."""

    def __init__(self, space: Space, trials: Trials, samples: Sequence[int]) -> None:
        super().__init__(space, trials.executor, samples)
        self._trials = trials

    def measure(self, groups: Sequence[Sequence[str]]) -> list[Group]:
        measured = []
        for nodes in groups:
            progress.announce("Measuring sensitivity in the runtime", self._trials.count)
            others = {node: Choice(self._space.options[node][-1]) for node in self._space.costs if node not in nodes}
            noise = worst_noise(self._trials.score(others, self._samples))
            measured.append(Group(tuple(nodes), noise, sum(self._space.costs[node] for node in nodes)))
        return measured


def _noise(blocks: Blocks, apply: Callable[[ir.Model, Plan], ir.Model], plan: Plan, trial: _Trial) -> float:
    return blocks.noise(apply, replace(plan, **trial.tables), trial.nodes, trial.samples)


def first_groups(scanner: Scanner, families: Sequence[Sequence[str]], count: int) -> list[Group]:
    """Cut each family into at most `count` runs of neighbours, and measure them."""
    runs = []
    for family in families:
        length = max(math.ceil(len(family) / count), 1)
        runs += [family[start : start + length] for start in range(0, len(family), length)]
    return scanner.measure(runs)


def split_groups(
    scanner: Scanner, groups: Sequence[Group], choose: Callable[[list[Group]], Group | None], most_splits: int
) -> list[Group]:
    """Halve the group that `choose` picks, again and again, until it picks none. Chasing a NaN may take longer."""
    groups = list(groups)
    splits = 0
    while (parent := choose(groups)) is not None:
        if splits >= (most_splits if math.isfinite(parent.noise) else 4 * most_splits):
            break
        splits += 1
        middle = len(parent.nodes) // 2
        halves = scanner.measure([parent.nodes[:middle], parent.nodes[middle:]])
        if math.isinf(parent.noise) and all(math.isfinite(half.noise) for half in halves):
            cheaper = min(halves, key=lambda half: half.cost)
            halves[halves.index(cheaper)] = replace(cheaper, noise=BREAKS_WITH_OTHERS)
        place = groups.index(parent)
        groups[place : place + 1] = halves
    return groups


def ranked(groups: Sequence[Group]) -> list[Group]:
    """The order in which to widen: most noise for the cost first."""
    return sorted(groups, key=lambda group: -group.noise / group.cost)
