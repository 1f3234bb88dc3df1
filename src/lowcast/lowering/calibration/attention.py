"""Calibrate the two products of attention, whose operands are both activations. A channel is one feature of one head.

For scores, a factor moves from the keys to the queries, and the keys' mean is dropped, which the Softmax cannot see.
For values, the factor and the mean are taken out before the product and put back after it.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.calibrator import Finding, Settings
from lowcast.lowering.calibration.channels import Channels
from lowcast.lowering.calibration.ranges import Fit
from lowcast.lowering.calibration.smoothing import power_of_spans, relative_spans, spell_gain
from lowcast.plan import Smoothing

# Of the keys' span, and of the queries'.
_KEY_POWERS = ((0.0, 0.0), (0.5, 0.5), (0.75, 0.25), (0.25, 0.75))
_VALUE_POWERS = (0.5, 0.75, 1.0)
_ADDED_OPS = 4
_STEPS = 255
_SAMPLED_QUERIES = 16


@dataclass(frozen=True)
class _Candidate:
    first: Fit
    second: Fit
    noise: float


class _RowErrors:
    """How the rounding errors in a row of probabilities add up.

    Many small probabilities all round to zero, so a long row loses weight, and with it a part of the values' mean.
    """

    def __init__(self) -> None:
        self._of_sums = self._of_elements = 0.0

    def add(self, probabilities: Array) -> None:
        rows = probabilities[..., :: probabilities.shape[-2] // _SAMPLED_QUERIES + 1, :]
        step = rows.max(initial=0) / _STEPS
        if step > 0:
            errors = np.rint(rows / step) * step - rows
            self._of_sums += float(np.square(errors.sum(-1)).sum())
            self._of_elements += float(np.square(errors).sum())

    @property
    def coherence(self) -> float:
        """The error energy of a row's sum, over what it would be if the errors were independent."""
        return self._of_sums / self._of_elements if self._of_elements else 1.0


class AttentionCalibrator:
    """The operands are queries and keys for "scores", and probabilities and values for "values"."""

    def __init__(self, node: ir.Node, kind: Literal["scores", "values"]) -> None:
        self.tensors = [name_of(value) for value in walk.inputs_of(node)]
        self._node, self._kind = name_of(node), kind
        self._first, self._second = Channels(), Channels()
        self._row_errors = _RowErrors()
        self._layouts: set[tuple[int, ...] | None] = set()
        """The shapes [heads, 1, features] that were seen, and None for operands without heads."""

    def add(self, *arrays: Array) -> None:
        first, second = arrays
        if not (first.ndim == second.ndim == 4 and first.shape[1] == second.shape[1]):
            self._layouts.add(None)
            return
        if self._kind == "scores":
            second = second.swapaxes(-1, -2)
        self._layouts.add((second.shape[1], 1, second.shape[3]))
        if len(self._layouts) > 1:
            return
        self._second.add(_rows_of_all_heads(second))
        if self._kind == "scores":
            self._first.add(_rows_of_all_heads(first))
        else:
            self._first.add_whole(first)
            self._row_errors.add(first)

    def decide(self, settings: Settings) -> Finding:
        """Operands without one fixed layout get no finding, and so plain ranges in the second pass."""
        layout = next(iter(self._layouts)) if len(self._layouts) == 1 else None
        if layout is None or not self._second.folds:
            return Finding()
        plain, *smoothed = self._for_scores(settings) if self._kind == "scores" else self._for_values(settings)
        best = min(smoothed, key=lambda candidate: candidate.noise)
        if not best.noise * settings.op_cost**_ADDED_OPS < plain.noise:
            best = plain
        ranges = {
            (self._node, 0): settings.range_of(self._first, best.first),
            (self._node, 1): settings.range_of(self._second, best.second),
        }
        if best is plain:
            return Finding(operand_ranges=ranges)
        factor, shift = best.second.factor.reshape(layout), best.second.shift.reshape(layout)
        smoothing = Smoothing(self._kind, factor, shift, reason=spell_gain(best.noise, plain.noise))
        return Finding({self._node: smoothing}, ranges)

    def _for_scores(self, settings: Settings) -> list[_Candidate]:
        """The plain candidate comes first."""
        queries, keys = self._first, self._second
        key_mean, key_variance = keys.bulk.mean(0), keys.bulk.var(0)
        query_energy = (queries.bulk**2).mean(0)
        query_spans = relative_spans(np.maximum(queries.high, -queries.low))
        key_fits = [settings.fitter(keys, query_energy).fit()]
        centred_keys = settings.fitter(keys, query_energy, key_mean)
        for power, query_power in _KEY_POWERS:
            key_fits.append(centred_keys.fit(power_of_spans(power, query_spans**query_power)))
        query_fitter = settings.fitter(queries, key_variance)

        def with_queries(key_fit: Fit) -> _Candidate:
            query_fit = query_fitter.fit(lambda _: 1 / key_fit.factor)
            return _Candidate(query_fit, key_fit, query_fit.noise + key_fit.noise)

        return [with_queries(key_fit) for key_fit in key_fits]

    def _for_values(self, settings: Settings) -> list[_Candidate]:
        """The plain candidate comes first."""
        probabilities, values = self._first, self._second
        probability_fit = settings.fit_operand(probabilities, rounding_weight=self._row_errors.coherence)
        mean, variance = values.bulk.mean(0), float(values.bulk.var(0).sum())
        centred_values = settings.fitter(values, shift=mean)
        value_fits = [settings.fitter(values).fit()]
        value_fits += [centred_values.fit(power_of_spans(power)) for power in _VALUE_POWERS]
        # The probabilities' noise is multiplied by the values, and the values' by the probabilities.
        probability_noise = settings.fit_operand(probabilities).noise / probabilities.count
        probability_energy = float((probabilities.bulk**2).mean())
        candidates = []
        for fit in value_fits:
            offset_energy = float(np.square(mean - fit.shift).sum())
            value_energy = variance + offset_energy * self._row_errors.coherence
            noise = fit.noise * probability_energy + probability_noise * value_energy
            candidates.append(_Candidate(probability_fit, fit, noise))
        return candidates


def _rows_of_all_heads(x: Array) -> Array:
    """[batch, heads, tokens, features] as [batch x tokens, heads x features]."""
    return x.swapaxes(1, 2).reshape(-1, x.shape[1] * x.shape[3])
