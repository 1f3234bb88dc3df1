"""Read from a graph, for reports, the type in which a node computes and the limits of the one that holds its result."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.snapshot import state_of
from lowcast.formats.arrays import is_float
from lowcast.formats.floats import FloatFormat
from lowcast.formats.grids import limits
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import BILINEAR, INTEGER_MATRIX, QUANTISERS, SHAPE_ONLY, op
from lowcast.graph.qdq import data_values, dequantiser_behind, grid_of, is_dequantiser, passes_values


@dataclass(frozen=True)
class Storage:
    """The values that a tensor can hold: those of a float type, or those of a quantisation grid."""

    type: str
    low: float
    high: float
    finest: float
    """A grid's step, or a float type's smallest normal number."""
    grid: bool

    @classmethod
    def of(cls, value: ir.Value) -> "Storage | None":
        """The storage of a float or dequantised value, and None for any other. Of many scales, the widest counts."""
        if is_dequantiser(value.producer()) and (grid := grid_of(value.producer())) is not None:
            scale = grid.scale.astype(np.float64).ravel()
            zero = grid.zero.astype(np.float64).ravel()
            ends = np.array([(end - zero) * scale for end in limits(grid.dtype)])
            step = FloatFormat.of(grid.dtype).smallest_normal if is_float(grid.dtype) else 1.0
            return cls(grid.dtype.name, float(ends.min()), float(ends.max()), float(abs(scale).max()) * step, grid=True)
        if value.dtype is None or not value.dtype.is_floating_point():
            return None
        held = FloatFormat.of(value.dtype.numpy())
        return cls(held.name, -held.largest, held.largest, held.smallest_normal, grid=False)

    def holds(self, low: float, high: float) -> bool:
        slack = self.finest if self.grid else 0.0
        return self.low - slack <= low and high <= self.high + slack


def tightest(values: Iterable[ir.Value]) -> Storage | None:
    """Of the forms that one tensor takes, the storage that can lose most: a grid, or else the narrowest float."""
    return min(filter(None, map(Storage.of, values)), key=lambda s: (not s.grid, s.high, -s.finest), default=None)


def precision_of(node: ir.Node) -> str:
    """Name the type in which a node computes, such as "float16", or "float32 x int4" where its operands differ."""
    result = node.outputs[0]
    if op(node) in INTEGER_MATRIX:
        return "int8"
    if op(node) in QUANTISERS | SHAPE_ONLY | {"Cast"}:
        return type_name(result.dtype)
    if op(node) in BILINEAR:
        return " x ".join(sorted({_stored_type(value) for value in walk.inputs_of(node)[:2]}))
    if (fed := data_values(node)) and passes_values(node) and all(map(dequantiser_behind, fed)):
        return _stored_type(fed[0])
    if fed and state_of(node) == "quantised" and (before := fed[0].producer()):
        return _stored_type(fed[0]) if dequantiser_behind(fed[0]) else precision_of(before)  # a fused activation
    floats = (v for v in (*node.outputs, *walk.inputs_of(node)) if v.dtype and v.dtype.is_floating_point())
    return type_name(next(floats, result).dtype)


def _stored_type(value: ir.Value) -> str:
    dequantiser = dequantiser_behind(value)
    return type_name((walk.inputs_of(dequantiser)[0] if dequantiser else value).dtype).replace("uint", "int")
