"""Matrix ops on quantised inputs, in true integer arithmetic. Floats carry the integers, and only where exact."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.grids import Grid, limits
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, int64
from lowcast.graph.ops import BILINEAR, INTEGER_MATRIX, op
from lowcast.graph.qdq import dequantiser_behind, grid_of, is_quantiser
from lowcast.runtime.arithmetic.matrices import (
    INT64,
    Operand,
    Product,
    along_outputs,
    as_product,
    contents,
    kind_of,
    natively,
)
from lowcast.targets.compute import ComputeType

_FLOAT, _DOUBLE, _INT32, _BOOL = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.BOOL
_PAIR = (np.float32(-(2**15)), np.float32(2**15 - 1))
_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


@dataclass(frozen=True)
class _Side:
    """An operand's stored integers as float32, and its zero point, ready to broadcast against them."""

    stored: Operand
    zero: Operand
    signed: bool


def quantised_grids(node: ir.Node) -> tuple[Grid, Grid] | None:
    """Of a float op's two operands, if an integer kernel could take them."""
    sources = [dequantiser_behind(value) for value in node.inputs[:2]] if op(node) in BILINEAR else [None]
    first, second, *_ = *map(grid_of, sources), None
    if first is None or second is None or first.dtype not in _BYTES or second.dtype not in _BYTES:
        return None
    scaled = node.attributes.get_float("alpha", 1) != 1 or node.attributes.get_float("beta", 1) != 1
    if second.axis is not None:
        weight = walk.array_of(sources[1].inputs[0]) if sources[1] and sources[1] in node.predecessors() else None
        wanted = 0 if op(node) == "Conv" or node.attributes.get_int("transB") else 1 if "Conv" in op(node) else -1
        if weight is None or weight.ndim < 2 or second.block or second.axis % weight.ndim != wanted % weight.ndim:
            return None
    return (
        None if scaled or not (first.scale.all() and second.scale.all()) or first.axis is not None else (first, second)
    )


def quantiser_after(node: ir.Node) -> tuple[ir.Node, Grid] | None:
    """The QuantizeLinear that alone reads the result, perhaps after a Relu that its range makes needless."""
    reader = walk.sole_reader(node.outputs[0])
    clamped = reader is not None and op(reader) == "Relu"
    reader = walk.sole_reader(reader.outputs[0]) if reader is not None and clamped else reader
    if reader is None or not is_quantiser(reader) or (grid := grid_of(reader)) is None or grid.axis is not None:
        return None
    return (reader, grid) if grid.dtype in _BYTES and (not clamped or grid.zero == limits(grid.dtype)[0]) else None


def rewrite_integers(editor: edit.Editor, node: ir.Node, unit: ComputeType) -> None:
    add = editor.before(node)
    if op(node) in INTEGER_MATRIX:
        edit.replace(node, _integer_op(add, node, unit))
        return
    grids, after, result = quantised_grids(node), quantiser_after(node), node.outputs[0]
    assert grids is not None
    data, weights = (_recovered(add, value, grid) for value, grid in zip(walk.inputs_of(node), grids, strict=False))
    if data.signed:  # runtimes shift int8 activations into uint8, for which x86 has its instruction
        data = _Side(add("Add", data.stored, np.float32(128)), data.zero + np.float32(128), signed=False)
    total = _sums(add, node, data, weights, unit)
    scale = np.asarray(grids[0].scale.astype(np.float32).reshape(()) * grids[1].scale.astype(np.float32).ravel())
    if scale.size == 1:
        scale = scale.reshape(())
    elif op(node) == "ConvTranspose":
        scale = np.tile(scale, node.attributes.get_int("group") or 1)
    if (bias := walk.operand(node, 2)) is not None:
        whole = add("Round", add("Div", add.cast(bias, _DOUBLE), scale.astype(np.float64)))
        total = add("Add", total, along_outputs(add, node, whole, weights.stored))
    total, spread = add.cast(total, _FLOAT), along_outputs(add, node, scale, weights.stored)
    if after is not None:
        quantiser, grid = after
        steps = add("Mul", total, spread / grid.scale.astype(np.float32).reshape(()))
        edit.replace(quantiser, _requantised(add, steps, grid.zero.reshape(()), unit.ties))
    edit.replace(node, add.cast(add("Mul", total, spread), result.dtype or _FLOAT))


