"""The oracle's own kernels, for ops that `onnx.reference` computes too slowly, in float32, or by other rules.

Each computes in the float type of its inputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.graph import windows


@dataclass(frozen=True)
class Call:
    """What a kernel is told beside its inputs."""

    attributes: dict[str, Any]
    opset: int
    nudge: float = 0.0
    """Steps to add before rounding to an integer."""


Kernel = Callable[..., Array]
KERNELS: dict[str, Kernel] = {}
"""By op type. Each serves only nodes with one result."""


def _kernel(*op_types: str) -> Callable[[Kernel], Kernel]:
    def register(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(op_types, function))
        return function

    return register


def _by_channel(vector: Array, like: Array, axis: int = 1) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - axis - 1))


@_kernel("Conv")
def _conv(call: Call, x: Array, weight: Array, bias: Array | None = None) -> Array:
    result = windows.convolve(x, weight, call.attributes)
    return result if bias is None else result + _by_channel(bias, result)


@_kernel("ConvTranspose")
def _conv_transpose(call: Call, x: Array, weight: Array, bias: Array | None = None) -> Array:
    result = windows.convolve_transposed(x, weight, call.attributes)
    return result if bias is None else result + _by_channel(bias, result)


@_kernel("MatMul")
def _matmul(call: Call, first: Array, second: Array) -> Array:
    if first.ndim > 2 and second.ndim == 2 and first.size:  # as one call of BLAS
        return np.asarray(first.reshape(-1, first.shape[-1]) @ second).reshape(*first.shape[:-1], -1)
    return np.asarray(first @ second)


@_kernel("MaxPool")
def _max_pool(call: Call, x: Array) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return windows.pool(x, call.attributes, np.maximum, lowest, lowest)


@_kernel("AveragePool")
def _average_pool(call: Call, x: Array) -> Array:
    ones = np.ones((1, 1, *x.shape[2:]), x.dtype)
    padding = call.attributes.get("count_include_pad", 0)
    return windows.pool(x, call.attributes, np.add, 0, 0) / windows.pool(ones, call.attributes, np.add, padding, 0)


_GRID = 1024  # points for each unit of x; past 6, erf is 1 in float64
_ERF = np.array([math.erf(point / _GRID) for point in range(6 * _GRID + 1)])
_ERF_SLOPE = np.exp(-((np.arange(6 * _GRID + 1) / _GRID) ** 2)) * 2 / math.sqrt(math.pi)


@_kernel("Erf")
def _erf(call: Call, x: Array) -> Array:
    """Taylor's series about the nearest point of a table: right to 1e-13."""
    size = np.minimum(np.abs(x, dtype=np.float64), 6)
    index = np.rint(np.nan_to_num(size) * _GRID).astype(np.intp)
    point = index / _GRID
    step = size - point
    series = _ERF[index] + _ERF_SLOPE[index] * step * (1 - step * (point - step * (2 * point**2 - 1) / 3))
    return np.asarray(np.copysign(series, x), x.dtype)


@_kernel("Gelu")
def _gelu(call: Call, x: Array) -> Array:
    if call.attributes.get("approximate") == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
    return np.asarray(x / 2 * (1 + _erf(call, x / math.sqrt(2))))


@_kernel("Sigmoid")
def _sigmoid(call: Call, x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


@_kernel("LogSoftmax")
def _log_softmax(call: Call, x: Array) -> Array:
    axis = call.attributes.get("axis", -1 if call.opset >= 13 else 1) % x.ndim
    axes = (axis,) if call.opset >= 13 else tuple(range(axis, x.ndim))
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axes, keepdims=True)))


@_kernel("Softmax")
def _softmax(call: Call, x: Array) -> Array:
    return np.asarray(np.exp(_log_softmax(call, x)))


@_kernel("LayerNormalization")
def _layer_norm(call: Call, x: Array, scale: Array, bias: Array | None = None) -> Array:
    result = _rms_norm(call, x - x.mean(_trailing_axes(call, x), keepdims=True), scale)
    return result if bias is None else result + bias


@_kernel("RMSNormalization")
def _rms_norm(call: Call, x: Array, scale: Array) -> Array:
    power = (x * x).mean(_trailing_axes(call, x), keepdims=True)
    return np.asarray(x / np.sqrt(power + call.attributes.get("epsilon", 1e-5)) * scale)


