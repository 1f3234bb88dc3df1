"""Say how a node of a graph went wrong, given that its inputs were right.

The causes are tried from the most to the least specific: a value outside the range of its type, values cut off at the
ends of a grid, and then errors of a size that rounding explains. What is left is simply a different result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.agreement import Agreement
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.formats.floats import FloatFormat, peak, spell
from lowcast.graph import walk
from lowcast.graph.ops import INTEGER_MATRIX, only_moves, op

_ADDITIONS = frozenset({"Add", "Sub", "Sum", "ReduceSum", "ReduceMean", "CumSum", "Mean"})
SUMS = _ADDITIONS | {"MatMul", "Gemm", "Conv", "LayerNormalization", "InstanceNormalization"}
"""The ops in which terms can cancel."""
_ROUNDINGS = 16.0  # times the unit roundoff, that plain rounding can reach within one op


class Explanation(NamedTuple):
    cause: str
    """A word or two, such as "overflow"."""
    text: str
    """The figures behind it, for people."""


@dataclass(frozen=True)
class Evidence:
    op_type: str
    expected: Array
    got: Array
    number_format: FloatFormat | None
    """The narrowest float type that the node reads or writes."""
    quantised: bool
    """Whether values were rounded to a grid on the way."""
    inputs: Tensors
    """The node's true inputs."""

    @classmethod
    def at(cls, nodes: Sequence[ir.Node], expected: Array, got: Array, inputs: Tensors) -> "Evidence":
        """For the result of the first of the nodes. The others, if any, lie between it and its true inputs."""
        around = [*walk.inputs_of(nodes[0]), *walk.outputs_of(nodes[0])]
        formats = [FloatFormat.of(v.dtype.numpy()) for v in around if v.dtype and v.dtype.is_floating_point()]
        narrowest = min(formats, key=lambda each: (each.dtype.itemsize, each.largest), default=None)
        quantised = any(map(_is_dequantised, around)) or any(map(_multiplies_integers, nodes))
        return cls(nodes[0].op_type, expected, got, narrowest, quantised, inputs)


def explain(evidence: Evidence) -> Explanation:
    """The explanation's text is a clause, to follow the node's name."""
    expected = np.asarray(evidence.expected, np.float64)
    got = np.asarray(evidence.got, np.float64)
    if expected.shape != got.shape:
        shapes = f"{list(got.shape)} instead of {list(expected.shape)}"
        return Explanation("different result", f"its result has shape {shapes}")
    finite = np.isfinite(expected)
    with np.errstate(all="ignore"):
        found = _out_of_range(evidence, expected, got)
        if found is None and np.isfinite(got[finite]).all() and (got != expected)[finite].any():
            found = _clipped(evidence, expected[finite], got[finite])
            found = found or _rounded(evidence, expected[finite], got[finite])
    own = Agreement.between(expected, got)
    what = "NaN or infinity" if own.broken else f"a result that is off by up to {spell(own.largest_error)}"
    return found or Explanation("different result", f"from the right inputs it gives {what}")


def _out_of_range(evidence: Evidence, expected: Array, got: Array) -> Explanation | None:
    limits = evidence.number_format
    if limits is None:
        return None
    peaks = {f"its input '{name}'": peak(array) for name, array in evidence.inputs.items() if is_float(array.dtype)}
    peaks["its result"] = peak(expected)
    for what, size in peaks.items():
        if size > limits.largest:
            largest = spell(limits.largest)
            return Explanation("overflow", f"{what} should reach {spell(size)}, over {limits.name}'s {largest}")
    for what, size in peaks.items():
        if 0 < size < limits.smallest_normal:
            smallest = spell(limits.smallest_normal)
            return Explanation("underflow", f"{what} is only {spell(size)}, under {limits.name}'s {smallest}")
    lost = (got == 0) & (expected != 0) & (np.abs(expected) < limits.smallest_normal)
    is_otherwise_right = Agreement.between(expected, got).relative_noise < (2 * limits.roundoff) ** 2
    if lost.any() and is_otherwise_right and not evidence.quantised:
        text = f"{lost.sum():,} of its results are too small for {limits.name}, and become zero"
        return Explanation("underflow", text)
    return None


def _clipped(evidence: Evidence, expected: Array, got: Array) -> Explanation | None:
    """Clipping is the cause if most of the noise lies in elements that are stuck at the result's two ends."""
    noise = (got - expected) ** 2
    low, high = got.min(), got.max()
    margin = 4 * np.median(np.sqrt(noise))
    stuck = ((got == high) & (expected > high + margin)) | ((got == low) & (expected < low - margin))
    has_ends = evidence.quantised or (stuck.sum() > 1 and low < high)
    if not has_ends or noise[stuck].sum() <= noise.sum() / 2:
        return None
    span = f"{spell(expected.min())} to {spell(expected.max())}"
    return Explanation("clipping", f"values from {span} are cut to between {spell(low)} and {spell(high)}")


def _rounded(evidence: Evidence, expected: Array, got: Array) -> Explanation | None:
    leaves = f"leaves {Agreement.between(expected, got).sqnr_db:.1f} dB"
    if evidence.quantised:
        return Explanation("coarse rounding", f"its quantisation steps are too coarse for its values, which {leaves}")
    limits = evidence.number_format
    if limits is None:
        return None
    error = np.sqrt(((got - expected) ** 2).mean())
    signal = np.sqrt((expected**2).mean())
    if error <= _ROUNDINGS * limits.roundoff * signal:
        return Explanation("coarse rounding", f"rounding to {limits.name} {leaves}, and what follows magnifies that")

    terms = max((peak(array) for array in evidence.inputs.values() if is_float(array.dtype)), default=0.0)
    gain = 1 if evidence.op_type in _ADDITIONS else max(terms, _ROUNDINGS)
    if error > _ROUNDINGS * limits.roundoff * terms * gain:  # more than rounding the inputs explains
        return None
    if evidence.op_type in SUMS:
        return Explanation("cancellation", f"terms near {spell(terms)} cancel to about {spell(signal)}, which {leaves}")
    text = f"{limits.name} is too coarse for its inputs near {spell(terms)}, which {leaves}"
    return Explanation("coarse rounding", text)


def _is_dequantised(value: ir.Value) -> bool:
    node = value.producer()
    while node is not None and only_moves(node) and (source := node.inputs[0]) is not None:
        node = source.producer()
    return node is not None and op(node) == "DequantizeLinear"


def _multiplies_integers(node: ir.Node) -> bool:
    reads_bytes = any(value.dtype in (ir.DataType.INT8, ir.DataType.UINT8) for value in walk.inputs_of(node))
    return op(node) in INTEGER_MATRIX or (bool(node.domain) and reads_bytes)