def _recovered(add: Cursor, value: ir.Value, grid: Grid) -> _Side:
    source, signed = value.producer(), grid.dtype == np.int8
    if source is not None and grid_of(source) is not None:
        stored = contents(walk.inputs_of(source)[0])
        zero = grid.spread(grid.zero, stored.shape if isinstance(stored, np.ndarray) else ())
        return _Side(_as_float(add, stored), zero.astype(np.float32), signed)
    zero, steps = (
        grid.zero.astype(np.float32).reshape(()),
        add("Div", add.cast(value, _FLOAT), grid.scale.astype(np.float32)),
    )
    return _Side(add("Add", add("Round", steps), zero), zero, signed)


def _as_float(add: Cursor, operand: Operand) -> Operand:
    if isinstance(operand, np.ndarray):
        return operand.astype(np.float32)
    wide = add.cast(operand, _FLOAT)
    wide.shape = operand.shape
    return wide


def _integer_op(add: Cursor, node: ir.Node, unit: ComputeType) -> ir.Value:
    def given(index: int) -> Operand:
        value = walk.operand(node, index)
        return np.zeros((), np.float32) if value is None else _as_float(add, contents(value))

    def side(index: int, zero: int) -> _Side:
        stored, point = given(index), given(zero)
        if index and "Conv" in node.op_type:
            point = add("Reshape", point, int64(-1, *[1] * (len(stored.shape or (0,) * 4) - 1)))
        elif not index and "MatMul" in node.op_type and point.shape is not None and len(point.shape) == 1:
            point = add("Reshape", point, int64(-1, 1))  # one for each row
        return _Side(stored, point, walk.inputs_of(node)[index].dtype == ir.DataType.INT8)

    if op(node).endswith("Integer"):
        return add.cast(_sums(add, node, side(0, 2), side(1, 3), unit), _INT32)
    weights = side(3, 5)
    total = _sums(add, node, side(0, 2), weights, unit)
    if (bias := walk.operand(node, 8)) is not None:
        total = add("Add", total, along_outputs(add, node, add.cast(bias, _DOUBLE), weights.stored))
    factor = along_outputs(add, node, add("Div", add("Mul", given(1), given(4)), given(6)), weights.stored)
    return _requantised(add, add("Mul", add.cast(total, _FLOAT), factor), walk.inputs_of(node)[7], unit.ties)


def _requantised(add: Cursor, steps: ir.Value, zero: Operand, ties: str) -> ir.Value:
    dtype = ir.DataType.from_numpy(zero.dtype) if isinstance(zero, np.ndarray) else zero.dtype
    assert dtype is not None
    if ties == "even":
        whole = add("Round", steps)
    else:
        wide = add.cast(steps, _DOUBLE)  # where adding a half is exact
        size = add("Abs", wide) if ties in ("away", "zero") else wide
        upward = ties in ("away", "up")
        whole = (
            add("Floor", add("Add", size, np.float64(0.5)))
            if upward
            else add("Ceil", add("Sub", size, np.float64(0.5)))
        )
        whole = add.cast(whole if size is wide else add("Mul", whole, add("Sign", wide)), _FLOAT)
    low, high = map(np.float32, limits(dtype.numpy()))
    return add.cast(add("Clip", add("Add", whole, _as_float(add, zero)), low, high), dtype)


def _centred(add: Cursor, side: _Side) -> Operand:
    if isinstance(side.stored, np.ndarray) and isinstance(side.zero, np.ndarray):
        return np.asarray(side.stored - side.zero)
    centred = add("Sub", side.stored, side.zero)
    centred.shape = ir.Shape(side.stored.shape) if isinstance(side.stored, np.ndarray) else side.stored.shape
    return centred


