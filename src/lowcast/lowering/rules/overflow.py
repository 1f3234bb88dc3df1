"""Find the values that leave a 16-bit format's range.

A matrix op that touches one is rescaled by powers of two, which is exact. Any other node has to stay in float32.
"""

import math
from collections.abc import Iterator

import onnx_ir as ir

from lowcast.formats.floats import FloatFormat, peak, spell
from lowcast.graph import walk
from lowcast.graph.ops import BILINEAR, SHAPE_ONLY, is_heavy, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.sharing import is_shared
from lowcast.graph.vendor import fused_op
from lowcast.graph.walk import name_of
from lowcast.plan import Rescale
from lowcast.runtime.profile import Profile

HEADROOM = 4.0
"""Unseen inputs may reach this many times what the samples did."""
_ABOVE_SUBNORMALS = 2.0**6  # an operand is scaled down only while its peak stays this far above them
_LARGEST_EXPONENT = 100


class Magnitudes:
    """The largest magnitude of each constant and each measured tensor, held against one format."""

    def __init__(self, flow: walk.Flow, profile: Profile, half: FloatFormat) -> None:
        self._flow, self._format = flow, half
        self._peaks: dict[ir.Value, float] = {}
        for value in filter(is_float32, walk.values(flow.graph)):
            if (array := walk.array_of(value)) is not None:
                self._peaks[value] = peak(array)
            elif name_of(value) in profile.peaks:
                self._peaks[value] = profile.peaks[name_of(value)]

    def nodes_out_of_range(self) -> Iterator[tuple[ir.Node, str]]:
        """The nodes that write or read a value which is out of range, each with the reason."""
        for node in self._flow.nodes:
            reads_any_type = op(node) in SHAPE_ONLY or op(node) == "Cast"
            for value in walk.writes(node) + ([] if reads_any_type else walk.reads(node)):
                trouble = self._too_large(value)
                # Whether any other tiny constant matters depends on what it does, which the structural rules judge.
                if trouble is None and (value.const_value is None or value in _factors(node)):
                    trouble = self._too_small(value)
                if trouble is not None:
                    yield node, f"'{value.name}' {trouble}"
                    break

    def rescale(self, node: ir.Node, reason: str) -> Rescale | None:
        """Powers of two for a matrix op's operands that bring them and its result into range, if there are any."""
        if op(node) not in BILINEAR:
            return None
        first, second, *bias = walk.inputs_of(node)
        operands = [self._peaks.get(value, math.inf) for value in (first, second)]
        results = [self._peaks.get(value, math.inf) for value in (node.outputs[0], *bias)]
        if not all(map(math.isfinite, operands + results)) or 0 in (*operands, results[0]):
            return None
        exponents = [self._exponent_into_range(each) for each in operands]
        owed = self._exponent_into_range(max(results) * 2.0 ** sum(exponents))
        # Scaling a constant is free, while scaling a computed operand costs a multiplication. But a weight that
        # other nodes read would be stored twice.
        for index in (0, 1) if first.const_value is not None or is_shared(node, 1) else (1, 0):
            scaled = operands[index] * 2.0 ** exponents[index]
            furthest_down = min(0, math.ceil(math.log2(self._format.smallest_normal * _ABOVE_SUBNORMALS / scaled)))
            furthest_up = max(0, math.floor(math.log2(self._format.largest / HEADROOM / scaled)))
            step = min(max(owed, furthest_down), furthest_up)
            exponents[index] += step
            owed -= step
        if owed or not any(exponents) or max(*map(abs, exponents), abs(sum(exponents))) > _LARGEST_EXPONENT:
            return None
        return Rescale(exponents[0], exponents[1], reason)

    def _exponent_into_range(self, magnitude: float) -> int:
        """The power of two that brings a large peak just under the top, or a tiny one up to about 1."""
        if magnitude * HEADROOM > self._format.largest:
            return math.floor(math.log2(self._format.largest / HEADROOM / magnitude))
        if magnitude < self._format.smallest_normal * HEADROOM:
            return -round(math.log2(magnitude))
        return 0

    def _too_large(self, value: ir.Value) -> str | None:
        found, largest = self._peaks.get(value, 0.0), self._format.largest
        if math.isinf(found):
            return "holds infinities, which hide the range of its other elements"
        if found > largest:
            return f"peaks at {spell(found)}, over {self._format.name}'s {spell(largest)}"
        if value.const_value is None and found * HEADROOM > largest:
            return f"peaks at {spell(found)}, too near {self._format.name}'s {spell(largest)}"
        return None

    def _too_small(self, value: ir.Value) -> str | None:
        found = self._peaks.get(value, 0.0)
        if 0 < found < self._format.smallest_normal * HEADROOM:
            return f"peaks at only {spell(found)}, where {self._format.name} loses digits"
        return None


def _factors(node: ir.Node) -> list[ir.Value | None]:
    """The inputs that a matrix op multiplies together, among them the scales of weights that are quantised already."""
    factors = list(node.inputs[:2]) if is_heavy(node) else []
    if (fused := fused_op(node)) is not None and fused.scales is not None:
        factors.append(walk.operand(node, fused.scales))
    return factors
