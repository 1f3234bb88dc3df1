"""The observer: the one way to read, reduce or replace a model's inner tensors, in subgraphs too.

It runs an instrumented copy of the model. In the emulator, which fuses nothing, that changes no result. Another
backend may fuse differently once a tensor is exposed, so check that its outputs have stayed the same.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import edit, walk
from lowcast.graph.ops import CONTROL_FLOW, op
from lowcast.graph.opset import at_opset
from lowcast.graph.walk import name_of
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.hoist import Hoister, Pooling

REPLACING_OPSET = 10  # Slice takes its bounds as inputs
_REDUCING_OPSET = 11  # Gather takes negative indices, and sequences exist
_INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class Reduction:
    """Turns a tensor into a float32 scalar inside the graph, so that the tensor itself is never copied out."""

    build: Callable[[edit.Cursor, ir.Value], ir.Value]
    pooling: Pooling
    """How the scalars of a loop's iterations are combined."""


@dataclass(frozen=True)
class Observation:
    tensors: Tensors
    """The model's outputs and the tensors that were read. One from a subgraph is flat, and holds every iteration."""
    reduced: Mapping[Reduction, Mapping[str, float]]
    """By reduction, then by tensor. A tensor that was never computed gives 0."""
    _shapes: Mapping[str, list[Array]]

    def occurrences(self, name: str) -> list[Array]:
        """The tensor in its own shape, once for each time that it was computed. Empty if it was not read."""
        if name not in self.tensors:
            return []
        if name not in self._shapes:
            return [self.tensors[name]]
        shapes = self._shapes[name]
        parts = np.split(self.tensors[name], np.cumsum([math.prod(shape) for shape in shapes], dtype=np.int64))
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


def can_observe(value: ir.Value, nesting: walk.Nesting) -> bool:
    """Whether the value is a tensor, and lies only within subgraphs that can hand it out."""
    return isinstance(value.type, ir.TensorType) and all(op(node) in CONTROL_FLOW for node in nesting.around(value))


def observable_results(model: ir.Model) -> dict[str, ir.Value]:
    """The numeric results of nodes that can be observed, in the order in which they are computed."""
    nesting = walk.Nesting(model.graph)
    return {
        name_of(value): value
        for node in walk.nodes(model.graph)
        for value in walk.outputs_of(node)
        if can_observe(value, nesting) and value.dtype and value.dtype != ir.DataType.STRING
    }


class Observer:
    """Runs a model so that named tensors can be read, reduced to scalars, or replaced by given ones.

    A tensor that is both read and replaced comes out as its node computed it, while its readers get the given one.
    Tensors that cannot be observed are left out, and so are replacements inside loops. Without `outputs`, only what
    the observed tensors need is run.
    """

    def __init__(
        self,
        model: ir.Model,
        backend: Backend,
        read: Collection[str] = (),
        *,
        reduce: Mapping[Reduction, Collection[str]] | None = None,
        replace: Collection[str] = (),
        outputs: bool = True,
    ) -> None:
        opset = _REDUCING_OPSET if reduce else REPLACING_OPSET if replace else 0
        model = at_opset(with_fixed_draws(model), opset)
        nesting = walk.Nesting(model.graph)
        values = {name_of(value): value for value in walk.values(model.graph) if can_observe(value, nesting)}
        self._editor = edit.Editor(model)
        self._hoister = Hoister(self._editor, nesting)
        if not outputs:
            model.graph.outputs.clear()

        self._tensor_outputs = {name_of(value): name_of(value) for value in model.graph.outputs}
        self._shape_outputs: dict[str, tuple[str, str]] = {}
        self._reduced_outputs: dict[Reduction, tuple[list[str], str]] = {}
        self._given_inputs: dict[str, str] = {}
        for name in sorted(values.keys() & set(replace)):
            if not nesting.in_loop(values[name]):
                self._given_inputs[name] = self._make_replaceable(values[name])
        for name in dict.fromkeys(read):
            if name in values:
                self._read(name, values[name])
        for reduction, names in (reduce or {}).items():
            self._reduce(reduction, {name: values[name] for name in names if name in values})
        if not outputs:
            edit.prune(model.graph)
        self._run = backend.open(model)

    @property
    def replaceable(self) -> Collection[str]:
        return self._given_inputs.keys()

    def __call__(self, sample: Tensors, given: Tensors | None = None) -> Tensors:
        """The outputs and the tensors that are read, so that an observer can stand wherever a runner does."""
        return self.observe(sample, given).tensors

    def observe(self, sample: Tensors, given: Tensors | None = None) -> Observation:
        """Run one sample, with the `given` tensors in place of those that the model computes."""
        feed = dict(sample)
        for name, port in self._given_inputs.items():
            feed[port] = given[name].ravel() if given and name in given else np.zeros(0)
        results = self._run(feed)
        tensors = {name: results[port] for name, port in self._tensor_outputs.items()}
        reduced = {
            reduction: dict(zip(names, results[port].tolist(), strict=True))
            for reduction, (names, port) in self._reduced_outputs.items()
        }
        shapes = {
            name: np.split(results[sizes], np.cumsum(results[ranks]))[:-1]
            for name, (sizes, ranks) in self._shape_outputs.items()
        }
        return Observation(tensors, reduced, shapes)

    def _read(self, name: str, value: ir.Value) -> None:
        self._tensor_outputs[name] = self._hoister.output_of(value)
        if value.graph is not self._editor.model.graph:
            add = self._editor.after(value)
            sizes = add("Shape", value, type=_INT64)
            rank = add("Size", sizes, type=_INT64)
            self._shape_outputs[name] = self._hoister.output_of(sizes), self._hoister.output_of(rank)

    def _reduce(self, reduction: Reduction, values: Mapping[str, ir.Value]) -> None:
        scalars = [reduction.build(self._editor.after(value), value) for value in values.values()]
        if scalars:
            pooled = [self._hoister.pooled(scalar, reduction.pooling) for scalar in scalars]
            self._reduced_outputs[reduction] = list(values), self._hoister.output_of_all(pooled)

    def _make_replaceable(self, value: ir.Value) -> str:
        """Add an input for the value's replacement, flat, and return its name. An empty one replaces nothing."""
        port = ir.val(self._editor.value_names.fresh(f"{value.name}_given"), value.dtype, ir.Shape([None]))
        self._editor.model.graph.inputs.append(port)

        def given_or_computed(add: edit.Cursor) -> ir.Value:
            # Join the two, and take as many elements from the front as the value has.
            flat = add("Reshape", value, edit.int64(-1))
            joined = add("Concat", port, flat, axis=0)
            front = add("Slice", joined, edit.int64(0), add("Shape", flat, type=_INT64))
            return add("Reshape", front, add("Shape", value, type=_INT64))

        if value.producer() is None:
            readers = list(value.uses())
            result = given_or_computed(self._editor.after(value))
            for node, index in readers:
                node.replace_input_with(index, result)
        else:
            self._editor.follow_with(value, "computed", given_or_computed)
        return name_of(port)
