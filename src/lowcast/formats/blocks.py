"""Scales for weights in blocks, where a few consecutive inputs of a layer share one scale for each output.

Matrices here are [inputs, outputs]. Each scale is an 8-bit integer times a power of two that belongs to its output.
Such scales can be stored in one byte each, and float16 and bfloat16 hold them exactly.

A scale may be negative. A block's extreme weight then maps to the lowest integer, so that all levels are used.
"""

from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.formats.format import Format

_LARGEST_CODE = 127
_SMALLEST_UNIT = 2.0**-100
_STRETCHES = np.linspace(0.875, 1.2, 12, dtype=np.float32)
"""What a search tries: where a block's extreme weight lies, as a share of the format's range. Above 1, it clips."""


@dataclass(frozen=True, eq=False)
class Blocked:
    """A matrix that has been rounded in blocks."""

    values: Array
    """The integers, as int8."""
    scales: Array
    """[blocks, outputs], in float32."""
    format: Format

    def dequantised(self) -> Array:
        return np.asarray(self.values * np.repeat(self.scales, self.format.block, 0)[: len(self.values)])


class BlockScales:
    """Chooses the scales of one matrix, a block at a time."""

    def __init__(self, matrix: Array, weights: Format, *, signed: bool) -> None:
        self.format = weights
        self._signed = signed
        low, high = weights.bounds
        self._reach = -low if signed else high + 0.5
        peaks = np.maximum(matrix.max(0), -matrix.min(0))
        self._units = _units_for(peaks / (self._reach * _STRETCHES[0]))

    def covering(self, block: Array) -> Array:
        """Return the scales that just cover the block's extreme weights."""
        codes = self._ideal_codes(block)
        return self._scales(np.copysign(np.ceil(np.abs(codes)), codes))

    def searched(self, block: Array, importance: Array) -> Array:
        """Return the scales that leave the least squared error, where each input's error counts by its importance."""
        codes = self._ideal_codes(block)
        candidates = self._scales(np.rint(codes / _STRETCHES[:, None]))
        errors = np.empty_like(candidates)
        for index, scales in enumerate(candidates):
            steps = block / scales
            steps -= self.format.nearest(steps)
            errors[index] = importance @ np.square(steps, out=steps)
        errors *= np.square(candidates / self._units)
        return np.asarray(candidates[errors.argmin(0), np.arange(block.shape[1])])

    def _ideal_codes(self, block: Array) -> Array:
        highest, lowest = block.max(0), block.min(0)
        peaks = np.maximum(highest, -lowest)
        if self._signed:
            peaks = np.where(highest > -lowest, -peaks, peaks)
        return np.asarray(peaks / (self._reach * self._units))

    def _scales(self, codes: Array) -> Array:
        return np.asarray(
            np.copysign(np.clip(np.abs(codes), 1, _LARGEST_CODE), codes if self._signed else 1) * self._units
        )


def round_to_nearest(matrix: Array, weights: Format, *, signed: bool, search: bool = False) -> Blocked:
    """Round each weight by itself, which needs no data."""
    chooser = BlockScales(matrix, weights, signed=signed)
    values = np.empty(matrix.shape, np.int8)
    scales = []
    for start in range(0, len(matrix), weights.block):
        block = np.ascontiguousarray(matrix[start : start + weights.block])
        scales.append(chooser.searched(block, np.ones(len(block), np.float32)) if search else chooser.covering(block))
        values[start : start + weights.block] = weights.nearest(block / scales[-1])
    return Blocked(values, np.array(scales, np.float32), weights)


def as_codes(scales: Array) -> tuple[Array, Array] | None:
    """Split [blocks, outputs] scales into int8 codes and a unit for each output. None if that would change them."""
    units = _units_for(np.abs(scales).max(0))
    codes = scales / units
    return (codes.astype(np.int8), units) if (codes == np.rint(codes)).all() else None


def _units_for(largest_scales: Array) -> Array:
    """The smallest power of two of which each scale is at most the largest code."""
    least = np.maximum(largest_scales.astype(np.float64) / _LARGEST_CODE, _SMALLEST_UNIT)
    return np.asarray(np.exp2(np.ceil(np.log2(least))), np.float32)
