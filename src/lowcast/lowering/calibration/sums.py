"""Smooth the operands of a residual Add, on a target that rounds them to 8 bits.

A layer may write a few channels that are hundreds of times the size of the rest, which then fall between two steps of
the grid. Both operands are divided by one factor for each channel, and a Mul in 16 bits restores the sum.
"""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.calibrator import Calibrator, Finding, Settings
from lowcast.lowering.calibration.channels import Channels
from lowcast.lowering.calibration.smoothing import power_of_spans, spell_gain
from lowcast.passes.smooth import residual_axis
from lowcast.plan import Smoothing

_POWERS = (0.5, 0.75, 1.0)
_ADDED_OPS = 2


class SumCalibrator:
    """It chooses factors only. The tensors get their ranges as any others do."""

    def __init__(self, node: ir.Node, axis: int) -> None:
        self.tensors = [name_of(value) for value in walk.inputs_of(node)]
        self._node, self._axis = name_of(node), axis
        self._operands = Channels(), Channels()
        self._broadcasts = False

    def add(self, *arrays: Array) -> None:
        first, second = arrays
        self._broadcasts |= first.shape != second.shape
        if self._broadcasts or not first.size:
            return
        for channels, x in zip(self._operands, arrays, strict=True):
            channels.add(np.moveaxis(x, self._axis, -1).reshape(-1, x.shape[self._axis]))

    def decide(self, settings: Settings) -> Finding:
        if self._broadcasts or not self._operands[0].folds:
            return Finding()
        spans = np.max([np.maximum(each.high, 0) - np.minimum(each.low, 0) for each in self._operands], 0)
        # A huge channel counts like any other, since it is huge in few rows and may matter in the rest.
        fitters = [settings.fitter(each) for each in self._operands]

        def noise(factor: Array) -> float:
            return sum(fitter.fit(lambda _: factor).noise for fitter in fitters)

        plain = noise(np.ones_like(spans))
        best = min((power_of_spans(power)(spans) for power in _POWERS), key=noise)
        if not noise(best) * settings.op_cost**_ADDED_OPS < plain:
            return Finding()
        reason = spell_gain(noise(best), plain)
        return Finding({self._node: Smoothing("sum", best, np.zeros_like(best), reason=reason)})


def sum_calibrators(nodes: Iterable[ir.Node], settled: Collection[ir.Value]) -> list[Calibrator]:
    """Return one for each residual Add among the nodes, unless one of its tensors is among the `settled`."""
    calibrators: list[Calibrator] = []
    for node in nodes:
        axis = residual_axis(node)
        if axis is not None and not any(value in settled for value in (*node.inputs, *node.outputs)):
            calibrators.append(SumCalibrator(node, axis))
    return calibrators
