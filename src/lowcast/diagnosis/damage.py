"""Where a candidate model departs from its reference, tensor by tensor.

A node's own error is what it gives when every input is the reference's. Its impact is the error at the outputs when
that result alone is planted in the reference.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.diagnosis.causes import evidence_at, explain
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.figures import Figures
from lowcast.evaluate.score import Score, agreements_of
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.opset import at_opset
from lowcast.graph.walk import name_of
from lowcast.passes.masks import find_masks
from lowcast.passes.tidy import tidy
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import REPLACING_OPSET, Observer, observable_results
from lowcast.support import progress
from lowcast.support.errors import RunError

_SUSPECTS = 24  # of each kind, whose impact is measured
_MASKED = 1e3  # beyond this, all values of a mask mean the same to a Softmax
COPIES = ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear")
"""The ops with which a converter hands a tensor on in another type."""


@dataclass(frozen=True)
class TensorFigures(Figures):
    node: str
    op: str
    own_sqnr_db: float | None
    """With the reference's values as the node's inputs. None inside loops."""
    peak: float
    """The reference's largest magnitude."""


@dataclass(frozen=True)
class Origin:
    node: str
    op: str
    tensor: str
    cause: str
    """overflow, underflow, clipping, cancellation, coarse rounding or different result."""
    detail: str
    impact_db: float | None
    """The outputs' SQNR with this error alone."""
    decisive: bool
    """Whether that alone breaks the tolerance. If not, it is the largest of many errors that add up."""

    def __str__(self) -> str:
        where = f"{self.op} '{self.node}'"
        if self.decisive:
            return f"The damage starts at {where}, by {self.cause}: {self.detail}."
        return f"No single node breaks the tolerance; small errors add up. The largest is at {where}: {self.detail}."


