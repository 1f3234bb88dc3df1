"""Drive a planner to a tolerance, and measure the result on samples that the search did not see."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import onnx_ir as ir

from lowcast import progress
from lowcast.backends.emulator import Emulator
from lowcast.backends.ort import OnnxRuntime
from lowcast.errors import RunError
from lowcast.measure.score import Bench, Score
from lowcast.measure.tolerance import Tolerance
from lowcast.numerics.metrics import decibels
from lowcast.plan import Plan
from lowcast.search import minimal_subset
from lowcast.tune.widen import Group, Widening

_HOLD_BACK = 4  # every fourth sample, if that makes two or more


class Planner(Protocol):
    def plan(self, widened: Mapping[str, str]) -> Plan:
        """The plan with these units widened, each for a reason."""
        ...

    def build(self, plan: Plan) -> ir.Model: ...

    def trial(self, widened: Collection[str]) -> ir.Model:
        """A model that computes as that plan's would."""
        ...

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
    widened: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    ranked: list[Group] = field(default_factory=list)
    trials: dict[frozenset[str], Score] = field(default_factory=dict)

    def search(self, tuning: Sequence[int], also: Sequence[int] = ()) -> bool:
        """Widen what the tolerance needs. Returns whether it could be met."""
        bench = self.bench
        assert bench is not None

        def trial(wide: Collection[str], samples: Sequence[int]) -> Score:
            return bench.score(self.emulator.open(self.planner.trial(wide)), samples)

        progress.announce("Trying the plan")
        widening = Widening(trial, self.planner.costs(), self.tolerance, tuning, also, ranked=self.ranked)
        groups = widening.search(self.planner.families())
        self.ranked, self.trials = widening.ranked, widening.scores
        self.widened = {unit: _reason(group) for group in groups or () for unit in group.units}
        return groups is not None

    def model(self) -> ir.Model:
        return self.planner.build(self.planner.plan(self.widened))

    def keep_runnable(self, source: ir.Model) -> None:
        """Widen the fewest further units for which a default ONNX Runtime session runs the model."""
        progress.announce("Checking in ONNX Runtime")
        if (complaint := self._runtime_complaint(self.model)) is None:
            return
        if self._runtime_complaint(lambda: source) is not None:
            self.notes.append(f"Not checked in ONNX Runtime, which refuses the source too. {complaint}")
            return

        def runs(extra: list[str]) -> bool:
            plan = self.planner.plan(self.widened | dict.fromkeys(extra, ""))
            return self._runtime_complaint(lambda: self.planner.build(plan)) is None

        candidates = [unit for unit in self.planner.units() if unit not in self.widened]
        if runs(candidates):
            self.widened |= dict.fromkeys(minimal_subset(candidates, runs), "ONNX Runtime fails with it lowered")
        else:
            self.notes.append(f"A default ONNX Runtime session refuses the result. {complaint}")

    def _runtime_complaint(self, build: Callable[[], ir.Model]) -> str | None:
        try:
            run = OnnxRuntime().open(build())
            if self.bench is not None:
                run(self.bench.samples[0])
        except RunError as error:
            return str(error)
        return None


def _reason(group: Group) -> str:
    who = "lowering it" if len(group.units) == 1 else f"lowering it and {len(group.units) - 1} near it"
    return f"{who} breaks the output" if group.noise >= 1e30 else f"{who} alone gives {decibels(group.noise):.1f} dB"
