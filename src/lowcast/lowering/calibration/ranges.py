"""Choose the range that a tensor's 8-bit grid covers.

The usual method is least squares with cross-validation: one fold of the samples proposes candidate ranges, and the
other shows the clipping and rounding error that each would have on inputs that it has not seen.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.lowering.calibration.channels import Channels, Tail

Factors = Callable[[Array], Array]
"""Takes each channel's span, and gives what to divide that channel by."""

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
    """The extremes that were seen."""
    noise: float
    """The weighted mean squared error that is expected on unseen samples."""


@dataclass(frozen=True)
class _Scaled:
    factor: Array
    above: float
    below: float
    """How far the scaled tensor reaches on each side of zero."""


class RangeFitter:
    """Fits ranges to one tensor, less a shift, under any number of candidate factors.

    `importance` weighs each channel's error. With `discounts_outliers`, clipping a row that is far larger than usual
    counts only against that row's own size, as it does after a normalisation. `clipping_weight` is above 1 where
    clipping does more harm than rounding errors of the same energy.
    """

    def __init__(
        self,
        channels: Channels,
        importance: Array,
        shift: Array,
        *,
        symmetric: bool,
        discounts_outliers: bool = True,
        clipping_weight: float = 1.0,
    ) -> None:
        self._channels, self._importance, self._shift, self._symmetric = channels, importance, shift, symmetric
        squares = np.square(channels.bulk - shift)
        self._nonzero_share = (squares != 0).mean(0)
        self._energy = squares.mean(0)
        usual = float(np.median(squares @ importance)) if discounts_outliers else 0.0

        def weights(tail: Tail, centre: Array) -> Array:
            discount = _discount(importance * (tail.values - centre) ** 2, usual)
            return np.asarray(clipping_weight * tail.shares * importance * discount)

        self._tail_weights = [(weights(fold.upper, shift), weights(fold.lower, -shift)) for fold in channels.folds]

    def fit(self, factors: Factors = np.ones_like, rounding_weight: float = 1.0) -> Fit:
        """`rounding_weight` is above 1 where rounding errors add up to more than independent ones would."""
        folds, shift = self._channels.folds, self._shift
        noise = np.zeros((len(_REACHES), len(_REACHES)))  # by reach above zero, then below
        for fitted, tried, (upper, lower) in zip(folds, folds[::-1], self._tail_weights[::-1], strict=True):
            scaled = self._scaled(fitted.upper.extreme, -fitted.lower.extreme, factors)
            above, below = _REACHES * scaled.above, _REACHES * scaled.below
            clipped_above = tried.upper.clipping_error(above[:, None] * scaled.factor + shift, upper)
            clipped_below = tried.lower.clipping_error(below[:, None] * scaled.factor - shift, lower)
            span = 2 * np.maximum.outer(above, below) if self._symmetric else np.add.outer(above, below)
            noise += rounding_weight * self._rounding_error(span, scaled.factor)
            noise += np.add.outer(clipped_above, clipped_below)
        noise /= len(folds)
        # A tie means that one end holds nothing to clip, and then goes to the extreme that was seen.
        noise *= 1 + 1e-6 * np.add.outer(abs(_REACHES - 1), abs(_REACHES - 1))
        up, down = np.unravel_index(np.nan_to_num(noise, nan=np.inf).argmin(), noise.shape)
        whole = self._scaled(self._channels.high, self._channels.low, factors)
        low, high = -whole.below * float(_REACHES[down]), whole.above * float(_REACHES[up])
        return Fit(shift, whole.factor, low, high, -whole.below, whole.above, float(noise[up, down]))

    def _rounding_error(self, span: Array, factor: Array) -> Array:
        """Zeros are exact, and what is far smaller than a step errs only by its own size."""
        uniform = (span[..., None] / _STEPS) ** 2 * (factor**2 / 12 * self._nonzero_share).astype(np.float32)
        return np.asarray(np.minimum(uniform, 4 * self._energy, out=uniform) @ self._importance)

    def _scaled(self, high: Array, low: Array, factors: Factors) -> _Scaled:
        above, below = np.maximum(high - self._shift, 0), np.maximum(self._shift - low, 0)
        factor = factors(np.maximum(above, below) if self._symmetric else above + below)
        return _Scaled(factor, float((above / factor).max()), float((below / factor).max()))


def discounted_variance(channels: Channels, importance: Array) -> Array:
    """Each channel's variance, with outsized rows counting no more than they do in a fit."""
    squares = (channels.bulk - np.median(channels.bulk, 0)) ** 2
    energies = squares @ importance
    return np.asarray(_discount(energies, float(np.median(energies))) @ squares / len(squares))


def _discount(energy: Array, usual: float) -> Array:
    return np.asarray(1 / np.maximum(energy / (usual * _OUTSIZED), 1)) if usual else np.ones_like(energy)


def range_by(method: str, channels: Channels, fit: Fit) -> tuple[float, float]:
    """The range that a calibration method gives the tensor, once it is smoothed as in `fit`."""
    if method == "mse":
        return fit.low, fit.high
    if method == "minmax" or fit.least == fit.most:
        return fit.least, fit.most
    values, counts = channels.weighted_values(fit.shift, fit.factor)
    if method == "percentile":
        shares = [1 - _PERCENTILE / 100, _PERCENTILE / 100]
        low, high = np.quantile(values, shares, weights=counts, method="inverted_cdf")
        return min(float(low), 0.0), max(float(high), 0.0)
    levels = _STEPS if fit.least == 0 else _STEPS // 2
    limit = _least_divergence(np.abs(values), counts * (values != 0), levels)
    return max(fit.least, -limit), min(fit.most, limit)


def _least_divergence(sizes: Array, counts: Array, levels: int) -> float:
    """The limit at which merging bins into `levels` loses least information, by Kullback-Leibler divergence."""
    histogram, edges = np.histogram(sizes, _BINS, (0, sizes.max()), weights=counts)

    def divergence(bins: int) -> float:
        clipped = histogram[:bins].copy()
        clipped[-1] += histogram[bins:].sum()
        used = clipped > 0
        level = np.arange(bins) * levels // bins
        merged = np.bincount(level, histogram[:bins])[level[used]] / np.bincount(level, used)[level[used]] + 1e-9
        p, q = clipped[used] / clipped.sum(), merged / merged.sum()
        return float(p @ np.log(p / q))

    return float(edges[min(range(_BINS, levels, -16), key=divergence)])
