"""Read from the graph where each output's elements come from.

The nodes between a model's last arithmetic and its outputs mostly move data: they join, reshape and pick. Following
them backwards shows which elements are ids, which Concat operand each belongs to, and which outputs follow a TopK or a
NonMaxSuppression. Shapes may be open, so the reference runs once more with those tensors observed, and labels are
carried through the same moves in NumPy. A model whose outputs come straight from arithmetic needs no such run.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.kinds.discrete import is_discrete, level_of_scores
from lowcast.evaluate.kinds.parts import Level, Part
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.ops import INTEGER_MATRIX, SHAPE_ONLY, is_heavy, op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.observer import Observer

_IN_ORDER = frozenset(
    {
        "Cast",
        "DequantizeLinear",
        "Flatten",
        "Identity",
        "Not",
        "QuantizeLinear",
        "Reshape",
        "Squeeze",
        "Unsqueeze",
    }
)
"""Each element of the result comes from the first input's element at the same place in memory."""
_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_WITH_A_CONSTANT = frozenset({"Add", "Div", "Mul", "Sub"})
_ARG_EXTREMES = frozenset({"ArgMax", "ArgMin"})
_KEEP_THE_ORDER = frozenset({"LogSoftmax", "Softmax"})
_SELECTORS = frozenset({"NonMaxSuppression", "TopK"})
_SIZED_BY_CONTENTS = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
_MOST_SEGMENTS = 8  # a Concat of more stacks steps or heads of one kind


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
    """What one TopK or NonMaxSuppression gave on one sample."""

    shape: tuple[int, ...] | None = None
    """The sizes of the axes before the selected one, and then how many it selected. None within a subgraph."""
    ranks: Array | None = None
    """The scores of a sorted TopK, with the selected axis last."""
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


@dataclass(frozen=True)
class Lineage:
    """The default knows nothing, as for stored arrays."""

    discrete: frozenset[str] = frozenset()
    """The outputs that are ids or flags although their type is a narrow integer."""
    quantities: frozenset[str] = frozenset()
    """The outputs that are sums although their type is a wide integer."""
    decided: frozenset[str] = frozenset()
    """The outputs whose discrete values depend on floats."""
    selectors: Mapping[str, str] = field(default_factory=dict)
    """For each output that follows a selection, the name of the node that selects."""
    samples: Iterable[Traced] = ()
    """Empty if there is nothing to trace. It can be read once."""


def trace_outputs(model: ir.Model, backend: Backend, samples: Iterable[Tensors]) -> Lineage:
    """Find the lineage of a model's outputs. The samples are run only as the result's `samples` are read."""
    flow = walk.Flow(model.graph)
    tail = _Tail(model.graph)
    outputs = [value for value in model.graph.outputs if isinstance(value.type, ir.TensorType)]
    origins = {value: tail.origins(value) for value in outputs}
    integers = [value for value in outputs if value.dtype is not None and value.dtype.is_integer()]
    ids = {value: list(filter(_holds_ids, origins[value])) for value in outputs}
    selectors = {value: node for value in outputs if (node := _selector_of(flow, value)) is not None}
    traced = [value for value in outputs if tail.is_telling(value)]
    return Lineage(
        discrete=frozenset(name_of(value) for value in integers if all(map(_holds_ids, origins[value]))),
        quantities=frozenset(name_of(value) for value in integers if any(map(_is_integer_sum, origins[value]))),
        decided=frozenset(name_of(value) for value in outputs if _depends_on_floats(flow, ids[value])),
        selectors={name_of(value): name_of(node) for value, node in selectors.items()},
        samples=_trace(model, backend, samples, tail, traced, set(selectors.values())),
    )


