"""Drive a planner to a tolerance, and measure the result on samples that the search did not see."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import onnx_ir as ir

from lowcast import progress
from lowcast.backends.emulator import Emulator
from lowcast.backends.ort import OnnxRuntime
from lowcast.data.samples import made_up_sample
from lowcast.errors import LowcastError, RunError
from lowcast.graph import walk
from lowcast.measure.score import Bench, Score
from lowcast.measure.tolerance import Tolerance
from lowcast.numerics.arrays import Tensors
from lowcast.numerics.metrics import decibels
from lowcast.plan import FULL, Choice, Plan
from lowcast.search import minimal_subset
from lowcast.tune.widen import Group, Widening

_PROBES = 32
_HOLD_BACK = 4  # every fourth sample, if that makes two or more


class Planner(Protocol):
    wider: tuple[str, ...]
    """The precisions that a unit can be widened to, the cheapest first."""
    macs: dict[str, float]
    notes: list[str]
    ranked: list[Group]
    """Empty unless it has measured the units' sensitivity itself."""
    curve: list[tuple[set[str], float]]
    """Sets of units, each with the noise when only those are lowered."""

    def plan(self, widened: Mapping[str, Choice]) -> Plan: ...

    def build(self, plan: Plan) -> ir.Model: ...

    def units(self) -> list[str]:
        """All that is lowered but need not be."""
        ...

    def costs(self) -> dict[str, float]:
        """The units that add noise, and what widening each costs."""
        ...

    def families(self) -> list[list[str]]:
        """The units in graph order, split so that those in one family cost about alike."""
        ...


def split(count: int) -> tuple[list[int], list[int]]:
    """The samples to tune on, and those to hold back."""
    held = list(range(_HOLD_BACK - 1, count, _HOLD_BACK)) if count >= 2 * _HOLD_BACK else []
    return sorted(set(range(count)) - set(held)), held


@dataclass
class Fitting:
    planner: Planner
    emulator: Emulator
    bench: Bench | None
    tolerance: Tolerance
    widened: dict[str, Choice] = field(default_factory=dict)
    best_db: float = -math.inf
    """Of all the plans tried."""
    _probes: list[Tensors] = field(default_factory=list)

    def search(self, tuning: Sequence[int], also: Sequence[int] = ()) -> bool:
        """Widen what the tolerance needs, to the cheapest precision that will do. Returns whether it could be met."""
        progress.announce("Trying the plan")
        first, last = self.planner.wider[0], self.planner.wider[-1]
        found = self._widen(first, {}, tuning, also)
        if found is None and last != first:
            everything = dict.fromkeys(self.planner.costs(), Choice(first, "needed for the tolerance"))
            if (floats := self._widen(last, everything, tuning, also)) is not None:
                found = (floats and self._widen(first, floats, tuning, also)) or everything | floats
        self.widened = {} if found is None else found
        return found is not None

    def _widen(
        self, precision: str, start: dict[str, Choice], tuning: Sequence[int], also: Sequence[int]
    ) -> dict[str, Choice] | None:
        """The units to put in `precision` on top of `start`, with those of `start` that are in float32."""
        planner, bench = self.planner, self.bench
        assert bench is not None
        floats = {unit: choice for unit, choice in start.items() if choice.precision == FULL}

        def trial(wide: Collection[str], samples: Sequence[int]) -> Score:
            plan = planner.plan(start | dict.fromkeys(wide, Choice(precision)) | floats)
            return bench.score(self.emulator.open(planner.build(plan)), samples)

        widening = Widening(trial, planner.costs(), self.tolerance, tuning, also, ranked=planner.ranked)
        groups = widening.search(planner.families())
        planner.ranked = widening.ranked
        self.best_db = max([score.sqnr_db for score in widening.scores.values()] + [self.best_db])
        if groups is None:
            return None
        return {unit: Choice(precision, _reason(group)) for group in groups for unit in group.units} | floats

    def model(self) -> ir.Model:
        return self.planner.build(self.planner.plan(self.widened))

    def keep_runnable(self, source: ir.Model) -> None:
        """Widen the fewest further units for which a default ONNX Runtime session runs the model."""
        progress.announce("Checking in ONNX Runtime")
        self._choose_probes(source)
        if (complaint := self._runtime_complaint(self.model)) is None:
            return
        if self._runtime_complaint(lambda: source) is not None:
            self.planner.notes.append(f"Not checked in ONNX Runtime, which refuses the source too. {complaint}")
            return

        def runs(extra: list[str]) -> bool:
            plan = self.planner.plan(self.widened | dict.fromkeys(extra, Choice(FULL)))
            return self._runtime_complaint(lambda: self.planner.build(plan)) is None

        candidates = [unit for unit in self.planner.units() if unit not in self.widened]
        if runs(candidates):
            choice = Choice(FULL, "ONNX Runtime fails with it lowered")
            self.widened |= dict.fromkeys(minimal_subset(candidates, runs), choice)
        else:
            self.planner.notes.append(f"A default ONNX Runtime session refuses the result. {complaint}")

    def _runtime_complaint(self, build: Callable[[], ir.Model]) -> str | None:
        try:
            run = OnnxRuntime().open(build())
            for sample in self._probes:
                run(sample)
        except RunError as error:
            return str(error)
        return None

    def _choose_probes(self, source: ir.Model) -> None:
        """Some kernels refuse a type only when they run, and each branch needs a sample that takes it."""
        if self.bench is not None:
            samples, branches = self.bench.samples, len(walk.graphs(source.graph)) > 1
            self._probes = [samples[index] for index in range(min(len(samples), _PROBES) if branches else 1)]
            return
        with suppress(LowcastError):
            sample = made_up_sample(source, 32)
            self.emulator.open(source)(sample)
            self._probes = [sample]


def _reason(group: Group) -> str:
    who = "lowering it" if len(group.units) == 1 else f"lowering it and {len(group.units) - 1} near it"
    return f"{who} breaks the output" if group.noise >= 1e30 else f"{who} alone gives {decibels(group.noise):.1f} dB"
