"""Run the reference with its tail observed, to learn where each element of an output comes from.

Shapes may be open, so this takes a run of every sample. Labels are put on the tensors that enter the tail, and carried
through the same moves in NumPy. A model whose outputs come straight from arithmetic needs no such run.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.kinds.discrete import level_of_scores
from lowcast.evaluate.kinds.parts import Level, Part
from lowcast.evaluate.kinds.tail import (
    ARG_EXTREMES,
    COMPARISONS,
    LOGIC,
    THRESHOLDS,
    Tail,
    condition_of,
    holds_floats,
    holds_ids,
    is_decision,
    made_by,
    producer,
)
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.observer import Observer

_KEEP_THE_ORDER = frozenset({"LogSoftmax", "Softmax"})
_MOST_SEGMENTS = 8  # a Concat of more stacks steps or heads of one kind
_LONGEST_TAIL = 200  # tensors; a longer one is an unrolled loop


@dataclass(frozen=True)
class Clues:
    """What the graph shows of one output on one sample. Each array but `scores` has the output's shape."""

    shape: tuple[int, ...] | None = None
    segments: Mapping[str, Part] = field(default_factory=dict)
    """By the name of the Concat's operand."""
    ids: Array | None = None
    """Marks the elements of a float output that are ids or flags."""
    gaps: Array | None = None
    """How far each decision's scores are from deciding otherwise."""
    scores: Array | None = None
    """Where the output is an ArgMax's labels, the scores of all classes, on a last axis."""
    level: Level | None = None
    """Of the scores behind the decisions."""


@dataclass(frozen=True)
class Selected:
    """What one TopK, NonMaxSuppression, NonZero or Compress gave on one sample."""

    shape: tuple[int, ...] | None = None
    """The sizes of the axes before the selected one, and then how many it selected. None within a subgraph."""
    ranks: Array | None = None
    """The scores of a sorted TopK, with the selected axis last."""
    margins: Array | None = None
    """How far each row's score is from dropping out, where that is known."""
    level: Level | None = None
    """Of the scores that it selects from."""


@dataclass(frozen=True)
class Traced:
    outputs: Mapping[str, Clues] = field(default_factory=dict)
    selectors: Mapping[str, Selected] = field(default_factory=dict)

    def clues_to(self, name: str, output: Array) -> Clues:
        """There are none to an output of another shape than was traced, as a partly lowered reference may give."""
        clues = self.outputs.get(name, Clues())
        return clues if clues.shape == output.shape else Clues()


def trace_samples(
    model: ir.Model,
    backend: Backend,
    samples: Iterable[Tensors],
    tail: Tail,
    selectors: Collection[ir.Node],
    settled: Collection[ir.Value],
) -> Iterator[Traced]:
    """Yield what each sample shows, or nothing if no run would show anything.

    `settled` holds the origins that no real number goes into, so that no noise can change them.
    """
    outputs = [value for value in model.graph.outputs if _is_telling(tail, value)]
    selectors = [node for node in selectors if node.graph is model.graph]
    read = {value for output in outputs for value in _needed(tail, output)}
    read |= {value for node in selectors for value in (_scores_of(node), *walk.outputs_of(node))}
    for node in selectors:
        if op(node) in THRESHOLDS and _is_telling(tail, condition_of(node)):
            read.update(_needed(tail, condition_of(node)))
    if not read:
        return
    constants = {name_of(value): array for value in read if (array := walk.array_of(value)) is not None}
    observer = Observer(model, backend, sorted(name_of(value) for value in read if value.producer() is not None))
    for sample in samples:
        run = _Run(tail, settled, constants | sample | observer(sample))
        clues = {name_of(value): run.clues(value) for value in outputs}
        yield Traced(clues, {name_of(node): run.selected(node) for node in selectors})


def _is_telling(tail: Tail, output: ir.Value) -> bool:
    """Whether a run would show segments, ids among floats, or the scores behind a decision."""
    values, origins = tail.values(output), tail.origins(output)
    if len(values) > _LONGEST_TAIL or not all(isinstance(each.type, ir.TensorType) for each in _needed(tail, output)):
        return False
    if any(is_decision(value) for value in origins):
        return True
    return holds_floats(output) and (any(map(holds_ids, origins)) or any(made_by(each, {"Concat"}) for each in values))


