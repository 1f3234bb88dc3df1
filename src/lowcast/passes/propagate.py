"""Constant propagation: what is known of each tensor without a run, given only the shapes of the model's inputs.

Nodes are visited once, in order. ONNX's shape inference gives each node's shapes, and its reference implementation
the contents of small tensors. Each feeds the other, so a size that is computed is as good as one that is written.
Annotations on inner tensors are ignored, since they are often stale. The model is not changed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.ops import RANDOM, SHAPE_ONLY, op
from lowcast.graph.skeleton import is_standard
from lowcast.graph.walk import name_of

Sizes = tuple[int | None, ...]
"""A shape, with None for each size that is not known."""

_MOST_ELEMENTS = 4096  # conditions come from shapes and flags, so larger tensors are not worth computing
_OPEN = -(2**62) - 12345
"""Stands for an open size in the result of a Shape, so that the fixed sizes beside it can still be picked out."""
_REARRANGING = frozenset({"Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"})


@dataclass(frozen=True)
class Fact:
    """What holds for a tensor on every run."""

    shape: Sizes | None = None
    partial: Array | None = None
    """Its elements, of which some may stand for open sizes."""

    @classmethod
    def of(cls, array: Array) -> "Fact":
        return cls(array.shape, array if array.size <= _MOST_ELEMENTS else None)

    @property
    def contents(self) -> Array | None:
        """Its elements, if all of them are known."""
        if self.partial is None or (self.partial.dtype == np.int64 and (self.partial == _OPEN).any()):
            return None
        return self.partial


def propagate(model: ir.Model, assumed: Mapping[str, Array] | None = None) -> dict[ir.Value, Fact]:
    """Return a fact for each tensor that a run can reach. Those named in `assumed` are taken to have those contents."""
    propagation = _Propagation(model, assumed or {})
    for value in model.graph.inputs:
        propagation.record(value, Fact(_sizes_of(value.shape)))
    propagation.visit(model.graph)
    return propagation.facts


def branch_for(condition: Array) -> str:
    """The attribute that holds the branch which an If takes on this condition."""
    return "then_branch" if condition.all() else "else_branch"


class _Propagation:
    def __init__(self, model: ir.Model, assumed: Mapping[str, Array]) -> None:
        self.facts: dict[ir.Value, Fact] = {}
        self._model = model
        self._assumed = assumed

    def record(self, value: ir.Value, fact: Fact) -> None:
        assumed = self._assumed.get(name_of(value))
        self.facts[value] = fact if assumed is None else Fact.of(assumed)

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            self.record(value, _fact_of_constant(value))
        for node in graph:
            for value, fact in zip(node.outputs, self._results(node), strict=True):
                self.record(value, fact)

    def _results(self, node: ir.Node) -> list[Fact]:
        if op(node) == "If":
            return self._results_of_if(node)
        bodies = walk.subgraphs(node)
        for body in bodies:
            for value in body.inputs:  # even their shapes may change from one iteration to the next
                self.record(value, Fact())
            self.visit(body)
        if bodies or not is_standard(node):
            return [Fact() for _ in node.outputs]
        if op(node) in SHAPE_ONLY:
            return [_measured(node, self.facts[walk.inputs_of(node)[0]].shape)]
        shapes = self._inferred_shapes(node)
        is_large = any(math.prod(size or 1 for size in shape or ()) > _MOST_ELEMENTS for shape in shapes)
        if not is_large and self._can_compute(node) and (arrays := self._computed(node)) is not None:
            return [Fact.of(array) for array in arrays]
        return [Fact(shape) for shape in shapes]

    def _results_of_if(self, node: ir.Node) -> list[Fact]:
        condition = self.facts[walk.inputs_of(node)[0]].contents
        if condition is not None:
            branch = node.attributes[branch_for(condition)].as_graph()
            self.visit(branch)
            return [self.facts[value] for value in branch.outputs]
        one, other = walk.subgraphs(node)
        self.visit(one)
        self.visit(other)
        pairs = zip(one.outputs, other.outputs, strict=True)
        return [_in_common(self.facts[first], self.facts[second]) for first, second in pairs]

    def _inferred_shapes(self, node: ir.Node) -> list[Sizes | None]:
        if op(node) in ("Reshape", "ConstantOfShape"):
            target = self.facts[walk.inputs_of(node)[-1]]
            if target.partial is not None and target.contents is None:
                return [tuple(size if size > 0 else None for size in target.partial.tolist())]
        graph = onnx.GraphProto(name="node", node=[ir.serde.serialize_node(node)])
        for value in dict.fromkeys(walk.inputs_of(node)):
            fact = self.facts[value]
            if fact.contents is not None:
                graph.initializer.append(onnx.numpy_helper.from_array(fact.contents, value.name))
            elif isinstance(value.type, ir.TensorType):
                graph.input.append(onnx.helper.make_tensor_value_info(name_of(value), value.type.dtype, fact.shape))
        opsets = [onnx.helper.make_opsetid(*each) for each in self._model.opset_imports.items()]
        inferred = onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph, opset_imports=opsets))
        shapes = {info.name: ir.serde.deserialize_type_proto_for_shape(info.type) for info in inferred.graph.value_info}
        return [
            _sizes_of(shapes.get(value.name)) if isinstance(value.type, ir.TensorType) else None
            for value in node.outputs
        ]

    def _can_compute(self, node: ir.Node) -> bool:
        if op(node) in RANDOM or op(node) == "Dropout":
            return False
        if not all(isinstance(value.type, ir.TensorType) for value in node.outputs):
            return False
        operands = [self.facts[value] for value in walk.inputs_of(node)]
        only_rearranges = op(node) in _REARRANGING or (
            op(node) == "Cast" and node.outputs[0].dtype == ir.DataType.INT64
        )
        if only_rearranges:  # open sizes may pass through as data, but not as indices
            data = operands if op(node) == "Concat" else operands[:1]
            if any(fact.partial is None for fact in data):
                return False
            operands = operands[len(data) :]
        return all(fact.contents is not None for fact in operands)

    def _computed(self, node: ir.Node) -> list[Array] | None:
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        feed = {name_of(value): self.facts[value].partial for value in walk.inputs_of(node)}
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node)],
            "node",
            [onnx.ValueInfoProto(name=name) for name in feed],
            [onnx.ValueInfoProto(name=value.name) for value in node.outputs],
        )
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets=dict(self._model.opset_imports)).run(None, feed)
        except Exception:  # it lacks some ops, and a branch that never runs may hold one that cannot
            return None
        return [np.asarray(result) for result in results]


def _fact_of_constant(value: ir.Value) -> Fact:
    tensor = value.const_value
    assert tensor is not None
    if tensor.size > _MOST_ELEMENTS or tensor.dtype == ir.DataType.STRING:
        return Fact(tuple(tensor.shape.numpy()))
    return Fact.of(tensor.numpy())


def _measured(node: ir.Node, shape: Sizes | None) -> Fact:
    """The result of a Shape or a Size."""
    if shape is None:
        return Fact()
    sizes = np.array([_OPEN if size is None else size for size in shape], np.int64)
    if op(node) == "Shape":
        return Fact.of(sizes[node.attributes.get_int("start") : node.attributes.get_int("end")])
    return Fact(()) if None in shape else Fact.of(np.asarray(sizes.prod()))


def _in_common(first: Fact, second: Fact) -> Fact:
    """What holds for a tensor that is one of two."""
    if first.partial is not None and second.partial is not None and np.array_equal(first.partial, second.partial):
        return first
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Fact()
    return Fact(tuple(one if one == other else None for one, other in zip(first.shape, second.shape, strict=True)))


def _sizes_of(shape: ir.Shape | None) -> Sizes | None:
    if shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in shape)
