"""Rewrite a matrix op on 8-bit inputs so that it computes as an integer kernel does.

The op is one of ONNX's integer ops, or a float op between Q/DQ nodes that a runtime would fuse. Either way, its
products are summed exactly, the bias is added, and the sum is scaled and rounded once. The integers are carried
in floats, for which ONNX Runtime has fast kernels, but only where those hold them exactly.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.grids import Grid, limits
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, int64
from lowcast.graph.integer_ops import can_saturate
from lowcast.graph.ops import BILINEAR, INTEGER_MATRIX, op
from lowcast.graph.qdq import dequantiser_behind, grid_of
from lowcast.graph.qdq_fusion import requantiser_of
from lowcast.runtime.arithmetic.matrices import (
    Operand,
    along_outputs,
    as_product,
    contents,
    kind_of,
    natively,
    output_axis,
)
from lowcast.runtime.arithmetic.saturation import loss_with_any_weights, loss_with_constant_weights
from lowcast.targets.compute import ComputeType

_FLOAT = ir.DataType.FLOAT
_DOUBLE = ir.DataType.DOUBLE
_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_EXACT_IN_FLOAT32 = 2**24


class OperandGrids(NamedTuple):
    data: Grid
    weights: Grid


class Requantiser(NamedTuple):
    """A QuantizeLinear that fuses into the op before it."""

    node: ir.Node
    grid: Grid


@dataclass(frozen=True)
class _Integers:
    """An operand's stored integers as float32, and its zero point, ready to broadcast against them."""

    stored: Operand
    zero: Operand
    signed: bool


def quantised_grids(node: ir.Node) -> OperandGrids | None:
    """Return the grids of a float op's two operands if an integer kernel could take them, or else None."""
    if op(node) not in BILINEAR:
        return None
    weight_source = dequantiser_behind(node.inputs[1])
    data = grid_of(dequantiser_behind(node.inputs[0]))
    weights = grid_of(weight_source)
    if data is None or weights is None or data.dtype not in _BYTES or weights.dtype not in _BYTES:
        return None
    is_scaled = node.attributes.get_float("alpha", 1) != 1 or node.attributes.get_float("beta", 1) != 1
    if is_scaled and walk.operand(node, 2) is not None:
        return None
    if not (data.scale.all() and weights.scale.all()) or data.axis is not None:
        return None
    if weights.axis is not None:  # scales can be taken out of the sums only if they go by output channel
        if weight_source is None or weight_source not in node.predecessors() or weights.block:
            return None
        stored = walk.array_of(weight_source.inputs[0])
        if stored is None or stored.ndim < 2 or weights.axis % stored.ndim != output_axis(node, stored.ndim):
            return None
    return OperandGrids(data, weights)


def quantiser_after(node: ir.Node) -> Requantiser | None:
    """Return the QuantizeLinear that becomes part of the op's kernel, if there is one."""
    quantiser = requantiser_of(node.outputs[0], past_moves=False)
    grid = grid_of(quantiser)
    return None if quantiser is None or grid is None else Requantiser(quantiser, grid)


def rewrite_integers(editor: edit.Editor, node: ir.Node, unit: ComputeType, *, integer_bias: bool) -> None:
    """Replace an integer matrix op, or a float one that has `quantised_grids`, by nodes that compute as `unit` does.

    With `integer_bias`, a float op's bias is rounded to whole steps of the sums.
    """
    add = editor.before(node)
    if op(node) not in INTEGER_MATRIX:
        _rewrite_fused(add, node, unit, integer_bias)
    elif op(node).startswith("QLinear"):
        edit.replace(node, _qlinear_op(add, node, unit))
    else:  # ConvInteger and MatMulInteger give the sums themselves
        data = _given_integers(add, node, at=0, zero_at=2)
        weights = _given_integers(add, node, at=1, zero_at=3)
        edit.replace(node, add.cast(_sums(add, node, data, weights, unit), ir.DataType.INT32))


