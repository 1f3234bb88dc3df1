"""Round a layer's weights for the least error at its output, and correct its bias."""

import numpy as np

from lowcast.evaluate.agreement import decibels
from lowcast.formats.arrays import Array
from lowcast.graph.layers import Layer
from lowcast.lowering.calibration.gptq import Moments, blocks, round_with_feedback
from lowcast.passes.quantise import weight_format
from lowcast.plan import Plan, Smoothing, Weights

_DAMPING = 0.002  # of the mean energy of an input
_SHRINKAGE = 0.1  # of each input's own energy, where there are as many rows as inputs


def fit_weights(
    layer: Layer, moments: Moments, smoothing: Smoothing | None, plan: Plan, *, feedback: bool, correct: bool
) -> Weights:
    """`layer` is smoothed already, while `moments` are of its input as it was."""
    number_format, weight = weight_format(layer, plan), layer.matrix(layer.weight)
    grid = number_format.grid(layer.weight, layer.output_axis, 1 - layer.output_axis)
    step = layer.matrix(grid.spread(grid.scale, layer.weight.shape))
    one = np.ones((layer.groups, 1, weight.shape[2]), np.float32)
    shift, factor = (
        (layer.by_column(smoothing.shift), layer.by_column(smoothing.factor)) if smoothing else (one * 0, one)
    )
    mean = (moments.mean() - shift) / factor
    correct &= layer.takes_bias and (plan.scheme.has_floats or layer.bias_holder() is not None)
    held = (moments.held - shift) / factor if moments.held.size else None

    def error(values: Array, offset: Array) -> float:
        assert held is not None
        return float(np.square((held - offset) @ (values * step - weight).swapaxes(1, 2)).sum())

    options = {"rounded to nearest": number_format.nearest(weight / step)}
    if feedback and weight.shape[2] > 1:
        hessian = _hessian(moments, factor, mean * (not correct))
        options["rounded with error feedback"] = round_with_feedback(weight, step, hessian, number_format.nearest)
    how, gain = list(options)[-1], ""
    if held is not None:  # rows that played no part in the rounding
        errors = {name: error(values, mean * correct) for name, values in options.items()}
        how, plain = min(errors, key=errors.__getitem__), error(options["rounded to nearest"], mean * 0)
        correct = correct and errors[how] < error(options[how], mean * 0)
        gain = f", which cuts their noise by {decibels(errors[how] / plain):.1f} dB" if 0 < errors[how] < plain else ""
    values = options[how]
    correction = ((weight - values * step) * mean).sum(2).ravel() if correct else np.zeros(0, np.float32)
    reason = how + (" and a corrected bias" if correct else "") + gain
    return Weights(layer.from_matrix(values).astype(grid.dtype), correction, reason)


def _hessian(moments: Moments, factor: Array, mean: Array) -> Array:
    """Its diagonal grows where there are few rows for so many inputs, since correlations are then mostly chance."""
    inverse, offset = blocks(1 / factor), blocks(mean)
    hessian = moments.covariance() * inverse * inverse.swapaxes(1, 2)
    if offset.any():
        hessian += offset * offset.swapaxes(1, 2)
    diagonal = np.einsum("bii->bi", hessian)
    shrinkage = _SHRINKAGE * hessian.shape[1] / moments.count
    diagonal[:] = np.abs(diagonal) * (1 + shrinkage) + _DAMPING * np.abs(diagonal).mean(1, keepdims=True) + 1e-30
    return np.asarray(hessian)
