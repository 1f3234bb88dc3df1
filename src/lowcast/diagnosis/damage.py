"""Find where a candidate model departs from its reference, tensor by tensor.

Both run in the emulator, and their tensors are paired by name. Three figures tell a cause from its consequences:

- A tensor's *total* error is what it has when the candidate runs freely.
- A node's *own* error is what it gives when every input is replaced by the reference's.
- Its *impact* is the error at the outputs when that result alone is planted in the reference.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.diagnosis.causes import Evidence, explain
from lowcast.evaluate.agreement import Agreement, decibels
from lowcast.evaluate.figures import Figures
from lowcast.evaluate.kinds.lineage import trace_outputs
from lowcast.evaluate.kinds.rubric import Rubric
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.graph import walk
from lowcast.graph.cut import ancestors
from lowcast.graph.ops import INTEGER_MATRIX, op
from lowcast.graph.opset import at_opset
from lowcast.graph.walk import name_of
from lowcast.passes.masks import MASK_THRESHOLD, find_masks
from lowcast.passes.tidy import tidy
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import REPLACING_OPSET, Observer, observable_results
from lowcast.support import progress
from lowcast.support.errors import RunError

_MOST_TRACED = 24  # tensors of each kind whose impact is measured
_COMPARABLE_DB = 6.0  # where errors add up, those this near to the largest are named with it
COPIES = ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear")
"""The ops with which a converter hands a tensor on in another type."""


@dataclass(frozen=True)
class TensorFigures(Figures):
    """A tensor's total error, with its node's own."""

    node: str
    op: str
    own_sqnr_db: float | None
    """With the reference's values as the node's inputs. None inside loops."""
    peak: float
    """The reference's largest magnitude."""


@dataclass(frozen=True)
class Origin:
    """A node whose own error reaches the outputs."""

    node: str
    op: str
    tensor: str
    """The reference's name for the result."""
    cause: str
    """One of overflow, underflow, clipping, cancellation, coarse rounding and different result."""
    detail: str
    impact_db: float | None
    """The SQNR of the outputs' worst part, with this error alone."""
    decisive: bool
    """Whether that alone breaks the tolerance. If not, it is one of many errors that add up."""
    _result: str = field(default="", repr=False, compare=False)
    """The candidate's name for the result."""

    def __str__(self) -> str:
        where = f"{self.op} '{self.node}'"
        if self.decisive:
            return f"The damage starts at {where}, by {self.cause}: {self.detail}."
        return f"No single node breaks the tolerance; small errors add up. The largest is at {where}: {self.detail}."


class Extent(NamedTuple):
    """The least and the greatest finite value of a tensor, widened to take in zero."""

    low: float = 0.0
    high: float = 0.0

    def including(self, array: Array) -> "Extent":
        with np.errstate(invalid="ignore"):
            low, high = float(array.min(initial=0)), float(array.max(initial=0))
        if not math.isfinite(low) or not math.isfinite(high):
            return self.including(array[np.isfinite(array)])
        return Extent(min(self.low, low), max(self.high, high))


