"""Attention masks: huge constants whose only job is to make a Softmax give zero."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import SHAPE_ONLY, is_exact, op
from lowcast.numerics.arrays import is_float
from lowcast.numerics.formats import peak
from lowcast.plan import Mask

_SINKS = {"Softmax", "LogSoftmax", "Attention"} | SHAPE_ONLY


def find_masks(flow: walk.Flow, beyond: float) -> dict[ir.Value, list[ir.Node]]:
    """Constants larger than `beyond` that reach nothing but a Softmax, each with the nodes that carry it there."""
    found = {}
    for value in walk.constants(flow.graph):
        array = walk.array_of(value)
        if array is None or not is_float(array.dtype):
            continue
        if any(not _carries(node) and op(node) not in _SINKS for node in flow.readers[value]) or peak(array) <= beyond:
            continue
        reached = flow.downstream([value], _carries)
        path = [node for node in reached if _carries(node)]
        escapes = any(result in flow.graph.outputs for node in path for result in node.outputs)
        ends = {op(node) for node in reached if not _carries(node)}
        if ends - SHAPE_ONLY and ends <= _SINKS and not escapes:
            found[value] = path
    return found


def soften_masks(model: ir.Model, masks: Mapping[str, Mask]) -> None:
    for value in walk.constants(model.graph):
        if (mask := masks.get(walk.name_of(value))) and (array := walk.array_of(value)) is not None:
            softened = np.where(np.isinf(array), array, np.clip(array, -mask.magnitude, mask.magnitude))
            edit.set_contents(value, ir.Tensor(np.asarray(softened, array.dtype)))


def _carries(node: ir.Node) -> bool:
    to_float = op(node) == "Cast" and node.outputs[0].dtype is not None and node.outputs[0].dtype.is_floating_point()
    return is_exact(node) or op(node) in ("Add", "Sub", "Mul") or to_float
