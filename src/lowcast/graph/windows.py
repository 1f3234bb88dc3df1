"""Convolution and pooling in NumPy, on arrays laid out as [batch, channels, *space], in the arrays' own type.

Each position in a kernel is called a tap. What one tap meets as the window slides is a strided slice of the padded
input, so every op here is a loop over the taps and none is a loop over the result.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array

Product = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Window:
    """The geometry of a sliding window. Each field has one entry for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, attributes: Mapping[str, Any], kernel: Sequence[int], space: Sequence[int]) -> "Window":
        """Read a node's attributes, named as in ONNX, for an input whose spatial shape is `space`."""
        rank = len(kernel)
        if list(attributes.get("kernel_shape", kernel)) != list(kernel) or len(space) != rank:
            raise ValueError(f"a kernel of shape {list(kernel)} does not fit the node's attributes or its input")
        strides = attributes.get("strides") or [1] * rank
        dilations = attributes.get("dilations") or [1] * rank
        pads = attributes.get("pads") or [0] * 2 * rank
        window = cls(kernel, strides, dilations, list(zip(pads[:rank], pads[rank:], strict=True)))
        mode = attributes.get("auto_pad", "NOTSET")
        if not mode.startswith("SAME"):
            return window
        automatic = []
        for size, stride, span in zip(space, strides, window.spans, strict=True):
            reached = (math.ceil(size / stride) - 1) * stride + span
            automatic.append(_split_padding(max(reached - size, 0), mode))
        return cls(kernel, strides, dilations, automatic)

    @property
    def spans(self) -> list[int]:
        """How many elements the dilated kernel stretches over."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def extents(self, space: Sequence[int], *, ceil: bool = False) -> list[int]:
        """Return the spatial shape of the result. `ceil` is a pool's ceil_mode."""
        found = []
        for size, (before, after), stride, span in zip(space, self.pads, self.strides, self.spans, strict=True):
            steps = (size + before + after - span) / stride
            count = (math.ceil(steps) if ceil else math.floor(steps)) + 1
            if ceil and (count - 1) * stride >= size + before:  # no window may start beyond the input
                count -= 1
            found.append(count)
        if min(found) < 1:
            raise ValueError(f"a kernel of shape {list(self.kernel)} is larger than its input")
        return found

    def taps(self, extents: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """For each position in the kernel, yield the index of all that it meets in the padded input."""
        for position in itertools.product(*map(range, self.kernel)):
            slices = []
            for offset, dilation, stride, count in zip(position, self.dilations, self.strides, extents, strict=True):
                start = offset * dilation
                slices.append(slice(start, start + (count - 1) * stride + 1, stride))
            yield (..., *slices)

    def padded(self, x: Array, fill: float = 0) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *self.pads], constant_values=fill) if np.any(self.pads) else x


def columns(x: Array, window: Window, groups: int, fill: float = 0) -> Array:
    """Gather what each output position reads (im2col): [batch, groups, channels of a group x taps, positions]."""
    extents = window.extents(x.shape[2:])
    padded = window.padded(x, fill)
    taps = [padded[index] for index in window.taps(extents)]
    stacked = taps[0] if len(taps) == 1 else np.stack(taps, axis=2)
    return stacked.reshape(len(x), groups, x.shape[1] // groups * len(taps), math.prod(extents))


def convolve(x: Array, weight: Array, attributes: Mapping[str, Any], product: Product = np.matmul) -> Array:
    """Compute ONNX's Conv without a bias, as one matrix `product` of the weight and the input's columns."""
    window = Window.of(attributes, weight.shape[2:], x.shape[2:])
    groups = attributes.get("group", 1)
    result = product(weight.reshape(groups, len(weight) // groups, -1), columns(x, window, groups))
    return result.reshape(len(x), len(weight), *window.extents(x.shape[2:]))


def convolve_transposed(x: Array, weight: Array, attributes: Mapping[str, Any]) -> Array:
    """Compute ONNX's ConvTranspose without a bias: each tap adds its share to a canvas, whose padding is cut off."""
    space = x.shape[2:]
    groups = attributes.get("group", 1)
    window = Window.of({**attributes, "auto_pad": "NOTSET"}, weight.shape[2:], space)
    output_padding = attributes.get("output_padding") or [0] * len(space)
    canvas = [
        (size - 1) * stride + span + extra
        for size, stride, span, extra in zip(space, window.strides, window.spans, output_padding, strict=True)
    ]

    pads = window.pads
    mode = attributes.get("auto_pad", "NOTSET")
    wanted = attributes.get("output_shape")
    if wanted is None and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(space, window.strides, strict=True)]
    if wanted is not None:  # the padding then follows from the shape
        wanted = wanted[-len(space) :]
        canvas = [max(sizes) for sizes in zip(canvas, wanted, strict=True)]
        pads = [_split_padding(size - kept, mode) for size, kept in zip(canvas, wanted, strict=True)]

    channels = groups * weight.shape[1]
    matrix = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
    shares = (matrix @ x.reshape(len(x), groups, -1, math.prod(space))).reshape(len(x), channels, -1, *space)
    result = np.zeros((len(x), channels, *canvas), shares.dtype)
    for tap, index in enumerate(window.taps(space)):
        result[index] += shares[:, :, tap]
    inside = [slice(before, size - after) for size, (before, after) in zip(canvas, pads, strict=True)]
    return result[(slice(None), slice(None), *inside)]


def pool(x: Array, attributes: Mapping[str, Any], combine: np.ufunc, pad: float, neutral: float) -> Array:
    """Reduce each window with `combine`, whose identity is `neutral`.

    The padding holds `pad`. What ceil_mode reaches beyond the padding holds `neutral`.
    """
    window = Window.of(attributes, attributes["kernel_shape"], x.shape[2:])
    extents = window.extents(x.shape[2:], ceil=bool(attributes.get("ceil_mode")))
    overhang = [(0, stride) for stride in window.strides]
    padded = np.pad(window.padded(x, pad), [(0, 0), (0, 0), *overhang], constant_values=neutral)
    result = np.full((*x.shape[:2], *extents), neutral, x.dtype)
    for index in window.taps(extents):
        combine(result, padded[index], out=result)
    return result


def _split_padding(total: int, mode: str) -> tuple[int, int]:
    """Split padding between the start and the end of an axis. The odd element goes last only for SAME_UPPER."""
    less = total // 2
    more = total - less
    return (less, more) if mode == "SAME_UPPER" else (more, less)
