"""Fourier transforms, as sums over the roots of unity. They take quadratic time, which suits the frames of audio."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from lowcast.extensions.plugins.generate.definitions.building import Attributes, Expr, Tensor, index, number, with_item

_LARGEST_MATRIX = 1024  # the length up to which the roots are laid out as a matrix, whose rows vectorise

Sample = Callable[[Sequence[Expr], Expr, int], Expr]
"""Takes the result's coordinates, a position along the transformed axis, and 0 or 1 for the real or imaginary part."""


@dataclass(frozen=True)
class _Transform:
    shape: Sequence[Expr]
    """Of the result, without the axis of real and imaginary parts."""
    axis: int
    period: Expr
    terms: Expr
    """How many samples there are to add up. The rest of the period is zeros."""
    is_complex: bool
    is_inverse: bool = False

    def part(self, sample: Sample, part: int, dtype: Any) -> Tensor:
        """The real or the imaginary part of the result, with no scaling."""
        cosine, sine = self._roots(tirx.cos, dtype), self._roots(tirx.sin, dtype)
        along = te.reduce_axis((0, self.terms))

        def element(*at: Expr) -> Expr:
            cos, sin = cosine(along, at[self.axis]), sine(along, at[self.axis])
            term = sample(at, along, 0) * (sin if part else cos)
            if self.is_complex:
                term += sample(at, along, 1) * (cos if part else -sin)
            return te.sum(term, along)

        return te.compute(self.shape, element)

    def _roots(self, function: Callable[[Expr], Expr], dtype: Any) -> Callable[[Expr, Expr], Expr]:
        """One part of the root of unity, for a position and a frequency."""
        step = tirx.const(math.tau if self.is_inverse else -math.tau, "float64") / self.period.astype("float64")
        circle = te.compute([self.period], lambda at: function(at.astype("float64") * step).astype(dtype))

        def root(position: Expr, frequency: Expr) -> Expr:
            return circle(position * frequency % self.period)

        if isinstance(self.period, tirx.IntImm) and self.period.value <= _LARGEST_MATRIX:
            matrix: Tensor = te.compute([self.terms, self.shape[self.axis]], root)
            return lambda position, frequency: matrix(position, frequency)
        return root


def dft(attributes: Attributes, x: Tensor, length: Any = None, along: Any = None) -> Tensor:
    # Before opset 20 the axis is an attribute, which the importer fills in with its default.
    axis = (attributes.get("axis", -2) if along is None else number(along, "DFT's axis")) % x.ndim
    inverse, onesided = bool(attributes.get("inverse")), bool(attributes.get("onesided"))
    given, to_real = x.shape[axis], inverse and onesided
    period = 2 * (given - 1) if to_real else given
    if length is not None:
        period = index(number(length, "DFT's length"))
    half = period // 2 + 1
    transform = _Transform(
        shape=with_item(x.shape[:-1], axis, half if onesided and not inverse else period),
        axis=axis,
        period=period,
        terms=tirx.min(given, half if to_real else period),
        is_complex=_is_complex(x),
        is_inverse=inverse,
    )

    def sample(at: Sequence[Expr], position: Expr, part: int) -> Expr:
        value = x(*with_item(at, axis, position), part)
        if not to_real:
            return value
        # Each frequency stands for its mirror image too, unless it is its own.
        return tirx.Select(tirx.all(position > 0, 2 * position < period), value + value, value)

    parts = [transform.part(sample, part, x.dtype) for part in range(1 if to_real else 2)]
    return _interleaved(parts, period if inverse else index(1))


def stft(attributes: Attributes, signal: Tensor, hop: Any, window: Tensor = None, length: Any = None) -> Tensor:
    step = number(hop, "STFT's step")
    period = signal.shape[1] if window is None else window.shape[0]
    if length is not None:
        period = index(number(length, "STFT's frame length"))
    frames = (signal.shape[1] - period) // step + 1
    frequencies = period // 2 + 1 if attributes.get("onesided", 1) else period
    transform = _Transform([signal.shape[0], frames, frequencies], 2, period, period, _is_complex(signal))

    def sample(at: Sequence[Expr], position: Expr, part: int) -> Expr:
        value = signal(at[0], at[1] * step + position, part)
        return value if window is None else value * window(position)

    return _interleaved([transform.part(sample, part, signal.dtype) for part in range(2)], index(1))


def _is_complex(x: Tensor) -> bool:
    return number(x.shape[-1], "whether the signal is complex") == 2


def _interleaved(parts: Sequence[Tensor], divisor: Expr) -> Tensor:
    def element(*at: Expr) -> Expr:
        chosen = tirx.Select(tirx.EQ(at[-1], index(0)), parts[0](*at[:-1]), parts[-1](*at[:-1]))
        return chosen / divisor.astype(parts[0].dtype)

    return te.compute([*parts[0].shape, index(len(parts))], element)