class _Tail:
    """The nodes that only carry values on to a graph's outputs."""

    def __init__(self, graph: ir.Graph) -> None:
        self._fixed = fixed_values(graph, given_shapes=False)

    def sources(self, value: ir.Value) -> list[ir.Value]:
        """The values whose elements its node hands on. Empty if the node makes new ones."""
        node = value.producer()
        if node is None or value in self._fixed:
            return []
        inputs = walk.inputs_of(node)
        varying = [each for each in inputs if each not in self._fixed]
        if op(node) == "Cast" and _is_float(inputs[0]) and not _is_float(value):
            return []
        if op(node) == "Concat":
            return inputs
        if op(node) == "Gather" and inputs[0] in self._fixed:  # a table that renames labels
            return [] if _is_float(value) else inputs[1:]
        if op(node) in _IN_ORDER or op(node) in ("Gather", "Transpose"):
            return inputs[:1]
        return varying if op(node) in _WITH_A_CONSTANT and len(varying) == 1 else []

    def values(self, output: ir.Value) -> list[ir.Value]:
        """The output, and all that is carried into it."""
        found = {output: None}
        pending = [output]
        while pending:
            fresh = [value for value in self.sources(pending.pop()) if value not in found]
            found |= dict.fromkeys(fresh)
            pending += fresh
        return list(found)

    def origins(self, output: ir.Value) -> list[ir.Value]:
        return [value for value in self.values(output) if not self.sources(value)]

    def is_telling(self, output: ir.Value) -> bool:
        """Whether a run would show segments, ids among floats, or the scores behind a decision."""
        if _is_float(output) and any(_made_by(value, {"Concat"}) for value in self.values(output)):
            return True
        origins = self.origins(output)
        has_ids = _is_float(output) and any(map(_holds_ids, origins))
        return has_ids or any(_made_by(value, _ARG_EXTREMES | _COMPARISONS) for value in origins)


def _depends_on_floats(flow: walk.Flow, values: list[ir.Value]) -> bool:
    """Whether real numbers decide the values: a float input's contents, or a matrix op. Shapes alone do not count."""

    def reads_contents(node: ir.Node) -> bool:
        if op(node) not in SHAPE_ONLY:
            return True
        return any(op(each) in _SIZED_BY_CONTENTS for each in flow.upstream(walk.inputs_of(node), lambda _: True))

    float_inputs = set(filter(_is_float, flow.graph.inputs))
    nodes = filter(reads_contents, flow.upstream(values, reads_contents))
    return any(is_heavy(node) or not float_inputs.isdisjoint(node.inputs) for node in nodes)


def _selector_of(flow: walk.Flow, output: ir.Value) -> ir.Node | None:
    """The last selection that reaches the output with no matrix op between. Routing to experts has one."""
    behind = flow.upstream([output], lambda node: not is_heavy(node) and op(node) not in _SELECTORS)
    return max((node for node in behind if op(node) in _SELECTORS), key=flow.nodes.index, default=None)


def _trace(
    model: ir.Model,
    backend: Backend,
    samples: Iterable[Tensors],
    tail: _Tail,
    outputs: list[ir.Value],
    selectors: set[ir.Node],
) -> Iterator[Traced]:
    if not outputs and not selectors:
        return
    nodes = {value.producer() for output in outputs for value in tail.values(output)} | selectors
    read = {value for output in outputs for value in tail.values(output)}
    for node in nodes:
        if node is not None and op(node) == "Gather":
            read.add(walk.inputs_of(node)[1])
        elif node is not None and op(node) in _ARG_EXTREMES | _COMPARISONS | _SELECTORS:
            read.update(walk.inputs_of(node), walk.outputs_of(node), [_scores_of(node)])
    constants = {name_of(value): array for value in read if (array := walk.array_of(value)) is not None}
    computed = sorted(name_of(value) for value in read if value.producer() is not None)
    observer = Observer(model, backend, computed)
    for sample in samples:
        run = _Run(tail, constants | sample | observer(sample))
        selected = {name_of(node): run.selected(node) for node in selectors if node.graph is model.graph}
        yield Traced({name_of(value): run.clues(value) for value in outputs}, selected)


