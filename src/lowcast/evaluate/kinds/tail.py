"""The tail of a graph: the nodes between its last arithmetic and its outputs, which only join, reshape and pick.

Logic on flags counts as joining them.
"""

from collections.abc import Collection

import onnx_ir as ir

from lowcast.evaluate.kinds.discrete import is_discrete
from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.ops import INTEGER_MATRIX, op

COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
ARG_EXTREMES = frozenset({"ArgMax", "ArgMin"})
LOGIC = frozenset({"And", "Or", "Xor"})
THRESHOLDS = frozenset({"Compress", "NonZero"})

_IN_ORDER = frozenset(
    {"Cast", "DequantizeLinear", "Flatten", "Identity", "Not", "QuantizeLinear", "Reshape", "Squeeze", "Unsqueeze"}
)
"""Each element of the result comes from the first input's element at the same place in memory."""
_WITH_A_CONSTANT = frozenset({"Add", "Div", "Mul", "Sub"})


class Tail:
    def __init__(self, graph: ir.Graph) -> None:
        self._fixed = fixed_values(graph, given_shapes=False)

    def sources(self, value: ir.Value) -> list[ir.Value]:
        """The values whose elements its node hands on. Empty if the node makes new ones."""
        node = value.producer()
        if node is None or value in self._fixed:
            return []
        inputs = walk.inputs_of(node)
        varying = [each for each in inputs if each not in self._fixed]
        if op(node) == "Cast" and holds_floats(inputs[0]) and not holds_floats(value):
            return []
        if op(node) == "Concat" or op(node) in LOGIC:
            return inputs
        if op(node) == "Gather" and inputs[0] in self._fixed:  # a table that renames labels
            return [] if holds_floats(value) else inputs[1:]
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
        """The values at which the output's elements are made."""
        return [value for value in self.values(output) if not self.sources(value)]


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def made_by(value: ir.Value, op_types: Collection[str]) -> bool:
    node = value.producer()
    return node is not None and op(node) in op_types


def condition_of(threshold: ir.Node) -> ir.Value:
    """The flags that say which rows a NonZero or a Compress keeps."""
    return walk.inputs_of(threshold)[-1]


def holds_floats(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def is_integer_sum(value: ir.Value) -> bool:
    return made_by(value, INTEGER_MATRIX)


def holds_ids(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and value.dtype is not None and is_discrete(value.dtype.numpy()) and not is_integer_sum(value)


def is_decision(value: ir.Value) -> bool:
    """Whether the value is decided from scores. Ids are no scores: how far apart two are says nothing of a near tie."""
    if made_by(value, COMPARISONS):
        return not any(map(holds_ids, walk.inputs_of(producer(value))))
    return made_by(value, ARG_EXTREMES)
