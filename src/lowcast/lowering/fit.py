"""Drive a planner to a tolerance, and measure the result on samples that the search did not see."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

import onnx_ir as ir

from lowcast.data.samples import made_up_sample
from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.tensors import is_large
from lowcast.lowering.widen import Group, Widening
from lowcast.passes.apply import finish
from lowcast.plan import FULL, Choice, Plan
from lowcast.runtime.backends.frugal import frugal_session
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Lazy
from lowcast.runtime.workload import first_call
from lowcast.support import progress
from lowcast.support.bisection import minimal_subset
from lowcast.support.errors import LowcastError, RunError

_PROBES = 32
_HOLD_BACK = 4  # every fourth sample, if that makes two or more


class Planner(Protocol):
    prepared: Lazy[ir.Model]
    """The model that its plans finish."""
    widest: tuple[str, ...]
    """The precision to widen units to and, if even that fails, a last resort."""
    halfway: str | None
    """A cheaper one that is tried for the units that were widened."""
    macs: dict[str, float]
    notes: list[str]
    ranked: list[Group]
    """Empty unless it has measured the units' sensitivity itself."""
    curve: list[tuple[set[str], float]]
    """Sets of units, each with the noise when only those are lowered."""

    def plan(self, widened: Mapping[str, Choice]) -> Plan: ...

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
    evaluator: Evaluator | None
    tolerance: Tolerance
    widened: dict[str, Choice] = field(default_factory=dict)
    best_db: float = -math.inf
    """Of all the plans tried."""
    _probes: list[Tensors] = field(default_factory=list)

    def search(self, tuning: Sequence[int], also: Sequence[int] = ()) -> bool:
        """Widen what the tolerance needs, to the cheapest precision that will do. Returns whether it could be met."""
        progress.announce("Trying the plan")
        self.best_db = -math.inf
        planner, evaluator = self.planner, self.evaluator
        assert evaluator is not None

        def widening(choose: Callable[[Collection[str]], dict[str, Choice]]) -> Widening:
            def trial(wide: Collection[str], samples: Sequence[int]) -> Score:
                # Sorted, since a set's order changes from process to process, and the cache would miss the plan.
                model = Lazy(finish, planner.prepared, planner.plan(choose(sorted(wide))))
                score = evaluator.score(self.emulator.later(model), samples)
                if len(samples) == len(tuning):
                    self.best_db = max(self.best_db, min(score.sqnr_db, score.only(also or tuning).sqnr_db))
                return score

            return Widening(trial, planner.costs(), self.tolerance, tuning, also, ranked=planner.ranked)

        # First the fewest units that will do in the widest precision, then the cheapest precision for those.
        for precision in planner.widest:
            search = widening(lambda wide: dict.fromkeys(wide, Choice(precision)))  # noqa: B023
            groups, planner.ranked = search.search(planner.families()), search.ranked
            if groups is not None:
                break
        self.widened = {unit: Choice(precision, _reason(group)) for group in groups or () for unit in group.units}
        if groups and planner.halfway not in (None, precision):
            chosen, cheaper = dict(self.widened), str(planner.halfway)

            def with_floats(wide: Collection[str]) -> dict[str, Choice]:
                return {u: each if u in wide else replace(each, precision=cheaper) for u, each in chosen.items()}

            self.widened = with_floats(widening(with_floats).fewest_of(groups, search.margin))
        return groups is not None

    def model(self) -> ir.Model:
        return finish(self.planner.prepared.value, self.planner.plan(self.widened))

    def keep_runnable(self, source: ir.Model) -> None:
        """Widen the fewest further units for which a default ONNX Runtime session runs the model."""
        progress.announce("Checking in ONNX Runtime")
        self._choose_probes(source)
        if is_large(source):
            self.planner.notes.append(
                "To spare memory, ONNX Runtime's check took the weights as inputs, so it tried no fusion of them."
            )
        if (complaint := self._runtime_complaint(self.model)) is None:
            return
        if self._runtime_complaint(lambda: source) is not None:
            self.planner.notes.append(f"Not checked in ONNX Runtime, which refuses the source too. {complaint}")
            return

        def runs(extra: list[str]) -> bool:
            plan = self.planner.plan(self.widened | dict.fromkeys(extra, Choice(FULL)))
            return self._runtime_complaint(lambda: finish(self.planner.prepared.value, plan)) is None

        candidates = [unit for unit in self.planner.units() if unit not in self.widened]
        if runs(candidates):
            choice = Choice(FULL, "ONNX Runtime fails with it lowered")
            self.widened |= dict.fromkeys(minimal_subset(candidates, runs), choice)
        else:
            self.planner.notes.append(f"A default ONNX Runtime session refuses the result. {complaint}")

    def _runtime_complaint(self, build: Callable[[], ir.Model]) -> str | None:
        try:
            model = build()
            run = frugal_session(model) if is_large(model) else OnnxRuntime().open(model)
            for sample in self._probes:
                run(sample)
        except RunError as error:
            return str(error)
        return None

    def _choose_probes(self, source: ir.Model) -> None:
        """Some kernels refuse a type only when they run, and each branch needs a sample that takes it."""
        if self.evaluator is not None:
            samples, branches = self.evaluator, len(walk.graphs(source.graph)) > 1
            self._probes = [
                first_call(samples.workload, index) for index in range(min(len(samples), _PROBES) if branches else 1)
            ]
            return
        with suppress(LowcastError):
            sample = made_up_sample(source, 32)
            self.emulator.literal.open(source)(sample)
            self._probes = [sample]


def _reason(group: Group) -> str:
    who = "lowering it" if len(group.units) == 1 else f"lowering it and {len(group.units) - 1} near it"
    return f"{who} breaks the output" if group.noise >= 1e30 else f"{who} alone gives {decibels(group.noise):.1f} dB"
