"""For each operand of a matrix op: gather its statistics, and choose the smoothing and range with the least noise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.agreement import decibels
from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.channels import Channels
from lowcast.lowering.calibration.gptq import Moments
from lowcast.lowering.calibration.ranges import Factors, Fit, discounted_variance, least_squares, range_by
from lowcast.plan import Range, Smoothing
from lowcast.targets.scheme import Scheme

Seen = Mapping[str, list[Array]]

_ROWS = 384  # of each sample, for the covariance
_POWERS = (
    (0.25, 0.0),
    (0.5, 0.0),
    (0.5, 0.5),
    (0.75, 0.0),
    (0.75, 0.25),
    (1.0, 0.0),
)  # of the input's and the weight's span
_WEIGHT_ROWS = 256
_FEEDBACK_GAIN = 0.3  # of the weights' noise, that error feedback usually leaves
_FLOOR = 1e-3  # of the widest channel: one that was nearly silent may not stay so


@dataclass(frozen=True)
class Rules:
    scheme: Scheme
    calibration: str
    smooth: bool

    @property
    def op_cost(self) -> float:
        """The factor by which a float op must cut a layer's noise to be worth its time."""
        return 1.3 if self.scheme.placement == "kernels" else 1.05

    def range_of(self, channels: Channels, fit: Fit) -> Range:
        return Range(*range_by(self.calibration, channels, fit), fit.least, fit.most, self.calibration)


@dataclass(frozen=True)
class Decision:
    smoothing: dict[str, Smoothing]
    ranges: dict[tuple[str, int], Range]
    """By node and input, since smoothing gives tensors new names."""


class Study(Protocol):
    @property
    def tensors(self) -> Sequence[str]: ...

    def add(self, seen: Seen) -> None: ...

    def decide(self, rules: Rules) -> Decision: ...


def plain_fit(channels: Channels, scheme: Scheme, importance: Array | None = None) -> Fit:
    ones = np.ones(channels.bulk.shape[1], np.float32)
    weights = ones if importance is None else importance
    return least_squares(channels, weights, ones * 0, np.ones_like, symmetric=scheme.symmetric)


def _powered(power: float, divisor: Array | float = 1.0) -> Factors:
    def factors(spans: Array) -> Array:
        found = np.maximum(spans / (spans.max() or 1), _FLOOR) ** power / divisor
        return np.asarray(found / np.exp(np.log(found).mean()), np.float32)

    return factors


def _relative(sizes: Array) -> Array:
    return np.asarray(np.maximum(sizes / (sizes.max() or 1), _FLOOR))


