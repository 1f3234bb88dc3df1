"""What every calibrator is given and gives, and the plainest of them: one range for a whole tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.formats.precisions import Precision
from lowcast.lowering.calibration.channels import Channels
from lowcast.lowering.calibration.gptq import Moments
from lowcast.lowering.calibration.ranges import Fit, RangeFitter, range_by
from lowcast.passes.masks import MASK_THRESHOLD
from lowcast.plan import Range, Smoothing
from lowcast.targets.scheme import Scheme

_SILENCING_GAP = 20.0  # this far below the lowest score, a Softmax gives nothing


@dataclass(frozen=True)
class Settings:
    scheme: Scheme
    precision: Precision
    method: str
    """How a range is chosen: mse, minmax, percentile or kl."""
    smooths: bool
    finer_inputs: frozenset[str] = frozenset()
    adds_wide_ops: bool = False
    """Whether smoothing may add Muls in 16-bit integers."""

    @property
    def op_cost(self) -> float:
        """The factor by which an added op must cut a layer's noise to be worth its time."""
        return 1.05 if self.scheme.placement == "operands" else 1.3

    def fitter(
        self,
        channels: Channels,
        importance: Array | None = None,
        shift: Array | None = None,
        clipping_weight: float = 1.0,
    ) -> RangeFitter:
        """By default, all channels matter alike and none is shifted."""
        importance = np.ones(channels.count, np.float32) if importance is None else importance
        shift = np.zeros(channels.count, np.float32) if shift is None else shift
        symmetric = self.precision.activations.symmetric
        return RangeFitter(channels, importance, shift, symmetric=symmetric, clipping_weight=clipping_weight)

    def fit_operand(self, channels: Channels, rounding_weight: float = 1.0) -> Fit:
        """Fit a whole tensor whose large values are summed with others, as attention's probabilities are.

        No normalisation scales an error in one of those down, so none is discounted.
        """
        ones = np.ones(channels.count, np.float32)
        symmetric = self.precision.activations.symmetric
        return RangeFitter(channels, ones, np.zeros_like(ones), symmetric=symmetric, discounts_outliers=False).fit(
            rounding_weight=rounding_weight
        )

    def range_of(self, channels: Channels, fit: Fit) -> Range:
        low, high = range_by(self.method, channels, fit)
        return Range(low, high, fit.least, fit.most, self.method)


@dataclass(frozen=True)
class Finding:
    """What one calibrator decided."""

    smoothing: dict[str, Smoothing] = field(default_factory=dict)
    operand_ranges: dict[tuple[str, int], Range] = field(default_factory=dict)
    """By node and input, since smoothing gives tensors new names."""
    tensor_ranges: dict[str, Range | None] = field(default_factory=dict)
    """None for a tensor that no sample reached."""
    moments: dict[str, Moments] = field(default_factory=dict)
    """Of each layer's input, for rounding its weights."""


class Calibrator(Protocol):
    @property
    def tensors(self) -> Sequence[str]: ...

    def add(self, *arrays: Array) -> None:
        """Take in one value of each of its tensors."""
        ...

    def decide(self, settings: Settings) -> Finding: ...


class TensorCalibrator:
    """Chooses one range for all the elements of a tensor. Where an attention mask passes, its values are left out."""

    def __init__(self, name: str, *, masked: bool, only_an_operand: bool) -> None:
        self.tensors = [name]
        self._channels = Channels()
        self._masked, self._only_an_operand = masked, only_an_operand
        self._lowest = self._highest = 0.0
        """With the mask's values."""

    def add(self, *arrays: Array) -> None:
        (array,) = arrays
        if self._masked:
            limit = 10 * MASK_THRESHOLD
            self._lowest = min(self._lowest, max(float(array.min(initial=0)), -limit))
            self._highest = max(self._highest, min(float(array.max(initial=0)), limit))
            array = np.where(np.abs(array) < MASK_THRESHOLD, array, 0)
        self._channels.add_whole(array)

    def decide(self, settings: Settings) -> Finding:
        return Finding(tensor_ranges={self.tensors[0]: self._range(settings) if self._channels.folds else None})

    def _range(self, settings: Settings) -> Range:
        fit = settings.fit_operand(self._channels) if self._only_an_operand else settings.fitter(self._channels).fit()
        if not self._masked:
            return settings.range_of(self._channels, fit)
        # Masked scores saturate at the bottom of the range. A tensor that holds only the mask keeps its own.
        only_mask = fit.least == fit.most
        low, high = (self._lowest, self._highest) if only_mask else (fit.least - _SILENCING_GAP, fit.most)
        return Range(low, high, low, high, "all but the mask")
