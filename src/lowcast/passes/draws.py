"""Replace random ops by reads from fixed tables, so that two models see the same draws on every run.

A seed is not enough: a runtime's generator moves on with each run, and for good once one shape differs.
"""

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import RANDOM, op
from lowcast.graph.opset import at_opset

_TABLE = 65521  # a prime, so that repeats do not line up with a tensor's axes


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """In the order of their names, which converters keep even when they reorder nodes."""

    def draws(node: ir.Node) -> bool:
        training = walk.operand(node, 2) if op(node) == "Dropout" else None
        switch = walk.array_of(training)
        return op(node) in RANDOM or (training is not None and (switch is None or bool(switch)))

    return sorted(filter(draws, walk.nodes(model.graph)), key=walk.name_of)


def with_fixed_draws(model: ir.Model) -> ir.Model:
    """The model itself if nothing in it is random, or else a copy."""
    if not random_nodes(model):
        return model
    model = at_opset(model, 13)
    editor, nesting = edit.Editor(model), walk.Nesting(model.graph)
    for seed, node in enumerate(random_nodes(model)):
        draw = _Draw(editor.before(node), np.random.default_rng(seed), _iterations(node, nesting))
        for old, new in zip(list(node.outputs), draw.results_of(node), strict=False):
            assert old.dtype is not None or not old.name
            if old.name and old.dtype is not None:
                result = draw.add.cast(new, old.dtype)
                old.replace_all_uses_with(result, replace_graph_outputs=True)
                result.name, result.shape = old.name, old.shape
        edit.graph_of(node).remove(node, safe=True)
    return model


def _iterations(node: ir.Node, nesting: walk.Nesting) -> list[ir.Value]:
    """The counters of the Loops around a node, outermost first."""
    return [walk.subgraphs(owner)[0].inputs[0] for owner in reversed(nesting.around(node)) if op(owner) == "Loop"]


class _Draw:
    def __init__(self, add: edit.Cursor, generator: np.random.Generator, iterations: list[ir.Value]) -> None:
        self.add, self._generator, self._iterations = add, generator, iterations

    def results_of(self, node: ir.Node) -> list[ir.Value]:
        add, number = self.add, node.attributes.get_float
        source = add.cast(node.inputs[0], ir.DataType.FLOAT) if node.inputs and node.inputs[0] is not None else None
        if source is None:
            shape = add.constant(edit.int64(*node.attributes["shape"].as_ints()))
        else:
            shape = add("Shape", source, type=ir.DataType.INT64)
        if op(node).startswith("RandomNormal"):
            return [self._read(self._generator.normal(number("mean", 0.0), number("scale", 1.0), _TABLE), shape)]
        if op(node).startswith("RandomUniform"):
            return [self._uniform(shape, number("low", 0.0), number("high", 1.0))]
        if op(node) == "Bernoulli":
            return [add("Less", self._uniform(shape), source, type=ir.DataType.BOOL)]
        if op(node) == "Dropout":
            given = walk.operand(node, 1)
            ratio = add.constant(np.float32(0.5)) if given is None else add.cast(given, ir.DataType.FLOAT)
            ratio = add("Mul", ratio, add.cast(walk.inputs_of(node)[-1], ir.DataType.FLOAT))  # 0 unless training
            mask = add("GreaterOrEqual", self._uniform(shape), ratio, type=ir.DataType.BOOL)
            kept = add("Mul", source, add.cast(mask, ir.DataType.FLOAT))
            return [add("Div", kept, add("Sub", np.float32(1), ratio)), mask]
        # Multinomial: the largest of the logits plus Gumbel noise is a draw from their softmax.
        batch, classes = (add("Gather", shape, edit.int64(axis)) for axis in (0, 1))
        count = edit.int64(node.attributes.get_int("sample_size", 1) or 1)
        noise = self._read(self._generator.gumbel(size=_TABLE), add("Concat", batch, count, classes, axis=0))
        scores = add("Add", add("Unsqueeze", source, edit.int64(1)), noise)
        return [add("ArgMax", scores, type=ir.DataType.INT64, axis=2, keepdims=0)]

    def _uniform(self, shape: ir.Value, low: float = 0.0, high: float = 1.0) -> ir.Value:
        return self._read(low + (high - low) * self._generator.random(_TABLE, np.float32), shape)

    def _read(self, table: np.ndarray, shape: ir.Value) -> ir.Value:
        add = self.add
        count = add("ReduceProd", shape, keepdims=0)
        positions = add("Range", np.int64(0), count, np.int64(1))
        for depth, iteration in enumerate(self._iterations):
            stride = add("Mul", count, np.int64(257**depth))
            positions = add("Add", positions, add("Mul", iteration, stride))
        drawn = add("Gather", table.astype(np.float32), add("Mod", positions, np.int64(_TABLE)))
        return add("Reshape", drawn, shape)