def _sums(add: Cursor, node: ir.Node, data: _Side, weights: _Side, unit: ComputeType) -> ir.Value:
    """The op on the centred integers, in float64."""
    x, w = _centred(add, data), _centred(add, weights)
    x = add.constant(x) if isinstance(x, np.ndarray) else x
    if isinstance(w, np.ndarray) and _fits_float32(node, w):
        total = add.cast(natively(add, node, x, w), _DOUBLE)
    else:
        product = as_product(add, node, x, w)
        wide = (
            product.weights.astype(np.float64)
            if isinstance(product.weights, np.ndarray)
            else add.cast(product.weights, _DOUBLE)
        )
        total = product.restore(add("MatMul", add.cast(product.data, _DOUBLE), wide))
    if not (unit.saturation and _pairs_products(node, data, weights)):
        return total
    # Padding stands for the zero point, so it takes part with that value.
    product = as_product(add, node, x, weights.stored, channels_last=True)
    product = Product(add("Add", product.data, data.zero), product.weights, product.restore)
    fixed = isinstance(product.weights, np.ndarray) and (product.weights.ndim == 2 or kind_of(node) == "Conv")
    lost = _lost_sparsely(add, product) if fixed else _lost_densely(add, product)
    return total if lost is None else add("Add", total, product.restore(add.cast(lost, _DOUBLE)))


def _fits_float32(node: ir.Node, weights: Array) -> bool:
    first = kind_of(node) == "Conv" or node.attributes.get_int("transB")
    axis = 0 if first else 1 if kind_of(node) == "ConvTranspose" else weights.ndim - 1
    others = tuple(each for each in range(weights.ndim) if each != axis or weights.ndim == 1)
    return bool(np.abs(weights).sum(others, np.float64).max(initial=0) * 255 < 2**24)


def _pairs_products(node: ir.Node, data: _Side, weights: _Side) -> bool:
    """Only uint8 x int8 goes through that instruction. Depthwise kernels and ConvInteger's widen first."""
    shape, groups = weights.stored.shape, node.attributes.get_int("group") or 1
    depthwise = kind_of(node) == "Conv" and shape is not None and (shape[0], shape[1]) == (groups, 1)
    return weights.signed and not data.signed and not depthwise and op(node) not in ("ConvInteger", "ConvTranspose")


def _clipping_loss(add: Cursor, pairs: ir.Value) -> ir.Value:
    return add.cast(add("Sub", add("Clip", pairs, *_PAIR), pairs), _INT32)


def _lost_sparsely(add: Cursor, product: Product) -> ir.Value | None:
    """Only pairs of weights that add up to over 128 can saturate. They are few, so only those are computed."""
    weights = np.asarray(product.weights)
    grouped = weights.reshape(-1, *weights.shape[-2:]).swapaxes(1, 2)
    even, odd = grouped[..., : grouped.shape[2] // 2 * 2 : 2], grouped[..., 1::2]
    group, output, pair = np.nonzero(np.abs(even + odd) > 128)
    if not len(pair):
        return None
    groups, outputs, length = grouped.shape
    data = product.data
    if weights.ndim == 3:  # groups side by side
        data = add("Reshape", add("Transpose", data, perm=(0, 2, 1, 3)), int64(0, 0, -1))
    terms = (
        add("Mul", add("Gather", data, group * length + 2 * pair + side, axis=-1), half[group, output, pair])
        for side, half in enumerate((even, odd))
    )
    running = add("CumSum", _clipping_loss(add, add("Add", *terms)), np.int64(-1))
    # Each output's share is a difference of running sums.
    ends = np.searchsorted(group * outputs + output, np.arange(groups * outputs + 1))
    until = [
        add("Mul", add("Gather", running, np.maximum(at - 1, 0), axis=-1), (at > 0).astype(np.int32))
        for at in (ends[1:], ends[:-1])
    ]
    lost = add("Sub", *until)
    return (
        lost
        if weights.ndim == 2
        else add("Transpose", add("Reshape", lost, int64(0, 0, groups, outputs)), perm=(0, 2, 1, 3))
    )


def _lost_densely(add: Cursor, product: Product) -> ir.Value:
    length = add("Slice", add("Shape", product.data, type=INT64), int64(-1), int64(2**62))
    paired = add("Mul", add("Div", length, int64(2)), int64(2))

    def products(side: int) -> ir.Value:
        data, weights = (
            add("Slice", each, int64(side), paired, int64(axis), int64(2))
            for each, axis in ((product.data, -1), (product.weights, -2))
        )
        return add("Mul", add("Unsqueeze", data, int64(-1)), add("Unsqueeze", weights, int64(-3)))

    return add("ReduceSum", _clipping_loss(add, add("Add", products(0), products(1))), int64(-2), keepdims=0)