def _rewrite_fused(add: Cursor, node: ir.Node, unit: ComputeType, integer_bias: bool) -> None:
    """Replace a float op between Q/DQ nodes, and the QuantizeLinear after it if that fuses too."""
    grids = quantised_grids(node)
    assert grids is not None
    requantiser = quantiser_after(node)
    inputs = walk.inputs_of(node)
    data = _recovered_integers(add, inputs[0], grids.data)
    weights = _recovered_integers(add, inputs[1], grids.weights)
    if data.signed:  # runtimes shift int8 activations into uint8, for which x86 has its instruction
        data = _Integers(add("Add", data.stored, np.float32(128)), data.zero + np.float32(128), signed=False)
    total = _sums(add, node, data, weights, unit)

    scale = _scale_of_sums(node, grids)
    if (bias := walk.operand(node, 2)) is not None:
        bias_steps = add("Div", add.cast(bias, _DOUBLE), scale.astype(np.float64))
        if integer_bias:
            bias_steps = add("Round", bias_steps)
        total = add("Add", total, along_outputs(add, node, bias_steps, weights.stored))
    total = add.cast(total, _FLOAT)
    factor = along_outputs(add, node, scale, weights.stored)
    if requantiser is not None:
        steps = add("Mul", total, factor / requantiser.grid.scale.astype(np.float32).reshape(()))
        edit.replace(requantiser.node, _requantised(add, steps, requantiser.grid.zero.reshape(()), unit.ties))
    edit.replace(node, add.cast(add("Mul", total, factor), node.outputs[0].dtype or _FLOAT))


def _scale_of_sums(node: ir.Node, grids: OperandGrids) -> Array:
    """Return the real value of one step of the sums: a scalar, or one for each output channel."""
    scale = np.asarray(grids.data.scale.astype(np.float32).reshape(()) * grids.weights.scale.astype(np.float32).ravel())
    scale = scale * np.float32(node.attributes.get_float("alpha", 1))
    if scale.size == 1:
        return scale.reshape(())
    if op(node) == "ConvTranspose":  # its groups share the weight's output axis
        return np.tile(scale, node.attributes.get_int("group") or 1)
    return scale


def _recovered_integers(add: Cursor, value: ir.Value, grid: Grid) -> _Integers:
    """Find the integers behind a dequantised value: at its DequantizeLinear, or, if it was moved since, by rounding."""
    signed = grid.dtype == np.int8
    producer = value.producer()
    if producer is not None and grid_of(producer) is not None:
        stored = contents(walk.inputs_of(producer)[0])
        zero = grid.spread(grid.zero, stored.shape if isinstance(stored, np.ndarray) else ())
        return _Integers(_cast(add, stored, _FLOAT), zero.astype(np.float32), signed)
    zero = grid.zero.astype(np.float32).reshape(())
    steps = add("Div", add.cast(value, _FLOAT), grid.scale.astype(np.float32))
    return _Integers(add("Add", add("Round", steps), zero), zero, signed)


def _qlinear_op(add: Cursor, node: ir.Node, unit: ComputeType) -> ir.Value:
    """Compute QLinearConv or QLinearMatMul.

    Their inputs are the data, its scale and its zero point; the same three for the weights; the result's scale and
    zero point; and perhaps a bias.
    """
    data = _given_integers(add, node, at=0, zero_at=2)
    weights = _given_integers(add, node, at=3, zero_at=5)
    total = _sums(add, node, data, weights, unit)
    if (bias := walk.operand(node, 8)) is not None:
        total = add("Add", total, along_outputs(add, node, add.cast(bias, _DOUBLE), weights.stored))
    data_scale, weight_scale, result_scale = (_input_as_float(add, node, index) for index in (1, 4, 6))
    factor = along_outputs(add, node, add("Div", add("Mul", data_scale, weight_scale), result_scale), weights.stored)
    steps = add("Mul", add.cast(total, _FLOAT), factor)
    return _requantised(add, steps, walk.inputs_of(node)[7], unit.ties)


def _given_integers(add: Cursor, node: ir.Node, *, at: int, zero_at: int) -> _Integers:
    """Read an integer op's operand and its zero point from the inputs at these positions."""
    stored = _input_as_float(add, node, at)
    zero = _input_as_float(add, node, zero_at)
    is_weights = at != 0
    if is_weights and kind_of(node) == "Conv":  # one zero point for each output channel
        rank = len(stored.shape) if stored.shape else 4
        zero = add("Reshape", zero, int64(-1, *[1] * (rank - 1)))
    elif not is_weights and kind_of(node) == "MatMul" and zero.shape is not None and len(zero.shape) == 1:
        zero = add("Reshape", zero, int64(-1, 1))  # one for each row
    return _Integers(stored, zero, signed=walk.inputs_of(node)[at].dtype == ir.DataType.INT8)


def _input_as_float(add: Cursor, node: ir.Node, index: int) -> Operand:
    """Return one of the node's inputs as float32, or 0 if it is absent."""
    value = walk.operand(node, index)
    return np.zeros((), np.float32) if value is None else _cast(add, contents(value), _FLOAT)


def _cast(add: Cursor, operand: Operand, dtype: ir.DataType) -> Operand:
    if isinstance(operand, np.ndarray):
        return operand.astype(dtype.numpy())
    result = add.cast(operand, dtype)
    result.shape = operand.shape
    return result