@dataclass(frozen=True)
class _Run:
    """The tensors of the tail on one sample."""

    tail: _Tail
    tensors: Tensors

    def clues(self, output: ir.Value) -> Clues:
        origins = self.tail.origins(output)
        ids = gaps = level = None
        if _is_float(output) and any(map(_holds_ids, origins)):
            ids = self._carried(output, lambda value: None if self.tail.sources(value) else _holds_ids(value)) == 1
        if deciders := [_producer(value) for value in origins if _made_by(value, _ARG_EXTREMES | _COMPARISONS)]:
            gaps = self._carried(output, self._gaps)
            level = max(map(self._level, deciders), key=lambda each: each.lump)
        segments = self._segments(output) if _is_float(output) else {}
        return Clues(self._array(output).shape, segments, ids, gaps, self._scores(output, origins), level)

    def selected(self, node: ir.Node) -> Selected:
        result = self._array(walk.outputs_of(node)[0])
        if op(node) != "TopK":
            return Selected(result.shape[:1])
        axis = (node.attributes.get_int("axis", -1) or 0) % result.ndim
        if not node.attributes.get_int("sorted", 1) or not node.outputs[0].name:
            return Selected(result.shape[: axis + 1])
        return Selected(result.shape[: axis + 1], np.moveaxis(result, axis, -1).astype(np.float32), self._level(node))

    def _level(self, node: ir.Node) -> Level:
        operands = walk.inputs_of(node) if op(node) in _COMPARISONS else [_scores_of(node)]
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
        if op(node) == "Transpose":
            return labels[0].transpose(node.attributes.get_ints("perm"))
        if op(node) == "Gather" and sources[0] is node.inputs[0]:
            return labels[0].take(self._array(walk.inputs_of(node)[1]), node.attributes.get_int("axis", 0))
        if labels[0].size != np.prod(shape):
            return np.broadcast_to(np.float32(np.nan), shape)
        return labels[0].reshape(shape)

    def _segments(self, output: ir.Value) -> dict[str, Part]:
        """Where the operands of the last Concat lie in the output, if that is along one axis."""
        joined = next((value for value in self.tail.values(output) if _made_by(value, {"Concat"})), None)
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
            is_nested = _made_by(value, {"Concat"}) and self._axis_of(value) == self._axis_of(joined)
            operands += (is_nested and self._operands(value)) or [value]
        return list(dict.fromkeys(operands))

    def _axis_of(self, joined: ir.Value) -> int:
        return (_producer(joined).attributes.get_int("axis") or 0) % self._array(joined).ndim

    def _gaps(self, value: ir.Value) -> Array | None:
        if _made_by(value, _COMPARISONS):
            first, second = (self._array(each) for each in walk.inputs_of(_producer(value)))
            with np.errstate(invalid="ignore"):
                return np.asarray(np.abs(first.astype(np.float32) - second.astype(np.float32)))
        if _made_by(value, _ARG_EXTREMES) and (scores := self._class_scores(value)).shape[-1] > 1:
            second, first = np.moveaxis(np.partition(scores, -2)[..., -2:], -1, 0)
            with np.errstate(invalid="ignore"):
                return np.asarray(first - second).reshape(self._array(value).shape)
        return None

    def _scores(self, output: ir.Value, origins: list[ir.Value]) -> Array | None:
        labels = self._array(output)
        if len(origins) != 1 or not _made_by(origins[0], _ARG_EXTREMES) or not labels.size:
            return None
        if not np.array_equal(labels.reshape(-1), self._array(origins[0]).reshape(-1)):
            return None
        return self._class_scores(origins[0]).reshape(*labels.shape, -1)

    def _class_scores(self, labels: ir.Value) -> Array:
        """The scores behind an ArgMax or an ArgMin, with the classes last and the winner largest."""
        node = _producer(labels)
        scores = self._array(_scores_of(node)).astype(np.float32)
        scores = np.moveaxis(scores, node.attributes.get_int("axis", 0) or 0, -1)
        return scores if op(node) == "ArgMax" else -scores

    def _array(self, value: ir.Value) -> Array:
        return self.tensors[name_of(value)]


def _scores_of(node: ir.Node) -> ir.Value:
    """What a node ranks. For an ArgMax of probabilities it is the logits, whose noise is alike for all classes."""
    scores = walk.inputs_of(node)[0]
    if op(node) in _ARG_EXTREMES and _made_by(scores, _KEEP_THE_ORDER):
        softmax, rank = _producer(scores), len(scores.shape or ())
        axes = softmax.attributes.get_int("axis", -1) or 0, node.attributes.get_int("axis", 0) or 0
        if axes[0] == axes[1] or (rank and axes[0] % rank == axes[1] % rank):
            return walk.inputs_of(softmax)[0]
    return scores


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _made_by(value: ir.Value, op_types: Iterable[str]) -> bool:
    node = value.producer()
    return node is not None and op(node) in op_types


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _is_integer_sum(value: ir.Value) -> bool:
    return _made_by(value, INTEGER_MATRIX)


def _holds_ids(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and value.dtype is not None and is_discrete(value.dtype.numpy()) and not _is_integer_sum(value)
