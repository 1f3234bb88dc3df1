"""Choose the range that a tensor's 8-bit grid covers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.lowering.calibration.channels import Channels

Factors = Callable[[Array], Array]
"""What to divide each channel by, given its span."""

_STEPS = 255
_REACHES = np.array([1.4, 1.2, 1.0, 0.87, 0.75, 0.62, 0.5, 0.35, 0.2], np.float32)  # of the extreme that was seen
_OUTSIZED = 8.0  # times the median row's energy
_PERCENTILE = 99.99
_BINS = 2048


@dataclass(frozen=True)
class Fit:
    """A range for (x - shift) / factor."""

    shift: Array
    factor: Array
    low: float
    high: float
    least: float
    most: float
    noise: float
    """The weighted mean squared error that is expected on unseen samples."""


def least_squares(channels: Channels, importance: Array, shift: Array, factors: Factors, *, symmetric: bool) -> Fit:
    """Each fold's extremes set the factors and the candidate ranges, and the other fold shows the error."""
    centred = channels.bulk - shift
    busy, energy, usual = (centred != 0).mean(0), (centred**2).mean(0), float(np.median(centred**2 @ importance))
    noise = np.zeros((len(_REACHES), len(_REACHES)))
    for fitted, tried in zip(channels.folds, channels.folds[::-1], strict=True):
        factor, ends = _factor_and_ends(fitted.tails[0].extreme, -fitted.tails[1].extreme, shift, factors, symmetric)
        above, below = (_REACHES * end for end in ends)
        clipped_above, clipped_below = (
            tail.clipping(
                reach[:, None] * factor + centre,
                importance * _discount(importance * (tail.values - centre) ** 2, usual),
            )
            for tail, reach, centre in zip(tried.tails, (above, below), (shift, -shift), strict=True)
        )
        span = 2 * np.maximum.outer(above, below) if symmetric else np.add.outer(above, below)
        # Zeros are exact, and what is far smaller than a step errs only by its own size.
        rounding = np.minimum((span[..., None] / _STEPS * factor) ** 2 / 12 * busy, 4 * energy) @ importance
        noise += (rounding + np.add.outer(clipped_above, clipped_below)) / len(channels.folds)
    # A tie means that one end holds nothing to clip.
    noise *= 1 + 1e-6 * np.add.outer(abs(_REACHES - 1), abs(_REACHES - 1))
    up, down = np.unravel_index(np.nan_to_num(noise, nan=np.inf).argmin(), noise.shape)
    factor, (most, least) = _factor_and_ends(channels.high, channels.low, shift, factors, symmetric)
    reach_up, reach_down = float(_REACHES[up]), float(_REACHES[down])
    return Fit(shift, factor, -least * reach_down, most * reach_up, -least, most, float(noise[up, down]))


def discounted_variance(channels: Channels, importance: Array) -> Array:
    squares = (channels.bulk - np.median(channels.bulk, 0)) ** 2
    energies = squares @ importance
    return np.asarray(_discount(energies, float(np.median(energies))) @ squares / len(squares))


def _discount(energy: Array, usual: float) -> Array:
    """An error in a row that is far larger than usual counts against that row's own size, as after a normalisation."""
    return np.asarray(1 / np.maximum(energy / (usual * _OUTSIZED), 1)) if usual else np.ones_like(energy)


def _factor_and_ends(
    high: Array, low: Array, shift: Array, factors: Factors, symmetric: bool
) -> tuple[Array, tuple[float, float]]:
    above, below = np.maximum(high - shift, 0), np.maximum(shift - low, 0)
    factor = factors(np.maximum(above, below) if symmetric else above + below)
    return factor, (float((above / factor).max()), float((below / factor).max()))


def range_by(method: str, channels: Channels, fit: Fit) -> tuple[float, float]:
    if method == "mse":
        return fit.low, fit.high
    if method == "minmax" or fit.least == fit.most:
        return fit.least, fit.most
    values, counts = channels.weighted_values(fit.shift, fit.factor)
    if method == "percentile":
        shares = [1 - _PERCENTILE / 100, _PERCENTILE / 100]
        low, high = np.quantile(values, shares, weights=counts, method="inverted_cdf")
        return min(float(low), 0.0), max(float(high), 0.0)
    limit = _least_divergence(np.abs(values), counts * (values != 0), _STEPS if fit.least == 0 else _STEPS // 2)
    return max(fit.least, -limit), min(fit.most, limit)


def _least_divergence(sizes: Array, counts: Array, levels: int) -> float:
    """The limit at which merging bins into `levels` loses least information, by Kullback-Leibler divergence."""
    histogram, edges = np.histogram(sizes, _BINS, (0, sizes.max()), weights=counts)

    def divergence(bins: int) -> float:
        clipped = histogram[:bins].copy()
        clipped[-1] += histogram[bins:].sum()
        level, used = np.arange(bins) * levels // bins, clipped > 0
        merged = np.bincount(level, histogram[:bins])[level[used]] / np.bincount(level, used)[level[used]] + 1e-9
        p, q = clipped[used] / clipped.sum(), merged / merged.sum()
        return float(p @ np.log(p / q))

    return float(edges[min(range(_BINS, levels, -16), key=divergence)])
