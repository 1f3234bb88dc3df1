"""Convolution and pooling on arrays laid out as [batch, channels, *space], in the arrays' own type."""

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
    """Each field has one entry for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, attributes: Mapping[str, Any], kernel: Sequence[int], space: Sequence[int]) -> "Window":
        """From attributes named as in ONNX."""
        rank = len(kernel)
        if list(attributes.get("kernel_shape", kernel)) != list(kernel) or len(space) != rank:
            raise ValueError(f"a kernel of shape {list(kernel)} does not fit the node's attributes or its input")
        strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
        pads = attributes.get("pads") or [0] * 2 * rank
        window = cls(kernel, strides, dilations, list(zip(pads[:rank], pads[rank:], strict=True)))
        if not (mode := attributes.get("auto_pad", "NOTSET")).startswith("SAME"):
            return window
        sizes = zip(space, strides, window.spans, strict=True)
        totals = [max((math.ceil(size / stride) - 1) * stride + span - size, 0) for size, stride, span in sizes]
        return cls(kernel, strides, dilations, [_halves(total, mode) for total in totals])

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def extents(self, space: Sequence[int], *, ceil: bool = False) -> list[int]:
        """The result's spatial shape."""
        found = []
        for size, (before, after), stride, span in zip(space, self.pads, self.strides, self.spans, strict=True):
            count = (math.ceil if ceil else math.floor)((size + before + after - span) / stride) + 1
            found.append(count - 1 if ceil and (count - 1) * stride >= size + before else count)
        if min(found) < 1:
            raise ValueError(f"a kernel of shape {list(self.kernel)} is larger than its input")
        return found

    def taps(self, extents: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """For each position in the kernel, the index of what it meets in the padded input."""
        for offsets in itertools.product(*map(range, self.kernel)):
            axes = zip(offsets, self.dilations, self.strides, extents, strict=True)
            yield (..., *(slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, gap, step, count in axes))

    def padded(self, x: Array, fill: float = 0) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *self.pads], constant_values=fill) if np.any(self.pads) else x


def columns(x: Array, window: Window, groups: int, fill: float = 0) -> Array:
    """What each output position reads: [batch, groups, channels of a group x kernel, positions]."""
    extents, padded = window.extents(x.shape[2:]), window.padded(x, fill)
    taps = [padded[index] for index in window.taps(extents)]
    stacked = taps[0] if len(taps) == 1 else np.stack(taps, axis=2)
    return stacked.reshape(len(x), groups, x.shape[1] // groups * len(taps), math.prod(extents))


def convolve(x: Array, weight: Array, attributes: Mapping[str, Any], product: Product = np.matmul) -> Array:
    window, groups = Window.of(attributes, weight.shape[2:], x.shape[2:]), attributes.get("group", 1)
    result = product(weight.reshape(groups, len(weight) // groups, -1), columns(x, window, groups))
    return result.reshape(len(x), len(weight), *window.extents(x.shape[2:]))


def convolve_transposed(x: Array, weight: Array, attributes: Mapping[str, Any]) -> Array:
    space, groups = x.shape[2:], attributes.get("group", 1)
    window = Window.of({**attributes, "auto_pad": "NOTSET"}, weight.shape[2:], space)
    extra = attributes.get("output_padding") or [0] * len(space)
    full = [(n - 1) * s + span + e for n, s, span, e in zip(space, window.strides, window.spans, extra, strict=True)]
    mode, wanted, pads = attributes.get("auto_pad", "NOTSET"), attributes.get("output_shape"), window.pads
    if wanted is None and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(space, window.strides, strict=True)]
    if wanted is not None:
        wanted = wanted[-len(space) :]
        full = [max(sizes) for sizes in zip(full, wanted, strict=True)]
        pads = [_halves(size - kept, mode) for size, kept in zip(full, wanted, strict=True)]
    channels = groups * weight.shape[1]
    matrix = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
    shares = (matrix @ x.reshape(len(x), groups, -1, math.prod(space))).reshape(len(x), channels, -1, *space)
    result = np.zeros((len(x), channels, *full), shares.dtype)
    for position, index in enumerate(window.taps(space)):
        result[index] += shares[:, :, position]
    inside = [slice(before, size - after) for size, (before, after) in zip(full, pads, strict=True)]
    return result[(slice(None), slice(None), *inside)]


def pool(x: Array, attributes: Mapping[str, Any], combine: np.ufunc, pad: float, neutral: float) -> Array:
    """Padding holds `pad`. What `ceil_mode` reaches beyond the padding holds `neutral`."""
    window = Window.of(attributes, attributes["kernel_shape"], x.shape[2:])
    extents = window.extents(x.shape[2:], ceil=bool(attributes.get("ceil_mode")))
    overhang = [(0, stride) for stride in window.strides]
    padded = np.pad(window.padded(x, pad), [(0, 0), (0, 0), *overhang], constant_values=neutral)
    result = np.full((*x.shape[:2], *extents), neutral, x.dtype)
    for index in window.taps(extents):
        combine(result, padded[index], out=result)
    return result


def _halves(total: int, mode: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if mode == "SAME_UPPER" else (total - total // 2, total // 2)
