"""A part of an output that is held to the tolerance by itself, and the sums that comparing it gives.

Besides its `Agreement`, a part keeps the signal and the noise of each channel and of each row of a batch. The floors
are measured on those.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lowcast.evaluate.agreement import Agreement
from lowcast.formats.arrays import Array

LONGEST_AXIS = 1 << 16
"""A longer axis holds positions, as of audio, and not channels."""

_CHUNK = 1 << 16  # elements widened to float64 at a time, so that the copies stay in cache
_MOST_LISTED = 4


@dataclass(frozen=True)
class Part:
    """Some indices of one axis of an output."""

    axis: int
    indices: Array

    def of(self, array: Array) -> Array:
        return array.take(self.indices, self.axis)

    def spelled(self, output: str) -> str:
        """Name the part as NumPy would select it, such as y[:, 4:8]."""
        first, last, count = int(self.indices[0]), int(self.indices[-1]), len(self.indices)
        steps = np.unique(np.diff(self.indices)).tolist()
        if count == 1:
            index = str(first)
        elif steps == [1]:
            index = f"{first}:{last + 1}"
        elif count <= _MOST_LISTED:
            index = str(self.indices.tolist())
        elif len(steps) == 1:
            index = f"{first}:{last + 1}:{steps[0]}"
        else:
            index = f"[{first}, {self.indices[1]}, ... {count} in all]"
        return subscripted(output, self.axis, index)


def subscripted(output: str, axis: int, index: object) -> str:
    return f"{output}[{':, ' * axis}{index}]"


@dataclass(frozen=True)
class Level:
    """How loud a part usually is in the reference. A quiet sample or channel may have the noise of a usual one."""

    power: float
    """The mean square of an element."""
    lump: float
    """The square of the elements that hold the energy. Where few do, as among probabilities, errors are that large."""
    probabilities: bool = False
    """Whether all elements lie between 0 and 1."""
    has_zeros: bool = False
    """Whether some elements are exactly zero, as after a Relu, so that noise may well make others so."""

    @classmethod
    def of(cls, array: Array) -> "Level":
        least, most = float(array.min(initial=0)), float(array.max(initial=0))
        peak = max(-least, most)
        if not peak:
            return cls(0.0, 0.0, probabilities=True, has_zeros=bool(array.size))
        flat = array.reshape(-1)
        energy = fourths = 0.0
        for start in range(0, flat.size, _CHUNK):
            squares = np.square(flat[start : start + _CHUNK].astype(np.float64) / peak)
            energy += float(squares.sum())
            fourths += float(np.einsum("i,i->", squares, squares))
        power, lump = peak * peak * energy / array.size, peak * peak * fourths / energy
        return cls(power, lump, probabilities=least >= 0 and most <= 1, has_zeros=not array.all())

    @classmethod
    def usual(cls, levels: Sequence["Level"]) -> "Level":
        """The upper quartile, which one loud sample cannot move. Probabilities have one scale, however rare a hit."""
        powers = [level.power for level in levels if level.power] or [0.0]
        lumps = [level.lump for level in levels if level.power] or [0.0]
        has_zeros = any(level.has_zeros for level in levels)
        if all(level.probabilities for level in levels):
            return cls(float(np.mean(powers)), max(lumps), probabilities=True, has_zeros=has_zeros)
        power, lump = np.quantile([powers, lumps], 0.75, axis=1, method="lower").tolist()
        return cls(power, lump, has_zeros=has_zeros)


@dataclass(frozen=True)
class Slices:
    """The signal and the noise at each index of one axis. They are float32, since every trial's score is kept."""

    axis: int
    signal: Array
    noise: Array
    elements: int
    """In each slice."""
    indices: Array | None = None
    """Where the slices lie in the output, if the part does not span the axis."""

    @classmethod
    def of_whole(cls, agreement: Agreement) -> "Slices":
        """One slice that is the whole part."""
        return cls(0, np.array([agreement.signal]), np.array([agreement.noise]), agreement.elements)

    def __add__(self, other: "Slices") -> "Slices":
        with np.errstate(over="ignore"):
            signal, noise = self.signal + other.signal, self.noise + other.noise
        return Slices(self.axis, signal, noise, self.elements + other.elements, self.indices)


