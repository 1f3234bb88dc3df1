"""Fit the matrices that multiply one input: refit them, and round them.

By the time a layer is reached, the layers before it are quantised, so its input is no longer the float model's.
Refitting moves its weights towards the ridge regression that gives the float model's result from that input, as in
GPTAQ and Qronos. Where the result is added to a residual stream, the layer makes up for the stream's error too.

An eighth of the rows is held out. They decide how far the weights move, and whether GPTQ is kept.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowcast.evaluate.agreement import decibels
from lowcast.formats.arrays import Array
from lowcast.formats.blocks import Blocked, round_to_nearest
from lowcast.formats.format import Format
from lowcast.lowering.request import Recipe
from lowcast.lowering.weights.gptq import Feedback, round_with_feedback

_HELD_OUT = 8  # one row in so many
_DAMPING = 0.01  # of the median energy of an input
_SHRINKAGE = 0.4  # of each input's own energy, where there are as many rows as inputs
_RIDGE = 1.5  # likewise, for refitting
_CLEAR_GAIN = 0.75  # no search of scales alone leaves this little of the noise
_JUDGED_OUTPUTS = 512


@dataclass(frozen=True)
class Fitted:
    rounded: Blocked
    noise: float
    """The mean square of what rounding adds to the result, on the rows that were held out. It is 0 without any."""
    reason: str


class LayerInput:
    """The rows that some matrices multiply, [rows, inputs], each scaled by how much it is to count.

    `drift` is the float model's rows less these, or None if nothing is to be refitted.
    """

    def __init__(self, rows: Array, drift: Array | None = None) -> None:
        self._count = len(rows) - len(rows) // _HELD_OUT
        self._rows, self._held_out = rows[: self._count], rows[self._count :]
        self._drift = drift
        self._feedback: dict[int, Feedback] = {}

    def refitted(self, matrix: Array, missing: Array | None) -> Array | None:
        """Return the refitted matrix, or None if the held-out rows gain nothing from it.

        `missing` is [rows, outputs]: what else the product should add, to mend the stream that it is added to.
        """
        if self._drift is None or not self._held_out.size or not self._drift.any():
            return None
        pull = np.linalg.multi_dot([self._rows.T, self._drift[: self._count], matrix])
        some = _judged_outputs(matrix)
        wanted = self._drift[self._count :] @ matrix[:, some]
        if missing is not None:
            pull += self._rows.T @ missing[: self._count]
            wanted += missing[self._count :, some]
        change = np.linalg.solve(self._hessian(_RIDGE), pull).astype(np.float32)
        given = self._held_out @ change[:, some]
        agreement = float(np.vdot(given, wanted))
        if not agreement > 0:
            return None
        return np.asarray(matrix + np.float32(min(agreement / _energy(given), 1.0)) * change)

    def rounded(self, matrix: Array, weights: Format, recipe: Recipe, *, signed: bool) -> Fitted:
        """Round with GPTQ, unless rounding each weight by itself does better on the held-out rows."""
        searches = searches_scales(weights, recipe)
        if not recipe.uses("feedback") or not self._held_out.size:
            alone = rounded_without_data(matrix, weights, recipe, signed=signed)
            return Fitted(alone.rounded, self._noise(matrix, alone.rounded), alone.reason)
        if weights.block not in self._feedback:
            self._feedback[weights.block] = Feedback.of(self._hessian(_SHRINKAGE), weights.block)
        rounded = round_with_feedback(matrix, self._feedback[weights.block], weights, signed=signed, search=searches)
        noise = self._noise(matrix, rounded)

        some = matrix[:, _judged_outputs(matrix)]
        plain_noise = self._noise(some, round_to_nearest(some, weights, signed=signed))
        if not noise < _CLEAR_GAIN * plain_noise:
            alone = rounded_without_data(matrix, weights, recipe, signed=signed)
            if not noise < (noise_alone := self._noise(matrix, alone.rounded)):
                return Fitted(alone.rounded, noise_alone, alone.reason)
        gain = f", which cuts their noise by {decibels(noise / plain_noise):.1f} dB" if noise < plain_noise else ""
        return Fitted(rounded, noise, f"rounded with error feedback{gain}")

    def _noise(self, matrix: Array, rounded: Blocked) -> float:
        """The mean energy of a row's error, reckoned from some of the outputs."""
        some = _judged_outputs(matrix)
        part = Blocked(rounded.values[:, some], rounded.scales[:, some], rounded.format)
        errors = self._held_out @ (part.dequantised() - matrix[:, some])
        return _energy(errors) / max(errors.size, 1)

    @cached_property
    def _products(self) -> Array:
        return np.asarray(self._rows.T @ self._rows)

    def _hessian(self, shrinkage: float) -> Array:
        """The rows' second moments. The diagonal grows where rows are few, as correlations are then mostly chance."""
        hessian = self._products.astype(np.float64)
        diagonal = np.einsum("ii->i", hessian)
        floor = _DAMPING * max(float(np.median(diagonal)), 1e-4 * float(diagonal.mean()), 1e-20)
        diagonal[:] = diagonal * (1 + 1e-4 + shrinkage * len(hessian) / self._count) + floor
        return hessian


def rounded_without_data(matrix: Array, weights: Format, recipe: Recipe, *, signed: bool) -> Fitted:
    searches = searches_scales(weights, recipe)
    rounded = round_to_nearest(matrix, weights, signed=signed, search=searches)
    return Fitted(rounded, 0.0, "rounded to nearest, with searched scales" if searches else "rounded to nearest")


def searches_scales(weights: Format, recipe: Recipe) -> bool:
    """With 8 bits, clipping never pays and the noise hardly matters."""
    return weights.bits < 8 and recipe.uses("scale-search")


def _judged_outputs(matrix: Array) -> slice:
    return slice(None, None, -(-matrix.shape[1] // _JUDGED_OUTPUTS))


def _energy(array: Array) -> float:
    return float(np.vdot(array, array))
