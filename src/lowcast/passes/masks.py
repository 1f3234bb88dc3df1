"""Attention masks: huge constants whose only job is to make a Softmax give zero."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import is_float
from lowcast.formats.floats import peak
from lowcast.graph import edit, walk
from lowcast.graph.ops import SHAPE_ONLY, is_exact, is_heavy, op
from lowcast.graph.schemas import is_float32
from lowcast.plan import Mask

MASK_THRESHOLD = 1e3
"""Beyond this magnitude, all values of a mask mean the same to a Softmax."""

_SINKS = {"Softmax", "Attention"} | SHAPE_ONLY
_JOINS = {"Add", "Sub", "Where", "Gemm", "Attention"}
_MILD = 0.01  # a mask that is scaled by no less than this still silences a score


def find_masks(flow: walk.Flow, beyond: float, *, infinite: bool = False) -> dict[ir.Value, list[ir.Node]]:
    """Constants below -`beyond` that are only added to a Softmax's scores, each with the nodes that carry it there."""
    found = {}
    for value in walk.constants(flow.graph):
        array = walk.array_of(value)
        if array is None or not is_float(array.dtype):
            continue
        if any(not _carries(node) and op(node) not in _SINKS for node in flow.readers[value]):
            continue
        if peak(array) <= beyond and not (infinite and np.isinf(array).any()):
            continue
        reached = flow.downstream([value], _carries)
        path = [node for node in reached if _carries(node)]
        escapes = any(result in flow.graph.outputs for node in path for result in node.outputs)
        ends, ops = {op(node) for node in reached if not _carries(node)}, set(map(op, reached))
        lowers = array.min() < -beyond or "Sub" in ops or _times_a_difference(value)
        if ends - SHAPE_ONLY and ends <= _SINKS and not escapes and lowers and ops & _JOINS:
            carried = {value, *(result for node in path for result in node.outputs)}
            if all(_keeps_a_mask(flow, node, carried) for node in path):
                found[value] = path
    return found


def _times_a_difference(constant: ir.Value) -> bool:
    """As in (keep - 1) * 1e9."""
    feeders = (each for use in constant.uses() if op(use.node) == "Mul" for each in use.node.predecessors())
    return any(op(each) in ("Sub", "Add", "Neg") for each in feeders)


def _keeps_a_mask(flow: walk.Flow, node: ir.Node, carried: set[ir.Value]) -> bool:
    """A mask is multiplied by flags or by a mild scale. A constant that multiplies scores is a temperature."""
    if op(node) == "Gemm":
        return carried.isdisjoint(node.inputs[:2])
    for other in (value for value in walk.inputs_of(node) if op(node) == "Mul" and value not in carried):
        if (scale := walk.array_of(other)) is not None:
            if peak(scale) < _MILD:
                return False
        elif any(map(is_heavy, flow.upstream([other], lambda each: is_float32(each.outputs[0])))):
            return False
    return True


def soften_masks(model: ir.Model, masks: Mapping[str, Mask]) -> None:
    for value in walk.constants(model.graph):
        if (mask := masks.get(walk.name_of(value))) and (array := walk.array_of(value)) is not None:
            softened = np.where(np.isinf(array), array, np.clip(array, -mask.magnitude, mask.magnitude))
            edit.set_contents(value, ir.Tensor(np.asarray(softened, array.dtype)))


def _carries(node: ir.Node) -> bool:
    to_float = op(node) == "Cast" and node.outputs[0].dtype is not None and node.outputs[0].dtype.is_floating_point()
    return is_exact(node) or op(node) in ("Add", "Sub", "Mul", "Gemm") or to_float