def _requantised(add: Cursor, steps: ir.Value, zero: Operand, ties: str) -> ir.Value:
    """Round multiples of the result's scale, add its zero point, and saturate to the zero point's type."""
    dtype = ir.DataType.from_numpy(zero.dtype) if isinstance(zero, np.ndarray) else zero.dtype
    assert dtype is not None
    low, high = map(np.float32, limits(dtype.numpy()))
    shifted = add("Add", _nearest_integers(add, steps, ties), _cast(add, zero, _FLOAT))
    return add.cast(add("Clip", shifted, low, high), dtype)


def _nearest_integers(add: Cursor, steps: ir.Value, ties: str) -> ir.Value:
    if ties == "even":
        return add("Round", steps)
    wide = add.cast(steps, _DOUBLE)  # where adding a half is exact
    by_magnitude = ties in ("away", "zero")
    amount = add("Abs", wide) if by_magnitude else wide
    if ties in ("away", "up"):
        whole = add("Floor", add("Add", amount, np.float64(0.5)))
    else:
        whole = add("Ceil", add("Sub", amount, np.float64(0.5)))
    if by_magnitude:
        whole = add("Mul", whole, add("Sign", wide))
    return add.cast(whole, _FLOAT)


def _sums(add: Cursor, node: ir.Node, data: _Integers, weights: _Integers, unit: ComputeType) -> ir.Value:
    """Apply the op to the integers less their zero points, as `unit` would. The result is in float64."""
    centred_data = _centred(add, data)
    centred_weights = _centred(add, weights)
    if isinstance(centred_data, np.ndarray):
        centred_data = add.constant(centred_data)
    total = _exact_sums(add, node, centred_data, centred_weights)
    if not (unit.saturation and _can_saturate(node, data, weights)):
        return total

    # The kernel multiplies the stored integers. Its padding holds the zero point, so that is added after padding.
    product = as_product(add, node, centred_data, weights.stored, channels_last=op(node) != "ConvInteger")
    product = replace(product, data=add("Add", product.data, data.zero))
    is_matrix = isinstance(product.weights, np.ndarray) and (product.weights.ndim == 2 or kind_of(node) == "Conv")
    if isinstance(product.weights, np.ndarray) and is_matrix and weights.signed:
        loss = loss_with_constant_weights(add, product.data, product.weights)
    else:
        loss = loss_with_any_weights(add, product)
    return total if loss is None else add("Add", total, product.restore(add.cast(loss, _DOUBLE)))


def _centred(add: Cursor, integers: _Integers) -> Operand:
    stored = integers.stored
    if isinstance(stored, np.ndarray) and isinstance(integers.zero, np.ndarray):
        return np.asarray(stored - integers.zero)
    centred = add("Sub", stored, integers.zero)
    centred.shape = ir.Shape(stored.shape) if isinstance(stored, np.ndarray) else stored.shape
    return centred


def _exact_sums(add: Cursor, node: ir.Node, data: ir.Value, weights: Operand) -> ir.Value:
    """Use the op's own float32 kernel where no sum can outgrow it, and a float64 MatMul elsewhere."""
    if isinstance(weights, np.ndarray) and _largest_sum(node, weights) < _EXACT_IN_FLOAT32:
        return add.cast(natively(add, node, data, weights), _DOUBLE)
    product = as_product(add, node, data, weights)
    wide_weights = _cast(add, product.weights, _DOUBLE)
    return product.restore(add("MatMul", add.cast(product.data, _DOUBLE), wide_weights))


def _largest_sum(node: ir.Node, weights: Array) -> float:
    """Return a bound on any partial sum of these weights times 8-bit data."""
    kept = output_axis(node, weights.ndim) if weights.ndim > 1 else None
    summed = tuple(axis for axis in range(weights.ndim) if axis != kept)
    return float(np.abs(weights).sum(summed, np.float64).max(initial=0)) * 255


def _can_saturate(node: ir.Node, data: _Integers, weights: _Integers) -> bool:
    """Only uint8 x int8 goes through the instruction that saturates. Some kernels widen their operands first."""
    if op(node) == "ConvInteger":
        return can_saturate(node)
    shape = weights.stored.shape
    groups = node.attributes.get_int("group") or 1
    is_depthwise = kind_of(node) == "Conv" and shape is not None and (shape[0], shape[1]) == (groups, 1)
    widens_first = is_depthwise or op(node) == "ConvTranspose"
    return weights.signed and not data.signed and not widens_first