class Damage:
    def __init__(self, reference: ir.Model, candidate: ir.Model, emulator: Emulator) -> None:
        # Before names are paired, since ONNX's converter changes some.
        reference, candidate = (at_opset(model, REPLACING_OPSET) for model in (reference, candidate))
        self.models = reference, candidate
        """The two whose names the figures use."""
        self._reference, self._candidate, self._emulator = reference, emulator.spelled_out(candidate), emulator.literal
        self._values = observable_results(candidate)
        self._known = observable_results(reference) | {name_of(value): value for value in reference.graph.inputs}
        self.pairs = _pair_by_name(self._values, self._known)
        """The reference's name for each of the candidate's tensors."""
        tidy(tidied := reference.clone())
        paths = find_masks(walk.Flow(tidied.graph), _MASKED).values()
        self.masks = {name_of(value) for path in paths for node in path for value in node.outputs}
        """The reference's tensors through which a Softmax's mask passes."""
        # Integer hardware cuts these off at zero as it rounds them, which is no error.
        readers = {name: walk.sole_reader(value) for name, value in self._known.items()}
        self._before_relu = {name for name, node in readers.items() if node is not None and op(node) == "Relu"}
        self.extents: dict[str, tuple[float, float]] = {}
        """The least and the greatest finite value of the reference's tensors, with zero between them."""
        self._total: defaultdict[str, Agreement] = defaultdict(Agreement)
        self._own: defaultdict[str, Agreement] = defaultdict(Agreement)
        self._worst: tuple[Tensors, Tensors, Tensors] = ({}, {}, {})

    def measure(self, samples: Sequence[Tensors]) -> tuple[TensorFigures, ...]:
        """Figures for every paired tensor. The first sample should be the worst: `origin` looks at it alone."""
        inner = [name for name, value in self._known.items() if value.producer() is not None]
        run_reference = Observer(self._reference, self._emulator, inner)
        run_candidate = None
        for sample in progress.track(samples[::-1], "Comparing tensors"):
            truth = sample | run_reference(sample)
            usable = {name: truth[twin] for name, twin in self.pairs.items() if truth[twin].size}
            usable |= {name: _softened(array) for name, array in usable.items() if self.pairs[name] in self.masks}
            run_candidate = run_candidate or Observer(self._candidate, self._emulator, self.pairs, replace=usable)
            free = run_candidate(sample)
            # A twin of another size is either a mere namesake, or a changed shape that the outputs show too.
            fitting = {name: array for name, array in usable.items() if array.size == free[name].size}
            try:
                forced = run_candidate(sample, usable)
            except RunError:
                forced = run_candidate(sample, fitting)
            for name, want in usable.items():
                self._total[name] += self._agreement(name, want, free[name])
                if name in run_candidate.replaceable:
                    self._own[name] += self._agreement(name, want, forced[name])
            for twin in {self.pairs[name] for name in usable}:
                low, high = _extent(truth[twin], *self.extents.get(twin, (0.0, 0.0)))
                self.extents[twin] = 0.0 if twin in self._before_relu else low, high
            self._worst = sample, truth, {name: forced[name] for name in usable}
        return tuple(map(self._figures, self._total))

    @property
    def truth(self) -> Tensors:
        """The reference's values on the worst sample, by the candidate's names."""
        sample, truth, forced = self._worst
        return sample | {name: truth[self.pairs[name]] for name in forced}

    def origin(self, tolerance: Tolerance) -> Origin | None:
        """The first node whose own error breaks the tolerance; failing that, the one whose error does most."""
        sample, truth, forced = self._worst
        errors = {name: self._agreement(name, truth[self.pairs[name]], got) for name, got in forced.items()}
        suspects = self._suspects(errors)
        if any(self._total[name_of(value)].broken for value in self._candidate.graph.outputs):
            suspects.sort(key=lambda name: not errors[name].broken)  # only these can make a NaN by themselves
        planted = Observer(self._reference, self._emulator, replace={self.pairs[name] for name in suspects})
        expected = {name_of(value): truth[name_of(value)] for value in self._reference.graph.outputs}
        impacts: dict[str, float] = {}
        for name in progress.track(suspects, "Tracing errors to the outputs"):
            if self.pairs[name] not in planted.replaceable:  # in a loop: trust a NaN or an infinity, and no more
                if errors[name].broken:
                    return self._describe(name, None, decisive=True)
                continue
            try:
                if errors[name].wrong_shapes:
                    return self._describe(name, -math.inf, decisive=True)
                score = Score({0: agreements_of(expected, planted(sample, {self.pairs[name]: forced[name]}))})
            except RunError:
                return self._describe(name, -math.inf, decisive=True)
            if not tolerance.met_by(score):
                return self._describe(name, score.sqnr_db, decisive=True)
            impacts[name] = score.sqnr_db
        worst = min(impacts, key=impacts.__getitem__, default=None)
        return None if worst is None or impacts[worst] == math.inf else self._describe(worst, impacts[worst], False)

    def _suspects(self, errors: dict[str, Agreement]) -> list[str]:
        """In graph order: the first that break, the noisiest, and those just before the total error leaps."""
        noisy = [name for name, error in errors.items() if error.relative_noise]
        sound = [name for name in noisy if not errors[name].broken]
        chosen = {*[name for name in noisy if errors[name].broken][:_SUSPECTS]}
        chosen |= {*sorted(sound, key=lambda name: -errors[name].relative_noise)[:_SUSPECTS]}
        for name in sorted(self._total, key=self._leap, reverse=True)[: _SUSPECTS // 4]:
            chosen |= {name, *map(name_of, walk.inputs_of(self._node(name)))}
        return [name for name in noisy if name in chosen]

    def _leap(self, name: str) -> float:
        """How many times a node's result is noisier than its inputs."""
        inputs = (self._total.get(name_of(value)) for value in walk.inputs_of(self._node(name)))
        before = max((each.relative_noise for each in inputs if each is not None), default=0.0)
        return self._total[name].relative_noise / before if 0 < before < math.inf else 0.0

    def _describe(self, name: str, impact: float | None, decisive: bool) -> Origin:
        _, truth, forced = self._worst
        node, twin = self._node(name), self._known[self.pairs[name]]
        source = twin.producer() if self.pairs[name] == name else None
        inputs = [
            (name_of(value), array)
            for value in (walk.inputs_of(source) if source else ())
            if (array := truth.get(name_of(value), walk.array_of(value))) is not None
        ]
        evidence = evidence_at(node, truth[self.pairs[name]], forced[name], inputs)
        return Origin(name_of(node), node.op_type, self.pairs[name], *explain(evidence), impact, decisive)

    def _node(self, name: str) -> ir.Node:
        node = self._values[name].producer()
        assert node is not None
        return node

    def _agreement(self, name: str, want: Array, got: Array) -> Agreement:
        if self.pairs[name] in self.masks and is_float(want.dtype):
            want, got = np.clip(want, -_MASKED, _MASKED), np.clip(got, -_MASKED, _MASKED)
        if self.pairs[name] in self._before_relu and is_float(want.dtype):
            want, got = np.maximum(want, 0), np.maximum(got, 0)
        return Agreement.between(want, got)

    def _figures(self, name: str) -> TensorFigures:
        node = self._node(name)
        own = self._own[name].sqnr_db if name in self._own else None
        total = vars(Figures.of(name, self._total[name]))
        peak = max(map(abs, self.extents[self.pairs[name]]))
        return TensorFigures(**total, node=name_of(node), op=node.op_type, own_sqnr_db=own, peak=peak)


def _extent(array: Array, low: float, high: float) -> tuple[float, float]:
    with np.errstate(invalid="ignore"):
        ends = float(array.min(initial=0)), float(array.max(initial=0))
    if not np.isfinite(ends).all():
        return _extent(array[np.isfinite(array)], low, high)
    return min(low, ends[0]), max(high, ends[1])


def _softened(mask: Array) -> Array:
    """Within float16's range, so that planting it overflows nothing."""
    return np.asarray(np.clip(mask, -10 * _MASKED, 10 * _MASKED)) if is_float(mask.dtype) else mask


def _pair_by_name(values: dict[str, ir.Value], known: dict[str, ir.Value]) -> dict[str, str]:
    """Namesakes of the same kind, and the casts and Q/DQ pairs that a converter made of them."""

    def alike(value: ir.Value, twin: ir.Value | None) -> bool:
        if twin is None or twin.dtype is None or value.dtype is None:
            return False
        return value.dtype == twin.dtype or (value.dtype.is_floating_point() and twin.dtype.is_floating_point())

    pairs = {}
    for name, value in values.items():
        source: ir.Value | None = value
        while source is not None and name_of(source) not in known:
            node = source.producer()
            source = node.inputs[0] if node is not None and op(node) in COPIES else None
        if source is None:  # a converter gives an output's name to the Cast that it adds
            source = next((use.node.outputs[0] for use in value.uses() if op(use.node) == "Cast"), None)
        if source is not None and alike(value, known.get(name_of(source))):
            pairs[name] = name_of(source)
    return pairs
