"""Find the fields of an output: sets of channels, on any axis, whose scale is far from that of the others.

Boxes beside scores are the usual case. Channels are sorted by their root mean square in the reference, and cut into
bands wherever that falls steeply. A channel may also be small for reasons that make no field of it:

- A rare class has a small probability. So all channels that lie between 0 and 1 count as one.
- A unit is nearly dead. It is then mostly zero, or it is one of a few strays on a long axis.
- A logit happens to lie near zero. It then varies as much as the others do.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lowcast.evaluate.kinds.parts import LONGEST_AXIS, Part
from lowcast.formats.arrays import Array

_STEEP = 5.0  # a fall from one channel to the next that starts a field
_GRADUAL = 8.0  # a fall from the middle of a field that starts the next
_BEYOND_CHANCE = 100.0  # a fall that no logit near zero explains
_FEWEST_VALUES = 4  # in a channel, for its scale to be known
_SHARE_APART, _SHARE_ADJOINING = 1 / 64, 1 / 8  # of the axis, for a field with and without a steep fall before it
_NEARLY_DEAD = 0.25  # times as often nonzero as the liveliest channel


@dataclass(frozen=True)
class _Channels:
    """Statistics of the reference for each index of one axis."""

    count: int
    total: Array
    squares: Array
    nonzero: Array
    least: Array
    most: Array

    @classmethod
    def of(cls, array: Array, axis: int) -> "_Channels":
        others = tuple(each for each in range(array.ndim) if each != axis)
        return cls(
            count=array.size // array.shape[axis],
            total=array.sum(others, np.float64),
            squares=np.einsum(array, range(array.ndim), array, range(array.ndim), [axis], dtype=np.float64),
            nonzero=np.asarray(np.count_nonzero(array, others)),
            least=array.min(others, initial=np.inf),
            most=array.max(others, initial=-np.inf),
        )

    def __add__(self, other: "_Channels") -> "_Channels":
        return _Channels(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            self.nonzero + other.nonzero,
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
        )


def find_fields(arrays: Iterable[Array], sizes: dict[int, int]) -> list[Part]:
    """Return the fields on the axes that have a fixed size, given the samples of an output without its masks."""
    pooled: dict[int, _Channels] = {}
    for array in arrays:
        for axis, size in sizes.items():
            if 1 < size <= LONGEST_AXIS:
                found = _Channels.of(array, axis)
                pooled[axis] = pooled[axis] + found if axis in pooled else found
    fields = []
    for axis, channels in pooled.items():
        bands = _bands(channels) if channels.count >= _FEWEST_VALUES else []
        if len(bands) > 1:
            fields += [Part(axis, np.sort(band)) for band in bands]
    return fields


def _bands(channels: _Channels) -> list[Array]:
    """Cut the channels into bands of like scale, loudest first. Those that belong to no field are in no band."""
    scale, spread = _scales(channels)
    alive = np.flatnonzero((scale > 0) & (channels.nonzero >= _NEARLY_DEAD * channels.nonzero.max()))
    order = alive[np.argsort(-scale[alive], kind="stable")].tolist()
    runs = [order[:1]] if order else []
    for channel in order[1:]:
        middle, last = runs[-1][len(runs[-1]) // 2], runs[-1][-1]
        falls = scale[last] >= _STEEP * scale[channel] or scale[middle] >= _GRADUAL * scale[channel]
        varies_less = spread[middle] >= _STEEP / 2 * spread[channel]
        if falls and (varies_less or scale[middle] >= _BEYOND_CHANCE * scale[channel]):
            runs.append([])
        runs[-1].append(channel)

    bands = [np.array(run) for run in runs[:1]]
    for before, run in pairwise(runs):
        stands_apart = scale[before[-1]] >= _STEEP * scale[run[0]]
        if _is_field(np.array(run), len(scale), stands_apart):
            bands.append(np.array(run))
    return bands


def _scales(channels: _Channels) -> tuple[Array, Array]:
    """Each channel's root mean square and standard deviation. Probabilities all get those of the likeliest class."""
    scale = np.sqrt(channels.squares / channels.count)
    spread = np.sqrt(np.maximum(scale**2 - (channels.total / channels.count) ** 2, 0))
    probabilities = (channels.least >= 0) & (channels.most <= 1)
    if probabilities.any():
        scale[probabilities] = scale[probabilities].max()
        spread[probabilities] = spread[probabilities].max()
    return scale, spread


def _is_field(run: Array, size: int, stands_apart: bool) -> bool:
    """Whether quiet channels are too many to be strays, or were appended to the others."""
    if not stands_apart:
        return len(run) >= _SHARE_ADJOINING * size
    at_an_end = run.max() == len(run) - 1 or run.min() == size - len(run)
    return bool(at_an_end or len(run) >= _SHARE_APART * size)
