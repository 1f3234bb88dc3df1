"""The graph stage against tensors that the original framework gave."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lowcast.data.checkpoints import checkpoint_runs, read_checkpoints
from lowcast.diagnosis.causes import evidence_at, explain
from lowcast.diagnosis.checkpoints import agreement_beside_masks
from lowcast.diagnosis.finding import Fault
from lowcast.diagnosis.graph import GraphCheck, rounding_tolerance, segment
from lowcast.diagnosis.pairing import Match, align, pair, pair_the_rest
from lowcast.evaluate.score import Score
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


def golden_runs(source: GoldenSource, samples: int) -> list[Any]:
    """What `read_checkpoints` takes, for each sample that has golden tensors."""
    if not isinstance(source, str | os.PathLike):
        return [source] if isinstance(source, Mapping) else list(source)
    return checkpoint_runs(Path(source), samples)


class GoldenCheck:
    def __init__(self, check: GraphCheck, model: ir.Model, tolerance: Tolerance) -> None:
        self._check, self._model, self._tolerance = check, model, tolerance
        fixed = fixed_values(model.graph, given_shapes=False)
        self._values = {n: v for n, v in observable_results(model).items() if v.graph is model.graph and v not in fixed}
        self._outputs = [name_of(value) for value in model.graph.outputs]
        self._run = Observer(model, check.emulator, self._values)

    def fault(self, runs: list[Any]) -> Fault | None:
        samples = self._check.samples
        if len(runs) > len(samples) or not runs:
            raise InputError(f"There are golden tensors for {len(runs)} samples, but {len(samples)} samples.")
        if len(runs) < len(samples):
            self._check.notes.append(f"Golden tensors cover only the first {len(runs)} of {len(samples)} samples.")
        for index, source in enumerate(progress.track(runs, "Comparing with the golden tensors")):
            sample, golden = samples[index], read_checkpoints(source)
            golden = {name: array for name, array in golden.items() if name not in sample}
            self._tolerance = self._tolerance or self._usual(sample, golden)
            results = self._run(sample)
            seen = {name: results[name] for name in self._values}
            if (fault := self._judge(sample, golden, seen, samples.labels[index])) is not None:
                return fault
        return None

    def _usual(self, sample: Tensors, golden: Tensors) -> Tolerance:
        if coarsest_ladder(self._model) is not None:
            return usual_tolerance(self._model)
        return tolerance_of_arrays(golden.values()) or rounding_tolerance(self._model, sample)

    def _judge(self, sample: Tensors, golden: Tensors, seen: Tensors, label: str) -> Fault | None:
        pairs = self._with_outputs(golden, seen, self._in_order(golden, seen, pair(golden, seen, exclusive=False)))
        fitting = {name for name, (twin, _) in pairs.items() if self._fits(golden[name], seen[twin], twin)}
        finals = [name for name, (twin, _) in pairs.items() if twin in self._outputs] or list(golden)[-1:]
        if fitting.issuperset(finals):
            lone = [name for name in golden if name not in pairs]
            unseen = [name for name in self._outputs if all(twin != name for twin, _ in pairs.values())]
            self._check.notes.extend([f"The model has no tensor like the golden {', '.join(lone)}."] * bool(lone))
            self._check.notes.extend([f"No golden tensor covers the output {', '.join(unseen)}."] * bool(unseen))
            return None
        start = max((at + 1 for at, name in enumerate(golden) if name in fitting), default=0)
        pairs = pair_the_rest(golden, seen, pairs, start)
        if not pairs:
            raise InputError(f"No golden tensor matches one of the model's on {label}. Are they from that sample?")
        truth = {twin: self._aligned(golden[name], seen[twin], twin) for name, (twin, _) in pairs.items()}
        usable = {twin: array for twin, array in truth.items() if array.shape == seen[twin].shape}
        forced = Observer(self._model, self._check.emulator, truth, replace=usable)(sample, usable)
        own = {twin: agreement_beside_masks(truth[twin], forced[twin]) for twin in seen if twin in truth}
        bad = [twin for twin, error in own.items() if not self._tolerance.met_by(Score({0: {twin: error}}))]
        if not bad and all(self._fits(truth[twin], seen[twin], twin) for twin in truth):
            detail = f"The model computes nothing like the last golden tensor, '{list(golden)[-1]}'."
            return Fault("graph", (), "different result", detail, sample=label)
        twin = bad[0] if bad else max(own, key=lambda name: own[name].relative_noise)
        name, how = next((name, how) for name, (each, how) in pairs.items() if each == twin)
        return self._describe(twin, f"the golden '{name}' (paired by {how})", sample | truth, forced[twin], label)

    def _in_order(self, golden: Tensors, seen: Tensors, pairs: dict[str, Match]) -> dict[str, Match]:
        """A twin that is only similar must come after the one before it."""
        position, reached, kept = {name: index for index, name in enumerate(seen)}, -1, {}
        for name, (twin, how) in pairs.items():
            if how == "name" or position[twin] >= reached or self._fits(golden[name], seen[twin], twin):
                kept[name], reached = (twin, how), position[twin]
        return kept

    def _with_outputs(self, golden: Tensors, seen: Tensors, pairs: dict[str, Match]) -> dict[str, Match]:
        """Outputs come last on both sides, so they pair by size whatever their values."""
        only_outputs = len(golden) <= len(self._outputs)
        for output in reversed(self._outputs):
            if output in seen and all(twin != output for twin, _ in pairs.values()):
                spare = [
                    name
                    for name in list(golden)[-len(self._outputs) :]
                    if name not in pairs
                    or (only_outputs and pairs[name][1] == "value" and pairs[name][0] not in self._outputs)
                    if golden[name].size == seen[output].size
                ]
                pairs |= {spare[-1]: (output, "shape")} if spare else {}
        return pairs

    def _aligned(self, want: Array, got: Array, twin: str) -> Array:
        """An output of the right shape must not be transposed: its users would never know."""
        return want if twin in self._outputs and want.shape == got.shape else align(want, got)[0]

    def _fits(self, want: Array, got: Array, twin: str) -> bool:
        return self._tolerance.met_by(Score({0: {"": agreement_beside_masks(self._aligned(want, got, twin), got)}}))

    def _describe(self, twin: str, golden: str, truth: Tensors, got: Array, label: str) -> Fault:
        value = self._values[twin]
        nodes, node = segment(self._model, [value], truth), value.producer()
        assert node is not None
        fixed = fixed_values(self._model.graph, given_shapes=True)
        suspects = [each for each in nodes if each.outputs[0] not in fixed]
        suspects = [each for each in suspects if not only_moves(each)] or suspects
        inputs = [(name_of(v), truth[name_of(v)]) for v in walk.inputs_of(node) if v.name in truth]
        cause, clause = explain(evidence_at(node, truth[twin], got, inputs))
        where = f"{suspects[0].op_type} '{suspects[0].name}'"
        if len(suspects) > 1:
            where = (
                f"one of the {len(suspects)} nodes from {where} to '{node.name}' (more checkpoints would tell which)"
            )
        detail = f"'{twin}' departs from {golden} at {where}: {clause}."
        fault = Fault("graph", tuple(map(name_of, suspects)), cause, detail, sample=label)
        return self._check.with_reproducer(fault, self._model, node, truth)
