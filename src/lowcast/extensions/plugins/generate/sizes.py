"""Arithmetic on shapes, done while generating: arrays of whole numbers and of expressions in the run-time sizes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import tirx

from lowcast.formats.arrays import Array

_BINARY = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.floordiv}


def as_array(sizes: Sequence[Any]) -> Array:
    """Plain int64 if no size is left open."""
    sizes = [int(size) if isinstance(size, tirx.IntImm | np.integer) else size for size in sizes]
    array = np.empty(len(sizes), np.int64 if all(isinstance(size, int) for size in sizes) else object)
    for index, size in enumerate(sizes):
        array[index] = size
    return array


def of_shape(node: ir.Node, shape: Sequence[Any]) -> Array:
    """The result of a Shape or a Size."""
    if node.op_type == "Size":
        return as_array([math.prod(shape)]).reshape(())
    return as_array(shape[node.attributes.get_int("start") : node.attributes.get_int("end")])


def evaluate(node: ir.Node, operands: Sequence[Array]) -> Array | None:
    """None for an op that is not arithmetic on sizes."""
    first, kind = operands[0], node.op_type
    if kind in _BINARY:
        left, right = np.broadcast_arrays(*(each.astype(object) for each in operands))
        return as_array(list(map(_BINARY[kind], left.flat, right.flat))).reshape(left.shape)
    if kind == "Identity" or (kind == "Cast" and node.attributes.get_int("to") == ir.DataType.INT64):
        return first
    if kind == "Concat":
        return as_array([size for each in operands for size in each.flat])
    if kind in ("Unsqueeze", "Squeeze", "Reshape"):
        scalar = kind == "Squeeze" or (kind == "Reshape" and not operands[1].size)
        return first.reshape(() if scalar else -1)
    if any(each.dtype == object for each in operands[1:]) or first.ndim != 1:
        return None
    if kind == "Gather":
        return as_array([first[index] for index in operands[1].flat]).reshape(operands[1].shape)
    if kind == "Slice" and operands[2:] and not operands[4:]:
        return as_array(list(first[operands[1].item() : operands[2].item()]))
    return None
