"""Replace random ops by reads from fixed tables, so that two models see the same draws on every run.

A seed is not enough: a runtime's generator moves on with each run, and for good once one shape differs.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.ops import RANDOM, op
from lowcast.graph.opset import at_opset

_TABLE = 65521  # a prime, so that repeats do not line up with a tensor's axes


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that draw random numbers, sorted by name, since converters may reorder nodes but keep names."""
    return sorted(filter(_is_random, walk.nodes(model.graph)), key=walk.name_of)


def with_fixed_draws(model: ir.Model) -> ir.Model:
    """Return a copy whose draws are the same on every run, or the model itself if nothing in it is random.

    It needs a model in normal form. It raises the opset to at least 13, and replaces each random node by nodes that
    read from a table with that node's distribution. It leaves the names, types and shapes of all results.
    """
    if not random_nodes(model):
        return model
    model = at_opset(model, 13)
    editor = edit.Editor(model)
    nesting = walk.Nesting(model.graph)
    for seed, node in enumerate(random_nodes(model)):
        add = editor.before(node)
        draw = _Draw(add, np.random.default_rng(seed), _iterations(node, nesting))
        for old, new in zip(list(node.outputs), draw.results_of(node), strict=False):
            if not old.name:  # an optional output that is not asked for
                continue
            assert old.dtype is not None
            result = add.cast(new, old.dtype)
            old.replace_all_uses_with(result, replace_graph_outputs=True)
            result.name = old.name
            result.shape = old.shape
        edit.graph_of(node).remove(node, safe=True)
    return model


def _is_random(node: ir.Node) -> bool:
    if op(node) != "Dropout":
        return op(node) in RANDOM
    training_mode = walk.operand(node, 2)
    if training_mode is None:
        return False
    constant = walk.array_of(training_mode)
    return constant is None or bool(constant)


def _iterations(node: ir.Node, nesting: walk.Nesting) -> list[ir.Value]:
    """Return the counters of the Loops around a node, outermost first."""
    return [walk.subgraphs(owner)[0].inputs[0] for owner in reversed(nesting.around(node)) if op(owner) == "Loop"]


@dataclass(frozen=True)
class _Draw:
    """Adds the nodes that stand in for one random node."""

    add: edit.Cursor
    generator: np.random.Generator
    iterations: list[ir.Value]

    def results_of(self, node: ir.Node) -> list[ir.Value]:
        """Return a value for each of the node's outputs, not yet cast to its type."""
        add = self.add
        get_float = node.attributes.get_float
        given = walk.operand(node, 0)
        if given is None:
            source = None
            shape = add.constant(edit.int64(*node.attributes["shape"].as_ints()))
        else:
            source = add.cast(given, ir.DataType.FLOAT)
            shape = add("Shape", source, type=ir.DataType.INT64)
        if op(node).startswith("RandomNormal"):
            return [self._read(self.generator.normal(get_float("mean", 0.0), get_float("scale", 1.0), _TABLE), shape)]
        if op(node).startswith("RandomUniform"):
            return [self._uniform(shape, get_float("low", 0.0), get_float("high", 1.0))]
        assert source is not None
        if op(node) == "Bernoulli":
            return [add("Less", self._uniform(shape), source, type=ir.DataType.BOOL)]
        if op(node) == "Dropout":
            return self._dropout(node, source, shape)
        return [self._multinomial(node, source, shape)]

    def _dropout(self, node: ir.Node, data: ir.Value, shape: ir.Value) -> list[ir.Value]:
        add = self.add
        given = walk.operand(node, 1)
        ratio = add.constant(np.float32(0.5)) if given is None else add.cast(given, ir.DataType.FLOAT)
        ratio = add("Mul", ratio, add.cast(walk.inputs_of(node)[-1], ir.DataType.FLOAT))  # 0 unless training
        mask = add("GreaterOrEqual", self._uniform(shape), ratio, type=ir.DataType.BOOL)
        kept = add("Mul", data, add.cast(mask, ir.DataType.FLOAT))
        return [add("Div", kept, add("Sub", np.float32(1), ratio)), mask]

    def _multinomial(self, node: ir.Node, logits: ir.Value, shape: ir.Value) -> ir.Value:
        """The largest of the logits plus Gumbel noise is a draw from their softmax."""
        add = self.add
        batch = add("Gather", shape, edit.int64(0))
        classes = add("Gather", shape, edit.int64(1))
        count = edit.int64(node.attributes.get_int("sample_size", 1) or 1)
        noise = self._read(self.generator.gumbel(size=_TABLE), add("Concat", batch, count, classes, axis=0))
        scores = add("Add", add("Unsqueeze", logits, edit.int64(1)), noise)
        return add("ArgMax", scores, type=ir.DataType.INT64, axis=2, keepdims=0)

    def _uniform(self, shape: ir.Value, low: float = 0.0, high: float = 1.0) -> ir.Value:
        return self._read(low + (high - low) * self.generator.random(_TABLE, np.float32), shape)

    def _read(self, table: Array, shape: ir.Value) -> ir.Value:
        """Fill a tensor of that shape from the table, wrapping round, and from elsewhere in each turn of a Loop."""
        add = self.add
        count = add("ReduceProd", shape, keepdims=0)
        positions = add("Range", np.int64(0), count, np.int64(1))
        for depth, iteration in enumerate(self.iterations):
            stride = add("Mul", count, np.int64(257**depth))
            positions = add("Add", positions, add("Mul", iteration, stride))
        drawn = add("Gather", table.astype(np.float32), add("Mod", positions, np.int64(_TABLE)))
        return add("Reshape", drawn, shape)
