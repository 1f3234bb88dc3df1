"""Round a layer's weights for the least error at its output, and correct its bias.

Rounding to the nearest, GPTQ and the bias correction are each judged on rows that played no part in the fit, and a
method is kept only where it measures better.
"""

import numpy as np

from lowcast.evaluate.agreement import decibels
from lowcast.formats.arrays import Array
from lowcast.graph.layers import Layer
from lowcast.lowering.calibration.gptq import Moments, in_blocks, round_with_feedback
from lowcast.lowering.request import Recipe
from lowcast.passes.grids import weight_format
from lowcast.plan import Plan, Smoothing, Weights, default_precision

_DAMPING = 0.002  # of the mean energy of an input
_SHRINKAGE = 0.1  # of each input's own energy, where there are as many rows as inputs
_NEAREST, _FEEDBACK = "rounded to nearest", "rounded with error feedback"


def fit_weights(layer: Layer, moments: Moments, smoothing: Smoothing | None, plan: Plan, recipe: Recipe) -> Weights:
    """`layer` has been smoothed already, while `moments` are of its input as it was before."""
    stored = weight_format(layer, default_precision(plan).weights, plan.scheme)
    grid = stored.grid_for_weights(layer.weight, layer.output_axis, 1 - layer.output_axis)
    weight = layer.matrix(layer.weight)
    step = layer.matrix(grid.spread(grid.scale, layer.weight.shape))
    factor = np.ones((layer.groups, 1, weight.shape[2]), np.float32)
    shift = np.zeros_like(factor)
    if smoothing is not None:
        factor, shift = layer.by_column(smoothing.factor), layer.by_column(smoothing.shift)
    mean = (moments.mean() - shift) / factor
    has_place_for_bias = layer.takes_bias and (plan.scheme.has_floats or layer.bias_holder() is not None)
    corrects = recipe.uses("bias-correction") and has_place_for_bias

    method = _NEAREST
    rounded = {_NEAREST: stored.nearest(weight / step)}
    if recipe.uses("feedback") and weight.shape[2] > 1:
        method = _FEEDBACK
        hessian = _hessian(moments, factor, mean)
        rounded[_FEEDBACK] = round_with_feedback(weight, step, hessian, stored.nearest)
    errors = {name: values * step - weight for name, values in rounded.items()}
    mean_errors = {name: mean @ error.swapaxes(1, 2) for name, error in errors.items()}

    gain = ""
    if moments.held_out.size:
        rows = (moments.held_out - shift) / factor
        output_errors = {name: rows @ error.swapaxes(1, 2) for name, error in errors.items()}
        plain = {name: _energy(error) for name, error in output_errors.items()}
        noise = {name: _energy(output_errors[name] - mean_errors[name]) for name in errors} if corrects else plain
        method = min(noise, key=noise.__getitem__)
        corrects = corrects and noise[method] < plain[method]
        if 0 < noise[method] < plain[_NEAREST]:
            gain = f", which cuts their noise by {decibels(noise[method] / plain[_NEAREST]):.1f} dB"
    values = layer.from_matrix(rounded[method].astype(grid.dtype))
    if corrects:
        return Weights(
            values, -mean_errors[method].ravel(), f"{method} and a corrected bias{gain}", precision=plan.precision
        )
    return Weights(values, np.zeros(0, np.float32), f"{method}{gain}", precision=plan.precision)


def _energy(error: Array) -> float:
    return float(np.square(error).sum())


def _hessian(moments: Moments, factor: Array, mean: Array) -> Array:
    """The second moments of the smoothed input, in blocks.

    They include the mean even where the bias will be corrected, since other inputs will have a somewhat other mean.
    The diagonal grows where there are few rows for so many inputs, since correlations are then mostly chance.
    """
    inverse, offset = in_blocks(1 / factor), in_blocks(mean)
    hessian = moments.covariance()
    if (inverse != 1).any():
        hessian *= inverse
        hessian *= inverse.swapaxes(1, 2)
    if offset.any():
        hessian += offset * offset.swapaxes(1, 2)
    diagonal = np.einsum("bii->bi", hessian)
    shrinkage = _SHRINKAGE * hessian.shape[1] / moments.count
    diagonal[:] = np.abs(diagonal) * (1 + shrinkage) + _DAMPING * np.abs(diagonal).mean(1, keepdims=True) + 1e-30
    return np.asarray(hessian)
