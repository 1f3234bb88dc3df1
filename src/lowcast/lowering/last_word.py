"""The runtime has the last word: run a lowered model on the backend that its target names, as a user's program would.

The emulator predicts what a runtime computes, but the runtime fuses nodes, picks kernels and has faults of its own. Nor
can the runtime stand in for the emulator: ONNX Runtime's CPU provider computes most float16 nodes in float32, and so
hides overflow. A lowering passes only if it passes in both.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from lowcast.data.samples import made_up_sample
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.reach import calls_covering_branches
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance, is_in_half_floats
from lowcast.evaluate.verdict import Measurement
from lowcast.formats.arrays import Tensors
from lowcast.graph.tensors import is_large
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.backends.base import Backend, Runner
from lowcast.runtime.backends.fallback import Fallback
from lowcast.runtime.backends.frugal import frugal_session
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.backends.remote import Remote, fallbacks_of
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Lazy
from lowcast.runtime.timing import measure_speedup
from lowcast.runtime.workload import Workload
from lowcast.support import progress
from lowcast.support.errors import LowcastError, RunError

_MADE_UP_EXTENT = 32
_MOST_SIMULATED_MACS = 3e10


@dataclass(frozen=True)
class RuntimeCheck:
    """What became of one model in the runtime."""

    backend: str
    score: Score | None = None
    """None without data, or if the model did not run."""
    refusal: str | None = None
    """Why the model did not load or run."""
    refuses_source: bool = False
    """Whether the source does not run either, so that the refusal says nothing about the lowering."""
    fallback: Fallback = field(default_factory=Fallback)
    notes: tuple[str, ...] = ()

    def measure(self, tolerance: Tolerance) -> list[Measurement]:
        if self.refuses_source:
            return [Measurement.missing(f"Not checked in {self.backend}, which refuses the source too. {self.refusal}")]
        if self.refusal is not None:
            return [Measurement.counting("runtimes that refuse the model", [self.backend])]
        measurements = [self._attributed(each) for each in tolerance.measure(self.score)]
        if self.fallback.is_total:
            measurements += map(Measurement.missing, self.fallback.notes)
        return measurements

    def objects(self, tolerance: Tolerance) -> bool:
        """Whether the runtime refuses the model, or finds it outside the tolerance."""
        return any(each.fails() for each in self.measure(tolerance))

    def objection(self, tolerance: Tolerance) -> str:
        """Say in a sentence what the runtime objects to."""
        if self.score is None:
            return f"It does not run in {self.backend}. {self.refusal}"
        missed = ", ".join(each.what for each in self.measure(tolerance) if each.fails())
        return f"In {self.backend} it gives {self.score.sqnr_db:.1f} dB, and is outside the tolerance ({missed})."

    def _attributed(self, measurement: Measurement) -> Measurement:
        """Say where a finding was made, since the emulator's stand beside it in a report."""
        return replace(measurement, finding=measurement.finding and f"In {self.backend}: {measurement.finding}")


@dataclass(frozen=True)
class Runtime:
    """The real backend that checks a lowering."""

    backend: Backend
    may_refuse: bool = False
    """Whether it has no kernels for the precision at all, so that a refusal is only noted."""

    def open(self, model: ir.Model) -> Runner:
        """Open a default session, in which random ops draw what they drew for the reference."""
        model = with_fixed_draws(model)
        return frugal_session(model) if self._spares_memory(model) else self.backend.open(model)

    def later(self, model: Lazy[ir.Model]) -> Lazy[Runner]:
        """`open`, when the runner is first needed."""
        return Lazy(self.open, model)

    def is_too_slow_for(self, macs: float) -> bool:
        """Whether it is a simulator, which would take minutes over so many multiply-adds."""
        return isinstance(self.backend, Remote) and not self.backend.tells_time and macs > _MOST_SIMULATED_MACS

    def check(
        self, model: ir.Model, emulator: Emulator, evaluator: Evaluator | None, samples: Sequence[int] | None = None
    ) -> RuntimeCheck:
        """Score the model on some samples, or on all. Without any, see whether it runs on a made-up one."""
        name = self.backend.name
        progress.announce(f"Checking in {name}")
        notes = []
        if self._spares_memory(model):
            notes.append(f"To spare memory, {name} took the weights as inputs, so it tried no fusion of them.")
        if samples is not None:
            notes.append(f"To save time, {name}, which is simulated, ran only {len(samples)} of the samples.")
        score = None
        earlier = len(fallbacks_of(self.backend))
        try:
            run = self.open(model)
            if evaluator is None:
                for inputs in probes_for(model, emulator, None):
                    run(inputs)
            else:
                score = evaluator.score(run, samples, activity=f"Checking in {name}")
        except RunError as error:
            if self.may_refuse:
                return RuntimeCheck(name, notes=(f"Not checked in {name}, which lacks this precision. {error}",))
            return RuntimeCheck(name, refusal=str(error))
        fallback = Fallback.of_graphs(fallbacks_of(self.backend)[earlier:])
        return RuntimeCheck(name, score, fallback=fallback, notes=(*notes, *fallback.notes))

    def with_blame(
        self, check: RuntimeCheck, source: ir.Model, emulator: Emulator, evaluator: Evaluator | None
    ) -> RuntimeCheck:
        """After a refusal, find out whether the source is refused as well."""
        if check.refusal is None or self.runs(source, probes_for(source, emulator, evaluator)):
            return check
        return replace(check, refuses_source=True)

    def runs(self, model: ir.Model, probes: Sequence[Tensors]) -> bool:
        try:
            run = self.open(model)
            for inputs in probes:
                run(inputs)
        except RunError:
            return False
        return True

    def speedup(self, source: ir.Model, model: ir.Model, workload: Workload) -> float | None:
        return None if self._spares_memory(model) else measure_speedup(self.backend, source, model, workload)

    def _spares_memory(self, model: ir.Model) -> bool:
        """A default session on the CPU would hold a large model's 16-bit weights several times over, in float32."""
        return self.backend == OnnxRuntime() and is_large(model) and is_in_half_floats(model)


def probes_for(model: ir.Model, emulator: Emulator, evaluator: Evaluator | None) -> list[Tensors]:
    """Inputs to run. Some kernels refuse a type only when they run, and each branch needs a sample that takes it."""
    if evaluator is not None:
        return calls_covering_branches(evaluator)
    with suppress(LowcastError):
        inputs = made_up_sample(model, _MADE_UP_EXTENT)
        emulator.literal.open(model)(inputs)
        return [inputs]
    return []
