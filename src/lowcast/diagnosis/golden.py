"""The graph stage against golden tensors: those that the original framework gave.

Golden tensors have other names and layouts than the model's, so they are paired first. If the last ones fit, the
model is right. Otherwise every paired tensor is recomputed from the golden values before it, and the first that
still differs lies just after the fault.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lowcast.data.checkpoints import checkpoint_runs, read_checkpoints
from lowcast.diagnosis.causes import Evidence, explain
from lowcast.diagnosis.checkpoints import score_of_pair
from lowcast.diagnosis.finding import Fault, Findings
from lowcast.diagnosis.graph_stage import GraphCheck, nodes_between, rounding_tolerance
from lowcast.diagnosis.pairing import Match, align, pair_by_name_and_value, pair_by_shape
from lowcast.evaluate.tolerance import Tolerance, coarsest_ladder, tolerance_of_arrays, usual_tolerance
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.ops import only_moves
from lowcast.graph.walk import name_of
from lowcast.runtime.observer import Observer, observable_results
from lowcast.support import progress
from lowcast.support.errors import InputError
from lowcast.support.files import PathLike

GoldenSource = PathLike | Mapping[str, Any] | Iterable[Mapping[str, Any] | PathLike]


def check_golden(check: GraphCheck, model: ir.Model, source: GoldenSource, asked: Tolerance) -> Findings:
    """Hold the model against the golden tensors of each sample that has some, up to the first that differs."""
    samples = check.samples
    runs = _golden_runs(source, len(samples))
    if not 0 < len(runs) <= len(samples):
        raise InputError(f"There are golden tensors for {len(runs)} samples, but {len(samples)} samples.")
    found = Findings()
    if len(runs) < len(samples):
        found = Findings(notes=(f"Golden tensors cover only the first {len(runs)} of {len(samples)} samples.",))

    fixed = fixed_values(model.graph, given_shapes=False)
    results = observable_results(model)
    names = [name for name, value in results.items() if value.graph is model.graph and value not in fixed]
    observer = Observer(model, check.emulator, names)
    tolerance = asked
    for index, run in enumerate(progress.track(runs, "Comparing with the golden tensors")):
        sample = samples[index]
        golden = {name: array for name, array in read_checkpoints(run).items() if name not in sample}
        tolerance = tolerance or _default_tolerance(model, sample, golden)
        tensors = observer(sample)
        seen = {name: tensors[name] for name in names}
        found += _Comparison(check, model, tolerance, sample, samples.labels[index], golden, seen).findings()
        if found.faults:
            break
    return found


def _golden_runs(source: GoldenSource, samples: int) -> list[Any]:
    """What `read_checkpoints` takes, for each sample that has golden tensors."""
    if isinstance(source, str | os.PathLike):
        return checkpoint_runs(Path(source), samples)
    return [source] if isinstance(source, Mapping) else list(source)


def _default_tolerance(model: ir.Model, sample: Tensors, golden: Tensors) -> Tolerance:
    if coarsest_ladder(model) is not None:
        return usual_tolerance(model)
    return tolerance_of_arrays(golden.values()) or rounding_tolerance(model, sample)


@dataclass(frozen=True)
class _Comparison:
    """One sample's golden tensors beside the model's, which are called their twins once they are paired."""

    check: GraphCheck
    model: ir.Model
    tolerance: Tolerance
    sample: Tensors
    label: str
    golden: Tensors
    seen: Tensors

    def findings(self) -> Findings:
        pairs = pair_by_name_and_value(self.golden, self.seen, exclusive=False)
        pairs = self._with_outputs(self._without_strays(pairs))
        fitting = {name for name, match in pairs.items() if self._fits(self.golden[name], match.twin)}
        finals = [name for name, match in pairs.items() if match.twin in self._outputs] or list(self.golden)[-1:]
        if fitting.issuperset(finals):
            return Findings(notes=self._notes_on_unpaired(pairs))
        after_last_fit = max((at + 1 for at, name in enumerate(self.golden) if name in fitting), default=0)
        return self._locate(pair_by_shape(self.golden, self.seen, pairs, after_last_fit))

    @property
    def _outputs(self) -> list[str]:
        return [name_of(value) for value in self.model.graph.outputs]

    def _without_strays(self, pairs: dict[str, Match]) -> dict[str, Match]:
        """Drop each pair whose twin is only similar, and comes before the twin of the golden tensor before it."""
        position = {name: index for index, name in enumerate(self.seen)}
        reached = -1
        kept = {}
        for name, match in pairs.items():
            if match.by == "name" or position[match.twin] >= reached or self._fits(self.golden[name], match.twin):
                kept[name] = match
                reached = position[match.twin]
        return kept

    def _with_outputs(self, pairs: dict[str, Match]) -> dict[str, Match]:
        """Outputs come last on both sides, so pair those that are left by their size, whatever their values."""
        pairs = dict(pairs)
        outputs = self._outputs

        def is_free(name: str) -> bool:
            if name not in pairs:
                return True
            # Where there are no more golden tensors than outputs, a likeness to an inner tensor is chance.
            return len(self.golden) <= len(outputs) and pairs[name].by == "value" and pairs[name].twin not in outputs

        for output in reversed(outputs):
            if output in self.seen and all(match.twin != output for match in pairs.values()):
                last = list(self.golden)[-len(outputs) :]
                if spare := [n for n in last if is_free(n) and self.golden[n].size == self.seen[output].size]:
                    pairs[spare[-1]] = Match(output, "shape")
        return pairs

    def _notes_on_unpaired(self, pairs: dict[str, Match]) -> tuple[str, ...]:
        notes = []
        if lone := [name for name in self.golden if name not in pairs]:
            notes.append(f"The model has no tensor like the golden {', '.join(lone)}.")
        twins = {match.twin for match in pairs.values()}
        if uncovered := [name for name in self._outputs if name not in twins]:
            notes.append(f"No golden tensor covers the output {', '.join(uncovered)}.")
        return tuple(notes)

    def _locate(self, pairs: dict[str, Match]) -> Findings:
        """Blame the first twin that is wrong even when it is computed from golden values, or else the worst."""
        if not pairs:
            raise InputError(f"No golden tensor matches one of the model's on {self.label}. Are they from that sample?")
        truth = {match.twin: self._aligned(self.golden[name], match.twin) for name, match in pairs.items()}
        given = {twin: array for twin, array in truth.items() if array.shape == self.seen[twin].shape}
        forced = Observer(self.model, self.check.emulator, truth, replace=given)(self.sample, given)
        own = {twin: score_of_pair(twin, truth[twin], forced[twin]) for twin in self.seen if twin in truth}
        bad = [twin for twin, score in own.items() if not self.tolerance.met_by(score)]
        if not bad and all(self._fits(array, twin) for twin, array in truth.items()):
            detail = f"The model computes nothing like the last golden tensor, '{list(self.golden)[-1]}'."
            return Findings((Fault("graph", (), "different result", detail, sample=self.label),))
        twin = bad[0] if bad else max(own, key=lambda name: own[name].relative_noise)
        name = next(name for name, match in pairs.items() if match.twin == twin)
        return self._blame(name, pairs[name], self.sample | truth, forced[twin])

    def _blame(self, golden_name: str, match: Match, truth: Tensors, got: Array) -> Findings:
        """Blame the nodes between the twin and the golden tensors before it, as far as they compute anything."""
        value = observable_results(self.model)[match.twin]
        last = value.producer()
        assert last is not None
        fixed = fixed_values(self.model.graph, given_shapes=True)
        nodes = [node for node in nodes_between(self.model, truth, [value]) if node.outputs[0] not in fixed]
        nodes = [node for node in nodes if not only_moves(node)] or nodes or [last]
        inputs = {name: truth[name] for name in map(name_of, walk.inputs_of(last)) if name in truth}
        cause, clause = explain(Evidence.at([last], truth[match.twin], got, inputs))
        where = f"{nodes[0].op_type} '{nodes[0].name}'"
        if len(nodes) > 1:
            where = f"one of the {len(nodes)} nodes from {where} to '{last.name}' (more checkpoints would tell which)"
        detail = f"'{match.twin}' departs from the golden '{golden_name}' (paired by {match.by}) at {where}: {clause}."
        fault = Fault("graph", tuple(map(name_of, nodes)), cause, detail, sample=self.label)
        return self.check.with_reproducer(fault, self.model, last, truth)

    def _aligned(self, want: Array, twin: str) -> Array:
        """A golden tensor in its twin's layout. An output of the right shape is never transposed to fit."""
        got = self.seen[twin]
        return want if twin in self._outputs and want.shape == got.shape else align(want, got).array

    def _fits(self, want: Array, twin: str) -> bool:
        return self.tolerance.met_by(score_of_pair(twin, self._aligned(want, twin), self.seen[twin]))