@dataclass(frozen=True)
class PartAgreement:
    output: str
    agreement: Agreement
    usual: Level | None = None
    """None where nothing is known of the reference beyond this agreement."""
    channels: Sequence[Slices] = field(default_factory=list)
    """One for each axis of fixed size. They pool over samples."""
    rows: Slices | None = None
    """The first axis, which may hold a batch. It does not pool."""

    def __add__(self, other: "PartAgreement") -> "PartAgreement":
        by_axis = {each.axis: each for each in self.channels}
        for theirs in other.channels:
            by_axis[theirs.axis] = by_axis[theirs.axis] + theirs if theirs.axis in by_axis else theirs
        channels = list(by_axis.values())
        return PartAgreement(self.output, self.agreement + other.agreement, self.usual or other.usual, channels)

    @property
    def signal(self) -> float:
        """What its noise is held against. On a few samples a small part may be quiet by chance."""
        usual = 0.0 if self.usual is None else self.usual.power * self.agreement.elements
        return max(self.agreement.signal, usual / 2)

    @property
    def relative_noise(self) -> float:
        return replace(self.agreement, signal=self.signal).relative_noise

    def as_if_exact(self) -> "PartAgreement":
        channels = [replace(each, noise=np.zeros_like(each.noise)) for each in self.channels]
        return PartAgreement(self.output, self.agreement.as_if_exact(), self.usual, channels)


def compare_part(
    output: str, want: Array, got: Array, usual: Level | None, channel_axes: Collection[int], part: Part | None = None
) -> PartAgreement:
    """Compare two tensors of one shape, or a part of them."""
    if part is not None:
        want, got = part.of(want), part.of(got)
    axes = {axis for axis in channel_axes if want.shape[axis] > 1}
    has_rows = want.ndim > 0 and want.shape[0] > 1
    wanted = [axis for axis in sorted(axes | {0} if has_rows else axes) if want.shape[axis] <= LONGEST_AXIS]
    if not wanted or not want.size:
        return PartAgreement(output, Agreement.between(want, got), usual)
    agreement, sums = _sums(want, got, wanted)
    slices = {}
    for axis, (signal, noise) in sums.items():
        indices = part.indices if part is not None and part.axis == axis else None
        with np.errstate(over="ignore"):
            narrow = signal.astype(np.float32), noise.astype(np.float32)
        slices[axis] = Slices(axis, *narrow, want.size // want.shape[axis], indices)
    channels = [each for axis, each in slices.items() if axis in axes]
    return PartAgreement(output, agreement, usual, channels, slices.get(0) if has_rows else None)


def _sums(want: Array, got: Array, axes: Sequence[int]) -> tuple[Agreement, Mapping[int, Array]]:
    """Return the agreement, and for each axis the signal and noise of its slices, in one pass over the tensors."""
    width = want.shape[-1]
    lines_wanted, lines_got = want.reshape(-1, width), got.reshape(-1, width)
    by_line, by_column = np.zeros((2, len(lines_wanted))), np.zeros((2, width))
    energy = dot = largest = 0.0
    all_finite = True
    step = max(_CHUNK // width, 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(lines_wanted), step):
            lines = slice(start, start + step)
            signal, error = lines_wanted[lines].astype(np.float64), lines_got[lines].astype(np.float64)
            energy += float(np.einsum("ij,ij->", error, error))
            dot += float(np.einsum("ij,ij->", signal, error))
            error -= signal
            peak = max(float(error.max()), -float(error.min()))
            if not math.isfinite(peak):
                all_finite = False
                finite = np.isfinite(error)
                signal, error = np.where(finite, signal, 0), np.where(finite, error, 0)
            largest = max(largest, peak)
            for row, values in enumerate((signal, error)):
                values *= values
                by_line[row, lines] = values.sum(1)
                by_column[row] += values.sum(0)
    leading = by_line.reshape(2, *want.shape[:-1])
    sums = {want.ndim - 1: by_column}
    for axis in range(want.ndim - 1):
        sums[axis] = leading.sum(tuple(1 + each for each in range(want.ndim - 1) if each != axis))
    total, noise = by_line.sum(1).tolist()
    agreement = Agreement(total, noise, energy, dot, largest, want.size)
    if not all_finite:  # NaN and infinity must be counted
        agreement = Agreement.between(want, got)
    return agreement, {axis: sums[axis] for axis in axes}
