"""Any matrix op as one product of matrices, for arithmetic that depends on the order of its terms."""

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
    """Conv, ConvTranspose, Gemm or MatMul, also for their integer forms."""
    return node.op_type.removeprefix("QLinear").removesuffix("Integer")


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return dict(node.attributes)


def natively(add: Cursor, node: ir.Node, first: Operand, second: Operand) -> ir.Value:
    """The node's own op on other operands, without its bias or Gemm's factors."""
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
    """`restore(data @ weights)` is the op's result. The summed axis is the last of `data`."""

    data: ir.Value
    weights: Operand
    restore: Callable[[ir.Value], ir.Value]


def as_product(add: Cursor, node: ir.Node, data: ir.Value, weights: Operand, *, channels_last: bool = False) -> Product:
    """With `channels_last`, a convolution's terms run through the channels first, as in an NHWC kernel."""
    if kind_of(node) == "Gemm":
        data = add("Transpose", data) if node.attributes.get_int("transA") else data
        return Product(
            data, transposed(add, weights, (1, 0)) if node.attributes.get_int("transB") else weights, lambda y: y
        )
    if kind_of(node) != "MatMul":
        return _unfolded(add, node, data, weights, channels_last)
    if rank_of(weights) != 1 and rank_of(data) != 1:
        return Product(data, weights, lambda y: y)
    column = add("Unsqueeze", weights, int64(1)) if rank_of(weights) == 1 else weights
    axes = int64(*[-2] * (rank_of(data) == 1), *[-1] * (rank_of(weights) == 1))
    row = add("Unsqueeze", data, int64(0)) if rank_of(data) == 1 else data
    return Product(row, column, lambda y: add("Squeeze", y, axes))


def _unfolded(add: Cursor, node: ir.Node, data: ir.Value, weights: Operand, channels_last: bool) -> Product:
    """A depthwise convolution by one-hot kernels lays each window out along the channels."""
    if weights.shape is None or not all(isinstance(size, int) for size in weights.shape):
        raise InputError(f"This compute type needs the shape of the weights of '{node.name}', which is not known.")
    outer, inner, *kernel = (int(size) for size in weights.shape)  # type: ignore[arg-type]
    groups, taps, forward = node.attributes.get_int("group") or 1, math.prod(kernel), kind_of(node) == "Conv"
    channels, outputs = (inner * groups, outer) if forward else (outer, inner * groups)
    one_hot = np.tile(np.eye(taps, dtype=np.float32), (channels, 1))
    one_hot = one_hot.reshape((channels * taps, 1, *kernel) if forward else (channels, taps, *kernel))
    geometry = {name: each for name, each in attributes_of(node).items() if name in _GEOMETRY}
    plain = (
        taps == 1
        and forward
        and not any(np.any(np.array(each.value) != (name != "pads")) for name, each in geometry.items())
    )
    windows = data if plain else add(kind_of(node), data, one_hot, group=channels, **geometry)
    order = (0, 1, 4, 3, 2) if channels_last else (0, 1, 4, 2, 3)
    rows = add("Transpose", add("Reshape", windows, np.array([0, groups, channels // groups, taps, -1])), perm=order)
    split = (groups, outputs // groups, channels // groups, taps) if forward else (groups, channels // groups, -1, taps)
    axes = [0, *((2, 3) if forward else (1, 3))[:: -1 if channels_last else 1], 1 if forward else 2]
    matrix = _reshaped(
        add, transposed(add, _reshaped(add, weights, split), tuple(axes)), (groups, -1, outputs // groups)
    )

    def restore(product: ir.Value) -> ir.Value:
        space = add("Slice", add("Shape", windows, type=INT64), int64(2), int64(2 + len(kernel)))
        return add(
            "Reshape", add("Transpose", product, perm=(0, 1, 3, 2)), add("Concat", int64(0, outputs), space, axis=0)
        )

    return Product(add("Reshape", rows, int64(0, 0, 0, -1)), matrix, restore)


def _reshaped(add: Cursor, operand: Operand, shape: tuple[int, ...]) -> Operand:
    return operand.reshape(shape) if isinstance(operand, np.ndarray) else add("Reshape", operand, int64(*shape))


def along_outputs(add: Cursor, node: ir.Node, vector: Operand, weights: Operand) -> Operand:
    """A vector over a convolution's output channels, ready to broadcast against its result."""
    if "Conv" not in node.op_type:
        return vector
    rank = rank_of(weights) or 2 + len(node.attributes.get_ints("kernel_shape") or (0, 0))
    return _reshaped(add, vector, (-1, *[1] * (rank - 2)))


def contents(value: ir.Value) -> Operand:
    """An array where it is constant, so that work on it is done once."""
    array = walk.array_of(value)
    return value if array is None else array
