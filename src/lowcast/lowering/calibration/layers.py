"""Calibrate the input of layers with weights: choose the smoothing and range that leave them least noise.

Smoothing makes the input easier to round and the weights harder, so each candidate is charged for both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.calibrator import Finding, Settings
from lowcast.lowering.calibration.channels import Channels
from lowcast.lowering.calibration.gptq import Moments
from lowcast.lowering.calibration.lattice import lattice_fit
from lowcast.lowering.calibration.ranges import Fit, discounted_variance
from lowcast.lowering.calibration.smoothing import power_of_spans, relative_spans, spell_gain
from lowcast.plan import Range, Smoothing

# Of the input's span, and of the weights'.
_MILD_POWERS = ((0.25, 0.0), (0.5, 0.0), (0.5, 0.5))
_STRONG_POWERS = ((0.75, 0.0), (0.75, 0.25), (1.0, 0.0))
_ROWS = 384  # of each sample, for the covariance
_FEW_INPUTS = 32  # a layer with no more than this needs only a quarter of the rows
_FEWEST_ROWS_FOR_SHIFT = 16  # a shift is taken from both folds, so on fewer it would only seem to help
_SAMPLED_OUTPUTS = 256  # whose weights stand for all when their noise is estimated
_NOISE_LEFT_BY_GPTQ = 0.3
_NOISE_LEFT_BY_SPLITTING = 1e-3
_KEY_CLIPPING_WEIGHT = 100.0
"""The few tokens that stand out are often those that all others attend to, so clipping one changes every token."""


@dataclass(frozen=True, eq=False)
class LayerInput:
    """A tensor that layers multiply by their weights."""

    layers: list[Layer]
    added_ops: Mapping[bool, int]
    """How many float ops smoothing it adds, without and with a shift. What cannot be done is absent."""
    feeds_attention: bool


class LayerInputCalibrator:
    """It gathers moments for the layers in `rounded`. If it `keeps_weights`, it shifts channels but scales none."""

    def __init__(self, source: LayerInput, *, rounded: Sequence[Layer], keeps_weights: bool = False) -> None:
        self.tensors = [name_of(walk.inputs_of(source.layers[0].node)[0])]
        self._layers, self._added_ops, self._keeps_weights = source.layers, source.added_ops, keeps_weights
        self._clipping_weight = _KEY_CLIPPING_WEIGHT if source.feeds_attention else 1.0
        self._channels = Channels()
        self._random = np.random.default_rng(0)
        # Layers that read the same rows of the input share their moments.
        self._by_geometry: dict[str, tuple[Layer, Moments]] = {}
        self._moments: dict[str, Moments] = {}
        for layer in rounded:
            geometry = repr((layer.node.op_type, layer.weight.shape[2:], layer.attributes))
            _, self._moments[name_of(layer.node)] = self._by_geometry.setdefault(geometry, (layer, Moments()))

    @property
    def was_reached(self) -> bool:
        return bool(self._channels.folds)

    def add(self, *arrays: Array) -> None:
        (x,) = arrays
        if not x.size:
            return
        axis = self._layers[0].channel_axis
        self._channels.add(np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]))
        for layer, moments in self._by_geometry.values():
            rows = layer.rows(x, _ROWS if layer.weight[0].size > _FEW_INPUTS else _ROWS // 4, self._random)
            moments.add(rows if np.isfinite(rows.sum()) else np.nan_to_num(rows, posinf=0, neginf=0))

    def decide(self, settings: Settings) -> Finding:
        if not self.was_reached:
            return Finding()
        weights = _WeightSizes(self._layers)
        variance = discounted_variance(self._channels, weights.importance)
        input_share = _NOISE_LEFT_BY_SPLITTING if self._layers[0].node.name in settings.finer_inputs else 1.0

        def noise(fit: Fit) -> float:
            return fit.noise * input_share + weights.noise(fit.factor, variance, settings.precision.weights.bounds[1])

        plain = settings.fitter(self._channels, weights.importance, None, self._clipping_weight).fit()
        candidates = [(plain, 0)]
        if settings.smooths:
            candidates += self._smoothed_fits(weights, settings)
        best, _ = min(candidates, key=lambda candidate: noise(candidate[0]) * settings.op_cost ** candidate[1])

        first, *others = (name_of(layer.node) for layer in self._layers)
        smoothing = {}
        if best is not plain:
            reason = spell_gain(noise(best), noise(plain))
            smoothing[first] = Smoothing("input", best.factor, best.shift, tuple(others), reason)
        moments = self._moments if settings.precision.weights.is_coarse else {}
        return Finding(smoothing, {(first, 0): self.range_of(best, settings)}, moments=moments)

    def fit_under(self, smoothing: Smoothing | None, settings: Settings) -> Fit:
        """Fit the range under a smoothing that was chosen elsewhere."""
        importance = _WeightSizes(self._layers).importance
        if smoothing is None:
            return settings.fitter(self._channels, importance, None, self._clipping_weight).fit()
        fitter = settings.fitter(self._channels, importance, smoothing.shift, self._clipping_weight)
        return fitter.fit(lambda _: smoothing.factor)

    def range_of(self, fit: Fit, settings: Settings) -> Range:
        return settings.range_of(self._channels, fit)

    def _smoothed_fits(self, weights: "_WeightSizes", settings: Settings) -> list[tuple[Fit, int]]:
        """Each candidate's fit, with the number of ops that it adds."""
        channels = self._channels

        def fits(shift: Array | None, powers: Sequence[tuple[float, float]]) -> list[Fit]:
            fitter = settings.fitter(channels, weights.importance, shift, self._clipping_weight)
            if self._keeps_weights:
                return [] if shift is None else [fitter.fit()]
            return [fitter.fit(power_of_spans(power, weights.spans**weight_power)) for power, weight_power in powers]

        candidates = []
        if False in self._added_ops:
            candidates += [(fit, self._added_ops[False]) for fit in fits(None, _MILD_POWERS + _STRONG_POWERS)]
        if True in self._added_ops and len(channels.bulk) >= _FEWEST_ROWS_FOR_SHIFT:
            shifted = fits(channels.bulk.mean(0), _MILD_POWERS + _STRONG_POWERS)
            shifted += fits(channels.centre, _STRONG_POWERS)
            exact = lattice_fit(channels, symmetric=settings.precision.activations.symmetric)
            if exact is not None and settings.method == "mse" and not self._keeps_weights:
                shifted.append(exact)
            candidates += [(fit, self._added_ops[True]) for fit in shifted]
        return candidates


