"""Say how a node's result went wrong, given that its inputs were right."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.agreement import Agreement
from lowcast.formats.arrays import Array, is_float
from lowcast.formats.floats import FloatFormat, peak, spell
from lowcast.graph import walk
from lowcast.graph.ops import only_moves, op

_MOST = 0.5  # of the noise
_SUMMING_OPS = {"Add", "Sub", "Sum", "ReduceSum", "ReduceMean", "CumSum", "Mean"}
_SLACK = 16.0  # times the unit roundoff, that plain rounding can reach within one op


@dataclass(frozen=True)
class Evidence:
    op_type: str
    expected: Array
    got: Array
    number_format: FloatFormat | None
    """The narrowest float type that the node reads or writes."""
    quantised: bool
    """Whether it reads or writes values that were rounded to a grid."""
    inputs: Sequence[tuple[str, Array]]
    """The reference's, by name."""


def evidence_at(node: ir.Node, expected: Array, got: Array, inputs: Sequence[tuple[str, Array]]) -> Evidence:
    around = [*walk.inputs_of(node), *walk.outputs_of(node)]
    formats = [FloatFormat.of(v.dtype.numpy()) for v in around if v.dtype and v.dtype.is_floating_point()]
    narrowest = min(formats, key=lambda each: (each.dtype.itemsize, each.largest), default=None)
    return Evidence(node.op_type, expected, got, narrowest, any(map(_is_dequantised, around)), inputs)


def _is_dequantised(value: ir.Value) -> bool:
    node = value.producer()
    while node is not None and only_moves(node) and (source := node.inputs[0]) is not None:
        node = source.producer()
    return node is not None and op(node) == "DequantizeLinear"


def explain(evidence: Evidence) -> tuple[str, str]:
    """The cause as one of a few words, and a clause that gives the figures."""
    expected, got = (np.asarray(each, np.float64) for each in (evidence.expected, evidence.got))
    if expected.shape != got.shape:
        return "different result", f"its result has shape {list(got.shape)} instead of {list(expected.shape)}"
    with np.errstate(all="ignore"):
        found = _out_of_range(evidence, expected, got)
        if found is None and np.isfinite(got[np.isfinite(expected)]).all():
            finite = np.isfinite(expected)
            found = _inexact(evidence, expected[finite], got[finite])
    own = Agreement.between(expected, got)
    how = "NaN or infinity" if own.broken else f"a result that is off by up to {spell(own.largest_error)}"
    return found or ("different result", f"from the right inputs it gives {how}")


def _out_of_range(evidence: Evidence, expected: Array, got: Array) -> tuple[str, str] | None:
    if (limits := evidence.number_format) is None:
        return None
    floats = [(f"its input '{name}'", array) for name, array in evidence.inputs if is_float(array.dtype)]
    for what, array in (*floats, ("its result", expected)):
        if peak(array) > limits.largest:
            return "overflow", f"{what} should reach {spell(peak(array))}, over {limits.name}'s {spell(limits.largest)}"
    for what, array in (*floats, ("its result", expected)):
        if 0 < peak(array) < limits.smallest_normal:
            smallest = spell(limits.smallest_normal)
            return "underflow", f"{what} is only {spell(peak(array))}, under {limits.name}'s {smallest}"
    lost = (got == 0) & (expected != 0) & (np.abs(expected) < limits.smallest_normal)
    if (
        lost.any()
        and not evidence.quantised
        and Agreement.between(expected, got).relative_noise < limits.roundoff**2 * 4
    ):
        return "underflow", f"{lost.sum():,} of its results are too small for {limits.name}, and become zero"
    return None


def _inexact(evidence: Evidence, expected: Array, got: Array) -> tuple[str, str] | None:
    noise = (got - expected) ** 2
    if not noise.any():
        return None
    low, high = got.min(), got.max()
    step = np.median(np.sqrt(noise)) * 4
    cut = ((got == high) & (expected > high + step)) | ((got == low) & (expected < low - step))
    if cut.any() and noise[cut].sum() > _MOST * noise.sum() and (evidence.quantised or (cut.sum() > 1 and low < high)):
        span = f"{spell(expected.min())} to {spell(expected.max())}"
        return "clipping", f"values from {span} are cut to between {spell(low)} and {spell(high)}"
    error, signal = np.sqrt(noise.mean()), np.sqrt((expected**2).mean())
    own = f"{Agreement.between(expected, got).sqnr_db:.1f} dB"
    if evidence.quantised:
        return "coarse rounding", f"its quantisation steps are too coarse for its values, which leaves {own}"
    if (limits := evidence.number_format) is None:
        return None
    if error <= _SLACK * limits.roundoff * signal:
        return "coarse rounding", f"rounding to {limits.name} leaves {own}, and what follows magnifies that"
    terms = max((peak(array) for _, array in evidence.inputs if is_float(array.dtype)), default=0.0)
    if error > _SLACK * limits.roundoff * terms * (1 if evidence.op_type in _SUMMING_OPS else max(terms, _SLACK)):
        return None
    if evidence.op_type in _SUMMING_OPS | {"MatMul", "Gemm", "Conv", "LayerNormalization", "InstanceNormalization"}:
        return "cancellation", f"terms near {spell(terms)} cancel to about {spell(signal)}, which leaves {own}"
    return "coarse rounding", f"{limits.name} is too coarse for its inputs near {spell(terms)}, which leaves {own}"
