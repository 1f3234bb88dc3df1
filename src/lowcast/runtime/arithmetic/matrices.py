"""Write any matrix op as one MatMul, for arithmetic that depends on the order of a sum's terms.

Gemm needs only transposes, and a convolution is unfolded as in im2col. An operand here is a value in the graph or, if
it is constant, an array, so that work on weights is done once, in NumPy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.edit import Cursor, int64
from lowcast.support.errors import InputError

Operand = ir.Value | Array
INT64 = ir.DataType.INT64
_GEOMETRY = ("auto_pad", "dilations", "output_padding", "output_shape", "pads", "strides")


def kind_of(node: ir.Node) -> str:
    """Return "Conv", "ConvTranspose", "Gemm" or "MatMul", also for their integer forms."""
    return node.op_type.removeprefix("QLinear").removesuffix("Integer")


def output_axis(node: ir.Node, rank: int) -> int:
    """Return the axis of the op's weights, which have this rank, along which its output channels lie."""
    if kind_of(node) == "Conv" or node.attributes.get_int("transB"):
        return 0
    return 1 if kind_of(node) == "ConvTranspose" else rank - 1


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return dict(node.attributes)


def natively(add: Cursor, node: ir.Node, first: Operand, second: Operand) -> ir.Value:
    """Add the float form of the node's own op on other operands, without its bias or Gemm's factors."""
    kept = {name: each for name, each in attributes_of(node).items() if name not in ("alpha", "beta")}
    return add(kind_of(node), first, second, **kept)


def transposed(add: Cursor, operand: Operand, order: tuple[int, ...]) -> Operand:
    if isinstance(operand, np.ndarray):
        return np.ascontiguousarray(operand.transpose(order))
    return add("Transpose", operand, perm=order)


def rank_of(operand: Operand) -> int | None:
    return None if operand.shape is None else len(operand.shape)


@dataclass(frozen=True)
class Product:
    """A matrix op as `restore(data @ weights)`. The summed axis is the last of `data`."""

    data: ir.Value
    weights: Operand
    restore: Callable[[ir.Value], ir.Value] = lambda result: result
    """Adds the nodes that give the product the layout of the op's own result."""


def as_product(add: Cursor, node: ir.Node, data: ir.Value, weights: Operand, *, channels_last: bool = False) -> Product:
    """Lay out the operands of the node's op for a MatMul.

    With `channels_last`, a convolution's terms run through the channels first, as in an NHWC kernel.
    """
    if kind_of(node) == "Gemm":
        if node.attributes.get_int("transA"):
            data = add("Transpose", data)
        if node.attributes.get_int("transB"):
            weights = transposed(add, weights, (1, 0))
        return Product(data, weights)
    if kind_of(node) != "MatMul":
        return _unfolded(add, node, data, weights, channels_last)

    added_axes = []  # a vector becomes a matrix of one row or one column
    if rank_of(data) == 1:
        data = add("Unsqueeze", data, int64(0))
        added_axes.append(-2)
    if rank_of(weights) == 1:
        weights = add("Unsqueeze", weights, int64(1))
        added_axes.append(-1)
    if not added_axes:
        return Product(data, weights)
    return Product(data, weights, lambda result: add("Squeeze", result, int64(*added_axes)))


def _unfolded(add: Cursor, node: ir.Node, data: ir.Value, weights: Operand, channels_last: bool) -> Product:
    """Lay out a convolution as [batch, groups, positions, terms] times [groups, terms, outputs of a group]."""
    if weights.shape is None or not all(isinstance(size, int) for size in weights.shape):
        raise InputError(f"This compute type needs the shape of the weights of '{node.name}', which is not known.")
    outer, inner, *kernel = (int(size) for size in weights.shape)  # type: ignore[arg-type]
    groups = node.attributes.get_int("group") or 1
    taps = math.prod(kernel)

    # Splitting off the groups gives the weights four axes, of which the last is the taps.
    if kind_of(node) == "Conv":
        channels, outputs = inner * groups, outer
        channel_at, output_at = 2, 1
    else:
        channels, outputs = outer, inner * groups
        channel_at, output_at = 1, 2
    grouped = _reshaped(add, weights, (groups, outer // groups, inner, taps))
    terms_at = (3, channel_at) if channels_last else (channel_at, 3)
    matrix = _reshaped(add, transposed(add, grouped, (0, *terms_at, output_at)), (groups, -1, outputs // groups))

    windows = _windows(add, node, data, channels, kernel)
    split = add("Reshape", windows, int64(0, groups, channels // groups, taps, -1))
    rows = add("Transpose", split, perm=(0, 1, 4, 3, 2) if channels_last else (0, 1, 4, 2, 3))

    def restore(product: ir.Value) -> ir.Value:
        space = add("Slice", add("Shape", windows, type=INT64), int64(2), int64(2 + len(kernel)))
        channels_first = add("Transpose", product, perm=(0, 1, 3, 2))
        return add("Reshape", channels_first, add("Concat", int64(0, outputs), space, axis=0))

    return Product(add("Reshape", rows, int64(0, 0, 0, -1)), matrix, restore)


def _windows(add: Cursor, node: ir.Node, data: ir.Value, channels: int, kernel: list[int]) -> ir.Value:
    """Lay each window out along the channels, by a depthwise convolution with a one-hot kernel for each tap."""
    taps = math.prod(kernel)
    geometry = {name: each for name, each in attributes_of(node).items() if name in _GEOMETRY}
    is_forward = kind_of(node) == "Conv"
    if is_forward and taps == 1 and all(map(_has_no_effect, geometry.values())):
        return data
    one_hot = np.tile(np.eye(taps, dtype=np.float32), (channels, 1))
    one_hot = one_hot.reshape((channels * taps, 1, *kernel) if is_forward else (channels, taps, *kernel))
    return add(kind_of(node), data, one_hot, group=channels, **geometry)


def _has_no_effect(geometry: ir.Attr) -> bool:
    """Whether the attribute holds padding of 0, or strides or dilations of 1."""
    neutral = 0 if geometry.name == "pads" else 1
    return geometry.type == ir.AttributeType.INTS and all(size == neutral for size in geometry.value)


def _reshaped(add: Cursor, operand: Operand, shape: tuple[int, ...]) -> Operand:
    return operand.reshape(shape) if isinstance(operand, np.ndarray) else add("Reshape", operand, int64(*shape))


def along_outputs(add: Cursor, node: ir.Node, vector: Operand, weights: Operand) -> Operand:
    """Shape a vector over the op's output channels so that it broadcasts against the op's result."""
    if "Conv" not in node.op_type:
        return vector
    rank = rank_of(weights) or 2 + len(node.attributes.get_ints("kernel_shape") or (0, 0))
    return _reshaped(add, vector, (-1, *[1] * (rank - 2)))


def contents(value: ir.Value) -> Operand:
    """Return a constant's array, or else the value itself."""
    array = walk.array_of(value)
    return value if array is None else array
