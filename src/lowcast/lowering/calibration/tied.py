"""Calibrate layers that share a weight, so that smoothing and GPTQ leave them one copy of it.

The two branches of a merged decoder, or the repeats of a looped block, multiply different tensors by the same matrices.
Those tensors are pooled to choose one smoothing and one rounding, and each then gets a range of its own. A weight that
is also read in some other way, as a tied table is, must stay as it is: its layers' inputs are only shifted.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph.layers import Layer
from lowcast.graph.sharing import SharedWeight, shared_weights
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.calibrator import Calibrator, Finding, Settings
from lowcast.lowering.calibration.layers import LayerInput, LayerInputCalibrator
from lowcast.plan import Smoothing, Weights


def input_calibrators(graph: ir.Graph, inputs: list[LayerInput]) -> list[Calibrator]:
    """Return one calibrator for each input, or for each set of inputs whose layers share weights."""
    if all(layer.owns_weight for each in inputs for layer in each.layers):
        return [LayerInputCalibrator(each, rounded=each.layers) for each in inputs]
    calibrators: list[Calibrator] = []
    for tie in _ties(graph, inputs):
        if tie.followers and tie.can_change:
            calibrators.append(TiedInputsCalibrator(tie))
            continue
        for each in tie.inputs:
            rounded = [layer for layer in each.layers if layer.owns_weight]
            keeps_weights = len(rounded) < len(each.layers)
            calibrators.append(LayerInputCalibrator(each, rounded=rounded, keeps_weights=keeps_weights))
    return calibrators


def for_every_reader(graph: ir.Graph, rounded: Mapping[str, Weights]) -> dict[str, Weights]:
    """Return the rounded weights, with each shared one handed from the layer that it was rounded for to the others.

    None of those layers gets a bias correction, since the mean of the pooled inputs is the mean of none of them.
    """
    weights = dict(rounded)
    for shared in shared_weights(graph):
        layers = _layers_reading(shared)
        if (first := next((layer for layer in layers if layer.node.name in rounded), None)) is None:
            continue
        entry = rounded[name_of(first.node)]
        matrix = first.matrix(entry.values)
        reason = f"rounded once for the {len(layers)} layers that share them"
        for layer in layers:
            values = layer.from_matrix(matrix)
            weights[name_of(layer.node)] = Weights(values, np.zeros(0, np.float32), reason, precision=entry.precision)
    return weights


@dataclass(eq=False)
class _Tie:
    """Inputs that are connected through the weights which their layers share."""

    inputs: list[LayerInput]
    followers: set[ir.Node]
    """The layers whose weight an earlier layer stands for."""
    can_change: bool = True
    """Whether these layers are all that read those weights, and read them as the same matrices."""


class TiedInputsCalibrator:
    """Chooses one smoothing for several inputs, and gathers their moments together."""

    def __init__(self, tie: _Tie) -> None:
        self._inputs = tie.inputs
        self._own = [LayerInputCalibrator(each, rounded=[]) for each in tie.inputs]
        self.tensors = [name for calibrator in self._own for name in calibrator.tensors]
        layers = [layer for each in tie.inputs for layer in each.layers if layer.node not in tie.followers]
        possible = [shifted for shifted in (False, True) if all(shifted in each.added_ops for each in tie.inputs)]
        added_ops = {shifted: max(each.added_ops[shifted] for each in tie.inputs) for shifted in possible}
        pooled = LayerInput(layers, added_ops, any(each.feeds_attention for each in tie.inputs))
        self._pooled = LayerInputCalibrator(pooled, rounded=layers)

    def add(self, *arrays: Array) -> None:
        """An input that has no value this time is given as an empty array."""
        for calibrator, array in zip(self._own, arrays, strict=True):
            calibrator.add(array)
            self._pooled.add(array)

    def decide(self, settings: Settings) -> Finding:
        together = self._pooled.decide(settings)
        smoothing = next(iter(together.smoothing.values()), None)
        if smoothing is not None and not self._helps_each(smoothing, settings):
            smoothing = None
        entries, ranges = {}, {}
        for each, calibrator in zip(self._inputs, self._own, strict=True):
            first, *others = (name_of(layer.node) for layer in each.layers)
            if smoothing is not None:
                entries[first] = replace(smoothing, also=tuple(others))
            if calibrator.was_reached:
                ranges[first, 0] = calibrator.range_of(calibrator.fit_under(smoothing, settings), settings)
        return Finding(entries, ranges, moments=together.moments)

    def _helps_each(self, smoothing: Smoothing, settings: Settings) -> bool:
        """Whether it pays when all inputs count alike. In the pool, a large input drowns a small one."""
        ratios = []
        for calibrator in self._own:
            if calibrator.was_reached and (plain := calibrator.fit_under(None, settings).noise):
                ratios.append(calibrator.fit_under(smoothing, settings).noise / plain)
        return sum(ratios) < len(ratios)


def _ties(graph: ir.Graph, inputs: list[LayerInput]) -> Iterator[_Tie]:
    """Yield the ties in the order of their first inputs. An input whose layers share nothing is a tie by itself."""
    input_of = {layer.node: each for each in inputs for layer in each.layers}
    tie_of = {each: _Tie([each], set()) for each in inputs}
    for shared in shared_weights(graph):
        layers = [layer for layer in _layers_reading(shared) if layer.node in input_of]
        if not layers:
            continue
        first, *others = layers
        tie = tie_of[input_of[first.node]]
        for layer in others:
            if (other := tie_of[input_of[layer.node]]) is not tie:
                tie.inputs += other.inputs
                tie.followers |= other.followers
                tie.can_change &= other.can_change
                tie_of |= dict.fromkeys(other.inputs, tie)
        tie.followers |= {layer.node for layer in others}
        tie.can_change &= len(layers) == len(shared.readers) and all(_same_matrix(first, each) for each in others)
    yield from dict.fromkeys(tie_of.values())


def _layers_reading(shared: SharedWeight) -> list[Layer]:
    layers = (Layer.of(reader.node) for reader in shared.readers if reader.index == 1)
    return [layer for layer in layers if layer is not None]


def _same_matrix(first: Layer, second: Layer) -> bool:
    """Whether the two take the same kind of input, and multiply it by the same matrix."""
    if (first.channel_axis, first.taps) != (second.channel_axis, second.taps):
        return False
    return np.array_equal(first.matrix(first.weight), second.matrix(second.weight))
