"""Convolutions and matrix products that TVM lacks: the integer ones, DeformConv, and Col2Im."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from lowcast.extensions.plugins.generate.definitions.building import (
    Attributes,
    Expr,
    Tensor,
    flat,
    guarded,
    index,
    is_within,
    number,
    trusted,
)
from lowcast.extensions.plugins.spec import UnsupportedError


@dataclass(frozen=True)
class _Window:
    """How a kernel slides over the spatial axes of an image."""

    kernel: Sequence[Expr]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Expr]
    """The padding at the start of each axis."""
    padded: Sequence[Expr]
    places: Sequence[Expr]
    """How many places the kernel takes along each axis."""

    @classmethod
    def over(cls, image: Sequence[Expr], kernel: Sequence[Expr], attributes: Attributes) -> "_Window":
        rank, rule = len(image), attributes.get("auto_pad", "NOTSET")
        strides, dilations = attributes.get("strides", [1] * rank), attributes.get("dilations", [1] * rank)
        pads = attributes.get("pads", [0] * 2 * rank)
        before, padded, places = [], [], []
        for axis, (size, stride) in enumerate(zip(image, strides, strict=True)):
            span = (kernel[axis] - 1) * dilations[axis] + 1
            if rule.startswith("SAME"):
                padding = tirx.max((size - 1) // stride * stride + span - size, index(0))
                before.append(padding // 2 if rule == "SAME_UPPER" else padding - padding // 2)
            else:
                padding = pads[axis] + pads[axis + rank]
                before.append(pads[axis])
            padded.append(size + padding)
            places.append((size + padding - span) // stride + 1)
        return cls(kernel, strides, dilations, before, padded, places)

    def taps(self) -> list[Expr]:
        """New reduction axes over the kernel."""
        return [te.reduce_axis((0, size)) for size in self.kernel]

    def in_padded(self, place: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        """Where a tap of the kernel lies in the padded image."""
        steps = zip(place, self.strides, tap, self.dilations, strict=True)
        return [at * stride + offset * dilation for at, stride, offset, dilation in steps]

    def in_image(self, padded: Sequence[Expr]) -> list[Expr]:
        return [at - pad for at, pad in zip(padded, self.before, strict=True)]


def conv_integer(attributes: Attributes, x: Tensor, w: Tensor, x_zero: Tensor = None, w_zero: Tensor = None) -> Tensor:
    window = _Window.over(x.shape[2:], w.shape[2:], attributes)

    def padded_element(row: Expr, channel: Expr, *at: Expr) -> Expr:
        source = window.in_image(at)
        centred = _centred(x(row, channel, *source), x_zero, channel)
        return tirx.if_then_else(is_within(source, x.shape[2:]), centred, tirx.const(0, "int32"))

    padded = te.compute([*x.shape[:2], *window.padded], lambda *at: padded_element(*at))
    channel, taps = te.reduce_axis((0, w.shape[1])), window.taps()

    def element(row: Expr, feature: Expr, *place: Expr) -> Expr:
        pixel = padded(row, _first_channel(attributes, w, feature) + channel, *window.in_padded(place, taps))
        return te.sum(pixel * _centred(w(feature, channel, *taps), w_zero, feature), [channel, *taps])

    return te.compute([x.shape[0], w.shape[0], *window.places], lambda *at: element(*at))


def qlinear_conv(attributes: Attributes, *operands: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = operands[:8]
    bias = operands[8] if len(operands) > 8 else None
    sums = conv_integer(attributes, x, w, x_zero, w_zero)

    def element(*at: Expr) -> Expr:
        total = sums(*at) if bias is None else sums(*at) + bias(at[1])
        return _requantised(total, _parameter(x_scale) * _parameter(w_scale, at[1]), y_scale, y_zero)

    return te.compute(sums.shape, element)


def qlinear_matmul(_: Attributes, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    if min(a.ndim, b.ndim) < 2:
        raise UnsupportedError("it is a QLinearMatMul of a vector")
    stacks = itertools.zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=index(1))
    shape = [*reversed([right if _is_one(left) else left for left, right in stacks]), a.shape[-2], b.shape[-1]]
    along = te.reduce_axis((0, a.shape[-1]))

    def total(*at: Expr) -> Expr:
        left = _centred(a(*_broadcast(a, at), at[-2], along), a_zero, at[-2])
        right = _centred(b(*_broadcast(b, at), along, at[-1]), b_zero, at[-1])
        return te.sum(left * right, along)

    sums = te.compute(shape, total)

    def element(*at: Expr) -> Expr:
        return _requantised(sums(*at), _parameter(a_scale, at[-2]) * _parameter(b_scale, at[-1]), y_scale, y_zero)

    return te.compute(shape, element)


def deform_conv(
    attributes: Attributes, x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor = None, mask: Tensor = None
) -> Tensor:
    """The image is first sampled at every tap of every place, and those samples are then multiplied by the weights."""
    window, rank = _Window.over(x.shape[2:], w.shape[2:], attributes), x.ndim - 2
    channels_in_group = x.shape[1] // attributes.get("offset_group", 1)

    def sample(row: Expr, channel: Expr, *tap_and_place: Expr) -> Expr:
        tap, place = tap_and_place[:rank], tap_and_place[rank:]
        number = channel // channels_in_group * math.prod(window.kernel) + flat(tap, window.kernel)
        regular = window.in_image(window.in_padded(place, tap))
        batch, *there = map(guarded, (row, *place))
        point = [at.astype(x.dtype) + offsets(batch, number * rank + axis, *there) for axis, at in enumerate(regular)]
        value = _interpolated(x, [row, channel], point)
        return value if mask is None else value * mask(batch, number, *there)

    samples = te.compute([*x.shape[:2], *window.kernel, *window.places], lambda *at: sample(*at))
    channel, taps = te.reduce_axis((0, w.shape[1])), window.taps()

    def total(row: Expr, feature: Expr, *place: Expr) -> Expr:
        pixel = samples(row, _first_channel(attributes, w, feature) + channel, *taps, *place)
        return te.sum(pixel * w(feature, channel, *taps), [channel, *taps])

    sums = te.compute([x.shape[0], w.shape[0], *window.places], lambda *at: total(*at))
    return sums if bias is None else te.compute(sums.shape, lambda *at: sums(*at) + bias(at[1]))


def col2im(attributes: Attributes, columns: Tensor, image_sizes: list[Any], block: list[Any]) -> Tensor:
    """Each pixel adds up the taps that fall on it, so that no two threads write the same one."""
    image = [index(0) + size for size in image_sizes]
    window = _Window.over(image, [index(number(size, "Col2Im's block")) for size in block], attributes)
    taps, block_size = window.taps(), math.prod(window.kernel)

    def element(row: Expr, channel: Expr, *pixel: Expr) -> Expr:
        place, on_a_stride = [], []
        for axis, stride in enumerate(window.strides):
            distance = pixel[axis] + window.before[axis] - taps[axis] * window.dilations[axis]
            place.append(distance // stride)
            on_a_stride.append(tirx.EQ(distance % stride, index(0)))
        value = columns(row, channel * block_size + flat(taps, window.kernel), guarded(flat(place, window.places)))
        falls_here = tirx.all(is_within(place, window.places), *on_a_stride)
        return te.sum(tirx.if_then_else(falls_here, value, tirx.const(0, columns.dtype)), taps)

    return te.compute([columns.shape[0], columns.shape[1] // block_size, *image], lambda *at: element(*at))


def _interpolated(x: Tensor, leading: Sequence[Expr], point: Sequence[Expr]) -> Expr:
    """Linear interpolation along each remaining axis, with zeros beyond the edges."""
    if not point:
        return x(*leading)
    size, zero = x.shape[len(leading)], tirx.const(0, x.dtype)
    below = tirx.floor(point[0])
    total = zero
    for neighbour, weight in ((below, 1 - (point[0] - below)), (below + 1, point[0] - below)):
        at = tirx.max(tirx.min(neighbour.astype("int64"), size - 1), index(0))
        value = _interpolated(x, [*leading, trusted(at)], point[1:])
        total += tirx.Select(is_within([neighbour], [size.astype(x.dtype)]), weight * value, zero)
    return total


def _first_channel(attributes: Attributes, w: Tensor, feature: Expr) -> Expr:
    """The first input channel of the group to which an output channel belongs."""
    groups = attributes.get("group", 1)
    return index(0) if groups == 1 else feature // (w.shape[0] // groups) * w.shape[1]


def _parameter(values: Tensor, channel: Expr = None) -> Expr:
    """A scale or a zero point, which is for the whole tensor or for each channel."""
    if all(map(_is_one, values.shape)):
        return values(*[index(0)] * values.ndim)
    if values.ndim > 1 or channel is None:
        raise UnsupportedError("its scales or zero points are neither one for the tensor nor one for each channel")
    return values(channel)


def _centred(value: Expr, zero: Tensor | None, channel: Expr) -> Expr:
    return value.astype("int32") if zero is None else value.astype("int32") - _parameter(zero, channel).astype("int32")


def _requantised(total: Expr, scale: Expr, y_scale: Tensor, y_zero: Tensor) -> Expr:
    limits = np.iinfo(str(y_zero.dtype))
    steps = tirx.round(total.astype("float32") * (scale / _parameter(y_scale))) + _parameter(y_zero).astype("float32")
    return tirx.min(tirx.max(steps, float(limits.min)), float(limits.max)).astype(y_zero.dtype)


def _broadcast(matrices: Tensor, at: Sequence[Expr]) -> list[Expr]:
    """Which of a stack of matrices belongs to an element of the result."""
    stack = zip(matrices.shape[:-2], at[len(at) - matrices.ndim : -2], strict=True)
    return [index(0) if _is_one(size) else guarded(each) for size, each in stack]


def _is_one(size: Expr) -> bool:
    return isinstance(size, tirx.IntImm) and size.value == 1