def _needed(tail: Tail, output: ir.Value) -> list[ir.Value]:
    """The tensors that tracing an output reads."""
    needed = tail.values(output)
    for value in tail.values(output):
        if made_by(value, {"Gather"}):
            needed.append(walk.inputs_of(producer(value))[1])
        elif is_decision(value):
            needed += [*walk.inputs_of(producer(value)), _scores_of(producer(value))]
    return needed


@dataclass(frozen=True)
class _Run:
    """The tensors of the tail on one sample."""

    tail: Tail
    settled: Collection[ir.Value]
    tensors: Tensors

    def clues(self, output: ir.Value) -> Clues:
        origins = self.tail.origins(output)
        ids = gaps = None
        if holds_floats(output) and any(map(holds_ids, origins)):
            ids = self._carried(output, lambda value: None if self.tail.sources(value) else holds_ids(value)) == 1
        if (level := self._level_behind(output)) is not None:
            gaps = self._carried(output, self._gaps)
        segments = self._segments(output) if holds_floats(output) else {}
        return Clues(self._array(output).shape, segments, ids, gaps, self._scores(output, origins), level)

    def selected(self, node: ir.Node) -> Selected:
        result = self._array(walk.outputs_of(node)[0])
        if op(node) in THRESHOLDS:
            return self._kept(node, result)
        if op(node) != "TopK":
            return Selected(result.shape[:1])
        axis = (node.attributes.get_int("axis", -1) or 0) % result.ndim
        if not node.attributes.get_int("sorted", 1) or not node.outputs[0].name:
            return Selected(result.shape[: axis + 1])
        ranks = np.moveaxis(result, axis, -1).astype(np.float32)
        # In a full sort no row can drop out, so none has a rival.
        scores, count = np.moveaxis(self._array(_scores_of(node)), axis, -1).astype(np.float32), ranks.shape[-1]
        margins = np.full(ranks.shape, np.inf, np.float32)
        if count < scores.shape[-1]:
            place = -count - 1 if node.attributes.get_int("largest", 1) else count
            with np.errstate(invalid="ignore"):
                margins = np.abs(ranks - np.partition(scores, place)[..., [place]])
        return Selected(result.shape[: axis + 1], ranks, margins, self._level(node))

    def _kept(self, threshold: ir.Node, result: Array) -> Selected:
        axis = 1 if op(threshold) == "NonZero" else threshold.attributes.get_int("axis", 0) or 0
        shape, condition = (result.shape[axis],), condition_of(threshold)
        if not _is_telling(self.tail, condition) or (level := self._level_behind(condition)) is None:
            return Selected(shape)
        margins = self._carried(condition, self._gaps)[self._array(condition) != 0]
        return Selected(shape) if np.isnan(margins).any() else Selected(shape, margins=margins, level=level)

    def _level_behind(self, decisions: ir.Value) -> Level | None:
        """The level of the scores behind a tensor's decisions, or None if the tail does not show them."""
        deciders = [producer(value) for value in self.tail.origins(decisions) if is_decision(value)]
        return max(map(self._level, deciders), key=lambda each: each.lump, default=None)

    def _level(self, node: ir.Node) -> Level:
        operands = walk.inputs_of(node) if op(node) in COMPARISONS else [_scores_of(node)]
        return max((level_of_scores(self._array(value)) for value in operands), key=lambda each: each.lump)

    def _carried(self, value: ir.Value, label: Callable[[ir.Value], Array | float | None]) -> Array:
        """Give each of the value's elements the label of the one that it came from, or NaN if that has none."""
        shape = self._array(value).shape
        found, node, sources = label(value), value.producer(), self.tail.sources(value)
        if found is not None or node is None or not sources:
            return np.broadcast_to(np.asarray(np.nan if found is None else found, np.float32), shape)
        labels = [self._carried(source, label) for source in sources]
        if op(node) == "Concat":
            return np.concatenate(labels, node.attributes.get_int("axis"))
        if op(node) in LOGIC:  # a near tie in either operand may change the result
            return np.asarray(np.minimum(*labels))
        if op(node) == "Transpose":
            return labels[0].transpose(node.attributes.get_ints("perm"))
        if op(node) == "Gather" and sources[0] is node.inputs[0]:
            return labels[0].take(self._array(walk.inputs_of(node)[1]), node.attributes.get_int("axis", 0))
        if labels[0].size != np.prod(shape):
            return np.broadcast_to(np.float32(np.nan), shape)
        return labels[0].reshape(shape)

    def _segments(self, output: ir.Value) -> dict[str, Part]:
        """Where the operands of the last Concat lie in the output, if that is along one axis."""
        joined = next((value for value in self.tail.values(output) if made_by(value, {"Concat"})), None)
        operands = [] if joined is None else self._operands(joined)
        if not 1 < len(operands) <= _MOST_SEGMENTS or not self._array(output).size:
            return {}
        labels = self._carried(output, lambda value: operands.index(value) if value in operands else None)
        varying = [axis for axis in range(labels.ndim) if np.ptp(labels, axis).any()]
        if len(varying) != 1:
            return {}
        (axis,) = varying
        line = np.moveaxis(labels, axis, 0).reshape(labels.shape[axis], -1)[:, 0]
        parts = {name_of(value): Part(axis, np.flatnonzero(line == at)) for at, value in enumerate(operands)}
        return {name: part for name, part in parts.items() if part.indices.size}

    def _operands(self, joined: ir.Value) -> list[ir.Value]:
        """The operands of a Concat, and in their turn those of any among them that joins along the same axis."""
        operands = []
        for value in self.tail.sources(joined):
            is_nested = made_by(value, {"Concat"}) and self._axis_of(value) == self._axis_of(joined)
            operands += (is_nested and self._operands(value)) or [value]
        return list(dict.fromkeys(operands))

    def _axis_of(self, joined: ir.Value) -> int:
        return (producer(joined).attributes.get_int("axis") or 0) % self._array(joined).ndim

    def _gaps(self, value: ir.Value) -> Array | float | None:
        if value in self.settled:
            return np.inf
        if made_by(value, COMPARISONS) and is_decision(value):
            first, second = (self._array(each) for each in walk.inputs_of(producer(value)))
            with np.errstate(invalid="ignore"):
                return np.asarray(np.abs(first.astype(np.float32) - second.astype(np.float32)))
        if made_by(value, ARG_EXTREMES) and (scores := self._class_scores(value)).shape[-1] > 1:
            second, first = np.moveaxis(np.partition(scores, -2)[..., -2:], -1, 0)
            with np.errstate(invalid="ignore"):
                return np.asarray(first - second).reshape(self._array(value).shape)
        return None

    def _scores(self, output: ir.Value, origins: list[ir.Value]) -> Array | None:
        labels = self._array(output)
        if len(origins) != 1 or not made_by(origins[0], ARG_EXTREMES) or not labels.size:
            return None
        if not np.array_equal(labels.reshape(-1), self._array(origins[0]).reshape(-1)):
            return None
        return self._class_scores(origins[0]).reshape(*labels.shape, -1)

    def _class_scores(self, labels: ir.Value) -> Array:
        """The scores behind an ArgMax or an ArgMin, with the classes last and the winner largest."""
        node = producer(labels)
        scores = self._array(_scores_of(node)).astype(np.float32)
        scores = np.moveaxis(scores, node.attributes.get_int("axis", 0) or 0, -1)
        return scores if op(node) == "ArgMax" else -scores

    def _array(self, value: ir.Value) -> Array:
        return self.tensors[name_of(value)]


def _scores_of(node: ir.Node) -> ir.Value:
    """What a node ranks. For an ArgMax of probabilities it is the logits, whose noise is alike for all classes."""
    scores = walk.inputs_of(node)[0]
    if op(node) in ARG_EXTREMES and made_by(scores, _KEEP_THE_ORDER):
        softmax, rank = producer(scores), len(scores.shape or ())
        axes = softmax.attributes.get_int("axis", -1) or 0, node.attributes.get_int("axis", 0) or 0
        if axes[0] == axes[1] or (rank and axes[0] % rank == axes[1] % rank):
            return walk.inputs_of(softmax)[0]
    return scores