@_kernel("LpNormalization")
def _lp_normalization(call: Call, x: Array) -> Array:
    norm = np.linalg.norm(x, call.attributes.get("p", 2), call.attributes.get("axis", -1), keepdims=True)
    return np.where(norm == 0, 0, x / norm)


def _trailing_axes(call: Call, x: Array) -> tuple[int, ...]:
    return tuple(range(call.attributes.get("axis", -1) % x.ndim, x.ndim))


@_kernel("BatchNormalization")
def _batch_norm(call: Call, x: Array, *statistics: Array) -> Array:
    scale, bias, mean, variance = (_by_channel(each, x) for each in statistics)
    return np.asarray((x - mean) * (scale / np.sqrt(variance + call.attributes.get("epsilon", 1e-5))) + bias)


@_kernel("Pad")
def _pad(call: Call, x: Array, pads: Any = None, fill: Any = None, axes: Any = None) -> Array:
    """Unlike the reference, this takes negative pads, which crop."""
    pads = call.attributes["pads"] if pads is None else pads
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    crop = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)
    if (mode := call.attributes.get("mode", "constant")) != "constant":
        return np.asarray(np.pad(x[crop], np.maximum(widths, 0), mode))
    fill = call.attributes.get("value", 0) if fill is None or not fill.size else fill.item()
    return np.pad(x, np.maximum(widths, 0), constant_values=fill)[crop]


# Shape arithmetic makes up most of some graphs, and these spare it the reference's overhead.
_kernel("Add")(lambda call, first, second: np.asarray(first + second))
_kernel("Sub")(lambda call, first, second: np.asarray(first - second))
_kernel("Mul")(lambda call, first, second: np.asarray(first * second))
_kernel("Concat")(lambda call, *parts: np.concatenate(parts, call.attributes["axis"]))
_kernel("Gather")(lambda call, x, indices: np.asarray(x.take(indices, call.attributes.get("axis", 0))))
_kernel("Transpose")(lambda call, x: x.transpose(call.attributes.get("perm")))


def _centred(integers: Array, zero: Array | None, axis: int) -> Array:
    """Subtract the zero point, in float64, which holds any int32 sum exactly."""
    wide = integers.astype(np.float64)
    if zero is None:
        return wide
    return np.asarray(wide - (_by_channel(zero, wide, axis) if zero.ndim == 1 else zero).astype(np.float64))


@_kernel("GatherElements")
def _gather_elements(call: Call, x: Array, indices: Array) -> Array:
    """ONNX 1.21's reference refuses a negative axis, and indices that are smaller than the data."""
    axis = call.attributes.get("axis", 0) % x.ndim
    covered = tuple(slice(None if each == axis else size) for each, size in enumerate(indices.shape))
    return np.take_along_axis(x[covered], indices, axis)


@_kernel("ConvInteger")
def _conv_integer(call: Call, x: Array, weight: Array, x_zero: Any = None, weight_zero: Any = None) -> Array:
    return _conv(call, _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)).astype(np.int32)


@_kernel("MatMulInteger")
def _matmul_integer(call: Call, a: Array, b: Array, a_zero: Any = None, b_zero: Any = None) -> Array:
    return _matmul(call, _centred(a, a_zero, max(a.ndim - 2, 0)), _centred(b, b_zero, b.ndim - 1)).astype(np.int32)


@_kernel("QLinearConv")
def _qlinear_conv(call: Call, x: Array, x_scale: Array, x_zero: Array, weight: Array, *rest: Array) -> Array:
    weight_scale, weight_zero, scale, zero, *bias = rest
    sums = _conv(call, _centred(x, x_zero, 1), _centred(weight, weight_zero, 0), *bias)
    return _requantised(call, sums * _by_channel(x_scale * weight_scale / scale, sums), zero)


@_kernel("QLinearMatMul")
def _qlinear_matmul(call: Call, a: Array, a_scale: Array, a_zero: Array, b: Array, *rest: Array) -> Array:
    b_scale, b_zero, scale, zero = rest
    by_row = a_scale[:, None] if a_scale.size > 1 and a_scale.ndim == 1 else a_scale
    return _requantised(call, _matmul_integer(call, a, b, a_zero, b_zero) * (by_row * b_scale / scale), zero)


def _requantised(call: Call, steps: Array, zero: Array) -> Array:
    limits = np.iinfo(zero.dtype)
    return np.asarray(np.clip(np.rint(steps + call.nudge) + zero, limits.min, limits.max), zero.dtype)