@dataclass
class InputStudy:
    """The input of one or more layers with weights."""

    layers: list[Layer]
    costs: Mapping[bool, int]
    """The float ops that smoothing adds, without and with a shift. Absent where it cannot be done."""
    channels: Channels = field(default_factory=Channels)
    moments: dict[str, Moments] = field(default_factory=dict)
    """By layer. Those that read the same rows share one."""

    def __post_init__(self) -> None:
        self.tensors = [name_of(walk.inputs_of(self.layers[0].node)[0])]
        self._random, self._readers = np.random.default_rng(0), dict[str, tuple[Layer, Moments]]()
        for layer in filter(lambda each: each.owns_weight, self.layers):
            geometry = repr((layer.node.op_type, layer.weight.shape[2:], layer.attributes))
            self.moments[name_of(layer.node)] = self._readers.setdefault(geometry, (layer, Moments()))[1]

    def add(self, seen: Seen) -> None:
        axis = self.layers[0].channel_axis
        for x in filter(np.size, seen.get(self.tensors[0], ())):
            self.channels.add(np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]))
            for layer, moments in self._readers.values():
                rows = layer.rows(x, _ROWS if layer.weight[0].size > 32 else _ROWS // 4, self._random)
                moments.add(rows if np.isfinite(rows.sum()) else np.nan_to_num(rows, posinf=0, neginf=0))

    def decide(self, rules: Rules) -> Decision:
        if not self.channels.folds:
            return Decision({}, {})
        by_channel = [self._by_channel(layer) for layer in self.layers]
        importance = np.sum([np.einsum("goct,goct->gc", each, each).ravel() for each in by_channel], 0)
        peaks = [np.abs(each[:, :: each.shape[1] // _WEIGHT_ROWS + 1]).max(3) for each in by_channel]
        variance, top = discounted_variance(self.channels, importance), rules.scheme.weights("int8").bounds[1]

        def noise(fit: Fit) -> float:
            total = fit.noise
            for layer, sizes, whole in zip(self.layers, peaks, by_channel, strict=True):
                steps = (sizes * fit.factor.reshape(layer.groups, 1, -1)).max(2) / top
                inputs = (variance / fit.factor**2).reshape(layer.groups, -1).sum(1) * layer.taps
                total += float((steps**2).mean(1) @ inputs) * whole.shape[1] / 12 * _FEEDBACK_GAIN
            return total

        plain = plain_fit(self.channels, rules.scheme, importance)
        spans = _relative(np.max([each.max(1).ravel() for each in peaks], 0))
        options = [(plain, 0), *(self._smoothed(importance, spans, rules) if rules.smooth else ())]
        best, _ = min(options, key=lambda option: noise(option[0]) * rules.op_cost ** option[1])
        first, *others = (name_of(layer.node) for layer in self.layers)
        ranges = {(first, 0): rules.range_of(self.channels, best)}
        if best is plain:
            return Decision({}, ranges)
        reason = _gain(noise(best), noise(plain))
        return Decision({first: Smoothing("input", best.factor, best.shift, tuple(others), reason)}, ranges)

    def _smoothed(self, importance: Array, spans: Array, rules: Rules) -> Iterator[tuple[Fit, int]]:
        mean = self.channels.bulk.mean(0)
        for shifted, cost in self.costs.items():
            for power, weight_power in _POWERS:
                factors, symmetric = _powered(power, spans**weight_power), rules.scheme.symmetric
                yield least_squares(self.channels, importance, mean * shifted, factors, symmetric=symmetric), cost

    @staticmethod
    def _by_channel(layer: Layer) -> Array:
        matrix = layer.matrix(layer.weight)
        return matrix.reshape(*matrix.shape[:2], -1, layer.taps)


@dataclass
class AttentionStudy:
    """Queries and keys, or probabilities and values. A channel is one feature of one head."""

    node: ir.Node
    kind: str

    def __post_init__(self) -> None:
        self.tensors = [name_of(value) for value in walk.inputs_of(self.node)]
        self._first, self._second = Channels(), Channels()
        self._layouts: set[tuple[int, ...] | None] = set()

    def add(self, seen: Seen) -> None:
        for first, second in zip(*(seen.get(name, ()) for name in self.tensors), strict=False):
            second = second.swapaxes(-1, -2) if self.kind == "scores" and second.ndim > 1 else second
            usable = first.ndim == second.ndim == 4 and first.shape[1] == second.shape[1]
            self._layouts.add((second.shape[1], 1, second.shape[3]) if usable else None)
            if len(self._layouts) == 1 and usable:
                self._second.add(_by_head(second))
                self._first.add(_by_head(first)) if self.kind == "scores" else self._first.add_whole(first)

    def decide(self, rules: Rules) -> Decision:
        if len(self._layouts) != 1 or (layout := self._layouts.pop()) is None or not self._second.folds:
            return Decision({}, {})
        options = list(self._balanced(rules) if self.kind == "scores" else self._equalised(rules))
        plain = options[0]
        *fits, noise = min(options, key=lambda option: option[2] * (1 if option is plain else rules.op_cost**4))
        name, (first, second) = name_of(self.node), fits
        ranges = {(name, 0): rules.range_of(self._first, first), (name, 1): rules.range_of(self._second, second)}
        if second is plain[1]:
            return Decision({}, ranges)
        factor, shift = second.factor.reshape(layout), second.shift.reshape(layout)
        return Decision({name: Smoothing(self.kind, factor, shift, reason=_gain(noise, plain[2]))}, ranges)

    def _balanced(self, rules: Rules) -> Iterator[tuple[Fit, Fit, float]]:
        queries, keys, symmetric = self._first, self._second, rules.scheme.symmetric
        mean, energy = keys.bulk.mean(0), (queries.bulk**2).mean(0)
        spans = _relative(np.maximum(queries.high, -queries.low))
        key_fits = [plain_fit(keys, rules.scheme, energy)]
        for power, query_power in ((0.0, 0.0), (0.5, 0.5), (0.75, 0.25), (0.25, 0.75)):
            key_fits.append(least_squares(keys, energy, mean, _powered(power, spans**query_power), symmetric=symmetric))
        for fit in key_fits:
            inverse = 1 / fit.factor
            own = least_squares(queries, keys.bulk.var(0), mean * 0, lambda _: inverse, symmetric=symmetric)  # noqa: B023
            yield own, fit, own.noise + fit.noise

    def _equalised(self, rules: Rules) -> Iterator[tuple[Fit, Fit, float]]:
        values, probabilities = self._second, plain_fit(self._first, rules.scheme)
        mean, ones = values.bulk.mean(0), np.ones(values.bulk.shape[1], np.float32)
        fits = [plain_fit(values, rules.scheme)]
        fits += [
            least_squares(values, ones, mean, _powered(p), symmetric=rules.scheme.symmetric) for p in (0.5, 0.75, 1)
        ]
        # The probabilities' noise is multiplied by the values, and the values' by the probabilities.
        spread = probabilities.noise / self._first.bulk.shape[1]
        for fit in fits:
            energy = float(((values.bulk - fit.shift) ** 2).mean(0).sum())
            yield probabilities, fit, fit.noise * float((self._first.bulk**2).mean()) + spread * energy


def _by_head(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(-1, x.shape[1] * x.shape[3])


def _gain(after: float, before: float) -> str:
    return f"cuts the layer's own noise by {decibels(after / before):.1f} dB"