class _WeightSizes:
    """How large the weights of some layers are, for each channel of the input that they share."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers
        # [groups, outputs, channels, positions in the kernel]
        matrices = [layer.matrix(layer.weight) for layer in layers]
        split = [each.reshape(*each.shape[:2], -1, layer.taps) for each, layer in zip(matrices, layers, strict=True)]
        self._output_counts = [each.shape[1] for each in split]
        self._peaks = [np.abs(each[:, :: each.shape[1] // _SAMPLED_OUTPUTS + 1]).max(3) for each in split]
        self.importance: Array = np.sum([np.einsum("goct,goct->gc", each, each).ravel() for each in split], 0)
        """What an error in each channel adds to the squared error of the outputs."""
        self.spans = relative_spans(np.max([each.max(1).ravel() for each in self._peaks], 0))

    def noise(self, factor: Array, variance: Array, largest_stored: float) -> float:
        """Estimate the output noise from rounding the weights, once each channel's are multiplied by its factor."""
        total = 0.0
        for layer, peaks, outputs in zip(self._layers, self._peaks, self._output_counts, strict=True):
            steps = (peaks * factor.reshape(layer.groups, 1, -1)).max(2) / largest_stored
            input_energy = (variance / factor**2).reshape(layer.groups, -1).sum(1) * layer.taps
            total += float((steps**2).mean(1) @ input_energy) * outputs / 12
        return total * _NOISE_LEFT_BY_GPTQ
