"""Candidate factors for smoothing, as in SmoothQuant: a power of each channel's span over a power of its partner's."""

import numpy as np

from lowcast.evaluate.agreement import decibels
from lowcast.formats.arrays import Array
from lowcast.lowering.calibration.ranges import Factors

_FLOOR = 1e-3  # of the widest channel: one that was nearly silent may not stay so


def relative_spans(spans: Array) -> Array:
    return np.asarray(np.maximum(spans / (spans.max() or 1), _FLOOR))


def power_of_spans(power: float, divisor: Array | float = 1.0) -> Factors:
    """Factors that are each channel's span to that power, over `divisor`, with a geometric mean of 1."""

    def factors(spans: Array) -> Array:
        found = relative_spans(spans) ** power / divisor
        return np.asarray(found / np.exp(np.log(found).mean()), np.float32)

    return factors


def spell_gain(noise: float, plain_noise: float) -> str:
    return f"cuts the layer's own noise by {decibels(noise / plain_noise):.1f} dB"