class Damage:
    """Call `measure` first. The other methods then look at the worst of its samples."""

    def __init__(
        self, reference: ir.Model, candidate: ir.Model, emulator: Emulator, reference_emulator: Emulator | None = None
    ) -> None:
        """The reference computes literally, unless it is given an emulator of its own."""
        # Raised before names are paired, since ONNX's converter changes some.
        self.reference = at_opset(reference, REPLACING_OPSET)
        self.candidate = at_opset(candidate, REPLACING_OPSET)
        self._emulator = emulator.literal
        self._runnable_reference = (reference_emulator or emulator.literal).spelled_out(self.reference)
        self._runnable_candidate = emulator.spelled_out(self.candidate)

        self._values = observable_results(self.candidate)
        inputs = {name_of(value): value for value in self.reference.graph.inputs}
        self._reference_values = observable_results(self.reference) | inputs
        self.pairs = _pair_by_name(self._values, self._reference_values)
        """The reference's name for each of the candidate's tensors that has a twin."""
        self.masks = _mask_tensors(self.reference)
        """The reference's tensors through which a Softmax's mask passes."""
        self.extents: defaultdict[str, Extent] = defaultdict(Extent)
        """The range of each of the reference's paired tensors."""
        # Integer hardware cuts these off at zero as it rounds them, which is no error.
        readers = {name: walk.sole_reader(value) for name, value in self._reference_values.items()}
        self._before_relu = {name for name, node in readers.items() if node is not None and op(node) == "Relu"}

        self._total: defaultdict[str, Agreement] = defaultdict(Agreement)
        self._own: defaultdict[str, Agreement] = defaultdict(Agreement)
        self._sample: Tensors = {}
        self._truth: Tensors = {}
        self._own_results: Tensors = {}

    def measure(self, samples: Sequence[Tensors]) -> tuple[TensorFigures, ...]:
        """Figures for every paired tensor, pooled over the samples. The worst sample must come first."""
        inner = [name for name, value in self._reference_values.items() if value.producer() is not None]
        run_reference = Observer(self._runnable_reference, self._emulator, inner)
        run_candidate = None
        for sample in progress.track(samples[::-1], "Comparing tensors"):  # so that the worst is the one kept
            self._sample = sample
            self._truth = sample | run_reference(sample)
            wanted = {name: self._plantable(twin) for name, twin in self.pairs.items() if self._truth[twin].size}
            if run_candidate is None:
                run_candidate = Observer(self._runnable_candidate, self._emulator, self.pairs, replace=wanted)
            self._add_sample(run_candidate, wanted)
        return tuple(map(self._figures, self._total))

    @property
    def truth(self) -> Tensors:
        """The reference's values on the worst sample, by the candidate's names."""
        return self._sample | {name: self._truth[self.pairs[name]] for name in self._own_results}

    def origin(self, tolerance: Tolerance) -> Origin | None:
        """The first node whose own error breaks the tolerance; failing that, the one whose error does most."""
        small = []
        for origin in self._origins(tolerance):
            if origin.decisive:
                return origin
            small.append(origin)
        return min(small, key=_impact, default=None)

    def independent_origins(self, tolerance: Tolerance) -> list[Origin]:
        """Every node that breaks the tolerance by itself, the most harmful first; failing that, those that do most.

        A 16-bit node rounds the reference's values as it reads them, and so repeats the fault of the node before.
        Only the first such node is named.
        """
        by_tensor: dict[str, Origin] = {}
        for origin in self._origins(tolerance):
            if origin.decisive and self._is_in_16_bits(origin):
                return [origin] if not any(each.decisive for each in by_tensor.values()) else _decisive(by_tensor)
            by_tensor[origin.tensor] = min(by_tensor.get(origin.tensor, origin), origin, key=_impact)
        if decisive := _decisive(by_tensor):
            return decisive
        ranked = sorted(by_tensor.values(), key=_impact)
        if not ranked or self._is_in_16_bits(ranked[0]):
            return ranked[:1]
        return [each for each in ranked if _impact(each) <= _impact(ranked[0]) + _COMPARABLE_DB]

    def giver_of(self, origin: Origin) -> str:
        """The candidate's node that gives an origin's result. Where one layer became several nodes, it is the last."""
        return name_of(self._producer(origin._result))

    def _add_sample(self, run_candidate: Observer, wanted: Tensors) -> None:
        free = run_candidate(self._sample)
        try:
            forced = run_candidate(self._sample, wanted)
        except RunError:
            # A twin of another size is either a mere namesake, or a changed shape that the outputs show too.
            fitting = {name: array for name, array in wanted.items() if array.size == free[name].size}
            forced = run_candidate(self._sample, fitting)
        self._own_results = {name: forced[name] for name in wanted}
        for name, want in wanted.items():
            self._total[name] += self._agreement(name, want, free[name])
            if name in run_candidate.replaceable:
                self._own[name] += self._agreement(name, want, forced[name])
        for twin in {self.pairs[name] for name in wanted}:
            extent = self.extents[twin].including(self._truth[twin])
            self.extents[twin] = Extent(0.0, extent.high) if twin in self._before_relu else extent

    def _plantable(self, twin: str) -> Array:
        """The reference's value. A mask is brought within float16's range, so that planting it overflows nothing."""
        array = self._truth[twin]
        if twin in self.masks and is_float(array.dtype):
            return np.asarray(np.clip(array, -10 * MASK_THRESHOLD, 10 * MASK_THRESHOLD))
        return array

    def _origins(self, tolerance: Tolerance) -> Iterator[Origin]:
        """Measure the impact of the likeliest nodes one by one, in graph order, and yield each that has any."""
        errors = {
            name: self._agreement(name, self._truth[self.pairs[name]], got) for name, got in self._own_results.items()
        }
        likely = self._likely_origins(errors)
        if any(self._total[name].broken for name in map(name_of, self.candidate.graph.outputs) if name in self._total):
            likely.sort(key=lambda name: not errors[name].broken)  # only these can make a NaN by themselves
        planted = Observer(self._runnable_reference, self._emulator, replace={self.pairs[name] for name in likely})
        outputs = {name: self._truth[name] for name in map(name_of, self.reference.graph.outputs)}
        rubric = Rubric([outputs], lineage=trace_outputs(self.reference, self._emulator, [self._sample]))
        for name in progress.track(likely, "Tracing errors to the outputs"):
            if self.pairs[name] not in planted.replaceable:  # in a loop, only a NaN or an infinity can be trusted
                if errors[name].broken:
                    yield self._describe(name, None, decisive=True)
                continue
            score = None if errors[name].wrong_shapes else self._score_planted(planted, name, rubric)
            if score is None:
                yield self._describe(name, -math.inf, decisive=True)
            elif score.relative_noise:
                yield self._describe(name, decibels(score.relative_noise), decisive=not tolerance.met_by(score))

    def _score_planted(self, planted: Observer, name: str, rubric: Rubric) -> Score | None:
        """Score the reference with one of the candidate's own results planted in it. None if it then does not run."""
        expected = {name: self._truth[name] for name in map(name_of, self.reference.graph.outputs)}
        try:
            got = planted(self._sample, {self.pairs[name]: self._own_results[name]})
        except RunError:
            return None
        return Score.of({0: rubric.compare(0, expected, got)})

    def _likely_origins(self, errors: dict[str, Agreement]) -> list[str]:
        """In graph order: the first results that break, the noisiest, and those just before the total error leaps."""
        noisy = [name for name, error in errors.items() if error.relative_noise]
        broken = [name for name in noisy if errors[name].broken]
        finite = [name for name in noisy if not errors[name].broken]
        finite.sort(key=lambda name: -errors[name].relative_noise)
        chosen = {*broken[:_MOST_TRACED], *finite[:_MOST_TRACED]}
        for name in sorted(self._total, key=self._leap, reverse=True)[: _MOST_TRACED // 4]:
            chosen |= {name, *map(name_of, walk.inputs_of(self._producer(name)))}
        return [name for name in noisy if name in chosen]

    def _leap(self, name: str) -> float:
        """How many times noisier a node's result is than its inputs."""
        inputs = (self._total.get(name_of(value)) for value in walk.inputs_of(self._producer(name)))
        before = max((each.relative_noise for each in inputs if each is not None), default=0.0)
        return self._total[name].relative_noise / before if 0 < before < math.inf else 0.0

    def _describe(self, name: str, impact_db: float | None, *, decisive: bool) -> Origin:
        twin = self.pairs[name]
        original = self._reference_values[twin].producer() if twin == name else None
        inputs = {
            name_of(value): array
            for value in (walk.inputs_of(original) if original else ())
            if (array := self._truth.get(name_of(value), walk.array_of(value))) is not None
        }
        nodes = ancestors([self._values[name]], {self._values[paired] for paired in self.pairs})
        cause, detail = explain(Evidence.at(nodes, self._truth[twin], self._own_results[name], inputs))
        # A quantiser may turn one layer into several nodes, of which the last only scales the result.
        node = next((each for each in nodes if op(each) in INTEGER_MATRIX), nodes[0])
        if node is not nodes[0] and original is not None:
            detail += f" (it stands for the reference's {original.op_type} '{original.name}')"
        return Origin(name_of(node), node.op_type, twin, cause, detail, impact_db, decisive, name)

    def _is_in_16_bits(self, origin: Origin) -> bool:
        node = self._producer(origin._result)
        halves = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
        return any(value.dtype in halves for value in (*walk.inputs_of(node), *node.outputs))

    def _producer(self, name: str) -> ir.Node:
        node = self._values[name].producer()
        assert node is not None
        return node

    def _agreement(self, name: str, want: Array, got: Array) -> Agreement:
        if self.pairs[name] in self.masks and is_float(want.dtype):
            want, got = (np.clip(each, -MASK_THRESHOLD, MASK_THRESHOLD) for each in (want, got))
        if self.pairs[name] in self._before_relu and is_float(want.dtype):
            want, got = np.maximum(want, 0), np.maximum(got, 0)
        return Agreement.between(want, got)

    def _figures(self, name: str) -> TensorFigures:
        node = self._producer(name)
        return TensorFigures(
            **vars(Figures.of(name, self._total[name])),
            node=name_of(node),
            op=node.op_type,
            own_sqnr_db=self._own[name].sqnr_db if name in self._own else None,
            peak=max(map(abs, self.extents[self.pairs[name]])),
        )


def _impact(origin: Origin) -> float:
    return -math.inf if origin.impact_db is None else origin.impact_db


def _decisive(origins: dict[str, Origin]) -> list[Origin]:
    return sorted((origin for origin in origins.values() if origin.decisive), key=_impact)


def _mask_tensors(model: ir.Model) -> set[str]:
    tidied = model.clone()
    tidy(tidied)
    paths = find_masks(walk.Flow(tidied.graph), MASK_THRESHOLD).values()
    return {name_of(value) for path in paths for node in path for value in node.outputs}


def _pair_by_name(values: dict[str, ir.Value], known: dict[str, ir.Value]) -> dict[str, str]:
    """Pair each value with its namesake among the known ones, or with the one of which it is a converter's copy."""
    pairs = {}
    for name, value in values.items():
        source: ir.Value | None = value
        while source is not None and name_of(source) not in known:
            node = source.producer()
            source = node.inputs[0] if node is not None and op(node) in COPIES else None
        if source is None:  # a converter gives an output's name to the Cast that it adds
            source = next((use.node.outputs[0] for use in value.uses() if op(use.node) == "Cast"), None)
        if source is not None and name_of(source) in known and _are_comparable(value, known[name_of(source)]):
            pairs[name] = name_of(source)
    return pairs


def _are_comparable(value: ir.Value, twin: ir.Value) -> bool:
    if value.dtype is None or twin.dtype is None:
        return False
    return value.dtype == twin.dtype or (value.dtype.is_floating_point() and twin.dtype.is_floating_point())
