"""Values that leave a 16-bit format's range: rescale the matrix ops that touch them, and keep other ops wide."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from lowcast.formats.floats import FloatFormat, peak, spell
from lowcast.graph import walk
from lowcast.graph.ops import BILINEAR, SHAPE_ONLY, is_heavy, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.plan import Rescale
from lowcast.runtime.profile import Profile

HEADROOM = 4.0
"""Unseen inputs may reach this many times what the samples did."""
_SPAN = 2.0**6  # an operand is scaled down only while its peak stays this far above the subnormals


class Ranges:
    def __init__(self, flow: walk.Flow, profile: Profile, number_format: FloatFormat) -> None:
        self._flow, self._format = flow, number_format
        self._peaks: dict[ir.Value, float] = {}
        for value in filter(is_float32, walk.values(flow.graph)):
            if (array := walk.array_of(value)) is not None:
                self._peaks[value] = peak(array)
            elif name_of(value) in profile.peaks:
                self._peaks[value] = profile.peaks[name_of(value)]

    def at_risk(self) -> Iterator[tuple[ir.Node, str]]:
        """The nodes that write or read a value which is out of range."""
        for node in self._flow.nodes:
            read = [] if op(node) in SHAPE_ONLY or op(node) == "Cast" else walk.reads(node)
            for value in (*walk.writes(node), *read):
                # Constants that are too small are a matter of what they do: see the rule for epsilons.
                harmless = value.const_value is not None and not (is_heavy(node) and value in node.inputs[:2])
                if trouble := self._too_large(value) or (None if harmless else self._too_small(value)):
                    yield node, f"'{value.name}' {trouble}"
                    break

    def repair(self, node: ir.Node, reason: str) -> Rescale | None:
        """Powers of two for a matrix op's operands that bring them, and its result, into range."""
        first, second, *bias = walk.inputs_of(node) if op(node) in BILINEAR else (None, None)
        if first is None or second is None:
            return None
        peaks = [self._peaks.get(value, math.inf) for value in (first, second, node.outputs[0], *bias)]
        if not all(map(math.isfinite, peaks)) or not all(peaks[:3]):
            return None
        exponents = [self._shift(each) for each in peaks[:2]]
        missing = self._shift(max(peaks[2:]) * 2.0 ** sum(exponents))
        # Scaling a constant is free, while scaling a computed operand costs a multiplication.
        for index in (0, 1) if first.const_value is not None else (1, 0):
            scaled = peaks[index] * 2.0 ** exponents[index]
            down = min(0, math.ceil(math.log2(self._format.smallest_normal * _SPAN / scaled)))
            up = max(0, math.floor(math.log2(self._format.largest / HEADROOM / scaled)))
            step = min(max(missing, down), up)
            exponents[index], missing = exponents[index] + step, missing - step
        if missing or not any(exponents) or max(*map(abs, exponents), abs(sum(exponents))) > 100:
            return None
        return Rescale(exponents[0], exponents[1], reason)

    def _shift(self, magnitude: float) -> int:
        """The power of two that brings a peak into range: just under the top, or up to about 1."""
        if magnitude * HEADROOM > self._format.largest:
            return math.floor(math.log2(self._format.largest / HEADROOM / magnitude))
        return -round(math.log2(magnitude)) if magnitude < self._format.smallest_normal * HEADROOM else 0

    def _too_large(self, value: ir.Value) -> str | None:
        found, limit = self._peaks.get(value, 0.0), f"{self._format.name}'s {spell(self._format.largest)}"
        if math.isinf(found):
            return "holds infinities, which hide the range of its other elements"
        if found > self._format.largest:
            return f"peaks at {spell(found)}, over {limit}"
        if value.const_value is None and found * HEADROOM > self._format.largest:
            return f"peaks at {spell(found)}, too near {limit}"
        return None

    def _too_small(self, value: ir.Value) -> str | None:
        found = self._peaks.get(value, 0.0)
        if 0 < found < self._format.smallest_normal * HEADROOM:
            return f"peaks at only {spell(found)}, where {self._format.name} loses digits"
        return None
