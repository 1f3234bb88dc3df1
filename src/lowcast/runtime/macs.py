"""Count a matrix op's multiply-adds within the graph, from the shapes that its tensors have at run time."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.einsum import ELLIPSIS, Equation, axis_of
from lowcast.graph.ops import RECURRENT, op
from lowcast.graph.vendor import FusedOp, fused_op

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def element_count(add: edit.Cursor, value: ir.Value) -> ir.Value:
    """Add the nodes that give the number of a tensor's elements, in float32."""
    return add.cast(add("Size", value, type=_INT64), _FLOAT)


def multiply_adds(add: edit.Cursor, result: ir.Value) -> ir.Value:
    """Add the nodes that give the multiply-adds of the node which gives this result, in float32."""
    node = result.producer()
    assert node is not None
    sizes, fused = _Sizes(add), fused_op(node)
    kind = op(node) if fused is None else fused.like
    data, *others = walk.inputs_of(node)
    weights = others[2 if op(node).startswith("QLinear") else 0] if others else data

    if kind == "ConvTranspose":
        return add("Mul", sizes.of(data), sizes.without(weights, 0))
    if "Conv" in kind:
        return add("Mul", sizes.of(result), sizes.without(weights, 0))
    if kind == "Gemm":
        return add("Mul", sizes.of(data), sizes.along(result, -1))
    if kind in RECURRENT:
        return add("Mul", sizes.without(data, -1), add("Add", sizes.of(weights), sizes.of(others[1])))
    if kind == "Attention" and fused is not None:
        return _of_fused_attention(sizes, node, fused, result)
    if kind == "Attention":
        keys = _keys_seen(sizes, node, sizes.along(weights, -2))
        return add("Mul", add("Add", sizes.of(data), sizes.of(result)), keys)
    if kind == "Einsum":
        return _of_einsum(sizes, node, result)
    return add("Mul", sizes.of(result), sizes.along(data, _summed_axis(node)))


@dataclass(frozen=True)
class _Sizes:
    """Adds the nodes that measure tensors, in float32."""

    add: edit.Cursor

    def of(self, value: ir.Value) -> ir.Value:
        return element_count(self.add, value)

    def along(self, value: ir.Value, axis: int) -> ir.Value:
        size = self.add.cast(self.add("Gather", self.add("Shape", value, type=_INT64), np.int64(axis)), _FLOAT)
        return self.add("Max", size, np.float32(1))  # so that it can divide

    def without(self, value: ir.Value, axis: int) -> ir.Value:
        return self.add("Div", self.of(value), self.along(value, axis))


def _summed_axis(matmul: ir.Node) -> int:
    """The axis of the first operand that the product sums over. A fused MatMul may transpose that operand."""
    if not matmul.attributes.get_int("transA"):
        return -1
    return 0 if matmul.attributes.get_int("transBatchA") else -2


def _of_einsum(sizes: _Sizes, node: ir.Node, result: ir.Value) -> ir.Value:
    """Each element of the result sums over every axis that the result lacks."""
    equation, count = Equation.of(node), sizes.of(result)
    counted = {ELLIPSIS, *equation.result}
    for value, labels in zip(walk.inputs_of(node), equation.operands, strict=False):
        for label in sorted(set(labels) - counted):
            count = sizes.add("Mul", count, sizes.along(value, axis_of(label, labels)))
        counted.update(labels)
    return count


def _of_fused_attention(sizes: _Sizes, node: ir.Node, fused: FusedOp, result: ir.Value) -> ir.Value:
    """Count the scores and their product with the values, and the projection if the op has weights for one."""
    add, data = sizes.add, walk.inputs_of(node)[0]
    keys = walk.operand(node, 1) if fused.weights is None else None
    new_keys = sizes.along(result, -2) if keys is None else sizes.along(keys, -2)
    products = add("Mul", add("Mul", sizes.of(result), _keys_seen(sizes, node, new_keys)), np.float32(2))
    if fused.weights is None:
        return products
    return add("Add", products, add("Mul", sizes.of(data), sizes.along(walk.inputs_of(node)[fused.weights], -1)))


def _keys_seen(sizes: _Sizes, attention: ir.Node, new_keys: ir.Value) -> ir.Value:
    """An attention that keeps a cache sees all the keys in it. Its second result is that cache."""
    if len(attention.outputs) > 1 and attention.outputs[1].name:
        return sizes.along(attention.outputs[1], -2)
    return new_keys
