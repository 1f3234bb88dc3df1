"""How far a matrix op's result may lie from the exact one, given its compute type.

Worst-case bounds are too loose to catch a faulty kernel, so this one is statistical. Rounding the operands and rounding
the partial sums are taken as independent noise, of which six standard deviations are allowed. Errors that all lean one
way, as truncation's do, are added in full.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.formats.floats import FLOAT16, FLOAT32, FloatFormat
from lowcast.targets.compute import ComputeType

_SIGMAS = 6.0
_OUTSIZED = 100.0  # times the median
_USUAL_CREST = 5.0  # an operand's peak over its root mean square


@dataclass(frozen=True)
class Sums:
    """What is known of the sums of products that make a result."""

    exact: Array
    dtype: np.dtype[Any]
    """The type that the result is stored in."""
    length: int
    """The number of products in each sum."""
    operands: tuple[Array, Array] | None
    """A matmul's two, if they are known."""


def allowed_error(unit: ComputeType, sums: Sums) -> Array:
    """Return the largest error that the compute type explains in each element of a float result."""
    stored = FloatFormat.of(sums.dtype)
    size = np.nan_to_num(np.abs(sums.exact), posinf=0)
    # The root of the sum of the products' squares is a result's usual size when their signs vary.
    if sums.operands is None:
        spread = _usual_size(size)
    else:
        first, second = sums.operands
        spread = np.sqrt(first**2 @ second**2)
    noise = np.hypot(_operand_noise(unit, sums, spread), _accumulator_noise(unit, sums, np.maximum(spread, size)))
    bias = size * (stored.roundoff + _relative_bias(unit, sums.length))
    floor = max(stored.smallest_normal * stored.roundoff, FLOAT32.smallest_normal)
    return np.broadcast_to(_SIGMAS * noise + bias + floor, sums.exact.shape)


def _operand_noise(unit: ComputeType, sums: Sums, spread: Array) -> Array:
    """Return the standard deviation that rounding the operands gives each sum."""
    if limit := unit.integer_limit:  # each operand's step is its peak over the limit
        if sums.operands is None:
            return spread * _USUAL_CREST / limit / math.sqrt(6)
        first_peak, second_peak = (np.abs(each).max(initial=0) for each in sums.operands)
        return _noise_of_steps(sums.operands, first_peak / limit, second_peak / limit)
    roundoff = 2.0**-unit.significant_bits
    noise = spread * roundoff * 0.7
    if sums.operands is None:
        return noise
    # Below the normal numbers, a step no longer shrinks with the value.
    step = 2 * unit.smallest_normal * (1 if unit.flush_subnormals else roundoff)
    return noise + _noise_of_steps(sums.operands, step, step)


def _noise_of_steps(operands: tuple[Array, Array], first_step: float, second_step: float) -> Array:
    """Return the standard deviation of a matmul whose operands are rounded to multiples of these steps."""
    first, second = operands
    from_first = first_step**2 * (np.ones_like(first) @ second**2)
    from_second = second_step**2 * (first**2 @ np.ones_like(second))
    return np.asarray(np.sqrt((from_first + from_second) / 12))


def _accumulator_noise(unit: ComputeType, sums: Sums, reached: Array) -> Array:
    """Return the standard deviation from rounding each partial sum, given the size that those usually reach."""
    if sums.operands is not None and not unit.has_narrow_sums:
        first, second = sums.operands
        reached = np.maximum(reached, np.abs(first) @ np.abs(second) / 4)
    accumulator = FLOAT16 if unit.has_narrow_sums else FLOAT32
    return accumulator.roundoff * math.sqrt(sums.length / unit.block) * 0.4 * reached


def _relative_bias(unit: ComputeType, length: int) -> float:
    """Return the share of a result that errors of one sign can take from it."""
    bias = 0.0
    if not unit.integer_limit:
        bias += 2.0**-unit.significant_bits * (4 if unit.rounding == "truncate" else 1)
    if unit.has_narrow_sums:  # a long sum of one sign drops its small terms
        bias += min((length / unit.block * FLOAT16.roundoff) ** 2 / 8, 1)
    return bias


def _usual_size(sizes: Array) -> Array:
    """Return the root mean square for each element, except that outsized ones, such as masks, keep their own size."""
    median = np.median(sizes[sizes > 0]) if sizes.any() else 0
    outsized = sizes > _OUTSIZED * median
    usual = sizes[~outsized]
    return np.where(outsized, sizes, np.sqrt((usual**2).sum() / max(usual.size, 1)))
